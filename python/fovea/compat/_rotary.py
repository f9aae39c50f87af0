"""`flash_attn.layers.rotary`, in PyTorch's own operators. Tables are [positions, pairs]."""

import torch
from torch import Tensor

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    first, second = _split_pairs(x, interleaved)
    return _join_pairs(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is [..., tokens, heads, dim], and the tables have a row for each of its tokens."""
    channels = 2 * cos.shape[-1]
    if channels > x.shape[-1]:
        raise ValueError(f"cos has {cos.shape[-1]} pairs, which exceed x's {x.shape[-1]} channels")
    a, b = _split_pairs(x[..., :channels], interleaved)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat((_join_pairs(a * cos - b * sin, a * sin + b * cos, interleaved), x[..., channels:]), -1)


def _positions(x: Tensor, first: int | Tensor, offsets: Tensor | None) -> Tensor:
    """Of each token, given that of each sequence's first."""
    if offsets is None:
        token = torch.arange(x.shape[1], device=x.device)
        return token + (first.reshape(-1, 1) if isinstance(first, Tensor) else first)
    row = torch.arange(x.shape[0], dtype=offsets.dtype, device=x.device)
    sequence = torch.bucketize(row, offsets[1:-1], right=True)
    return row + (first - offsets[:-1])[sequence]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is [batch, tokens, heads, dim], or packed by `cu_seqlens`. `max_seqlen` is not needed."""
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = cos[positions].float(), sin[positions].float()
    rotated = apply_rotary_emb_torch(
        x.to(torch.float32, copy=inplace), cos, -sin if conjugate else sin, interleaved
    )
    return x.copy_(rotated) if inplace else rotated.to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates the keys of [batch, tokens, 2, heads, dim] in place."""
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place, on [batch, tokens, 3, heads, dim] or [batch, tokens, num_heads_q + 2 * kv_heads, dim]."""
    parts: tuple[int | slice, ...] = (0, 1)
    if qkv.ndim == 4:
        if num_heads_q is None:
            raise ValueError("a qkv of four axes needs num_heads_q")
        parts = (slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2))
    tables = (cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    for part, table in zip(parts, tables, strict=True):
        apply_rotary_emb(qkv[:, :, part], *table, interleaved, True, seqlen_offsets)
    return qkv


class RotaryEmbedding(torch.nn.Module):
    """With `scale_base` it is XPos, which also scales queries up and keys down with their position.

    Models subclass the original and read its tables, so the private names are the original's too.
    """

    inv_freq: Tensor
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _compute_inv_freq(self, device: torch.device | None = None) -> Tensor:
        inverse: Tensor = 1 / self.base ** (torch.arange(0, self.dim, 2, device=device).float() / self.dim)
        return inverse

    @torch.inference_mode(False)  # tables that were made in inference must serve in training too
    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if seqlen <= self._seq_len_cached and (self._cos_cached.device, self._cos_cached.dtype) == (
            device,
            dtype,
        ):
            return
        self._seq_len_cached = seqlen
        # Casting a model to 16 bits rounds its buffers, and the angles need fp32.
        inv_freq = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        position = torch.arange(seqlen, device=device)[:, None]
        angles = position * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self.scale_base is not None:
            decay = (torch.arange(0, self.dim, 2, device=device) / self.dim + 0.4) / 1.4
            scale = decay ** ((position - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / scale).to(dtype), (sin / scale).to(dtype)
            cos, sin = cos * scale, sin * scale
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` in place; or, with `kv`, the queries `qkv` and the keys of `kv`."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
