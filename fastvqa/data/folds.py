"""Divides the labelled questions by group, for cross-validation and for a learning curve.

The labelled questions are those of train and val. Other splits are for testing, and take no part.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastvqa.data.columns import Column, Integers, Mask
from fastvqa.data.dataset import VQADataset
from fastvqa.data.groups import hash_fractions
from fastvqa.data.hashes import text_and_answer_hashes
from fastvqa.data.questions import Questions

SMALL_VAL_GROUPS = 100  # a val of fewer groups says little about the accuracy, and fits a noisy confidence
_CURVE_DIVISORS = {"quarter": 4, "half": 2}


class Fold(NamedTuple):
    """What one model is given and what it is then asked, as masks over the labelled questions that share no group."""

    name: str
    given: Mask
    asked: Mask


def labelled_questions(data: VQADataset) -> Questions:
    """Return the questions of train and then those of any val, with their groups merged."""
    return _with_repeats_grouped(Questions.concatenate(list(_labelled_splits(data).values())))


def _with_repeats_grouped(questions: Questions) -> Questions:
    """Put the questions that have neither an image nor a group into one group for each wording and answer.

    A model that was given one of them has been trained on them all, as val's leakage check also holds.
    """
    has_group = questions.image.is_truthy() | questions.cluster.is_truthy()
    if has_group.all():
        return questions
    by_content = Column.of(f"content {value}" for value in text_and_answer_hashes(questions).tolist())
    return questions.replace(cluster=questions.cluster.where(has_group, by_content))


def _labelled_splits(data: VQADataset) -> dict[str, Questions]:
    return {name: data.grouping.apply(data.split(name)) for name in ("train", "val") if name in data.sizes}


def plan_folds(questions: Questions, count: int) -> dict[float, list[Fold]]:
    """Return the folds for each fraction of the groups that a model is given, by rising fraction.

    The folds of one fraction ask each question once. The last are the `count` folds of cross-validation. The others
    are for the learning curve, and there two are enough, since each leaves at least half of the groups to be asked.
    """
    place = _group_places(questions)
    plan = {}
    for name, divisor in _CURVE_DIVISORS.items():
        plan[1 / divisor] = [Fold(f"{name}-{k + 1}", place % divisor == k, place % 2 != k) for k in range(2)]
    # Two folds take the place of the halves.
    plan[1 - 1 / count] = [Fold(f"fold-{k + 1}", place % count != k, place % count == k) for k in range(count)]
    return plan


def _group_places(questions: Questions) -> Integers:
    """Return the place of each question's group in an order that depends on neither a seed nor the rows' order."""
    _, places = np.unique(hash_fractions(questions, "folds"), return_inverse=True)
    return places


def data_for_fold(data: VQADataset, fold: Fold) -> VQADataset:
    """Return the data as if only the fold's given questions had been labelled, so that a run divides them as usual."""
    splits = {}
    start = 0
    for name, questions in _labelled_splits(data).items():
        given = questions[fold.given[start : start + len(questions)]]
        start += len(questions)
        if given:
            splits[name] = given
    return replace(
        data,
        fingerprint=f"{data.fingerprint} {fold.name}",
        sizes={name: len(questions) for name, questions in splits.items()},
        answered=[name for name in splits if name in data.answered],
        load=splits.__getitem__,
        near_copies=data.grouping.near,  # with the next line: the groups are complete, and need no search
        tight_groups=True,
    )
