"""Shows vLLM the entry points that installing Fovea would, and the platform of cpu_platform.py."""

import os
import sys
import tempfile
from pathlib import Path

import tomllib

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ENTRY_POINTS = f"""
[vllm.general_plugins]
fovea = {PROJECT["entry-points"]["vllm.general_plugins"]["fovea"]}
[vllm.platform_plugins]
cpu_platform = {__name__}:platform
"""


def platform():
    return "cpu_platform.Platform"


site = tempfile.TemporaryDirectory()
metadata = Path(site.name, "fovea_tests-0.dist-info")
metadata.mkdir()
(metadata / "METADATA").write_text("Name: fovea-tests\nVersion: 0\n")
(metadata / "entry_points.txt").write_text(ENTRY_POINTS)
sys.path.append(site.name)

# The engine stays in this process, and off the network.
os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
