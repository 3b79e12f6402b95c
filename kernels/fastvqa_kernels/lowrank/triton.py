"""The mean of softmax(hidden @ v + bias) over E members, in Triton. hidden is [E, B, R], and v [E, R, C].

At a low rank the logits exist only a tile at a time, and are made twice: once for each row's normaliser, and once for
the probabilities. The first pass splits a row's classes into "spans", which triton_tiles.py describes with v's packed
layout. At a higher rank cuBLAS makes the logits, and one kernel turns them into the mean.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_blocks import dot, round_up
from .._core.triton_common import accumulate_softmax
from .._core.triton_launch import kernel, warps
from .triton_tiles import (
    TILE,
    bias_length,
    count_spans,
    count_tiles,
    kernel_operands,
    library_operands,
    load_bias,
    load_rows,
    load_v,
    statistics_kernel,
    tile_options,
)

__all__ = ["library_operands", "predict", "softmax", "softmax_by_library"]  # what softmax.py calls

BLOCK = tl.constexpr(2048)  # classes of one row at a time
SPANS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _join_spans(normalisers: tl.tensor, row: tl.tensor, is_row: tl.tensor, spans: int) -> tuple:
    """Return each row's largest logit and its sum of exponentials, from those of its spans."""
    max_logit = tl.full([TILE], -float("inf"), tl.float32)
    sum_exp = tl.zeros([TILE], tl.float32)
    for first_span in range(0, spans, SPANS_AT_ONCE):
        span = first_span + tl.arange(0, SPANS_AT_ONCE)[None, :]
        record = normalisers + 2 * (row[:, None] * spans + span)
        in_bounds = is_row[:, None] & (span < spans)
        span_max = tl.load(record, in_bounds, other=-float("inf"))
        span_sum = tl.load(record + 1, in_bounds, other=0.0)
        new_max = tl.maximum(max_logit, tl.max(span_max, 1))
        origin = tl.where(new_max == -float("inf"), 0.0, new_max)  # −inf less −inf would be NaN
        sum_exp = sum_exp * tl.exp(max_logit - origin) + tl.sum(span_sum * tl.exp(span_max - origin[:, None]), 1)
        max_logit = new_max
    return max_logit, sum_exp


