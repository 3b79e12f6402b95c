"""What `train` and `evaluate` return."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fastvqa.report.comparison import Row, ScoredRun, compare
from fastvqa.report.formats import FORMATS
from fastvqa.utils.errors import InputError

StrPath = str | PathLike[str]


class Results:
    """One scored run or several. Printing it shows the table."""

    def __init__(self, runs: Sequence[ScoredRun]) -> None:
        self.runs = list(runs)

    @property
    def folders(self) -> list[Path]:
        return [run.folder for run in self.runs]

    @property
    def metrics(self) -> dict[str, Any]:
        """What `evaluate --json` prints: the object of metrics.json, or one for each of several folders."""
        return self.runs[0].metrics if len(self.runs) == 1 else {run.name: run.metrics for run in self.runs}

    @cached_property
    def rows(self) -> list[Row]:
        """For each split, one row for each set of runs that differ only in seed."""
        return compare(self.runs)

    def table(self, style: str = "text") -> str:
        if style not in FORMATS:
            raise InputError(f"a table is one of {', '.join(FORMATS)}, and not {style!r}")
        return FORMATS[style](self.rows)

    def __repr__(self) -> str:
        return self.table()
