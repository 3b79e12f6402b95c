"""Chooses how GLEN factorises its members' last layers.

The paper truncates them, which lowers an overconfident model's confidence, but only at ranks that also cost accuracy.
So by default val makes two choices: how far to shrink the factors' singular values, which lowers the confidence, and
then the lowest rank that loses next to nothing. A rank that the user fixes is the paper's plain truncation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.groups import group_indices
from fastvqa.methods import glen
from fastvqa.methods.temperature import LabelledLogits, fit_temperature
from fastvqa.reliability import metrics
from fastvqa.reliability.brier import brier_scores, first_near_best
from fastvqa.reliability.encoded import Chunk, EncodedQuestions
from fastvqa.reliability.multiple_choice import restrict_with_labels
from fastvqa.utils.errors import InputError

_KEPT_FRACTIONS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)  # of a factor's summed singular values, by preference
_ALLOWED_LOSS = 0.004  # of Brier score, which a lower rank may cost


class Measurement(NamedTuple):
    """How the ensemble does with some last layers, with one entry for each labelled question."""

    scores: NDArray[np.float64]  # VQA accuracy
    correct: NDArray[Any]
    confidence: NDArray[np.float64]
    losses: NDArray[np.float64]  # as `ensemble_losses` gives them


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


def ensemble_losses(labelled: LabelledLogits, temperature: float) -> Tensor:
    """Return the mean of each question's Brier scores [N] before and after the temperature that suits the model.

    The first rewards calibration. The second does not, and so keeps it from being bought with accuracy.
    """
    log_p, target, score = labelled
    return (brier_scores(log_p, target, score) + brier_scores(log_p / temperature, target, score)) / 2


def factorise(
    layers: Sequence[Any],
    install: Callable[[list[Any]], None],
    measure: Callable[[], Measurement],
    rank: int = 0,
    groups: NDArray[np.int64] | None = None,
) -> tuple[int | None, list[Trial]]:
    """Replace a model's last layers by low-rank heads, at a given rank or as the measurements choose.

    Args:
        layers: The last layers, which are dense or were factorised earlier.
        install: Puts a list of heads into the model, one in the place of each layer.
        measure: Measures the model with the heads that were last installed.
        rank: The rank to truncate to. With 0, the shrinkage and the rank are chosen, and the layers stay as they are
            if factors would be neither better nor smaller.
        groups: The number of each measured question's group, or None if the questions are independent.

    Returns:
        The rank that the model is left with, or None if its layers are still dense; and the trials, by rising rank.

    Raises:
        InputError: If `rank` is above the layers' full rank.
    """
    factorisation = glen.Factorisation(layers)
    full_rank = factorisation.full_rank
    if rank > full_rank:
        raise InputError(f"rank {rank} is above the last layer's full rank of {full_rank}")

    def measure_at(candidate: int, fraction: float) -> Measurement:
        install(factorisation.heads(candidate, fraction))
        return measure()

    if rank:
        trials = [_trial(candidate, measure_at(candidate, 1.0)) for candidate in sorted({rank, full_rank})]
        install(factorisation.heads(rank))
        return rank, trials

    kept = first_near_best({fraction: measure_at(full_rank, fraction).losses for fraction in _KEPT_FRACTIONS}, groups)
    by_rank = {candidate: measure_at(candidate, kept) for candidate in candidate_ranks(full_rank)}
    trials = [_trial(candidate, measured) for candidate, measured in by_rank.items()]
    rank = _lowest_harmless_rank(by_rank, groups)

    is_smaller = rank < min(full_rank, glen.rank_for_ratio(factorisation.weights, 1.0))
    if kept < 1 or is_smaller:
        install(factorisation.heads(rank, kept))
        return rank, trials
    install(list(layers))
    if factorisation.is_dense:
        return None, trials
    return full_rank, trials


def _trial(rank: int, measured: Measurement) -> Trial:
    return Trial(rank, float(measured.scores.mean()), metrics.ece(measured.confidence, measured.correct))


def _lowest_harmless_rank(by_rank: dict[int, Measurement], groups: NDArray[np.int64] | None) -> int:
    """Step down from the full rank for as long as the loss stays a standard error within what is allowed.

    Under 250 questions cannot show that, and so leave the full rank.
    """
    rank, *lower_ranks = sorted(by_rank, reverse=True)
    allowed = by_rank[rank].losses + _ALLOWED_LOSS
    for candidate in lower_ranks:
        is_harmless = metrics.z_score(allowed - by_rank[candidate].losses, groups) > 1
        if not is_harmless:
            break
        rank = candidate
    return rank


@torch.no_grad()
def measure_model(val: EncodedQuestions) -> Measurement:
    """Fit the members' methods to these questions, and measure the model on them, before any calibration."""
    val.fit_methods()
    model = val.model
    sample = val.sample()
    sample_log_p = model.log_probabilities(sample.features)
    temperature = fit_temperature(*restrict_with_labels(sample_log_p, sample.target, sample.score, sample.choices))

    def measure_chunk(chunk: Chunk) -> list[Tensor]:
        log_p = model.log_probabilities(chunk.features)
        labelled = restrict_with_labels(log_p, chunk.target, chunk.score, chunk.choices)
        return [*fk.row_max(labelled[0]), ensemble_losses(labelled, temperature)]

    best_log_p, columns, losses = val.map_chunks(measure_chunk)
    outcomes = val.outcomes(columns)
    return Measurement(outcomes.score, outcomes.correct, best_log_p.double().exp().cpu().numpy(), losses.cpu().numpy())


@torch.no_grad()
def choose_rank(val: EncodedQuestions) -> tuple[int | None, list[Trial]]:
    """Run `factorise` on val's model, at the rank that its settings ask for, if any, and return its result.

    The rank changes answers, so it is measured on val's selection split alone. The rest of val stays untouched, to
    test the risk thresholds.
    """
    model = val.model
    selection = val.selection_split()
    rank = model.settings.rank
    if model.settings.rank_ratio:
        rank = glen.rank_for_ratio([head.weight for head in model.heads()], model.settings.rank_ratio)
    groups = group_indices(selection.questions)
    return factorise(model.heads(), model.install, lambda: measure_model(selection), rank, groups)
