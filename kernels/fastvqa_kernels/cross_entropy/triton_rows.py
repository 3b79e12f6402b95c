"""The row kernels in Triton: one program for each row of the product, which ends holding the gradient.

A row's first tile stays in registers between the two passes, and only a LONG row has more. The labelled classes are
worked out apart, as short vectors, and stored last. Loads and stores are masked by the padded `stride` and not by
`classes`, which lets them be 16 bytes wide.
"""

import triton
import triton.language as tl

from .._core.triton_common import accumulate_softmax, normal, require, sincos
from .._core.triton_launch import kernel
from . import rows

MAX_MARGIN = tl.constexpr(rows.MAX_MARGIN)


@triton.jit
def row_labels(
    target: tl.tensor, score: tl.tensor, row: tl.tensor, width: int, classes: int, ignore_index: int, k: tl.tensor
) -> tuple:
    """A row's labels and scores. A class may be labelled more than once: `first` is its first place in the row."""
    at = row * width
    label = tl.load(target + at + k, k < width, other=0)
    labelled, in_range = (k < width) & (label != ignore_index), (label >= 0) & (label < classes)
    require(in_range | ~labelled, "target is out of range")
    labelled &= in_range
    scores = labelled.to(tl.float32)
    if score is not None:
        scores = tl.load(score + at + k, labelled, other=0.0).to(tl.float32)
    first, class_score = k, tl.zeros(k.shape, tl.float32)
    for j in range(width):
        same = labelled & (label == tl.load(target + at + j))
        first = tl.where(same, tl.minimum(first, j), first)
        class_score += tl.where(same, 1.0 if score is None else tl.load(score + at + j).to(tl.float32), 0.0)
    return tl.where(labelled, label, 0).to(tl.int32), labelled, scores, first, class_score


