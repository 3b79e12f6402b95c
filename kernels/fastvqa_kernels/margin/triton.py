"""Margin logits and row normalisation in Triton. Given an upstream gradient, each kernel is its own backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.labels import NO_LABEL
from .._core.triton_common import require
from .._core.triton_launch import kernel, warps
from ..cross_entropy.triton_margins import apply_margin, require_radians

TILE = 1024  # elements for each program of four warps: 16 bytes of half precision for each thread
_NO_LABEL = tl.constexpr(NO_LABEL)


@triton.jit
def _margin_tile(
    cosine: tl.tensor,
    margin: tl.tensor,
    target: tl.tensor,
    grad_output: tl.tensor,
    out: tl.tensor,
    d_margin: tl.tensor,
    start: tl.tensor,
    in_bounds: tl.tensor,
    classes: int,
    labels: int,
    scale: float,
    KIND: tl.constexpr,
    MARGIN_AXES: tl.constexpr,
    GRAD_AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Do the work of `margin_logits_kernel` on the elements from `start` on that are `in_bounds`."""
    offset = start + tl.arange(0, BLOCK)
    from_first_row = (start % classes).to(tl.int32) + tl.arange(0, BLOCK)  # so that each lane divides in 32 bits
    row = start // classes + from_first_row // classes
    column = from_first_row % classes
    plain = tl.load(cosine + offset, in_bounds, other=0.0).to(tl.float32)
    if MARGIN_AXES == "BC":
        angle = tl.load(margin + offset, in_bounds, other=0.0).to(tl.float32)
    elif MARGIN_AXES == "B":
        angle = tl.load(margin + row, in_bounds, other=0.0).to(tl.float32)
    elif MARGIN_AXES == "C":
        angle = tl.load(margin + column, in_bounds, other=0.0).to(tl.float32)
    else:
        angle = tl.zeros([BLOCK], tl.float32) + tl.load(margin).to(tl.float32)
    require_radians(angle)

    # A result in half precision may use the hardware's approximate sine and cosine.
    with_margin, cosine_slope, margin_slope = apply_margin(plain, angle, KIND, out.dtype.element_ty != tl.float32)
    if target is not None:
        is_label = column < 0  # false in every lane
        for k in range(labels):
            label = tl.load(target + row * labels + k, in_bounds, other=0)
            require(((label >= 0) & (label < classes)) | (label == _NO_LABEL), "target is out of range")
            is_label |= column == label
        with_margin = tl.where(is_label, with_margin, plain)
        cosine_slope = tl.where(is_label, cosine_slope, 1.0)
        margin_slope = tl.where(is_label, margin_slope, 0.0)

    if grad_output is None:
        tl.store(out + offset, scale * with_margin, in_bounds)
    else:
        grad_offset = offset if GRAD_AXES == "BC" else column
        gradient = scale * tl.load(grad_output + grad_offset, in_bounds, other=0.0).to(tl.float32)
        tl.store(out + offset, gradient * cosine_slope, in_bounds)
        if d_margin is not None:
            tl.store(d_margin + offset, gradient * margin_slope, in_bounds)


@kernel(checked=True)
def margin_logits_kernel(
    cosine: tl.tensor,  # [B, C], of `size` elements
    margin: tl.tensor,
    target: tl.tensor,  # [B, labels], or None to give every class its margin
    grad_output: tl.tensor,  # None in the forward pass
    out: tl.tensor,  # written: [B, C]
    d_margin: tl.tensor,  # written: [B, C], or None
    size: tl.int64,
    classes: int,
    labels: int,
    scale: float,
    KIND: tl.constexpr,
    MARGIN_AXES: tl.constexpr,  # the axes along which the margin varies: "BC", "B", "C" or ""
    GRAD_AXES: tl.constexpr,  # the same for `grad_output`: "BC" or "C"
    BLOCK: tl.constexpr,
) -> None:
    """Write one block of the margin logits or, given `grad_output`, of the gradients.

    Blocks run across the rows, and all but the last need no mask, so loads are wide at any number of classes.
    """
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if start + BLOCK <= size:
        every_lane = tl.full([BLOCK], 1, tl.int1)
        _margin_tile(
            cosine, margin, target,
            grad_output, out, d_margin,
            start, every_lane,
            classes, labels, scale,
            KIND, MARGIN_AXES, GRAD_AXES, BLOCK,
        )  # fmt: skip
    else:
        in_bounds = start + tl.arange(0, BLOCK) < size
        _margin_tile(
            cosine, margin, target,
            grad_output, out, d_margin,
            start, in_bounds,
            classes, labels, scale,
            KIND, MARGIN_AXES, GRAD_AXES, BLOCK,
        )  # fmt: skip


