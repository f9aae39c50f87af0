"""fovea.compat: FlashAttention's signatures, conventions and gradients."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from reference import (
    BOUND_8_BIT,
    assert_close,
    assert_matches,
    assert_same,
    attend,
    attend_each,
    exact,
    grid,
    ints,
    operands,
    paged,
    randn,
    rotate,
)

from bench.float64 import GRADIENT_BOUNDS
from fovea.compat import fa2, fa3

DESCALES = "q_descale=None k_descale=None v_descale=None"
LOCAL = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL_3 = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {LOCAL} num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)
TAIL_2 = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    fa3.flash_attn_func: f"q k v {TAIL_3}",
    fa3.flash_attn_varlen_func: f"q k v {VARLEN} seqused_q=None seqused_k=None {TAIL_3}",
    fa3.flash_attn_qkvpacked_func: f"qkv softmax_scale=None causal=False {DESCALES} {LOCAL} "
    "deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False",
    fa3.flash_attn_with_kvcache: f"q k_cache v_cache k=None v=None qv=None {CACHE} page_table=None "
    f"cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} "
    f"softmax_scale=None causal=False {LOCAL} rotary_interleaved=True scheduler_metadata=None num_splits=0 "
    "pack_gqa=None sm_margin=0 return_softmax_lse=False",
    fa3.flash_attn_combine: "out_partial lse_partial out=None out_dtype=None",
    fa3.get_scheduler_metadata: "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim "
    "cache_seqlens qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None "
    "cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1) "
    "attention_chunk=0 has_softcap=False num_splits=0 pack_gqa=None sm_margin=0",
    fa2.flash_attn_func: f"q k v {TAIL_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {TAIL_2}",
    fa2.flash_attn_kvpacked_func: f"q kv {TAIL_2}",
    fa2.flash_attn_varlen_func: f"q k v {VARLEN} {TAIL_2} block_table=None",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {TAIL_2}",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {VARLEN} {TAIL_2}",
    fa2.flash_attn_with_kvcache: f"q k_cache v_cache k=None v=None {CACHE} block_table=None "
    "softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True "
    "alibi_slopes=None num_splits=0 return_softmax_lse=False",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda f: f"{f.__module__[-3:]}.{f.__name__}")
def test_signature(function):
    parameters = inspect.signature(function).parameters.values()
    spelled = [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters]
    assert spelled == SIGNATURES[function].split()


def assert_flash(result, expected):
    """FlashAttention's lse has its heads before its queries."""
    assert result[1].is_contiguous()
    assert_matches((result[0], result[1].transpose(-1, -2)), expected)


def test_dense(device):
    q, k, v = operands(device)
    p, j = grid(37, 70)
    options = {"window_size": (9, -1), "softcap": 4.0, "return_attn_probs": True}
    assert_flash(
        fa3.flash_attn_func(q, k, v, 0.2, True, attention_chunk=16, num_splits=2, **options),
        attend(q, k, v, (j >= p - 9) & (j // 16 == p // 16), causal=True, scale=0.2, softcap=4.0),
    )
    slopes = torch.rand(2, 4)
    alibi = -slopes[:, :, None, None] * (p - j).abs()
    result = fa2.flash_attn_func(q, k, v, 0.0, 0.2, alibi_slopes=slopes.to(device), **options)
    assert len(result) == 3
    assert_flash(result, attend(q, k, v, j >= p - 9, scale=0.2, softcap=4.0, bias=alibi))


def test_lse_of_an_empty_row(device):
    q, k, v = operands(device, queries=3, keys=2)
    for module, empty in [(fa2, torch.inf), (fa3, -torch.inf)]:
        out, lse, *_ = module.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        assert not out[:, 0].any()
        assert (lse[..., 0] == empty).all()


def test_fused_tensors(device):
    qkv = randn(2, 30, 3, 4, 64, device=device)
    q, k, v = qkv.unbind(2)
    expected, offsets = attend(q, k, v, causal=True)[0], ints([0, 30, 60], device)
    flat = qkv.flatten(0, 1)
    for out in [
        fa3.flash_attn_qkvpacked_func(qkv, causal=True),
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=4),
        fa2.flash_attn_qkvpacked_func(qkv, causal=True),
        fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True),
        fa2.flash_attn_varlen_qkvpacked_func(flat, offsets, 30, causal=True),
        fa2.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 30, 30, causal=True),
    ]:
        assert_close(out.view(expected.shape), expected)
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3))


