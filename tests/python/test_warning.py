"""A large call on the plain kernel warns once. That is once in a process, so the test has its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import warnings
import torch
import fovea

def causes(q, k, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fovea.attention(q, k, k, **options)
    return [str(warning.message) for warning in caught if warning.category is RuntimeWarning]

def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float16, device="cuda")

usual, wide = zeros(1, 1024, 4, 64), zeros(1, 512, 1, 1000)
assert causes(usual, usual) == []
assert fovea.plan(wide[:, :8], wide[:, :8], wide[:, :8]).kernel == "plain"
assert causes(wide[:, :8], wide[:, :8]) == []
(message,) = causes(wide, wide)
assert "head size" in message and "smaller heads" in message, message
assert causes(wide, wide) == []

table = torch.zeros(1, 1, dtype=torch.int32, device="cuda")
(message,) = causes(usual, zeros(1, 1024, 4, 65)[..., 1:], page_table=table)
assert "KV cache" in message and "16 bytes" in message, message
"""


@pytest.mark.gpu
def test_the_warning_comes_once_with_its_reason_and_cure():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
