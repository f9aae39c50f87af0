"""The operators' arguments, made from the extension's signatures.

A schema has no tuples or unions, so a window or a scale takes several places in it. `flatten` and
`unflatten` translate between those places and the extension's arguments.

A schema has at most 64 places, and attention's has them all. Its last, `settings`, is a string that holds any
number of integers and flags, as in "query_block=64 whole_cache=1".
"""

import operator
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fovea import _native
from fovea._arrays.torch import require_dense
from fovea._masks import is_causal_bias
from fovea._options import DIFFERENTIABLE, Scale, is_given
from fovea._types import Arguments

_READ, _WRITTEN = "Tensor? {0}=None", "Tensor({0}!)? {0}=None"
_INTEGER, _FLOAT = "SymInt? {0}=None", "float? {0}=None"
# The places of each kind of argument: the suffix of the name, and the declaration.
_PLACES = {
    "list": {"": "Tensor[] {0}"},
    "input": {"": _READ},
    "state": {"": _WRITTEN},  # updated in place, as a cache is
    "result": {"": _WRITTEN},
    "scale": {"": _READ, "_value": _FLOAT, "_block": "int? {0}=None"},
    "result scale": {"": _WRITTEN, "_value": _FLOAT, "_block": "int? {0}=None"},
    "seed": {"": _READ, "_value": _INTEGER},
    "window": {"_left": _INTEGER, "_right": _INTEGER},
    "int": {"": _INTEGER},
    "hint": {"": _INTEGER},  # may be left out without changing the result
    "float": {"": _FLOAT},
    "bool": {"": "bool {0}=False"},
    "name": {"": "str? {0}=None"},
    "scratch": {},  # an operator has none, since a compiler plans memory itself
    "int setting": {},
    "bool setting": {},
}

KINDS = {
    operation: {name: kind for kind, names in rows for name in names.split()}
    for operation, rows in _native.signatures().items()
}
KINDS["attention_backward"] |= {
    name: kind for name, kind in KINDS["attention"].items() if name in DIFFERENTIABLE
}


def _names(*kinds: str) -> dict[str, tuple[str, ...]]:
    return {operation: tuple(x for x in names if names[x] in kinds) for operation, names in KINDS.items()}


RESULTS = _names("result", "result scale")
WRITTEN = _names("result", "result scale", "state")


class Signature:
    """The parameters of an operator, which are an operation's arguments but for the `omitted` ones."""

    def __init__(self, operation: str, omitted: Container[str] = ()) -> None:
        self.operation = operation
        kinds = {name: kind for name, kind in KINDS[operation].items() if name not in omitted}
        self.places = [(name, suffix) for name, kind in kinds.items() for suffix in _PLACES[kind]]
        self.text = ", ".join(_PLACES[kinds[name]][end].format(name + end) for name, end in self.places)
        if any(kind.endswith("setting") for kind in kinds.values()):
            self.places.append(("settings", ""))
            self.text += ", str? settings=None"

    def unflatten(self, values: Iterable[Any]) -> Arguments:
        """From the operator's positional arguments, of which the dispatcher leaves out trailing defaults."""
        arguments: Arguments = {}
        for (name, suffix), value in zip(self.places, values, strict=False):
            if value is None or value is False:
                continue
            if name == "settings":
                arguments |= {key: int(number) for key, number in (term.split("=") for term in value.split())}
                continue
            if suffix == "_left":
                value = value, None
            elif suffix == "_right":
                value = arguments.get(name, (None, None))[0], value
            elif suffix == "_block":
                value = Scale(arguments[name], value)
            arguments[name] = value
        return arguments


def refuse_tangent(name: str, tensor: Tensor) -> None:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise _native.UnsupportedError(f"{name} has a tangent, but Fovea has no forward-mode derivative")


def _tensor(name: str, value: Any) -> Any:
    if is_causal_bias(value):
        raise TypeError(f"{name} is a CausalBias, which holds no values: pass causal=True instead")
    require_dense(value, name)
    return value


def as_integer(value: Any) -> Any:
    if value is None or isinstance(value, (int, torch.SymInt)):
        return value
    return value.item() if isinstance(value, Tensor) else operator.index(value)


def _number(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise _native.UnsupportedError(f"Fovea has no backward pass for {name}: detach it")
        refuse_tangent(name, value)
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)


def _pair(name: str, value: Any) -> Any:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair, not {value!r}")
    return value


def _refuse_unknown(operation: str, name: str, value: Any) -> None:
    """But for an idle option of attention, which its backward pass may be given too."""
    if operation != "attention_backward" or name not in KINDS["attention"]:
        raise TypeError(f"{operation}() got an unexpected keyword argument '{name}'")
    if is_given(value):
        raise _native.UnsupportedError(f"Fovea has no backward pass for {name}")


def flatten(operation: str, arguments: Arguments) -> dict[str, Any]:
    """An operator's keyword arguments."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in KINDS[operation]:
            _refuse_unknown(operation, name, value)
            continue
        kind = KINDS[operation][name]
        if value is None or kind == "scratch":
            continue
        if kind == "hint" and is_compiling() and hasattr(value, "shape"):
            continue  # a compiled graph could read such a hint only by waiting for the device
        if kind == "list":
            flat[name] = [_tensor(name, part) for part in value]
        elif kind.endswith("setting"):
            number = (1 if value else 0) if kind == "bool setting" else operator.index(as_integer(value))
            flat["settings"] = f"{flat.get('settings', '')} {name}={number}".lstrip()
        elif kind == "window":
            flat[name + "_left"], flat[name + "_right"] = [as_integer(side) for side in _pair(name, value)]
        elif kind in ("int", "hint"):
            flat[name] = as_integer(value)
        elif kind == "seed" and not (isinstance(value, Tensor) and value.ndim):
            flat[name + "_value"] = (as_integer(value) + 2**63) % 2**64 - 2**63  # a schema's are signed
        elif kind == "float":
            flat[name] = _number(name, value)
        elif kind == "name":
            flat[name] = value
        elif kind == "bool":
            flat[name] = bool(value)
        elif kind.endswith("scale") and isinstance(value, (tuple, list)):
            data, block = _pair(name, value)
            flat[name], flat[name + "_block"] = _tensor(name, data), as_integer(block)
        elif kind.endswith("scale") and not isinstance(value, Tensor):
            flat[name + "_value"] = _number(name, value)
        else:
            flat[name] = _tensor(name, value)
    return flat
