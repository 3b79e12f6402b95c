"""Robust, calibrated visual question answering. The operators are in `fastvqa_kernels`."""

from fastvqa.confidence.external import Calibrator
from fastvqa.inference.predictor import Answer, Predictor
from fastvqa.methods.outside import glen_ensemble
from fastvqa.utils.errors import InputError

__all__ = ["Answer", "Calibrator", "InputError", "Predictor", "glen_ensemble"]
