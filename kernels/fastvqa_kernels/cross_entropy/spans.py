"""A span is some of a head's classes: a thread's tiles, or a process's shard. A few sums for each row describe it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    first_class: int
    all_classes: int
    noise_rows: int  # row i has the noise of row i % noise_rows
    dtype: torch.dtype  # of the products


class Sums(NamedTuple):
    """Over a span's classes that are not among the row's labels. Each is [B], or [spans, B]."""

    top: Tensor  # the largest logit, or −inf. It has no gradient. For the binary loss it is 0.
    total: Tensor  # Σ exp(logit − top), or for the binary loss Σ softplus(logit)
    logit_sum: Tensor  # Σ class_weight·logit under label smoothing, and otherwise 0


def exp_below(values: Tensor, top: Tensor) -> Tensor:
    """exp(values − top), which is 0 where both are −inf."""
    return (values - top.masked_fill(top == -torch.inf, 0)).exp()


def merge(spans: Sums) -> Sums:
    top = spans.top.amax(0)
    return Sums(top, (spans.total * exp_below(spans.top, top)).sum(0), spans.logit_sum.sum(0))
