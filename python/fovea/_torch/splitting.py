"""vmap and DTensor. Both rest on sequences, and groups of heads, being independent of each other."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fovea._native import UnsupportedError
from fovea._torch.calls import BY_OPERATOR, Compute, named_tensors
from fovea._torch.schemas import RESULTS, WRITTEN, Signature
from fovea._types import Arguments, DType, Results, Wanted

Axes: TypeAlias = dict[str, int | None]
"""For each tensor, the axis that counts sequences or heads, from the right; None if it has no such axis.
A call with a tensor that is not listed is never cut or joined along that axis."""

_VECTORS = ("q", "k", "v", "q_v", "out", "d_out", "outs")
_STATISTICS = ("lse", "row_max", "d_lse", "lses")
_SCORES = ("mask", "mask_bits", "tree_mask", "bias")
_ROW_RANGES = ("row_starts", "row_ends")
_LENGTHS = ("q_lengths", "kv_lengths", "kv_starts")
_PLACES = ("q_offsets", "kv_offsets", "kv_slots", "page_table", "v_page_table")

_NEVER_SHORTENED = (*_VECTORS, "key_lists", "key_counts")  # the others may leave out leading axes

_BATCH_AXES: Axes = {
    **dict.fromkeys((*_VECTORS, *_SCORES, "key_lists"), -4),
    **dict.fromkeys((*_STATISTICS, "key_counts"), -3),
    **dict.fromkeys((*_ROW_RANGES, "alibi_slopes"), -2),
    **dict.fromkeys(_LENGTHS, -1),
    **dict.fromkeys(("sinks", "dropout_seed")),
}
_HEAD_AXES: Axes = {
    **dict.fromkeys(_SCORES, -3),
    **dict.fromkeys((*_VECTORS, "key_lists"), -2),
    **dict.fromkeys((*_STATISTICS, "key_counts", "alibi_slopes", "sinks"), -1),
    **dict.fromkeys((*_ROW_RANGES, *_LENGTHS, *_PLACES, "dropout_seed")),
}


def _length(tensor: Tensor, axis: int | None) -> int:
    return 1 if axis is None or tensor.ndim < -axis else tensor.shape[axis]


def _is_listed(name: str, tensor: Tensor, axes: Axes) -> bool:
    """8-bit arrays may have an extra axis, and their scales are not listed."""
    return name in axes and (name not in _VECTORS or tensor.itemsize > 1)


def _shares_keys(arguments: Arguments) -> bool:
    """Whether the first axis of k and v counts pages that any sequence may name, with no table to say so."""
    return bool(arguments.get("whole_cache"))


# ---- vmap ----


def _slices(size: int, dims: Any, values: Any) -> Iterator[Any]:
    """An operator's arguments for each index of the mapped axis."""

    def select(index: int, value: Any, dim: int | None) -> Any:
        return value if dim is None else value.select(dim, index)

    return (tree_map(partial(select, index), values, dims) for index in range(size))


def _move_to_front(value: Any, dim: int | None) -> Any:
    """A mapped last axis would leave gaps in what must have adjacent elements: lengths, tables and lists."""
    if dim is None:
        return value
    return value.movedim(dim, 0).contiguous() if dim in (-1, value.ndim - 1) else value.movedim(dim, 0)


def _joins_batch(arguments: Arguments, mapped: set[str], wanted: Wanted) -> bool:
    """Whether one call can serve the mapped axis as more sequences."""
    # Dropout depends on a sequence's index, and the gradients of bias and sinks are sums over sequences.
    if "q" not in arguments or arguments.get("dropout_p") or any(wanted[3:]) or _shares_keys(arguments):
        return False
    for name, tensor in named_tensors(arguments):
        if not _is_listed(name, tensor, _BATCH_AXES):
            return False
        axis, rank = _BATCH_AXES[name], tensor.ndim - (name in mapped)
        if name in mapped if axis is None else rank > -axis or (name in _NEVER_SHORTENED and rank < -axis):
            return False
    return True


def _join(tensor: Tensor, rank: int, is_mapped: bool, size: int, batch: int) -> Tensor:
    """[size * batch, ...] of `rank` axes, from a tensor that broadcasts to [size, batch, ...]."""
    tensor = tensor if is_mapped else tensor[None]
    tensor = tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]
    return tensor.expand(size, batch, *tensor.shape[2:]).flatten(0, 1)


