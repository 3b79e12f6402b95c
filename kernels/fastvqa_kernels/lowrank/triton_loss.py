"""The cross-entropy of hidden [B, R] @ v [R, C] + bias in Triton, with no logit in memory.

The forward pass runs along the classes, and gets hidden's gradient on the way. It first sums over "spans" of each
row's classes, which triton_tiles.py describes with v's packed layout, and then joins them. The backward pass runs along
the rows, and makes the logits again for the gradients of v and the bias. No sum uses atomics, so results repeat bit
for bit.
"""

import torch
import triton.language as tl
from torch import Tensor

from .._core.labels import NO_LABEL
from .._core.triton_blocks import dot
from .._core.triton_common import require
from .._core.triton_launch import kernel, warps
from .arguments import LowRankArgs
from .triton_tiles import (
    MAX_SPANS,
    RANK_MULTIPLE,
    TILE,
    bias_length,
    count_spans,
    count_tiles,
    kernel_operands,
    load_bias,
    load_rows,
    statistics_kernel,
    tile_options,
)

# The columns of `kept`, which the forward pass leaves for the backward pass. It has a row for each row of hidden.
MAX_LOGIT = tl.constexpr(0)
SOFTMAX_FACTOR = tl.constexpr(1)  # Σ score over the sum of exponentials
SCORE_SUM = tl.constexpr(2)
PADDING = tl.constexpr(3)  # so that the next starts on 16 bytes
D_HIDDEN = tl.constexpr(4)  # R columns: the row's loss differentiated by its hidden
_NO_LABEL = tl.constexpr(NO_LABEL)
_MAX_SPANS = tl.constexpr(MAX_SPANS)


def kept_width(rank: int) -> int:
    """Return the number of columns of `kept`."""
    return D_HIDDEN.value + rank


