"""The row kernels in Triton: one program turns one row of x @ weight.T into its loss, and then into its gradient.

A program goes through its row twice, in tiles of BLOCK classes: once for the softmax's sums, and once to overwrite it
with the gradient. The first tile stays in registers between the two, and only a LONG row has more. The labelled classes
are worked out apart, in short vectors with one lane for each label, and are stored last. Loads and stores are masked
by the padded `stride` and not by `classes`, which lets them be 16 bytes wide.

All three kernels begin with these arguments. The others are fields of `LossArgs`, and None leaves one out of the build.

- product: some consecutive rows of x @ weight.T, each padded to `stride`. They begin at `first_row` of the batch.
- target, score: the whole batch's labels, [B, labels_per_row].
- losses, counts, partials: the whole batch's `RowResults`.
- GRADIENT: whether to write the gradient. LABELS: the lanes of the labels' vectors.
"""

import triton
import triton.language as tl

from .._core.triton_common import accumulate_softmax
from .._core.triton_launch import kernel
from .triton_margins import (
    apply_margin,
    checked_group,
    class_margins,
    exact_nearest_center,
    margin_logits,
    nearest_center,
    store_at_center,
    target_margins,
)
from .triton_terms import (
    binary_terms,
    class_weights,
    linear_logits,
    row_labels,
    sigmoid,
    softmax_terms,
    store_partials,
    weighted_loss,
)


@triton.jit
def _smoothing_sums(logits: tl.tensor, class_weight: tl.tensor, column: tl.tensor, classes: int) -> tuple:
    """Return Σ class weight·logit and Σ class weight over a tile."""
    weights = class_weights(class_weight, column, classes)
    return tl.sum(tl.where(column < classes, weights * logits, 0.0), 0), tl.sum(weights, 0)


@triton.jit
def _softmax_gradient(
    logits: tl.tensor,
    max_logit: float,
    factor: float,
    uniform: float,
    class_weight: tl.tensor,
    column: tl.tensor,
    classes: int,
) -> tl.tensor:
    """Return the gradient of these logits, without the labels' own term. `uniform` is smoothing's part, or None."""
    gradient = tl.exp(logits - max_logit) * factor
    if uniform is not None:
        gradient -= uniform * class_weights(class_weight, column, classes)
    return gradient


