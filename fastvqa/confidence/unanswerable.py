"""How often the right answer lies outside the vocabulary, which training shows better than a small val."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastvqa.confidence.split import picture_numbers
from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.metrics import Floats


def unanswerable_share(train: Sequence[Question], vocabulary: Vocabulary, min_count: int) -> float:
    """The share of questions whose answers would all be missing, had their own picture been left out of training.

    With one question to a picture and a `min_count` of 1, this is Good and Turing's estimate.
    """
    target, score = (tensor.numpy() for tensor in vocabulary.targets(train))
    question, place = np.nonzero(target >= 0)
    answer, leads = target[question, place], score[question, place] == score[question, 0]
    _, pair = np.unique(picture_numbers(train)[question] * len(vocabulary.answers) + answer, return_inverse=True)
    elsewhere = np.bincount(answer, weights=leads)[answer] - np.bincount(pair, weights=leads)[pair]
    return 1 - len(np.unique(question[elsewhere >= min_count])) / len(train)


def weights_for_share(unanswerable: NDArray[np.bool_], share: float) -> Floats:
    """A weight for each question of val, with a mean of 1, under which the unanswerable ones make up `share`."""
    if unanswerable.all() or not unanswerable.any():
        return np.ones(len(unanswerable))
    return np.where(unanswerable, share / unanswerable.mean(), (1 - share) / (1 - unanswerable.mean()))
