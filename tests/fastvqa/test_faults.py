import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from fastvqa import InputError, evaluate
from fastvqa.engine import loop
from fastvqa.engine.step import Step
from fastvqa.reliability import scorer
from fastvqa.runs import finishing
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.console import run_command
from fastvqa.utils.errors import Stopped
from fastvqa.utils.files import read_tensors
from fastvqa.utils.outputs import locked
from tests.support import environment, tiny


def assert_same_run(first, second):
    (a, a_notes), (b, b_notes) = (read_tensors(run / "model.safetensors") for run in (first, second))
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    assert a_notes["fitted"]["history"] == b_notes["fitted"]["history"]
    figures = [json.loads((run / "metrics.json").read_text()) | {"train_seconds": 0} for run in (first, second)]
    assert figures[0] == figures[1]


def signal_after_each_step(monkeypatch, number):
    """The first-batch check takes steps too, and has no progress bar."""
    monkeypatch.setattr(loop.tqdm, "update", lambda *_: os.kill(os.getpid(), number))


@pytest.mark.parametrize(
    ("flags", "number"),
    [
        ("--method rmlvqa --precision fp16 --batches grouped", signal.SIGTERM),
        ("--method glen --member rmlvqa --calibration selector --optimiser adamw --warmup 0.5", signal.SIGINT),
    ],
)
def test_a_run_stopped_at_every_step_and_stage_ends_the_same(data, tmp_path, monkeypatch, flags, number):
    steps = tiny.train(data, tmp_path / "whole", *flags.split())["steps"]
    signal_after_each_step(monkeypatch, number)
    for _ in range(steps):
        with pytest.raises(Stopped, match="--resume goes on"):
            tiny.train(data, tmp_path / "r", *flags.split(), "--resume")
    for module, stage in ((scorer, "model_prior"), (finishing, "write_report"), (finishing, "write_json")):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(module, stage, lambda *_: sys.exit())
            tiny.train(data, tmp_path / "r", *flags.split(), "--resume")
    tiny.train(data, tmp_path / "r", *flags.split(), "--resume")
    assert_same_run(tmp_path / "whole", tmp_path / "r")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rmlvqa", "glen"])
