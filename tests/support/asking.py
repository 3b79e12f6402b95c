"""Running `predict` in this process, and reading what it writes."""

import csv

from fastvqa import predict

COLOUR = "What colour is it?"


def run_predict(*arguments):
    predict.main([*map(str, arguments), "--device", "cpu"])


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
