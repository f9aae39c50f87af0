"""Importing this module registers `attn_implementation="fovea"` with Hugging Face Transformers.

A model builds its mask once per forward pass, and hands it to `attend` in each layer. `make_mask` finds
the cheapest form of that mask, and the model gets it inside a `LazyMask`, which any other code takes for
eager attention's mask.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from fovea.transformers._attend import attend
from fovea.transformers._loading import watch_loading
from fovea.transformers._masks import make_lazy_mask, make_mask

__all__ = ["NAME", "attend", "make_mask"]

NAME = "fovea"

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_lazy_mask)
watch_loading(NAME)
