"""Each test that takes `device` runs on the CPU and on a GPU. `-m gpu` and `-m "not gpu"` choose one."""

import pytest
import torch

import fovea
from fovea import _native


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", help="on a GPU, use only the portable kernels")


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


@pytest.fixture(autouse=True)
def kernel_family(request, monkeypatch):
    """Every call ends in the extension, so setting the option there also reaches the drop-ins."""

    def on_portable_kernels(operation):
        return lambda arrays, arguments: operation(arrays, arguments | {"portable": True})

    if request.config.getoption("portable"):
        for name in ("attention", "attention_backward", "plan"):
            monkeypatch.setattr(_native, name, on_portable_kernels(getattr(_native, name)))


def pytest_sessionfinish(session, exitstatus):
    """A run in which every test was skipped has shown nothing, so it fails."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        exitstatus == pytest.ExitCode.OK
        and reporter.stats.get("skipped")
        and not reporter.stats.get("passed")
    ):
        reporter.write_line("\nEvery test was skipped.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
