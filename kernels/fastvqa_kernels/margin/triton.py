"""Margin logits and row normalisation in Triton. Each kernel is its own backward pass, given the upstream gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_common import require
from .._core.triton_launch import kernel, warps
from ..cross_entropy.triton_margins import apply_margin, require_radians

TILE = 1024  # elements for each program of four warps: 16 bytes of half precision for each thread


@triton.jit
def _margin_tile(
    cosine: tl.tensor, margin: tl.tensor, target: tl.tensor, grad_output: tl.tensor, out: tl.tensor,
    d_margin: tl.tensor, start: tl.tensor, live: tl.tensor, classes: int, width: int, scale: float,
    KIND: tl.constexpr, MARGIN_AXES: tl.constexpr, GRAD_AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, past_row = start + tl.arange(0, BLOCK), (start % classes).to(tl.int32) + tl.arange(0, BLOCK)
    row, column = start // classes + past_row // classes, past_row % classes
    value = tl.load(cosine + at, live, other=0.0).to(tl.float32)
    if MARGIN_AXES == "":
        angle = tl.zeros([BLOCK], tl.float32) + tl.load(margin).to(tl.float32)
    else:
        place = at if MARGIN_AXES == "BC" else row if MARGIN_AXES == "B" else column
        angle = tl.load(margin + place, live, other=0.0).to(tl.float32)
    require_radians(angle)
    z, by_cosine, by_margin = apply_margin(value, angle, KIND, out.dtype.element_ty != tl.float32)
    if target is not None:
        labelled = column < 0
        for k in range(width):
            label = tl.load(target + row * width + k, live, other=0)
            require(((label >= 0) & (label < classes)) | (label == -100), "target is out of range")
            labelled |= column == label
        z = tl.where(labelled, z, value)
        by_cosine, by_margin = tl.where(labelled, by_cosine, 1.0), tl.where(labelled, by_margin, 0.0)
    if grad_output is None:
        tl.store(out + at, scale * z, live)
    else:
        gradient = scale * tl.load(grad_output + (at if GRAD_AXES == "BC" else column), live, other=0.0).to(tl.float32)
        tl.store(out + at, gradient * by_cosine, live)
        if d_margin is not None:
            tl.store(d_margin + at, gradient * by_margin, live)


@kernel(checked=True)
def margin_logits_kernel(
    cosine: tl.tensor, margin: tl.tensor, target: tl.tensor, grad_output: tl.tensor, out: tl.tensor,
    d_margin: tl.tensor, size: tl.int64, classes: int, width: int, scale: float,
    KIND: tl.constexpr, MARGIN_AXES: tl.constexpr, GRAD_AXES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles run across the rows, and all but the last need no mask, so loads are wide at any number of classes."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if start + BLOCK <= size:
        _margin_tile(
            cosine, margin, target, grad_output, out, d_margin, start, tl.full([BLOCK], 1, tl.int1), classes, width,
            scale, KIND, MARGIN_AXES, GRAD_AXES, BLOCK,
        )  # fmt: skip
    else:
        _margin_tile(
            cosine, margin, target, grad_output, out, d_margin, start, start + tl.arange(0, BLOCK) < size, classes,
            width, scale, KIND, MARGIN_AXES, GRAD_AXES, BLOCK,
        )  # fmt: skip


def margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, grad_output: Tensor | None, out: Tensor,
    d_margin: Tensor | None, kind: str, scale: float,
) -> None:  # fmt: skip
    if size := cosine.numel():
        margin_logits_kernel[(-(-size // TILE),)](
            *(cosine, margin, target, grad_output, out, d_margin),
            size=size,
            classes=cosine.shape[1],
            width=0 if target is None else target.shape[1],
            scale=scale,
            KIND=kind,
            MARGIN_AXES="B" * (margin.shape[0] > 1) + "C" * (margin.shape[1] > 1),
            GRAD_AXES="BC" if grad_output is None or grad_output.shape == cosine.shape else "C",
            BLOCK=TILE,
        )


@triton.jit
def _unit_rows(
    x: tl.tensor, grad_output: tl.tensor, out: tl.tensor, tile: tl.tensor, rows: int, width: int,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    squares, along = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, live = row * width + column, (row < rows) & (column < width)
        value = tl.load(x + at, live, other=0.0).to(tl.float32)
        squares += value * value
        if grad_output is not None:
            along += value * tl.load(grad_output + at, live, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(squares, 1))[:, None]
    inverse = tl.div_rn(1.0, tl.where(norm == 0, 1.0, norm))
    radial = tl.sum(along, 1)[:, None] * inverse
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, live = row * width + column, (row < rows) & (column < width)
        value = tl.load(x + at, live, other=0.0).to(tl.float32) * inverse
        if grad_output is not None:
            value = (tl.load(grad_output + at, live, other=0.0).to(tl.float32) - value * radial) * inverse
        tl.store(out + at, value, live)


@kernel(aligned=["width"])
def unit_pair_kernel(
    x: tl.tensor, grad_x: tl.tensor, x_out: tl.tensor, weight: tl.tensor, grad_weight: tl.tensor,
    weight_out: tl.tensor, x_rows: int, weight_rows: int, width: int, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tile, x_tiles = tl.program_id(0), tl.cdiv(x_rows, ROWS)
    if tile < x_tiles:
        _unit_rows(x, grad_x, x_out, tile, x_rows, width, ROWS, BLOCK)
    else:
        _unit_rows(weight, grad_weight, weight_out, tile - x_tiles, weight_rows, width, ROWS, BLOCK)


def unit_pair(
    x: Tensor, grad_x: Tensor | None, x_out: Tensor, weight: Tensor, grad_weight: Tensor | None, weight_out: Tensor
) -> None:
    """Normalises the rows of both in one launch, or takes a gradient back through that. An empty output is skipped."""
    x_rows, weight_rows, width = x_out.shape[0], weight_out.shape[0], x.shape[1]
    block = min(max(1 << (width - 1).bit_length(), 8), TILE)
    rows = 2 * TILE // block
    if tiles := -(-x_rows // rows) - (-weight_rows // rows):
        unit_pair_kernel[(tiles,)](
            x, grad_x, x_out, weight, grad_weight, weight_out, x_rows, weight_rows, width, ROWS=rows, BLOCK=block,
            **warps(4),
        )  # fmt: skip
