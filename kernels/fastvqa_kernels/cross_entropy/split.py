"""A head's loss split in two, for a head that is very large or whose classes are sharded among processes.

1. A fused kernel (unlabelled.py) computes the softmax's sums over all but a few of the classes.
2. Those few, which are a row's labels and any boundary classes (see below), are called its listed classes. They get
   their logits here, in plain PyTorch and in float32. So autograd takes care of the scores, the labels' margins and the
   reduction.

A class may have several consecutive rows of the weight, its sub-centres, and its product with x is the largest of
theirs. A boundary class is one whose sub-centres lie on more than one process, so that no process's kernel can find
that largest product. Each kernel leaves out the classes that its shard holds only in part, and each row lists its K
labels, and then all the boundary classes.

`target` [B, K] has the labels' classes, and `score` [B, K] their weights in the loss. With a loss in MARGIN_KINDS, the
products are cosines, which get a margin before they become logits. `LossArgs` describes these options.

A head on one device is a single shard, and has no boundary class. Shapes have B rows, M features, K labels to a row,
N listed classes to a row, and S sub-centres to a class.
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
from .spans import Sums, merge, shifted_exp
from .unlabelled import unlabelled_sums

MAX_LABELS = 16  # to a row; each takes a copy of its class's weights


class Shard(NamedTuple):
    """Which rows of a head's weight this process holds, and how it reaches the others. The defaults suit one device."""

    all_rows: int  # of the whole weight
    first_row: int = 0
    boundary_classes: tuple[int, ...] = ()  # of the whole weight
    # Returns a tensor as it is, but with its gradient summed over the processes.
    with_summed_gradient: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # Returns every process's tensor, stacked on a new first axis.
    gather: Callable[[Tensor], Tensor] = lambda tensor: tensor[None]


class _SubCenters(NamedTuple):
    """Where this shard's weight has the sub-centres of some classes. Both are [*the classes' shape, S]."""

    row: Tensor  # the row of the shard's weight, or 0 where `is_held` is false
    is_held: Tensor  # false if another process holds the sub-centre, or the class is NO_LABEL


class _Listed(NamedTuple):
    """Each row's listed classes: its labels, and then the boundary classes. All are [B, N]."""

    classes: Tensor  # NO_LABEL where a label is missing
    logits: Tensor
    is_first: Tensor  # true where a row first lists a class, so that a class that is listed twice counts once


def _find_sub_centers(classes: Tensor, weight: Tensor, shard: Shard, centers: int) -> _SubCenters:
    row = classes[..., None] * centers + torch.arange(centers, device=classes.device) - shard.first_row
    is_held = (row >= 0) & (row < weight.shape[0])
    return _SubCenters(row * is_held, is_held)


def _label_products(x: Tensor, label_weights: Tensor, labels: _SubCenters, bias: Tensor | None) -> Tensor:
    """Return each row's products [B, K, S] with its own labels' weights [B·K·S, M], and −inf where none is held."""
    products = (x[:, None, None] * label_weights.view(*labels.row.shape, x.shape[1])).sum(3)
    if bias is not None:
        padded_bias = F.pad(bias, (0, 1))  # so that even an empty shard has a row 0
        products = products + padded_bias.to(x.dtype)[labels.row]
    return products.masked_fill(~labels.is_held, -torch.inf)


def _boundary_products(x: Tensor, boundary_weights: Tensor, boundary: _SubCenters) -> Tensor:
    """Return each row's products [B, N − K, S] with the boundary classes' weights, and −inf where none is held."""
    products = (x @ boundary_weights.T).unflatten(1, boundary.row.shape)
    return products.masked_fill(~boundary.is_held, -torch.inf)


