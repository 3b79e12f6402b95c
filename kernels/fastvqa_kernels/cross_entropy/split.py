"""The head loss in two parts, for a head that is large or sharded.

A kernel sums over the classes that are not among a row's labels. The labels' logits are made here in plain PyTorch and
in float32, so autograd takes care of the scores, the labels' margins and the reduction.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.labels import NO_LABEL, score_weighted_sum
from .._core.products import product_dtype, to_full_precision, without_autocast
from . import cpu_unlabelled, reference
from .chunked import max_kept_rows
from .rows import MARGIN_KINDS, LossArgs
from .spans import Sums, exp_below, merge
from .unlabelled import unlabelled_sums

MAX_LABELS = 16  # of a row; each takes a copy of its class's weights


class Shard(NamedTuple):
    """Which of a head's rows this process holds, and how it meets the others. The defaults are a whole head's."""

    all_rows: int
    first_row: int = 0
    cut_classes: tuple[int, ...] = ()  # whose sub-centres lie on more than one process
    share: Callable[[Tensor], Tensor] = lambda tensor: tensor  # each process gives a part of the tensor's gradient
    gather: Callable[[Tensor], Tensor] = lambda tensor: tensor[None]  # every process's tensor, stacked


def _local_rows(classes: Tensor, weight: Tensor, shard: Shard, centers: int) -> tuple[Tensor, Tensor]:
    """Where this weight has the classes' sub-centres, on a new last axis, and whether it has them."""
    row = classes[..., None] * centers + torch.arange(centers, device=classes.device) - shard.first_row
    held = (row >= 0) & (row < weight.shape[0])
    return row * held, held


def _of_shard(
    x: Tensor, weight: Tensor, target: Tensor, cut: Tensor, dtype: torch.dtype, shard: Shard, noise_rows: int,
    args: LossArgs,
) -> Tensor:  # fmt: skip
    """All that a process tells the others: its `Sums`, and its products at the labels and at the cut classes."""
    centers, width = args.sub_centers, x.shape[1]
    label_row, label_held = _local_rows(target, weight, shard, centers)
    cut_row, cut_held = _local_rows(cut, weight, shard, centers)
    scale = None if args.scale is None else shard.share(args.scale)
    of_classes = args._replace(target=target, score=None, target_margin=None, blend=None, scale=scale)
    picked, all_classes = torch.cat([label_row.flatten(), cut_row.flatten()]), shard.all_rows // centers
    sums, rows = unlabelled_sums(x, weight, picked, shard.first_row, all_classes, noise_rows, dtype, of_classes)

    rows = reference.unit_rows(rows) if args.kind in MARGIN_KINDS else rows
    label_rows, cut_rows = rows.split([label_row.numel(), cut_row.numel()])
    at_labels = (x[:, None, None] * label_rows.view(*label_row.shape, width)).sum(3)
    if args.bias is not None:
        at_labels = at_labels + F.pad(args.bias, (0, 1)).to(x.dtype)[label_row]  # the padding is for an empty shard
    products = at_labels.masked_fill(~label_held, -torch.inf)
    if shard.cut_classes:
        at_cuts = (x @ cut_rows.T).unflatten(1, cut_row.shape).masked_fill(~cut_held, -torch.inf)
        products = torch.cat([products, at_cuts], 1)
    return torch.cat([torch.stack(sums, 1), products.max(2).values], 1)


def _cross_entropy(
    sums: Sums, logits: Tensor, column: Tensor, counted: Tensor, score: Tensor, classes: int, args: LossArgs
) -> Tensor:
    """`logits` are those of the classes `column`. The sums lack the `counted` ones, and the labels come first."""
    labels, unmasked = score.shape[1], logits.masked_fill(~counted, -torch.inf)
    top = torch.cat([sums.top[:, None], unmasked], 1).detach().amax(1, keepdim=True)
    log_total = (sums.total[:, None] * exp_below(sums.top[:, None], top) + exp_below(unmasked, top).sum(1, True)).log()
    weights = 1 if args.class_weight is None else args.class_weight[column.clamp(min=0)]
    nll = weights * (top - logits + log_total)
    if args.smoothing:
        all_weights = classes if args.class_weight is None else args.class_weight.sum(dtype=logits.dtype)
        logit_sum = sums.logit_sum[:, None] + (weights * logits.masked_fill(~counted, 0)).sum(1, True)
        uniform_nll = (all_weights * top - logit_sum + all_weights * log_total) / classes
        nll = (1 - args.smoothing) * nll + args.smoothing * uniform_nll
    unlabelled = column[:, :labels] == NO_LABEL
    losses = score_weighted_sum(nll[:, :labels].masked_fill(unlabelled, 0), score)
    if args.z_loss:
        losses = losses + args.z_loss * (top + log_total)[:, 0].masked_fill(unlabelled.all(1), 0).square()
    return losses


def row_losses(x: Tensor, weight: Tensor, args: LossArgs, shard: Shard, noise_rows: int) -> Tensor:
    """Each row's loss. x is the whole batch, and `weight` and the bias are the shard's. Neither is normalised yet."""
    dtype, classes = product_dtype(x, weight), shard.all_rows // args.sub_centers
    with without_autocast(x):
        x = to_full_precision(x, weight[:0])[0]
        target, score = reference.checked_labels(args, classes, x.dtype)
        x = shard.share(reference.unit_rows(x) if args.kind in MARGIN_KINDS else x)
        cut = torch.cat([target.new_empty(0), *(target.new_full((1,), c) for c in shard.cut_classes)])  # no host copy
        shards = shard.gather(_of_shard(x, weight, target, cut, dtype, shard, noise_rows, args))

        sums = merge(Sums(shards[:, :, 0].detach(), shards[:, :, 1], shards[:, :, 2]))
        column = torch.cat([target, cut.expand(x.shape[0], -1)], 1)
        logits = shards[:, :, 3:].max(0).values.masked_fill(column == NO_LABEL, 0)
        if args.kind in MARGIN_KINDS:
            logits = reference.margin_logits(logits, column.clamp(min=0), target, args, noise_rows)
        logits = reference.capped(logits, args.softcap)
        counted = (column != NO_LABEL) & ~(column[:, :, None] == column[:, None]).tril(-1).any(2)  # each class once
        if args.kind != "binary":
            return _cross_entropy(sums, logits, column, counted, score, classes, args)
        aim = ((target[:, :, None] == target[:, None]) * score[:, None]).sum(2)
        pos_weight = None if args.class_weight is None else args.class_weight[column.clamp(min=0)]
        return sums.total + reference.binary_terms(logits, aim * counted, (1 - aim) * counted, pos_weight)


def suits(x: Tensor, weight: Tensor, args: LossArgs) -> bool:
    """Whether a head on one device is better off in tiles than with the library's products."""
    if args.backend != "cpu" or weight.shape[0] < cpu_unlabelled.MIN_COLUMNS or args.target.shape[1] > MAX_LABELS:
        return False
    (rows, width), dtype = x.shape, product_dtype(x, weight)
    if not cpu_unlabelled.tiles_win(rows, width, weight.shape[0], dtype):
        return False
    # For a loss of one number the library needs three products at any size. The tiles repeat what they cannot keep.
    many_repeated = wants_gradient(x, weight) and sizes_satisfy(3 * rows > 4 * max_kept_rows(weight, dtype))
    return args.reduction == "none" or not many_repeated or cpu_unlabelled.fourth_product_pays(width)


def split_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    return reference.reduce_rows(row_losses(x, weight, args, Shard(weight.shape[0]), x.shape[0]), args)
