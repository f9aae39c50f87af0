"""Models hand their own keywords down to every layer, and layers hand them on to the attention function.
This tells those from the ones that are meant for it."""

import inspect
from typing import Any

import torch

import fovea

# What `generate`, `Trainer`, tokenizers and processors give a model. The last three, which are meant for
# attention, change no result.
_HARMLESS = frozenset(
    """
    cache_position position_ids position_embeddings token_type_ids mm_token_type_ids special_tokens_mask
    use_cache past_key_values seq_idx labels shift_labels logits_to_keep num_items_in_batch ignore_index
    max_length_q max_length_k deterministic
    """.split()  # noqa: SIM905
)
_HARMLESS_PREFIXES = ("output_", "return_", "pixel_", "image_", "video_", "audio_")
_model_inputs: set[str] = set()


def learn_inputs(model: type) -> None:
    """Notes the parameters of a model's `forward`, and of methods such as `get_image_features`."""
    for name, method in inspect.getmembers(model, inspect.isfunction):
        if name == "forward" or name.endswith("_features"):
            _model_inputs.update(inspect.signature(method).parameters)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _only_passes_through(layer: type[torch.nn.Module], keyword: str) -> bool:
    """Whether a keyword is an input of a model, which neither a layer nor its eager attention mentions."""
    if keyword not in _model_inputs:
        return False
    forward = inspect.unwrap(layer.forward)
    eager = inspect.unwrap(forward.__globals__.get("eager_attention_forward", forward))
    return not any(
        f"'{keyword}'" in repr((f.__code__.co_varnames, f.__code__.co_consts)) for f in (forward, eager)
    )


def check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Refuses those that are set and might change the result."""
    if keywords.get("output_attentions"):
        raise fovea.UnsupportedError('output_attentions needs attn_implementation="eager"')
    for name, value in keywords.items():
        harmless = value is None or name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES)
        if not (harmless or _only_passes_through(type(module), name)):
            raise fovea.UnsupportedError(
                f"{type(module).__name__} passes `{name}` to its attention function, and Fovea does not know "
                'what that means: leave it out if it is yours, or use attn_implementation="eager"'
            )
