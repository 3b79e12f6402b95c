"""Sparse labels, as the losses take them.

Each of B rows has up to K labels. `target` [B, K] holds their classes, with `NO_LABEL` in unused places, and `score`
[B, K] holds the weight of each label in its row's loss.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import as_index, assert_in_range, check_shape, sizes_satisfy

NO_LABEL = -100


def flat_labels(
    leading: Sequence[int], classes: int, target: Tensor, score: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Check a caller's labels, and return the target and the score as contiguous [B, K].

    Args:
        leading: The input's shape without its last axis. B is the product of these sizes.
        classes: The number of classes.
        target: Integers of shape `leading` for one label to a row, or of shape [*leading, K].
        score: Shaped like `target`. Its values are not changed, and None stays None.
    """
    axes = len(leading)
    shape = target.shape
    if shape[:axes] != tuple(leading) or len(shape) > axes + 1:
        with_label_axis = ", ".join([*map(str, leading), "K"])
        raise ValueError(f"target must have shape {list(leading)} or [{with_label_axis}], got {list(shape)}")
    labels_per_row = shape[-1] if len(shape) > axes else 1
    if score is None and sizes_satisfy(labels_per_row == classes) and sizes_satisfy(classes > 1):
        raise TypeError(
            f"target has one integer for each of the {classes} classes, as a one-hot target has. Pass the labels "
            "themselves, or to a loss target.float() as probabilities. If these are lists of labels, pass a score."
        )
    flat_shape = (math.prod(leading), labels_per_row)
    if score is not None:
        if not score.is_floating_point():
            score = score.float()
        check_shape("score", score, *shape)
        if shape != flat_shape:
            score = score.reshape(shape=flat_shape)
        score = score.contiguous()
    target = as_index("target", target)
    if shape != flat_shape:
        target = target.view(size=flat_shape)
    return target, score


def assert_target(target: Tensor, classes: int) -> None:
    """Assert that every entry of `target` is a class or `NO_LABEL`."""
    assert_in_range("target", torch.where(target == NO_LABEL, 0, target), classes)


def check_loss_options(reduction: str, label_smoothing: float = 0.0) -> None:
    """Refuse an unknown reduction, or label smoothing outside 0 to 1."""
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")


def score_weighted_sum(nll: Tensor, score: Tensor) -> Tensor:
    """Return each row's loss [B]: the sum of its labels' negative log-likelihoods [B, K], each times its score.

    A label with a score of 0 adds nothing, even if its class has a logit of −inf, where 0 · inf would be NaN.
    """
    return (score * nll.masked_fill((score == 0) & nll.isinf(), 0)).sum(1)
