"""The code in the documentation runs, and its pictures are true."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch

import fovea

ROOT = Path(__file__).parents[2]
ILLUSTRATED = (ROOT / "docs/masks.md").read_text() + (ROOT / "docs/sparse.md").read_text()
PICTURES = re.findall(
    r"^## ([^\n]+)\n(?:(?!\n## ).)*?```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```",
    ILLUSTRATED,
    re.DOTALL | re.MULTILINE,
)


def test_every_picture_is_found():
    assert len(PICTURES) == ILLUSTRATED.count("```text") == ILLUSTRATED.count("```python")


@pytest.mark.parametrize(("title", "code", "picture"), PICTURES, ids=[row[0] for row in PICTURES])
def test_mask_picture(title, code, picture):
    rows = [line.split() for line in picture.splitlines()]
    queries, keys = len(rows), len(rows[0])
    # With equal scores and one channel for each key, an output row shows the keys that it saw.
    q, k, v = torch.zeros(1, queries, 1, 8), torch.zeros(1, keys, 1, 8), torch.eye(keys)[None, :, None]
    names = {"torch": torch, "fovea": fovea, "q": q, "k": k, "v": v}
    exec(code, names)
    seen = names["out"].reshape(queries, keys).tolist()
    assert [["#" if weight else "." for weight in row] for row in seen] == rows


def test_python_page():
    page, names = (ROOT / "docs/python.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    for name in [*fovea.__all__, *fovea.AttentionOptions.__annotations__]:
        assert re.search(rf"`(fovea\.)?{name}\b", page), f"{name} is not documented"


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples/attention.py"))
    assert "relative error" in capsys.readouterr().out


def readme_example(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return code


def test_readme_python_example():
    names = {}
    exec(readme_example("python"), names)
    # The first token sees only itself.
    assert torch.equal(names["out"][0, 0, 0], names["v"][0, 0, 0])


def test_readme_c_example(tmp_path):
    library = Path(fovea.__file__).parent / "libfovea.so.0"
    (tmp_path / "main.c").write_text(readme_example("c"))
    flags = ["-std=c11", "-Wall", "-Werror", f"-I{ROOT / 'include'}", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", "main.c", library, *flags], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], check=False).returncode == 0
