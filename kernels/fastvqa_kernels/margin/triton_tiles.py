"""A narrow ArcFace head in Triton, with no logit in memory and no normalised copy of the weight.

The logits of x [B, WIDTH] and the weight [C, WIDTH] are made tile by tile, with the whole width in one product, padded
to LANES. The forward pass runs along the classes, and gets x's gradient on the way, as flash attention gets its output.
The backward pass runs along the rows, and makes the logits again for the weight's gradient. No sum uses atomics, so
results repeat bit for bit.

A row has one label, and only that class has a margin. The other classes are split into "spans", each of which one
program sums. `join`, of cross_entropy/triton_spans.py, adds a row's spans to its label's logit. It gives the loss and
the row's "slopes": the largest logit, and the loss's derivatives in the sum of exponentials and in the label's cosine.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core import backends
from .._core.triton_blocks import dot
from .._core.triton_launch import kernel, warps
from ..cross_entropy.by_class import Kept
from ..cross_entropy.rows import GradientBuffers, LossArgs, RowResults
from ..cross_entropy.triton_spans import FLOAT16_LARGEST, LABEL_GRADIENTS, MAX_LOGIT, PROGRAMS, TOTAL, join, store_sums
from .triton import unit_pair

TILE = tl.constexpr(64)  # the rows or classes that a program owns: the fewest that Hopper's wgmma takes
STEP = tl.constexpr(32)  # the classes or rows that it then takes at a time; more would spill registers
SPANS_AT_ONCE = tl.constexpr(32)


@triton.jit
def _load_rows(matrix: tl.tensor, row: tl.tensor, rows: int, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Load these rows of a matrix [rows, WIDTH] as a tile that is LANES wide, with zeros outside the matrix."""
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(matrix + row[:, None].to(tl.int64) * WIDTH + lane, (row[:, None] < rows) & (lane < WIDTH), other=0.0)


@triton.jit
def _normalise(vectors: tl.tensor) -> tuple:
    """Return the vectors along the last axis at unit length in float32, and one over their lengths. Zero stays zero."""
    vectors = vectors.to(tl.float32)
    squares = tl.sum(vectors * vectors, -1, keep_dims=True)
    inverse_norm = tl.div_rn(1.0, tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))
    return vectors * inverse_norm, inverse_norm


@triton.jit
def _normalise_backward(unit: tl.tensor, inverse_norm: tl.tensor, gradient: tl.tensor) -> tl.tensor:
    """Take a gradient back through `_normalise`, whose results are the first two arguments."""
    return (gradient - unit * tl.sum(unit * gradient, -1, keep_dims=True)) * inverse_norm


@triton.jit
def _load_label(target: tl.tensor, row: tl.tensor, rows: int, classes: int, ignore_index: tl.tensor) -> tl.tensor:
    """Return the rows' labels, with −1 for one that is ignored or out of range."""
    label = tl.load(target + row, row < rows, other=-1)
    return tl.where((label >= 0) & (label < classes) & (label != ignore_index), label, -1).to(tl.int32)


