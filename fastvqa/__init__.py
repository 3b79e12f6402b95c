"""Robust, calibrated visual question answering. The operators are in `fastvqa_kernels`."""

from fastvqa.errors import InputError
from fastvqa.outside import glen_ensemble
from fastvqa.predictor import Answer, Predictor

__all__ = ["Answer", "InputError", "Predictor", "glen_ensemble"]
