"""The one file that `make gpu` leaves, and the summary that it prints from it."""

import json
import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from fastvqa.utils.files import write_json

from . import measure
from .tables import Row, summary_lines, table

PACKAGES = "triton", "transformers", "liger-kernel", "cut-cross-entropy", "quack-kernels", "nvidia-cutlass-dsl"
QUERIES = {
    "commit": ["git", "rev-parse", "--short", "HEAD"],
    "driver": ["nvidia-smi", "--query-gpu=driver_version,compute_cap,memory.total", "--format=csv,noheader"],
}
# Each library, with a regular expression that matches its rivals' names in the results.
PEERS = {"Liger": "liger", "cut-cross-entropy": "cut.cross.entropy", "quack": "quack"}


class Report:
    """The machine, each stage's outcome and output, and the timings. `python -m bench.tables` reads the file too."""

    def __init__(self, path: Path, add: bool) -> None:
        """Start a report. With `add`, keep what the file already holds from the same machine and software."""
        self.path = path
        environment = {"machine": measure.machine(), "versions": _versions()}
        self.content: dict[str, Any] = environment | {"stages": {}, "results": []}
        if add and path.exists():
            before = json.loads(path.read_text())
            if all(before.get(key) == value for key, value in environment.items()):
                self.content = before

    def record(self, name: str, stage: dict[str, Any], timings: dict[str, Any]) -> None:
        """Save a stage as far as it has come. A job that is timed again loses its earlier row."""
        rows = self.content["results"] + timings.get("results", [])
        self.content["results"] = list({(row["name"], row["size"], row["dtype"]): row for row in rows}.values())
        if "whole_run" in timings:
            self.content["whole_run"] = timings["whole_run"]
        self.content["stages"][name] = stage
        write_json(self.path, self.content)

    def summary(self) -> list[str]:
        """Return Markdown tables of the timings, the stages' outcomes and the targets."""
        rows = self.content["results"]
        stages = self.content["stages"]
        outcomes = [[name, stage["outcome"], str(stage["seconds"])] for name, stage in stages.items()]
        return [
            *(summary_lines(rows) if rows else []),
            "",
            *table(["Stage", "Outcome", "Seconds"], outcomes),
            "",
            *table(["Job", "Target on an H100", f"On {self.content['machine']['device']}"], targets(self.content)),
        ]


def _versions() -> dict[str, str]:
    """Return the versions of Python and the installed packages, the commit and the GPU's driver."""
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for name, command in QUERIES.items():
        if shutil.which(command[0]):
            versions[name] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return versions


def targets(content: dict[str, Any]) -> list[list[str]]:
    """Return a row for each job that has a target: the job, the target, and what was measured."""
    rows = [row for row in content["results"] if "seconds" in row]
    steps = {row["name"]: row["seconds"] for row in rows}
    rmlvqa = steps.get("rmlvqa step, shuffled", {})
    glen = steps.get("glen step, shuffled", {})
    return [
        ["RMLVQA step", "1.0 ms", _milliseconds(rmlvqa)],
        ["GLEN step, three members", "2.5 ms", _milliseconds(glen)],
        ["RMLVQA step against compiled PyTorch in a graph", "3×", _speedup_over_graph(rmlvqa)],
        ["GLEN step against compiled PyTorch in a graph", "3×", _speedup_over_graph(glen)],
        ["30 epochs", "30 s", _epochs(content.get("whole_run"))],
        *([f"Worst job against {peer}", "1×", _worst_speedup(rows, names)] for peer, names in PEERS.items()),
    ]


def _milliseconds(seconds: dict[str, float]) -> str:
    return f"{1e3 * seconds['fastvqa']:.2f} ms" if seconds else "not measured"


def _speedup_over_graph(seconds: dict[str, float]) -> str:
    theirs = seconds.get("compiled in a graph")
    return f"{theirs / seconds['fastvqa']:.2f}×" if theirs else "not measured"


def _epochs(run: dict[str, Any] | None) -> str:
    if run is None:
        return "not measured: make gpu STAGES=whole-run"
    return f"{run['train_seconds']:.1f} s, and {run['train']['wall']:.1f} s from start to report ({run['description']})"


def _worst_speedup(rows: list[Row], names: str) -> str:
    """Describe our lowest speed-up over the rivals whose names match the pattern `names`."""
    speedups = [
        (theirs / row["seconds"]["fastvqa"], f"{row['name']}, {row['size']}")
        for row in rows
        for who, theirs in row["seconds"].items()
        if re.search(names, who, re.IGNORECASE)
    ]
    return "{:.2f}× ({})".format(*min(speedups)) if speedups else "not measured; it races where it is installed"
