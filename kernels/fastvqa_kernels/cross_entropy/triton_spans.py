"""A row's loss in three steps, so that its classes may be spread over many Triton programs, or over many products.

A span is the part of a row's classes that one program takes. The steps are:

1. `sum_spans`: each program sums over the unlabelled classes of one span of one row of x @ weight.T.
2. `join`: one program for each row adds up its spans, computes the labels' logits from x and the weight, and stores
   the loss. It also leaves the row's slopes: a few numbers from which the gradient of any of its logits follows.
3. `to_gradient`: each program turns one span of the product into its gradient.

For B rows of K labels, the sums are [spans, 4, B] and the slopes [4 + 2K, B]. The constants below name their rows. The
kernels' options are fields of `LossArgs`, and one that is None is left out of the build.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_common import accumulate_softmax
from .._core.triton_launch import kernel, warps
from .by_class import new_slopes
from .rows import MARGIN_KINDS, LossArgs, RowResults
from .spans import Span
from .triton_arguments import class_kind, label_lanes, margin_arguments, softmax_arguments, target_arguments
from .triton_margins import (
    apply_margin,
    checked_group,
    class_margins,
    exact_nearest_center,
    exact_products,
    margin_logits,
    store_at_center,
    target_margins,
)
from .triton_terms import (
    biased_logits,
    binary_terms,
    class_weights,
    linear_logits,
    row_labels,
    sigmoid,
    softmax_terms,
    store_partials,
    weighted_loss,
)

BLOCK = 4096  # classes that a program takes at a time
PROGRAMS = 512  # enough to fill a large GPU several times

# The rows of the sums. In the slopes, MAX_LOGIT is the same, and TOTAL and LOGIT_SUM hold the loss's derivatives by
# those sums.
MAX_LOGIT = tl.constexpr(0)
TOTAL = tl.constexpr(1)  # Σ exp(logit − the largest), or for the binary loss Σ softplus(logit)
LOGIT_SUM = tl.constexpr(2)  # Σ class weight·logit, for label smoothing
TOTAL_BY_SCALE = tl.constexpr(3)  # the total's derivative by the scale
# The other rows of the slopes.
MAX_GRADIENT = tl.constexpr(3)  # an estimate of the largest magnitude in the gradient of the row's products
LABEL_GRADIENTS = tl.constexpr(4)  # K rows with the gradient of each label's product, then K with its sub-centre
# In float16, the largest gradient is scaled to this. That leaves a factor of 64 for the derivative of a class's margin.
FLOAT16_LARGEST = tl.constexpr(1024.0)


@kernel(aligned=["classes", "stride"], unaligned=["sums", "slopes"], checked=True)
def unlabelled_kernel(  # noqa: C901 (its branches are on constants, and each build has few of them)
    product: tl.tensor,  # some consecutive rows and classes of x @ weight.T, with each row padded to `stride`
    gradient: tl.tensor,  # shaped like the product, and may be the same buffer
    sums: tl.tensor,
    slopes: tl.tensor,
    grad_losses: tl.tensor,  # the upstream gradient of each row's loss; None means 1
    gradient_unit: tl.tensor,  # the gradient is stored in multiples of this; None means 1
    target: tl.tensor,  # the whole batch's labels, [B, LABELS]
    first_row: int,
    classes: int,  # of the product
    stride: int,
    ignore_index: tl.int64,
    first_class: int,
    all_classes: int,  # of the whole head
    bias: tl.tensor,  # of the product's classes. The other options are the whole head's.
    class_weight: tl.tensor,
    softcap: tl.tensor,
    class_margin: tl.tensor,
    fixed_class_margin: float,
    group: tl.tensor,
    groups: int,
    seed: tl.tensor,
    noise_std: float,
    noise_rows: int,
    scale: tl.tensor,
    fixed_scale: float,
    KIND: tl.constexpr,  # "softmax", "binary", or the margin that every class gets: "arc", "cos" or "none"
    CENTERS: tl.constexpr,  # the columns of each class, of which the largest counts
    SUMS_LOGITS: tl.constexpr,  # whether label smoothing needs the sum of the logits
    HAS_LABELS: tl.constexpr,  # whether the slopes have the labels' gradients. Otherwise those are stored as 0.
    LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store one span's sums if `slopes` is None (step 1), and otherwise its part of the gradient (step 3).

    The grid is rows by spans. With n spans, each takes every n-th block of classes.
    """
    HALF: tl.constexpr = product.dtype.element_ty != tl.float32  # then the GPU's approximate functions suffice
    local_row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    row = first_row + local_row
    offset = local_row * stride
    extent = stride if CENTERS == 1 else classes  # the classes that loads and stores may touch
    stop_class = first_class + classes
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    if group is not None:
        class_margin += checked_group(group, row, groups) * all_classes
    max_logit = 0.0 if KIND == "binary" else -float("inf")
    total = 0.0
    logit_sum = 0.0
    total_by_scale = 0.0
    if slopes is not None:
        slopes += local_row
        max_logit = tl.load(slopes + MAX_LOGIT * rows)
        d_total = tl.load(slopes + TOTAL * rows)
        d_logit_sum = tl.load(slopes + LOGIT_SUM * rows)
        factor = 1.0 if grad_losses is None else tl.load(grad_losses + local_row)
        if gradient_unit is not None:
            factor /= tl.load(gradient_unit)

    for start in range(tl.program_id(1) * BLOCK, extent, tl.num_programs(1) * BLOCK):
        column = start + tl.arange(0, BLOCK)
        head_class = first_class + column
        if KIND == "softmax" or KIND == "binary":
            logits, by_product = linear_logits(product + offset, bias, softcap, column, classes, stride)
            by_scale = logits
            center = tl.zeros_like(column)
        else:
            margin = class_margins(
                class_margin, fixed_class_margin, seed, noise_std, row % noise_rows, head_class, stop_class, True, HALF
            )
            logits, by_product, by_scale, center = margin_logits(
                product + offset, margin, logit_scale, column, classes, extent, KIND, CENTERS, HALF
            )

        # Leave the labelled classes out of the sums. Their gradients come from the slopes.
        unlabelled = column < classes
        d_label = tl.zeros([BLOCK], tl.float32)
        for k in range(LABELS):
            label = tl.load(target + row * LABELS + k)
            is_label = (head_class == tl.where(label == ignore_index, -1, label).to(tl.int32)) & (column < classes)
            unlabelled &= ~is_label
            if HAS_LABELS:
                d_label = tl.where(is_label, tl.load(slopes + (LABEL_GRADIENTS + k) * rows), d_label)
                if CENTERS > 1:
                    label_center = tl.load(slopes + (LABEL_GRADIENTS + LABELS + k) * rows).to(tl.int32)
                    center = tl.where(is_label, label_center, center)
        weights = class_weights(class_weight, head_class, stop_class) if SUMS_LOGITS else 0.0
        if SUMS_LOGITS:
            logit_sum += tl.sum(tl.where(unlabelled, weights * logits, 0.0), 0)
        logits = tl.where(unlabelled, logits, -float("inf"))

        if KIND == "binary":
            total_by_logit, remainder = sigmoid(logits)
            total += tl.sum(tl.where(logits > 0, logits, 0.0) + remainder, 0)
        else:
            previous_max = max_logit
            if slopes is None:
                max_logit, total = accumulate_softmax(max_logit, total, logits, 0)
            origin = tl.where(max_logit == -float("inf"), 0.0, max_logit)
            total_by_logit = tl.exp(logits - origin)
            if scale is not None:
                total_by_scale = total_by_scale * tl.exp(previous_max - origin) + tl.sum(total_by_logit * by_scale, 0)
        if slopes is not None:
            d_product = tl.where(unlabelled, (d_total * total_by_logit + d_logit_sum * weights) * by_product, d_label)
            store_at_center(gradient + offset, column, column < extent, factor * d_product, center, CENTERS)

    if slopes is None:
        store_sums(sums + local_row, tl.program_id(1), rows, max_logit, total, logit_sum, total_by_scale, None)


