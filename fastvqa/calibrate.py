"""Fits confidences and risk thresholds without training: for a finished run, or for any model's predictions."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvqa import api
from fastvqa.flags import add_reading_flags, run_parser
from fastvqa.report import findings, terminal
from fastvqa.report.comparison import rows_of
from fastvqa.settings import GENERAL
from fastvqa.utils.console import each_warning_once, log, run_command, show


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    flags = run_parser("calibrate", __doc__)
    flags.add_argument("--out", type=Path, required=True, help="the new run's folder, or the calibrator's JSON file")
    flags.add_argument("--json", action="store_true", help="print JSON, with figures as fractions")
    run = flags.add_argument_group("a run")
    run.add_argument("run", nargs="?", type=Path, metavar="RUN", help="a finished run, which is left as it is")
    run.add_argument("--data", type=Path, help="prepared data with answers; by default, the run's own")
    run.add_argument("--split", metavar="NAME", help="by default, val, or all of other data that is one table")
    kinds = GENERAL["calibration"].choices
    run.add_argument(
        "--calibration",
        metavar="KIND",
        help=f"{', '.join(kinds)}; by default, the kind that you chose for the run, or else {kinds[0]}",
    )
    run.add_argument("--rank", type=int, metavar="N", help="GLEN's rank; 0 chooses it afresh. By default, it stays")
    other = flags.add_argument_group("any model's answers")
    file: dict[str, Any] = {"type": Path, "action": "append", "metavar": "FILE"}  # so that a second one is refused
    other.add_argument("--predictions", **file, help="question_id, answer, and confidence or logprob")
    other.add_argument("--annotations", **file, help="the right answers, and each question's image")
    add_reading_flags(flags)
    return flags


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with those of the command line."""
    options = vars(parser().parse_args(arguments))
    as_json = options.pop("json")
    with each_warning_once() as warned:
        metrics = api.calibrate(**options)
    log("")
    if as_json:
        show(json.dumps(metrics, indent=1))
    elif options["run"]:
        show(terminal.run_findings_text(options["out"], metrics, warned) + "\n")
        show(terminal.confidence_text(metrics["risk"], metrics["splits"]))
    else:
        entries = {options["predictions"][0].name: metrics}
        show(terminal.findings_text(findings.of_files([metrics], rows_of(entries))) + "\n")
        show(terminal.confidence_text(metrics["risk"], entries))
    log(f"\nwritten: {options['out']}")


if __name__ == "__main__":
    run_command(main, "Try --device cpu.")
