"""A row's loss in three steps, so that its classes may be spread over many programs, or over many products.

1. `sum_spans`: each program sums over the unlabelled classes of one span of one row.
2. `join`: one program for each row adds up its spans, makes the labels' logits from x and the weight, and gives the
   loss. It leaves the row's slopes, a few numbers from which any logit's gradient follows.
3. `to_gradient`: each program turns one span of the product into its gradient.

The sums are [spans, 4, B]: the fields of `Sums`, and the total's slope in the scale. The slopes are [4 + 2K, B].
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
from .triton_rows import (
    apply_margin,
    biased_logits,
    binary_terms,
    checked_group,
    class_margins,
    class_weights,
    exact_nearest_center,
    exact_products,
    linear_logits,
    margin_logits,
    row_labels,
    sigmoid,
    softmax_terms,
    store_at_center,
    store_partials,
    target_margins,
    weighted_loss,
)

BLOCK = 4096  # classes that a program takes at a time
PROGRAMS = 512  # enough to fill a large GPU several times

# The rows of the sums, and the first three rows of the slopes: the largest logit, and the loss's slope in each sum.
MAX_LOGIT, TOTAL, LOGIT_SUM, BY_SCALE = (tl.constexpr(place) for place in range(4))
# The slopes go on with the size of the row's largest gradient, each label's gradient, and each label's sub-centre.
LARGEST, LABEL_GRADIENTS = (tl.constexpr(place) for place in (3, 4))
# float16 holds the largest gradient as this. That leaves a factor of 64 for the slope of a class's margin.
FLOAT16_LARGEST = tl.constexpr(1024.0)


@kernel(aligned=["classes", "stride"], unaligned=["sums", "slopes"], checked=True)
def unlabelled_kernel(
    product: tl.tensor, gradient: tl.tensor, sums: tl.tensor, slopes: tl.tensor, factors: tl.tensor, unit: tl.tensor,
    target: tl.tensor, first_row: int, classes: int, stride: int, ignore_index: tl.int64, first_class: int,
    all_classes: int, bias: tl.tensor, class_weight: tl.tensor, softcap: tl.tensor,
    class_margin: tl.tensor, fixed_class_margin: float, group: tl.tensor, groups: int, seed: tl.tensor,
    noise_std: float, noise_rows: int, scale: tl.tensor, fixed_scale: float,
    KIND: tl.constexpr, CENTERS: tl.constexpr, SUMS_LOGITS: tl.constexpr, HAS_LABELS: tl.constexpr,
    LABELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the sums, or with `slopes` the product's gradient, which may take its place.

    KIND is "softmax", "binary" or the margin that every class gets, which may be "none". The labels' gradients are 0
    unless the slopes have them.
    """
    FAST: tl.constexpr = product.dtype.element_ty != tl.float32
    place = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    row = first_row + place
    at = place * stride
    extent = stride if CENTERS == 1 else classes
    last_class = first_class + classes
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    if group is not None:
        class_margin += checked_group(group, row, groups) * all_classes
    top, total, logit_sum, by_scale = 0.0 if KIND == "binary" else -float("inf"), 0.0, 0.0, 0.0
    if slopes is not None:
        slopes += place
        top = tl.load(slopes + MAX_LOGIT * rows)
        d_total = tl.load(slopes + TOTAL * rows)
        d_logit_sum = tl.load(slopes + LOGIT_SUM * rows)
        factor = 1.0 if factors is None else tl.load(factors + place)
        if unit is not None:
            factor /= tl.load(unit)

    for start in range(tl.program_id(1) * BLOCK, extent, tl.num_programs(1) * BLOCK):
        column = start + tl.arange(0, BLOCK)
        index = first_class + column
        if KIND == "softmax" or KIND == "binary":
            z, slope = linear_logits(product + at, bias, softcap, column, classes, stride)
            value, center = z, tl.zeros_like(column)
        else:
            margin = class_margins(
                class_margin, fixed_class_margin, seed, noise_std, row % noise_rows, index, last_class, True, FAST
            )
            z, slope, value, center = margin_logits(
                product + at, margin, s, column, classes, extent, KIND, CENTERS, FAST
            )
        shown = column < classes
        d_label = tl.zeros([BLOCK], tl.float32)
        for k in range(LABELS):
            label = tl.load(target + row * LABELS + k)
            named = (index == tl.where(label == ignore_index, -1, label).to(tl.int32)) & (column < classes)
            shown &= ~named
            if HAS_LABELS:
                d_label = tl.where(named, tl.load(slopes + (LABEL_GRADIENTS + k) * rows), d_label)
                if CENTERS > 1:
                    center = tl.where(
                        named, tl.load(slopes + (LABEL_GRADIENTS + LABELS + k) * rows).to(tl.int32), center
                    )
        weights = class_weights(class_weight, index, last_class) if SUMS_LOGITS else 0.0
        if SUMS_LOGITS:
            logit_sum += tl.sum(tl.where(shown, weights * z, 0.0), 0)
        z = tl.where(shown, z, -float("inf"))

        if KIND == "binary":
            term, remainder = sigmoid(z)
            total += tl.sum(tl.where(z > 0, z, 0.0) + remainder, 0)
        else:
            old_top = top
            if slopes is None:
                top, total = accumulate_softmax(top, total, z, 0)
            origin = tl.where(top == -float("inf"), 0.0, top)
            term = tl.exp(z - origin)
            if scale is not None:
                by_scale = by_scale * tl.exp(old_top - origin) + tl.sum(term * value, 0)
        if slopes is not None:
            d_product = tl.where(shown, (d_total * term + d_logit_sum * weights) * slope, d_label)
            store_at_center(gradient + at, column, column < extent, factor * d_product, center, CENTERS)

    if slopes is None:
        store_sums(sums + place, tl.program_id(1), rows, top, total, logit_sum, by_scale, None)


