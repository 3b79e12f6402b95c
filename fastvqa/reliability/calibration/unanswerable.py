"""Estimates how many questions are unanswerable, which means that their answer lies outside the vocabulary.

A small val shows that fraction only roughly. The training questions show it far better, with each group of related
images left out in turn.
"""

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.groups import group_indices
from fastvqa.data.questions import Questions
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.reliability.metrics import Floats


def unanswerable_fraction(train: Questions, vocabulary: Vocabulary, min_count: int) -> float:
    """Return the fraction of `train` that would be unanswerable, had each question's own group been left out.

    An answer enters the vocabulary if it is a best answer of at least `min_count` questions. With one question to a
    group and a `min_count` of 1, this is the Good-Turing estimate.
    """
    target, score = (tensor.numpy() for tensor in vocabulary.targets(train))  # [N, A] each, the best answer first
    # The arrays below have one entry for each reference answer that is in the vocabulary.
    question, column = np.nonzero(target >= 0)
    answer = target[question, column]
    is_best = score[question, column] == score[question, 0]
    group = group_indices(train)[question]
    _, group_and_answer = np.unique(group * len(vocabulary.answers) + answer, return_inverse=True)

    count_overall = np.bincount(answer, weights=is_best)[answer]
    count_in_own_group = np.bincount(group_and_answer, weights=is_best)[group_and_answer]
    stays_in_vocabulary = count_overall - count_in_own_group >= min_count
    answerable = np.unique(question[stays_in_vocabulary])
    return 1 - len(answerable) / len(train)


def importance_weights(
    is_unanswerable: NDArray[np.bool_], train: Questions | None, vocabulary: Vocabulary, min_count: int
) -> Floats:
    """Return a weight for each question of val, such that the unanswerable ones make up their estimated fraction.

    The weights have a mean of 1. `train` must have val's distribution; without it, every weight is 1.
    """
    val_size = len(is_unanswerable)
    if not train or is_unanswerable.all() or not is_unanswerable.any():
        return np.ones(val_size)
    count_in_train = unanswerable_fraction(train, vocabulary, min_count) * len(train)
    estimated = (count_in_train + is_unanswerable.sum()) / (len(train) + val_size)
    observed = is_unanswerable.mean()
    return np.where(is_unanswerable, estimated / observed, (1 - estimated) / (1 - observed))
