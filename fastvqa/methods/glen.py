"""GLEN (Mozaffari, Sapkota and Yu, AAAI 2025): members that weigh hard samples differently, with low-rank heads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.reliability import metrics
from fastvqa.settings import ENSEMBLE, Configurable, DefaultContext
from fastvqa.utils.errors import InputError

_KEPT = 0.5  # the share of a last layer's weights that its factors hold by default
_LOWEST_RANK = 64  # by default; a layer with so few answers that half its weights is less has no rank to spare
_SMALLEST = 1e-35  # the fused softmax gives 0 below this


def _weighting(context: DefaultContext) -> str:
    return context.choices.get("weighting", "kl" if context.choices.get("kl_temperatures") else "chi2")


def _members(context: DefaultContext) -> int:
    choices = context.choices
    return choices.get("members") or len(choices.get("radii") or choices.get("kl_temperatures") or ()) or 3


def _strengths(weighting: str, three: Sequence[float], context: DefaultContext) -> tuple[float, ...] | None:
    """One for each member, spread geometrically through the `three` that three members get."""
    positions = np.linspace(0, 2, _members(context)) if _members(context) > 1 else np.ones(1)
    values = np.exp(np.interp(positions, (0, 1, 2), np.log(three)))
    return tuple(float(f"{value:.3g}") for value in values) if _weighting(context) == weighting else None


class GLEN(Configurable):
    options = dict(ENSEMBLE)
    defaults = {
        "members": _members,
        "weighting": _weighting,
        "radii": partial(_strengths, "chi2", (0.001, 0.01, 0.1)),
        "kl_temperatures": partial(_strengths, "kl", (8, 100, 1000)),
        "factorise": True,
    }


class Measurement(NamedTuple):
    """How the ensemble fares at one rank."""

    scores: NDArray[np.float64]  # of the labelled questions
    correct: NDArray[Any]
    confidence: NDArray[np.float64]
    clusters: NDArray[np.int64] | None = None  # the number of each one's cluster; None if they are independent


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


def rank_for_ratio(weights: Sequence[Tensor], ratio: float) -> int:
    """The highest rank whose factors hold at most `ratio` of the weights of the largest layer."""
    classes, width = max((weight.shape for weight in weights), key=math.prod)
    return max(1, int(ratio * width * classes / (width + classes)))


def is_better(lower: Measurement, full: Measurement) -> bool:
    """Whether the lower rank's mean confidence is nearer to the accuracy, which it is not shown to lower."""
    lower_gap, full_gap = (abs(each.confidence.mean() - full.correct.mean()) for each in (lower, full))
    return bool(lower_gap <= full_gap) and metrics.z_score(lower.scores - full.scores, full.clusters) > -2


def factorise(
    layers: Sequence[Any], install: Callable[[list[Any]], None], measure: Callable[[], Measurement], rank: int = 0
) -> tuple[int | None, list[Trial]]:
    """Replaces linear `layers` at a fixed `rank`, or by factors of half their size if those are better.

    `install` puts one head in the place of each layer. Returns the rank, which is None if the layers stay as they are,
    and what each of a range of ranks gave.
    """
    was_dense = not isinstance(layers[0], fk.LowRankHead)
    weights = [layer.weight if was_dense else (layer.u @ layer.v).T for layer in layers]
    full = max(min(weight.shape) for weight in weights)
    if rank > full:
        raise InputError(f"rank {rank} is above the last layer's full rank of {full}")
    factors = [
        (*fk.lowrank_factor(weight, min(weight.shape)), layer.bias)
        for weight, layer in zip(weights, layers, strict=True)
    ]

    def truncate(rank: int) -> None:
        install([fk.LowRankHead.from_factors(u[:, :rank], v[:rank], bias) for u, v, bias in factors])

    half, measured = rank_for_ratio(weights, _KEPT), {}
    for candidate in sorted({rank, full} if rank else {half, *candidate_ranks(full)}):
        truncate(candidate)
        measured[candidate] = measure()
    trials = [Trial(r, float(m.scores.mean()), metrics.ece(m.confidence, m.correct)) for r, m in measured.items()]
    if rank or (half >= _LOWEST_RANK and is_better(measured[half], measured[full])):
        truncate(rank or half)
        return rank or half, trials
    install(list(layers))
    return None if was_dense else full, trials


def log_mean(log_probabilities: Sequence[Tensor]) -> Tensor:
    """The log of the members' mean probability."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    return torch.stack(list(log_probabilities)).logsumexp(0) - math.log(len(log_probabilities))


def ensemble_log_softmax(heads: Sequence[Any], inputs: Sequence[Tensor]) -> Tensor:
    """The log of the members' mean probabilities [B, C]. It is fused for low-rank heads, unless that underflows."""
    # An exported graph cannot choose by its values.
    if isinstance(heads[0], fk.LowRankHead) and not torch.compiler.is_exporting():
        u, v = torch.stack([head.u for head in heads]), torch.stack([head.v for head in heads])
        biases: list[Tensor] = [head.bias for head in heads if head.bias is not None]
        mean = fk.lowrank_ensemble_softmax(torch.stack(list(inputs)), u, v, torch.stack(biases) if biases else None)
        if not (mean.numel() and mean.amin() < _SMALLEST):  # a temperature can bring such answers back
            return mean.log()
    return log_mean([head(z).float().log_softmax(-1) for head, z in zip(heads, inputs, strict=True)])