@kernel(checked=True)
def row_loss_kernel(
    hidden: tl.tensor,  # [B, RANK]
    v: tl.tensor,  # packed
    bias: tl.tensor,  # or None
    target: tl.tensor,  # [B, labels]
    score: tl.tensor,  # [B, labels], or None for 1
    normalisers: tl.tensor,  # from `statistics_kernel`, as are the next two
    weighted_v: tl.tensor,  # None if no gradient is wanted
    class_sums: tl.tensor,  # None without label smoothing
    losses: tl.tensor,  # written: [B]
    counts: tl.tensor,  # written: [B], 1 for a row that has a label
    nll: tl.tensor,  # written: [B, labels], each label's loss before its score
    kept: tl.tensor,  # written, if there is `weighted_v`
    classes: int,
    labels: int,
    spans: int,
    smoothing: float,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Join one row's spans into its loss and, before any scaling, the gradient of its hidden."""
    PADDED_RANK: tl.constexpr = (RANK + RANK_MULTIPLE - 1) // RANK_MULTIPLE * RANK_MULTIPLE
    row = tl.program_id(0).to(tl.int64)
    span = tl.arange(0, _MAX_SPANS)
    lane = tl.arange(0, LANES)
    is_span = span < spans
    span_max = tl.load(normalisers + 2 * (row * spans + span), is_span, other=-float("inf"))
    max_logit = tl.max(span_max, 0)
    rescale = tl.exp(span_max - max_logit)
    sum_exp = tl.sum(tl.load(normalisers + 2 * (row * spans + span) + 1, is_span, other=0.0) * rescale, 0)
    hidden_row = tl.load(hidden + row * RANK + lane, lane < RANK, other=0.0).to(tl.float32)
    if class_sums is not None:
        v_sums = tl.load(class_sums + span[:, None] * (LANES + 1) + lane[None, :], is_span[:, None], other=0.0)
        mean_v = tl.sum(v_sums, 0) / classes
        mean_bias = tl.sum(tl.load(class_sums + span * (LANES + 1) + LANES, is_span, other=0.0), 0) / classes
        mean_logit = tl.sum(hidden_row * mean_v, 0) + mean_bias

    loss = 0.0
    count = 0.0
    score_sum = 0.0
    target_v = tl.zeros([LANES], tl.float32)  # Σ score·v over the labels
    for k in range(labels):
        label = tl.load(target + row * labels + k)
        is_labelled = (label >= 0) & (label < classes)
        require(is_labelled | (label == _NO_LABEL), "target is out of range")
        offset = label * PADDED_RANK + lane
        label_v = tl.load(v + offset, is_labelled & (lane < RANK), other=0.0).to(tl.float32)
        logit = tl.sum(hidden_row * label_v, 0)
        if bias is not None:
            logit += tl.load(bias + label, is_labelled, other=0.0).to(tl.float32)
        below_max = max_logit - logit
        if class_sums is not None:
            below_max = (1 - smoothing) * below_max + smoothing * (max_logit - mean_logit)
            label_v = (1 - smoothing) * label_v + smoothing * mean_v
        label_nll = tl.where(is_labelled, below_max + tl.log(sum_exp), 0.0)
        label_score = is_labelled.to(tl.float32)
        if score is not None:
            label_score = tl.load(score + row * labels + k, is_labelled, other=0.0).to(tl.float32)
        tl.store(nll + row * labels + k, label_nll)
        is_silenced = (label_score == 0) & (label_nll == float("inf"))  # a masked class, where 0·inf would be NaN
        loss += tl.where(is_silenced, 0.0, label_score * label_nll)
        count = tl.where(is_labelled, 1.0, count)
        score_sum += label_score
        target_v += label_score * label_v
    tl.store(losses + row, loss)
    tl.store(counts + row, count)

    if weighted_v is not None:
        weighted_v += (row * spans + span[:, None]) * LANES + lane[None, :]
        by_span = tl.load(weighted_v, is_span[:, None], other=0.0) * rescale[:, None]
        softmax_factor = score_sum / sum_exp
        kept += row * (D_HIDDEN + RANK)
        tl.store(kept + MAX_LOGIT, max_logit)
        tl.store(kept + SOFTMAX_FACTOR, softmax_factor)
        tl.store(kept + SCORE_SUM, score_sum)
        tl.store(kept + PADDING, 0.0)
        tl.store(kept + D_HIDDEN + lane, tl.sum(by_span, 0) * softmax_factor - target_v, lane < RANK)


@kernel(
    aligned=["v_rank_stride", "v_class_stride", "d_rank_stride", "d_class_stride", "classes"], unaligned=["grad_output"]
)
def gradient_kernel(
    grad_output: tl.tensor,  # [rows], or one number with a `grad_stride` of 0
    inverse_count: tl.tensor,  # 0-d: one over a mean's divisor, or None
    hidden: tl.tensor,  # [rows, RANK]
    v: tl.tensor,  # [RANK, classes], with any strides: it is read once, so it need not be packed
    bias: tl.tensor,
    target: tl.tensor,
    score: tl.tensor,
    kept: tl.tensor,
    d_hidden: tl.tensor,  # written, as are the next two
    d_v: tl.tensor,
    d_bias: tl.tensor,
    smoothing: tl.tensor,  # a number, or None
    grad_stride: tl.int64,
    v_rank_stride: tl.int64,
    v_class_stride: tl.int64,
    d_rank_stride: tl.int64,
    d_class_stride: tl.int64,
    rows: int,
    classes: int,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    LABELS: tl.constexpr,
) -> None:
    """Write the gradients of v and the bias for one tile of classes, summed over all rows.

    The programs also share out the rows of hidden's gradient, which the forward pass left and which only need scaling.
    """
    scale = 1.0 if inverse_count is None else tl.load(inverse_count)
    lane = tl.arange(0, LANES)[None, :]
    for start in range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        own_row = (start + tl.arange(0, TILE)).to(tl.int64)[:, None]
        in_hidden = (own_row < rows) & (lane < RANK)
        unscaled = tl.load(kept + own_row * (D_HIDDEN + RANK) + D_HIDDEN + lane, in_hidden)
        scaled = unscaled * (scale * tl.load(grad_output + own_row * grad_stride, own_row < rows))
        tl.store(d_hidden + own_row * RANK + lane, scaled, in_hidden)

    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    in_v = (column[:, None] < classes) & (lane < RANK)
    v_offset = column[:, None].to(tl.int64) * v_class_stride + lane.to(tl.int64) * v_rank_stride
    v_tile = tl.load(v + v_offset, in_v, other=0.0).to(tl.float32).to(hidden.dtype.element_ty)
    bias_tile = load_bias(bias, 0, column, classes)[:, None]
    v_total = tl.zeros([TILE, LANES], tl.float32)
    bias_total = tl.zeros([TILE], tl.float32)
    for start in range(0, rows, TILE):
        row = (start + tl.arange(0, TILE)).to(tl.int64)
        is_row = row < rows
        record = kept + row * (D_HIDDEN + RANK)
        hidden_tile = load_rows(hidden, row, rows, RANK, LANES)
        logits = dot(v_tile, tl.trans(hidden_tile), None, PRECISION) + bias_tile  # [classes, rows]
        exponentials = tl.exp(logits - tl.load(record + MAX_LOGIT, is_row, other=float("inf"))[None, :])
        d_logits = exponentials * tl.load(record + SOFTMAX_FACTOR, is_row, other=0.0)[None, :]
        label_fraction = 1.0  # of each score, that stays at its label
        if smoothing is not None:
            d_logits -= (smoothing / classes * tl.load(record + SCORE_SUM, is_row, other=0.0))[None, :]
            label_fraction = 1 - smoothing
        for k in tl.static_range(LABELS):
            label = tl.load(target + row * LABELS + k, is_row, other=_NO_LABEL).to(tl.int32)
            label_weight = label_fraction
            if score is not None:
                label_score = tl.load(score + row * LABELS + k, is_row, other=0.0).to(tl.float32)
                label_weight = label_fraction * label_score[None, :]
            d_logits -= tl.where(label[None, :] == column[:, None], label_weight, 0.0)
        d_logits *= (scale * tl.load(grad_output + row * grad_stride, is_row, other=0.0))[None, :]
        v_total = dot(d_logits.to(hidden_tile.dtype), hidden_tile, v_total, PRECISION)
        bias_total += tl.sum(d_logits, 1)
    tl.store(d_v + column[:, None].to(tl.int64) * d_class_stride + lane.to(tl.int64) * d_rank_stride, v_total, in_v)
    if bias is not None:
        tl.store(d_bias + column, bias_total, column < classes)


def forward(
    hidden: Tensor, v: Tensor, args: LowRankArgs, *, losses: Tensor, counts: Tensor, nll: Tensor, kept: Tensor | None
) -> None:
    """Fill the keyword arguments, as `row_loss_kernel` describes them. `kept` is None if no gradient is wanted."""
    rows, rank = hidden.shape
    classes = v.shape[1]
    options = tile_options(hidden, v)
    lanes = int(options["LANES"])
    spans = count_spans(1, rows, classes)
    v, bias = kernel_operands(v[None], args.bias, hidden.dtype)
    shared = {
        "hidden": hidden,
        "v": v,
        "bias": bias,
        "normalisers": losses.new_empty(rows, spans, 2),
        "weighted_v": None if kept is None else losses.new_empty(rows, spans, lanes),
        "class_sums": losses.new_empty(spans, lanes + 1) if args.smoothing else None,
    }
    statistics_kernel[count_tiles(rows), spans](
        **shared, member_stride=0, bias_size=bias_length(bias, classes), **options
    )
    row_loss_kernel[(rows,)](
        **shared,
        target=args.target,
        score=args.score,
        losses=losses,
        counts=counts,
        nll=nll,
        kept=kept,
        classes=classes,
        labels=args.target.shape[1],
        spans=spans,
        smoothing=args.smoothing,
        RANK=rank,
        LANES=lanes,
        **warps(4),
    )


def backward(
    hidden: Tensor,
    v: Tensor,
    args: LowRankArgs,
    *,
    grad_output: Tensor,
    inverse_count: Tensor | None,
    kept: Tensor,
    d_hidden: Tensor,
    d_v: Tensor,
    d_bias: Tensor | None,
) -> None:
    """Fill the three gradients. The rows' losses have the gradient grad_output·inverse_count, 0-d or [B]."""
    stages = 1 if hidden.dtype == torch.float32 else 3  # float32 tiles leave no registers for loading ahead
    gradient_kernel[(count_tiles(v.shape[1]),)](
        grad_output=grad_output,
        inverse_count=inverse_count,
        hidden=hidden,
        v=v,
        bias=args.bias,
        target=args.target,
        score=args.score,
        kept=kept,
        d_hidden=d_hidden,
        d_v=d_v,
        d_bias=d_bias,
        smoothing=args.smoothing or None,
        grad_stride=grad_output.stride(0) if grad_output.dim() else 0,
        v_rank_stride=v.stride(0),
        v_class_stride=v.stride(1),
        d_rank_stride=d_v.stride(0),
        d_class_stride=d_v.stride(1),
        LABELS=args.target.shape[1],
        **tile_options(hidden, v),
        num_stages=stages,
    )
