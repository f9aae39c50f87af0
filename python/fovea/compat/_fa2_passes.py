"""FlashAttention-2's private functions for each pass, with which libraries write their own autograd.

The forward ones return (out, lse, S_dmask, rng_state), and the backward ones fill dq, dk and dv. S_dmask is
empty, and so is the scratch tensor that the backward ones return. `return_softmax`, `deterministic` and
`zero_tensors` are not needed: Fovea always gives the same bits and writes every row.
"""

from typing import Any

import torch
from torch import Tensor

from fovea.compat._shared import attend, differentiate, locate_sequences, mark_empty_rows, translate

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _forward(q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], **options: Any) -> Results:
    rng_state = q.new_empty(2, dtype=torch.int64)
    if options["dropout_p"]:
        options["dropout_seed"] = rng_state.random_()
    out, lse = attend(q, k, v, True, translate(k, window, **options))
    assert lse is not None
    return out, mark_empty_rows(lse), out.new_empty(0), rng_state


def _backward(
    tensors: tuple[Tensor, ...], window: tuple[int, int], rng_state: Tensor | None, **options: Any
) -> Tensor:
    d_out, q, k, v, out, lse = tensors
    if options["dropout_p"]:
        if rng_state is None:
            raise ValueError("dropout_p needs the rng_state that the forward pass returned")
        options["dropout_seed"] = rng_state
    lse = lse.masked_fill(lse == torch.inf, -torch.inf)
    return differentiate(d_out, q, k, v, out, lse, translate(k, window, **options))


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    window = window_size_left, window_size_right
    scores = {"scale": softmax_scale, "softcap": softcap, "alibi_slopes": alibi_slopes}
    return _forward(q, k, v, window, dropout_p=dropout_p, causal=causal, **scores)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    return _forward(
        q,
        k,
        v,
        (window_size_left, window_size_right),
        **locate_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, block_table),
        kv_starts=leftpad_k,
        dropout_p=dropout_p,
        causal=causal,
        scale=softmax_scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        splits=num_splits,
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    tensors, window = (dout, q, k, v, out, softmax_lse), (window_size_left, window_size_right)
    scores = {"scale": softmax_scale, "softcap": softcap, "alibi_slopes": alibi_slopes}
    return _backward(
        tensors, window, rng_state, dq=dq, dk=dk, dv=dv, dropout_p=dropout_p, causal=causal, **scores
    )


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    tensors, window = (dout, q, k, v, out, softmax_lse), (window_size_left, window_size_right)
    options = locate_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options.update(scale=softmax_scale, softcap=softcap, alibi_slopes=alibi_slopes, dq=dq, dk=dk, dv=dv)
    return _backward(tensors, window, rng_state, dropout_p=dropout_p, causal=causal, **options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
