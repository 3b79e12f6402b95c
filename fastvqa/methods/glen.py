"""GLEN (Mozaffari, Sapkota and Yu, AAAI 2025): members that weigh hard samples differently, with low-rank heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fastvqa_kernels as fk

_SMALLEST = 1e-35  # the fused softmax gives 0 below this


def rank_for_ratio(weights: Sequence[Tensor], ratio: float) -> int:
    """The highest rank whose factors hold at most `ratio` of the weights of the largest layer."""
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

    def heads(self, rank: int) -> list[fk.LowRankHead]:
        """Return a head for each layer, truncated to `rank`."""
        pairs = zip(self._factors, self._biases, strict=True)
        return [fk.LowRankHead.from_factors(u[:, :rank], v[:rank], bias) for (u, v), bias in pairs]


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
