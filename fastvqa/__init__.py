"""Robust, calibrated visual question answering. The operators are in `fastvqa_kernels`."""

import importlib
from typing import TYPE_CHECKING, Any

from fastvqa.utils.errors import InputError

if TYPE_CHECKING:
    from fastvqa.reliability.calibrator import Calibrator
    from fastvqa.reliability.ensemble import glen_ensemble
    from fastvqa.serve.predictor import Answer, Predictor

__all__ = ["Answer", "Calibrator", "InputError", "Predictor", "glen_ensemble"]

# The module of each public name. It is imported at first use, since every command passes through this file.
_MODULES = {
    "Answer": "serve.predictor",
    "Calibrator": "reliability.calibrator",
    "Predictor": "serve.predictor",
    "glen_ensemble": "reliability.ensemble",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fastvqa' has no attribute {name!r}")
    module = importlib.import_module(f"fastvqa.{_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
