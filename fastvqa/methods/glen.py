"""GLEN (Mozaffari, Sapkota and Yu, AAAI 2025): the low-rank heads of its ensemble, and their mean probability.

GLEN trains several members, each of which weighs hard questions differently. After training, it may replace each last
layer, or head, by a truncated singular value decomposition. Its settings are in `glen_settings.py`, and its loss is
in `model.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fastvqa_kernels as fk

_MIN_FUSED_PROBABILITY = 1e-35  # the fused softmax gives 0 below this


def rank_for_ratio(weights: Sequence[Tensor], ratio: float) -> int:
    """Return the highest rank whose two factors hold at most `ratio` of the numbers in the largest of these weights."""
    classes, width = max((weight.shape for weight in weights), key=math.prod)
    return max(1, int(ratio * width * classes / (width + classes)))


class Factorisation:
    """The singular value decompositions of some last layers, from which heads of any rank can be taken.

    Each layer is an `nn.Linear`, or a `fk.LowRankHead` that was factorised earlier.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self.is_dense = not isinstance(layers[0], fk.LowRankHead)
        if self.is_dense:
            self.weights = [layer.weight for layer in layers]
        else:
            self.weights = [(layer.u @ layer.v).T for layer in layers]
        self.full_rank: int = max(min(weight.shape) for weight in self.weights)
        self._factors = [fk.lowrank_factor(weight, min(weight.shape)) for weight in self.weights]
        self._biases = [layer.bias for layer in layers]

    def heads(self, rank: int, kept: float = 1.0) -> list[fk.LowRankHead]:
        """Return a head for each layer, shrunk to the fraction `kept` as by `shrinkage`, and truncated to `rank`."""
        heads = []
        for (u, v), bias in zip(self._factors, self._biases, strict=True):
            scale = shrinkage(u.double().norm(dim=0), kept)[:rank].to(u.dtype)
            heads.append(fk.LowRankHead.from_factors(u[:, :rank] * scale, v[:rank] * scale[:, None], bias))
        return heads


def shrinkage(values: Tensor, kept: float) -> Tensor:
    """Return the multipliers [R] that soft-threshold a factor's singular values [R], which are in falling order.

    All values are lowered by one amount, though not below 0, so that the fraction `kept` of their sum is left.
    """
    sums = values.cumsum(0)
    counts = torch.arange(1, len(values) + 1, device=values.device)
    # If only the first k values stay above 0, the amount is the k-th of these. The right k gives the largest.
    amount = ((sums - kept * sums[-1]) / counts).max()
    return torch.where(values > amount, 1 - amount / values, 0)


def log_mean(log_probabilities: Sequence[Tensor]) -> Tensor:
    """Return the log of the members' mean probability, given each one's log-probabilities [B, C]."""
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    return torch.stack(list(log_probabilities)).logsumexp(0) - math.log(len(log_probabilities))


def ensemble_log_softmax(heads: Sequence[Any], inputs: Sequence[Tensor]) -> Tensor:
    """Return the log of the members' mean probabilities [B, C], given each one's head and its input [B, M].

    Low-rank heads go through one fused operator, unless a probability underflows there.
    """
    # An exported graph cannot branch on its values, as the test for underflow does.
    if isinstance(heads[0], fk.LowRankHead) and not torch.compiler.is_exporting():
        mean = _fused_mean_probabilities(heads, inputs)
        underflows = mean.numel() > 0 and mean.amin() < _MIN_FUSED_PROBABILITY
        if not underflows:  # a 0 would lose an answer that a temperature can bring back
            return mean.log()
    return log_mean([head(x).float().log_softmax(-1) for head, x in zip(heads, inputs, strict=True)])


def _fused_mean_probabilities(heads: Sequence[fk.LowRankHead], inputs: Sequence[Tensor]) -> Tensor:
    u = torch.stack([head.u for head in heads])
    v = torch.stack([head.v for head in heads])
    biases: list[Tensor] = [head.bias for head in heads if head.bias is not None]
    bias = torch.stack(biases) if biases else None
    return fk.lowrank_ensemble_softmax(torch.stack(list(inputs)), u, v, bias)
