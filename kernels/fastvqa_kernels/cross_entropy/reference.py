"""The losses of a head in plain PyTorch. This is their definition, to which the fused routes are held.

A head is a last layer, x [B, M] @ weight [C, M].T. Each row has up to K labels: `target` [B, K] holds their classes,
with NO_LABEL in unused places, and `score` [B, K] their weights. `LossArgs` describes the options.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import noise
from .._core.arguments import assert_all, assert_in_range
from .._core.labels import NO_LABEL, assert_target, score_weighted_sum
from .._core.products import to_full_precision
from .rows import MARGIN_KINDS, MAX_MARGIN, LossArgs
from .spans import Span, Sums, shifted_exp


def cross_entropy(
    logits: Tensor, target: Tensor, score: Tensor, smoothing: float = 0.0, class_weight: Tensor | None = None
) -> Tensor:
    """Return each row's loss [B]: the sum of its labels' cross-entropies, each times its score."""
    assert_target(target, logits.shape[1])
    log_p = logits.log_softmax(1)
    if class_weight is not None:
        log_p = log_p * class_weight
    nll = -log_p.gather(1, target.masked_fill(target == NO_LABEL, 0))
    if smoothing > 0:
        nll = (1 - smoothing) * nll - smoothing * log_p.mean(1, keepdim=True)
    return score_weighted_sum(nll.masked_fill(target == NO_LABEL, 0), score.to(nll.dtype))


def binary_terms(logits: Tensor, positive: Tensor, negative: Tensor, pos_weight: Tensor | None) -> Tensor:
    """Return each row's binary cross-entropy [B], given how much each logit counts as a positive and as a negative."""
    if pos_weight is not None:
        positive = positive * pos_weight
    return score_weighted_sum(-F.logsigmoid(logits), positive) + score_weighted_sum(-F.logsigmoid(-logits), negative)


