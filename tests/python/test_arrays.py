"""NumPy, CuPy and JAX arrays."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from reference import assert_close, assert_gradients_close, assert_matches, attend, gradients, operands

import fovea

# JAX would otherwise take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def exercise(convert, convert_back):
    """Masks, sinks, a merge, lists and gradients, on arrays of the library that `convert` makes."""
    tensors = operands("cpu", dtype=torch.float16)
    visible, sinks = torch.rand(37, 70) < 0.5, torch.randn(4).half()
    q, k, v, mask = (convert(tensor.numpy()) for tensor in (*tensors, visible))
    lengths = convert(np.array([35, 35], np.int32))
    parts = [
        fovea.attention(q, k, v, mask=mask, kv_lengths=lengths, out_dtype="float32", return_lse=True),
        fovea.attention(
            q,
            k[:, 35:],
            v[:, 35:],
            mask_bits=fovea.pack_mask(mask[:, 35:]),
            out_dtype="float32",
            return_lse=True,
        ),
    ]
    result = fovea.merge(*zip(*parts, strict=True), sinks=convert(sinks.numpy()), out_dtype=q.dtype)
    assert type(result[0]) is type(q)
    assert_matches([torch.tensor(convert_back(x)) for x in result], attend(*tensors, visible, sinks=sinks))

    blocks = torch.rand(4, 5, 9) < 0.5
    lists = fovea.lists_from_blocks(convert(blocks.numpy()), 8, 8)
    out = fovea.attention(q, k, v, **lists, second_cache={"k": k[:, :5], "v": v[:, :5]})
    listed = blocks.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, :37, :70]
    both = [torch.cat([x, x[:, :5]], 1) for x in tensors[1:]]
    expected = attend(tensors[0], *both, torch.nn.functional.pad(listed, (0, 5), value=True))[0]
    assert_close(torch.tensor(convert_back(out)), expected)

    dropout = {"dropout_p": 0.25, "dropout_seed": 7}
    out, lse = fovea.attention(q, k, v, return_lse=True, **dropout)
    found = fovea.attention_backward(q, q, k, v, out, lse, **dropout)[:3]
    expected = gradients(lambda *x: fovea.attention(*x, **dropout), tensors, tensors[:1])
    assert_gradients_close([torch.tensor(convert_back(x)) for x in found], expected)


def test_numpy():
    exercise(np.asarray, np.asarray)


def test_numpy_views():
    q, k, v = operands("cpu", dtype=torch.float32)
    k_reversed, v_shared = k.numpy()[:, ::-1], np.broadcast_to(v.numpy()[:1], v.shape)
    out = fovea.attention(q.numpy(), k_reversed, v_shared, alibi_slopes=0 * fovea.alibi_slopes(4))
    assert_close(torch.from_numpy(out), attend(q, k.flip(1), v[:1].expand(v.shape))[0])


def test_numpy_with_the_types_of_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    tensors = operands("cpu")
    arrays = [tensor.float().numpy().astype(ml_dtypes.bfloat16) for tensor in tensors]
    for options in [{}, {"quantize": "e4m3"}]:
        out = fovea.attention(*arrays, **options)
        assert out.dtype == ml_dtypes.bfloat16
        assert np.array_equal(out.astype(np.float32), fovea.attention(*tensors, **options).float().numpy())


def test_numpy_mistakes():
    x = np.zeros((1, 2, 1, 8), np.float32)
    with pytest.raises(ValueError, match="out is read-only"):
        fovea.attention(x, x, x, out=np.broadcast_to(x.copy(), x.shape))
    with pytest.raises(ValueError, match=r"k must be .* byte order"):
        fovea.attention(x, x.astype(x.dtype.newbyteorder()), x)
    with pytest.raises(TypeError, match="v is a masked array"):
        fovea.attention(x, x, np.ma.masked_equal(x, 0))
    with pytest.raises(ValueError, match="needs a dropout_seed"):
        fovea.attention(x, x, x, dropout_p=0.5)
    with pytest.raises(TypeError, match="q has dtype float64"):
        fovea.attention(x.astype(float), x, x)


def test_pack_mask_is_little_endian_and_padded_to_words():
    mask = np.random.default_rng(0).random((45, 3)).T < 0.5
    expected = np.packbits(np.pad(mask, [(0, 0), (0, 19)]), axis=-1, bitorder="little")
    for packed in (fovea.pack_mask(mask), fovea.pack_mask(torch.from_numpy(mask)).numpy()):
        assert packed.dtype == np.uint8
        assert packed.flags.c_contiguous
        assert np.array_equal(packed, expected)
    with pytest.raises(TypeError, match="bool"):
        fovea.pack_mask(mask.astype(np.float32))


def test_dlpack_capsules_are_read_and_released(monkeypatch):
    """The way that CuPy and JAX arrays take, on a machine without either."""
    monkeypatch.setattr("fovea._arrays.numpy.export", lambda array, name: array.__dlpack__())
    exercise(np.asarray, np.asarray)
    x = np.zeros((1, 2, 1, 8), np.float32)
    references = sys.getrefcount(x)
    fovea.attention(x, x, x)
    assert sys.getrefcount(x) == references


def test_numpy_alone_is_enough():
    script = "import sys, fovea, numpy; x = numpy.ones((1, 2, 1, 8), 'f'); "
    script += "assert (fovea.attention(x, x, x) == 1).all() and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    exercise(cupy.asarray, cupy.asnumpy)


@pytest.mark.gpu
def test_cupy_call_follows_the_work_on_the_current_stream():
    cupy = pytest.importorskip("cupy")
    q, k, v = (cupy.asarray(x.numpy()) for x in operands("cpu", dtype=torch.float16))
    expected, late = fovea.attention(q, k, v).get(), cupy.zeros_like(v)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(20_000_000)
        late[...] = v
        assert np.array_equal(fovea.attention(q, k, late).get(), expected)


def test_jax(device):
    jax = importlib.import_module("jax") if device == "cpu" else pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    where = jax.devices(device)[0]
    exercise(lambda array: jax.device_put(array, where), np.asarray)

    x = jax.device_put(np.ones((1, 2, 1, 8), np.float32), where)
    with pytest.raises(TypeError, match="immutable"):
        fovea.attention(x, x, x, out=x + 1)
    with pytest.raises(fovea.UnsupportedError, match="outside jit"):
        jax.jit(fovea.attention)(x, x, x)
