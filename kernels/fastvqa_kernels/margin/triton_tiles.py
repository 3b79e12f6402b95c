"""A narrow ArcFace head in Triton, with no logit in memory and no normalised copy of the weight.

The logits are made tile by tile, with the whole width in one product. The forward pass runs along the classes, and
gets x's gradient on the way, as flash attention gets its output. The backward pass runs along the rows, and makes the
logits again for the weight's gradient. A row has one label, and only that class has a margin, which
`triton_spans.join` applies. No sum uses atomics, so results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core import backends
from .._core.triton_blocks import dot
from .._core.triton_launch import kernel, warps
from ..cross_entropy.by_class import GradientBuffers, Kept
from ..cross_entropy.rows import LossArgs, RowResults
from ..cross_entropy.triton_spans import FLOAT16_LARGEST, LABEL_GRADIENTS, MAX_LOGIT, PROGRAMS, TOTAL, join, store_sums
from .triton import unit_pair

TILE = tl.constexpr(64)  # the rows or classes that a program owns: the fewest that Hopper's wgmma takes
STEP = tl.constexpr(32)  # how many of the other kind it takes at a time; more would spill registers


@triton.jit
def _load_rows(matrix: tl.tensor, row: tl.tensor, rows: int, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(matrix + row[:, None].to(tl.int64) * WIDTH + lane, (row[:, None] < rows) & (lane < WIDTH), other=0.0)


@triton.jit
def _to_unit(vectors: tl.tensor) -> tuple:
    """The vectors along the last axis at length 1 in float32, and one over their lengths. A zero vector stays zero."""
    vectors = vectors.to(tl.float32)
    squares = tl.sum(vectors * vectors, -1, keep_dims=True)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))
    return vectors * inverse, inverse


@triton.jit
def _through_unit(direction: tl.tensor, inverse: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """Takes a gradient back through `_to_unit`, whose results are the first two."""
    return (gradient - direction * tl.sum(direction * gradient, -1, keep_dims=True)) * inverse


@triton.jit
def _load_label(target: tl.tensor, row: tl.tensor, rows: int, classes: int, ignore_index: tl.tensor) -> tl.tensor:
    """The rows' labels, and −1 where there is none that is in range."""
    label = tl.load(target + row, row < rows, other=-1)
    return tl.where((label >= 0) & (label < classes) & (label != ignore_index), label, -1).to(tl.int32)


