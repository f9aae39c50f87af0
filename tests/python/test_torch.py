"""Fovea inside PyTorch: autocast, the operators, the compiler and export."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_close, assert_same, attend, ints, operands, randn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fovea
from fovea import _native
from fovea._torch.schemas import KINDS
from fovea.compat import fa2, fa3

# Every schema as it was when it was released. Saved programs pass arguments by position.
SCHEMAS = [torch._C.parse_schema(x) for x in Path(__file__).with_name("schemas.txt").read_text().splitlines()]


def decode_step(q, k, v, k_cache, v_cache, lengths):
    """Uses each of the four operations, and the stand-in for SDPA where it broadcasts."""
    fovea.append(k, v, k_cache, v_cache, lengths=lengths, new_lengths=lengths)
    old = fovea.attention(
        q, k_cache, v_cache, kv_lengths=lengths, window=(20, None), out_scale=2.0, return_lse=True
    )
    new = fovea.attention(q, k, v, quantize="int8", causal=True, return_lse=True)
    out, lse = fovea.merge([old[0], new[0]], [old[1], new[1]])
    return fovea.scaled_dot_product_attention(out[0], out[0], out[1]), lse


def decode_inputs(device, batch=2, tokens=3, capacity=40):
    torch.manual_seed(batch)
    caches = operands(device, batch, keys=capacity)[1:]
    return *operands(device, batch, tokens, tokens), *caches, ints([9] * batch, device)


def test_autocast(device):
    q, k, v = operands(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = fovea.attention(q, k, v)
    assert torch.equal(out, fovea.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_inference_mode_and_meta_tensors():
    with torch.inference_mode():
        q, k, v = operands("cpu")
        assert_close(fovea.attention(q, k, v), attend(q, k, v)[0])
    assert fovea.attention(*operands("meta")).shape == q.shape


def test_tensors_also_go_by_pointer(device, monkeypatch):
    """As they do in releases of PyTorch without DLPack's exchange table."""
    expected = decode_step(*decode_inputs(device))
    monkeypatch.setattr("fovea._arrays.torch.EXCHANGE", None)
    assert_same(decode_step(*decode_inputs(device)), expected)


def test_the_shortcut_agrees_with_the_general_way(device):
    q, k, v = operands(device)
    for inputs in [(q, k, v), (q.transpose(1, 2).contiguous().transpose(1, 2), k, v), (q, k, v[..., :32])]:
        out = fovea.attention(*inputs, causal=True)
        assert out.is_contiguous()
        assert_same(out, fovea.attention(*inputs, causal=True, out_dtype=q.dtype))


def test_the_backward_pass_refuses_alike_through_its_operator():
    q, k, v = operands("meta")
    with pytest.raises(fovea.UnsupportedError, match="no backward pass for k_format"):
        fovea.attention_backward(q, q, k, v, q, q[..., 0].float(), k_format="q8_0")
    assert fovea.attention_backward(q, q, k, v, q, q[..., 0].float(), k_format=None).dq.shape == q.shape


def test_options_agree_with_the_extension():
    """Each is in the signatures, which the operators follow, and is read by the C code."""
    internal = {"q", "k", "v", "out", "lse", "row_max", "heads_first", "out_heads_first"}
    assert KINDS["attention"].keys() - internal == fovea.AttentionOptions.__annotations__.keys()
    for operation, names in KINDS.items():
        with pytest.raises((TypeError, ValueError)) as error:
            getattr(_native, operation)(fovea._arrays.torch, dict.fromkeys(names))
        assert "unexpected" not in str(error.value)
    for name in ("casual", "lse", "heads_first"):
        with pytest.raises(TypeError, match=name):
            fovea.attention(*operands("meta"), **{name: True})


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_schemas_grow_only_at_the_end(schema):
    today = getattr(torch.ops.fovea, schema.name.removeprefix("fovea::")).default._schema
    for pinned, current in zip(str(schema).split(", *, "), str(today).split(", *, "), strict=True):
        assert current.startswith(pinned.partition(") -> ")[0])
    added = {x.name for x in today.arguments} - {x.name for x in schema.arguments}
    assert all(x.has_default_value() for x in today.arguments if x.name in added)
    assert str(today).endswith(str(schema).partition(") -> ")[2])


