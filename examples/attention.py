"""Causal grouped-query attention on the best device here, checked against PyTorch."""

import torch

import fovea

device = fovea.devices()[-1].id if torch.cuda.is_available() else "cpu"
q = torch.randn(1, 512, 8, 64, dtype=torch.bfloat16, device=device)  # [batch, tokens, heads, dim]
k, v = torch.randn(2, 1, 512, 2, 64, dtype=torch.bfloat16, device=device)

out = fovea.attention(q, k, v, causal=True)

q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
error = (out.transpose(1, 2) - expected).norm() / expected.norm()
print(f"{device}: relative error {error:.1e}")
assert error < 3e-3