def map_functional(
    signature: Signature, operator: Any, info: Any, dims: Any, *values: Any, **request: Any
) -> Any:
    """The vmap rule of an operator that returns its results."""
    size = info.batch_size
    values = tree_map(_move_to_front, values, dims)
    dims = tree_map(lambda dim: None if dim is None else 0, dims)
    arguments = signature.unflatten(values)
    mapped = {name for (name, _), dim in zip(signature.places, dims, strict=False) if dim is not None}
    if _joins_batch(arguments, mapped, request["wanted"]):
        batch = arguments["q"].shape[-4]
        for name, tensor in list(named_tensors(arguments)):
            if (axis := _BATCH_AXES[name]) is not None:
                tensor = _join(tensor, -axis, name in mapped, size, batch)
                # The library takes neither lengths nor the forward pass's results with a stride of 0.
                arguments[name] = tensor.contiguous() if name in (*_LENGTHS, "out", "lse") else tensor
        joined = BY_OPERATOR.compute(signature.operation, arguments, request["wanted"], request.get("dtype"))
        results = [None if result is None else result.unflatten(0, (size, batch)) for result in joined]
    else:
        each = zip(*[operator(*one, **request) for one in _slices(size, dims, values)], strict=True)
        results = [None if parts[0] is None else torch.stack(parts) for parts in each]
    return tuple(results), tuple(None if result is None else 0 for result in results)


def map_writing(signature: Signature, operator: Any, info: Any, dims: Any, *values: Any) -> tuple[None, None]:
    """The vmap rule of an operator that writes to its arguments."""
    for (name, _), value, dim in zip(signature.places, values, dims, strict=False):
        if name in WRITTEN[signature.operation] and isinstance(value, Tensor) and dim is None:
            raise UnsupportedError(f"vmap: {name} would be written once for each index, so it must be mapped")
    for one in _slices(info.batch_size, dims, values):
        operator(*one)
    return None, None


# ---- DTensor ----


def find_mesh(arguments: Arguments) -> Any:
    """The device mesh of a call's first DTensor, or None."""
    for _, tensor in named_tensors(arguments):
        if hasattr(tensor, "device_mesh"):  # importing the class takes long
            return tensor.device_mesh
    return None


def _choose_cuts(arguments: Arguments, mesh: Any) -> list[Axes | None]:
    """For each axis of the mesh, what it divides: the batch or the heads, where the first tensor is
    sharded so and all others can follow evenly; otherwise nothing, and every rank does the same work."""
    from torch.distributed.tensor import Replicate, Shard

    tensors = list(named_tensors(arguments))
    first_name, first = tensors[0]
    heads = {**_HEAD_AXES, **dict.fromkeys(_VECTORS, -3)} if arguments.get("heads_first") else _HEAD_AXES
    tables = [heads] if arguments.get("stacked") or _shares_keys(arguments) else [heads, _BATCH_AXES]
    shards = [1] * len(tables)
    cuts: list[Axes | None] = []
    for dim, placement in enumerate(getattr(first, "placements", [Replicate()] * mesh.ndim)):
        cuts.append(None)
        for i, axes in enumerate(tables):
            count = shards[i] * mesh.size(dim)
            if (
                type(placement) is Shard
                and placement.dim - first.ndim == axes[first_name]
                and all(_is_listed(name, tensor, axes) for name, tensor in tensors)
                and first.shape[placement.dim] % count == 0
                and all(
                    _length(x, axes[name]) == 1 or _length(x, axes[name]) % count == 0 for name, x in tensors
                )
            ):
                cuts[dim], shards[i] = axes, count
    return cuts


def compute_on_shards(
    compute: Compute,
    mesh: Any,
    operation: str,
    arguments: Arguments,
    wanted: Wanted,
    dtype: DType,
) -> Results:
    """`compute` on each rank's own part of DTensors. A tensor that is not one counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    cuts = _choose_cuts(arguments, mesh)

    def to_local(name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [to_local(name, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if not isinstance(value, DTensor):
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
        placements, gradients = [], []
        for axes in cuts:
            is_sharded = axes is not None and _length(value, axes[name]) > 1
            placements.append(Shard(value.ndim + axes[name]) if is_sharded else Replicate())  # type: ignore[index]
            # Each rank finds only its part of the gradient of a tensor that they share.
            gradients.append(placements[-1] if is_sharded or axes is None else Partial())
        return value.redistribute(mesh, placements).to_local(grad_placements=gradients)

    def from_local(name: str, result: Tensor) -> Tensor:
        placements = [Replicate() if axes is None else Shard(result.ndim + axes[name]) for axes in cuts]  # type: ignore[operator]
        return DTensor.from_local(result, mesh, placements, run_check=False)

    local = {name: to_local(name, value) for name, value in arguments.items()}
    if local.get("dropout_p"):  # ranks with the same seed must not drop the same weights in different shards
        for dim, axes in enumerate(cuts):
            if axes is not None:
                local["dropout_seed"] = local["dropout_seed"] + (mesh.get_local_rank(dim) << 16 * dim)
    results = zip(RESULTS[operation], compute(operation, local, wanted, dtype), strict=True)
    return tuple(None if result is None else from_local(name, result) for name, result in results)
