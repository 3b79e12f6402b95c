"""Chooses the rank to which GLEN truncates its members' last layers.

A lower rank lowers the confidence, which helps an overconfident model. By default the layers are replaced by factors
of half their size, if that calibrates them better and costs no accuracy that the questions can show.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastvqa.data.groups import group_indices
from fastvqa.methods import glen
from fastvqa.reliability import metrics
from fastvqa.reliability.encoded import EncodedQuestions
from fastvqa.utils.errors import InputError

_DEFAULT_RATIO = 0.5  # the fraction of a last layer's weights that its factors hold by default
_MIN_DEFAULT_RANK = 64  # a layer with so few answers that halving it gives a lower rank has no rank to spare
_MIN_Z_SCORE = -2  # a lower rank is rejected if it loses this many standard errors of accuracy


class Measurement(NamedTuple):
    """How the ensemble does at one rank, with one entry for each labelled question."""

    scores: NDArray[np.float64]  # VQA accuracy
    correct: NDArray[Any]
    confidence: NDArray[np.float64]
    groups: NDArray[np.int64] | None = None  # the number of each question's group; None if they are independent


class Trial(NamedTuple):
    """The summary of one rank's `Measurement`. A run stores these, for its report to plot."""

    rank: int
    accuracy: float
    ece: float


def candidate_ranks(full_rank: int) -> list[int]:
    """Return the ranks to measure: every one up to 16, and then steps of about a quarter up to `full_rank`."""
    ranks = list(range(1, min(16, full_rank) + 1))
    while ranks[-1] < full_rank:
        following = 4 * math.ceil(1.25 * ranks[-1] / 4)  # a multiple of 4
        ranks.append(min(full_rank, following))
    return ranks


def is_better(truncated: Measurement, full: Measurement) -> bool:
    """Return whether truncating brings the mean confidence nearer to the accuracy, without clearly lowering that."""
    accuracy = full.correct.mean()
    is_nearer = abs(truncated.confidence.mean() - accuracy) <= abs(full.confidence.mean() - accuracy)
    keeps_accuracy = metrics.z_score(truncated.scores - full.scores, full.groups) > _MIN_Z_SCORE
    return bool(is_nearer and keeps_accuracy)


def factorise(
    layers: Sequence[Any], install: Callable[[list[Any]], None], measure: Callable[[], Measurement], rank: int = 0
) -> tuple[int | None, list[Trial]]:
    """Replace a model's last layers by low-rank heads, at a given rank or at the default one if that is better.

    Args:
        layers: The last layers, which are dense or were factorised earlier.
        install: Puts a list of heads into the model, one in the place of each layer.
        measure: Measures the model with the heads that were last installed.
        rank: The rank to install, or 0 to choose between halving the layers and leaving them as they are.

    Returns:
        The rank that the model is left with, or None if its layers are still dense; and the trials, by rising rank.

    Raises:
        InputError: If `rank` is above the layers' full rank.
    """
    factorisation = glen.Factorisation(layers)
    full_rank = factorisation.full_rank
    if rank > full_rank:
        raise InputError(f"rank {rank} is above the last layer's full rank of {full_rank}")
    half_rank = glen.rank_for_ratio(factorisation.weights, _DEFAULT_RATIO)

    # Only the half and the full rank decide anything. The other candidates are measured for the report.
    candidates = {rank, full_rank} if rank else {half_rank, *candidate_ranks(full_rank)}
    measurements = {}
    trials = []
    for candidate in sorted(candidates):
        install(factorisation.heads(candidate))
        measured = measure()
        measurements[candidate] = measured
        ece = metrics.ece(measured.confidence, measured.correct)
        trials.append(Trial(candidate, float(measured.scores.mean()), ece))

    if not rank and half_rank >= _MIN_DEFAULT_RANK and is_better(measurements[half_rank], measurements[full_rank]):
        rank = half_rank
    if rank:
        install(factorisation.heads(rank))
        return rank, trials
    install(list(layers))
    if factorisation.is_dense:
        return None, trials
    return full_rank, trials


@torch.no_grad()
def choose_rank(val: EncodedQuestions) -> tuple[int | None, list[Trial]]:
    """Run `factorise` on val's model, at the rank that its settings ask for, if any, and return its result.

    The rank changes answers, so it is measured on val's selection split alone. The rest of val stays untouched, to
    test the risk thresholds.
    """
    model = val.model
    selection = val.selection_split()
    groups = group_indices(selection.questions)

    def measure() -> Measurement:
        selection.fit_methods()
        log_p, classes = selection.best_answers()
        outcomes = selection.outcomes(classes)
        return Measurement(outcomes.score, outcomes.correct, log_p.double().exp().cpu().numpy(), groups)

    rank = model.settings.rank
    if model.settings.rank_ratio:
        rank = glen.rank_for_ratio([head.weight for head in model.heads()], model.settings.rank_ratio)
    return factorise(model.heads(), model.install, measure, rank)
