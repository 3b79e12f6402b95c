"""The kinds of `--calibration`, each of which turns a model's outputs into the confidence in its answer."""

from fastvqa.reliability.calibration.base import Calibration, ValContext
from fastvqa.reliability.calibration.correctness import CorrectnessCalibration
from fastvqa.reliability.calibration.scaling import TemperatureScaling, VectorScaling
from fastvqa.reliability.calibration.selector import SelectorCalibration

__all__ = ["CALIBRATIONS", "Calibration", "ValContext"]

CALIBRATIONS: dict[str, type[Calibration]] = {
    "correctness": CorrectnessCalibration,
    "temperature": TemperatureScaling,
    "none": Calibration,
    "vector": VectorScaling,
    "selector": SelectorCalibration,
}
