"""What a trained model says to a list of questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastvqa.confidence.risk import Promise
from fastvqa.data.question import Question
from fastvqa.metrics import Floats, Outcomes

UNKNOWN_WORDS = "The model knows no word of this question."


@dataclass(frozen=True)
class Predictions:
    """One row for each question, in their order. Rows on which the model abstains keep their best answer."""

    labels: Sequence[str]  # the answer that each class stands for
    classes: NDArray[np.int64]  # [N, k] the best first
    probabilities: Floats  # [N, k]
    confidence: Floats  # [N] in the best answer
    known: NDArray[np.bool_]  # [N] whether the model knows any word of the question
    risk_score: Floats  # [N] what the thresholds of risk apply to
    uncalibrated_classes: NDArray[np.int64]  # [N] the model's own answer
    uncalibrated_confidence: Floats  # [N] and its probability
    promise: Promise | None  # None if no risk was asked for

    @cached_property
    def answers(self) -> list[str]:
        return [self.labels[index] for index in self.classes[:, 0].tolist()]

    @cached_property
    def answered(self) -> NDArray[np.bool_]:
        """False where the model abstains, which it does only under a risk."""
        return self.promise.passes(self.risk_score) if self.promise else np.ones(len(self.classes), dtype=bool)

    def top(self, row: int) -> list[tuple[str, float]]:
        pairs = zip(self.classes[row].tolist(), self.probabilities[row].tolist(), strict=True)
        return [(self.labels[index], probability) for index, probability in pairs]

    def note(self, row: int) -> str:
        """Why the model abstains, or why its answer is a guess; else empty."""
        if not self.known[row]:
            return UNKNOWN_WORDS
        if self.promise is None or self.answered[row]:
            return ""
        if self.promise.threshold is None:
            return self.promise.explanation
        return f"The model is not confident enough for a risk of {self.promise.risk:g}."

    def outcomes(self, questions: Sequence[Question]) -> Outcomes:
        """How the answers fare against those of `questions`."""
        scored = before = Outcomes.of(questions, self.answers, self.confidence)
        if (self.uncalibrated_classes != self.classes[:, 0]).any():
            before = Outcomes.of(questions, [self.labels[index] for index in self.uncalibrated_classes.tolist()], None)
        before = replace(before, confidence=self.uncalibrated_confidence)
        return replace(scored, risk_score=self.risk_score, uncalibrated=before)
