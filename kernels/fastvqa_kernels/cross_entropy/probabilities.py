"""The losses against a target of class probabilities [B, C], as under mixup.

Such a target is as large as the logits, so fusing would save no memory, and these are torch's own losses.

A bias of −inf masks a class. torch's losses are then NaN even where the class has no probability, since 0 · inf is.
So `logits` raises such a bias to a finite floor, and `loss` adds back what that took from the loss: infinity where
the class has some probability, and nothing where it has none.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dtensors import is_dtensor
from .._core.labels import score_weighted_sum
from .._core.products import linear, product_dtype, to_full_precision, without_autocast
from .._core.registration import is_traced
from .._core.torch_private import in_transform
from . import reference
from .rows import LossArgs


def check(target: Tensor, score: Tensor | None, x: Tensor, classes: int, *head: Tensor | None) -> None:
    """Refuse a floating-point target that is not one probability for each row and class, or whose head is sharded."""
    shape = (*x.shape[:-1], classes)
    if target.shape != shape:
        raise TypeError(
            f"target must be integer labels, or class probabilities of shape {list(shape)}, "
            f"got {target.dtype} {list(target.shape)}"
        )
    if score is not None:
        raise ValueError("score goes with integer labels, and target holds class probabilities")
    if any(map(is_dtensor, (x, target, *head))):
        raise TypeError("a sharded head takes no class probabilities: list the classes in target, and theirs in score")


def _bias_floor(dtype: torch.dtype) -> float:
    """Return a bias that gives its class no probability, but to which a product can be added without overflow."""
    return torch.finfo(dtype).min / 4


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Return x @ weight.T + bias for `loss`, in the products' dtype, with a masked class's bias at the floor."""
    if backend == "reference":
        x, weight = to_full_precision(x, weight)
        dtype = x.dtype
    else:
        dtype = product_dtype(x, weight)
    if bias is not None:
        bias = bias.to(dtype=dtype).clamp(min=_bias_floor(dtype))
    with without_autocast(x):
        return linear(x.to(dtype=dtype), weight.to(dtype=dtype), bias)


def loss(logits: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of logits [B, C] against the probabilities in `args.target`. The mean is over all rows.

    If `args` has a bias, the logits must include it already, as those of the function `logits` do.
    """
    logit_dtype = logits.dtype
    logits, target = to_full_precision(logits, args.target)
    if target.dim() != 2:
        target = target.reshape(logits.shape)
    class_weight = args.class_weight
    if class_weight is not None:
        class_weight = class_weight.to(dtype=logits.dtype)
    by_row = args.reduction == "none"
    reduction = "none" if by_row else "sum"

    if args.kind == "binary":
        loss = F.binary_cross_entropy_with_logits(logits, target, pos_weight=class_weight, reduction=reduction)
        if by_row:
            loss = loss.sum(1)
    else:
        logits = reference.capped(logits, args.softcap)
        loss = F.cross_entropy(logits, target, class_weight, reduction=reduction, label_smoothing=args.smoothing)
    # Under a cap, a logit at the floor is the same as one of −inf.
    if args.bias is not None and not args.softcap and _may_be_below_floor(args.bias, logit_dtype):
        loss = loss + _loss_below_floor(args.bias.to(dtype=logit_dtype), target, class_weight, args)
    if args.z_loss:
        penalty = args.z_loss * logits.logsumexp(1).square()
        loss = loss + (penalty if by_row else penalty.sum())

    if args.reduction != "mean":
        return loss
    rows: Any = torch.sym_max(target.shape[0], 1)
    return loss / rows


def _may_be_below_floor(bias: Tensor, dtype: torch.dtype) -> bool:
    """Return False if the bias is known to mask no class. Only an eager call on a CPU can look without waiting."""
    if not bias.is_cpu or is_traced(bias) or in_transform():
        return True
    return bias.detach().min().item() < _bias_floor(dtype)


def _loss_below_floor(bias: Tensor, target: Tensor, class_weight: Tensor | None, args: LossArgs) -> Tensor:
    """Return what raising the bias to the floor took from the loss: of each row [B], or of their sum.

    So far down, a class's loss is its weight in the target times minus its logit. This term is therefore exact, and
    it gives a masked class's bias the gradient that the floor hides.
    """
    raised_by = (_bias_floor(bias.dtype) - bias.to(dtype=target.dtype)).relu()
    rows, classes = target.shape
    uniform = args.smoothing / classes
    if args.reduction != "none":
        target = target.sum(0, keepdim=True)
        uniform = uniform * rows
    weight = target
    if args.smoothing:
        weight = (1 - args.smoothing) * weight + uniform
    if class_weight is not None:
        weight = weight * class_weight
    losses = score_weighted_sum(raised_by.expand_as(weight), weight)
    return losses if args.reduction == "none" else losses[0]