@triton.jit
def store_sums(
    sums: tl.tensor, span: tl.tensor, rows: tl.tensor, top: tl.tensor, total: tl.tensor, logit_sum: tl.tensor,
    by_scale: tl.tensor, live: tl.tensor,
) -> None:  # fmt: skip
    """Stores a span's sums for the rows that `sums` points at."""
    sums += 4 * span * rows
    tl.store(sums + MAX_LOGIT * rows, top, live)
    tl.store(sums + TOTAL * rows, total, live)
    tl.store(sums + LOGIT_SUM * rows, logit_sum, live)
    tl.store(sums + BY_SCALE * rows, by_scale, live)


@triton.jit
def _add_spans(sums: tl.tensor, spans: int, rows: tl.tensor, top: tl.tensor) -> tuple:
    """The four sums over all of a row's spans. Their top is at least the one given."""
    total, logit_sum, by_scale = 0.0, 0.0, 0.0
    for start in range(0, spans, 128):
        span = start + tl.arange(0, 128)
        of_span = sums + 4 * span * rows
        tops = tl.load(of_span + MAX_LOGIT * rows, span < spans, other=-float("inf"))
        new_top = tl.maximum(top, tl.max(tops, 0))
        origin = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay = tl.exp(top - origin)
        shares = tl.exp(tops - origin)
        total = total * decay + tl.sum(shares * tl.load(of_span + TOTAL * rows, span < spans, other=0.0), 0)
        by_scale = by_scale * decay + tl.sum(shares * tl.load(of_span + BY_SCALE * rows, span < spans, other=0.0), 0)
        logit_sum += tl.sum(tl.load(of_span + LOGIT_SUM * rows, span < spans, other=0.0), 0)
        top = new_top
    return top, total, logit_sum, by_scale


@kernel()
def merge_kernel(
    sums: tl.tensor, top: tl.tensor, total: tl.tensor, logit_sum: tl.tensor, by_scale: tl.tensor, spans: int
) -> None:
    """One row's sums over all its spans."""
    row = tl.program_id(0).to(tl.int64)
    merged = _add_spans(sums + row, spans, tl.num_programs(0).to(tl.int64), tl.full([], -float("inf"), tl.float32))
    tl.store(top + row, merged[0])
    tl.store(total + row, merged[1])
    tl.store(logit_sum + row, merged[2])
    tl.store(by_scale + row, merged[3])


