"""Triton device functions for the labels, the logits and the loss of a linear head's row.

The kernels of triton_rows.py and triton_spans.py share them. A row's labels are held as short vectors, with one lane
for each of its K labels. `slot` numbers those lanes, and `labels_per_row` is K. `column` is a vector of classes, some
of which may lie past the last one. An option that is None is left out of the build.
"""

import triton
import triton.language as tl

from .._core.triton_common import require


@triton.jit
def row_labels(
    target: tl.tensor,
    score: tl.tensor,
    row: tl.tensor,
    labels_per_row: int,
    classes: int,
    ignore_index: int,
    slot: tl.tensor,
) -> tuple:
    """Load and check a row's labels. A class may be labelled more than once.

    Returns:
        Five vectors: each slot's class, or 0; whether it holds a label; its score, or 0; the first slot that holds
        the same class; and the sum of the scores of that class.
    """
    offset = row * labels_per_row
    label = tl.load(target + offset + slot, slot < labels_per_row, other=0)
    labelled = (slot < labels_per_row) & (label != ignore_index)
    in_range = (label >= 0) & (label < classes)
    require(in_range | ~labelled, "target is out of range")
    labelled &= in_range
    scores = labelled.to(tl.float32)
    if score is not None:
        scores = tl.load(score + offset + slot, labelled, other=0.0).to(tl.float32)
    first_slot = slot
    class_score = tl.zeros(slot.shape, tl.float32)
    for other in range(labels_per_row):
        same_class = labelled & (label == tl.load(target + offset + other))
        first_slot = tl.where(same_class, tl.minimum(first_slot, other), first_slot)
        other_score = 1.0 if score is None else tl.load(score + offset + other).to(tl.float32)
        class_score += tl.where(same_class, other_score, 0.0)
    return tl.where(labelled, label, 0).to(tl.int32), labelled, scores, first_slot, class_score


@triton.jit
def weighted_loss(nll: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """Return Σ score·nll. A label with a score of 0 adds nothing, even if its class has a logit of −inf."""
    return tl.sum(tl.where((scores == 0) & (tl.abs(nll) == float("inf")), 0.0, scores * nll), 0)


@triton.jit
def store_partials(
    partials: tl.tensor,
    row: tl.tensor,
    labels_per_row: int,
    slot: tl.tensor,
    d_scale: float,
    d_score: tl.tensor,
    d_margin: float,
) -> None:
    """Store a row of `RowResults.partials`: its loss's derivatives by the scale, its scores and its target margins."""
    partials += row * (1 + 2 * labels_per_row)
    tl.store(partials, d_scale)
    tl.store(partials + 1 + slot, d_score, slot < labels_per_row)
    tl.store(partials + 1 + labels_per_row + slot, d_margin, slot < labels_per_row)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh x. Near 0 it uses the Taylor series, since the quotient of exponentials would lose its digits."""
    q = x * x
    e = tl.exp(-2 * tl.abs(x))
    series = ((((q * (62 / 2835) - 17 / 315) * q + 2 / 15) * q - 1 / 3) * q + 1) * x
    return tl.where(q < 0.0625, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))


@triton.jit
def biased_logits(products: tl.tensor, bias: tl.tensor, softcap: float, column: tl.tensor, classes: int) -> tuple:
    """Return the logits of these products, which are −inf past the last class, and their derivatives by them."""
    logits = products
    slope = 1.0
    if bias is not None:
        logits += tl.load(bias + column, column < classes, other=0.0).to(tl.float32)
    if softcap is not None:
        tanh = _tanh(logits * (1 / softcap))
        logits = softcap * tanh
        slope = tl.where(column < classes, (1 - tanh) * (1 + tanh), 0.0)
    return tl.where(column < classes, logits, -float("inf")), slope


@triton.jit
def linear_logits(
    product: tl.tensor, bias: tl.tensor, softcap: float, column: tl.tensor, classes: int, stride: int
) -> tuple:
    """Load some columns of the row at `product`, whose padded length is `stride`, and return their `biased_logits`."""
    products = tl.load(product + column, column < stride, other=0.0).to(tl.float32)
    return biased_logits(products, bias, softcap, column, classes)


@triton.jit
def class_weights(class_weight: tl.tensor, column: tl.tensor, classes: int) -> tl.tensor:
    """Return these classes' weights: 1 if `class_weight` is None, and 0 past the last class."""
    weights = (column < classes).to(tl.float32)
    if class_weight is not None:
        weights = tl.load(class_weight + column, column < classes, other=0.0).to(tl.float32)
    return weights


@triton.jit
def softmax_terms(
    max_logit: float,
    total: float,  # Σ exp(logit − max_logit) over all classes
    logit_sum: float,  # Σ class weight·logit, for label smoothing
    weight_sum: float,  # Σ class weight, for label smoothing
    label_logit: tl.tensor,
    label_weight: tl.tensor,  # each label's class weight
    labelled: tl.tensor,
    scores: tl.tensor,
    classes: int,
    smoothing: float,
    z_loss: float,
) -> tuple:
    """Finish a row's cross-entropy from its sums over all classes.

    Returns:
        The row's loss, each label's loss before its score, the mass, and each label's hard weight: the part of its
        class weight that smoothing leaves it. The logits' gradient is mass·softmax, less the smoothing's uniform
        part, and at each label less its hard weight times its score.
    """
    log_total = tl.log(total)
    hard_weight = label_weight if smoothing is None else (1 - smoothing) * label_weight
    nll = hard_weight * (max_logit - label_logit + log_total)
    mass = tl.sum(scores * hard_weight, 0)
    if smoothing is not None:
        nll += smoothing / classes * (weight_sum * max_logit - logit_sum + weight_sum * log_total)
        mass += tl.sum(scores, 0) * smoothing / classes * weight_sum
    nll = tl.where(labelled, nll, 0.0)
    loss = weighted_loss(nll, scores)
    if z_loss is not None:
        has_label = tl.max(labelled.to(tl.float32), 0) > 0
        logsumexp = tl.where(has_label, max_logit + log_total, 0.0)
        loss += z_loss * logsumexp * logsumexp
        mass += 2 * z_loss * logsumexp
    return loss, nll, mass, hard_weight


@triton.jit
def sigmoid(z: tl.tensor) -> tuple:
    """Return σ(z), and log(1 + exp(−|z|)), which is softplus(z) − max(z, 0).

    The logarithm is the series of 2·atanh(s), which keeps the digits of a small one.
    """
    e = tl.exp(-tl.abs(z))
    s = e / (2 + e)
    q = s * s
    series = (((((q * (2 / 13) + 2 / 11) * q + 2 / 9) * q + 2 / 7) * q + 2 / 5) * q + 2 / 3) * q + 2
    return tl.where(z > 0, 1.0, e) / (1 + e), s * series


@triton.jit
def binary_terms(z: tl.tensor, pos_weight: tl.tensor, labelled: tl.tensor, class_score: tl.tensor) -> tuple:
    """Return the labels' part in the binary loss, given their logits z.

    Every class adds softplus(z) to the loss, and a label adds its score times pos_weight·softplus(−z) − softplus(z).

    Returns:
        That second term as a part that is linear in z and a remainder, and the loss's derivative by z.
    """
    probability, logarithm = sigmoid(z)
    complement, _same_logarithm = sigmoid(-z)
    slope = tl.where(z > 0, 1.0, pos_weight)
    linear = tl.where(labelled & (slope != 0), -slope * z, 0.0)
    remainder = tl.where(labelled, (pos_weight - 1) * logarithm, 0.0)
    return linear, remainder, (1 - class_score) * probability - pos_weight * class_score * complement
