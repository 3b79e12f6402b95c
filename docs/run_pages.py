"""Runs the commands and snippets of the tutorials, and rewrites the output that they show. Run it as `make tutorials`.

A block of `text` that directly follows a block of `sh` or `python` is what that block prints on standard output.
tests/fastvqa/test_tutorials.py runs the same blocks, and those of the README.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
BLOCK = re.compile(r"^```(?P<language>sh|python)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```\n)?", re.S | re.M)


def run_shell(code: str, folder: Path) -> str:
    """Run commands with this interpreter as `python` and this clone's packages, and return their output."""
    variables = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
    }
    command = ["bash", "-euo", "pipefail", "-c", code]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


def run_python(code: str, folder: Path, names: dict[str, Any]) -> str:
    """Run a snippet among the `names` that earlier ones defined, and return its output."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, names)
    return output.getvalue()


def run_blocks(page: str, folder: Path) -> Iterator[tuple[re.Match[str], str]]:
    """Run a page's blocks in order, in a folder that stands for a clone, and yield each with its output."""
    (folder / "examples").symlink_to(ROOT / "examples")
    names: dict[str, Any] = {}
    for block in BLOCK.finditer(page):
        if block["language"] == "sh":
            output = run_shell(block["code"], folder)
        else:
            output = run_python(block["code"], folder, names)
        yield block, "".join(f"{line.rstrip()}\n" for line in output.splitlines())


def with_fresh_output(page: str) -> str:
    """Return a page in which each shown output is what its block prints now."""
    with tempfile.TemporaryDirectory() as folder:
        results = list(run_blocks(page, Path(folder)))
    for block, output in reversed(results):
        if block["shown"] is not None:
            page = page[: block.start("shown")] + output + page[block.end("shown") :]
    return page


if __name__ == "__main__":
    for path in TUTORIALS:
        path.write_text(with_fresh_output(path.read_text(encoding="utf-8")), encoding="utf-8")
