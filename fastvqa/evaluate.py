"""Scores trained runs on prepared data, or a file of predictions against its annotations."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from fastvqa import api, metrics
from fastvqa.confidence.prior import PRIORS
from fastvqa.ingest.options import add_reading_flags
from fastvqa.plugins import ROLES
from fastvqa.report.confidence import print_confidence
from fastvqa.report.formats import FORMATS
from fastvqa.report.tables import describe, print_line, print_runs, print_splits
from fastvqa.utils.console import is_first, run_command


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser("python -m fastvqa.evaluate", description=__doc__, allow_abbrev=False)
    flags.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run folders, or folders of seeds, to compare")
    flags.add_argument("--data", type=Path, help="prepared data; by default, each run's own")
    flags.add_argument("--split", action="append", default=[], metavar="NAME", help="by default, all but train")
    flags.add_argument("--prior", choices=PRIORS, default="train", help="correct answers towards this prior")
    flags.add_argument("--mixture", nargs=2, metavar=("ID", "OOD"), help="add a 90/10 mixture of these two splits")
    flags.add_argument("--alpha", type=float, nargs="+", default=(), metavar="X", help="score RMLVQA under each α")
    flags.add_argument(
        "--subset", nargs="+", default=(), metavar="1,3", help="score only these members, or all subsets"
    )
    flags.add_argument("--predictions", type=Path, metavar="FILE", help="question_id, answer and optionally confidence")
    flags.add_argument("--annotations", type=Path, metavar="FILE", help="the answers to score the predictions against")
    flags.add_argument("--calibrator", type=Path, metavar="FILE", help="from fastvqa.calibrate, for the predictions")
    flags.add_argument("--risk", type=float, metavar="R", help="show what is answered under this risk, and how it errs")
    flags.add_argument("--bins", type=int, default=metrics.BINS, metavar="N", help="bins of the ECE")
    flags.add_argument("--table", choices=FORMATS, help="print only the table that compares the runs, in this format")
    flags.add_argument("--report", type=Path, metavar="FILE.html", help="write one page that compares the runs")
    flags.add_argument("--json", action="store_true", help="print JSON, with figures as fractions")
    flags.add_argument("--device", help="cpu, cuda or cuda:N; by default, a GPU if there is one")
    for role in ROLES:
        flags.add_argument(f"--{role}", metavar="MODULE:CLASS", help=f"allow the run's own {role} class to be imported")
    add_reading_flags(flags)
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser()
    options = vars(flags.parse_args(arguments))
    runs, style, as_json = (options.pop(name) for name in ("runs", "table", "json"))
    if style and (as_json or not runs):
        flags.error("--table is for RUN folders, and cannot go with --json")
    results = api.evaluate(*runs, **options)
    if not is_first():
        return
    if as_json:
        print(json.dumps(results.metrics if runs else results, indent=1))
    elif not runs:
        print_splits(["predictions"], [([options["predictions"].name], results)], by_type=True)
        if options["calibrator"]:
            print_confidence(results["risk"], {options["predictions"].name: results})
    elif style:
        print(results.table(style))
    elif len(results.runs) == 1:
        print_runs({results.runs[0].name: results.metrics}, by_type=True)
    else:
        for run in results.runs:
            print_line(f"{run.name}: {describe(run.metrics)}")
        print(f"\n{results.table()}")
    if runs and options["risk"] is not None and not (as_json or style):
        for run in results.runs:
            print_line(f"\n{run.name}:")
            print_confidence(run.metrics["risk"], run.metrics["splits"])


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
