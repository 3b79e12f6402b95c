"""Low-rank heads in Triton. Logits exist a tile at a time, in registers, and are recomputed when needed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.labels import NO_LABEL, assert_target
from .._core.triton_common import ROW_CONFIGS, accumulate_softmax, autotune, config

COLUMNS = tl.constexpr(64)  # classes in a tile
SPANS = tl.constexpr(16)  # each row's classes are cut into this many spans, to fill the GPU at small batches
RANKS = tl.constexpr(32)  # ranks in one product of the backward pass
TILE_CONFIGS = [config(warps, stages=2, ROWS=rows) for rows, warps in ((16, 4), (32, 8))]
SIZES = ["rank", "classes"]


def runs_inside(rows: int, rank: int, classes: int, dtype: torch.dtype) -> bool:
    return rank <= 128


@triton.jit
def _tile(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, member: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: int, rank: int, classes: int, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One member's logits at these rows and columns, −inf past the last class."""
    z = tl.zeros([row.shape[0], column.shape[0]], tl.float32)
    hidden += (member * rows + row[:, None]) * rank
    for start in range(0, rank, 16):
        r = start + tl.arange(0, 16)
        left = tl.load(hidden + r[None, :], (row[:, None] < rows) & (r[None, :] < rank), other=0.0)
        at = (member * rank + r[:, None]) * classes + column[None, :]
        right = tl.load(v + at, (r[:, None] < rank) & (column[None, :] < classes), other=0.0)
        z = tl.dot(left, right, z, input_precision=PRECISION)
    if bias is not None:
        z += tl.load(bias + member * classes + column, column < classes, other=0.0)[None, :]
    return tl.where(column[None, :] < classes, z, -float("inf"))


@autotune(TILE_CONFIGS, key=SIZES)
@triton.jit
def statistics_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, tops: tl.tensor, totals: tl.tensor,
    rows: int, rank: int, classes: int, PRECISION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    span, member = tl.program_id(1), tl.program_id(2).to(tl.int64)
    top, total = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(span * COLUMNS, classes, SPANS * COLUMNS):
        z = _tile(hidden, v, bias, member, row, start + tl.arange(0, COLUMNS), rows, rank, classes, PRECISION)
        top, total = accumulate_softmax(top, total, z, 1)
    at = (member * rows + row) * SPANS + span
    tl.store(tops + at, top, row < rows)
    tl.store(totals + at, total, row < rows)


@autotune(TILE_CONFIGS, key=[*SIZES, "members", "k"])
@triton.jit
def answers_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, tops: tl.tensor, totals: tl.tensor, out: tl.tensor,
    index: tl.tensor, members: int, k: int, rows: int, rank: int, classes: int,
    PRECISION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a tile of the mean probability, or with `index` only the tile's k largest."""
    tiles = tl.cdiv(classes, COLUMNS)
    tile = tl.program_id(0) % tiles
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    mean, member = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([], tl.int64)
    for _member in range(members):
        at = (member * rows + row[:, None]) * SPANS + tl.arange(0, SPANS)[None, :]
        span_tops = tl.load(tops + at, row[:, None] < rows, other=0.0)
        top = tl.max(span_tops, 1)[:, None]
        total = tl.sum(tl.load(totals + at, row[:, None] < rows, other=1.0) * tl.exp(span_tops - top), 1)[:, None]
        z = _tile(hidden, v, bias, member, row, column, rows, rank, classes, PRECISION)
        mean += tl.exp(z - top) * (1 / (total * members))
        member += 1
    if index is None:
        tl.store(out + row[:, None] * classes + column[None, :], mean, (row[:, None] < rows) & (column < classes))
    else:
        order = tl.where(column[None, :] < classes, tl.where(mean == mean, mean, 2.0), -1.0)  # NaN ranks first
        for place in range(k):
            best = tl.max(order, 1)
            winner = tl.min(tl.where(order == best[:, None], column[None, :], tiles * COLUMNS), 1)
            slot = (row * tiles + tile) * k + place
            tl.store(out + slot, tl.where(best > 1.5, float("nan"), best), row < rows)
            tl.store(index + slot, winner, row < rows)
            order = tl.where(column[None, :] == winner[:, None], -1.0, order)


