"""vmap, forward-mode derivatives and DTensor."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_close, assert_matches, assert_same, attend, ints, operands, randn
from torch.autograd import forward_ad

import fovea


def test_forward_mode_is_refused(device):
    q, k, v = operands(device)
    lse = randn(2, 37, 4, device=device, dtype=torch.float32)
    calls = {
        "v": lambda x: fovea.attention(q, q, x),
        "bias": lambda x: fovea.attention(q, k[:, :64], v[:, :64], bias=x[0, :, 0]),
        "scale": lambda x: fovea.attention(q, k, v, scale=x.mean()),
        "outs": lambda x: fovea.merge([q, x], [lse, lse])[0],
        "k": lambda x: fovea.quantize(k=x).k_scale.data,
    }
    for name, call in calls.items():
        with pytest.raises(fovea.UnsupportedError, match=f"{name} has a tangent"):
            torch.func.jvp(call, (q,), (q,))
        with forward_ad.dual_level(), pytest.raises(fovea.UnsupportedError, match=f"{name} has a tangent"):
            call(forward_ad.make_dual(q, q.clone()))
    with forward_ad.dual_level():
        assert_close(fovea.attention(q, k, v), attend(q, k, v)[0])


@pytest.mark.parametrize(
    "mapped", ["q", "k v", "q k v bias", "mask", "kv_lengths", "sinks", "q alibi_slopes"]
)
def test_vmap(device, mapped):
    def draw():
        arguments = dict(zip("qkv", operands(device), strict=True))
        return arguments | {
            "bias": randn(4, 37, 70, device=device),
            "mask": torch.rand(2, 1, 1, 70, device=device) < 0.7,
            "kv_lengths": torch.randint(30, 71, (2,), device=device).int(),
            "sinks": randn(4, device=device),
            "alibi_slopes": torch.rand(4, device=device) / 8,
        }

    def call(some):
        return fovea.attention(**shared | some, causal=True, out_dtype=torch.float32, return_lse=True)

    shared = draw()
    each = [{name: value for name, value in draw().items() if name in mapped.split()} for _ in range(3)]
    out, lse = torch.vmap(call, in_dims=1)(
        {name: torch.stack([x[name] for x in each], 1) for name in each[0]}
    )
    for i, some in enumerate(each):
        assert_matches((out[i].bfloat16(), lse[i]), call(some))


def test_vmap_over_the_last_axis_of_page_tables(device):
    q, k, v = operands(device)
    tables = torch.randint(2, (2, 2, 3), device=device).int()
    out = torch.vmap(lambda table: fovea.attention(q, k, v, page_table=table), in_dims=2)(tables)
    assert_same(out[1], fovea.attention(q, k, v, page_table=tables[..., 1].contiguous()))


def test_vmap_of_the_other_calls(device):
    offsets = ints([0, 5, 37], device)

    def call(q, k, v):
        packed = fovea.attention(q[0], q[1], q[1], q_offsets=offsets, kv_offsets=offsets, return_lse=True)
        merged, _ = fovea.merge([packed[0], q[1]], [packed[1], -packed[1]])
        return merged, fovea.attention(q, k, v, quantize="int8"), fovea.attention(q, k, v, out=q.clone())

    each = [operands(device) for _ in range(2)]
    results = torch.vmap(call)(*[torch.stack(tensors) for tensors in zip(*each, strict=True)])
    for i, inputs in enumerate(each):
        assert_same([result[i] for result in results], list(call(*inputs)))
    with pytest.raises(fovea.UnsupportedError, match="out would be written once for each index"):
        torch.vmap(lambda x: fovea.attention(x, x, x, out=each[1][0]))(each[0][0][None])


def test_nested_vmap_of_sdpa(device):
    q, k, v = randn(3, 2, 3, 4, 20, 64, device=device)
    out = torch.vmap(torch.vmap(fovea.scaled_dot_product_attention))(q, k, v)
    assert_close(out, attend(*(x.transpose(-2, -3) for x in (q, k, v)))[0].transpose(-2, -3))


def test_dtensors(tmp_path):
    script = Path(__file__).with_name("on_two_ranks.py")
    subprocess.run([sys.executable, script, tmp_path / "store"], check=True)
