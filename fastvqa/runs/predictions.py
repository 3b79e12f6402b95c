"""A trained model's answers to a list of questions, as text and NumPy arrays, with its reasons for any doubt."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.columns import Column
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import ALL_KNOWN, NONE_KNOWN, OPEN, SOME_KNOWN
from fastvqa.reliability.out_of_distribution import IMAGE, NEW_WORD, PREMISE, WORDING, is_in_distribution
from fastvqa.reliability.risk import Guarantee
from fastvqa.reliability.scorer import Scores
from fastvqa.runs.doubts import Doubts

_NO_KNOWN_WORD = "The model knows no word of this question."
_NEW_KIND_OF_IMAGE = "The image is unlike those that the model was trained on."
_NO_GUARANTEE = "so nothing is guaranteed for this one. `calibrate` on such questions gives a true confidence."
_FORMAT_NOT_IN_VAL = {
    OPEN: f"Val had few or no questions without choices, {_NO_GUARANTEE}",
    ALL_KNOWN: f"Val had few or no questions with choices that the model knows in full, {_NO_GUARANTEE}",
    SOME_KNOWN: f"The model knows only some of these choices. Val had few or no such questions, {_NO_GUARANTEE}",
    NONE_KNOWN: "The model knows none of these choices, so its answer is a guess.",
}


class Predictions:
    """The scorer's results for N questions, in their order. Where the model abstains, its best answer is still here.

    Attributes:
        guarantee: The risk guarantee under which the model may abstain. None if no risk was asked for.
        min_confidence: The confidence below which it abstains instead, with no guarantee. None if none was asked for.
        classes: [N, k], the numbers of the k best answers, the best first. -1 where there are fewer answers.
        probabilities: [N, k], of those answers.
        confidence: [N], the calibrated probability that the best answer is right.
        risk_score: [N], which the guarantee compares with its threshold.
        familiar: [N], whether the question is in-distribution: it has a known word, and its image, its wording
            and its premise are like those of training.
        format_in_val: [N], whether the format of the question (open, or with choices of which all, some or none are
            known) was common in val.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        questions: Questions,
        scores: Scores,
        guarantee: Guarantee | None = None,
        doubts: Doubts | None = None,
        min_confidence: float | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._questions = questions
        self._has_known_word = scores.known.cpu().numpy()
        self._doubts = doubts
        passes = scores.within_limits.cpu().numpy()  # [N, DISTANCES]
        self._within_limits = passes
        self._has_new_wording = ~(passes[:, WORDING] & passes[:, NEW_WORD])
        # Where the image or the wording is new, the test of the premise has nothing to go by.
        self._has_false_premise = ~passes[:, PREMISE] & passes[:, IMAGE] & ~self._has_new_wording
        self._question_format = scores.question_format.cpu().numpy()
        self._uncalibrated_classes = scores.uncalibrated_classes.cpu().numpy()
        self._uncalibrated_confidence = scores.uncalibrated_confidence.cpu().numpy()
        self.guarantee = guarantee
        self.min_confidence = min_confidence
        self.classes = scores.classes.cpu().numpy()
        self.probabilities = scores.probabilities.cpu().numpy()
        self.confidence = scores.confidence.cpu().numpy()
        self.risk_score = scores.risk_score.cpu().numpy()
        self.familiar = self._has_known_word & is_in_distribution(scores.within_limits).cpu().numpy()
        self.format_in_val = scores.format_in_val.cpu().numpy()

    @cached_property
    def answers(self) -> Column[str]:
        """The best answer to each question."""
        return self._vocabulary.answers_to(self._questions, self.classes[:, 0])

    @property
    def may_abstain(self) -> bool:
        """Whether a risk or a minimum confidence was asked for."""
        return self.guarantee is not None or self.min_confidence is not None

    @cached_property
    def answered(self) -> NDArray[np.bool_]:
        """Whether the model answers each question."""
        if self.min_confidence is not None:
            return self.confidence >= self.min_confidence
        if self.guarantee is None:
            return np.ones(len(self.classes), dtype=bool)
        return self.guarantee.passes(self.risk_score)

    def top(self, row: int) -> list[tuple[str, float]]:
        """Return the best answers to one question, each with its probability, the best first."""
        ranked = zip(self.classes[row].tolist(), self.probabilities[row].tolist(), strict=True)
        return [
            (self._vocabulary.answer(self._questions, row, number), probability)
            for number, probability in ranked
            if number >= 0
        ]

    def answers_in_place(self, place: int) -> Column[str | None]:
        """Return each question's answer in this place of its ranking, from 0, or None if it has fewer answers."""
        numbers = self.classes[:, place]
        answers: Column[Any] = self._vocabulary.answers_to(self._questions, numbers.clip(min=0))
        return answers.where(numbers >= 0, Column.repeat(None, len(numbers)))

    def notes(self) -> Column[str]:
        """Return the `note` of every question."""
        flags = [self._has_known_word, *self._within_limits.T, self.format_in_val, self.answered]
        state = self._question_format.astype(np.int64)
        for flag in flags:
            state = 2 * state + flag
        # Questions in the same state have the same note, unless it names something of their own.
        subject = np.where(self._has_new_wording, self._questions.text.codes, -1)
        subject = np.where(self._has_false_premise, np.arange(len(state)), subject)
        cases = Column.of_integers(subject.astype(np.int64) << 16 | state).compact()
        return Column.of(map(self.note, cases.first_rows.tolist())).take(cases.codes)

    def suggestions(self) -> list[str | None]:
        """Return, where only the wording or the premise is at fault, the nearest question that the model supports."""
        suggestions: list[str | None] = [None] * len(self.classes)
        is_at_fault = self._has_new_wording | self._has_false_premise | ~self._has_known_word
        rows = np.flatnonzero(is_at_fault & self._within_limits[:, IMAGE])
        if self._doubts and len(rows):
            for row, suggestion in zip(rows.tolist(), self._doubts.suggestions(rows), strict=True):
                suggestions[row] = suggestion
        return suggestions

    def _failed_tests(self, row: int) -> list[str]:
        """Return a sentence for each test of the out-of-distribution detector that one question fails."""
        sentences = [] if self._within_limits[row, IMAGE] else [_NEW_KIND_OF_IMAGE]
        if self._doubts and self._has_new_wording[row]:
            sentences.append(self._doubts.wording_note(row))
        if self._doubts and self._has_false_premise[row]:
            sentences.append(self._doubts.premise_note(row))
        return sentences

    def note(self, row: int) -> str:
        """Return why the model abstains on one question, or why its answer is a guess. Otherwise return ""."""
        doubt = self._doubt(row)
        if self.answered[row]:
            return doubt
        if self.guarantee is None:
            return f"The confidence is below the minimum of {self.min_confidence:g}. {doubt}".rstrip()
        if doubt:
            return doubt
        if self.guarantee.threshold is None:  # the risk cannot be guaranteed for any question
            return self.guarantee.explanation
        return f"The model is not confident enough for a risk of {self.guarantee.risk:g}."

    def _doubt(self, row: int) -> str:
        """Return how one question is unlike those of training or of val, or "" if it is like them."""
        if not self._has_known_word[row]:
            return _NO_KNOWN_WORD
        if failed_tests := self._failed_tests(row):
            return " ".join(failed_tests)
        if not self.format_in_val[row]:
            return _FORMAT_NOT_IN_VAL[self._question_format[row]]
        return ""

    def outcomes(self, questions: Questions) -> Outcomes:
        """Score the answers against the labels of `questions`, and also the answers from before calibration."""
        calibrated = Outcomes.of(questions, self.answers, self.confidence)
        uncalibrated = calibrated
        if (self._uncalibrated_classes != self.classes[:, 0]).any():  # otherwise there is nothing to score again
            answers = self._vocabulary.answers_to(self._questions, self._uncalibrated_classes)
            uncalibrated = Outcomes.of(questions, answers, None)
        uncalibrated = replace(uncalibrated, confidence=self._uncalibrated_confidence)
        return replace(calibrated, risk_score=self.risk_score, in_distribution=self.familiar, uncalibrated=uncalibrated)