@kernel(aligned=["member_stride", "bias_size", "classes"])
def answers_kernel(
    hidden: tl.tensor,  # [members, rows, RANK]
    v: tl.tensor,  # packed
    bias: tl.tensor,  # [members, bias_size], or None
    normalisers: tl.tensor,  # [members, rows, spans, 2], from `statistics_kernel`
    out: tl.tensor,  # written: [rows, classes], or with `index` [rows, class tiles, k]
    index: tl.tensor,  # written: [rows, class tiles, k], or None
    member_stride: tl.int64,
    bias_size: int,
    members: int,
    spans: int,
    k: int,
    rows: int,
    classes: int,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write a tile of the mean probability or, with `index`, only its rows' k largest entries and their classes."""
    class_tiles = tl.cdiv(classes, TILE)
    class_tile = tl.program_id(0) % class_tiles
    row = (tl.program_id(0) // class_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    column = class_tile * TILE + tl.arange(0, TILE)

    mean = tl.zeros([TILE, TILE], tl.float32)
    member = tl.zeros([], tl.int64)  # the loop's own counter would have 32 bits
    for _member in range(members):
        max_logit, sum_exp = _join_spans(normalisers, member * rows + row, row < rows, spans)
        factor = 1 / (members * sum_exp)
        hidden_tile = load_rows(hidden + member * rows * RANK, row, rows, RANK, LANES)
        v_tile = load_v(v + member * member_stride, column, classes, RANK, LANES)
        logits = (
            dot(hidden_tile, tl.trans(v_tile), None, PRECISION) + load_bias(bias, member, column, bias_size)[None, :]
        )
        mean += tl.exp(logits - max_logit[:, None]) * factor[:, None]
        member += 1

    if index is None:
        tl.store(out + row[:, None] * classes + column[None, :], mean, (row[:, None] < rows) & (column < classes))
    else:
        # NaN becomes 2, so that it ranks first. Padding and the classes already taken become −1.
        sort_key = tl.where(column[None, :] < classes, tl.where(mean == mean, mean, 2.0), -1.0)
        for place in range(k):
            best = tl.max(sort_key, 1)
            best_class = tl.min(tl.where(sort_key == best[:, None], column[None, :], class_tiles * TILE), 1)
            offset = (row * class_tiles + class_tile) * k + place
            tl.store(out + offset, tl.where(best > 1.5, float("nan"), best), row < rows)
            tl.store(index + offset, best_class, row < rows)
            sort_key = tl.where(column[None, :] == best_class[:, None], -1.0, sort_key)


@triton.jit
def _load_logits(
    product: tl.tensor, bias: tl.tensor, member: tl.tensor, column: tl.tensor, bias_size: int, classes: int, stride: int
) -> tl.tensor:
    """Return one member's logits at these classes of this program's row, with −inf past the last class."""
    row = member * tl.num_programs(0) + tl.program_id(0)
    # Reading the padding too lets every load take a whole 16 bytes.
    values = tl.load(product + row * stride + column, column < stride, other=0.0).to(tl.float32)
    return tl.where(column < classes, values + load_bias(bias, member, column, bias_size), -float("inf"))


@kernel(aligned=["bias_size", "classes", "stride"])
def mean_softmax_kernel(
    product: tl.tensor,  # [members, B, stride]: the logits without their bias
    bias: tl.tensor,  # [members, bias_size], or None
    out: tl.tensor,  # written: [B, classes]
    members: int,
    bias_size: int,
    classes: int,
    stride: int,
    MEMBERS: tl.constexpr,  # a power of two, at least `members`
) -> None:
    """Write one row of the mean probability."""
    # Each member's normaliser is kept in one lane of these two vectors.
    lane = tl.arange(0, MEMBERS)
    max_logits = tl.zeros([MEMBERS], tl.float32)
    sum_exps = tl.zeros([MEMBERS], tl.float32)
    member = tl.zeros([], tl.int64)  # the loop's own counter would have 32 bits
    for _member in range(members):
        max_logit = -float("inf")
        sum_exp = 0.0
        for start in range(0, classes, BLOCK):
            logits = _load_logits(product, bias, member, start + tl.arange(0, BLOCK), bias_size, classes, stride)
            max_logit, sum_exp = accumulate_softmax(max_logit, sum_exp, logits, 0)
        max_logits = tl.where(lane == member, max_logit, max_logits)
        sum_exps = tl.where(lane == member, sum_exp, sum_exps)
        member += 1

    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        mean = tl.zeros([BLOCK], tl.float32)
        member = tl.zeros([], tl.int64)
        for _member in range(members):
            max_logit = tl.sum(tl.where(lane == member, max_logits, 0.0), 0)
            sum_exp = tl.sum(tl.where(lane == member, sum_exps, 0.0), 0)
            logits = _load_logits(product, bias, member, column, bias_size, classes, stride)
            mean += tl.exp(logits - max_logit) * (1 / (sum_exp * members))
            member += 1
        tl.store(out + tl.program_id(0).to(tl.int64) * classes + column, mean, column < classes)


def _pad_rank(hidden: Tensor, packed_v: Tensor) -> Tensor:
    """Return hidden at v's padded rank. Its rows then start on 16 bytes, and eight ranks share one build."""
    padding = packed_v.shape[1] - hidden.shape[2]
    return F.pad(hidden, (0, padding)) if padding else hidden


def softmax(
    hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, index: Tensor | None = None, k: int = 0
) -> None:
    """Fill `out` [B, C] with the mean probability. Given `index`, fill both with each tile's k likeliest classes."""
    v, bias = kernel_operands(v, bias, hidden.dtype)
    hidden = _pad_rank(hidden, v)
    members, rows, _ = hidden.shape
    classes = v.shape[2]
    spans = count_spans(members, rows, classes)
    shared = {
        "hidden": hidden,
        "v": v,
        "bias": bias,
        "normalisers": hidden.new_empty(members, rows, spans, 2, dtype=torch.float32),
        "member_stride": v.stride(0),
        "bias_size": bias_length(bias, classes),
        **tile_options(hidden, v),
    }
    statistics_kernel[count_tiles(rows), spans, members](weighted_v=None, class_sums=None, **shared)
    answers_kernel[(count_tiles(rows) * count_tiles(classes),)](
        out=out, index=index, members=members, spans=spans, k=k, **shared
    )


def predict(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest mean probabilities of each row and their classes, from the k largest of each tile."""
    candidates = hidden.new_empty(hidden.shape[1], count_tiles(v.shape[2]) * k, dtype=torch.float32)
    candidate_classes = torch.empty_like(candidates, dtype=torch.int64)
    softmax(hidden, v, bias, candidates, candidate_classes, k)
    probability, place = candidates.topk(k)
    return probability, candidate_classes.gather(1, place)


def softmax_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Fill `out` [B, C] with the mean probability, by cuBLAS's product. v and the bias come from `library_operands`."""
    members, rows, _ = hidden.shape
    classes = out.shape[1]
    padded_classes = v.shape[2]
    stride = round_up(padded_classes, 16)
    product = hidden.new_empty(members, rows, stride)
    torch.bmm(_pad_rank(hidden, v), v, out=product[:, :, :padded_classes])
    mean_softmax_kernel[(rows,)](
        product=product,
        bias=bias,
        out=out,
        members=members,
        bias_size=bias_length(bias, classes),
        classes=classes,
        stride=stride,
        MEMBERS=1 << (members - 1).bit_length(),
        **warps(8),
    )