@triton.jit
def store_sums(
    sums: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    max_logit: tl.tensor,
    total: tl.tensor,
    logit_sum: tl.tensor,
    total_by_scale: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Store a span's four sums, for the row or the rows that `sums` points at. `mask` may be None."""
    sums += 4 * span * rows
    tl.store(sums + MAX_LOGIT * rows, max_logit, mask)
    tl.store(sums + TOTAL * rows, total, mask)
    tl.store(sums + LOGIT_SUM * rows, logit_sum, mask)
    tl.store(sums + TOTAL_BY_SCALE * rows, total_by_scale, mask)


@triton.jit
def _add_spans(sums: tl.tensor, spans: int, rows: tl.tensor, max_logit: tl.tensor) -> tuple:
    """Return the four sums over all spans of the row that `sums` points at. The maximum starts from `max_logit`."""
    total = 0.0
    logit_sum = 0.0
    total_by_scale = 0.0
    for start in range(0, spans, 128):
        span = start + tl.arange(0, 128)
        span_sums = sums + 4 * span * rows
        maxima = tl.load(span_sums + MAX_LOGIT * rows, span < spans, other=-float("inf"))
        new_max = tl.maximum(max_logit, tl.max(maxima, 0))
        origin = tl.where(new_max == -float("inf"), 0.0, new_max)
        decay = tl.exp(max_logit - origin)
        rescale = tl.exp(maxima - origin)
        totals = tl.load(span_sums + TOTAL * rows, span < spans, other=0.0)
        total = total * decay + tl.sum(rescale * totals, 0)
        totals_by_scale = tl.load(span_sums + TOTAL_BY_SCALE * rows, span < spans, other=0.0)
        total_by_scale = total_by_scale * decay + tl.sum(rescale * totals_by_scale, 0)
        logit_sum += tl.sum(tl.load(span_sums + LOGIT_SUM * rows, span < spans, other=0.0), 0)
        max_logit = new_max
    return max_logit, total, logit_sum, total_by_scale


@kernel()
def merge_kernel(
    sums: tl.tensor, max_logit: tl.tensor, total: tl.tensor, logit_sum: tl.tensor, total_by_scale: tl.tensor, spans: int
) -> None:
    """Add up one row's spans, and store its four sums in the four vectors."""
    row = tl.program_id(0).to(tl.int64)
    merged = _add_spans(sums + row, spans, tl.num_programs(0).to(tl.int64), tl.full([], -float("inf"), tl.float32))
    tl.store(max_logit + row, merged[0])
    tl.store(total + row, merged[1])
    tl.store(logit_sum + row, merged[2])
    tl.store(total_by_scale + row, merged[3])


@kernel(aligned=["features", "class_stride", "feature_stride"], checked=True)
def join_kernel(
    sums: tl.tensor,
    slopes: tl.tensor,
    x: tl.tensor,  # some consecutive rows of the batch, which begin at `first_row`
    weight: tl.tensor,
    target: tl.tensor,  # these five are the whole batch's: its labels, and its `RowResults`
    score: tl.tensor,
    losses: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    first_row: int,
    spans: int,
    classes: int,
    labels_per_row: int,
    ignore_index: tl.int64,
    features: int,
    class_stride: tl.int64,
    feature_stride: tl.int64,
    bias: tl.tensor,
    class_weight: tl.tensor,
    class_weight_sum: tl.tensor,  # None unless there are both class weights and label smoothing
    smoothing: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.tensor,
    class_margin: tl.tensor,
    fixed_class_margin: float,
    group: tl.tensor,
    groups: int,
    seed: tl.tensor,
    noise_std: float,
    target_margin: tl.tensor,
    fixed_target_margin: float,
    blend: tl.tensor,
    fixed_blend: float,
    scale: tl.tensor,
    fixed_scale: float,
    KIND: tl.constexpr,  # "softmax", "binary", "arc" or "cos"
    CENTERS: tl.constexpr,
    WEIGHTED_MEAN: tl.constexpr,
    LABELS: tl.constexpr,  # the lanes of the vectors that hold a row's labels
) -> None:
    """Store one row's results and its slopes, from its spans' sums and its labels (step 2)."""
    STEP: tl.constexpr = (1024 + LABELS - 1) // LABELS
    local_row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    row = first_row + local_row
    slot = tl.arange(0, LABELS)
    x += local_row * features
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    label, labelled, scores, first_slot, class_score = row_labels(
        target, score, row, labels_per_row, classes, ignore_index, slot
    )
    is_first = labelled & (first_slot == slot)  # so that a class that is labelled twice counts once
    label_weight = tl.where(labelled, class_weights(class_weight, label, classes), 0.0)

    # The labels' logits, and their derivatives by the product, by the scale and by the target margin.
    if KIND == "softmax" or KIND == "binary":
        label_rows = weight + label.to(tl.int64) * class_stride
        product, _xx, _ww = exact_products(x, label_rows, feature_stride, features, labelled, STEP)
        logits, by_product = biased_logits(product, bias, softcap, label, classes)
        by_scale = 0.0
        by_target_margin = 0.0
        center = tl.zeros_like(label)
    else:
        if group is not None:
            class_margin += checked_group(group, row, groups) * classes
        fraction = fixed_blend if blend is None else tl.load(blend).to(tl.float32)
        of_class = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, label, classes, False, False)
        of_target = target_margins(target_margin, fixed_target_margin, row, labels_per_row, slot, first_slot, labelled)
        cosine, center = exact_nearest_center(x, weight, features, label, labelled, CENTERS, STEP)
        margin = (1 - fraction) * of_class + fraction * of_target
        by_scale, by_cosine, by_margin = apply_margin(cosine, margin, KIND, FAST=False)
        logits = logit_scale * by_scale
        by_product = logit_scale * by_cosine
        by_target_margin = logit_scale * by_margin * fraction

    # The loss, and its derivatives by the total and by the labels' logits. `uniform` is label smoothing's part.
    distinct_logits = tl.where(is_first, logits, -float("inf"))
    if KIND == "binary":
        max_logit, total, _logit_sum, total_by_scale = _add_spans(
            sums + local_row, spans, rows, tl.zeros([], tl.float32)
        )
        linear, remainder, d_logits = binary_terms(logits, label_weight, labelled, class_score)
        _probability, logarithm = sigmoid(distinct_logits)
        linear_sum = tl.sum(tl.where(distinct_logits > 0, distinct_logits, 0.0), 0) + weighted_loss(linear, scores)
        loss = linear_sum + (total + tl.sum(logarithm + scores * remainder, 0))
        d_score = linear + remainder
        count = 1.0
        d_total = 1.0
        uniform = 0.0
        max_gradient = 1.0
    else:
        max_logit, total, logit_sum, total_by_scale = _add_spans(
            sums + local_row, spans, rows, tl.max(distinct_logits, 0)
        )
        total += tl.sum(tl.exp(distinct_logits - max_logit), 0)
        logit_sum += tl.sum(tl.where(is_first, label_weight * logits, 0.0), 0)
        weight_sum = classes if class_weight_sum is None else tl.load(class_weight_sum)
        loss, d_score, mass, hard_weight = softmax_terms(
            max_logit, total, logit_sum, weight_sum, logits, label_weight, labelled, scores, classes, smoothing, z_loss
        )
        count = tl.sum(label_weight, 0) if WEIGHTED_MEAN else tl.max(labelled.to(tl.float32), 0)
        d_total = mass / total
        uniform = 0.0 if smoothing is None else tl.sum(scores, 0) * smoothing / classes
        d_logits = tl.exp(logits - max_logit) * d_total - uniform * label_weight - hard_weight * class_score
        d_logits = tl.where(labelled, d_logits, 0.0)
        max_gradient = tl.abs(logit_scale) * (tl.abs(mass) + tl.abs(uniform * weight_sum))

    tl.store(losses + row, loss)
    tl.store(counts + row, count)
    d_distinct = tl.where(is_first, d_logits, 0.0)
    d_scale = total_by_scale * d_total + tl.sum(d_distinct * by_scale, 0)
    store_partials(partials, row, labels_per_row, slot, d_scale, d_score, d_distinct * by_target_margin)

    d_product = tl.where(labelled, d_logits * by_product, 0.0)
    slopes += local_row
    tl.store(slopes + MAX_LOGIT * rows, max_logit)
    tl.store(slopes + TOTAL * rows, d_total)
    tl.store(slopes + LOGIT_SUM * rows, -uniform)
    tl.store(slopes + MAX_GRADIENT * rows, tl.maximum(max_gradient, tl.max(tl.abs(d_product), 0)))
    tl.store(slopes + (LABEL_GRADIENTS + slot) * rows, d_product, slot < labels_per_row)
    tl.store(slopes + (LABEL_GRADIENTS + labels_per_row + slot) * rows, center.to(tl.float32), slot < labels_per_row)


