"""Fovea as a part of PyTorch. Each module imports only those above it:

schemas       the operators' arguments, made from the extension's signatures
calls         the two ways to the extension: directly, and through an operator
autograd      gradients, and the refusal of those that do not exist
splitting     vmap and DTensor, which cut a call along its batch or its heads
operators     registers the operators and their kernels
second_cache  a call on two caches, as two calls and a merge
library       chooses among all these for a call
activation    puts Fovea behind PyTorch's own scaled_dot_product_attention
"""
