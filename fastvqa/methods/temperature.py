"""Fitting a softmax temperature."""

import math

import torch
from torch import Tensor

_COLDEST, _HOTTEST = 1e-4, 1e3


def labelled_rows(logits: Tensor, target: Tensor, score: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that have an answer in the vocabulary, with each row's scores as a distribution."""
    target, score = target.reshape(len(logits), -1), score.reshape(len(logits), -1)
    score = score * (target >= 0)
    rows = score.sum(1) > 0
    return logits[rows], target[rows].clamp_min(0), score[rows] / score[rows].sum(1, keepdim=True)


@torch.no_grad()
def fit_temperature(logits: Tensor, target: Tensor, score: Tensor) -> float:
    """The T at which softmax(logits / T) has the least cross-entropy; 1 when no row has a label."""
    logits, target, share = labelled_rows(logits, target, score)
    if not len(logits):
        return 1.0
    logits = logits - logits.amax(1, keepdim=True)
    wanted = (logits.gather(1, target) * share).sum(1).double().mean().item()
    # The loss is convex in 1/T. Its slope is the mean logit under the softmax, less the mean labelled logit.
    low, high = 1 / _HOTTEST, 1 / _COLDEST
    inverse = min(max(1 / (logits.std(1).mean().item() + 1e-12), low), high)
    for _ in range(60):
        weighted = (logits * inverse).softmax(1).mul_(logits)
        mean = weighted.sum(1).double()
        slope = mean.mean().item() - wanted
        curvature = (weighted.mul_(logits).sum(1) - mean**2).mean().item()
        low, high = (low, inverse) if slope >= 0 else (inverse, high)
        newton = inverse - slope / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, newton if low <= newton <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-5 * previous:
            break
    return 1 / inverse
