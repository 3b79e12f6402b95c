"""RMLVQA's supervised contrastive term as the paper prints it. The form in its authors' code is `fk.supcon_loss`."""

import torch
from torch import Tensor

import fastvqa_kernels as fk


def printed_supcon(x: Tensor, label: Tensor) -> Tensor:
    """Equation 11 at temperature 1: a mean over anchors with both kinds of partner. Negative labels take no part."""
    with torch.autocast(x.device.type, enabled=False):
        unit = fk.unit_rows(x.to(torch.promote_types(x.dtype, torch.float32)))
        cosine = fk.linear(unit, unit)
    both, equal = (label >= 0)[:, None] & (label >= 0), label[:, None] == label
    same, different = both & equal & ~torch.eye(len(x), dtype=torch.bool, device=x.device), both & ~equal
    anchor = same.any(1) & different.any(1)
    apart = torch.where(anchor, (cosine.exp() * different).sum(1), 1).log()
    together = (cosine * same).sum(1) / same.sum(1).clamp_min(1)
    return (anchor * (apart - together)).sum() / anchor.sum().clamp_min(1)
