"""fovea.merge and fovea.append."""

import pytest
import torch
from reference import assert_close, assert_matches, assert_same, attend, ints, operands, paged, randn, rotate

import fovea


def partial_results(q, k, v, count):
    pieces = zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)
    results = [fovea.attention(q, k, v, out_dtype=torch.float32, return_lse=True) for k, v in pieces]
    return zip(*results, strict=True)


@pytest.mark.parametrize("count", [1, 3, 17])
def test_merge(device, count):
    q, k, v = operands(device)
    outs, lses = partial_results(q, k, v, count)
    sinks = randn(4, device=device)
    result = fovea.merge(outs, lses, sinks=sinks, out_dtype=torch.bfloat16)
    assert_matches(result, attend(q, k, v, sinks=sinks))
    packed = fovea.merge(torch.stack(outs)[:, 0], torch.stack(lses)[:, 0], out_dtype=torch.bfloat16)
    assert_matches(packed, attend(q[0], k[0], v[0]))


def test_merge_in_place_does_not_read_an_empty_part(device):
    q, k, v = operands(device)
    outs, lses = partial_results(q, k, v, 2)
    outs, lses = [*outs, torch.full_like(outs[0], torch.nan)], [*lses, torch.full_like(lses[0], -torch.inf)]
    out, lse = fovea.merge(outs, lses, out=outs[0], lse=lses[0])
    assert out is outs[0]
    assert_matches((out.bfloat16(), lse), attend(q, k, v))


def test_merge_refuses_parts_that_do_not_pair_up():
    out, lse = torch.zeros(2, 3, 4, 8), torch.zeros(2, 3, 4)
    for outs, lses in [([], []), ([out, out], [lse]), (out, lse[:1]), (out[:0], lse[:0])]:
        with pytest.raises(ValueError, match="as many parts"):
            fovea.merge(outs, lses)
    with pytest.raises(TypeError, match="both be lists"):
        fovea.merge([out], lse)


def test_append_packed_tokens_to_pages(device):
    _, k_cache, v_cache = operands(device, keys=32)
    k, v = randn(2, 7, 2, 64, device=device)
    (k_pool, table), (v_pool, _) = paged(k_cache, 4), paged(v_cache, 4)
    lengths = ints([3, 30], device)
    offsets = ints([0, 5, 7], device)
    fovea.append(
        k, v, k_pool, v_pool, lengths=lengths, page_table=table, offsets=offsets, new_lengths=lengths
    )
    assert lengths.tolist() == [8, 32]
    for new, cache, pool in [(k, k_cache, k_pool), (v, v_cache, v_pool)]:
        cache[0, 3:8], cache[1, 30:] = new[:5], new[5:]
        assert torch.equal(pool, paged(cache, 4)[0])