@kernel()
def tile_sums_kernel(
    unit_x: tl.tensor, weight: tl.tensor, target: tl.tensor, sums: tl.tensor, expected: tl.tensor, scale: tl.tensor,
    fixed_scale: float, rows: int, classes: int, ignore_index: tl.int64, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of rows and a span of the classes, the sums over the unlabelled classes.

    `expected` [B, spans, LANES] gets Σ exp(logit − top)·direction.
    """
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    span = tl.program_id(1)
    spans = tl.num_programs(1)
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    x = _load_rows(unit_x, row, rows, WIDTH, LANES)
    label = _load_label(target, row, rows, classes, ignore_index)
    top = tl.full([TILE], -float("inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    by_scale = tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, LANES], tl.float32)
    for start in range(span * STEP, classes, spans * STEP):
        column = start + tl.arange(0, STEP)
        directions = _to_unit(_load_rows(weight, column, classes, WIDTH, LANES))[0].to(x.dtype)
        cosine = dot(x, tl.trans(directions), None, "ieee")
        z = tl.where((column[None, :] < classes) & (column[None, :] != label[:, None]), s * cosine, -float("inf"))
        new_top = tl.maximum(top, tl.max(z, 1))
        origin = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay = tl.exp(top - origin)
        term = tl.exp(z - origin[:, None])
        top = new_top
        total = total * decay + tl.sum(term, 1)
        if scale is not None:
            by_scale = by_scale * decay + tl.sum(term * cosine, 1)
        if expected is not None:
            weighted = dot((term * FLOAT16_LARGEST).to(x.dtype), directions, weighted * decay[:, None], "ieee")
    store_sums(sums + row, span, tl.cast(rows, tl.int64), top, total, 0.0, by_scale, row < rows)
    if expected is not None:
        at = (row[:, None] * spans + span) * LANES + tl.arange(0, LANES)[None, :]
        tl.store(expected + at, weighted * (1 / FLOAT16_LARGEST), row[:, None] < rows)


@kernel()
def tile_x_gradient_kernel(
    x: tl.tensor, weight: tl.tensor, target: tl.tensor, sums: tl.tensor, expected: tl.tensor, slopes: tl.tensor,
    d_x: tl.tensor, scale: tl.tensor, fixed_scale: float, spans: int, classes: int, ignore_index: tl.int64,
    WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One row's loss differentiated by the row, from its spans and its label."""
    row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    top = tl.load(slopes + MAX_LOGIT * rows + row)
    weighted = tl.zeros([32, LANES], tl.float32)
    for start in range(0, spans, 32):
        span = (start + tl.arange(0, 32))[:, None]
        tops = tl.load(sums + (4 * span + MAX_LOGIT) * rows + row, span < spans, other=-float("inf"))
        of_spans = tl.load(expected + (row * spans + span) * LANES + lane[None, :], span < spans, other=0.0)
        weighted += tl.exp(tops - top) * of_spans
    label = _load_label(target, row, rows, classes, ignore_index).to(tl.int64)
    direction = _to_unit(tl.load(weight + label * WIDTH + lane, (label >= 0) & (lane < WIDTH), other=0.0))[0]
    d_unit = s * tl.load(slopes + TOTAL * rows + row) * tl.sum(weighted, 0)
    d_unit += tl.load(slopes + LABEL_GRADIENTS * rows + row) * direction
    at = row * WIDTH + lane
    unit_x, inverse = _to_unit(tl.load(x + at, lane < WIDTH, other=0.0))
    tl.store(d_x + at, _through_unit(unit_x, inverse, d_unit), lane < WIDTH)


@kernel(aligned=["class_stride", "feature_stride"])
def tile_weight_gradient_kernel(
    unit_x: tl.tensor, weight: tl.tensor, target: tl.tensor, slopes: tl.tensor, factors: tl.tensor, unit: tl.tensor,
    d_weight: tl.tensor, class_stride: tl.int64, feature_stride: tl.int64, scale: tl.tensor, fixed_scale: float,
    rows: int, classes: int, ignore_index: tl.int64, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a tile of classes: summed over all rows in float32, scaled, and rounded once."""
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    s = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    step = 1.0 if unit is None else tl.load(unit)
    directions, inverse = _to_unit(_load_rows(weight, column, classes, WIDTH, LANES))
    directions = directions.to(unit_x.dtype.element_ty)
    total = tl.zeros([TILE, LANES], tl.float32)
    for start in range(0, rows, STEP):
        row = (start + tl.arange(0, STEP)).to(tl.int64)
        live = row < rows
        x = _load_rows(unit_x, row, rows, WIDTH, LANES)
        label = _load_label(target, row, rows, classes, ignore_index)
        factor = tl.load(factors + row, live, other=0.0) * (1 / step)
        top = tl.load(slopes + MAX_LOGIT * tl.cast(rows, tl.int64) + row, live, other=float("inf"))
        d_total = tl.load(slopes + TOTAL * tl.cast(rows, tl.int64) + row, live, other=0.0) * (s * factor)
        d_label = tl.load(slopes + LABEL_GRADIENTS * tl.cast(rows, tl.int64) + row, live, other=0.0) * factor
        z = s * dot(directions, tl.trans(x), None, "ieee")  # [classes, rows]
        d_cosine = tl.exp(z - top[None, :]) * d_total[None, :]
        d_cosine = tl.where(column[:, None] == label[None, :], d_label[None, :], d_cosine)
        total = dot(d_cosine.to(x.dtype), x, total, "ieee")
    lane = tl.arange(0, LANES)[None, :]
    place = column[:, None].to(tl.int64)
    real = (place < classes) & (lane < WIDTH)
    gradient = _through_unit(directions.to(tl.float32), inverse, total * step)
    tl.store(d_weight + place * class_stride + lane.to(tl.int64) * feature_stride, gradient, real)


def _tiles(size: int) -> int:
    return -(-size // TILE.value)


def _head_arguments(weight: Tensor, args: LossArgs) -> dict[str, Any]:
    """What all three kernels take."""
    classes, width = weight.shape
    return {
        "scale": args.scale,
        "fixed_scale": args.fixed_scale,
        "classes": classes,
        "ignore_index": args.ignore_index,
        "WIDTH": width,
        "LANES": max(1 << (width - 1).bit_length(), 16),
        **warps(4 if backends.capability(weight.device) == (9, 0) else 8),  # other chips would spill with four
    }


def forward(x: Tensor, weight: Tensor, dtype: torch.dtype, for_x: bool, out: RowResults, args: LossArgs) -> Kept:
    """Fills `out`, with products in `dtype`."""
    x = x.contiguous()
    weight = weight.contiguous()
    rows = x.shape[0]
    head = _head_arguments(weight, args)
    unit_x = torch.empty_like(x, dtype=dtype)
    unit_pair(x, None, unit_x, weight, None, unit_x[:0])

    spans = max(min(_tiles(weight.shape[0]), PROGRAMS // _tiles(rows)), 1)
    sums = out.losses.new_empty(spans, 4, rows)
    expected = sums.new_empty(rows, spans, head["LANES"]) if for_x else None
    tile_sums_kernel[_tiles(rows), spans](unit_x, weight, args.target, sums, expected, rows=rows, **head, num_stages=2)
    slopes = join(sums, unit_x, weight, 0, out, args)
    if not for_x:
        return Kept(slopes, unit_x, None)
    d_x = sums.new_empty(x.shape)
    tile_x_gradient_kernel[(rows,)](x, weight, args.target, sums, expected, slopes, d_x, spans=spans, **head)
    return Kept(slopes, unit_x, d_x)


def backward(
    x: Tensor, weight: Tensor, kept: Kept, factors: Tensor, unit: Tensor | None, out: GradientBuffers, args: LossArgs
) -> None:
    """Fills `out`, for these upstream gradients of the rows' losses."""
    if out.x is not None:
        assert kept.d_x is not None
        torch.mul(kept.d_x, factors[:, None], out=out.x)
    if out.weight is not None:
        tile_weight_gradient_kernel[(_tiles(weight.shape[0]),)](
            *(kept.unit_x, weight.contiguous(), args.target, kept.slopes, factors, unit),
            d_weight=out.weight,
            class_stride=out.weight.stride(0),
            feature_stride=out.weight.stride(1),
            rows=x.shape[0],
            **_head_arguments(weight, args),
            num_stages=2,
        )
