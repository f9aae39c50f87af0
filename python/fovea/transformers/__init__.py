"""Importing this module registers `attn_implementation="fovea"` with Hugging Face Transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from fovea.transformers._attend import attend
from fovea.transformers._batching import allow_batching
from fovea.transformers._loading import watch_loading
from fovea.transformers._masks import make_lazy_mask, make_mask

__all__ = ["NAME", "attend", "make_mask"]

NAME = "fovea"

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_lazy_mask)
watch_loading(NAME)
allow_batching(NAME)
