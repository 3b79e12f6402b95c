"""The interface of a calibration, which is fitted on val and then gives the confidence in each answer.

Val is divided by group of related images. Its selection split may fit anything. Its risk-calibration split later tests
the thresholds of the risk guarantee, and so must not influence any answer, or the order of the risk scores.

Shapes: B questions, C answers in the vocabulary, and K choices of a multiple-choice question (0 if none has any).
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastvqa.data.questions import Questions
from fastvqa.methods.model import Outputs, VQAModel
from fastvqa.methods.temperature import fit_temperature_in_chunks
from fastvqa.reliability.correctness_model import CurveEvidence
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.reliability.metrics import Floats
from fastvqa.reliability.val_split import SELECTION_FRACTION
from fastvqa.utils.errors import InputError


class ValContext(NamedTuple):
    """How the val on which a calibration is fitted relates to the training questions."""

    train: Questions | None = None  # the training questions, if they are still available
    is_held_out: bool = False  # whether val was split off from them, and so has their distribution
    may_be_shifted: bool = False  # whether it is other data than the run's own val, so its answers' prior may differ
    overlapping_groups: Collection[str] = ()  # val's groups that the model was also trained on
    out_of_fold: CurveEvidence | None = None  # cross-validation's answers, if they are to fit the confidence


class Calibration(nn.Module):
    """The base class, which is also `--calibration none`: the confidence is the model's largest probability.

    `Scorer` calls `rescale` and `confidence` first, and then the methods below them in their order. Confidences are
    float64.
    """

    selection_fraction = SELECTION_FRACTION  # of val's groups, that are in the selection split
    can_overfit = False  # whether it has so many weights that its confidence on the selection split is too optimistic
    scale: Tensor  # of the log-probabilities: [1] for an inverse temperature, or [C]
    shift: Tensor  # the same shape

    def __init__(self, model: VQAModel) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("shift", torch.zeros(1))

    def fit(self, val: EncodedQuestions, context: ValContext) -> None:
        """Fit it on val. Only the selection split may influence an answer, or the order of the risk scores."""

    def metadata(self) -> dict[str, Any] | None:
        """Return what must be stored besides its tensors, as JSON values."""
        return None

    def load_metadata(self, metadata: Any) -> None:
        """Restore what `metadata` returned."""

    def rescale(self, log_p: Tensor) -> Tensor:
        """Return the model's log-probabilities [B, C], scaled, shifted and normalised again."""
        return (log_p * self.scale).add_(self.shift).log_softmax(-1)

    def confidence(
        self, outputs: Outputs, log_p: Tensor, has_known_word: Tensor, in_distribution: Tensor, choices: Tensor
    ) -> Tensor:
        """Return the confidence [B] in the best answer of `log_p`.

        Args:
            outputs: The model's own outputs.
            log_p: [B, C + K], after `rescale`, any prior correction, and restriction to the choices.
            has_known_word: [B], whether the model knows any word of the question.
            in_distribution: [B], whether val had inputs like this one.
            choices: [B, K], as `Vocabulary.choices` gives them.
        """
        return log_p.amax(1).double().exp().clamp_max(1)

    def risk_score(self, confidence: Tensor, uncalibrated: Tensor) -> Tensor:
        """Return the score [B] that is compared with the risk thresholds, given the confidence and the model's own."""
        return confidence

    def log_odds(self, confidence: Floats) -> Floats:
        """Return the `CurveEvidence.log_odds` behind these reported confidences: NaN, unless it can be fitted so."""
        return np.full(len(confidence), np.nan)

    def adjust_for_answer(self, confidence: Tensor, classes: Tensor) -> Tensor:
        """Return the confidence, adjusted for how reliable each of the answers `classes` [B] proved on val.

        This may reorder the questions, so it comes after `risk_score`.
        """
        return confidence

    def adjust_for_prior(self, confidence: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Return the confidence once prior correction has moved the largest probability from `before` to `after`."""
        return confidence

    def probabilities(self, top: Tensor, confidence: Tensor, choices: Tensor) -> Tensor:
        """Return the probabilities [B, k] to report for the k best answers, whose softmax values are `top`."""
        return top


class HighCapacityCalibration(Calibration):
    """The base of the calibrations with many weights. They fit on half of val, and leave half for the thresholds."""

    selection_fraction = 0.5
    can_overfit = True

    def fit_temperature(self, val: EncodedQuestions) -> EncodedQuestions:
        """Fit one temperature on val's selection split as a starting point, and return that split."""
        selection = val.selection_split(self.selection_fraction)
        if len(selection) == len(val):
            raise InputError(f"--calibration {val.model.settings.calibration} needs more images in val")
        self.scale.fill_(1 / fit_temperature_in_chunks(selection.log_probabilities()))
        return selection