@kernel()
def tile_sums_kernel(
    unit_x: tl.tensor,  # [rows, WIDTH], in the products' dtype
    weight: tl.tensor,  # [classes, WIDTH]
    target: tl.tensor,  # [rows]
    sums: tl.tensor,  # written: [spans, 4, rows], for `join`
    weighted_units: tl.tensor,  # written: [rows, spans, LANES], or None if x wants no gradient
    scale: tl.tensor,  # 0-d, or None for `fixed_scale`
    fixed_scale: float,
    rows: int,
    classes: int,
    ignore_index: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write the softmax's sums over the unlabelled classes, for a tile of rows and one span.

    `weighted_units` gets Σ exp(logit − largest logit)·(the class's weight at unit length).
    """
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    span = tl.program_id(1)
    spans = tl.num_programs(1)
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    x = _load_rows(unit_x, row, rows, WIDTH, LANES)
    label = _load_label(target, row, rows, classes, ignore_index)

    max_logit = tl.full([TILE], -float("inf"), tl.float32)
    sum_exp = tl.zeros([TILE], tl.float32)
    scale_slope = tl.zeros([TILE], tl.float32)  # the derivative of `sum_exp` in the scale
    weighted_sum = tl.zeros([TILE, LANES], tl.float32)
    for start in range(span * STEP, classes, spans * STEP):
        column = start + tl.arange(0, STEP)
        unit_weight, _ = _normalise(_load_rows(weight, column, classes, WIDTH, LANES))
        unit_weight = unit_weight.to(x.dtype)
        cosine = dot(x, tl.trans(unit_weight), None, "ieee")
        is_unlabelled = (column[None, :] < classes) & (column[None, :] != label[:, None])
        logits = tl.where(is_unlabelled, logit_scale * cosine, -float("inf"))
        new_max = tl.maximum(max_logit, tl.max(logits, 1))
        origin = tl.where(new_max == -float("inf"), 0.0, new_max)  # −inf less −inf would be NaN
        rescale = tl.exp(max_logit - origin)
        exponentials = tl.exp(logits - origin[:, None])
        max_logit = new_max
        sum_exp = sum_exp * rescale + tl.sum(exponentials, 1)
        if scale is not None:
            scale_slope = scale_slope * rescale + tl.sum(exponentials * cosine, 1)
        if weighted_units is not None:
            magnified = (exponentials * FLOAT16_LARGEST).to(x.dtype)  # so that small terms survive in float16
            weighted_sum = dot(magnified, unit_weight, weighted_sum * rescale[:, None], "ieee")

    store_sums(sums + row, span, tl.cast(rows, tl.int64), max_logit, sum_exp, 0.0, scale_slope, row < rows)
    if weighted_units is not None:
        offset = (row[:, None] * spans + span) * LANES + tl.arange(0, LANES)[None, :]
        tl.store(weighted_units + offset, weighted_sum * (1 / FLOAT16_LARGEST), row[:, None] < rows)


@kernel()
def tile_x_gradient_kernel(
    x: tl.tensor,  # [B, WIDTH], not normalised
    weight: tl.tensor,
    target: tl.tensor,
    sums: tl.tensor,  # from `tile_sums_kernel`, as is the next
    weighted_units: tl.tensor,
    slopes: tl.tensor,  # from `join`
    d_x: tl.tensor,  # written: [B, WIDTH]
    scale: tl.tensor,
    fixed_scale: float,
    spans: int,
    classes: int,
    ignore_index: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write the derivative of one row's loss in that row of x, from its spans and its label."""
    row = tl.program_id(0).to(tl.int64)
    rows = tl.num_programs(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    max_logit = tl.load(slopes + MAX_LOGIT * rows + row)
    weighted_sum = tl.zeros([SPANS_AT_ONCE, LANES], tl.float32)
    for first_span in range(0, spans, SPANS_AT_ONCE):
        span = (first_span + tl.arange(0, SPANS_AT_ONCE))[:, None]
        span_max = tl.load(sums + (4 * span + MAX_LOGIT) * rows + row, span < spans, other=-float("inf"))
        span_sum = tl.load(weighted_units + (row * spans + span) * LANES + lane[None, :], span < spans, other=0.0)
        weighted_sum += tl.exp(span_max - max_logit) * span_sum

    label = _load_label(target, row, rows, classes, ignore_index).to(tl.int64)
    label_unit, _ = _normalise(tl.load(weight + label * WIDTH + lane, (label >= 0) & (lane < WIDTH), other=0.0))
    d_unit_x = logit_scale * tl.load(slopes + TOTAL * rows + row) * tl.sum(weighted_sum, 0)
    d_unit_x += tl.load(slopes + LABEL_GRADIENTS * rows + row) * label_unit
    offset = row * WIDTH + lane
    unit_x, inverse_norm = _normalise(tl.load(x + offset, lane < WIDTH, other=0.0))
    tl.store(d_x + offset, _normalise_backward(unit_x, inverse_norm, d_unit_x), lane < WIDTH)


@kernel(aligned=["class_stride", "feature_stride"])
def tile_weight_gradient_kernel(
    unit_x: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    slopes: tl.tensor,  # from `join`
    row_gradients: tl.tensor,  # [rows]: the upstream gradient of each row's loss
    float16_unit: tl.tensor,  # 0-d: the unit in which float16 holds the cosines' gradient, or None for 1
    d_weight: tl.tensor,  # written: [classes, WIDTH]
    class_stride: tl.int64,
    feature_stride: tl.int64,
    scale: tl.tensor,
    fixed_scale: float,
    rows: int,
    classes: int,
    ignore_index: tl.int64,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write the gradient of a tile of classes. It is summed over all rows in float32, scaled, and rounded once."""
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    logit_scale = fixed_scale if scale is None else tl.load(scale).to(tl.float32)
    gradient_unit = 1.0 if float16_unit is None else tl.load(float16_unit)
    unit_weight, inverse_norm = _normalise(_load_rows(weight, column, classes, WIDTH, LANES))
    unit_weight = unit_weight.to(unit_x.dtype.element_ty)
    slope_stride = tl.cast(rows, tl.int64)

    d_unit_weight = tl.zeros([TILE, LANES], tl.float32)
    for start in range(0, rows, STEP):
        row = (start + tl.arange(0, STEP)).to(tl.int64)
        is_row = row < rows
        x = _load_rows(unit_x, row, rows, WIDTH, LANES)
        label = _load_label(target, row, rows, classes, ignore_index)
        factor = tl.load(row_gradients + row, is_row, other=0.0) * (1 / gradient_unit)
        max_logit = tl.load(slopes + MAX_LOGIT * slope_stride + row, is_row, other=float("inf"))
        d_sum_exp = tl.load(slopes + TOTAL * slope_stride + row, is_row, other=0.0) * (logit_scale * factor)
        d_label = tl.load(slopes + LABEL_GRADIENTS * slope_stride + row, is_row, other=0.0) * factor
        logits = logit_scale * dot(unit_weight, tl.trans(x), None, "ieee")  # [classes, rows]
        d_cosine = tl.exp(logits - max_logit[None, :]) * d_sum_exp[None, :]
        d_cosine = tl.where(column[:, None] == label[None, :], d_label[None, :], d_cosine)
        d_unit_weight = dot(d_cosine.to(x.dtype), x, d_unit_weight, "ieee")

    lane = tl.arange(0, LANES)[None, :]
    weight_row = column[:, None].to(tl.int64)
    in_bounds = (weight_row < classes) & (lane < WIDTH)
    gradient = _normalise_backward(unit_weight.to(tl.float32), inverse_norm, d_unit_weight * gradient_unit)
    tl.store(d_weight + weight_row * class_stride + lane.to(tl.int64) * feature_stride, gradient, in_bounds)


def _count_tiles(size: int) -> int:
    return (size + TILE.value - 1) // TILE.value


def _head_arguments(weight: Tensor, args: LossArgs) -> dict[str, Any]:
    """Return the arguments and launch options that all three kernels take. The weight is contiguous."""
    classes, width = weight.shape
    is_hopper = backends.capability(weight.device) == (9, 0)
    return {
        "weight": weight,
        "target": args.target,
        "scale": args.scale,
        "fixed_scale": args.fixed_scale,
        "classes": classes,
        "ignore_index": args.ignore_index,
        "WIDTH": width,
        "LANES": max(1 << (width - 1).bit_length(), 16),
        **warps(4 if is_hopper else 8),  # other chips would spill with four
    }


def forward(x: Tensor, weight: Tensor, dtype: torch.dtype, for_x: bool, out: RowResults, args: LossArgs) -> Kept:
    """Fill `out`, with products in `dtype`, and return what `backward` needs. `for_x` prepares x's gradient too."""
    x = x.contiguous()
    weight = weight.contiguous()
    rows = x.shape[0]
    head = _head_arguments(weight, args)
    unit_x = torch.empty_like(x, dtype=dtype)
    skipped = unit_x[:0]  # an empty output, since the kernels below normalise the weight themselves
    unit_pair(x=x, grad_x=None, x_out=unit_x, weight=weight, grad_weight=None, weight_out=skipped)

    row_tiles = _count_tiles(rows)
    spans = max(min(_count_tiles(weight.shape[0]), PROGRAMS // row_tiles), 1)
    sums = out.losses.new_empty(spans, 4, rows)
    weighted_units = sums.new_empty(rows, spans, head["LANES"]) if for_x else None
    tile_sums_kernel[row_tiles, spans](
        unit_x=unit_x, sums=sums, weighted_units=weighted_units, rows=rows, **head, num_stages=2
    )
    slopes = join(sums, unit_x, weight, 0, out, args)
    if not for_x:
        return Kept(slopes, unit_x, None)
    d_x = sums.new_empty(x.shape)
    tile_x_gradient_kernel[(rows,)](
        x=x, sums=sums, weighted_units=weighted_units, slopes=slopes, d_x=d_x, spans=spans, **head
    )
    return Kept(slopes, unit_x, d_x)


def backward(
    x: Tensor, weight: Tensor, kept: Kept, factors: Tensor, unit: Tensor | None, out: GradientBuffers, args: LossArgs
) -> None:
    """Fill the gradients in `out`, given `factors` [B], the upstream gradients of the rows' losses.

    `unit` is the 0-d unit in which float16 holds the cosines' gradient, and None in other dtypes.
    """
    if out.x is not None:
        assert kept.d_x is not None
        torch.mul(kept.d_x, factors[:, None], out=out.x)
    if out.weight is not None:
        tile_weight_gradient_kernel[(_count_tiles(weight.shape[0]),)](
            unit_x=kept.unit_x,
            slopes=kept.slopes,
            row_gradients=factors,
            float16_unit=unit,
            d_weight=out.weight,
            class_stride=out.weight.stride(0),
            feature_stride=out.weight.stride(1),
            rows=x.shape[0],
            **_head_arguments(weight.contiguous(), args),
            num_stages=2,
        )