# Each takes qkv [2, 30, 3, 4, 64], the same with its two sequences packed, and their offsets.
FORMS = {
    "fa2": lambda qkv, flat, at: partial(fa2.flash_attn_func, *qkv.unbind(2)),
    "fa2-qkv": lambda qkv, flat, at: partial(fa2.flash_attn_qkvpacked_func, qkv),
    "fa2-kv": lambda qkv, flat, at: partial(fa2.flash_attn_kvpacked_func, qkv[:, :, 0], qkv[:, :, 1:]),
    "fa2-varlen-qkv": lambda qkv, flat, at: partial(fa2.flash_attn_varlen_qkvpacked_func, flat, at, 30),
    "fa2-varlen-kv": lambda qkv, flat, at: partial(
        fa2.flash_attn_varlen_kvpacked_func, flat[:, 0], flat[:, 1:], at, at, 30, 30
    ),
    "fa3": lambda qkv, flat, at: partial(fa3.flash_attn_func, *qkv.unbind(2)),
    "fa3-qkv": lambda qkv, flat, at: partial(fa3.flash_attn_qkvpacked_func, qkv.flatten(2, 3), num_heads_q=4),
    "fa3-varlen": lambda qkv, flat, at: partial(fa3.flash_attn_varlen_func, *flat.unbind(1), at, at, 30, 30),
}


@pytest.mark.parametrize(
    ("form", "dropout"), [(form, p) for form in FORMS for p in ([0, 0.25] if "fa2" in form else [0])]
)
def test_gradients(device, form, dropout):
    def call(qkv):
        torch.manual_seed(1)
        options = {"causal": True, "window_size": (9, -1)} | ({"dropout_p": dropout} if dropout else {})
        return FORMS[form](qkv, qkv.flatten(0, 1), ints([0, 30, 60], device))(**options).view(2, 30, 4, 64)

    qkv, d_out = randn(2, 30, 3, 4, 64, device=device).requires_grad_(), randn(2, 30, 4, 64, device=device)
    # With equal scores and a channel for each key, an output row shows which weights were kept.
    probe = torch.zeros_like(qkv)
    probe[:, :, 2] = torch.eye(30, 64)[:, None]
    kept, (p, j) = call(probe)[..., :30].transpose(1, 2).cpu() > 0, grid(30, 30)
    visible = (j <= p) & (j >= p - 9)
    assert kept[:, :, visible].float().mean().item() == pytest.approx(1 - dropout, abs=0.05)

    out, exact_qkv = call(qkv), exact(qkv).requires_grad_()
    expected, _ = attend(*exact_qkv.unbind(2), visible, dropout=kept.double() / (1 - dropout))
    assert_close(out, expected)
    (gradient,) = torch.autograd.grad(out, qkv, d_out)
    (wanted,) = torch.autograd.grad(expected, exact_qkv, exact(d_out))
    for part in range(3):
        assert_close(gradient[:, :, part], wanted[:, :, part], GRADIENT_BOUNDS[qkv.dtype], typical_row=True)


def test_varlen(device):
    q, (_, k, v) = randn(12, 4, 64, device=device), operands(device, keys=32)
    expected = attend_each(q.split([5, 7]), [k[0], k[1, :20]], [v[0], v[1, :20]], causal=True)
    sizes = ints([0, 5, 12], device), ints([0, 32, 52], device), 7, 32
    options = {"causal": True, "return_attn_probs": True}
    packed = q, k.flatten(0, 1), v.flatten(0, 1)
    assert_flash(fa2.flash_attn_varlen_func(*packed, *sizes, **options), expected)
    (k_pool, table), (v_pool, _) = paged(k, 16), paged(v, 16)
    assert_flash(
        fa2.flash_attn_varlen_func(q, k_pool, v_pool, *sizes, block_table=table, **options), expected
    )
    whole, used = ints([0, 32, 64], device), ints([32, 20], device)
    assert_flash(fa3.flash_attn_varlen_func(*packed, sizes[0], whole, 7, 32, None, used, **options), expected)


def test_descales_are_per_kv_head(device):
    q, k, v = operands(device, dtype=torch.float8_e4m3fn)
    scales = torch.rand(3, 2, 2) + 0.5
    out = fa3.flash_attn_func(q, k, v, None, False, None, *scales.to(device))
    sq, sk, sv = scales[:, :, None, :, None]
    assert out.dtype == torch.bfloat16
    assert_close(
        out, attend(exact(q) * sq.repeat_interleave(2, 2), exact(k) * sk, exact(v) * sv)[0], BOUND_8_BIT
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("module", "results"), [(fa2, 2), (fa3, 4)], ids=["fa2", "fa3"])
def test_cache_with_rotary_embedding(device, module, results, causal):
    q, k, v = operands(device, queries=3, keys=3)
    _, k_cache, v_cache = operands(device, batch=3, keys=40)
    angles = torch.rand(40, 16).to(device) * 6
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    lengths, slots, starts = [20, 7], [2, 0], [4, 0]
    places = {"cache_seqlens": lengths, "cache_batch_idx": slots, "cache_leftpad": starts}
    places = {name: ints(values, device) for name, values in places.items()}
    result = module.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos=cos,
        rotary_sin=sin,
        causal=causal,
        return_softmax_lse=True,
        **places,
    )
    assert len(result) == results
    assert places["cache_seqlens"].tolist() == lengths
    for b, (length, slot, start) in enumerate(zip(lengths, slots, starts, strict=True)):
        new = torch.arange(length, length + 3)
        assert_close(k_cache[slot, new], rotate(k[b], cos, sin, new, interleaved=True))
        assert torch.equal(v_cache[slot, new], v[b])
        rotated = rotate(q[b], cos, sin, new if causal else [length] * 3, interleaved=True)
        keys, values = k_cache[slot, start : length + 3], v_cache[slot, start : length + 3]
        assert_flash((result[0][b], result[1][b]), attend(rotated, keys, values, causal=causal))