def test_append_to_listed_rows_of_an_8_bit_cache(device):
    k = randn(3, 2, 64, device=device)
    cache = torch.zeros(2, 4, 2, 64, device=device).to(torch.float8_e4m3fn)
    fovea.append(k, None, cache, None, destinations=torch.tensor([6, -1, 1], device=device), k_scale=0.5)
    expected = torch.zeros(8, 2, 64, device=device)
    expected[[6, 1]] = (2 * k[[0, 2]]).to(cache.dtype).float()
    assert torch.equal(cache.float().flatten(0, 1), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_append_with_rotary_embedding(device, interleaved):
    q, k, v = operands(device, batch=1, queries=3, keys=3)
    k_cache, v_cache = torch.zeros(2, 2, 16, 2, 64, dtype=k.dtype, device=device)
    angles = torch.rand(20, 16).to(device) * 6
    cos, sin = angles.cos(), angles.sin()
    places = {"lengths": [5], "slots": [1], "positions": [11], "counts": [2]}
    places = {name: ints(values, device) for name, values in places.items()}
    rotated = fovea.append(k, v, k_cache, v_cache, cos=cos, sin=sin, interleaved=interleaved, q=q, **places)
    assert_close(rotated[0], rotate(q[0], cos, sin, [11, 12, 13], interleaved))
    assert_close(k_cache[1, 5:7], rotate(k[0, :2], cos, sin, [11, 12], interleaved))
    assert torch.equal(v_cache[1, 5:7], v[0, :2])
    assert not k_cache[1, 7:].any()


def test_append_to_a_full_cache_is_reported(device):
    k, memory = randn(1, 1, 2, 64, device=device), torch.zeros(1, 65, 2, 64, device=device).bfloat16()
    with pytest.raises(ValueError, match="64"):
        fovea.append(k, None, memory[:, :64], None, lengths=ints([64], device), check=True)
    assert not memory.any()


def test_append_checks_the_size_of_destinations():
    with pytest.raises(ValueError, match="destinations must have 3 entries, not 2"):
        fovea.append(randn(3, 2, 8), None, randn(1, 4, 2, 8), None, destinations=torch.tensor([0, 1]))


def test_keys_and_values_may_be_shifted_views_of_one_pool(device):
    _, k, v = operands(device, keys=4)
    pool = torch.zeros(4, *k.shape[1:], dtype=k.dtype, device=device)
    places = {"page_table": ints([[0], [2]], device), "lengths": ints([0, 0], device)}
    fovea.append(k, v, pool[:-1], pool[1:], **places)
    assert_same(pool, torch.stack([k[0], v[0], k[1], v[1]]))
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        fovea.append(k, v, pool, pool, **places)
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        fovea.append(k, v, pool[:2], pool[1:3], lengths=places["lengths"])


def decode_step(device, dtype=torch.bfloat16):
    """The arguments of an append that rotates q in place, and of the attention that follows it."""
    torch.manual_seed(0)
    q, k, v = operands(device, queries=1, keys=1, dtype=dtype)
    _, k_cache, v_cache = operands(device, keys=3000, dtype=dtype)
    lengths, angles = ints([2990, 7], device), randn(3000, 32, device=device, dtype=dtype)
    append = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    append |= {"new_lengths": lengths, "cos": angles.cos(), "sin": angles.sin(), "q": q, "q_out": q}
    return append, {"q": q, "k": k_cache, "v": v_cache, "kv_lengths": lengths, "splits": 4}


def under_autocast(**arguments):
    with torch.autocast(arguments["q"].device.type, torch.bfloat16):
        return fovea.attention(**arguments)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (fovea.attention, torch.bfloat16),
        (under_autocast, torch.float32),
        pytest.param(None, torch.bfloat16, marks=pytest.mark.compiler, id="compiled"),
    ],
)
def test_a_chained_append_does_what_two_calls_do(device, call, dtype):
    call = call or torch.compile(fovea.attention, backend="aot_eager", fullgraph=True)
    (alone, after), (chained, arguments) = decode_step(device, dtype), decode_step(device, dtype)
    assert fovea.append(**alone) is alone["q"]
    size = fovea.plan(**arguments, append=chained).workspace_bytes
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    assert_same(call(**arguments, append=chained, workspace=workspace), call(**after))
    assert_same(chained, alone)
    assert chained["lengths"].tolist() == [2991, 8]
    assert chained["k_cache"]._version > 0


@pytest.mark.parametrize("call", [fovea.attention, under_autocast])
def test_a_refused_chain_writes_nothing(device, call):
    (untouched, _), (append, arguments) = decode_step(device), decode_step(device)
    for mistake, error in [({"chunk": -1}, "chunk"), ({"quantize": "int8"}, "quantize")]:
        with pytest.raises(ValueError, match=error):
            call(**arguments, **mistake, append=append)
    with pytest.raises(TypeError, match="lenghts"):
        call(**arguments, append=append | {"lenghts": append["lengths"]})
    assert_same(append, untouched)


def test_a_step_with_a_workspace_allocates_nothing(device):
    (alone, after), (append, arguments) = decode_step(device), decode_step(device)
    fovea.append(**alone)
    size = fovea.plan(**arguments, append=append).workspace_bytes
    workspace, out = torch.full((size,), 255, dtype=torch.uint8, device=device), torch.empty_like(append["q"])
    with pytest.raises(ValueError, match=f"plan needs {size}"):
        fovea.attention(**arguments, append=append, workspace=workspace[:-1])

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"] if device == "cuda" else 0

    before = allocations()
    fovea.attention(**arguments, append=append, out=out, workspace=workspace)
    assert allocations() == before
    assert (workspace != 255).any()
    assert_same(out, fovea.attention(**after))


def test_the_backward_pass_does_not_use_the_forward_passes_workspace(device):
    q, k, v = operands(device)
    workspace = torch.empty(fovea.plan(q, k, v).workspace_bytes, dtype=torch.uint8, device=device)
    out = fovea.attention(q.requires_grad_(), k, v, workspace=workspace)
    workspace.zero_()
    assert_same(*[torch.autograd.grad(x.sum(), q) for x in (out, fovea.attention(q, k, v))])
    assert not workspace.any()