@kernel(aligned=["features", "class_stride", "feature_stride"], checked=True)
def join_kernel(
    sums: tl.tensor, slopes: tl.tensor, x: tl.tensor, weight: tl.tensor, target: tl.tensor, score: tl.tensor,
    losses: tl.tensor, counts: tl.tensor, partials: tl.tensor, first_row: int, spans: int, classes: int, width: int,
    ignore_index: tl.int64, features: int, class_stride: tl.int64, feature_stride: tl.int64,
    bias: tl.tensor, class_weight: tl.tensor, all_weights: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor,
    z_loss: tl.tensor, class_margin: tl.tensor, fixed_class_margin: float, group: tl.tensor, groups: int,
    seed: tl.tensor, noise_std: float, target_margin: tl.tensor, fixed_target_margin: float, blend: tl.tensor,
    fixed_blend: float, scale: tl.tensor, fixed_scale: float,
    KIND: tl.constexpr, CENTERS: tl.constexpr, WEIGHTED_MEAN: tl.constexpr, LABELS: tl.constexpr,
) -> None:  # fmt: skip
    """A row's results and its slopes, from its spans' sums and its labels."""
    STEP: tl.constexpr = (1024 + LABELS - 1) // LABELS
    place = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    row = first_row + place
    k = tl.arange(0, LABELS)
    x += place * features
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    label, labelled, scores, first, class_score = row_labels(target, score, row, width, classes, ignore_index, k)
    leading = labelled & (first == k)
    label_weight = tl.where(labelled, class_weights(class_weight, label, classes), 0.0)

    # The labels' logits z, and their slopes in the product, in the scale and in the target margin.
    if KIND == "softmax" or KIND == "binary":
        label_rows = weight + label.to(tl.int64) * class_stride
        product, _xx, _ww = exact_products(x, label_rows, feature_stride, features, labelled, STEP)
        z, by_product = biased_logits(product, bias, softcap, label, classes)
        value, by_margin, center = 0.0, 0.0, tl.zeros_like(label)
    else:
        if group is not None:
            class_margin += checked_group(group, row, groups) * classes
        share = fixed_blend if blend is None else tl.load(blend).to(tl.float32)
        own = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, label, classes, False, False)
        aim = target_margins(target_margin, fixed_target_margin, row, width, k, first, labelled)
        cosine, center = exact_nearest_center(x, weight, features, label, labelled, CENTERS, STEP)
        value, by_cosine, by_angle = apply_margin(cosine, (1 - share) * own + share * aim, KIND, False)
        z = s * value
        by_product = s * by_cosine
        by_margin = s * by_angle * share

    counted = tl.where(leading, z, -float("inf"))  # each labelled class once
    if KIND == "binary":
        top, total, _logit_sum, by_scale = _add_spans(sums + place, spans, rows, tl.zeros([], tl.float32))
        linear, remainder, d_z = binary_terms(z, label_weight, labelled, class_score)
        _probability, logarithm = sigmoid(counted)
        of_labels = tl.sum(tl.where(counted > 0, counted, 0.0), 0) + weighted_loss(linear, scores)
        loss = of_labels + (total + tl.sum(logarithm + scores * remainder, 0))
        nll = linear + remainder
        count, d_total, floor, largest = 1.0, 1.0, 0.0, 1.0
    else:
        top, total, z_sum, by_scale = _add_spans(sums + place, spans, rows, tl.max(counted, 0))
        total += tl.sum(tl.exp(counted - top), 0)
        z_sum += tl.sum(tl.where(leading, label_weight * z, 0.0), 0)
        weight_sum = classes if all_weights is None else tl.load(all_weights)
        loss, nll, mass, hard_weight = softmax_terms(
            top, total, z_sum, weight_sum, z, label_weight, labelled, scores, classes, smoothing, z_loss
        )
        count = tl.sum(label_weight, 0) if WEIGHTED_MEAN else tl.max(labelled.to(tl.float32), 0)
        d_total = mass / total
        floor = 0.0 if smoothing is None else tl.sum(scores, 0) * smoothing / classes
        d_z = tl.where(labelled, tl.exp(z - top) * d_total - floor * label_weight - hard_weight * class_score, 0.0)
        largest = tl.abs(s) * (tl.abs(mass) + tl.abs(floor * weight_sum))

    tl.store(losses + row, loss)
    tl.store(counts + row, count)
    d_counted = tl.where(leading, d_z, 0.0)
    store_partials(
        partials, row, width, k, by_scale * d_total + tl.sum(d_counted * value, 0), nll, d_counted * by_margin
    )
    d_product = tl.where(labelled, d_z * by_product, 0.0)
    slopes += place
    tl.store(slopes + MAX_LOGIT * rows, top)
    tl.store(slopes + TOTAL * rows, d_total)
    tl.store(slopes + LOGIT_SUM * rows, -floor)
    tl.store(slopes + LARGEST * rows, tl.maximum(largest, tl.max(tl.abs(d_product), 0)))
    tl.store(slopes + (LABEL_GRADIENTS + k) * rows, d_product, k < width)
    tl.store(slopes + (LABEL_GRADIENTS + width + k) * rows, center.to(tl.float32), k < width)


