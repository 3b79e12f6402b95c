"""The losses against a target of class probabilities, as under mixup.

Such a target is as large as the logits, so fusing would save no memory. These are torch's own losses.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dtensors import is_dtensor
from .._core.products import linear, product_dtype, to_full_precision, without_autocast
from . import reference
from .rows import LossArgs


def check(target: Tensor, score: Tensor | None, x: Tensor, classes: int, *head: Tensor | None) -> None:
    """Refuse a floating-point target that is not one probability for each row and class."""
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


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Return x @ weight.T + bias in the products' dtype. A masked class's logit is finite, as torch needs it."""
    if backend == "reference":
        x, weight = to_full_precision(x, weight)
    dtype = x.dtype if backend == "reference" else product_dtype(x, weight)
    if bias is not None:
        bias = bias.to(dtype=dtype).clamp(min=torch.finfo(dtype).min / 4)
    with without_autocast(x):
        return linear(x.to(dtype=dtype), weight.to(dtype=dtype), bias)


def loss(logits: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of logits [B, C] against the probabilities in `args.target`. The mean is over all rows."""
    logits, target = to_full_precision(logits, args.target)
    if target.dim() != 2:
        target = target.reshape(logits.shape)
    weight = None if args.class_weight is None else args.class_weight.to(dtype=logits.dtype)
    reduction = "none" if args.reduction == "none" else "sum"
    if args.kind == "binary":
        loss = F.binary_cross_entropy_with_logits(logits, target, pos_weight=weight, reduction=reduction)
        loss = loss.sum(1) if reduction == "none" else loss
    else:
        logits = reference.capped(logits, args.softcap)
        loss = F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=args.smoothing)
    if args.z_loss:
        penalty = args.z_loss * logits.logsumexp(1).square()
        loss = loss + (penalty if reduction == "none" else penalty.sum())
    rows: Any = torch.sym_max(target.shape[0], 1)
    return loss / rows if args.reduction == "mean" else loss
