"""Compares the bytes that each kernel spills on Hopper with its ceiling in ceilings.json.

A spill in a main loop costs speed that no test sees. When a kernel has to spill more, time it, and
then give --record, which takes the ceilings of the kernels in BUILD from that build.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

CEILINGS = Path(__file__).with_name("ceilings.json")
SKIPPED = 77


def nvcc_version(build: Path) -> str:
    (nvcc,) = re.findall(r"^FOVEA_NVCC:\w+=(.+)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    return str(re.findall(r", V([\d.]+)", banner)[0])


def spilled_bytes(build: Path) -> dict[str, int]:
    """By kernel, from ptxas's reports on the images that the library embeds."""
    spills = {}
    for name in re.findall(
        r"^EMBED\(fv_image_(\w+),", (build / "kernels/images.c").read_text(), re.MULTILINE
    ):
        sections = (build / f"kernels/{name}.log").read_text().split("Compiling entry function")
        for section in sections:
            if re.match(r" '\w+' for 'sm_90a?'", section):
                spills[name] = sum(map(int, re.findall(r"(\d+) bytes spill stores", section)))
    return spills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, metavar="BUILD")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    spills, record = spilled_bytes(args.build), json.loads(CEILINGS.read_text())
    if not spills:
        parser.error(f"{args.build} has no kernel for sm_90")
    nvcc = nvcc_version(args.build)

    if args.record:
        # A build of a few kernels leaves the others' ceilings, unless those came from another compiler.
        cache = (args.build / "CMakeCache.txt").read_text()
        partial = re.search(r"^FOVEA_(KERNELS|SIMULATED_ONLY):STRING=.", cache, re.MULTILINE)
        ceilings = (record["bytes"] if partial and nvcc == record["nvcc"] else {}) | spills
        CEILINGS.write_text(
            json.dumps({"nvcc": nvcc, "bytes": dict(sorted(ceilings.items()))}, indent=2) + "\n"
        )
        return 0
    if nvcc != record["nvcc"]:
        print(f"the ceilings hold for nvcc {record['nvcc']}, and this build used {nvcc}")
        return SKIPPED

    over = [name for name, spilled in spills.items() if spilled > record["bytes"].get(name, 0)]
    for name in over:
        print(f"{name} spills {spills[name]} bytes; its ceiling is {record['bytes'].get(name, 0)}")
    print(f"{len(over)} of {len(spills)} kernels spill more than their ceilings")
    return 1 if over else 0


if __name__ == "__main__":
    sys.exit(main())
