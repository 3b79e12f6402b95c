"""Sparse labels: `target` [B, K] with −100 for no label, and a `score` for each."""

import torch
from torch import Tensor

from .arguments import as_index, assert_in_range, check_shape

NO_LABEL = -100


def as_target(target: Tensor, rows: int) -> Tensor:
    if target.dim() not in (1, 2) or target.shape[0] != rows:
        raise ValueError(f"target must have shape [{rows}] or [{rows}, K], got {list(target.shape)}")
    target = as_index("target", target)
    return target[:, None] if target.dim() == 1 else target


def as_labels(target: Tensor, score: Tensor | None, rows: int) -> tuple[Tensor, Tensor]:
    """Both as contiguous [B, K], the scores 0 where there is no label."""
    columns = as_target(target, rows)
    if score is None:
        return columns, (columns != NO_LABEL).float()
    score = score if score.is_floating_point() else score.float()
    check_shape("score", score, *target.shape)
    return columns, torch.where(columns != NO_LABEL, score.reshape(columns.shape), 0).contiguous()


def assert_target(target: Tensor, classes: int) -> None:
    assert_in_range("target", torch.where(target == NO_LABEL, 0, target), classes)


def check_options(reduction: str, label_smoothing: float = 0.0) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")


def weighted(nll: Tensor, score: Tensor) -> Tensor:
    """Each row's loss. A score of 0 silences its label, even at a masked class."""
    return (score * nll.masked_fill((score == 0) & nll.isinf(), 0)).sum(1)


def labelled_rows(target: Tensor) -> Tensor:
    """What a mean divides by, which is at least 1."""
    return (target != NO_LABEL).any(1).sum().clamp(min=1)


def reduced(loss: Tensor, target: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / labelled_rows(target)
