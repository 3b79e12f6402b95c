"""The losses of a head, with sparse soft labels, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_all, assert_in_range
from .._core.labels import NO_LABEL, assert_target, score_weighted_sum
from .._core.products import to_full_precision
from .rows import MARGIN_KINDS, MAX_MARGIN, LossArgs
from .spans import Span, Sums, exp_below


def cross_entropy(
    logits: Tensor, target: Tensor, score: Tensor, smoothing: float = 0.0, class_weight: Tensor | None = None
) -> Tensor:
    """Each row's loss."""
    assert_target(target, logits.shape[1])
    log_p = logits.log_softmax(1) if class_weight is None else logits.log_softmax(1) * class_weight
    nll = -log_p.gather(1, target.masked_fill(target == NO_LABEL, 0))
    if smoothing > 0:
        nll = (1 - smoothing) * nll - smoothing * log_p.mean(1, keepdim=True)
    return score_weighted_sum(nll.masked_fill(target == NO_LABEL, 0), score.to(nll.dtype))


def binary_terms(logits: Tensor, yes: Tensor, no: Tensor, pos_weight: Tensor | None) -> Tensor:
    """Each row's loss, where `yes` and `no` say what each logit counts for as a positive and as a negative."""
    yes = yes if pos_weight is None else yes * pos_weight
    return score_weighted_sum(-F.logsigmoid(logits), yes) + score_weighted_sum(-F.logsigmoid(-logits), no)