@kernel(unaligned=["grad_output"])
def factors_kernel(
    grad_output: tl.tensor,
    inverse_count: tl.tensor,
    slopes: tl.tensor,
    grad_losses: tl.tensor,
    gradient_unit: tl.tensor,
    rows: int,
    grad_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Store the results of `row_factors` in `grad_losses` and `gradient_unit`. It runs as a single program."""
    largest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = (start + tl.arange(0, BLOCK)).to(tl.int64)
        grad_loss = tl.load(grad_output + row * grad_stride, row < rows, other=0.0)
        if inverse_count is not None:
            grad_loss *= tl.load(inverse_count)
        tl.store(grad_losses + row, grad_loss, row < rows)
        if gradient_unit is not None:
            max_gradient = tl.load(slopes + MAX_GRADIENT * tl.cast(rows, tl.int64) + row, row < rows, other=0.0)
            scaled = tl.where(max_gradient == 0, 0.0, tl.abs(grad_loss) * tl.maximum(max_gradient, 1e-6))
            largest = tl.maximum(largest, scaled)
    if gradient_unit is not None:
        unit = tl.max(largest, 0) / FLOAT16_LARGEST
        tl.store(gradient_unit, tl.where(unit > 1e-30, unit, 1.0))


def row_factors(
    grad_output: Tensor, inverse_count: Tensor | None, slopes: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient [B] of each row's loss, and for float16 the unit [1] in which to hold the logits' gradient.

    The first is `grad_output`, which is 0-d or [B], and for a mean times `inverse_count`. In multiples of that unit, no
    entry overflows under a scaled loss, and a small probability in a large batch does not vanish.
    """
    rows = slopes.shape[1]
    grad_losses = slopes.new_empty(rows)
    gradient_unit = slopes.new_empty(1) if dtype == torch.float16 else None
    factors_kernel[(1,)](
        grad_output,
        inverse_count=inverse_count,
        slopes=slopes,
        grad_losses=grad_losses,
        gradient_unit=gradient_unit,
        rows=rows,
        grad_stride=grad_output.stride(0) if grad_output.dim() else 0,
        BLOCK=1024,
    )
    return grad_losses, gradient_unit


def count_spans(rows: int, classes: int) -> int:
    """Return into how many spans to divide each row of a product, so that even a few rows fill the GPU."""
    blocks = (classes + BLOCK - 1) // BLOCK
    return max(min(blocks, PROGRAMS // max(rows, 1)), 1)


def _launch_unlabelled(product: Tensor, columns: int, span: Span, args: LossArgs, **keywords: Any) -> None:
    """Launch `unlabelled_kernel`. `keywords` are those of its arguments in which its two uses differ."""
    rows, stride = product.shape
    if not rows:
        return
    classes = columns // args.sub_centers
    unlabelled_kernel[rows, count_spans(rows, classes)](
        product,
        **keywords,
        target=args.target,
        classes=classes,
        stride=stride,
        ignore_index=args.ignore_index,
        first_class=span.first_class,
        all_classes=span.all_classes,
        bias=args.bias,
        class_weight=args.class_weight,
        softcap=args.softcap or None,
        **margin_arguments(args),
        noise_rows=span.noise_rows,
        KIND=class_kind(args) if args.kind in MARGIN_KINDS else args.kind,
        SUMS_LOGITS=args.smoothing > 0,
        LABELS=args.target.shape[1],
        BLOCK=BLOCK,
        **warps(16),
    )


def sum_spans(product: Tensor, columns: int, span: Span, args: LossArgs, *, sums: Tensor, first_row: int = 0) -> None:
    """Fill the sums [`count_spans`, 4, rows] of a product (step 1).

    Args:
        product: Some consecutive rows and classes of x @ weight.T, with padded rows.
        columns: The product's columns without the padding.
        span: Where the product's classes lie in the head.
        args: The labels and the options. Its bias is that of the product's classes.
        sums: The tensor to fill.
        first_row: Where the product's rows begin in the batch.
    """
    _launch_unlabelled(
        product,
        columns,
        span,
        args,
        first_row=first_row,
        sums=sums,
        gradient=None,
        slopes=None,
        grad_losses=None,
        gradient_unit=None,
        HAS_LABELS=False,
    )


def to_gradient(
    product: Tensor,
    columns: int,
    span: Span,
    args: LossArgs,
    *,
    out: Tensor,
    slopes: Tensor,
    first_row: int = 0,
    grad_losses: Tensor | None = None,
    gradient_unit: Tensor | None = None,
) -> None:
    """Fill `out`, which may be the product itself, with the product's gradient (step 3).

    The arguments that `sum_spans` has too mean the same here, and the last two are as `row_factors` returns them. If
    `slopes` has only its first three rows, the labelled classes get a gradient of 0.
    """
    _launch_unlabelled(
        product,
        columns,
        span,
        args,
        first_row=first_row,
        sums=None,
        gradient=out,
        slopes=slopes,
        grad_losses=grad_losses,
        gradient_unit=gradient_unit,
        HAS_LABELS=len(slopes) > LABEL_GRADIENTS.value,
    )
    if args.sub_centers > 1:  # the kernel then stops at the last class, before the padding
        out[:, columns:] = 0


def merge(sums: Tensor) -> list[Tensor]:
    """Return the four sums [B] over all the spans. It replaces `join` for a shard, whose labels are handled apart."""
    spans, count, rows = sums.shape
    merged = [sums.new_empty(rows) for _ in range(count)]
    if rows:
        merge_kernel[(rows,)](sums, *merged, spans=spans, **warps(4))
    return merged


def join(sums: Tensor, x: Tensor, weight: Tensor, first_row: int, out: RowResults, args: LossArgs) -> Tensor:
    """Fill `out` for x's rows, which begin at `first_row` of the batch, and return their slopes (step 2)."""
    slopes = new_slopes(x, args)
    class_weight_sum = None
    if args.smoothing and args.class_weight is not None:
        class_weight_sum = args.class_weight.sum(dtype=torch.float32)
    if args.kind in MARGIN_KINDS:
        weight = weight.contiguous()
    join_kernel[(x.shape[0],)](
        sums,
        slopes=slopes,
        x=x.contiguous(),
        weight=weight,
        target=args.target,
        score=args.score,
        **out._asdict(),
        first_row=first_row,
        spans=sums.shape[0],
        classes=weight.shape[0] // args.sub_centers,
        labels_per_row=args.target.shape[1],
        ignore_index=args.ignore_index,
        features=x.shape[1],
        class_stride=weight.stride(0),
        feature_stride=weight.stride(1),
        class_weight_sum=class_weight_sum,
        **softmax_arguments(args),
        **margin_arguments(args),
        **target_arguments(args),
        KIND=args.kind,
        LABELS=label_lanes(args),
        **warps(4),
    )
    return slopes


def whole_span(x: Tensor, weight: Tensor, args: LossArgs) -> Span:
    """Return the `Span` of all of a head's classes."""
    classes = weight.shape[0] // args.sub_centers
    return Span(first_class=0, all_classes=classes, noise_rows=args.target.shape[0], dtype=x.dtype)


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, with_gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """Run all three steps on one product. The arguments are those of `row_losses` in triton.py."""
    rows = product.shape[0]
    columns = weight.shape[0]
    span = whole_span(x, weight, args)
    sums = out.losses.new_empty(count_spans(rows, span.all_classes), 4, rows)
    sum_spans(product, columns, span, args, sums=sums, first_row=first_row)
    slopes = join(sums, x, weight, first_row, out, args)
    if with_gradient:
        to_gradient(product, columns, span, args, out=product, slopes=slopes, first_row=first_row)