@autotune(TILE_CONFIGS, key=[*SIZES, "BY_ROWS"])
@triton.jit
def gradient_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, statistics: tl.tensor, target: tl.tensor, score: tl.tensor,
    out: tl.tensor, d_bias: tl.tensor, width: int, smoothing: float, rows: int, rank: int, classes: int,
    BY_ROWS: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """BY_ROWS sums a span of classes into hidden's gradient. Otherwise it sums all rows into v's and the bias's."""
    block, member = tl.program_id(0).to(tl.int64), tl.zeros([], tl.int64)
    r = tl.program_id(1).to(tl.int64) * RANKS + tl.arange(0, RANKS)
    if BY_ROWS:
        total, begin, end, step = (
            tl.zeros([ROWS, RANKS], tl.float32),
            tl.program_id(2) * COLUMNS,
            classes,
            SPANS * COLUMNS,
        )
    else:
        total, begin, end, step = tl.zeros([RANKS, COLUMNS], tl.float32), 0, rows, ROWS
    column_sum = tl.zeros([COLUMNS], tl.float32)
    for start in range(begin, end, step):
        row = (block * ROWS if BY_ROWS else start + member) + tl.arange(0, ROWS)
        column = (start if BY_ROWS else block * COLUMNS) + tl.arange(0, COLUMNS)
        live, real = row < rows, column < classes
        z = _tile(hidden, v, bias, member, row, column, rows, rank, classes, PRECISION)
        top, mass = tl.load(statistics + 3 * row, live, other=0.0), tl.load(statistics + 3 * row + 2, live, other=0.0)
        factor = mass / tl.load(statistics + 3 * row + 1, live, other=1.0)
        slope = tl.exp(z - top[:, None]) * factor[:, None] - (mass * smoothing / classes)[:, None]
        for k in range(width):
            label = tl.load(target + row * width + k, live, other=-100)
            weight = (1 - smoothing) * tl.load(score + row * width + k, live, other=0.0)
            slope -= tl.where(label[:, None] == column[None, :], weight[:, None], 0.0)
        slope = tl.where(live[:, None] & real[None, :], slope, 0.0)
        if BY_ROWS:
            v_t = tl.load(v + r[None, :] * classes + column[:, None], real[:, None] & (r[None, :] < rank), other=0.0)
            total = tl.dot(slope.to(v_t.dtype), v_t, total, input_precision=PRECISION)
        else:
            h_t = tl.load(hidden + row[None, :] * rank + r[:, None], live[None, :] & (r[:, None] < rank), other=0.0)
            total = tl.dot(h_t, slope.to(h_t.dtype), total, input_precision=PRECISION)
            column_sum += tl.sum(slope, 0)
    if BY_ROWS:
        own_row = block * ROWS + tl.arange(0, ROWS)[:, None]
        at = (own_row * SPANS + tl.program_id(2)) * rank + r[None, :]
        tl.store(out + at, total, (own_row < rows) & (r[None, :] < rank))
    else:
        own = block * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(out + r[:, None] * classes + own[None, :], total, (r[:, None] < rank) & (own[None, :] < classes))
        tl.store(d_bias + own, column_sum, (own < classes) & (tl.program_id(1) == 0))