@kernel(aligned=["classes", "stride"], checked=True)
def softmax_loss_kernel(
    product: tl.tensor,
    target: tl.tensor,
    score: tl.tensor,
    losses: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    first_row: int,
    classes: int,
    stride: int,
    labels_per_row: int,
    ignore_index: tl.int64,
    bias: tl.tensor,
    class_weight: tl.tensor,
    smoothing: tl.tensor,  # these three are numbers, or None
    softcap: tl.tensor,
    z_loss: tl.tensor,
    WEIGHTED_MEAN: tl.constexpr,
    GRADIENT: tl.constexpr,
    LONG: tl.constexpr,
    LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one row's cross-entropy, and with GRADIENT overwrite the row with its gradient."""
    product += tl.program_id(0).to(tl.int64) * stride
    row = first_row + tl.program_id(0).to(tl.int64)
    slot = tl.arange(0, LABELS)
    lane = tl.arange(0, BLOCK)
    logits, slope = linear_logits(product, bias, softcap, lane, classes, stride)
    label, labelled, scores, first_slot, class_score = row_labels(
        target, score, row, labels_per_row, classes, ignore_index, slot
    )
    label_logit, label_slope = linear_logits(product, bias, softcap, label, classes, stride)
    label_weight = tl.where(labelled, class_weights(class_weight, label, classes), 0.0)

    # First pass: the sums over all classes.
    max_logit, total = accumulate_softmax(-float("inf"), 0.0, logits, 0)
    logit_sum, weight_sum = _smoothing_sums(logits, class_weight, lane, classes)
    if LONG:
        for start in range(BLOCK, stride, BLOCK):
            tile, _tile_slope = linear_logits(product, bias, softcap, start + lane, classes, stride)
            max_logit, total = accumulate_softmax(max_logit, total, tile, 0)
            if smoothing is not None:
                tile_logit_sum, tile_weight_sum = _smoothing_sums(tile, class_weight, start + lane, classes)
                logit_sum += tile_logit_sum
                weight_sum += tile_weight_sum

    loss, nll, mass, hard_weight = softmax_terms(
        max_logit, total, logit_sum, weight_sum, label_logit, label_weight, labelled, scores, classes, smoothing, z_loss
    )
    uniform = None if smoothing is None else tl.sum(scores, 0) * smoothing / classes
    tl.store(losses + row, loss)
    count = tl.sum(label_weight, 0) if WEIGHTED_MEAN else tl.max(labelled.to(tl.float32), 0)
    tl.store(counts + row, count)
    store_partials(partials, row, labels_per_row, slot, d_scale=0.0, d_score=nll, d_margin=0.0)

    # Second pass: the gradient.
    if GRADIENT:
        factor = mass / total
        tl.debug_barrier()  # every thread has read the labels' logits
        if LONG:
            for back in range(BLOCK, stride, BLOCK):  # from the last tile on, since what was read last is still cached
                column = (stride - 1) // BLOCK * BLOCK + BLOCK - back + lane
                tile, tile_slope = linear_logits(product, bias, softcap, column, classes, stride)
                d_tile = _softmax_gradient(tile, max_logit, factor, uniform, class_weight, column, classes)
                tl.store(product + column, d_tile * tile_slope, column < stride)
        d_logits = _softmax_gradient(logits, max_logit, factor, uniform, class_weight, lane, classes)
        tl.store(product + lane, d_logits * slope, lane < stride)
        d_label = _softmax_gradient(label_logit, max_logit, factor, uniform, class_weight, label, classes)
        tl.debug_barrier()  # the labels' gradients must overwrite what the tiles stored there
        tl.store(product + label, (d_label - hard_weight * class_score) * label_slope, labelled & (first_slot == slot))


@kernel(aligned=["classes", "stride"], checked=True)
def binary_loss_kernel(
    product: tl.tensor,
    target: tl.tensor,
    score: tl.tensor,
    losses: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    first_row: int,
    classes: int,
    stride: int,
    labels_per_row: int,
    ignore_index: tl.int64,
    bias: tl.tensor,
    pos_weight: tl.tensor,
    GRADIENT: tl.constexpr,
    LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one row's binary cross-entropy, and with GRADIENT overwrite the row with its gradient, in one pass."""
    product += tl.program_id(0).to(tl.int64) * stride
    row = first_row + tl.program_id(0).to(tl.int64)
    slot = tl.arange(0, LABELS)
    label, labelled, scores, first_slot, class_score = row_labels(
        target, score, row, labels_per_row, classes, ignore_index, slot
    )
    label_logit, _label_slope = linear_logits(product, bias, None, label, classes, stride)
    tl.debug_barrier()  # every thread has read the labels' logits

    # Every class adds softplus(z), which is max(z, 0) plus a remainder. The two are summed apart, since the labels'
    # terms cancel the first.
    positive = tl.zeros([BLOCK], tl.float32)
    remainder = tl.zeros([BLOCK], tl.float32)
    for start in range(0, stride, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logits, _slope = linear_logits(product, bias, None, column, classes, stride)
        probability, logarithm = sigmoid(logits)
        positive += tl.where(logits > 0, logits, 0.0)
        remainder += logarithm
        if GRADIENT:
            tl.store(product + column, probability, column < stride)

    label_weight = class_weights(pos_weight, label, classes)
    label_linear, label_remainder, d_label = binary_terms(label_logit, label_weight, labelled, class_score)
    linear = tl.sum(positive, 0) + weighted_loss(label_linear, scores)
    tl.store(losses + row, linear + (tl.sum(remainder, 0) + tl.sum(scores * label_remainder, 0)))
    tl.store(counts + row, 1.0)
    d_score = label_linear + label_remainder
    store_partials(partials, row, labels_per_row, slot, d_scale=0.0, d_score=d_score, d_margin=0.0)
    if GRADIENT:
        tl.debug_barrier()  # the labels' gradients must overwrite what the tiles stored there
        tl.store(product + label, d_label, labelled & (first_slot == slot))


@kernel(aligned=["classes", "stride", "features"], checked=True)
def margin_loss_kernel(  # noqa: C901 (its branches are on constants, and each build has few of them)
    product: tl.tensor,
    target: tl.tensor,
    score: tl.tensor,
    losses: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    first_row: int,
    classes: int,
    stride: int,
    labels_per_row: int,
    ignore_index: tl.int64,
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
    x: tl.tensor,  # the product's two factors, contiguous, with `features` columns
    weight: tl.tensor,
    features: int,
    KIND: tl.constexpr,  # the labels' kind of margin: "arc" or "cos"
    CLASS_KIND: tl.constexpr,  # that of the other classes: the same, or "none"
    CENTERS: tl.constexpr,  # the columns of each class, of which the largest counts
    GRADIENT: tl.constexpr,
    LONG: tl.constexpr,
    LABELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the margin loss of one row of cosines, and with GRADIENT overwrite the row with its gradient."""
    # The GPU's approximate sine, cosine and logarithm err far less than a half-precision cosine does.
    HALF: tl.constexpr = product.dtype.element_ty != tl.float32
    product += tl.program_id(0).to(tl.int64) * stride
    row = first_row + tl.program_id(0).to(tl.int64)
    slot = tl.arange(0, LABELS)
    lane = tl.arange(0, BLOCK)
    extent = stride if CENTERS == 1 else classes  # the classes that loads and stores may touch
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    if group is not None:
        class_margin += checked_group(group, row, groups) * classes

    # The labelled classes have margins of their own. They enter the softmax here, and are hidden from the tiles.
    label, labelled, scores, first_slot, class_score = row_labels(
        target, score, row, labels_per_row, classes, ignore_index, slot
    )
    is_first = labelled & (first_slot == slot)  # so that a class that is labelled twice counts once
    fraction = fixed_blend if blend is None else tl.load(blend).to(tl.float32)
    of_target = target_margins(target_margin, fixed_target_margin, row, labels_per_row, slot, first_slot, labelled)
    of_class = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, label, classes, False, HALF)
    if HALF:
        x += tl.program_id(0).to(tl.int64) * features
        STEP: tl.constexpr = (BLOCK + LABELS - 1) // LABELS
        label_cosine, label_center = exact_nearest_center(x, weight, features, label, labelled, CENTERS, STEP)
    else:
        label_cosine, label_center = nearest_center(product, label, labelled, CENTERS)
    label_margin = (1 - fraction) * of_class + fraction * of_target
    label_value, by_cosine, by_margin = apply_margin(label_cosine, label_margin, KIND, FAST=False)
    distinct_logits = tl.where(is_first, logit_scale * label_value, -float("inf"))
    max_logit, total = accumulate_softmax(-float("inf"), 0.0, distinct_logits, 0)
    tl.debug_barrier()  # every thread has read the labels' cosines
    for j in tl.static_range(CENTERS):
        tl.store(product + label * CENTERS + j, tl.full([LABELS], -float("inf"), tl.float32), is_first)
    tl.debug_barrier()  # they are hidden before any tile is read

    # First pass: the sums over the other classes.
    margin = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, lane, classes, True, HALF)
    logits, slope, by_scale, center = margin_logits(
        product, margin, logit_scale, lane, classes, extent, CLASS_KIND, CENTERS, HALF
    )
    max_logit, total = accumulate_softmax(max_logit, total, logits, 0)
    if LONG:
        for start in range(BLOCK, extent, BLOCK):
            column = start + lane
            tile_margin = class_margins(
                class_margin, fixed_class_margin, seed, noise_std, row, column, classes, True, HALF
            )
            tile, _slope, _by_scale, _center = margin_logits(
                product, tile_margin, logit_scale, column, classes, extent, CLASS_KIND, CENTERS, HALF
            )
            max_logit, total = accumulate_softmax(max_logit, total, tile, 0)
    nll = tl.where(labelled, max_logit - logit_scale * label_value + tl.log(total), 0.0)
    tl.store(losses + row, weighted_loss(nll, scores))
    tl.store(counts + row, tl.max(labelled.to(tl.float32), 0))

    # Second pass: the gradient.
    factor = tl.sum(scores, 0) / total
    d_label = tl.where(is_first, tl.exp(logit_scale * label_value - max_logit) * factor - class_score, 0.0)
    d_scale = tl.sum(d_label * label_value, 0)
    if GRADIENT:
        d_logits = tl.exp(logits - max_logit) * factor
        store_at_center(product, lane, lane < extent, d_logits * slope, center, CENTERS)
        if scale is not None:
            d_scale += tl.sum(d_logits * by_scale, 0)
        if LONG:
            for back in range(BLOCK, extent, BLOCK):  # from the last tile on, since what was read last is still cached
                column = (extent - 1) // BLOCK * BLOCK + BLOCK - back + lane
                tile_margin = class_margins(
                    class_margin, fixed_class_margin, seed, noise_std, row, column, classes, False, HALF
                )
                tile, tile_slope, tile_by_scale, tile_center = margin_logits(
                    product, tile_margin, logit_scale, column, classes, extent, CLASS_KIND, CENTERS, HALF
                )
                d_tile = tl.exp(tile - max_logit) * factor
                store_at_center(product, column, column < extent, d_tile * tile_slope, tile_center, CENTERS)
                if scale is not None:
                    d_scale += tl.sum(d_tile * tile_by_scale, 0)
        if CENTERS > 1:  # the tiles stop at the last class, before the row's padding
            padding = classes * CENTERS + tl.arange(0, 16)
            tl.store(product + padding, tl.zeros([16], tl.float32), padding < stride)
        tl.debug_barrier()  # the labels' gradients must overwrite what the tiles stored there
        store_at_center(product, label, is_first, d_label * logit_scale * by_cosine, label_center, CENTERS)
    d_margin = d_label * logit_scale * by_margin * fraction
    store_partials(partials, row, labels_per_row, slot, d_scale=d_scale, d_score=nll, d_margin=d_margin)
