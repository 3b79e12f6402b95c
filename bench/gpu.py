"""`make gpu`: builds, tests and benchmarks within ten minutes, whichever of them fail, and ends with the table.

Without a GPU it rehearses the same stages on a few cases, and says so in its results.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .tables import summary_lines

BUDGET = 570  # seconds


def stages(gpu: bool, out: Path) -> dict[str, tuple[int, list[str]]]:
    """Each stage's most seconds and its arguments to Python. None runs past the ten minutes."""
    whole_run = [] if gpu else ["--questions", "300", "--images", "30", "--epochs", "1", "--preset", "small"]
    tests = (
        ["-k", "(triton or cuda or gpu) and not compile", "-n", "8"]
        if gpu
        else ["-k", "test_chi2 and cpu", "-m", "not slow"]
    )

    def benchmark(name: str) -> list[str]:
        options = ["--benchmark-only", "--results", str(out / f"{name}.stage.json")]
        return ["-m", "pytest", "-q", "--tb=short", f"bench/test_{name}.py", *options]

    return {
        "build": (120, ["setup.py", "-q", "build_ext", "--inplace"]),
        "tests": (180, ["-m", "pytest", "-q", "--tb=short", "tests", *tests]),
        "check": (60, ["-m", "fastvqa_kernels.check"]),
        "step": (180, [*benchmark("step"), *([] if gpu else ["-k", "evaluation"])]),
        "whole-run": (200, ["-m", "bench.whole_run", *whole_run]),
        "operators": (BUDGET, [*benchmark("operators"), *([] if gpu else ["-k", "chi2_dro_loss"])]),
    }


def run_stage(arguments: list[str], limit: float) -> dict[str, Any]:
    start, pipes = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], text=True, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=limit)[0]
            outcome = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the workers that it started
            output, outcome = process.communicate()[0], "out of time"
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "output": output.splitlines()[-150:]}


def collect_timings(out: Path, gpu: bool) -> list[dict[str, Any]]:
    """The rows that the stages timed. A GPU's go into gpu.json, where they replace earlier rows of the same jobs."""
    rows, saved = [], out / "gpu.json"
    for path in sorted(out.glob("*.stage.json"), reverse=True):
        timings = json.loads(path.read_text())
        path.unlink()
        rows += timings["results"]
        if gpu:
            before = json.loads(saved.read_text()) if saved.exists() else timings
            kept = before["results"] if before["machine"] == timings["machine"] else []
            by_job = {(row["name"], row["size"], row["dtype"]): row for row in kept + timings["results"]}
            merged = timings | {"results": list(by_job.values())}
            saved.write_text(json.dumps(merged, indent=1, ensure_ascii=False) + "\n")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), help="the folder for the results")
    parser.add_argument("stages", nargs="*", help="only these, with no limit but the ten minutes")
    options, end, gpu = parser.parse_args(), time.monotonic() + BUDGET, torch.cuda.is_available()
    options.out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if gpu else "no GPU: a rehearsal on the CPU"
    results: dict[str, Any] = {"device": device, "torch": torch.__version__, "stages": {}}
    print(device, flush=True)
    known = stages(gpu, options.out)
    if unknown := set(options.stages) - set(known):
        parser.error(f"there is no stage {unknown.pop()}; choose from {', '.join(known)}")
    for name in options.stages or known:
        limit, arguments = known[name]
        limit = max(1, min(BUDGET if options.stages else limit, end - time.monotonic()))
        stage = results["stages"][name] = run_stage(arguments, limit)
        (options.out / "stages.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name}: {stage['outcome']} ({stage['seconds']} s)", flush=True)
    print(f"each stage's output: {options.out / 'stages.json'}\n")
    print(*results["stages"].get("whole-run", {}).get("output", [])[-3:], "", sep="\n")
    print(*summary_lines(collect_timings(options.out, gpu)), sep="\n")
    sys.exit(any(stage["outcome"] != "passed" for stage in results["stages"].values()))


if __name__ == "__main__":
    main()