@autotune(ROW_CONFIGS, key=["classes"], restore=["out"])
@triton.jit
def softmax_sum_kernel(
    logits: tl.tensor, bias: tl.tensor, out: tl.tensor, classes: int, share: float,
    ADD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * classes
    top, total = -float("inf"), 0.0
    for emit in tl.static_range(2):
        for start in range(0, classes, BLOCK):
            column = start + tl.arange(0, BLOCK)
            live = column < classes
            z = tl.load(logits + at + column, live, other=-float("inf")).to(tl.float32)
            if bias is not None:
                z += tl.load(bias + column, live, other=0.0)
            if emit:
                p = tl.exp(z - top) * (share / total)
                tl.store(out + at + column, p + tl.load(out + at + column, live, other=0.0) if ADD else p, live)
            else:
                top, total = accumulate_softmax(top, total, z, 0)


def _sizes(hidden: Tensor, v: Tensor) -> dict[str, Any]:
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return {"rows": hidden.shape[1], "rank": v.shape[1], "classes": v.shape[2], "PRECISION": precision}


def _statistics(hidden: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each span's largest logit and sum of exponentials, [E, B, SPANS]."""
    members, rows, _ = hidden.shape
    tops, totals = hidden.new_empty(2, members, rows, SPANS.value, dtype=torch.float32)
    statistics_kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]), SPANS.value, members)](
        hidden, v, bias, tops, totals, **_sizes(hidden, v)
    )
    return tops, totals


def softmax(
    hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor, index: Tensor | None = None, k: int = 0
) -> None:
    (members, rows, _), tiles = hidden.shape, triton.cdiv(v.shape[2], COLUMNS.value)
    answers_kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]) * tiles,)](
        hidden, v, bias, *_statistics(hidden, v, bias), out, index, members, k, **_sizes(hidden, v)
    )


def top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    candidates = hidden.new_empty(hidden.shape[1], triton.cdiv(v.shape[2], COLUMNS.value) * k, dtype=torch.float32)
    index = torch.empty_like(candidates, dtype=torch.int32)
    softmax(hidden, v, bias, candidates, index, k)
    probability, place = candidates.topk(k)
    return probability, index.gather(1, place).long()


def softmax_sum(logits: Tensor, bias: Tensor | None, out: Tensor, share: float, add: bool) -> None:
    softmax_sum_kernel[(logits.shape[0],)](logits, bias, out, logits.shape[1], share, ADD=add)


def loss(
    hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor, score: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    assert_target(target, v.shape[2])
    tops, totals = (part[0] for part in _statistics(hidden, v, bias))
    top = tops.amax(1, keepdim=True)
    total = (totals * (tops - top).exp()).sum(1, keepdim=True)
    label, h = target.clamp(0, v.shape[2] - 1), hidden[0].float()
    z = (h[:, None] * v[0].T[label]).sum(2) + (0 if bias is None else bias[0, label])
    if smoothing > 0:
        mean = (h * v[0].mean(1, dtype=torch.float32)).sum(1, keepdim=True) + (0 if bias is None else bias.mean())
        z = (1 - smoothing) * z + smoothing * mean
    return (top - z + total.log()).masked_fill(target == NO_LABEL, 0), torch.cat([top, total], 1)


def loss_backward(
    grad_output: Tensor, statistics: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None, target: Tensor,
    score: Tensor, smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (_, rows, rank), classes = hidden.shape, v.shape[2]
    score = score * grad_output[:, None]
    inputs = hidden, v, bias, torch.cat([statistics, score.sum(1, keepdim=True)], 1), target, score
    d_hidden, d_v = score.new_empty(rows, SPANS.value, rank), score.new_empty(rank, classes)
    d_bias, blocks, sizes = score.new_empty(classes), triton.cdiv(rank, RANKS.value), _sizes(hidden, v)
    gradient_kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]), blocks, SPANS.value)](
        *inputs, d_hidden, None, target.shape[1], smoothing, BY_ROWS=True, **sizes
    )
    gradient_kernel[(triton.cdiv(classes, COLUMNS.value), blocks)](
        *inputs, d_v, d_bias, target.shape[1], smoothing, BY_ROWS=False, **sizes
    )
    return d_hidden.sum(1), d_v, d_bias
