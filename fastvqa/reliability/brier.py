"""The Brier score, by which val chooses the retrieval head's weight and GLEN's rank.

It is a proper score: the true probabilities have the lowest. Every question counts in it, so it is far less noisy than
accuracy, in which only the few answers that change count. Unlike the log loss it is bounded, so a few labels to which
the model gives almost no probability cannot outweigh all the answers that it gets right.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.reliability.metrics import Floats, z_score


def brier_scores(logits: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Return the squared distance [N] between each row's softmax and its label, from 0 to 2.

    Args:
        logits: [N, C].
        target: [N, A]: the classes of the reference answers; negative where there is none. A row with none at all has
            its answer in a further class, to which the model gives no probability.
        score: [N, A]: their weights, which are scaled to sum to 1.
    """
    probabilities = logits.softmax(1)
    weights = score * (target >= 0)
    totals = weights.sum(1, keepdim=True)
    has_label = totals > 0
    labels = torch.zeros_like(probabilities)
    labels.scatter_add_(1, target.clamp_min(0), (weights / totals.where(has_label, 1)).to(labels.dtype))
    return (probabilities - labels).square().sum(1).double() + ~has_label[:, 0]


def first_near_best(losses: Mapping[float, Floats], groups: NDArray[np.int64] | None) -> float:
    """Return the first candidate whose loss is within one standard error of the lowest.

    Args:
        losses: For each candidate, in order of preference, its loss on every question.
        groups: The number of each question's group, or None if the questions are independent.
    """
    best = min(losses.values(), key=np.sum)
    return next(candidate for candidate, loss in losses.items() if z_score(best - loss, groups) > -1)
