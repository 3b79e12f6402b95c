"""What a trained model says to a list of questions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fastvqa.confidence.risk import Promise
from fastvqa.confidence.scorer import Scores
from fastvqa.data.question import Question
from fastvqa.metrics import Outcomes

_UNKNOWN_WORDS = "The model knows no word of this question."
_UNFAMILIAR = ("The picture is unlike those that the model was trained on.", "The wording is unlike that of training.")


class Predictions:
    """The `Scores` of some questions, in their order. Rows on which the model abstains keep their best answer."""

    def __init__(self, labels: Sequence[str], scores: Scores, promise: Promise | None = None) -> None:
        self.labels = labels  # the answer that each class stands for
        self.promise = promise  # None if no risk was asked for
        arrays = {name: column.cpu().numpy() for name, column in scores._asdict().items()}
        self.classes, self.probabilities = arrays["classes"], arrays["probabilities"]
        self.confidence, self.known, self.risk_score = arrays["confidence"], arrays["known"], arrays["risk_score"]
        self._familiar_parts, self.familiar = arrays["familiar"], self.known & arrays["familiar"].all(1)
        self._uncalibrated = arrays["uncalibrated_classes"], arrays["uncalibrated_confidence"]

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
            return _UNKNOWN_WORDS
        if not self.familiar[row]:
            return " ".join(compress(_UNFAMILIAR, ~self._familiar_parts[row]))
        if self.promise is None or self.answered[row]:
            return ""
        if self.promise.threshold is None:
            return self.promise.explanation
        return f"The model is not confident enough for a risk of {self.promise.risk:g}."

    def outcomes(self, questions: Sequence[Question]) -> Outcomes:
        """How the answers fare against those of `questions`."""
        classes, confidence = self._uncalibrated
        scored = before = Outcomes.of(questions, self.answers, self.confidence)
        if (classes != self.classes[:, 0]).any():
            before = Outcomes.of(questions, [self.labels[index] for index in classes.tolist()], None)
        before = replace(before, confidence=confidence)
        return replace(scored, risk_score=self.risk_score, familiar=self.familiar, uncalibrated=before)
