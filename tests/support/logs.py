"""Reads and scores the synthetic logs in tests/cases, and those that a test writes."""

import json

from fastvqa import api
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.splits import read_splits
from tests.support import ROOT

CASES = ROOT / "tests/cases"


def score_case(case, predictions, annotations, **options):
    return api.evaluate(predictions=CASES / case / predictions, annotations=CASES / case / annotations, **options)


def read_train(path, **options):
    return read_splits(path, {}, ReadOptions(**options)).splits["train"]


def lines(records):
    return "\n".join(map(json.dumps, records))
