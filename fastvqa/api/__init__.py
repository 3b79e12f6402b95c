"""The commands as functions. Each takes its flags as keywords, and raises `fastvqa.InputError` on bad input."""

from fastvqa.api.calibration import calibrate
from fastvqa.api.evaluation import evaluate
from fastvqa.api.results import Results
from fastvqa.api.training import train
from fastvqa.ingest.preparation import prepare

__all__ = ["Results", "calibrate", "evaluate", "prepare", "train"]
