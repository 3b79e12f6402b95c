"""The supervised contrastive loss in plain PyTorch."""

import torch
from torch import Tensor

from .._core.products import to_full_precision, without_autocast


def supcon_loss(x: Tensor, label: Tensor) -> Tensor:
    """Return log Σ exp(cosine) over the negative pairs of rows, less the mean cosine of the positive pairs.

    A pair is positive if its labels agree, as each row's does with itself, and negative if they differ. A row whose
    label is below 0 is in no pair. The loss is 0 if there is no negative pair.
    """
    (x,) = to_full_precision(x)
    with without_autocast(x):
        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        unit = x / torch.where(norm == 0, 1, norm)
        cosine = unit @ unit.T

    is_labelled = label >= 0
    both_labelled = is_labelled[:, None] & is_labelled
    labels_agree = label[:, None] == label
    is_positive = both_labelled & labels_agree
    is_negative = both_labelled & ~labels_agree

    has_negatives = is_negative.any()  # stays a tensor, so that the host does not wait for it
    log_negative_sum = torch.where(has_negatives, (cosine.exp() * is_negative).sum(), 1).log()
    positive_mean = (cosine * is_positive).sum() / is_positive.sum().clamp_min(1)
    return has_negatives * (log_negative_sum - positive_mean)
