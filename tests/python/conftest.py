"""Each test that takes `device` runs on the CPU and on a GPU. `-m gpu` and `-m "not gpu"` choose one."""

import pytest
import torch

import fovea


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("PyTorch sees no GPU")
        if len(fovea.devices()) == 1:
            pytest.skip("this build of Fovea cannot use the GPU; `fovea info` says why")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
