"""fovea.compat.flash_mla. Records are laid out and decoded here, from each format's definition."""

import pytest
import torch
from reference import assert_close, assert_lse_close, attend, ints, listing_bias, paged, randn, scores

import fovea
from fovea.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
PAGES, HEADS = 6, 5
SINKS = torch.tensor([0.5, -torch.inf, torch.inf, 30, -2])


def raw(tensor):
    return tensor.view(torch.uint8)


def scaled(values, scales):
    return (values.float().unflatten(-1, (scales.shape[-1], -1)) * scales.float()[..., None]).flatten(-2)


def random_cache(record, page):
    """The bytes [pages, page, 1, record], in pages with gaps between them, and the values that they hold."""
    rows = (PAGES, page, 1)
    narrow, rotary = torch.randn(*rows, 512).to(E4M3), randn(*rows, 64)
    exponents = torch.randint(125, 128, (*rows, 16), dtype=torch.uint8)
    powers = 2 ** (exponents - 127.0)
    if record == 656:
        scales = torch.rand(*rows, 4)
        data = torch.cat([raw(narrow), raw(scales), raw(rotary)], -1)
        values = torch.cat([scaled(narrow, scales), rotary], -1)
    elif record == 584:
        elements = torch.cat([raw(narrow)[..., :448], raw(rotary)], -1)
        data = torch.cat([elements.flatten(1), exponents[..., :8].flatten(1)], 1)
        values = torch.cat([scaled(narrow[..., :448], powers[..., :7]), rotary], -1)
    elif record == 528:
        data, values = torch.cat([raw(narrow), exponents], -1), scaled(narrow, powers)
    else:
        codes, scales = torch.randint(16, (*rows, 512)), (torch.rand(*rows, 32) / 2).to(E4M3)
        data = torch.cat([(codes[..., ::2] | codes[..., 1::2] << 4).byte(), raw(scales)], -1)
        values = scaled(E2M1[codes], scales)
    gap = 576 - page * record % 576
    return torch.nn.functional.pad(data.flatten(1), (0, gap)), values


def on_device(pages, page, record, device):
    return pages.to(device)[:, : page * record].view(E4M3).unflatten(1, (page, 1, record))


def expect(q, kv, bias, sinks=None, **options):
    """The result, with the sinks, and FlashMLA's lse, without them."""
    out, lse = attend(q, kv, kv[..., :512], bias=bias, **options)
    if sinks is not None:
        out = out * torch.sigmoid(lse - sinks).nan_to_num()[..., None]
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decoding(device, causal):
    q, kv = randn(2, 2, 6, 576, device=device), randn(2, 128, 2, 576, device=device)
    (pool, table), lengths = paged(kv, 64), ints([100, 0], device)
    out, lse = flash_mla_with_kvcache(
        q, pool, table, lengths, 512, *get_mla_metadata(lengths, 6, 2), causal=causal
    )
    expected_out, expected_lse = expect(q[0], kv[0, :100], None, causal=causal)
    assert_close(out[0], expected_out)
    assert_lse_close(lse[0], expected_lse.T)
    assert not out[1].any()
    assert lse[1].isposinf().all()


@pytest.mark.parametrize(
    "records", [(656,), (656, 656), (584,), (584, 584), (584, 288), (528,), (528, 288)], ids=str
)
def test_sparse_decoding(device, records, monkeypatch):
    monkeypatch.setattr("fovea.compat.flash_mla._COPIED_ROWS", 100)
    q = randn(3, 2, HEADS, 576 if records[0] == 656 else 512, device=device)
    names = (
        ("k_cache", "indices", "topk_length"),
        ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
    )
    given, all_values, biases = {}, [], []
    for record, page, own_names in zip(records, (7, 2), names, strict=False):
        pages, values = random_cache(record, page)
        indices, lengths = torch.randint(-1, PAGES * page, (3, 2, 20)).int(), ints([20, 0, 7])
        tensors = on_device(pages, page, record, device), indices.to(device), lengths.to(device)
        given |= dict(zip(own_names, tensors, strict=True))
        all_values.append(values.flatten(0, 1).expand(3, -1, -1, -1))
        biases.append(listing_bias(q, all_values[-1], indices[:, :, None], lengths[:, None, None]))

    given |= {"block_table": None, "cache_seqlens": None, "tile_scheduler_metadata": get_mla_metadata()[0]}
    out, lse = flash_mla_with_kvcache(
        q, head_dim_v=512, is_fp8_kvcache=True, attn_sink=SINKS.to(device), **given
    )
    expected_out, expected_lse = expect(q, torch.cat(all_values, 1), torch.cat(biases, -1), SINKS)
    assert_close(out, expected_out)
    assert_lse_close(lse, expected_lse.mT)


