"""A model of diffusers on each of its back ends that imports FlashAttention, against its default one."""

import pytest
import torch

import fovea.compat
from bench import float64
from fovea import _native

fovea.compat.install()

import diffusers  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_model(backend):
    """Returns the output and the image's gradient."""
    torch.manual_seed(0)
    sizes = {
        "in_channels": 8,
        "joint_attention_dim": 16,
        "pooled_projection_dim": 16,
        "axes_dims_rope": (8, 12, 12),
    }
    layers = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 32}
    with torch.device(DEVICE):
        model = diffusers.FluxTransformer2DModel(**sizes, **layers)
        model.set_attention_backend(backend)
        image, text, pooled = (
            torch.randn(2, 36, 8, requires_grad=True),
            torch.randn(2, 7, 16),
            torch.randn(2, 16),
        )
        ids = {"img_ids": torch.rand(36, 3) * 6, "txt_ids": torch.zeros(7, 3)}
        out = model(image, text, pooled, timestep=torch.rand(2), **ids).sample
    return out, *torch.autograd.grad(out.square().sum(), image)


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3"])
def test_both_passes(backend, monkeypatch):
    expected, calls, attention = run_model("native"), [], _native.attention
    monkeypatch.setattr(_native, "attention", lambda *given: calls.append(given) or attention(*given))
    for result, wanted in zip(run_model(backend), expected, strict=True):
        assert (result - wanted).norm() <= float64.BOUNDS[torch.float32] * wanted.norm()
    assert len(calls) == 2