def test_paged_cache_with_packed_tokens(device):
    _, k, v = operands(device, keys=32)
    q, offsets = randn(5, 4, 64, device=device), ints([0, 1, 5], device)
    expected = attend_each(q.split([1, 4]), [k[0, :11], k[1, :14]], [v[0, :11], v[1, :14]], causal=True)[0]
    new = [torch.cat([x[0, 10:11], x[1, 10:14]]) for x in (k, v)]
    k[:, 10:] = v[:, 10:] = torch.nan
    (k_pool, table), (v_pool, _) = paged(k, 4), paged(v, 4)
    metadata = fa3.get_scheduler_metadata(2, 4, 32, 4, 2, 64, ints([10, 10], device))
    out = fa3.flash_attn_with_kvcache(
        q,
        k_pool,
        v_pool,
        *new,
        cache_seqlens=10,
        page_table=table,
        cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets,
        max_seqlen_q=4,
        causal=True,
        scheduler_metadata=metadata,
    )
    assert_close(out, expected)


@pytest.mark.parametrize("module", [fa2, fa3], ids=["fa2", "fa3"])
@pytest.mark.parametrize("number", [np.int64, np.array, np.int32, torch.tensor], ids=lambda x: x.__name__)
def test_any_kind_of_integer(device, module, number):
    q, k, v = operands(device, queries=3, keys=40)
    expected = module.flash_attn_with_kvcache(q, k, v, cache_seqlens=30, window_size=(9, -1), num_splits=2)
    for window in ([number(9), number(-1)], np.array([9, -1]), torch.tensor([9, -1])):
        options = {"cache_seqlens": number(30), "window_size": window, "num_splits": number(2)}
        assert torch.equal(module.flash_attn_with_kvcache(q, k, v, **options), expected)
    packed = (
        q.flatten(0, 1),
        k.flatten(0, 1),
        v.flatten(0, 1),
        ints([0, 3, 6], device),
        ints([0, 40, 80], device),
    )
    out = module.flash_attn_varlen_func(*packed, number(3), number(40))
    assert torch.equal(out, module.flash_attn_varlen_func(*packed, 3, 40))