@triton.jit
def weighted_loss(nll: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """A score of 0 silences its label, even at a masked class."""
    return tl.sum(tl.where((scores == 0) & (tl.abs(nll) == float("inf")), 0.0, scores * nll), 0)


@triton.jit
def store_partials(
    partials: tl.tensor, row: tl.tensor, width: int, k: tl.tensor, d_scale: float, d_score: tl.tensor, d_margin: float
) -> None:
    partials += row * (1 + 2 * width)
    tl.store(partials, d_scale)
    tl.store(partials + 1 + k, d_score, k < width)
    tl.store(partials + 1 + width + k, d_margin, k < width)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """A series near 0, where the quotient would lose its digits."""
    q, e = x * x, tl.exp(-2 * tl.abs(x))
    series = ((((q * (62 / 2835) - 17 / 315) * q + 2 / 15) * q - 1 / 3) * q + 1) * x
    return tl.where(q < 0.0625, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def biased_logits(z: tl.tensor, bias: tl.tensor, softcap: float, column: tl.tensor, classes: int) -> tuple:
    """The logits of these products, which are −inf past the last class, and their slopes in the product."""
    slope = 1.0
    if bias is not None:
        z += tl.load(bias + column, column < classes, other=0.0).to(tl.float32)
    if softcap is not None:
        t = _tanh(z * (1 / softcap))
        z, slope = softcap * t, tl.where(column < classes, (1 - t) * (1 + t), 0.0)
    return tl.where(column < classes, z, -float("inf")), slope


@triton.jit
def linear_logits(
    product: tl.tensor, bias: tl.tensor, softcap: float, column: tl.tensor, classes: int, stride: int
) -> tuple:
    """`biased_logits` of some columns of a row in memory."""
    z = tl.load(product + column, column < stride, other=0.0).to(tl.float32)
    return biased_logits(z, bias, softcap, column, classes)


@triton.jit
def class_weights(class_weight: tl.tensor, column: tl.tensor, classes: int) -> tl.tensor:
    weights = (column < classes).to(tl.float32)
    if class_weight is not None:
        weights = tl.load(class_weight + column, column < classes, other=0.0).to(tl.float32)
    return weights


@triton.jit
def _weighted_sums(z: tl.tensor, class_weight: tl.tensor, column: tl.tensor, classes: int) -> tuple:
    weights = class_weights(class_weight, column, classes)
    return tl.sum(tl.where(column < classes, weights * z, 0.0), 0), tl.sum(weights, 0)


@triton.jit
def _softmax_gradient(
    z: tl.tensor, top: float, factor: float, floor: float, class_weight: tl.tensor, column: tl.tensor, classes: int
) -> tl.tensor:
    gradient = tl.exp(z - top) * factor
    if floor is not None:
        gradient -= floor * class_weights(class_weight, column, classes)
    return gradient


@triton.jit
def softmax_terms(
    top: float, total: float, z_sum: float, weight_sum: float, label_z: tl.tensor, label_weight: tl.tensor,
    labelled: tl.tensor, scores: tl.tensor, classes: int, smoothing: float, z_loss: float,
) -> tuple:  # fmt: skip
    """From a row's sums over all classes: its loss, each label's loss, the mass, and each label's own weight.

    The logits' gradient is mass·softmax, less the smoothing's even part, less own weight·score at the labels.
    """
    log_total = tl.log(total)
    hard_weight = label_weight if smoothing is None else (1 - smoothing) * label_weight
    nll = hard_weight * (top - label_z + log_total)
    mass = tl.sum(scores * hard_weight, 0)
    if smoothing is not None:
        nll += smoothing / classes * (weight_sum * top - z_sum + weight_sum * log_total)
        mass += tl.sum(scores, 0) * smoothing / classes * weight_sum
    nll = tl.where(labelled, nll, 0.0)
    loss = weighted_loss(nll, scores)
    if z_loss is not None:
        logsumexp = tl.where(tl.max(labelled.to(tl.float32), 0) > 0, top + log_total, 0.0)
        loss += z_loss * logsumexp * logsumexp
        mass += 2 * z_loss * logsumexp
    return loss, nll, mass, hard_weight


@kernel(aligned=["classes", "stride"], checked=True)
def softmax_loss_kernel(
    product: tl.tensor, target: tl.tensor, score: tl.tensor, losses: tl.tensor, counts: tl.tensor, partials: tl.tensor,
    first_row: int, classes: int, stride: int, width: int, ignore_index: tl.int64,
    bias: tl.tensor, class_weight: tl.tensor, smoothing: tl.tensor, softcap: tl.tensor, z_loss: tl.tensor,
    WEIGHTED_MEAN: tl.constexpr, GRADIENT: tl.constexpr, LONG: tl.constexpr, LABELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    product += tl.program_id(0).to(tl.int64) * stride
    row, k, lane = first_row + tl.program_id(0).to(tl.int64), tl.arange(0, LABELS), tl.arange(0, BLOCK)
    z, slope = linear_logits(product, bias, softcap, lane, classes, stride)
    label, labelled, scores, first, class_score = row_labels(target, score, row, width, classes, ignore_index, k)
    label_z, label_slope = linear_logits(product, bias, softcap, label, classes, stride)
    label_weight = tl.where(labelled, class_weights(class_weight, label, classes), 0.0)

    top, total = accumulate_softmax(-float("inf"), 0.0, z, 0)
    z_sum, weight_sum = _weighted_sums(z, class_weight, lane, classes)  # which only smoothing reads
    if LONG:
        for start in range(BLOCK, stride, BLOCK):
            tile, _tile_slope = linear_logits(product, bias, softcap, start + lane, classes, stride)
            top, total = accumulate_softmax(top, total, tile, 0)
            if smoothing is not None:
                of_z, of_weights = _weighted_sums(tile, class_weight, start + lane, classes)
                z_sum, weight_sum = z_sum + of_z, weight_sum + of_weights

    loss, nll, mass, hard_weight = softmax_terms(
        top, total, z_sum, weight_sum, label_z, label_weight, labelled, scores, classes, smoothing, z_loss
    )
    floor = None if smoothing is None else tl.sum(scores, 0) * smoothing / classes
    tl.store(losses + row, loss)
    tl.store(counts + row, tl.sum(label_weight, 0) if WEIGHTED_MEAN else tl.max(labelled.to(tl.float32), 0))
    store_partials(partials, row, width, k, 0.0, nll, 0.0)

    if GRADIENT:
        factor = mass / total
        tl.debug_barrier()  # every thread has read the labels' logits
        if LONG:
            for back in range(BLOCK, stride, BLOCK):  # backwards, so that what was read last is still cached
                column = (stride - 1) // BLOCK * BLOCK + BLOCK - back + lane
                tile, tile_slope = linear_logits(product, bias, softcap, column, classes, stride)
                d_tile = _softmax_gradient(tile, top, factor, floor, class_weight, column, classes)
                tl.store(product + column, d_tile * tile_slope, column < stride)
        d_z = _softmax_gradient(z, top, factor, floor, class_weight, lane, classes)
        tl.store(product + lane, d_z * slope, lane < stride)
        d_label = _softmax_gradient(label_z, top, factor, floor, class_weight, label, classes)
        tl.debug_barrier()
        tl.store(product + label, (d_label - hard_weight * class_score) * label_slope, labelled & (first == k))


@triton.jit
def sigmoid(z: tl.tensor) -> tuple:
    """σ(z), and log(1 + exp(−|z|)) as the series of 2·atanh(s), which keeps the digits of a small one."""
    e = tl.exp(-tl.abs(z))
    s = e / (2 + e)
    q = s * s
    series = (((((q * (2 / 13) + 2 / 11) * q + 2 / 9) * q + 2 / 7) * q + 2 / 5) * q + 2 / 3) * q + 2
    return tl.where(z > 0, 1.0, e) / (1 + e), s * series


@triton.jit
def binary_terms(z: tl.tensor, pos_weight: tl.tensor, labelled: tl.tensor, class_score: tl.tensor) -> tuple:
    """What a unit of each label's score adds to the loss, and the loss's gradient in the label's logit.

    The first is pos_weight·softplus(−z) − softplus(z), and comes as a part that is linear in z and a remainder.
    """
    probability, logarithm = sigmoid(z)
    complement, _same_logarithm = sigmoid(-z)
    slope = tl.where(z > 0, 1.0, pos_weight)
    linear = tl.where(labelled & (slope != 0), -slope * z, 0.0)
    remainder = tl.where(labelled, (pos_weight - 1) * logarithm, 0.0)
    return linear, remainder, (1 - class_score) * probability - pos_weight * class_score * complement


@kernel(aligned=["classes", "stride"], checked=True)
def binary_loss_kernel(
    product: tl.tensor, target: tl.tensor, score: tl.tensor, losses: tl.tensor, counts: tl.tensor, partials: tl.tensor,
    first_row: int, classes: int, stride: int, width: int, ignore_index: tl.int64,
    bias: tl.tensor, pos_weight: tl.tensor, GRADIENT: tl.constexpr, LABELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    product += tl.program_id(0).to(tl.int64) * stride
    row, k = first_row + tl.program_id(0).to(tl.int64), tl.arange(0, LABELS)
    label, labelled, scores, first, class_score = row_labels(target, score, row, width, classes, ignore_index, k)
    label_z, _label_slope = linear_logits(product, bias, None, label, classes, stride)
    tl.debug_barrier()  # every thread has read the labels' logits

    # softplus(z) is max(z, 0) plus a remainder. They are summed apart, since the labels' terms cancel the first.
    positive, remainder = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, stride, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z, _slope = linear_logits(product, bias, None, column, classes, stride)
        probability, logarithm = sigmoid(z)
        positive += tl.where(z > 0, z, 0.0)
        remainder += logarithm
        if GRADIENT:
            tl.store(product + column, probability, column < stride)

    label_weight = class_weights(pos_weight, label, classes)
    label_linear, label_remainder, d_label = binary_terms(label_z, label_weight, labelled, class_score)
    linear = tl.sum(positive, 0) + weighted_loss(label_linear, scores)
    tl.store(losses + row, linear + (tl.sum(remainder, 0) + tl.sum(scores * label_remainder, 0)))
    tl.store(counts + row, 1.0)
    store_partials(partials, row, width, k, 0.0, label_linear + label_remainder, 0.0)
    if GRADIENT:
        tl.debug_barrier()
        tl.store(product + label, d_label, labelled & (first == k))


@triton.jit
def apply_margin(cosine: tl.tensor, margin: tl.tensor, KIND: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """The cosine with its margin, and that value's slopes in the cosine and in the margin."""
    if KIND == "none":
        value, d_cosine, d_margin = cosine, 1.0, 0.0
    elif KIND == "cos":
        value, d_cosine, d_margin = cosine - margin, 1.0, -1.0
    else:
        sin_m, cos_m = sincos(margin, FAST)
        square = (1 - cosine) * (1 + cosine)
        past_pi, inverse = cosine <= -cos_m, tl.where(square > 1e-12, tl.rsqrt(tl.maximum(square, 1e-12)), 0.0)
        sine = square * inverse
        value = tl.where(past_pi, cosine - margin * sin_m, cosine * cos_m - sine * sin_m)
        d_cosine = tl.where(past_pi, 1.0, cos_m + cosine * inverse * sin_m)
        d_margin = -tl.where(past_pi, sin_m + margin * cos_m, cosine * sin_m + sine * cos_m)
    return value, d_cosine, d_margin


@triton.jit
def require_radians(margin: tl.tensor) -> None:
    require(~(tl.abs(margin) > MAX_MARGIN), "a margin is above pi: margins are in radians, not degrees")


@triton.jit
def _nearest_center(product: tl.tensor, column: tl.tensor, live: tl.tensor, CENTERS: tl.constexpr) -> tuple:
    """Each class's largest cosine, and which of its sub-centres has it."""
    cosine, center = tl.load(product + column * CENTERS, live, other=0.0).to(tl.float32), tl.zeros_like(column)
    for j in tl.static_range(1, CENTERS):
        other = tl.load(product + column * CENTERS + j, live, other=0.0).to(tl.float32)
        nearer = (other > cosine) | (other != other)
        cosine, center = tl.where(nearer, other, cosine), tl.where(nearer, j, center)
    return cosine, center


@triton.jit
def exact_products(
    x: tl.tensor, rows: tl.tensor, column_stride: int, features: int, live: tl.tensor, STEP: tl.constexpr
) -> tuple:
    """x·w, x·x and w·w in float32, for a row x and each row w of the weight that `rows` points at."""
    xw = tl.zeros(live.shape, tl.float32)
    xx = 0.0
    ww = tl.zeros(live.shape, tl.float32)
    for start in range(0, features, STEP):
        i = start + tl.arange(0, STEP)
        at = rows[:, None] + i[None, :].to(tl.int64) * column_stride
        left = tl.load(x + i, i < features, other=0.0).to(tl.float32)
        right = tl.load(at, live[:, None] & (i < features)[None, :], other=0.0).to(tl.float32)
        xw += tl.sum(left[None, :] * right, 1)
        xx += tl.sum(left * left, 0)
        ww += tl.sum(right * right, 1)
    return xw, xx, ww


@triton.jit
def exact_nearest_center(
    x: tl.tensor, weight: tl.tensor, features: int, label: tl.tensor, labelled: tl.tensor, CENTERS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:  # fmt: skip
    """As `_nearest_center`, from the product's factors. Near 1, a half-precision cosine has lost the angle."""
    cosine, center = tl.zeros(label.shape, tl.float32), tl.zeros_like(label)
    for j in tl.static_range(CENTERS):
        rows = weight + (label.to(tl.int64) * CENTERS + j) * features
        xw, xx, ww = exact_products(x, rows, 1, features, labelled, STEP)
        other = xw / tl.sqrt_rn(tl.where(xx * ww == 0, 1.0, xx * ww))  # rounding has moved the lengths off 1
        nearer = (other > cosine) | (other != other) | (j == 0)
        cosine, center = tl.where(nearer, other, cosine), tl.where(nearer, j, center)
    return cosine, center


@triton.jit
def store_at_center(
    product: tl.tensor, column: tl.tensor, live: tl.tensor, value: tl.tensor, center: tl.tensor, CENTERS: tl.constexpr
) -> None:
    for j in tl.static_range(CENTERS):
        tl.store(product + column * CENTERS + j, tl.where(center == j, value, 0.0), live)


@triton.jit
def class_margins(
    table: tl.tensor, fixed_margin: float, seed: tl.tensor, noise_std: float, row: tl.tensor, column: tl.tensor,
    classes: int, CHECK: tl.constexpr, FAST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    margin = tl.zeros(column.shape, tl.float32) + fixed_margin
    if table is not None:
        margin = tl.load(table + column, column < classes, other=0.0).to(tl.float32)
        if CHECK:
            require_radians(tl.max(tl.abs(margin), 0))
    if seed is not None:
        margin += noise_std * normal(tl.load(seed), row, column, FAST)
    return margin


@triton.jit
def checked_group(group: tl.tensor, row: tl.tensor, groups: int) -> tl.tensor:
    """The row's group, which is asserted to be in range, and is put there."""
    index = tl.load(group + row)
    require((index >= 0) & (index < groups), "group is out of range")
    return tl.minimum(tl.maximum(index, 0), groups - 1)


@triton.jit
def target_margins(
    table: tl.tensor, fixed_margin: float, row: tl.tensor, width: int, k: tl.tensor, first: tl.tensor,
    labelled: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The target margin of each of a row's labels. A class's first label decides."""
    margin = tl.zeros(k.shape, tl.float32) + fixed_margin
    if table is not None:
        require_radians(tl.load(table + row * width + k, labelled, other=0.0).to(tl.float32))
        margin = tl.load(table + row * width + first, labelled, other=0.0).to(tl.float32)
    return margin


@triton.jit
def margin_logits(
    product: tl.tensor, margin: tl.tensor, scale: float, column: tl.tensor, classes: int, extent: int,
    KIND: tl.constexpr, CENTERS: tl.constexpr, FAST: tl.constexpr,
) -> tuple:  # fmt: skip
    """The logits, their slopes in the cosine and in the scale, and the sub-centres. A cosine of −inf hides a class."""
    cosine, center = _nearest_center(product, column, column < extent, CENTERS)
    shown = (column < classes) & (cosine != -float("inf"))
    value, d_cosine, _d_margin = apply_margin(tl.where(shown, cosine, 0.0), margin, KIND, FAST)
    return tl.where(shown, scale * value, -float("inf")), scale * d_cosine, value, center


@kernel(aligned=["classes", "stride", "features"], checked=True)
def margin_loss_kernel(
    product: tl.tensor, target: tl.tensor, score: tl.tensor, losses: tl.tensor, counts: tl.tensor, partials: tl.tensor,
    first_row: int, classes: int, stride: int, width: int, ignore_index: tl.int64,
    class_margin: tl.tensor, fixed_class_margin: float, group: tl.tensor, groups: int, seed: tl.tensor,
    noise_std: float, target_margin: tl.tensor, fixed_target_margin: float, blend: tl.tensor, fixed_blend: float,
    scale: tl.tensor, fixed_scale: float, x: tl.tensor, weight: tl.tensor, features: int,
    KIND: tl.constexpr, CLASS_KIND: tl.constexpr, CENTERS: tl.constexpr, GRADIENT: tl.constexpr, LONG: tl.constexpr,
    LABELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The hardware's sine, cosine and logarithm err far less than a half-precision cosine does.
    FAST: tl.constexpr = product.dtype.element_ty != tl.float32
    product += tl.program_id(0).to(tl.int64) * stride
    row, k, lane = first_row + tl.program_id(0).to(tl.int64), tl.arange(0, LABELS), tl.arange(0, BLOCK)
    extent = stride if CENTERS == 1 else classes
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    if group is not None:
        class_margin += checked_group(group, row, groups) * classes

    # The labelled classes have margins of their own. They enter the softmax here, and are hidden from the tiles.
    label, labelled, scores, first, class_score = row_labels(target, score, row, width, classes, ignore_index, k)
    leading, share = labelled & (first == k), fixed_blend if blend is None else tl.load(blend).to(tl.float32)
    aim = target_margins(target_margin, fixed_target_margin, row, width, k, first, labelled)
    label_margin = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, label, classes, False, FAST)
    if FAST:
        x += tl.program_id(0).to(tl.int64) * features
        STEP: tl.constexpr = (BLOCK + LABELS - 1) // LABELS
        label_cosine, label_center = exact_nearest_center(x, weight, features, label, labelled, CENTERS, STEP)
    else:
        label_cosine, label_center = _nearest_center(product, label, labelled, CENTERS)
    label_value, by_cosine, by_margin = apply_margin(
        label_cosine, (1 - share) * label_margin + share * aim, KIND, False
    )
    top, total = accumulate_softmax(-float("inf"), 0.0, tl.where(leading, s * label_value, -float("inf")), 0)
    tl.debug_barrier()
    for j in tl.static_range(CENTERS):
        tl.store(product + label * CENTERS + j, tl.full([LABELS], -float("inf"), tl.float32), leading)
    tl.debug_barrier()

    margin = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, lane, classes, True, FAST)
    z, slope, value, center = margin_logits(product, margin, s, lane, classes, extent, CLASS_KIND, CENTERS, FAST)
    top, total = accumulate_softmax(top, total, z, 0)
    if LONG:
        for start in range(BLOCK, extent, BLOCK):
            column = start + lane
            m = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, column, classes, True, FAST)
            tile = margin_logits(product, m, s, column, classes, extent, CLASS_KIND, CENTERS, FAST)[0]
            top, total = accumulate_softmax(top, total, tile, 0)
    nll = tl.where(labelled, top - s * label_value + tl.log(total), 0.0)
    tl.store(losses + row, weighted_loss(nll, scores))
    tl.store(counts + row, tl.max(labelled.to(tl.float32), 0))

    factor = tl.sum(scores, 0) / total
    d_label = tl.where(leading, tl.exp(s * label_value - top) * factor - class_score, 0.0)
    d_scale = tl.sum(d_label * label_value, 0)
    if GRADIENT:
        d_z = tl.exp(z - top) * factor
        store_at_center(product, lane, lane < extent, d_z * slope, center, CENTERS)
        if scale is not None:
            d_scale += tl.sum(d_z * value, 0)
        if LONG:
            for back in range(BLOCK, extent, BLOCK):  # backwards, so that what was read last is still cached
                column = (extent - 1) // BLOCK * BLOCK + BLOCK - back + lane
                m = class_margins(class_margin, fixed_class_margin, seed, noise_std, row, column, classes, False, FAST)
                tile, by_tile, shifted, nearest = margin_logits(
                    product, m, s, column, classes, extent, CLASS_KIND, CENTERS, FAST
                )
                d_tile = tl.exp(tile - top) * factor
                store_at_center(product, column, column < extent, d_tile * by_tile, nearest, CENTERS)
                if scale is not None:
                    d_scale += tl.sum(d_tile * shifted, 0)
        if CENTERS > 1:  # the tiles stop at the last class, before the row's padding
            padding = classes * CENTERS + tl.arange(0, 16)
            tl.store(product + padding, tl.zeros([16], tl.float32), padding < stride)
        tl.debug_barrier()
        store_at_center(product, label, leading, d_label * s * by_cosine, label_center, CENTERS)
    store_partials(partials, row, width, k, d_scale, nll, d_label * s * by_margin * share)
