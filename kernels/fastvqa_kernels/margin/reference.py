"""Angular margins in plain PyTorch."""

import torch
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_in_range
from .._core.labels import assert_target
from .._core.products import wide
from ..cross_entropy.reference import cross_entropy
from ..cross_entropy.rows import KINDS, LossArgs


def unit_rows(x: Tensor) -> Tensor:
    """x with each vector along its last axis scaled to length 1. A zero vector stays zero."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


def shift(cosine: Tensor, margin: Tensor, scale: float, kind: int) -> Tensor:
    if kind == KINDS["cos"]:
        return scale * (cosine - margin)
    square = (1 - cosine) * (1 + cosine)
    off_pole = square > 1e-12  # at the poles the sine's slope is infinite, and counts as 0
    sine = torch.where(off_pole, square, 1).sqrt() * off_pole
    turned = cosine * margin.cos() - sine * margin.sin()
    return scale * torch.where(cosine <= -margin.cos(), cosine - margin * margin.sin(), turned)


def margin_logits(cosine: Tensor, margin: Tensor, target: Tensor | None, scale: float, kind: int) -> Tensor:
    exact, margin = wide(cosine, margin)
    logits = shift(exact, margin, scale, kind)
    if target is not None:
        assert_target(target, cosine.shape[1])
        labelled = (target[:, :, None] == torch.arange(cosine.shape[1], device=cosine.device)).any(1)
        logits = torch.where(labelled, logits, scale * exact)
    return logits.to(cosine.dtype)


def margin_cross_entropy(x: Tensor, weight: Tensor, r: LossArgs) -> Tensor:
    assert r.table is not None
    x, weight, margin = wide(x, weight, r.table)
    with torch.autocast(x.device.type, enabled=False):
        cosine = unit_rows(x) @ unit_rows(weight).T
    if r.group is not None:
        assert_in_range("group", r.group, margin.shape[0])
        margin = margin[r.group]
    if r.seed is not None:
        margin = margin + r.noise_std * noise.normal(r.seed, x.shape[0], weight.shape[0], x.dtype)
    if r.target_margin is not None and r.blend is not None:
        own, classes = margin, torch.arange(weight.shape[0], device=x.device)
        for k in reversed(range(r.target.shape[1])):  # a class's first label decides
            blended = (1 - r.blend) * own + r.blend * r.target_margin[:, k, None]
            margin = torch.where(r.target[:, k, None] == classes, blended, margin)
    return cross_entropy(shift(cosine, margin, r.scale, r.kind), r.target, r.score)
