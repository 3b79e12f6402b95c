"""RMLVQA's supervised contrastive term as the paper prints it. The form in its authors' code is `fk.supcon_loss`."""

import torch
from torch import Tensor

import fastvqa_kernels as fk


def printed_supcon(x: Tensor, label: Tensor) -> Tensor:
    """Return the loss of the paper's equation 11, at temperature 1.

    A row's positives are the other rows with its label, and its negatives are those with another. A row that has both
    is an anchor, and its loss is log Σ exp(cosine) over its negatives, less the mean cosine of its positives.

    Args:
        x: [B, M] features.
        label: [B] classes. A row with a negative label takes no part.

    Returns:
        The mean over the anchors, or 0 if there are none.
    """
    with torch.autocast(x.device.type, enabled=False):
        unit = fk.unit_rows(x.to(torch.promote_types(x.dtype, torch.float32)))
        cosine = fk.linear(unit, unit)  # [B, B]

    is_labelled = label >= 0
    both_labelled = is_labelled[:, None] & is_labelled
    same_label = label[:, None] == label
    is_positive = both_labelled & same_label & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    is_negative = both_labelled & ~same_label
    is_anchor = is_positive.any(1) & is_negative.any(1)

    negative_sum = (cosine.exp() * is_negative).sum(1)
    negative_term = torch.where(is_anchor, negative_sum, 1).log()  # the 1 avoids log 0, whose gradient would be NaN
    positive_term = (cosine * is_positive).sum(1) / is_positive.sum(1).clamp_min(1)
    return (is_anchor * (negative_term - positive_term)).sum() / is_anchor.sum().clamp_min(1)
