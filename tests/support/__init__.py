"""What several test modules share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED_FOLDERS = ROOT / "tests" / "formats"  # one folder for each format; never remake them
CLEAN_EXIT = "-m", "tests.clean_exit"  # a module's name follows either of these
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    2,
    *CLEAN_EXIT,
)


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference material ../shared/{name} is absent")
    return path


def golden(name):
    return json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_text())


def shared_golden(name):
    """Expected values whose inputs are another party's text, which a clone does not hold."""
    return json.loads(shared(f"golden/{name}.json").read_text())


def environment(**changes):
    """For a child process that imports this checkout. None removes a variable."""
    merged = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])} | changes
    return {name: value for name, value in merged.items() if value is not None}


def python(*arguments, check=True, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    return done
