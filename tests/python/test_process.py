"""Fovea shares PyTorch's process, and its OpenMP threads."""

import subprocess
import sys

import pytest

FORK = """
import os, signal, torch, fovea

signal.alarm(100)
torch.set_num_threads(3)
q = torch.randn(1, 300, 4, 64)
expected = fovea.attention(q, q, q, threads=1).numpy()
{before}
if os.fork() == 0:
    signal.alarm(100)
    os._exit(0 if (fovea.attention(q, q, q).numpy() == expected).all() else 1)
assert os.wait()[1] == 0
assert (fovea.attention(q, q, q).numpy() == expected).all()
"""


@pytest.mark.parametrize("before", ["fovea.attention(q, q, q)", "torch.ones(1 << 20).exp()"])
def test_a_call_in_the_child_of_a_fork(before):
    subprocess.run([sys.executable, "-c", FORK.format(before=before)], check=True)
