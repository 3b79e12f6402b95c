"""Calibrates the confidence of any model, such as a vision-language model, and gives it a risk guarantee.

It needs only the model's answers and confidences on labelled questions that the model was not trained on, here called
val. The guarantee for a risk R is a threshold: with 90% certainty, the answers that pass it err at most R of the time.
"""

from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fastvqa.data.columns import Column
from fastvqa.data.overlap import split_checksum
from fastvqa.reliability import metrics
from fastvqa.reliability.correctness_model import CorrectnessModel
from fastvqa.reliability.learn_then_test import choose_thresholds
from fastvqa.reliability.metrics import Floats, Outcomes, Thresholds
from fastvqa.reliability.risk import Guarantee, RiskBound
from fastvqa.reliability.val_split import selection_mask
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, reading, write_json

FORMAT = 1  # of calibrator.json
# A single confidence already orders the answers, so the selection split has little to do but propose thresholds. The
# other nine tenths of val test them.
_SELECTION_FRACTION = 0.1


@dataclass(frozen=True)
class Calibrator:
    """Turns another model's confidences into the probability that its answers are right.

    `python -m fastvqa.calibrate --predictions` fits one, and `load` reads it. The fields are the keys of its file.

    Attributes:
        model: The logistic model from the raw confidence to the calibrated one.
        risk: The risk guarantees that val supports.
        thresholds: The thresholds of the metric Φ (effective reliability), by the cost of a wrong answer.
        val: A checksum of the questions on which it was fitted.
    """

    model: CorrectnessModel
    risk: RiskBound
    thresholds: Thresholds
    val: int

    @classmethod
    def fit(cls, outcomes: Outcomes) -> "Calibrator":
        """Fit a calibrator, and test its risk thresholds.

        Args:
            outcomes: The model's scored answers on val, with its own confidence in each.

        Raises:
            InputError: If the outcomes have no confidence.
        """
        is_answered = _is_answered(outcomes)
        model = CorrectnessModel.fit(
            _log_odds(_raw_confidence(outcomes)[is_answered]),
            outcomes.correct[is_answered],
            is_selection=selection_mask(outcomes.questions, _SELECTION_FRACTION)[is_answered],
        )
        thresholds, risk = choose_thresholds(_calibrated(model, outcomes), _SELECTION_FRACTION)
        return cls(model, risk, thresholds, val=_checksum(outcomes))

    def confidence(self, raw: ArrayLike) -> Floats:
        """Return the probability that each answer is right.

        Args:
            raw: [N], the model's own confidences, from 0 to 1. For a log-probability, give its exp.

        Returns:
            [N], the calibrated confidences.

        Raises:
            InputError: If `raw` is not a number, or a list of numbers, from 0 to 1.
        """
        raw = np.atleast_1d(np.asarray(raw, dtype=np.float64))
        is_probability = (raw >= 0) & (raw <= 1)
        if raw.ndim != 1 or not is_probability.all():
            raise InputError("confidences must be a list of numbers from 0 to 1")
        return self.model(_log_odds(raw)).numpy()

    def promise(self, risk: float) -> Guarantee:
        """Return the guarantee for a risk.

        Args:
            risk: The highest error rate to allow among the answers that are given, from 0 to 1.

        Returns:
            A guarantee, whose `passes` says which of the calibrated confidences may be answered. If val was too small
            or the model too weak for this risk, none passes, and its `explanation` says why.

        Raises:
            InputError: If `risk` is not from 0 to 1.
        """
        return self.risk.guarantee(risk)

    def apply(self, outcomes: Outcomes) -> Outcomes:
        """Return a model's scored answers, with the calibrated confidence in the place of its own."""
        return _calibrated(self.model, outcomes)

    def summarise(self, outcomes: Outcomes, bins: int = metrics.BINS, risk: float | None = None) -> dict[str, Any]:
        """Calibrate some outcomes, and return their entry in metrics.json, together with the guarantees.

        Args:
            outcomes: The model's scored answers on any split, with its own confidence in each.
            bins: The number of bins of the expected calibration error.
            risk: The one risk to report on. By default, it is each of those that reports show.
        """
        summary = metrics.summarise(self.apply(outcomes), bins, self.thresholds, self.risk.thresholds(risk))
        summary["fitted"] = _checksum(outcomes) == self.val  # if so, the figures are not from unseen data
        summary["risk"] = self.risk.summary(risk)
        return summary

    def save(self, path: Path) -> None:
        """Write it to a JSON file."""
        write_json(path, {"format": FORMAT} | asdict(self))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Calibrator":
        """Read a calibrator from the JSON file that `save` or `python -m fastvqa.calibrate --predictions` wrote.

        Args:
            path: That file.

        Returns:
            The calibrator.

        Raises:
            InputError: If the file is no calibrator, is damaged, or comes from a newer fastvqa.
        """
        path = Path(path)
        stored = read_json(path)
        if not isinstance(stored, dict) or not {"format", "model"} <= stored.keys():
            raise InputError(f"{path} is not a calibrator; `python -m fastvqa.calibrate --predictions` writes one")
        with reading(path):  # which reports any error below as damage to this file
            if stored["format"] > FORMAT:
                raise InputError(f"{path} has format {stored['format']}, and this fastvqa reads up to {FORMAT}")
            model = CorrectnessModel(**stored["model"])
            risk = RiskBound(**stored["risk"])
            # Use both once, so that damage shows now, while the file can be named.
            if not model(_log_odds(np.full(1, 0.5))).isfinite().all():
                raise ValueError("its weights are not finite")
            risk.summary()
            return cls(model, risk, dict(stored["thresholds"]), stored["val"])


def _checksum(outcomes: Outcomes) -> int:
    """Return the checksum by which a calibrator recognises its val. Stored calibrators hold it, so it cannot change.

    There are no image files to hash here, and annotations may lack even the images' names and the questions' text. So
    the ids and the reference answers count too or, where there are none, the user's grades.
    """
    questions = outcomes.questions
    labels = questions.answers if questions.is_labelled else outcomes.score.tolist()
    descriptions = Column.of(map("{} {} {}".format, questions.id, questions.text, labels))
    return split_checksum(questions.replace(text=descriptions))


def _raw_confidence(outcomes: Outcomes) -> Floats:
    """Return the model's own confidences, or refuse outcomes that have none."""
    if outcomes.confidence is None:
        raise InputError("the predictions have no confidence; give each a `confidence` from 0 to 1, or a `logprob`")
    return outcomes.confidence


def _is_answered(outcomes: Outcomes) -> NDArray[np.bool_]:
    """Return where the model gave an answer. A missing one is wrong, and says nothing about the model's confidence."""
    return np.array([answer != "" for answer in outcomes.answers])


def _log_odds(confidence: Floats) -> torch.Tensor:
    """Return the finite log-odds [N, 1] of confidences [N], as `CorrectnessModel` takes them."""
    return torch.from_numpy(confidence.clip(1e-300, 1 - 1e-16)).logit()[:, None]


def _calibrated(model: CorrectnessModel, outcomes: Outcomes) -> Outcomes:
    """Return the outcomes with a calibrated confidence, which is also their risk score. A missing answer gets 0."""
    probability = model(_log_odds(_raw_confidence(outcomes))).numpy()
    confidence = np.where(_is_answered(outcomes), probability, 0)
    return replace(outcomes, confidence=confidence, risk_score=confidence, uncalibrated=outcomes)
