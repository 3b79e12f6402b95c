"""`make gpu`: builds, checks, trains, tests and benchmarks within ten minutes, whichever of them fail.

Without a GPU it rehearses the same stages on a few cases, and says so in its results.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

BUDGET = 570  # seconds


def stages(gpu: bool, scratch: Path, out: Path) -> dict[str, tuple[int, list[str]]]:
    """Each stage's most seconds and its arguments to Python. The last takes the time that is left."""
    train = ["-m", "fastvqa.train", "--epochs", "1", "--method"]
    tests = (
        ["-k", "(triton or cuda or gpu) and not spills", "-n", "8"]
        if gpu
        else ["-k", "test_chi2 and cpu", "-m", "not slow"]
    )
    bench = ["bench/test_step.py", "bench/test_operators.py", "--benchmark-only"]
    bench += ["--results", str(out / "gpu.json")] if gpu else ["-k", "chi2_dro_loss"]
    return {
        "build": (120, ["setup.py", "-q", "build_ext", "--inplace"]),
        "check": (60, ["-m", "fastvqa_kernels.check"]),
        "train": (80, [*train, "rmlvqa", "--out", str(scratch / "rmlvqa")]),
        "tests": (150, ["-m", "pytest", "-q", "--tb=short", "tests", *tests]),
        "benchmarks": (BUDGET, ["-m", "pytest", "-q", "--tb=short", *bench]),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/results"), help="the folder for the results")
    parser.add_argument("stages", nargs="*", help="only these, with no limit but the ten minutes")
    options, end, gpu = parser.parse_args(), time.monotonic() + BUDGET, torch.cuda.is_available()
    options.out.mkdir(parents=True, exist_ok=True)
    device = torch.cuda.get_device_name() if gpu else "no GPU: a rehearsal on the CPU"
    results: dict[str, Any] = {"device": device, "torch": torch.__version__, "stages": {}}
    print(device, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        known = stages(gpu, Path(scratch), options.out)
        if unknown := set(options.stages) - set(known):
            parser.error(f"there is no stage {unknown.pop()}; choose from {', '.join(known)}")
        for name in options.stages or known:
            limit, arguments = known[name]
            stage = results["stages"][name] = run_stage(
                arguments, max(1, min(BUDGET if options.stages else limit, end - time.monotonic()))
            )
            (options.out / "stages.json").write_text(json.dumps(results, indent=1) + "\n")
            print(f"{name}: {stage['outcome']} ({stage['seconds']} s)", flush=True)
    print(f"results: {options.out / 'stages.json'}")
    sys.exit(any(stage["outcome"] != "passed" for stage in results["stages"].values()))


if __name__ == "__main__":
    main()
