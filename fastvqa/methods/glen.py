"""GLEN (Mozaffari, Sapkota and Yu, AAAI 2025): members that weigh hard samples differently, with low-rank heads."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.utils.errors import InputError

TOLERANCE = 0.005  # the accuracy that a lower rank may cost
_SMALLEST = 1e-35  # the fused softmax gives 0 below this


class Measurement(NamedTuple):
    """How the ensemble fares at one rank."""

    scores: NDArray[np.float64]  # of the labelled questions
    ece: float
    probe_answers: NDArray[Any]  # to questions that need no labels; may be empty


class Pictures(NamedTuple):
    """The number of the picture of each question that is measured."""

    labelled: NDArray[np.int64]
    probes: NDArray[np.int64]


class Trial(NamedTuple):
    rank: int
    accuracy: float
    ece: float


def candidate_ranks(full: int) -> list[int]:
    """Every rank to 16, and from there steps of about a quarter up to the full one."""
    ranks = [1]
    while ranks[-1] < full:
        ranks.append(min(full, ranks[-1] + 1 if ranks[-1] < 16 else -(-ranks[-1] * 5 // 16) * 4))
    return ranks


def rank_for_ratio(layers: Sequence[Any], ratio: float) -> int:
    """The highest rank whose factors hold at most `ratio` of the weights of the largest layer."""
    classes, width = max((layer.weight.shape for layer in layers), key=math.prod)
    return max(1, int(ratio * width * classes / (width + classes)))


def _is_within_tolerance(losses: NDArray[np.float64], picture: NDArray[np.int64] | None) -> bool:
    """Whether the mean loss is within TOLERANCE with two standard errors to spare.

    The error counts one loss more than was seen, so that even without a loss it takes 400 questions to pass.
    """
    by_picture = losses if picture is None else np.bincount(picture, weights=losses)
    return bool(losses.sum() + 2 * np.sqrt(by_picture @ by_picture + 1) <= TOLERANCE * len(losses))


def keeps_accuracy(lower: Measurement, full: Measurement, pictures: Pictures | None = None) -> bool:
    """Whether the labels show that the lower rank is as accurate, or the probes that it hardly changes an answer."""
    losses = full.scores - lower.scores
    changes = (full.probe_answers != lower.probe_answers).astype(np.float64)
    labelled, probes = pictures or (None, None)
    if _is_within_tolerance(losses, labelled):
        return True
    return bool(losses.mean() <= TOLERANCE) and _is_within_tolerance(changes, probes)


def factorise(
    layers: Sequence[Any],
    install: Callable[[list[fk.LowRankHead]], None],
    measure: Callable[[], Measurement],
    rank: int = 0,
    pictures: Pictures | None = None,
) -> tuple[int, list[Trial]]:
    """Replaces linear `layers` at a fixed `rank`, or at the best calibrated one that is shown to keep the accuracy.

    `install` puts one low-rank head in the place of each layer. Without `pictures`, the questions that `measure` asks
    are taken to be independent. Returns the rank, and what each one tried gave.
    """
    weights = [(layer.u @ layer.v).T if isinstance(layer, fk.LowRankHead) else layer.weight for layer in layers]
    full = max(min(weight.shape) for weight in weights)
    if rank > full:
        raise InputError(f"rank {rank} is above the last layer's full rank of {full}")
    factors = [
        (*fk.lowrank_factor(weight, min(weight.shape)), layer.bias)
        for weight, layer in zip(weights, layers, strict=True)
    ]

    def truncate(rank: int) -> None:
        install([fk.LowRankHead.from_factors(u[:, :rank], v[:rank], bias) for u, v, bias in factors])

    measured = {}
    for candidate in sorted({rank, full}) if rank else candidate_ranks(full):
        truncate(candidate)
        measured[candidate] = measure()
    if not rank:
        # From the top down, and no further than the first failure: below it, a rank could pass only by luck.
        lower = sorted(measured, reverse=True)[1:]
        safe = [full, *takewhile(lambda r: keeps_accuracy(measured[r], measured[full], pictures), lower)]
        rank = min(safe, key=lambda r: (measured[r].ece, r))
    truncate(rank)
    return rank, [Trial(r, float(result.scores.mean()), result.ece) for r, result in measured.items()]


def log_mean(log_probabilities: Sequence[Tensor]) -> Tensor:
    """The log of the members' mean probability."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    return torch.stack(list(log_probabilities)).logsumexp(0) - math.log(len(log_probabilities))


def ensemble_log_softmax(heads: Sequence[fk.LowRankHead], inputs: Sequence[Tensor]) -> Tensor:
    """The log of the members' mean probabilities [B, C], through the fused operator unless that would underflow."""
    u, v = torch.stack([head.u for head in heads]), torch.stack([head.v for head in heads])
    biases: list[Tensor] = [head.bias for head in heads if head.bias is not None]
    mean = fk.lowrank_ensemble_softmax(torch.stack(list(inputs)), u, v, torch.stack(biases) if biases else None)
    if mean.numel() and mean.amin() < _SMALLEST:  # a temperature can bring such answers back, so they must be exact
        return log_mean([head(z).float().log_softmax(-1) for head, z in zip(heads, inputs, strict=True)])
    return mean.log()
