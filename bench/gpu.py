"""`make gpu`: checks, tests and times the GPU code within ten minutes, and leaves one file to send back.

The stages are these, in order:

    check          compares each Triton operator with its reference
    build          builds the C++ kernels, and the CUDA one if there is an nvcc
    step           times RMLVQA's and GLEN's steps beside eager and compiled PyTorch, each also in a CUDA graph
    tests          runs the tests of operators and of training that use a GPU
    commands       compares the commands and three transformers backbones with the CPU, on small random models
    encoder        times SigLIP base with random weights on 256 JPEG files, beside transformers
    linear-loss    times linear_cross_entropy beside whichever of Liger, quack and cut-cross-entropy are installed
    sanitizer      repeats `check` under compute-sanitizer, if that is on the PATH
    other-timings  times the other operators, grouped batches and evaluation, until the time is up
    whole-run      times `prepare` and `train` at the papers' size; it runs only if it is named

A stage that fails does not stop the next. Each stage's time is a guess until a GPU has run it. If one ends "out of
time", give it more with `make gpu STAGES="tests other-timings"`, which adds to the file. `PYTHON=...` chooses the
interpreter, and `RESULTS=...` the folder.

The file, gpu.json, holds the machine, the versions, the timings, and each stage's outcome and output. It is saved
throughout, and our own time before any rival's, so a crash loses little. The summary sets the timings beside their
targets on an H100. Without a GPU, the stages are rehearsed on a few cases, and the file is rehearsal.json.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from .gpu_report import Report

BUDGET = 570  # seconds, which leaves some of the ten minutes for starting Python
GRACE = 8  # the last seconds of a stage's time, between SIGINT and SIGKILL
POLL = 0.5  # seconds between two looks at a running stage
APART = "whole-run"  # runs only when it is named
PYTEST = "-m pytest -p bench.live_failures --no-summary --tb=short --maxfail=50 --continue-on-collection-errors"
# Those that are left out need no GPU, or have a stage of their own.
GPU_TESTS = "(triton or cuda or gpu) and not (compile or builds or launcher or test_bench or test_commands_on_gpu)"
COMMAND_TESTS = "tests/fastvqa/test_commands_on_gpu.py"  # their models are built from configs, and need no network


class Stage(NamedTuple):
    """One command of `make gpu`. It is skipped if `skipped_because` gives a reason."""

    seconds: float  # its weight when the budget is divided
    command: list[str]
    skipped_because: str = ""


def stages(gpu: bool, timings: Path) -> dict[str, Stage]:
    """Return the stages by name, the most informative first. Those that time something write to `timings`."""
    python = [sys.executable, "-u"]
    pytest = [*python, *PYTEST.split()]
    check = [*python, "-m", "fastvqa_kernels.check"]

    def benchmarks(chosen: str, rehearsed: str) -> list[str]:
        """Return the command for the benchmarks that match `chosen` on a GPU, or `rehearsed` without one."""
        return [*pytest, "-v", "bench", "--benchmark-only", f"--results={timings}", "-k", chosen if gpu else rehearsed]

    if gpu:
        workers = f"-n{min(8, os.cpu_count() or 1)}"
        interpreter = []
        tests = [GPU_TESTS, workers]
        commands = [workers]
        run_size = ""
        no_sanitizer = "" if shutil.which("compute-sanitizer") else "compute-sanitizer is not on the PATH"
    else:
        interpreter = ["env", "TRITON_INTERPRET=1"]
        tests = ["test_chi2 and cpu", "-mnot slow"]
        commands = ["-k", "prepared"]
        run_size = "--questions=300 --test-questions=100 --images=100 --no-idle-step --epochs=1 --preset=small"
        no_sanitizer = "it needs a GPU"
    # Within one of torch's cached blocks, an access out of bounds would pass. Libraries probe by calls that fail.
    sanitizer = "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no"
    return {
        "check": Stage(70, [*interpreter, *check, "--backend", "triton"]),  # Triton needs no build
        "build": Stage(50, [*python, "setup.py", "-q", "build_ext", "--inplace"]),
        "step": Stage(130, benchmarks("shuffled", "test_evaluation")),
        "tests": Stage(110, [*pytest, "-q", "tests", "-k", *tests]),
        "commands": Stage(60, [*pytest, "-q", COMMAND_TESTS, *commands]),
        "encoder": Stage(30, benchmarks("test_encoding", "test_encoding and fp32")),
        "linear-loss": Stage(60, benchmarks("test_linear_loss", "test_linear_loss and 32")),
        "sanitizer": Stage(35, [*sanitizer.split(), *check], no_sanitizer),
        "other-timings": Stage(25, benchmarks("not (shuffled or test_linear_loss or test_encoding)", "chi2_dro_loss")),
        APART: Stage(BUDGET, [*python, "-m", "bench.whole_run", f"--results={timings}", *run_size.split()]),
    }


def deadlines(chosen: dict[str, Stage], start: float) -> dict[str, float]:
    """Return when each stage must end. They divide the budget by weight, and unused time goes to the next."""
    total = sum(stage.seconds for stage in chosen.values())
    ends = {}
    for name, stage in chosen.items():
        start += BUDGET * stage.seconds / total
        ends[name] = start
    return ends


def supervise(command: list[str], log: Path, deadline: float, on_poll: Callable[[], None]) -> str:
    """Run a command with its output in `log`, and return its outcome in words by the deadline.

    `on_poll` is called regularly meanwhile. No process of the command is left running.
    """
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)

    def ends_by(moment: float) -> bool:
        while process.poll() is None and time.monotonic() < moment:
            on_poll()
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL)
        return process.poll() is not None

    def signal_process_group(number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    try:
        if not ends_by(deadline - GRACE):
            return "out of time"
        return f"failed with exit code {process.returncode}" if process.returncode else "passed"
    except KeyboardInterrupt:
        return "interrupted"
    finally:
        signal_process_group(signal.SIGINT)  # so that Python says where it was, and pytest what had passed
        with suppress(KeyboardInterrupt):
            ends_by(time.monotonic() + GRACE)
        signal_process_group(signal.SIGKILL)
        process.wait()


def run_stage(name: str, stage: Stage, deadline: float, timings: Path, report: Report) -> str:
    """Run a stage, print its output as it comes, and return its outcome.

    The report is saved throughout, in case this process is killed.
    """
    start = time.monotonic()
    log = timings.with_name(f"{name}.log")
    shown = ""
    print(f"\n== {name}: at most {deadline - start:.0f} s", flush=True)
    timings.unlink(missing_ok=True)
    log.touch()

    def record(outcome: str = "unfinished") -> None:
        nonlocal shown
        output = log.read_text(errors="replace")
        print(output[len(shown) :], end="", flush=True)
        shown = output
        state = {"outcome": outcome, "seconds": round(time.monotonic() - start), "output": output.splitlines()}
        report.record(name, state, json.loads(timings.read_text()) if timings.exists() else {})

    if stage.skipped_because:
        outcome = f"skipped: {stage.skipped_because}"
    else:
        outcome = supervise(stage.command, log, deadline, record)
    record(outcome)
    print(f"== {name}: {outcome}", flush=True)
    return outcome


def main() -> None:
    """Run the chosen stages, print the summary, and exit with 1 unless each passed or was skipped."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), help="the folder for the file")
    parser.add_argument("stages", nargs="*", help="only these, which share the ten minutes and add to the file")
    options = parser.parse_args()
    start = time.monotonic()
    gpu = torch.cuda.is_available()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a stage has its own session, and hears none
        signal.signal(number, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as scratch:
        timings = Path(scratch, "timings.json")
        outcomes = []
        known = stages(gpu, timings)
        if unknown := set(options.stages) - set(known):
            parser.error(f"there is no stage {unknown.pop()}; choose from {', '.join(known)}")
        default_names = [name for name in known if name != APART]
        chosen = {name: known[name] for name in options.stages or default_names}
        options.out.mkdir(parents=True, exist_ok=True)
        report = Report(options.out / ("gpu.json" if gpu else "rehearsal.json"), add=bool(options.stages))
        print(report.content["machine"]["device"] if gpu else "no GPU: a rehearsal on the CPU")
        for name, deadline in deadlines(chosen, start).items():
            outcomes.append(run_stage(name, chosen[name], deadline, timings, report))
            if outcomes[-1] == "interrupted":
                break
    print("", *report.summary(), "", f"Everything is in {report.path}.", sep="\n")
    sys.exit(0 if all(outcome.startswith(("passed", "skipped")) for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
