"""The losses of a head, with sparse soft labels, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_all, assert_in_range
from .._core.labels import NO_LABEL, assert_target, weighted
from .._core.products import wide
from .rows import MOST_MARGIN, LossArgs


def cross_entropy(
    logits: Tensor, target: Tensor, score: Tensor, smoothing: float = 0.0, class_weight: Tensor | None = None
) -> Tensor:
    """Each row's loss."""
    assert_target(target, logits.shape[1])
    log_p = logits.log_softmax(1) if class_weight is None else logits.log_softmax(1) * class_weight
    nll = -log_p.gather(1, target.masked_fill(target == NO_LABEL, 0))
    if smoothing > 0:
        nll = (1 - smoothing) * nll - smoothing * log_p.mean(1, keepdim=True)
    return weighted(nll.masked_fill(target == NO_LABEL, 0), score.to(nll.dtype))


def binary_cross_entropy(logits: Tensor, target: Tensor, score: Tensor) -> Tensor:
    """Each row's loss, summed over the classes. The score is 0 where there is no label."""
    aim = torch.zeros_like(logits).scatter_add(1, target.clamp(min=0), score.to(logits.dtype))
    return weighted(-F.logsigmoid(logits), aim) + weighted(-F.logsigmoid(-logits), 1 - aim)


def shift(cosine: Tensor, margin: Tensor, kind: str) -> Tensor:
    """cos(θ + m) for "arc", continued past π so that it goes on falling, and cos θ − m for "cos"."""
    if kind == "cos":
        return cosine - margin
    square = (1 - cosine) * (1 + cosine)
    off_pole = square > 1e-12  # at the poles the sine's slope is infinite, and counts as 0
    sine = torch.where(off_pole, square, 1).sqrt() * off_pole
    turned = cosine * margin.cos() - sine * margin.sin()
    return torch.where(cosine <= -margin.cos(), cosine - margin * margin.sin(), turned)


def assert_radians(margin: Tensor) -> None:
    assert_all(~(margin.abs() > MOST_MARGIN), "a margin is above pi: margins are in radians, not degrees")


def margin_logits(product: Tensor, target: Tensor, args: LossArgs) -> Tensor:
    cosine = product if args.sub_centers == 1 else product.unflatten(1, (-1, args.sub_centers)).max(2).values
    rows, classes = cosine.shape
    margin = cosine.new_full((), args.fixed_class_margin)
    if args.class_margin is not None:
        margin = args.class_margin.to(cosine.dtype)
        if args.group is not None:
            assert_in_range("group", args.group, margin.shape[0])
            margin = margin[args.group]
        assert_radians(margin)
    if args.seed is not None:
        margin = margin + args.noise_std * noise.normal(args.seed, rows, classes, cosine.dtype)

    target_margin = cosine.new_full(target.shape, args.fixed_target_margin)
    if args.target_margin is not None:
        target_margin = args.target_margin.to(cosine.dtype).masked_fill(target == NO_LABEL, 0)
        assert_radians(target_margin)
    blend = args.fixed_blend if args.blend is None else args.blend.to(cosine.dtype)
    class_margin, columns = margin, torch.arange(classes, device=cosine.device)
    for k in reversed(range(target.shape[1])):  # a class's first label decides
        blended = (1 - blend) * class_margin + blend * target_margin[:, k, None]
        margin = torch.where(target[:, k, None] == columns, blended, margin)
    return (args.fixed_scale if args.scale is None else args.scale) * shift(cosine, margin, args.kind)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    x, weight = wide(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        product = x @ weight.T
    labelled = args.target != args.ignore_index
    assert_in_range("target", args.target * labelled, weight.shape[0] // args.sub_centers)
    target = args.target.masked_fill(~labelled, NO_LABEL)
    score = labelled.to(x.dtype) if args.score is None else args.score.to(x.dtype).masked_fill(~labelled, 0)

    logits = product if args.bias is None else product + args.bias
    if args.kind in ("arc", "cos"):
        logits = margin_logits(product, target, args)
    if args.softcap:
        logits = args.softcap * torch.tanh(logits / args.softcap)
    if args.kind == "binary":
        losses = binary_cross_entropy(logits, target, score)
        counts = torch.ones_like(losses)
    else:
        losses, counts = cross_entropy(logits, target, score, args.smoothing, args.class_weight), labelled.any(1)
    if args.z_loss:
        losses = losses + args.z_loss * logits.logsumexp(1).masked_fill(~counts, 0).square()

    if args.reduction != "mean":
        return losses.sum() if args.reduction == "sum" else losses
    if args.weighted_mean and args.class_weight is not None:
        counts = args.class_weight[target.clamp(min=0)] * labelled
    divisor = counts.sum(dtype=losses.dtype)
    return losses.sum() / divisor.masked_fill(divisor == 0, 1)