def test_a_killed_run_ends_the_same(data, tmp_path, method):
    """FASTVQA_KILLS sets how many times it is killed."""
    kills = int(os.environ.get("FASTVQA_KILLS", "2"))
    flags, checkpoint = (
        ["--method", method, "--epochs", str(8 * kills), "--save-every", "0"],
        tmp_path / "r/checkpoint.safetensors",
    )
    command = [
        sys.executable,
        "-m",
        "fastvqa.train",
        "--data",
        data,
        "--out",
        tmp_path / "r",
        "--device",
        "cpu",
        *tiny.SMALL,
        *flags,
        "--resume",
    ]

    def written():
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0

    for delay in torch.rand(kills).tolist():
        before = written()
        with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
            while written() == before and process.poll() is None:
                time.sleep(0.005)
            time.sleep(0.15 * delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    tiny.train(data, tmp_path / "r", *flags, "--resume")
    tiny.train(data, tmp_path / "whole", *flags)
    assert_same_run(tmp_path / "whole", tmp_path / "r")


@pytest.fixture
def stopped(data, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        signal_after_each_step(patch, signal.SIGTERM)
        tiny.train(data, tmp_path / "r")
    return tmp_path / "r"


def test_changed_settings_and_data_are_named(stopped, data, source, tmp_path):
    before = tiny.snapshot(stopped)
    tiny.prepare(source, "--no-images", "--out", tmp_path / "other")
    with pytest.raises(InputError, match=r"--lr was 0.002 and is now 0.5; --data was .*tiny and is now .*other"):
        tiny.train(tmp_path / "other", stopped, "--resume", "--lr", 0.5)
    with pytest.raises(InputError, match="is not finished"):
        evaluate.main([str(stopped)])
    assert tiny.snapshot(stopped) == before
    assert tiny.train(shutil.copytree(data, tmp_path / "moved"), stopped, "--resume")["steps"] == 8


def test_a_finished_run_is_left_as_it_is(data, tmp_path):
    figures, before = tiny.train(data, tmp_path / "r"), tiny.snapshot(tmp_path)
    with pytest.raises(InputError, match="already holds a run"):
        tiny.train(data, tmp_path / "r")
    with pytest.raises(InputError, match="is not empty"):
        tiny.train(data, tmp_path, "--resume")
    assert tiny.train(data, tmp_path / "r", "--resume") == figures and tiny.snapshot(tmp_path) == before


def test_default_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [RunFolder.default_path("glen", resume).name for resume in (True, False, True)] == [
        "glen",
        "glen-2",
        "glen-2",
    ]


def test_two_processes_cannot_share_a_run(stopped, data):
    with locked(stopped), pytest.raises(InputError, match="in use by another process"):
        tiny.train(data, stopped, "--resume")


def test_a_failed_write_keeps_the_last_checkpoint(stopped, data, tmp_path):
    before, limits = (stopped / "checkpoint.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))  # the kernel fails it as on a full disk
    try:
        with pytest.raises(OSError, match=r"checkpoint\.safetensors: File too large"):
            tiny.train(data, stopped, "--resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (stopped / "checkpoint.safetensors").read_bytes() == before and not list(stopped.glob("*partial"))
    tiny.train(data, stopped, "--resume")
    tiny.train(data, tmp_path / "whole")
    assert_same_run(tmp_path / "whole", stopped)


def test_a_run_of_steps_that_are_not_finite_stops_training(data, tmp_path):
    with pytest.raises(InputError, match=r"stopped at step 28: the loss was not finite in 2\d steps in a row"):
        tiny.train(data, tmp_path / "r", "--lr", 1e30, "--epochs", 20, "--method", "baseline")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: torch.empty(1 << 55, dtype=torch.uint8), "error: out of memory. Lower --batch-size."),
        (lambda: open("/dev/full", "wb", 0).write(b"x"), f"error: [Errno 28] {os.strerror(errno.ENOSPC)}"),  # noqa: SIM115
    ],
)
def test_faults_of_the_machine_get_one_line(fault, message, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        run_command(fault, "Lower --batch-size.")
    assert ended.value.code == message


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"?" + b[-8:], None], ids=["cut", "changed", "gone"]
)
@pytest.mark.parametrize("name", ["model.safetensors", "vocabulary.json", "run.json"])
def test_a_damaged_run_is_refused_by_name(run, tmp_path, name, damage):
    path = shutil.copytree(run, tmp_path / "r") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=name):
        evaluate.main([str(tmp_path / "r")])


def test_a_damaged_checkpoint_is_refused_by_name(stopped, data):
    (stopped / "checkpoint.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        tiny.train(data, stopped, "--resume")


@pytest.mark.parametrize("name", ["r/run.json", "d/data.json"])
def test_a_newer_format_is_refused(run, data, tmp_path, name):
    folders = shutil.copytree(run, tmp_path / "r"), shutil.copytree(data, tmp_path / "d")
    (tmp_path / name).write_text('{"format": 99}')
    with pytest.raises(InputError, match=f"{name} has format 99"):
        evaluate.main([str(folders[0]), "--data", str(folders[1])])


@pytest.mark.slow
def test_memory_does_not_grow_over_2000_steps(data, tmp_path, monkeypatch):
    resident, call = [], Step.__call__

    def watched(*arguments):
        call(*arguments)
        with open("/proc/self/statm") as status:
            resident.append(int(status.read().split()[1]) * resource.getpagesize())

    monkeypatch.setattr(Step, "__call__", watched)
    tiny.train(data, tmp_path / "r", "--batch-size", 2, "--epochs", 72)
    assert len(resident) > 2200 and resident[2200] - resident[200] < 4 << 20
