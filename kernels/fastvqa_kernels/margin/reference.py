"""Angular margins in plain PyTorch. The margin itself, which the loss shares, is in cross_entropy/reference.py."""

import torch
from torch import Tensor

from .._core.labels import assert_target
from .._core.products import wide
from ..cross_entropy.reference import assert_radians, head_loss, shift, unit_rows
from ..cross_entropy.rows import LossArgs


def margin_logits(cosine: Tensor, margin: Tensor, target: Tensor | None, kind: str, scale: float) -> Tensor:
    exact, margin = wide(cosine, margin)
    assert_radians(margin)
    shifted = shift(exact, margin, kind)
    if target is not None:
        assert_target(target, cosine.shape[1])
        labelled = (target[:, :, None] == torch.arange(cosine.shape[1], device=cosine.device)).any(1)
        shifted = torch.where(labelled, shifted, exact)
    return (scale * shifted).to(cosine.dtype)


def margin_cross_entropy(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    x, weight = wide(x, weight)
    return head_loss(unit_rows(x), unit_rows(weight), args)
