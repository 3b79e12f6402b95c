"""The sums from which a softmax can be put together after its classes have been worked on in parts.

A span is a range of a head's classes, such as one thread's or one process's. For each of the B rows of a batch, it
reports three sums over those of its classes that are not among the row's labels.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Where a span lies in its head, and how it is computed."""

    first_class: int
    all_classes: int  # of the whole head
    noise_rows: int  # row i has the noise of row i % noise_rows, for a batch that joins several processes' batches
    dtype: torch.dtype  # of the matrix products


class Sums(NamedTuple):
    """A span's sums over each row's unlabelled classes. Each is [B], or for several spans [spans, B]."""

    max_logit: Tensor  # −inf if there is no class, and 0 for the binary loss. It has no gradient.
    total: Tensor  # Σ exp(logit − max_logit), or for the binary loss Σ softplus(logit)
    logit_sum: Tensor  # Σ class_weight·logit under label smoothing, and otherwise 0


def shifted_exp(values: Tensor, maximum: Tensor) -> Tensor:
    """Return exp(values − maximum), with 0 and not NaN where both are −inf."""
    return (values - maximum.masked_fill(maximum == -torch.inf, 0)).exp()


def merge(spans: Sums) -> Sums:
    """Merge several spans' sums [spans, B] into the sums [B] over all their classes."""
    max_logit = spans.max_logit.amax(0)
    total = (spans.total * shifted_exp(spans.max_logit, max_logit)).sum(0)
    return Sums(max_logit, total, spans.logit_sum.sum(0))