def binary_cross_entropy(logits: Tensor, target: Tensor, score: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    """Each row's loss, summed over the classes. The score is 0 where there is no label."""
    aim = torch.zeros_like(logits).scatter_add(1, target.clamp(min=0), score.to(logits.dtype))
    return binary_terms(logits, aim, 1 - aim, pos_weight)


def apply_margin(cosine: Tensor, margin: Tensor, kind: str) -> Tensor:
    """cos(θ + m) for "arc", continued past π so that it goes on falling, and cos θ − m for "cos"."""
    if kind == "cos":
        return cosine - margin
    square = (1 - cosine) * (1 + cosine)
    off_pole = square > 1e-12  # at the poles the sine's slope is infinite, and counts as 0
    sine = torch.where(off_pole, square, 1).sqrt() * off_pole
    turned = cosine * margin.cos() - sine * margin.sin()
    return torch.where(cosine <= -margin.cos(), cosine - margin * margin.sin(), turned)


def assert_radians(margin: Tensor) -> None:
    assert_all(~(margin.abs() > MAX_MARGIN), "a margin is above pi: margins are in radians, not degrees")


def unit_rows(x: Tensor) -> Tensor:
    """x with each vector along its last axis scaled to length 1. A zero vector stays zero."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


def assert_class_margins(args: LossArgs) -> None:
    """Assert that the groups are in range, and that their margins are in radians."""
    if args.class_margin is None:
        return
    widest = torch.maximum(args.class_margin.amax(1), -args.class_margin.amin(1))
    if args.group is not None:
        assert_in_range("group", args.group, len(widest))
    assert_radians(widest if args.group is None else widest[args.group])


def checked_labels(args: LossArgs, classes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The labels with NO_LABEL for `ignore_index`, and their scores, which are 0 there. The margins are checked too."""
    labelled = args.target != args.ignore_index
    assert_in_range("target", args.target * labelled, classes)
    assert_class_margins(args)
    if args.target_margin is not None:
        assert_radians(args.target_margin.masked_fill(~labelled, 0))
    score = labelled.to(dtype) if args.score is None else args.score.to(dtype).masked_fill(~labelled, 0)
    return args.target.masked_fill(~labelled, NO_LABEL), score


def nearest_center(product: Tensor, centers: int) -> Tensor:
    return product if centers == 1 else product.unflatten(1, (product.shape[1] // centers, centers)).max(2).values


def class_margins(cosine: Tensor, column: Tensor, args: LossArgs, noise_rows: int | None = None) -> Tensor:
    """The margin and noise of these cosines, whose classes are `column`. The noise repeats after `noise_rows` rows."""
    margin = cosine.new_full((), args.fixed_class_margin)
    if args.class_margin is not None:
        margin = args.class_margin[0 if args.group is None else args.group[:, None], column].to(cosine.dtype)
    if args.seed is None:
        return margin
    row = torch.arange(cosine.shape[0], device=cosine.device)[:, None]
    row = row if noise_rows is None else row % noise_rows
    return margin + args.noise_std * noise.normal_at(args.seed, row, column, cosine.dtype)


def margin_logits(
    cosine: Tensor, column: Tensor, target: Tensor, args: LossArgs, noise_rows: int | None = None
) -> Tensor:
    """The logits of these cosines, whose classes are `column`."""
    margin = class_margins(cosine, column, args, noise_rows)
    target_margin = cosine.new_full(target.shape, args.fixed_target_margin)
    if args.target_margin is not None:
        target_margin = args.target_margin.to(cosine.dtype).masked_fill(target == NO_LABEL, 0)
    blend = args.fixed_blend if args.blend is None else args.blend.to(cosine.dtype)
    label = torch.full_like(cosine, -1, dtype=torch.int64)
    for k in reversed(range(target.shape[1])):  # a class's first label decides; autograd keeps nothing of this loop
        label = torch.where(target[:, k, None] == column, k, label)
    if target.shape[1]:
        blended = (1 - blend) * margin + blend * target_margin.gather(1, label.clamp_min(0))
        margin = torch.where(label >= 0, blended, margin)
    return (args.fixed_scale if args.scale is None else args.scale) * apply_margin(cosine, margin, args.kind)


def capped(logits: Tensor, softcap: float) -> Tensor:
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def reduce_rows(losses: Tensor, args: LossArgs) -> Tensor:
    if args.reduction != "mean":
        return losses.sum() if args.reduction == "sum" else losses
    labelled = args.target != args.ignore_index
    counts = torch.ones_like(losses) if args.kind == "binary" else labelled.any(1)
    if args.weighted_mean and args.class_weight is not None:
        counts = args.class_weight[args.target * labelled] * labelled
    divisor = counts.sum(dtype=losses.dtype)
    return losses.sum() / divisor.masked_fill(divisor == 0, 1)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    x, weight = to_full_precision(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        product = x @ weight.T
    classes = weight.shape[0] // args.sub_centers
    target, score = checked_labels(args, classes, x.dtype)

    logits = product if args.bias is None else product + args.bias
    if args.kind in MARGIN_KINDS:
        column = torch.arange(classes, device=x.device)
        logits = margin_logits(nearest_center(product, args.sub_centers), column, target, args)
    logits = capped(logits, args.softcap)
    if args.kind == "binary":
        losses = binary_cross_entropy(logits, target, score, args.class_weight)
    else:
        losses = cross_entropy(logits, target, score, args.smoothing, args.class_weight)
    if args.z_loss:
        losses = losses + args.z_loss * logits.logsumexp(1).masked_fill((target == NO_LABEL).all(1), 0).square()
    return reduce_rows(losses, args)


def unlabelled_sums(x: Tensor, weight: Tensor, span: Span, args: LossArgs) -> Sums:
    """`weight` has whole classes. For a margin, x's rows have length 1 already."""
    x, weight = to_full_precision(x, weight)
    logits = x @ (unit_rows(weight) if args.kind in MARGIN_KINDS else weight).T
    column = span.first_class + torch.arange(weight.shape[0] // args.sub_centers, device=x.device)
    if args.kind in MARGIN_KINDS:
        cosine = nearest_center(logits, args.sub_centers)
        logits = margin_logits(cosine, column, args.target[:, :0], args, span.noise_rows)
    logits = capped(logits if args.bias is None else logits + args.bias, args.softcap)
    labelled, zero = (args.target[:, :, None] == column).any(1), x.new_zeros(x.shape[0])
    if args.kind == "binary":
        return Sums(zero, -F.logsigmoid(-logits).masked_fill(labelled, 0).sum(1), zero)
    weights = 1 if args.class_weight is None else args.class_weight[column]
    logit_sum = (weights * logits.masked_fill(labelled, 0)).sum(1) if args.smoothing else zero
    logits = logits.masked_fill(labelled, -torch.inf)
    top = F.pad(logits.detach(), (0, 1), value=-torch.inf).amax(1)  # the padding is for a span of no class
    return Sums(top, exp_below(logits, top[:, None]).sum(1), logit_sum)


def margin_cross_entropy(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    x, weight = to_full_precision(x, weight)
    return head_loss(unit_rows(x), unit_rows(weight), args)
