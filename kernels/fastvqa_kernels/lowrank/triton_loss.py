"""The low-rank loss in Triton, with no logit in memory.

The forward pass runs along the classes, and gets hidden's gradient on the way. The backward pass runs along the rows,
and makes the logits again for the gradients of v and the bias. No sum uses atomics, so results repeat bit for bit.
"""

import torch
import triton.language as tl
from torch import Tensor

from .._core.labels import NO_LABEL
from .._core.triton_blocks import dot
from .._core.triton_common import require
from .._core.triton_launch import kernel, warps
from .triton_tiles import (
    MOST_SPANS,
    RANK_MULTIPLE,
    TILE,
    bias_size,
    count_spans,
    load_bias,
    load_hidden,
    operands,
    sizes,
    statistics_kernel,
    tiles,
)

# What a row keeps for the backward pass: its largest logit, Σ score over the sum of exponentials, Σ score, and from
# GRADIENT on the gradient of its hidden.
TOP, FACTOR, MASS, GRADIENT = (tl.constexpr(place) for place in (0, 1, 2, 4))
_NO_LABEL, _MOST_SPANS = tl.constexpr(NO_LABEL), tl.constexpr(MOST_SPANS)


def kept_width(rows: int, rank: int, classes: int) -> int:
    return GRADIENT.value + rank