@pytest.mark.compiler
def test_sparse_decoding_compiles(device):
    q, indices = (
        randn(3, 2, HEADS, 512, device=device),
        torch.randint(-1, 12, (3, 2, 20), device=device).int(),
    )
    first, extra = (on_device(random_cache(record, 2)[0], 2, record, device) for record in (584, 288))
    options = {"indices": indices, "extra_k_cache": extra, "extra_indices_in_kvcache": indices}
    compiled = torch.compile(flash_mla_with_kvcache, backend="eager", fullgraph=True)
    ours, eager = (f(q, first, None, None, 512, None, **options) for f in (compiled, flash_mla_with_kvcache))
    assert_close(ours[0], eager[0])
    assert_lse_close(ours[1], eager[1])


@pytest.mark.parametrize("dim", [512, 576])
def test_sparse_prefill(device, dim):
    q, kv = randn(4, HEADS, dim, device=device), randn(50, 1, dim, device=device)
    indices, lengths = torch.randint(-5, 55, (4, 1, 24), device=device).int(), ints([24, 0, 9, 24], device)
    indices[3, 0, :2] = ints([-(2**31), 2**31 - 1])
    with torch.autocast(device, torch.float16):
        out, top, lse = flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, SINKS.to(device), lengths)
    bias = listing_bias(q, kv, indices, lengths[:, None])
    expected_out, expected_lse = expect(q, kv, bias, SINKS, scale=0.05)
    assert out.dtype == torch.bfloat16
    assert_close(out, expected_out)
    assert_lse_close(lse, expected_lse)
    assert_lse_close(top, scores(q, kv, bias.isfinite(), scale=0.05).amax(-1).T)


MIXED = {
    "q": randn(1, 1, 2, 576),
    "k_cache": torch.zeros(1, 2, 1, 656, dtype=torch.uint8),
    "extra_k_cache": randn(1, 2, 1, 576),
}


@pytest.mark.parametrize(
    ("changes", "refusal", "words"),
    [
        ({"k_cache": torch.zeros(1, 2, 1, 600, dtype=torch.uint8)}, ValueError, "no format"),
        ({"causal": True}, ValueError, "causal must be False"),
        ({"indices": None}, ValueError, "block_table and cache_seqlens"),
        ({"extra_indices_in_kvcache": None}, ValueError, "extra_indices_in_kvcache must be"),
        ({"extra_k_cache": None}, ValueError, "need extra_k_cache"),
        ({"indices": ints([[[0], [0]]])}, ValueError, "indices must be a tensor"),
        (MIXED, fovea.UnsupportedError, "the same"),
    ],
)
def test_mistakes(changes, refusal, words):
    cache, indices = torch.zeros(1, 2, 1, 528, dtype=torch.uint8), ints([[[0]]])
    call = {"q": randn(1, 1, 2, 512), "k_cache": cache, "block_table": None, "cache_seqlens": None}
    call |= {"head_dim_v": 512, "tile_scheduler_metadata": get_mla_metadata()[0], "indices": indices}
    with pytest.raises(refusal, match=words):
        flash_mla_with_kvcache(
            **call | {"extra_k_cache": cache, "extra_indices_in_kvcache": indices} | changes
        )
