"""Angular margins in plain PyTorch. The margin itself, which the loss shares, is in cross_entropy/reference.py."""

import torch
from torch import Tensor

from .._core.labels import assert_target
from .._core.products import to_full_precision
from ..cross_entropy.reference import (
    apply_margin,
    assert_class_margins,
    assert_radians,
    class_margins,
    nearest_center,
    unit_rows,
)
from ..cross_entropy.rows import LossArgs


def margin_logits(cosine: Tensor, margin: Tensor, target: Tensor | None, kind: str, scale: float) -> Tensor:
    """Return the cosines [B, C] with their margins, times the scale. Given `target` [B, K], only labels get one."""
    precise_cosine, margin = to_full_precision(cosine, margin)
    assert_radians(margin)
    with_margin = apply_margin(precise_cosine, margin, kind)
    if target is not None:
        classes = cosine.shape[1]
        assert_target(target, classes)
        is_label = (target[:, :, None] == torch.arange(classes, device=cosine.device)).any(1)
        with_margin = torch.where(is_label, with_margin, precise_cosine)
    return (scale * with_margin).to(cosine.dtype)


def logits_for_probabilities(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the margin logits [B, C], where `args.target` holds class probabilities.

    A class counts as a label if it is above its row's smallest probability. That is 0, or else the fraction that label
    smoothing gives to all: a margin on every class would be as good as none.
    """
    x, weight = to_full_precision(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        cosine = nearest_center(unit_rows(x) @ unit_rows(weight).T, args.sub_centers)
    assert_class_margins(args)
    margin = class_margins(cosine, torch.arange(cosine.shape[1], device=x.device), args)

    target_margin: float | Tensor = args.fixed_target_margin
    if args.target_margin is not None:
        assert_radians(args.target_margin)
        target_margin = args.target_margin
    blend = args.fixed_blend if args.blend is None else args.blend
    scale = args.fixed_scale if args.scale is None else args.scale
    is_label = args.target > args.target.amin(1, keepdim=True)
    margin = torch.where(is_label, (1 - blend) * margin + blend * target_margin, margin)
    return scale * apply_margin(cosine, margin, args.kind)