@kernel(checked=True)
def row_loss_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, target: tl.tensor, score: tl.tensor, normalisers: tl.tensor,
    expected: tl.tensor, sums: tl.tensor, losses: tl.tensor, counts: tl.tensor, nll: tl.tensor, kept: tl.tensor,
    classes: int, labels: int, spans: int, smoothing: float, RANK: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Joins a row's spans into its loss and, before any scaling, the gradient of its hidden."""
    row, span, r = tl.program_id(0).to(tl.int64), tl.arange(0, _MOST_SPANS), tl.arange(0, LANES)
    real = span < spans
    tops = tl.load(normalisers + 2 * (row * spans + span), real, other=-float("inf"))
    top = tl.max(tops, 0)
    decay = tl.exp(tops - top)
    total = tl.sum(tl.load(normalisers + 2 * (row * spans + span) + 1, real, other=0.0) * decay, 0)
    h = tl.load(hidden + row * RANK + r, r < RANK, other=0.0).to(tl.float32)
    if sums is not None:
        mean_v = tl.sum(tl.load(sums + span[:, None] * (LANES + 1) + r[None, :], real[:, None], other=0.0), 0) / classes
        mean_bias = tl.sum(tl.load(sums + span * (LANES + 1) + LANES, real, other=0.0), 0) / classes
        mean_logit = tl.sum(h * mean_v, 0) + mean_bias

    loss, count, mass, labelled_v = 0.0, 0.0, 0.0, tl.zeros([LANES], tl.float32)
    for k in range(labels):
        label = tl.load(target + row * labels + k)
        labelled = (label >= 0) & (label < classes)
        require(labelled | (label == _NO_LABEL), "target is out of range")
        at = label * ((RANK + RANK_MULTIPLE - 1) // RANK_MULTIPLE * RANK_MULTIPLE) + r
        class_v = tl.load(v + at, labelled & (r < RANK), other=0.0).to(tl.float32)
        logit = tl.sum(h * class_v, 0)
        if bias is not None:
            logit += tl.load(bias + label, labelled, other=0.0).to(tl.float32)
        gap = top - logit
        if sums is not None:
            gap = (1 - smoothing) * gap + smoothing * (top - mean_logit)
            class_v = (1 - smoothing) * class_v + smoothing * mean_v
        label_nll, weight = tl.where(labelled, gap + tl.log(total), 0.0), labelled.to(tl.float32)
        if score is not None:
            weight = tl.load(score + row * labels + k, labelled, other=0.0).to(tl.float32)
        tl.store(nll + row * labels + k, label_nll)
        loss += tl.where((weight == 0) & (label_nll == float("inf")), 0.0, weight * label_nll)
        count, mass = tl.where(labelled, 1.0, count), mass + weight
        labelled_v += weight * class_v
    tl.store(losses + row, loss)
    tl.store(counts + row, count)

    if expected is not None:
        expected += (row * spans + span[:, None]) * LANES + r[None, :]
        weighted_v = tl.load(expected, real[:, None], other=0.0) * decay[:, None]
        kept += row * (GRADIENT + RANK)
        tl.store(kept + TOP, top)
        tl.store(kept + FACTOR, mass / total)
        tl.store(kept + MASS, mass)
        tl.store(kept + MASS + 1, 0.0)  # padding, which starts the gradient on 16 bytes
        tl.store(kept + GRADIENT + r, tl.sum(weighted_v, 0) * (mass / total) - labelled_v, r < RANK)


@kernel(
    aligned=["v_rank_stride", "v_class_stride", "d_rank_stride", "d_class_stride", "classes"], unaligned=["grad_output"]
)
def gradient_kernel(
    grad_output: tl.tensor, share: tl.tensor, hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, target: tl.tensor,
    score: tl.tensor, kept: tl.tensor, d_hidden: tl.tensor, d_v: tl.tensor, d_bias: tl.tensor, smoothing: tl.tensor,
    grad_stride: tl.int64, v_rank_stride: tl.int64, v_class_stride: tl.int64, d_rank_stride: tl.int64,
    d_class_stride: tl.int64, rows: int, classes: int, RANK: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a tile of classes, summed over all rows. v is read once, so it need not be packed."""
    scale, r = 1.0 if share is None else tl.load(share), tl.arange(0, LANES)[None, :]
    for start in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        block = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
        unscaled = tl.load(kept + block * (GRADIENT + RANK) + GRADIENT + r, (block < rows) & (r < RANK))
        scaled = unscaled * (scale * tl.load(grad_output + block * grad_stride, block < rows))
        tl.store(d_hidden + block * RANK + r, scaled, (block < rows) & (r < RANK))

    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = (column[:, None] < classes) & (r < RANK)
    at = column[:, None].to(tl.int64) * v_class_stride + r.to(tl.int64) * v_rank_stride
    v_tile = tl.load(v + at, real, other=0.0).to(tl.float32).to(hidden.dtype.element_ty)
    bias_tile = load_bias(bias, 0, column, classes)[:, None]
    v_total, bias_total = tl.zeros([TILE, LANES], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, rows, TILE):
        row = (start + tl.arange(0, TILE)).to(tl.int64)
        live, record = row < rows, kept + row * (GRADIENT + RANK)
        h = load_hidden(hidden, row, rows, RANK, LANES)
        z = dot(v_tile, tl.trans(h), None, PRECISION) + bias_tile  # [classes, rows]
        p = tl.exp(z - tl.load(record + TOP, live, other=float("inf"))[None, :])
        grad_logits = p * tl.load(record + FACTOR, live, other=0.0)[None, :]
        hard = 1.0
        if smoothing is not None:
            grad_logits -= (smoothing / classes * tl.load(record + MASS, live, other=0.0))[None, :]
            hard = 1 - smoothing
        for k in tl.static_range(LABELS):
            label, weight = tl.load(target + row * LABELS + k, live, other=_NO_LABEL).to(tl.int32), hard
            if score is not None:
                weight = hard * tl.load(score + row * LABELS + k, live, other=0.0).to(tl.float32)[None, :]
            grad_logits -= tl.where(label[None, :] == column[:, None], weight, 0.0)
        grad_logits *= (scale * tl.load(grad_output + row * grad_stride, live, other=0.0))[None, :]
        v_total = dot(grad_logits.to(h.dtype), h, v_total, PRECISION)
        bias_total += tl.sum(grad_logits, 1)
    tl.store(d_v + column[:, None].to(tl.int64) * d_class_stride + r.to(tl.int64) * d_rank_stride, v_total, real)
    if bias is not None:
        tl.store(d_bias + column, bias_total, column < classes)


def forward(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor | None, smoothing: float,
    losses: Tensor, counts: Tensor, nll: Tensor, kept: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last four. `kept` is None where no gradient is wanted."""
    (rows, rank), classes, shape = hidden.shape, v.shape[1], sizes(hidden, v)
    v, bias = operands(v[None], bias, hidden.dtype)
    spans, lanes = count_spans(1, rows, classes), int(shape["LANES"])
    normalisers = losses.new_empty(rows, spans, 2)
    expected = None if kept is None else losses.new_empty(rows, spans, lanes)
    sums = losses.new_empty(spans, lanes + 1) if smoothing else None
    statistics_kernel[tiles(rows), spans](hidden, v, bias, normalisers, expected, sums, 0, bias_size(v, bias), **shape)
    row_loss_kernel[(rows,)](
        hidden, v, bias, target, score, normalisers, expected, sums, losses, counts, nll,
        kept, classes, target.shape[1], spans, smoothing, RANK=rank, LANES=lanes, **warps(4),
    )  # fmt: skip


def backward(
    grad_output: Tensor, share: Tensor | None, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor,
    score: Tensor | None, smoothing: float, kept: Tensor, d_hidden: Tensor, d_v: Tensor, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last three, for an upstream gradient of share·grad_output: one number, or one for each row."""
    strides = grad_output.stride(0) if grad_output.dim() else 0, *v.stride(), *d_v.stride()
    stages = 1 if hidden.dtype == torch.float32 else 3  # float32 tiles leave no registers for loading ahead
    gradient_kernel[(tiles(v.shape[1]),)](
        grad_output, share, hidden, v, bias, target, score, kept, d_hidden, d_v, d_bias, smoothing or None, *strides,
        LABELS=target.shape[1], **sizes(hidden, v), num_stages=stages,
    )  # fmt: skip