@kernel(unaligned=["grad_output"])
def factors_kernel(
    grad_output: tl.tensor, share: tl.tensor, slopes: tl.tensor, factors: tl.tensor, unit: tl.tensor, rows: int,
    grad_stride: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program, for `row_factors`."""
    largest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = (start + tl.arange(0, BLOCK)).to(tl.int64)
        factor = tl.load(grad_output + row * grad_stride, row < rows, other=0.0)
        if share is not None:
            factor *= tl.load(share)
        tl.store(factors + row, factor, row < rows)
        if unit is not None:
            of_row = tl.load(slopes + LARGEST * tl.cast(rows, tl.int64) + row, row < rows, other=0.0)
            largest = tl.maximum(largest, tl.where(of_row == 0, 0.0, tl.abs(factor) * tl.maximum(of_row, 1e-6)))
    if unit is not None:
        step = tl.max(largest, 0) / FLOAT16_LARGEST
        tl.store(unit, tl.where(step > 1e-30, step, 1.0))


def row_factors(
    grad_output: Tensor, share: Tensor | None, slopes: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Each row's upstream gradient, share·grad_output, and for float16 the unit in which to hold the logits' gradient.

    In that unit no entry overflows under a scaled loss, and a small probability over a large batch does not vanish.
    """
    rows = slopes.shape[1]
    factors = slopes.new_empty(rows)
    unit = slopes.new_empty(1) if dtype == torch.float16 else None
    grad_stride = grad_output.stride(0) if grad_output.dim() else 0
    factors_kernel[(1,)](grad_output, share, slopes, factors, unit, rows, grad_stride, BLOCK=1024)
    return factors, unit


def count_spans(rows: int, classes: int) -> int:
    """Into how many spans to cut a row of a product, so that few rows fill the GPU too."""
    return max(min(-(-classes // BLOCK), PROGRAMS // max(rows, 1)), 1)


def _launch(product: Tensor, first_row: int, columns: int, span: Span, args: LossArgs, **buffers: Any) -> None:
    rows, stride = product.shape
    if not rows:
        return
    classes = columns // args.sub_centers
    unlabelled_kernel[rows, count_spans(rows, classes)](
        product,
        **buffers,
        target=args.target,
        first_row=first_row,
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


def sum_spans(product: Tensor, first_row: int, columns: int, span: Span, args: LossArgs, sums: Tensor) -> None:
    """Fills `count_spans` of the sums from the product's first `columns` columns. The bias is that of those columns."""
    unused = dict.fromkeys(("gradient", "slopes", "factors", "unit"))
    _launch(product, first_row, columns, span, args, sums=sums, **unused, HAS_LABELS=False)


def to_gradient(
    product: Tensor, first_row: int, columns: int, span: Span, args: LossArgs, gradient: Tensor, slopes: Tensor,
    factors: Tensor | None = None, unit: Tensor | None = None,
) -> None:  # fmt: skip
    """Fills `gradient`, which may be the product, in multiples of `unit` and with each row times its factor.

    With only their first three rows, the slopes give the labelled classes the gradient 0.
    """
    buffers = {"gradient": gradient, "sums": None, "slopes": slopes, "factors": factors, "unit": unit}
    _launch(product, first_row, columns, span, args, **buffers, HAS_LABELS=len(slopes) > LABEL_GRADIENTS.value)
    if args.sub_centers > 1:  # the kernel stops at the last class
        gradient[:, columns:] = 0


def merge(sums: Tensor) -> list[Tensor]:
    """The four sums over all the spans, each [B]. They serve a shard, whose labels are not joined here."""
    spans, count, rows = sums.shape
    merged = [sums.new_empty(rows) for _ in range(count)]
    if rows:
        merge_kernel[(rows,)](sums, *merged, spans, **warps(4))
    return merged


def join(sums: Tensor, x: Tensor, weight: Tensor, first_row: int, out: RowResults, args: LossArgs) -> Tensor:
    """Fills `out` from `first_row` on, and returns the slopes of x's rows."""
    slopes = new_slopes(x, args)
    all_weights = None
    if args.smoothing and args.class_weight is not None:
        all_weights = args.class_weight.sum(dtype=torch.float32)
    if args.kind in MARGIN_KINDS:
        weight = weight.contiguous()
    join_kernel[(x.shape[0],)](
        *(sums, slopes, x.contiguous(), weight, args.target, args.score, *out),
        first_row=first_row,
        spans=sums.shape[0],
        classes=weight.shape[0] // args.sub_centers,
        width=args.target.shape[1],
        ignore_index=args.ignore_index,
        features=x.shape[1],
        class_stride=weight.stride(0),
        feature_stride=weight.stride(1),
        all_weights=all_weights,
        **softmax_arguments(args),
        **margin_arguments(args),
        **target_arguments(args),
        KIND=args.kind,
        LABELS=label_lanes(args),
        **warps(4),
    )
    return slopes


def whole_span(x: Tensor, weight: Tensor, args: LossArgs) -> Span:
    """The span of all of a head's classes."""
    return Span(0, weight.shape[0] // args.sub_centers, args.target.shape[0], x.dtype)


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """What the row kernels do, in the three steps."""
    rows = product.shape[0]
    span = whole_span(x, weight, args)
    sums = out.losses.new_empty(count_spans(rows, span.all_classes), 4, rows)
    sum_spans(product, first_row, weight.shape[0], span, args, sums)
    slopes = join(sums, x, weight, first_row, out, args)
    if gradient:
        to_gradient(product, first_row, weight.shape[0], span, args, product, slopes)