def test_autocast_casts_only_what_the_original_refuses(device):
    def calls(q, k, v):
        return fa2.flash_attn_func(q, k, v), fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=9)

    halves = operands(device, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        kept, cast = calls(*halves), calls(halves[0].float(), *halves[1:])
    assert_same(kept, calls(*halves))
    assert_same(cast, calls(*[x.bfloat16() for x in halves]))


def test_vectors_with_gaps(device):
    q, k, v = operands(device, queries=3, keys=40)
    columns = ints([[1, 30, 4], [0, 20, 0]], device)
    slots, lengths, starts = columns.unbind(1)
    out = fa3.flash_attn_with_kvcache(
        q, k, v, cache_batch_idx=slots, cache_seqlens=lengths, cache_leftpad=starts
    )
    assert_close(out[0], attend(q[0], k[1, 4:30], v[1, 4:30])[0])
    assert_close(out[1], attend(q[1], k[0, :20], v[0, :20])[0])
    sinks = torch.randn(8, device=device)[::2]
    assert_close(fa3.flash_attn_func(q, k, v, sinks=sinks), attend(q, k, v, sinks=sinks)[0])


@pytest.mark.parametrize("appended", [False, True])
@pytest.mark.parametrize(
    "name",
    ["rotary_seqlens", "rotary_sin", "k_descale", "softcap", "attention_chunk", "num_splits", "max_seqlen_q"],
)
def test_idle_options_change_nothing(device, name, appended):
    q, k_cache, v_cache = operands(device, queries=3, keys=40)
    new = operands(device, keys=3)[1:] if appended else ()
    value = {
        "rotary_seqlens": ints([5, 6], device),
        "rotary_sin": randn(40, 16, device=device),
        "k_descale": torch.rand(2, 2).to(device),
        "max_seqlen_q": 3,
    }.get(name, -1)
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, *new, cache_seqlens=20, **{name: value})
    assert torch.equal(out, fa3.flash_attn_with_kvcache(q, k_cache, v_cache, *new, cache_seqlens=20))


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=["bf16", "e4m3"])
def test_tokens_join_a_scaled_cache(device, dtype, rotary):
    """16-bit tokens are real values, and 8-bit ones are stored values, like those of the cache."""
    q, k, v = operands(device, queries=3, keys=3, dtype=dtype)
    _, k_cache, v_cache = operands(device, keys=40, dtype=torch.float8_e4m3fn)
    descales = (torch.rand(2, 2, 2) + 0.5) * (0.05 if dtype == torch.bfloat16 else 1)
    options = {"k_descale": descales[0].to(device), "v_descale": descales[1].to(device), "causal": True}
    if rotary:
        angles = torch.rand(40, 16).to(device) * 6
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        options |= {"rotary_cos": cos, "rotary_sin": sin}
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=9, **options)

    if rotary:
        q, k = (
            torch.stack([rotate(x, cos, sin, [9, 10, 11], interleaved=True) for x in xs]) for xs in (q, k)
        )
    scales = descales[:, :, None, :, None]
    keys, values = (
        exact(cache[:, :12]) * scale for cache, scale in zip((k_cache, v_cache), scales, strict=True)
    )
    for stored, tokens, scale in zip((keys, values), (k, v), scales, strict=True):
        assert_close(stored[:, 9:], exact(tokens) * (1 if dtype == torch.bfloat16 else scale), BOUND_8_BIT)
    assert_close(out, attend(q.to(dtype), keys, values, causal=True)[0], BOUND_8_BIT)


def test_a_refused_call_leaves_the_cache_alone():
    (q, k, v), (_, k_cache, v_cache) = operands("cpu", queries=3, keys=3), operands("cpu", keys=40)
    before = k_cache.clone()
    with pytest.raises(ValueError, match="splits"):
        fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=9, num_splits=999)
    assert torch.equal(k_cache, before)


def test_appending_to_tensors_without_memory():
    def step(q, k, v, k_cache, v_cache):
        return fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=9), k_cache

    inputs = *operands("cpu", queries=3, keys=3), *operands("cpu", keys=40)[1:]
    assert step(*[x.to("meta") for x in inputs])[0].shape == inputs[0].shape
    mapped = torch.vmap(step)(*[x[None].clone() for x in inputs])
    assert all(torch.equal(ours[0], theirs) for ours, theirs in zip(mapped, step(*inputs), strict=True))


def test_a_page_table_that_the_batch_shares(device):
    q, k, v = operands(device, queries=3, keys=16)
    out = fa2.flash_attn_with_kvcache(q, k, v, block_table=ints([0, 1], device).expand(2, 2))
    assert_close(out, attend(q, *(x.flatten(0, 1).expand(2, -1, -1, -1) for x in (k, v)))[0])


def test_combine(device):
    q, k, v = operands(device)
    parts = [attend(q, k[:, keys], v[:, keys]) for keys in (slice(30), slice(30, 70))]
    outs, lses = (torch.stack(pieces).to(device, torch.float32) for pieces in zip(*parts, strict=True))
    assert_matches(fa3.flash_attn_combine(outs, lses.mT.contiguous().mT), attend(q, k, v))


def test_refusals():
    q, k, v = operands("cpu")
    with pytest.raises(ValueError, match="cache_seqlens"):
        fa3.flash_attn_with_kvcache(q, k, v, k, v)
    with pytest.raises(ValueError, match="need new k and v"):
        fa2.flash_attn_with_kvcache(q, k, v, rotary_cos=torch.ones(9, 8), rotary_sin=torch.ones(9, 8))


def test_the_engines_keywords(device):
    q, k, v = operands(device, queries=3, keys=32)
    sinks = torch.randn(4).to(device) + 3
    expected = attend(q, k, v, sinks=sinks)[0]
    (k_pool, table), (v_pool, _) = paged(k, 16), paged(v, 16)
    engine = {"sinks": sinks, "block_table": table}
    assert_close(fa3.flash_attn_func(q, k, v, sinks=sinks), expected)
    assert_close(fa3.flash_attn_with_kvcache(q, k_pool, v_pool, **engine), expected)
    sizes = ints([0, 3, 6], device), None, 3, 32
    out = fa3.flash_attn_varlen_func(
        q.flatten(0, 1), k_pool, v_pool, *sizes, seqused_k=ints([32, 32], device), **engine
    )
    assert_close(out, expected.flatten(0, 1))
