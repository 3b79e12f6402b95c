"""Explains why a wording or a premise failed its test, and finds a supported question to offer instead."""

from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.columns import Integers, ListColumn
from fastvqa.data.questions import Questions
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.reliability.phrases import phrase_table
from fastvqa.reliability.supported import SentenceVectors

_MAX_NAMED = 3  # new words in one note
_MAX_WORDS_LEFT_OUT = 64  # of a question, in the search for its premise
_MIN_SIMILARITY = 0.3  # of a suggestion
_MIN_FIT = -0.5  # of its premise, as a log-ratio: well inside what the test lets pass
_AT_ONCE = 1024  # questions that are compared with the supported ones


class Doubts:
    """The notes and suggestions for N questions, each of which is worked out only if it is asked for.

    Args:
        detector: The one that tested them.
        questions: The questions, as the model read them.
        premise_images: [N, width], as the detector measured them.
        sentence_vectors: The backbone's method of that name.
    """

    def __init__(
        self,
        detector: OutOfDistributionDetector,
        questions: Questions,
        premise_images: Tensor,
        sentence_vectors: SentenceVectors,
    ) -> None:
        self._detector = detector
        self._questions = questions
        self._premise_images = premise_images
        self._sentence_vectors = sentence_vectors

    def wording_note(self, row: int) -> str:
        """Name the new words of one question or, if it has none, the first two that are new side by side."""
        words = self._questions.words[row]
        new_words = self._detector.new_phrases(list(dict.fromkeys(words)))
        if len(new_words) == 1:
            return f'The word "{new_words[0]}" is new to the model.'
        if new_words:
            named = ", ".join(f'"{word}"' for word in new_words[:_MAX_NAMED])
            more = " and others" if len(new_words) > _MAX_NAMED else ""
            return f"The words {named}{more} are new to the model."
        new_pairs = self._detector.new_phrases([" ".join(pair) for pair in pairwise(words)])
        if new_pairs:
            return f'The wording "{new_pairs[0]}" is new to the model.'
        if self._detector.new_phrases([f"{words[-1]} "]):
            return f'The model knows no question that ends in "{words[-1]}".'
        return f'The model knows no question that starts with "{words[0]}".'

    def premise_note(self, row: int) -> str:
        """Name the word of one question that suits its image least: the one without which the premise fits best."""
        words = self._questions.words[row]
        distinct = list(dict.fromkeys(words))[:_MAX_WORDS_LEFT_OUT]
        # "?" is no word, so it takes a word's pairs away with it, and joins no others into a pair.
        blanked = ListColumn.of(["?" if word == left_out else word for word in words] for left_out in distinct)
        fits = self._encode_premises(blanked) @ self._premise_images[row]
        culprit = distinct[int(fits.argmax())]
        return (
            f'In training, questions like this one, with "{culprit}", were hardly ever asked of such images. '
            "It may assume something that is not true of this image."
        )

    def suggestions(self, rows: Integers) -> list[str | None]:
        """Return for each of these questions the nearest supported one whose premise suits its image, or None."""
        supported = self._detector.supported
        if supported is None:
            return [None] * len(rows)
        suggestions: list[str | None] = []
        for some_rows in np.array_split(rows, -(-len(rows) // _AT_ONCE)):
            similarities = supported.similarities(self._questions[some_rows], self._sentence_vectors)
            if self._detector.premise:
                fits = self._premise_images[torch.from_numpy(some_rows)] @ self._supported_premises.T
                similarities[fits < _MIN_FIT] = -torch.inf
            best = similarities.max(1)
            for similarity, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                suggestions.append(supported.texts[index] if similarity >= _MIN_SIMILARITY else None)
        return suggestions

    @cached_property
    def _supported_premises(self) -> Tensor:
        assert self._detector.supported is not None
        return self._encode_premises(self._detector.supported.words)

    def _encode_premises(self, words: ListColumn[str]) -> Tensor:
        premise = self._detector.premise
        assert premise is not None
        return premise.encode_questions(phrase_table(words).to(premise.phrases.device)).cpu()