def _summarise_shard(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    boundary_classes: Tensor,
    args: LossArgs,
    *,
    shard: Shard,
    dtype: torch.dtype,
    noise_rows: int,
) -> Tensor:
    """Return all that the other processes need to know of this shard, as one tensor [B, 3 + N] to gather.

    The first three columns are the fields of `Sums`, over the shard's classes that the row does not list:

        max_logit   their largest logit
        total       Σ exp(logit − max_logit), or for the binary loss Σ softplus(logit)
        logit_sum   Σ class_weight·logit, which only label smoothing needs

    The other N are the row's products with its listed classes: for each, the largest among the sub-centres that this
    shard holds, or −inf if it holds none. They include the bias, but no margin and no soft cap.
    """
    labels = _find_sub_centers(target, weight, shard, args.sub_centers)
    boundary = _find_sub_centers(boundary_classes, weight, shard, args.sub_centers)

    # The kernel skips the labels, so it gets none of their options. It also returns the listed classes' weights.
    scale = args.scale
    if scale is not None:
        scale = shard.with_summed_gradient(scale)
    sums, listed_weights = unlabelled_sums(
        x,
        weight,
        args._replace(target=target, score=None, target_margin=None, blend=None, scale=scale),
        picked=torch.cat([labels.row.flatten(), boundary.row.flatten()]),
        first_row=shard.first_row,
        all_classes=shard.all_rows // args.sub_centers,
        noise_rows=noise_rows,
        dtype=dtype,
    )

    if args.kind in MARGIN_KINDS:
        listed_weights = reference.unit_rows(listed_weights)
    label_weights, boundary_weights = listed_weights.split([labels.row.numel(), boundary.row.numel()])
    products = _label_products(x, label_weights, labels, args.bias)
    if shard.boundary_classes:
        products = torch.cat([products, _boundary_products(x, boundary_weights, boundary)], 1)
    return torch.cat([torch.stack(sums, 1), products.max(2).values], 1)


def _listed_logits(products: Tensor, classes: Tensor, target: Tensor, args: LossArgs, noise_rows: int) -> _Listed:
    """Turn the products [B, N] with these listed classes into their logits."""
    logits = products.masked_fill(classes == NO_LABEL, 0)
    if args.kind in MARGIN_KINDS:
        logits = reference.margin_logits(logits, classes.clamp(min=0), target, args, noise_rows)
    logits = reference.capped(logits, args.softcap)
    is_listed_earlier = (classes[:, :, None] == classes[:, None]).tril(-1).any(2)
    return _Listed(classes, logits, is_first=(classes != NO_LABEL) & ~is_listed_earlier)


def _cross_entropy(sums: Sums, listed: _Listed, score: Tensor, all_classes: int, args: LossArgs) -> Tensor:
    """Return each row's cross-entropy [B], from the listed classes' logits and the sums over all other classes."""
    distinct_logits = listed.logits.masked_fill(~listed.is_first, -torch.inf)
    max_logit = torch.cat([sums.max_logit[:, None], distinct_logits], 1).detach().amax(1, keepdim=True)
    unlisted_total = sums.total[:, None] * shifted_exp(sums.max_logit[:, None], max_logit)
    listed_total = shifted_exp(distinct_logits, max_logit).sum(1, keepdim=True)
    log_total = (unlisted_total + listed_total).log()  # the row's logsumexp is max_logit + log_total

    class_weight = 1 if args.class_weight is None else args.class_weight[listed.classes.clamp(min=0)]
    nll = class_weight * (max_logit - listed.logits + log_total)
    if args.smoothing:
        weight_sum = all_classes if args.class_weight is None else args.class_weight.sum(dtype=listed.logits.dtype)
        listed_sum = (class_weight * listed.logits.masked_fill(~listed.is_first, 0)).sum(1, keepdim=True)
        logit_sum = sums.logit_sum[:, None] + listed_sum
        uniform_nll = (weight_sum * max_logit - logit_sum + weight_sum * log_total) / all_classes
        nll = (1 - args.smoothing) * nll + args.smoothing * uniform_nll

    labels = score.shape[1]
    is_missing = listed.classes[:, :labels] == NO_LABEL
    losses = score_weighted_sum(nll[:, :labels].masked_fill(is_missing, 0), score)
    if args.z_loss:
        logsumexp = (max_logit + log_total)[:, 0]
        losses = losses + args.z_loss * logsumexp.masked_fill(is_missing.all(1), 0).square()
    return losses


