"""A calibrator and thresholds of risk for the answers of any model, such as a vision-language model."""

from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fastvqa.data.overlap import split_checksum
from fastvqa.reliability import metrics
from fastvqa.reliability.correctness_model import CorrectnessModel
from fastvqa.reliability.metrics import Floats, Outcomes, Thresholds
from fastvqa.reliability.risk import Guarantee, RiskBound, choose_thresholds
from fastvqa.reliability.val_split import selection_mask
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, reading, write_json

FORMAT = 1
_FITTING_SHARE = 0.1  # one confidence fixes the order already, so these pictures only propose the thresholds


@dataclass(frozen=True)
class Calibrator:
    """The fields are the keys of calibrator.json."""

    model: CorrectnessModel
    risk: RiskBound
    thresholds: Thresholds  # for Φ, by cost
    val: int  # `split_checksum` of the questions on which it was fitted

    @classmethod
    def fit(cls, outcomes: Outcomes) -> "Calibrator":
        fitting = selection_mask(outcomes.questions, _FITTING_SHARE)
        given = _is_given(outcomes)
        model = CorrectnessModel.fit(
            _log_odds(_raw_confidence(outcomes)[given]), outcomes.correct[given], fitting[given]
        )
        thresholds, risk = choose_thresholds(_calibrated(model, outcomes), _FITTING_SHARE)
        return cls(model, risk, thresholds, _checksum(outcomes))

    def confidence(self, raw: ArrayLike) -> Floats:
        """The chance that each answer is right, from the model's own confidences. For a log-probability, give exp."""
        raw = np.atleast_1d(np.asarray(raw, dtype=np.float64))
        if raw.ndim != 1 or not ((raw >= 0) & (raw <= 1)).all():
            raise InputError("confidences must be a list of numbers from 0 to 1")
        return self.model(_log_odds(raw)).numpy()

    def promise(self, risk: float) -> Guarantee:
        """Its `passes` says which of the calibrated confidences may be answered."""
        return self.risk.guarantee(risk)

    def summarise(self, outcomes: Outcomes, bins: int = metrics.BINS, risk: float | None = None) -> dict[str, Any]:
        """A split's entry in metrics.json for `outcomes` once they are calibrated, with what is promised."""
        summary = metrics.summarise(
            _calibrated(self.model, outcomes), bins, self.thresholds, self.risk.thresholds(risk)
        )
        return summary | {"fitted": _checksum(outcomes) == self.val, "risk": self.risk.summary(risk)}

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT} | asdict(self))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Calibrator":
        path = Path(path)
        stored = read_json(path)
        if not isinstance(stored, dict) or not {"format", "model"} <= stored.keys():
            raise InputError(f"{path} is not a calibrator; `python -m fastvqa.calibrate --predictions` writes one")
        with reading(path):
            if stored["format"] > FORMAT:
                raise InputError(f"{path} has format {stored['format']}, and this fastvqa reads up to {FORMAT}")
            model, risk = CorrectnessModel(**stored["model"]), RiskBound(**stored["risk"])
            if not model(_log_odds(np.full(1, 0.5))).isfinite().all():
                raise ValueError("its weights are not finite")
            risk.summary()  # damage shows here, where the file can be named
            return cls(model, risk, dict(stored["thresholds"]), stored["val"])


def _checksum(outcomes: Outcomes) -> int:
    """Annotations may hold neither pictures nor words, and then only their ids and answers tell them apart."""
    return split_checksum([q._replace(text=f"{q.id} {q.text} {q.answers}") for q in outcomes.questions])


def _raw_confidence(outcomes: Outcomes) -> Floats:
    if outcomes.confidence is None:
        raise InputError("the predictions have no confidence; give each a `confidence` from 0 to 1, or a `logprob`")
    return outcomes.confidence


def _is_given(outcomes: Outcomes) -> NDArray[np.bool_]:
    """A missing answer is surely wrong, and says nothing of what the model's confidence is worth."""
    return np.array([answer != "" for answer in outcomes.answers])


def _log_odds(confidence: Floats) -> torch.Tensor:
    return torch.from_numpy(confidence.clip(1e-300, 1 - 1e-16)).logit()[:, None]


def _calibrated(model: CorrectnessModel, outcomes: Outcomes) -> Outcomes:
    confidence = np.where(_is_given(outcomes), model(_log_odds(_raw_confidence(outcomes))).numpy(), 0)
    return replace(outcomes, confidence=confidence, risk_score=confidence, uncalibrated=outcomes)
