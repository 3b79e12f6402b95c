"""Scores trained runs on prepared data, or files of predictions against their annotations."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa import api
from fastvqa.flags import add_reading_flags, run_parser
from fastvqa.reliability import metrics
from fastvqa.reliability.prior import PRIORS
from fastvqa.report import terminal
from fastvqa.report.comparison import rows_of
from fastvqa.report.styles import STYLES
from fastvqa.utils.console import log, run_command, show


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    flags = run_parser("evaluate", __doc__, several_runs=True)
    flags.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run folders, or folders of seeds, to compare")
    flags.add_argument("--data", type=Path, help="prepared data; by default, each run's own")
    flags.add_argument("--split", action="append", default=[], metavar="NAME", help="by default, all but train")
    flags.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    flags.add_argument("--mixture", nargs=2, metavar=("ID", "OOD"), help="add a 90/10 mixture of these two splits")
    flags.add_argument("--alpha", type=float, nargs="+", default=(), metavar="X", help="score RMLVQA under each α")
    flags.add_argument(
        "--subset", nargs="+", default=(), metavar="1,3", help="score only these members, or all subsets"
    )
    flags.add_argument("--no-memory", dest="memory", action="store_false", help="score the network alone")
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    flags.add_argument("--predictions", **files, help="a model's answers; several files are compared")
    flags.add_argument(
        "--annotations", type=Path, action="append", metavar="FILE", help="the answers to score the predictions against"
    )
    flags.add_argument("--calibrator", **files, help="from fastvqa.calibrate, one for each file of predictions")
    flags.add_argument("--risk", type=float, metavar="R", help="show what is answered under this risk, and how it errs")
    flags.add_argument("--bins", type=int, default=metrics.BINS, metavar="N", help="bins of the ECE")
    flags.add_argument("--table", choices=STYLES, help="print only the table that compares them, in this format")
    flags.add_argument("--report", type=Path, metavar="FILE.html", help="write one page that compares them")
    flags.add_argument("--embed-pictures", action="store_true", help="make it one run's report, with copies of images")
    flags.add_argument("--json", action="store_true", help="print JSON, with figures as fractions")
    add_reading_flags(flags)
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    flags = parser()
    options = vars(flags.parse_args(arguments))
    runs = options.pop("runs")
    style = options.pop("table")
    as_json = options.pop("json")
    if style and as_json:
        flags.error("--table cannot go with --json")
    results = api.evaluate(*runs, **options)
    if as_json:
        show(json.dumps(results.metrics, indent=1))
    elif style:
        show(results.table(style))
    elif runs:
        _show_runs(results, with_guarantees=options["risk"] is not None)
    else:
        _show_files(results, with_guarantees=bool(options["calibrator"]))


def _show_files(results: api.FileResults, with_guarantees: bool) -> None:
    """Print the figures of one file of predictions, or the table that compares several."""
    log("")  # after the notes on how the files were read
    show(terminal.files_text([file.entry for file in results.files], results.rows))
    if with_guarantees:
        for file in results.files:
            show(f"\nGuarantees of {file.path}\n")
            show(terminal.confidence_text(file.entry["risk"], {file.path.name: file.entry}))


def _show_runs(results: api.Results, with_guarantees: bool) -> None:
    """Print one run's figures, or the table that compares several."""
    if len(results.runs) == 1:
        show(terminal.run_text(results.runs[0].name, results.metrics))
        if types := terminal.types_text(rows_of(results.metrics["splits"])):
            show(f"\n{types}")
    else:
        show(terminal.runs_text(results.runs, results.rows))
    if with_guarantees:
        for run in results.runs:
            show(f"\nGuarantees of {run.name}\n")
            show(terminal.confidence_text(run.metrics["risk"], run.metrics["splits"]))


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