def binary_cross_entropy(logits: Tensor, target: Tensor, score: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    """Return each row's binary cross-entropy [B], summed over the classes. `score` must be 0 where no label is."""
    dense_target = torch.zeros_like(logits).scatter_add(1, target.clamp(min=0), score.to(logits.dtype))
    return binary_terms(logits, dense_target, 1 - dense_target, pos_weight)


def apply_margin(cosine: Tensor, margin: Tensor, kind: str) -> Tensor:
    """Return cos(θ + m) for the kind "arc", and cos θ − m for "cos".

    Where θ + m passes π, its cosine would rise again. There "arc" gives cos θ − m·sin m, which goes on falling.
    """
    if kind == "cos":
        return cosine - margin
    sine_squared = (1 - cosine) * (1 + cosine)
    off_pole = sine_squared > 1e-12  # at the poles the sine's derivative is infinite, and counts as 0
    sine = torch.where(off_pole, sine_squared, 1).sqrt() * off_pole
    rotated = cosine * margin.cos() - sine * margin.sin()
    past_pi = cosine <= -margin.cos()
    return torch.where(past_pi, cosine - margin * margin.sin(), rotated)


def assert_radians(margin: Tensor) -> None:
    """Assert that no margin is above π. NaN passes, and shows in the loss."""
    assert_all(~(margin.abs() > MAX_MARGIN), "a margin is above pi: margins are in radians, not degrees")


def unit_rows(x: Tensor) -> Tensor:
    """Scale each vector along the last axis to length 1, as the margin losses do. A zero vector stays zero.

    Args:
        x: The vectors, [..., M].

    Returns:
        A tensor of x's shape and dtype.
    """
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


def assert_class_margins(args: LossArgs) -> None:
    """Assert that the groups are in range, and that their class margins are in radians."""
    if args.class_margin is None:
        return
    largest = torch.maximum(args.class_margin.amax(1), -args.class_margin.amin(1))  # of each group
    if args.group is not None:
        assert_in_range("group", args.group, len(largest))
        largest = largest[args.group]
    assert_radians(largest)


def checked_labels(args: LossArgs, classes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Check the labels and the margins, and return the target and the score [B, K].

    Where the target was `ignore_index`, it becomes NO_LABEL and its score 0.
    """
    labelled = args.target != args.ignore_index
    assert_in_range("target", args.target * labelled, classes)
    assert_class_margins(args)
    if args.target_margin is not None:
        assert_radians(args.target_margin.masked_fill(~labelled, 0))
    target = args.target.masked_fill(~labelled, NO_LABEL)
    if args.score is None:
        return target, labelled.to(dtype)
    return target, args.score.to(dtype).masked_fill(~labelled, 0)


def nearest_center(product: Tensor, centers: int) -> Tensor:
    """Return each class's largest cosine [B, C], from the cosines [B, C·centers] with its sub-centres."""
    if centers == 1:
        return product
    return product.unflatten(1, (product.shape[1] // centers, centers)).max(2).values


def class_margins(cosine: Tensor, column: Tensor, args: LossArgs, noise_rows: int | None = None) -> Tensor:
    """Return the class margin plus its noise, in a shape that broadcasts to `cosine`'s.

    Args:
        cosine: [B, N], of which only the shape, the dtype and the device are used.
        column: The class of each cosine, [N] or [B, N].
        args: The loss's options.
        noise_rows: If given, the noise repeats after so many rows.
    """
    if args.class_margin is None:
        margin = cosine.new_full((), args.fixed_class_margin)
    elif args.group is None:
        margin = args.class_margin[0, column].to(cosine.dtype)
    else:
        margin = args.class_margin[args.group[:, None], column].to(cosine.dtype)
    if args.seed is None:
        return margin
    row = torch.arange(cosine.shape[0], device=cosine.device)[:, None]
    if noise_rows is not None:
        row = row % noise_rows
    return margin + args.noise_std * noise.normal_at(args.seed, row, column, cosine.dtype)


def margin_logits(
    cosine: Tensor, column: Tensor, target: Tensor, args: LossArgs, noise_rows: int | None = None
) -> Tensor:
    """Return the logits of these cosines: with their margins, and scaled. The arguments are as in `class_margins`."""
    margin = class_margins(cosine, column, args, noise_rows)
    if target.shape[1]:
        margin = _blend_at_labels(margin, cosine, column, target, args)
    scale = args.fixed_scale if args.scale is None else args.scale
    return scale * apply_margin(cosine, margin, args.kind)


def _blend_at_labels(margin: Tensor, cosine: Tensor, column: Tensor, target: Tensor, args: LossArgs) -> Tensor:
    """Return the class margins, with each labelled class's blended with the target margin of its first label."""
    if args.target_margin is None:
        target_margin = cosine.new_full(target.shape, args.fixed_target_margin)
    else:
        target_margin = args.target_margin.to(cosine.dtype).masked_fill(target == NO_LABEL, 0)
    blend = args.fixed_blend if args.blend is None else args.blend.to(cosine.dtype)
    first_label = torch.full_like(cosine, -1, dtype=torch.int64)  # −1 at an unlabelled class
    for k in reversed(range(target.shape[1])):  # autograd keeps nothing of this loop
        first_label = torch.where(target[:, k, None] == column, k, first_label)
    blended = (1 - blend) * margin + blend * target_margin.gather(1, first_label.clamp_min(0))
    return torch.where(first_label >= 0, blended, margin)


def capped(logits: Tensor, softcap: float) -> Tensor:
    """Return softcap·tanh(logits / softcap), or the logits as they are if `softcap` is 0."""
    if not softcap:
        return logits
    return softcap * torch.tanh(logits / softcap)


def reduce_rows(losses: Tensor, args: LossArgs) -> Tensor:
    """Apply the reduction to the rows' losses. A mean is over the labelled rows, or for the binary loss over all."""
    if args.reduction == "none":
        return losses
    if args.reduction == "sum":
        return losses.sum()
    labelled = args.target != args.ignore_index
    if args.weighted_mean and args.class_weight is not None:
        counts = args.class_weight[args.target * labelled] * labelled
    elif args.kind == "binary":
        counts = torch.ones_like(losses)
    else:
        counts = labelled.any(1)
    divisor = counts.sum(dtype=losses.dtype)
    return losses.sum() / divisor.masked_fill(divisor == 0, 1)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of x @ weight.T, in at least float32. For a margin, the rows of both must have length 1."""
    x, weight = to_full_precision(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        logits = x @ weight.T
    classes = weight.shape[0] // args.sub_centers
    target, score = checked_labels(args, classes, x.dtype)

    if args.kind in MARGIN_KINDS:
        column = torch.arange(classes, device=x.device)
        logits = margin_logits(nearest_center(logits, args.sub_centers), column, target, args)
    elif args.bias is not None:
        logits = logits + args.bias
    logits = capped(logits, args.softcap)

    if args.kind == "binary":
        losses = binary_cross_entropy(logits, target, score, args.class_weight)
    else:
        losses = cross_entropy(logits, target, score, args.smoothing, args.class_weight)
    if args.z_loss:
        has_no_label = (target == NO_LABEL).all(1)
        losses = losses + args.z_loss * logits.logsumexp(1).masked_fill(has_no_label, 0).square()
    return reduce_rows(losses, args)


def margin_cross_entropy(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the margin loss of x and a weight whose rows are not yet normalised."""
    x, weight = to_full_precision(x, weight)
    return head_loss(unit_rows(x), unit_rows(weight), args)


def unlabelled_sums(x: Tensor, weight: Tensor, span: Span, args: LossArgs) -> Sums:
    """Return the `Sums` over the classes of one span that are not among each row's labels.

    `weight` and the bias are the span's own, with all the sub-centres of its classes. For a margin, x's rows must
    have length 1, and the weight's need not.
    """
    x, weight = to_full_precision(x, weight)
    column = span.first_class + torch.arange(weight.shape[0] // args.sub_centers, device=x.device)
    if args.kind in MARGIN_KINDS:
        cosine = nearest_center(x @ unit_rows(weight).T, args.sub_centers)
        no_labels = args.target[:, :0]
        logits = margin_logits(cosine, column, no_labels, args, span.noise_rows)
    else:
        logits = x @ weight.T
    if args.bias is not None:
        logits = logits + args.bias
    logits = capped(logits, args.softcap)

    labelled = (args.target[:, :, None] == column).any(1)
    zeros = x.new_zeros(x.shape[0])
    if args.kind == "binary":
        return Sums(max_logit=zeros, total=-F.logsigmoid(-logits).masked_fill(labelled, 0).sum(1), logit_sum=zeros)
    logit_sum = zeros
    if args.smoothing:
        class_weight = 1 if args.class_weight is None else args.class_weight[column]
        logit_sum = (class_weight * logits.masked_fill(labelled, 0)).sum(1)
    logits = logits.masked_fill(labelled, -torch.inf)
    max_logit = F.pad(logits.detach(), (0, 1), value=-torch.inf).amax(1)  # the padding is for a span of no class
    return Sums(max_logit, shifted_exp(logits, max_logit[:, None]).sum(1), logit_sum)
