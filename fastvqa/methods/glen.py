"""GLEN (Mozaffari, Sapkota and Yu, AAAI 2025): members that weigh hard samples differently, with low-rank heads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.utils.errors import InputError

TOLERANCE = 0.005  # the accuracy that a lower rank may cost on val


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


def keeps_accuracy(scores: NDArray[np.float64], full: NDArray[np.float64]) -> bool:
    """Whether these questions' scores are within TOLERANCE of the full rank's, with a standard error to spare.

    Without that margin, a small val lets through ranks that change many answers and happen to get as many right.
    """
    change = scores - full
    return bool(change.mean() - change.std() / len(change) ** 0.5 >= -TOLERANCE - 1e-12)


def factorise(
    layers: Sequence[nn.Module],
    install: Callable[[list[fk.LowRankHead]], None],
    measure: Callable[[], tuple[NDArray[np.float64], float]],
    rank: int = 0,
) -> tuple[int, list[Trial]]:
    """Replaces linear `layers` at a fixed `rank`, or at the best calibrated one that keeps the accuracy.

    `install` puts one low-rank head in the place of each layer, and `measure` then gives each val question's score
    and the ECE. Returns the rank, and what each one tried gave.
    """
    matrices: list[tuple[Tensor, Tensor | None]] = [(layer.weight, layer.bias) for layer in layers]  # type: ignore[misc]
    full = max(min(weight.shape) for weight, _ in matrices)
    if rank > full:
        raise InputError(f"rank {rank} is above the last layer's full rank of {full}")
    factors = [(*fk.lowrank_factor(weight, min(weight.shape)), bias) for weight, bias in matrices]

    def attempt(rank: int) -> tuple[NDArray[np.float64], float]:
        install([fk.LowRankHead.from_factors(u[:, :rank], v[:rank], bias) for u, v, bias in factors])
        return measure()

    found = {candidate: attempt(candidate) for candidate in (sorted({rank, full}) if rank else candidate_ranks(full))}
    rank = rank or min((ece, r) for r, (scores, ece) in found.items() if keeps_accuracy(scores, found[full][0]))[1]
    attempt(rank)
    return rank, [Trial(r, float(scores.mean()), ece) for r, (scores, ece) in found.items()]


def ensemble_softmax(heads: Sequence[fk.LowRankHead], inputs: Sequence[Tensor]) -> Tensor:
    """The members' mean probabilities [B, C], through the fused operator."""
    u, v = torch.stack([head.u for head in heads]), torch.stack([head.v for head in heads])
    biases: list[Tensor] = [head.bias for head in heads if head.bias is not None]
    return fk.lowrank_ensemble_softmax(torch.stack(list(inputs)), u, v, torch.stack(biases) if biases else None)
