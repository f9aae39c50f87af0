"""What happens when a model is told to use Fovea. Transformers has no hook for that, and accepts any
registered name for any model, so this wraps the method with which it checks the name."""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

from fovea.transformers._keywords import learn_inputs
from fovea.transformers._sparse import adapt

EAGER_ONLY: set[str] = set()
"""The files of models that were written for eager attention alone. Nothing else has ever read their layers'
`is_causal`, so it may be wrong."""


def _computes_its_own_attention(namespace: dict[str, Any]) -> bool:
    """Whether a model's file has attention layers, none of which can ask for a registered function."""
    layers = [
        value
        for name, value in namespace.items()
        if "Attention" in name and inspect.isclass(value) and issubclass(value, torch.nn.Module)
    ]
    files = {sys.modules.get(base.__module__) for layer in layers for base in layer.__mro__}
    return bool(layers) and not any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)


def _prepare(model: type[PreTrainedModel], name: str) -> None:
    learn_inputs(model)
    if not (model._supports_sdpa or model._supports_flash_attn or model._supports_attention_backend):
        EAGER_ONLY.add(model.__module__)
    namespace = getattr(sys.modules.get(model.__module__), "__dict__", {})
    adapt(namespace, name)
    for key, table in namespace.items():
        # Some layers are chosen by name from a table of classes. They get the eager one.
        if key.endswith("ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(name, table["eager"])
    if _computes_its_own_attention(namespace):
        warnings.warn(
            f'The layers of {model.__module__} compute attention themselves: attn_implementation="{name}" '
            "leaves them eager",
            stacklevel=1,
        )


def watch_loading(name: str) -> None:
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_and_prepare(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        chosen = check(model, *args, **kwargs)
        if chosen == name:
            _prepare(type(model), name)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = check_and_prepare  # type: ignore[assignment, method-assign]