def margin_logits(
    cosine: Tensor,
    margin: Tensor,
    target: Tensor | None,
    grad_output: Tensor | None,
    out: Tensor,
    d_margin: Tensor | None,
    kind: str,
    scale: float,
) -> None:
    """Fill `out` [B, C] with the margin logits or, given `grad_output`, with the cosines' gradient.

    The margin is [B or 1, C or 1], and `grad_output` [B or 1, C]. `d_margin` [B, C] gets the margin's gradient at
    each cosine, if it is given.
    """
    size = cosine.numel()
    if size == 0:
        return
    margin_axes = ""
    if margin.shape[0] > 1:
        margin_axes += "B"
    if margin.shape[1] > 1:
        margin_axes += "C"
    gradient_is_one_row = grad_output is not None and grad_output.shape != cosine.shape
    margin_logits_kernel[((size + TILE - 1) // TILE,)](
        cosine=cosine,
        margin=margin,
        target=target,
        grad_output=grad_output,
        out=out,
        d_margin=d_margin,
        size=size,
        classes=cosine.shape[1],
        labels=0 if target is None else target.shape[1],
        scale=scale,
        KIND=kind,
        MARGIN_AXES=margin_axes,
        GRAD_AXES="C" if gradient_is_one_row else "BC",
        BLOCK=TILE,
    )


@triton.jit
def _unit_rows(
    x: tl.tensor,
    grad_output: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    rows: int,
    width: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one tile of x's rows at unit length or, given `grad_output`, their gradient. A zero row stays zero."""
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.zeros([ROWS, BLOCK], tl.float32)
    x_times_gradient = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        offset = row * width + column
        in_bounds = (row < rows) & (column < width)
        value = tl.load(x + offset, in_bounds, other=0.0).to(tl.float32)
        squares += value * value
        if grad_output is not None:
            x_times_gradient += value * tl.load(grad_output + offset, in_bounds, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(squares, 1))[:, None]
    inverse_norm = tl.div_rn(1.0, tl.where(norm == 0, 1.0, norm))
    radial = tl.sum(x_times_gradient, 1)[:, None] * inverse_norm  # the gradient's component along the row

    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        offset = row * width + column
        in_bounds = (row < rows) & (column < width)
        unit = tl.load(x + offset, in_bounds, other=0.0).to(tl.float32) * inverse_norm
        if grad_output is None:
            tl.store(out + offset, unit, in_bounds)
        else:
            tangent = tl.load(grad_output + offset, in_bounds, other=0.0).to(tl.float32) - unit * radial
            tl.store(out + offset, tangent * inverse_norm, in_bounds)


@kernel(aligned=["width"])
def unit_pair_kernel(
    x: tl.tensor,
    grad_x: tl.tensor,
    x_out: tl.tensor,
    weight: tl.tensor,
    grad_weight: tl.tensor,
    weight_out: tl.tensor,
    x_rows: int,
    weight_rows: int,
    width: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run `_unit_rows` on one tile. The first programs take x's rows, and the others the weight's."""
    tile = tl.program_id(0)
    x_tiles = tl.cdiv(x_rows, ROWS)
    if tile < x_tiles:
        _unit_rows(x, grad_x, x_out, tile, x_rows, width, ROWS, BLOCK)
    else:
        _unit_rows(weight, grad_weight, weight_out, tile - x_tiles, weight_rows, width, ROWS, BLOCK)


def unit_pair(
    x: Tensor, grad_x: Tensor | None, x_out: Tensor, weight: Tensor, grad_weight: Tensor | None, weight_out: Tensor
) -> None:
    """Write the rows of x and of the weight at unit length or, given their gradients, take those back through that.

    It is one launch for both. An empty output is skipped.
    """
    x_rows = x_out.shape[0]
    weight_rows = weight_out.shape[0]
    width = x.shape[1]
    block = min(max(1 << (width - 1).bit_length(), 8), TILE)
    tile_rows = 2 * TILE // block
    x_tiles = (x_rows + tile_rows - 1) // tile_rows
    weight_tiles = (weight_rows + tile_rows - 1) // tile_rows
    tiles = x_tiles + weight_tiles
    if tiles == 0:
        return
    unit_pair_kernel[(tiles,)](
        x=x,
        grad_x=grad_x,
        x_out=x_out,
        weight=weight,
        grad_weight=grad_weight,
        weight_out=weight_out,
        x_rows=x_rows,
        weight_rows=weight_rows,
        width=width,
        ROWS=tile_rows,
        BLOCK=block,
        **warps(4),
    )
