"""Fitting a softmax temperature."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_COLDEST, _HOTTEST = 1e-4, 1e3

LabelledLogits = tuple[Tensor, Tensor, Tensor]  # logits [N, C], and the labels' classes and scores [N, A]


def labelled_rows(logits: Tensor, target: Tensor, score: Tensor) -> LabelledLogits:
    """The rows that have an answer in the vocabulary, with each row's scores as a distribution."""
    target, score = target.reshape(len(logits), -1), score.reshape(len(logits), -1)
    score = score * (target >= 0)
    rows = score.sum(1) > 0
    return logits[rows], target[rows].clamp_min(0), score[rows] / score[rows].sum(1, keepdim=True)


def fit_temperature(logits: Tensor, target: Tensor, score: Tensor) -> float:
    """The T at which softmax(logits / T) has the least cross-entropy; 1 when no row has a label."""
    return fit_temperature_in_chunks(lambda: [(logits, target, score)])


@torch.no_grad()
def fit_temperature_in_chunks(chunks: Callable[[], Iterable[LabelledLogits]]) -> float:
    """`fit_temperature` over rows that need not fit in memory. Each call of `chunks` is one pass over them.

    Rows without a mistake would drive T to zero. So the labels are taken to lie no nearer to the best logit than if
    one row in N + 2 had the runner-up for its label. Unlike a prior on T, that floor suits logits of any scale.
    """

    def centred() -> Iterable[LabelledLogits]:
        for logits, target, share in (labelled_rows(*chunk) for chunk in chunks()):
            if len(logits):
                yield (logits - logits.amax(1, keepdim=True)).float().clamp_min(-1e6), target, share

    rows, label_sum, runner_up_sum, spread_sum = 0, 0.0, 0.0, 0.0
    for logits, target, share in centred():
        rows += len(logits)
        label_sum += (logits.gather(1, target) * share).double().sum().item()
        runner_up_sum += logits.topk(min(2, logits.shape[1])).values[:, -1].double().sum().item()
        spread_sum += logits.std(1, correction=0).sum().item()
    if not spread_sum:
        return 1.0
    label_sum = min(label_sum, runner_up_sum / (rows + 2))

    # The loss is convex in 1/T. Its gradient is the expected logit under the softmax, less the labelled logit.
    low, high = 1 / _HOTTEST, 1 / _COLDEST
    inverse = min(max(rows / spread_sum, low), high)
    for _ in range(60):
        gradient, curvature = -label_sum, 0.0
        for logits, _, _ in centred():
            weighted = (logits * inverse).softmax(1).mul_(logits)
            mean = weighted.sum(1).double()
            gradient += mean.sum().item()
            curvature += (weighted.mul_(logits).sum(1) - mean**2).sum().item()
        low, high = (low, inverse) if gradient >= 0 else (inverse, high)
        newton = inverse - gradient / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, newton if low <= newton <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-4 * previous:
            break
    return 1 / inverse
