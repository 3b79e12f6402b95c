"""Margin logits and row normalisation in Triton. Each kernel is its own backward pass, given `grad_output`."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.labels import assert_target
from .._core.triton_common import ROW_CONFIGS, autotune, sincos


@triton.jit
def shift(cosine: tl.tensor, margin: tl.tensor, scale: float, KIND: tl.constexpr) -> tuple:
    """The logit, and its slopes in the cosine and in the margin."""
    if KIND == 2:
        z, d_cosine, d_margin = cosine - margin, 1.0, -1.0
    else:
        sin_m, cos_m = sincos(margin)
        square = (1 - cosine) * (1 + cosine)
        off_pole, past_pi = square > 1e-12, cosine <= -cos_m
        root = tl.sqrt(tl.where(off_pole, square, 1.0))
        sine, cotangent = tl.where(off_pole, root, 0.0), tl.where(off_pole, cosine / root, 0.0)
        z = tl.where(past_pi, cosine - margin * sin_m, cosine * cos_m - sine * sin_m)
        d_cosine = tl.where(past_pi, 1.0, cos_m + cotangent * sin_m)
        d_margin = -tl.where(past_pi, sin_m + margin * cos_m, cosine * sin_m + sine * cos_m)
    return scale * z, scale * d_cosine, scale * d_margin


@autotune(ROW_CONFIGS, key=["classes", "KIND"])
@triton.jit
def margin_logits_kernel(
    cosine: tl.tensor, margin: tl.tensor, target: tl.tensor, grad_output: tl.tensor, out: tl.tensor,
    d_margin: tl.tensor, classes: int, width: int, margin_row: int, margin_column: int, upstream_row: int,
    scale: float, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(classes, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    live, at = column < classes, row * classes + column
    value = tl.load(cosine + at, live, other=0.0).to(tl.float32)
    angle = tl.load(margin + row * margin_row + column * margin_column, live, other=0.0).to(tl.float32)
    z, by_cosine, by_margin = shift(value, angle, scale, KIND)
    if target is not None:
        labelled = column < 0
        for k in range(width):
            labelled |= column == tl.load(target + row * width + k)
        z = tl.where(labelled, z, scale * value)
        by_cosine, by_margin = tl.where(labelled, by_cosine, scale), tl.where(labelled, by_margin, 0.0)
    if grad_output is None:
        tl.store(out + at, z, live)
    else:
        gradient = tl.load(grad_output + row * upstream_row + column, live, other=0.0).to(tl.float32)
        tl.store(out + at, gradient * by_cosine, live)
        if d_margin is not None:
            tl.store(d_margin + at, gradient * by_margin, live)


@autotune(ROW_CONFIGS[:2], key=["width"])
@triton.jit
def unit_rows_kernel(x: tl.tensor, grad_output: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * width
    squares, along = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(x + at + i, i < width, other=0.0).to(tl.float32)
        squares += value * value
        if grad_output is not None:
            along += value * tl.load(grad_output + at + i, i < width, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(squares, 0))
    inverse = tl.div_rn(1.0, tl.where(norm == 0, 1.0, norm))
    radial = tl.sum(along, 0) * inverse
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        value = tl.load(x + at + i, i < width, other=0.0).to(tl.float32) * inverse
        if grad_output is not None:
            value = (tl.load(grad_output + at + i, i < width, other=0.0).to(tl.float32) - value * radial) * inverse
        tl.store(out + at + i, value, i < width)


def margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, grad_output: Tensor | None, out: Tensor,
    d_margin: Tensor | None, kind: int, scale: float,
) -> None:  # fmt: skip
    rows, classes = cosine.shape
    if target is not None:
        assert_target(target, classes)
    if cosine.numel():
        margin_logits_kernel[lambda meta: (rows * triton.cdiv(classes, meta["BLOCK"]),)](
            cosine, margin, target, grad_output, out, d_margin, classes, 0 if target is None else target.shape[1],
            margin.shape[1] if margin.shape[0] > 1 else 0, int(margin.shape[1] > 1),
            classes if grad_output is not None and grad_output.shape[0] > 1 else 0, scale, KIND=kind,
        )  # fmt: skip


def unit_rows(x: Tensor, grad_output: Tensor | None, out: Tensor) -> None:
    if x.numel():
        unit_rows_kernel[(x.shape[0],)](x, grad_output, out, x.shape[1])
