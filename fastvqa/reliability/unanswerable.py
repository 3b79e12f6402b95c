"""How often the right answer lies outside the vocabulary, which training shows better than a small val."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import group_indices
from fastvqa.data.question import Question
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.reliability.metrics import Floats


def unanswerable_fraction(train: Sequence[Question], vocabulary: Vocabulary, min_count: int) -> float:
    """The share of questions whose answers would all be missing, had their own picture been left out of training.

    With one question to a picture and a `min_count` of 1, this is Good and Turing's estimate.
    """
    target, score = (tensor.numpy() for tensor in vocabulary.targets(train))
    question, place = np.nonzero(target >= 0)
    answer, leads = target[question, place], score[question, place] == score[question, 0]
    _, pair = np.unique(group_indices(train)[question] * len(vocabulary.answers) + answer, return_inverse=True)
    elsewhere = np.bincount(answer, weights=leads)[answer] - np.bincount(pair, weights=leads)[pair]
    return 1 - len(np.unique(question[elsewhere >= min_count])) / len(train)


def importance_weights(
    unanswerable: NDArray[np.bool_], held_out_of: Sequence[Question], vocabulary: Vocabulary, min_count: int
) -> Floats:
    """A weight for each question of val, with a mean of 1, that gives the unanswerable ones their true share."""
    if not held_out_of or unanswerable.all() or not unanswerable.any():
        return np.ones(len(unanswerable))
    in_training = unanswerable_fraction(held_out_of, vocabulary, min_count) * len(held_out_of)
    share = (in_training + unanswerable.sum()) / (len(held_out_of) + len(unanswerable))
    return np.where(unanswerable, share / unanswerable.mean(), (1 - share) / (1 - unanswerable.mean()))
