"""FlashAttention-3's private functions for each pass, with which libraries write their own autograd.

The scratch tensors that they return are empty.
"""

from torch import Tensor

from fovea.compat._cache import NewTokens, attend_to_cache
from fovea.compat._shared import differentiate, locate_sequences, translate

__all__ = ["_flash_attn_backward", "_flash_attn_forward"]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (out, lse, out_accum, lse_accum)."""
    options = translate(
        k,
        (window_size_left, window_size_right),
        **locate_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_k, page_table),
        q_lengths=seqused_q,
        kv_slots=kv_batch_idx,
        kv_starts=leftpad_k,
        scale=softmax_scale,
        causal=causal,
        q_v=qv,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        chunk=attention_chunk,
        softcap=softcap,
        splits=num_splits,
        sm_margin=sm_margin,
        out=out_,
    )
    new = NewTokens(
        k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_interleaved, seqlens_rotary
    )
    out, lse = attend_to_cache(q, k, v, options.get("kv_lengths"), new, True, options)
    assert lse is not None
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # spelled as in the original
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv."""
    options = locate_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_k)
    options.update(
        q_lengths=sequed_q, scale=softmax_scale, causal=is_causal, softcap=softcap, sm_margin=sm_margin
    )
    options = translate(k, (window_size_left, window_size_right), dq=dq, dk=dk, dv=dv, **options)
    return differentiate(dout, q, k, v, out, softmax_lse, options)
