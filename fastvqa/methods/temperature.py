"""Fits a softmax temperature: the T at which softmax(logits / T) has the least cross-entropy against the labels."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import fastvqa_kernels as fk

_MIN_TEMPERATURE = 1e-4
_MAX_TEMPERATURE = 1e3
_MAX_GAP = 1e6  # between a logit and the largest of its row, so that a logit of -inf counts as finite
_MAX_ITERATIONS = 60
_TOLERANCE = 1e-4  # the relative change of 1/T at which the search stops

LabelledLogits = tuple[Tensor, Tensor, Tensor]  # logits [N, C], and the labels' classes and scores, each [N, A]
Chunks = Callable[[], Iterable[LabelledLogits]]  # each call is one pass over the same rows


def labelled_rows(logits: Tensor, target: Tensor, score: Tensor) -> LabelledLogits:
    """Keep the rows that have an answer in the vocabulary, and scale each row's scores to sum to 1.

    A negative class in `target` is padding. It becomes class 0, with the score 0.
    """
    target = target.reshape(len(logits), -1)
    score = score.reshape(len(logits), -1) * (target >= 0)
    has_label = score.sum(1) > 0
    score = score[has_label]
    return logits[has_label], target[has_label].clamp_min(0), score / score.sum(1, keepdim=True)


def fit_temperature(logits: Tensor, target: Tensor, score: Tensor) -> float:
    """Return the best T for logits [N, C] whose labels have these classes and scores [N, A], or 1 without labels."""
    return _search(lambda: [(logits, target, score)])


def fit_temperature_in_chunks(chunks: Chunks) -> float:
    """Return what `fit_temperature` does, for rows that need not fit in memory at once."""
    # A pass may run the whole model. Starting from the first chunk's own temperature saves about half of the passes.
    first = next(iter(chunks()), None)
    if first is None:
        return 1.0
    return _search(chunks, start=fit_temperature(*first))


@torch.no_grad()
def _search(chunks: Chunks, start: float | None = None) -> float:
    """Return the best T, searching from `start`, or by default from the logits' mean standard deviation."""
    totals = _totals(chunks)
    if not totals.spread:
        return 1.0

    # Rows without a mistake would drive T to zero. So the labels are taken to lie no nearer to the best logit than if
    # one row in N + 2 had the runner-up for its label. Unlike a prior on T, that floor suits logits of any scale.
    label_total = min(totals.label, totals.runner_up / (totals.rows + 2))

    # The loss is convex in 1/T. Take Newton's steps within a bracket of the minimum, and bisect if one leaves it.
    low = 1 / _MAX_TEMPERATURE
    high = 1 / _MIN_TEMPERATURE
    if start is None:
        start = totals.spread / totals.rows
    inverse = min(max(1 / start, low), high)
    for _ in range(_MAX_ITERATIONS):
        gradient, curvature = _derivatives(chunks, inverse, label_total)
        if gradient >= 0:
            high = inverse
        else:
            low = inverse
        previous = inverse
        inverse = previous - gradient / curvature if curvature > 0 else math.inf
        if not low <= inverse <= high:
            inverse = math.sqrt(low * high)
        if abs(inverse - previous) <= _TOLERANCE * previous:
            break
    return 1 / inverse


class _Totals(NamedTuple):
    """Sums over the labelled rows. The logits are shifted so that each row's largest is 0."""

    rows: int
    label: float  # of the labels' logits, weighted by their scores
    runner_up: float  # of the second largest logits
    spread: float  # of the standard deviations of the rows' logits


def _labels(chunk: LabelledLogits) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `labelled_rows` does, with the rows' numbers [n] in the place of a copy of their logits."""
    logits, target, score = chunk
    return labelled_rows(torch.arange(len(logits), device=logits.device), target, score)


def _totals(chunks: Chunks) -> _Totals:
    count = 0
    label = runner_up = spread = 0.0
    for chunk in chunks():
        logits = chunk[0]
        rows, target, score = _labels(chunk)
        best, best_class = fk.row_max(logits)
        label_gaps = logits[rows[:, None], target] - best[rows, None]
        _, variance = fk.softmax_moments(logits, _MAX_TEMPERATURE)  # at which the softmax is all but uniform
        second_best = logits.scatter(1, best_class[:, None], -torch.inf).amax(1)
        count += len(rows)
        label += (label_gaps.clamp_min(-_MAX_GAP) * score).double().sum().item()
        runner_up += (second_best - best)[rows].clamp_min(-_MAX_GAP).double().sum().item()
        spread += variance[rows].sqrt().sum().item()
    return _Totals(count, label, runner_up, spread)


def _derivatives(chunks: Chunks, inverse: float, label_total: float) -> tuple[float, float]:
    """Return the first and second derivatives of the summed cross-entropy with respect to 1/T, at `inverse`.

    For one row, the first is the mean logit under the softmax less the label's logit. The second is the variance of the
    logit under the softmax.
    """
    gradient = -label_total
    curvature = 0.0
    for chunk in chunks():
        rows, _, _ = _labels(chunk)
        mean, variance = fk.softmax_moments(chunk[0], 1 / inverse)
        gradient += mean[rows].double().sum().item()
        curvature += variance[rows].double().sum().item()
    return gradient, curvature