class Recorder(TorchDispatchMode):
    """Keeps one call of each of Fovea's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fovea":
            self.calls.setdefault(operator.__name__, (operator, args, kwargs))
        return operator(*args, **(kwargs or {}))


@pytest.mark.compiler
def test_opcheck(device):
    q, k, v, k_cache, v_cache, lengths = decode_inputs(device)
    options = {"causal": True, **fovea.lists_from_blocks(torch.ones(2, 2, device=device).tril().bool(), 2, 2)}
    with Recorder() as recorder:
        fovea.append(k, v, k_cache, v_cache, lengths=lengths)
        fovea.quantize(k=k, smooth_k=True)
        for out in (None, torch.empty_like(q)):
            part, lse = fovea.attention(q, k, v, out=out, return_lse=True, **options)
            fovea.attention_backward(q, q, k, v, part.clone(), lse, dq=out, **options)
            fovea.merge([part.clone()], [lse], out=out)
    assert len(recorder.calls) == 8
    for name, (operator, args, kwargs) in recorder.calls.items():
        if name.startswith(("attention_functional", "merge_functional")):
            args = tree_map_only(
                torch.Tensor, lambda x: x.clone().requires_grad_(x.is_floating_point()), args
            )
        torch.library.opcheck(operator, args, kwargs)


@pytest.mark.compiler
def test_one_graph_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(decode_step, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes in [(3, 5, 40), (7, 6, 50)]:
        inputs, eager_inputs = decode_inputs(device, *sizes), decode_inputs(device, *sizes)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same((compiled(*inputs), inputs), (decode_step(*eager_inputs), eager_inputs))


@pytest.mark.compiler
def test_inductor(device):
    def layers(q, k, v):
        return fovea.attention(fovea.attention(q, k, v, causal=True), k, v, window=(3, 3), return_lse=True)

    compiled = torch.compile(layers, fullgraph=True, mode="reduce-overhead" if device == "cuda" else None)
    for _ in range(3):  # on a GPU: a warm-up, a capture and a replay
        inputs = operands(device)
        assert_same(compiled(*inputs), layers(*inputs))


@pytest.mark.compiler
def test_compiled_wrappers_and_autocast():
    def layers(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            q = fovea.scaled_dot_product_attention(q, q, q, is_causal=True)
            q = fa2.flash_attn_func(q, k, v, window_size=(4, -1))
        return fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=9)

    inputs = randn(2, 5, 4, 64, dtype=torch.float32), *operands("cpu")[1:]
    out = torch.compile(layers, backend="aot_eager", fullgraph=True)(*inputs)
    assert_same(out, layers(*inputs))


@pytest.mark.compiler
def test_export(device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return fovea.attention(q, k, v, causal=True, softcap=9.0, return_lse=True)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    program = torch.export.export(
        Layer(), operands(device), dynamic_shapes=[{1: queries}, {1: keys}, {1: keys}]
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    inputs = operands(device, queries=5, keys=90)
    assert_same(torch.export.load(file).module()(*inputs), Layer()(*inputs))


@pytest.mark.compiler
@pytest.mark.parametrize("number", [torch.tensor, np.int64], ids=["tensor", "numpy"])
def test_a_compiled_call_takes_a_hint_of_any_kind(device, number):
    def call(q, longest):
        lengths = {"max_q_length": longest, "max_kv_length": longest}
        return fovea.attention(q, q, q, q_offsets=offsets, kv_offsets=offsets, window=[3, 3], **lengths)

    torch.compiler.reset()
    q, offsets = randn(30, 2, 64, device=device), ints([0, 9, 30], device)
    assert_close(torch.compile(call, backend="aot_eager", fullgraph=True)(q, number(21)), call(q, 21))


@pytest.mark.compiler
def test_a_compiled_call_takes_arrays_as_numbers(device):
    def call(q, k, v, left, scale):
        return fovea.attention(q, k, v, window=(left, 0), scale=scale)

    torch.compiler.reset()
    compiled, inputs = torch.compile(call, backend="aot_eager"), operands(device)
    for numbers in [(np.int64(5), np.float32(0.25)), (torch.tensor(7), torch.tensor(0.5))]:
        assert_same(compiled(*inputs, *numbers), call(*inputs, *numbers))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_trace_follows_new_inputs(device):
    def call(q, k, v):
        return fovea.attention(q, k, v, causal=True)

    traced, inputs = torch.jit.trace(call, operands(device)), operands(device)
    assert_same(traced(*inputs), call(*inputs))
