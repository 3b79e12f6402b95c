"""RMLVQA's supervised contrastive term, in its two forms. Rows with a negative label take no part."""

import torch
from torch import Tensor

import fastvqa_kernels as fk


def _pairs(x: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines [B, B], and which pairs have the same label and which differ."""
    with torch.autocast(x.device.type, enabled=False):
        unit = fk.unit_rows(x.to(torch.promote_types(x.dtype, torch.float32)))
        cosine = fk.linear(unit, unit)
    both = (label >= 0)[:, None] & (label >= 0)
    equal = label[:, None] == label
    return cosine, both & equal, both & ~equal


def supcon(x: Tensor, label: Tensor) -> Tensor:
    """As the authors' code has it: one denominator for the whole batch. It is 0 when all labels agree."""
    cosine, same, different = _pairs(x, label)
    contrast = different.any()
    apart = torch.where(contrast, (cosine.exp() * different).sum(), 1).log()
    return contrast * (apart - (cosine * same).sum() / same.sum().clamp_min(1))


def printed_supcon(x: Tensor, label: Tensor) -> Tensor:
    """As the paper's equation 11 has it, at temperature 1: a mean over anchors that have both kinds of partner."""
    cosine, same, different = _pairs(x, label)
    same = same & ~torch.eye(len(x), dtype=torch.bool, device=x.device)
    anchor = same.any(1) & different.any(1)
    apart = torch.where(anchor, (cosine.exp() * different).sum(1), 1).log()
    together = (cosine * same).sum(1) / same.sum(1).clamp_min(1)
    return (anchor * (apart - together)).sum() / anchor.sum().clamp_min(1)
