"""Sparse labels: `target` [B, K] with −100 for no label, and a `score` for each."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .arguments import as_index, assert_in_range, check_shape, sizes_satisfy

NO_LABEL = -100


def flat_labels(
    leading: Sequence[int], classes: int, target: Tensor, score: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Labels for an input with these leading axes, as contiguous [B, K]. No score is changed, and None stays None."""
    axes, shape = len(leading), target.shape
    if shape[:axes] != tuple(leading) or len(shape) > axes + 1:
        soft = ", ".join([*map(str, leading), "K"])
        raise ValueError(f"target must have shape {list(leading)} or [{soft}], got {list(shape)}")
    flat = math.prod(leading), shape[-1] if len(shape) > axes else 1
    if score is None and sizes_satisfy(flat[1] == classes) and sizes_satisfy(classes > 1):
        raise TypeError(
            f"target has one integer for each of the {classes} classes, as a one-hot target has. Pass the labels "
            "themselves, or to a loss target.float() as probabilities. If these are lists of labels, pass a score."
        )
    if score is not None:
        score = score if score.is_floating_point() else score.float()
        check_shape("score", score, *shape)
        score = (score if shape == flat else score.reshape(shape=flat)).contiguous()
    target = as_index("target", target)
    return target if shape == flat else target.view(size=flat), score


def assert_target(target: Tensor, classes: int) -> None:
    assert_in_range("target", torch.where(target == NO_LABEL, 0, target), classes)


def check_loss_options(reduction: str, label_smoothing: float = 0.0) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")


def score_weighted_sum(nll: Tensor, score: Tensor) -> Tensor:
    """Each row's loss. A score of 0 silences its label, even at a masked class."""
    return (score * nll.masked_fill((score == 0) & nll.isinf(), 0)).sum(1)