def _binary_cross_entropy(sums: Sums, listed: _Listed, score: Tensor, args: LossArgs) -> Tensor:
    """Return each row's binary cross-entropy [B]. This loss has no sub-centres, so only the labels are listed."""
    is_same_class = listed.classes[:, :, None] == listed.classes[:, None]
    class_score = (is_same_class * score[:, None]).sum(2)  # a class that is labelled twice has the sum of its scores
    pos_weight = None if args.class_weight is None else args.class_weight[listed.classes.clamp(min=0)]
    positive = class_score * listed.is_first
    negative = (1 - class_score) * listed.is_first
    return sums.total + reference.binary_terms(listed.logits, positive, negative, pos_weight)


def row_losses(x: Tensor, weight: Tensor, args: LossArgs, shard: Shard, noise_rows: int) -> Tensor:
    """Return each row's loss [B].

    Args:
        x: The whole batch, [B, M], not yet normalised.
        weight: This shard's rows of the weight, not yet normalised.
        args: The labels and the options. Its bias is this shard's, and all else is the whole head's.
        shard: Where those rows lie in the whole weight.
        noise_rows: Row i gets the margins' noise of row i % noise_rows. Where x joins several processes' batches, this
            is the size to which each is padded, and otherwise it is B.
    """
    dtype = product_dtype(x, weight)
    all_classes = shard.all_rows // args.sub_centers
    with without_autocast(x):
        x, _ = to_full_precision(x, weight[:0])  # the weight's dtype counts, but it is not copied
        target, score = reference.checked_labels(args, all_classes, x.dtype)
        if args.kind in MARGIN_KINDS:
            x = reference.unit_rows(x)
        x = shard.with_summed_gradient(x)
        # The boundary classes' ids are written on the device, since copying them there would make the host wait.
        singles = [target.new_full((1,), index) for index in shard.boundary_classes]
        boundary_classes = torch.cat([target.new_empty(0), *singles])

        summary = _summarise_shard(
            x, weight, target, boundary_classes, args, shard=shard, dtype=dtype, noise_rows=noise_rows
        )
        summaries = shard.gather(summary)  # [shards, B, 3 + N]
        sums = merge(Sums(summaries[:, :, 0].detach(), summaries[:, :, 1], summaries[:, :, 2]))
        listed_classes = torch.cat([target, boundary_classes.expand(x.shape[0], -1)], 1)
        listed_products = summaries[:, :, 3:].max(0).values

        listed = _listed_logits(listed_products, listed_classes, target, args, noise_rows)
        if args.kind == "binary":
            return _binary_cross_entropy(sums, listed, score, args)
        return _cross_entropy(sums, listed, score, all_classes, args)


def suits(x: Tensor, weight: Tensor, args: LossArgs) -> bool:
    """Return whether a head on one device is faster in `split_loss`, with its C++ tiles, than in torch's matmul."""
    if args.backend != "cpu" or weight.shape[0] < cpu_unlabelled.MIN_COLUMNS or args.target.shape[1] > MAX_LABELS:
        return False
    rows, width = x.shape
    dtype = product_dtype(x, weight)
    if not cpu_unlabelled.tiles_win(rows, width, weight.shape[0], dtype):
        return False
    if args.reduction == "none":
        return True
    # For a sum or a mean, torch needs three matrix products at any size: the logits, and the gradients of x and of the
    # weight. The tiles also compute again, in the backward pass, the logits that they had no room to keep.
    recomputes_over_a_quarter = wants_gradient(x, weight) and sizes_satisfy(3 * rows > 4 * max_kept_rows(weight, dtype))
    return not recomputes_over_a_quarter or cpu_unlabelled.recomputing_pays(width)


def split_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of a head on one device, with its reduction."""
    losses = row_losses(x, weight, args, Shard(all_rows=weight.shape[0]), noise_rows=x.shape[0])
    return reference.reduce_rows(losses, args)
