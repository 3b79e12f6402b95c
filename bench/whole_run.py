"""`python -m bench.whole_run`: times `prepare` and `train` at the papers' size, from source files to the report.

It writes synthetic files with the sizes of VQA-CP v2, and runs both commands on them with the paper preset's defaults.
On a GPU the step is real and an image has 36 × 2,048 features, so the temporary folder needs 37 GB.
Without one, it measures the host's share: the step is idle, the model is tiny, and an image has 1 × 128.

The manual's figures are seconds of CPU, with all 30 epochs, 122,000 images and ten answers to a question. Of `train`'s
22.4 s, scoring and the report take 9.2, fitting on val 6.1, and reading and checking the questions 3.0. Wider features
add no search, since `prepare` stores each image's mean, but a CPU must read them and pass them through the model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from fastvqa.utils.files import write_json

from . import source_files, timed_train
from .source_files import Sizes

TINY_MODEL = ["--width", "16", "--word-width", "16"]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Cost = dict[str, float]  # "wall" and "cpu" in seconds, and for a whole command "peak_bytes"


def parse_flags() -> tuple[argparse.Namespace, list[str]]:
    """Return this command's options, and the flags that are left for `train`."""
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to fastvqa.train.", allow_abbrev=False)
    source_files.add_flags(parser, Sizes(regions=36, width=2048) if has_gpu else Sizes())
    parser.add_argument("--source", type=Path, help="files from bench.source_files, to use instead of new ones")
    parser.add_argument(
        "--idle-step",
        action=argparse.BooleanOptionalAction,
        default=not has_gpu,
        help=f"a step that does nothing, and a model with {' '.join(TINY_MODEL)}; the default without a GPU",
    )
    parser.add_argument("--threads", type=int, help="of torch and BLAS in both commands")
    parser.add_argument("--tree", type=Path, default=Path(__file__).parents[1], help="the checkout to time")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the data and the run in this new folder")
    parser.add_argument("--results", type=Path, help="save the figures to this JSON file")
    options, train_flags = parser.parse_known_args()
    if not (options.tree / "fastvqa").is_dir():  # or the installed fastvqa would be timed in its place
        parser.error(f"{options.tree} is not a checkout of fastvqa")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    return options, train_flags


def command_environment(tree: Path, threads: int | None) -> dict[str, str]:
    """Return the environment in which Python imports fastvqa and its kernels from `tree`."""
    tree = tree.resolve()
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'kernels'}"}
    if threads:
        environment |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    return environment


def run_python(name: str, arguments: list[Any], environment: dict[str, str]) -> Cost:
    """Run Python with these arguments in a child process, and return what that cost. Its output goes to stderr."""
    start = time.perf_counter()
    command = [sys.executable, "-P", *map(str, arguments)]  # -P keeps the current folder's fastvqa off the path
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} ended with exit code {os.waitstatus_to_exitcode(status)}")
    return {
        "wall": time.perf_counter() - start,
        "cpu": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * 1024,
    }


def find_or_write_source(folder: Path, options: argparse.Namespace) -> tuple[Path, str]:
    """Return the folder of the source files, and their description."""
    if options.source:
        return options.source, f"the files in {options.source}"
    source = folder / "source"
    sizes = source_files.sizes_from(options)
    # In another process, since Linux counts this one's peak memory towards that of each later child.
    with ProcessPoolExecutor(1, get_context("spawn")) as writer:
        writer.submit(source_files.write_source, source, sizes, options.format).result()
    return source, f"{sizes}, from {options.format} files"


def time_commands(folder: Path, options: argparse.Namespace, train_flags: list[str]) -> dict[str, Any]:
    """Prepare and train in `folder`, and return the figures."""
    source, data_description = find_or_write_source(folder, options)
    environment = command_environment(options.tree, options.threads)
    data = folder / "data"
    run = folder / "run"
    phases_file = folder / "phases.json"

    prepare_flags = [*source_files.prepare_arguments(source), "--out", data]
    prepare = run_python("prepare", ["-m", "fastvqa.prepare", *prepare_flags], environment)
    print(_row("prepare", prepare), file=sys.stderr, flush=True)  # in case training runs out of time

    launcher = [timed_train.__file__, phases_file, "idle" if options.idle_step else "real"]
    model_flags = TINY_MODEL if options.idle_step else []
    flags = ["--preset", "paper", "--data", data, "--out", run, *model_flags, *train_flags]
    train = run_python("train", [*launcher, *flags], environment)

    phases = json.loads(phases_file.read_text())
    phases["exiting"] = {kind: train[kind] - sum(cost[kind] for cost in phases.values()) for kind in ("wall", "cpu")}
    metrics = json.loads((run / "metrics.json").read_text())
    step = "{steps:,} {step} steps, back end {backend}, {precision}".format(**metrics)
    if options.idle_step:
        step = f"{metrics['steps']:,} idle steps, {' '.join(TINY_MODEL)}, back end {metrics['backend']}"
    return {
        "description": f"{data_description}; {step}",
        "prepare": prepare,
        "train": train,
        "phases": phases,
        "beside_steps": {kind: train[kind] - steps for kind, steps in phases[timed_train.STEPS].items()},
        "train_seconds": metrics["train_seconds"],  # the run's own figure for its epochs, which includes shuffling
    }


def table(figures: dict[str, Any]) -> list[str]:
    """Return the lines of a Markdown table of the figures."""
    return [
        "| | Wall, s | CPU, s | Peak memory, GB |",
        "| --- | --- | --- | --- |",
        _row("`prepare`", figures["prepare"]),
        _row("`train`", figures["train"]),
        *(_row(f"- {phase}", cost) for phase, cost in figures["phases"].items()),
        _row("`train` beside its steps", figures["beside_steps"]),
    ]


def _row(label: str, cost: Cost) -> str:
    memory = f"{cost['peak_bytes'] / 1e9:.2f}" if "peak_bytes" in cost else ""
    return f"| {label} | {cost['wall']:.1f} | {cost['cpu']:.1f} | {memory} |"


def main() -> None:
    """Time both commands, and print the figures."""
    options, train_flags = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        figures = time_commands(options.keep or Path(temporary), options, train_flags)
    print(figures["description"], "", *table(figures), sep="\n")
    if options.results:
        write_json(options.results, {"whole_run": figures})


if __name__ == "__main__":
    main()
