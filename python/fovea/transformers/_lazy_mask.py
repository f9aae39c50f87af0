"""Eager attention's mask, built only if something other than Fovea looks at it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# Whatever is not listed here builds the mask, which is always right. torch.compile asks most of these.
_VIEWS = [getattr(torch.Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")]
_QUESTIONS = (
    *("size", "dim", "ndimension", "numel", "element_size", "stride", "storage_offset", "untyped_storage"),
    *("get_device", "is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference"),
    *("_is_view", "_is_zerotensor", "__len__"),
)
_KEEP_VALUES = (torch.Tensor.contiguous, torch.Tensor.detach)


def _needs_no_values(func: Callable[..., Any]) -> bool:
    return func not in _VIEWS if func.__name__ == "__get__" else func.__name__ in _QUESTIONS


def listed_keys(indices: torch.Tensor, keys: int) -> torch.Tensor:
    """bool [batch, 1, queries, keys], from `indices` [batch, queries, n], where -1 names no key."""
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    listed = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool).scatter_(2, columns, True)
    return listed[:, None, :, :keys]


def _build(form: torch.Tensor | None, causal: bool, like: torch.Tensor) -> torch.Tensor:
    queries, keys = like.shape[2:]
    key = torch.arange(keys, device=like.device)
    if form is None:
        visible = key <= (torch.arange(keys - queries, keys, device=like.device)[:, None] if causal else keys)
    elif form.ndim == 3:
        visible = listed_keys(form, keys)
    else:
        visible = form if form.dtype == torch.bool else (form[..., :1] <= key) & (key < form[..., 1:])
    hidden = torch.full(like.shape, torch.finfo(like.dtype).min, dtype=like.dtype, device=like.device)
    return hidden.masked_fill_(visible, 0)


class LazyMask(torch.Tensor):
    """[batch, 1, queries, keys], with 0 where a key is visible and the type's minimum elsewhere.

    Models add to their masks, slice them, and compute attention from them themselves. The first such use
    builds `dense`, which is the mask from then on, since it may be written to. Until then, the tensor's
    own memory is one NaN.
    """

    form: torch.Tensor | None
    """As `make_mask` returns it; or with three axes, the `indices` of a layer that chooses its keys."""
    causal: bool
    """Whether a `form` of None is causal attention."""
    dense: torch.Tensor | None

    def build(self) -> torch.Tensor:
        """The mask as an ordinary tensor."""
        if self.dense is None:
            self.dense = _build(self.form, self.causal, self)
        return self.dense

    def _moved(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """`Tensor.to`, with which device maps and sharded training prepare each layer's arguments."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not target.is_floating_point():
            return self.build().to(*args, **kwargs)
        if target.dtype == self.dtype and target.device == self.device and not kwargs.get("copy"):
            return self
        form = None if self.form is None else self.form.to(target.device)
        return lazy_mask(form, self.causal, self.shape, target.dtype, target.device)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _needs_no_values(func):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyMask) and args[0].dense is None:
            if func in _KEEP_VALUES:
                return args[0]
            if func is torch.Tensor.to:
                return args[0]._moved(*args[1:], **kwargs)
        built_args, built_kwargs = tree_map_only(LazyMask, LazyMask.build, (args, kwargs))
        return func(*built_args, **built_kwargs)


def lazy_mask(
    form: torch.Tensor | None,
    causal: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
) -> torch.Tensor:
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    if type(placeholder) is not torch.Tensor:  # such as torch.export's, which can have no other class
        return _build(form, causal, placeholder)
    mask = placeholder.as_subclass(LazyMask)
    mask.form = form
    mask.causal = causal
    mask.dense = None
    return mask
