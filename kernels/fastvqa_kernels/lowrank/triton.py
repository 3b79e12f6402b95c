"""The members' mean probability in Triton. At low rank, logits exist a tile at a time and are made twice."""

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
    bias_size,
    count_spans,
    library_operands,
    load_bias,
    load_hidden,
    load_v,
    operands,
    sizes,
    statistics_kernel,
    tiles,
)

__all__ = ["library_operands", "operands", "softmax", "softmax_by_library", "top"]
ROW_BLOCK = tl.constexpr(2048)
SPANS = tl.constexpr(16)  # that are joined at a time


@triton.jit
def _join_spans(normalisers: tl.tensor, row: tl.tensor, live: tl.tensor, spans: int) -> tuple:
    """Each row's largest logit and its sum of exponentials, from those of its spans."""
    top, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, spans, SPANS):
        span = first + tl.arange(0, SPANS)[None, :]
        at, real = normalisers + 2 * (row[:, None] * spans + span), live[:, None] & (span < spans)
        tops, totals = tl.load(at, real, other=-float("inf")), tl.load(at + 1, real, other=0.0)
        new_top = tl.maximum(top, tl.max(tops, 1))
        origin = tl.where(new_top == -float("inf"), 0.0, new_top)
        top, total = new_top, total * tl.exp(top - origin) + tl.sum(totals * tl.exp(tops - origin[:, None]), 1)
    return top, total


@kernel(aligned=["member_stride", "bias_size", "classes"])
def answers_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, normalisers: tl.tensor, out: tl.tensor, index: tl.tensor,
    member_stride: tl.int64, bias_size: int, members: int, spans: int, k: int, rows: int, classes: int,
    RANK: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a tile of the mean probability, or with `index` only the tile's k largest."""
    class_tiles = tl.cdiv(classes, TILE)
    tile = tl.program_id(0) % class_tiles
    row = (tl.program_id(0) // class_tiles).to(tl.int64) * TILE + tl.arange(0, TILE)
    column = tile * TILE + tl.arange(0, TILE)
    mean, member = tl.zeros([TILE, TILE], tl.float32), tl.zeros([], tl.int64)
    for _member in range(members):
        top, total = _join_spans(normalisers, member * rows + row, row < rows, spans)
        share = 1 / (members * total)
        h = load_hidden(hidden + member * rows * RANK, row, rows, RANK, LANES)
        v_tile = load_v(v + member * member_stride, column, classes, RANK, LANES)
        z = dot(h, tl.trans(v_tile), None, PRECISION) + load_bias(bias, member, column, bias_size)[None, :]
        mean += tl.exp(z - top[:, None]) * share[:, None]
        member += 1
    if index is None:
        tl.store(out + row[:, None] * classes + column[None, :], mean, (row[:, None] < rows) & (column < classes))
    else:
        order = tl.where(column[None, :] < classes, tl.where(mean == mean, mean, 2.0), -1.0)  # NaN ranks first
        for place in range(k):
            best = tl.max(order, 1)
            winner = tl.min(tl.where(order == best[:, None], column[None, :], class_tiles * TILE), 1)
            slot = (row * class_tiles + tile) * k + place
            tl.store(out + slot, tl.where(best > 1.5, float("nan"), best), row < rows)
            tl.store(index + slot, winner, row < rows)
            order = tl.where(column[None, :] == winner[:, None], -1.0, order)


@triton.jit
def _row_logits(
    logits: tl.tensor, bias: tl.tensor, member: tl.tensor, column: tl.tensor, bias_size: int, classes: int, stride: int
) -> tl.tensor:
    row = member * tl.num_programs(0) + tl.program_id(0)
    z = tl.load(logits + row * stride + column, column < stride, other=0.0).to(tl.float32)  # whole 16 bytes
    return tl.where(column < classes, z + load_bias(bias, member, column, bias_size), -float("inf"))


@kernel(aligned=["bias_size", "classes", "stride"])
def mean_softmax_kernel(
    logits: tl.tensor, bias: tl.tensor, out: tl.tensor, members: int, bias_size: int, classes: int, stride: int,
    MEMBERS: tl.constexpr,
) -> None:  # fmt: skip
    """One row of the mean probability, from logits [E, B, stride]."""
    lane, tops, totals = tl.arange(0, MEMBERS), tl.zeros([MEMBERS], tl.float32), tl.zeros([MEMBERS], tl.float32)
    member = tl.zeros([], tl.int64)
    for _member in range(members):
        top, total = -float("inf"), 0.0
        for start in range(0, classes, ROW_BLOCK):
            z = _row_logits(logits, bias, member, start + tl.arange(0, ROW_BLOCK), bias_size, classes, stride)
            top, total = accumulate_softmax(top, total, z, 0)
        tops, totals = tl.where(lane == member, top, tops), tl.where(lane == member, total, totals)
        member += 1
    for start in range(0, classes, ROW_BLOCK):
        column, mean, member = (
            start + tl.arange(0, ROW_BLOCK),
            tl.zeros([ROW_BLOCK], tl.float32),
            tl.zeros([], tl.int64),
        )
        for _member in range(members):
            top, total = (
                tl.sum(tl.where(lane == member, tops, 0.0), 0),
                tl.sum(tl.where(lane == member, totals, 0.0), 0),
            )
            mean += tl.exp(_row_logits(logits, bias, member, column, bias_size, classes, stride) - top) * (
                1 / (total * members)
            )
            member += 1
        tl.store(out + tl.program_id(0).to(tl.int64) * classes + column, mean, column < classes)


def _padded(hidden: Tensor, v: Tensor) -> Tensor:
    """hidden at v's padded rank. Its rows then start on 16 bytes, and eight ranks share a build."""
    padding = v.shape[1] - hidden.shape[2]
    return F.pad(hidden, (0, padding)) if padding else hidden


def softmax(
    hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, index: Tensor | None = None, k: int = 0
) -> None:
    hidden = _padded(hidden, v)
    (members, rows, _), classes, shape = hidden.shape, v.shape[2], sizes(hidden, v)
    spans, strides = count_spans(members, rows, classes), (v.stride(0), bias_size(v, bias))
    normalisers = hidden.new_empty(members, rows, spans, 2, dtype=torch.float32)
    statistics_kernel[tiles(rows), spans, members](hidden, v, bias, normalisers, None, None, *strides, **shape)
    answers_kernel[(tiles(rows) * tiles(classes),)](
        hidden, v, bias, normalisers, out, index, *strides, members, spans, k, **shape
    )


def top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    candidates = hidden.new_empty(hidden.shape[1], tiles(v.shape[2]) * k, dtype=torch.float32)
    index = torch.empty_like(candidates, dtype=torch.int64)
    softmax(hidden, v, bias, candidates, index, k)
    probability, place = candidates.topk(k)
    return probability, index.gather(1, place)


def softmax_by_library(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """v is what `library_operands` gave."""
    (members, rows, _), classes, columns = hidden.shape, out.shape[1], v.shape[2]
    stride = round_up(columns, 16)
    logits = hidden.new_empty(members, rows, stride)
    torch.bmm(_padded(hidden, v), v, out=logits[:, :, :columns])
    lanes = 1 << (members - 1).bit_length()
    mean_softmax_kernel[(rows,)](logits, bias, out, members, bias_size(out, bias), classes, stride, lanes, **warps(8))
