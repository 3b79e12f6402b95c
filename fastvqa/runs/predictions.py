"""What a trained model says to a list of questions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import ALL_KNOWN, NONE_KNOWN, OPEN, SOME_KNOWN
from fastvqa.reliability.risk import Guarantee
from fastvqa.reliability.scorer import Scores

_UNKNOWN_WORDS = "The model knows no word of this question."
_UNFAMILIAR = ("The picture is unlike those that the model was trained on.", "The wording is unlike that of training.")
_NO_PROMISE = "so nothing is promised for this one. `calibrate` on such questions gives a true confidence."
_NOT_SHOWN = {
    OPEN: f"Val had few or no questions without choices, {_NO_PROMISE}",
    ALL_KNOWN: f"Val had few or no questions with choices that the model knows in full, {_NO_PROMISE}",
    SOME_KNOWN: f"The model knows only some of these choices. Val had few or no such questions, {_NO_PROMISE}",
    NONE_KNOWN: "The model knows none of these choices, so its answer is a guess.",
}


class Predictions:
    """The `Scores` of some questions, in their order. Rows on which the model abstains keep their best answer."""

    def __init__(
        self, vocabulary: Vocabulary, questions: Sequence[Question], scores: Scores, promise: Guarantee | None = None
    ) -> None:
        self._vocabulary, self._questions = vocabulary, questions
        self.guarantee = promise  # None if no risk was asked for
        arrays = {name: column.cpu().numpy() for name, column in scores._asdict().items()}
        self.classes, self.probabilities = arrays["classes"], arrays["probabilities"]
        self.confidence, self.known, self.risk_score = arrays["confidence"], arrays["known"], arrays["risk_score"]
        self._familiar_parts, self.familiar = arrays["in_distribution"], self.known & arrays["in_distribution"].all(1)
        self._form, self.shown = arrays["question_format"], arrays["format_in_val"]
        self._uncalibrated = arrays["uncalibrated_classes"], arrays["uncalibrated_confidence"]

    @cached_property
    def answers(self) -> list[str]:
        return self._vocabulary.answers_to(self._questions, self.classes[:, 0])

    @cached_property
    def answered(self) -> NDArray[np.bool_]:
        """False where the model abstains, which it does only under a risk."""
        return self.guarantee.passes(self.risk_score) if self.guarantee else np.ones(len(self.classes), dtype=bool)

    def top(self, row: int) -> list[tuple[str, float]]:
        pairs = zip(self.classes[row].tolist(), self.probabilities[row].tolist(), strict=True)
        return [
            (self._vocabulary.answer(self._questions[row], column), share) for column, share in pairs if column >= 0
        ]

    def note(self, row: int) -> str:
        """Why the model abstains, or why its answer is a guess; else empty."""
        if not self.known[row]:
            return _UNKNOWN_WORDS
        if not self.familiar[row]:
            return " ".join(compress(_UNFAMILIAR, ~self._familiar_parts[row]))
        if not self.shown[row]:
            return _NOT_SHOWN[self._form[row]]
        if self.guarantee is None or self.answered[row]:
            return ""
        if self.guarantee.threshold is None:
            return self.guarantee.explanation
        return f"The model is not confident enough for a risk of {self.guarantee.risk:g}."

    def outcomes(self, questions: Sequence[Question]) -> Outcomes:
        """How the answers fare against those of `questions`."""
        classes, confidence = self._uncalibrated
        scored = before = Outcomes.of(questions, self.answers, self.confidence)
        if (classes != self.classes[:, 0]).any():
            before = Outcomes.of(questions, self._vocabulary.answers_to(self._questions, classes), None)
        before = replace(before, confidence=confidence)
        return replace(scored, risk_score=self.risk_score, familiar=self.familiar, uncalibrated=before)
