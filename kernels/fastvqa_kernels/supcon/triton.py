"""The supervised contrastive loss in Triton, around two cuBLAS products.

x [B, M] is padded with zeros to [BP, MP], and the added rows get the label −1, which is in no pair. A pair of rows is
positive if their labels agree, and negative if they differ. op.py describes `d_cosine`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_blocks import round_up
from .._core.triton_launch import kernel, warps

ROWS = tl.constexpr(8)  # that each program works on
BLOCK = tl.constexpr(512)  # columns at a time


@triton.jit
def _program_rows() -> tl.tensor:
    """Return this program's rows, [ROWS, 1]."""
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def _columns(start: int) -> tl.tensor:
    """Return a block of columns, [1, BLOCK]."""
    return (start + tl.arange(0, BLOCK))[None, :]


@kernel(aligned=["M", "MP"], unaligned=["grad_output", "label"])
def supcon_unit_kernel(
    x: tl.tensor,  # [B, M]
    d_unit: tl.tensor,  # [BP, MP]: d_cosine @ unit, or None in the forward pass
    grad_output: tl.tensor,  # 0-d, or None in the forward pass
    label: tl.tensor,  # [B], or None in the backward pass
    out: tl.tensor,  # written: the unit rows [BP, MP], or x's gradient [B, M]
    padded_label: tl.tensor,  # written: [BP], or None in the backward pass
    label_stride: tl.int64,
    B: int,
    M: int,
    MP: int,
) -> None:
    """Write x's rows at unit length and the labels, both padded. Given `d_unit`, write x's gradient instead."""
    row = _program_rows()
    squares = tl.zeros([ROWS, BLOCK], tl.float32)
    x_times_gradient = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, M, BLOCK):
        column = _columns(start)
        value = tl.load(x + row * M + column, (row < B) & (column < M), other=0.0).to(tl.float32)
        squares += value * value
        if d_unit is not None:
            x_times_gradient += value * tl.load(d_unit + row * MP + column, column < MP, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(squares, 1))[:, None]
    inverse_norm = 1 / tl.where(norm == 0, 1.0, norm)
    radial = tl.sum(x_times_gradient, 1)[:, None] * inverse_norm  # the gradient's component along the row

    for start in range(0, MP, BLOCK):
        column = _columns(start)
        in_x = (row < B) & (column < M)
        unit = tl.load(x + row * M + column, in_x, other=0.0).to(tl.float32) * inverse_norm
        if d_unit is None:
            tl.store(out + row * MP + column, unit, column < MP)
        else:
            tangent = tl.load(d_unit + row * MP + column, column < MP, other=0.0).to(tl.float32) - unit * radial
            # A row is on both sides of the symmetric cosines, hence the 2. `d_cosine` holds a factor of B.
            tl.store(out + row * M + column, tangent * inverse_norm * (tl.load(grad_output) * 2 / B), in_x)
    if d_unit is None:
        tl.store(padded_label + row, tl.load(label + row * label_stride, row < B, other=-1))


@triton.jit
def _load_pairs(cosine: tl.tensor, label: tl.tensor, row: tl.tensor, start: int, BP: int) -> tuple:
    """Return a tile of cosines [ROWS, BLOCK], and the masks of its positive and its negative pairs."""
    other_row = start + tl.arange(0, BLOCK)
    column = _columns(start)
    row_label = tl.load(label + tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column_label = tl.load(label + other_row, other_row < BP, other=-1)[None, :]
    both_labelled = (row_label >= 0) & (column_label >= 0)
    value = tl.load(cosine + row * BP + column, column < BP, other=0.0).to(tl.float32)
    is_positive = both_labelled & (row_label == column_label)
    is_negative = both_labelled & (row_label != column_label)
    return value, is_positive, is_negative


@kernel(aligned=["BP"])
def supcon_sums_kernel(cosine: tl.tensor, label: tl.tensor, sums: tl.tensor, BP: int) -> None:
    """Write `sums` [3, BP]: each row's negative pairs' Σ exp(cosine), and its positive pairs' Σ cosine and count."""
    row = _program_rows()
    negative_sum = tl.zeros([ROWS, BLOCK], tl.float32)
    positive_sum = tl.zeros([ROWS, BLOCK], tl.float32)
    positive_count = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, BP, BLOCK):
        value, is_positive, is_negative = _load_pairs(cosine, label, row, start, BP)
        negative_sum += tl.where(is_negative, tl.exp(value), 0.0)
        positive_sum += tl.where(is_positive, value, 0.0)
        positive_count += tl.where(is_positive, 1.0, 0.0)
    tl.store(sums + row, tl.sum(negative_sum, 1)[:, None])
    tl.store(sums + BP + row, tl.sum(positive_sum, 1)[:, None])
    tl.store(sums + 2 * BP + row, tl.sum(positive_count, 1)[:, None])


@kernel(aligned=["BP"])
def supcon_pairs_kernel(cosine: tl.tensor, label: tl.tensor, sums: tl.tensor, loss: tl.tensor, B: int, BP: int) -> None:
    """Write the loss, and overwrite the cosines with `d_cosine`.

    Every program adds up the rows' sums for itself, in the same order.
    """
    negative_sum = 0.0
    positive_sum = 0.0
    positive_count = 0.0
    for start in range(0, BP, 2 * BLOCK):
        rows = start + tl.arange(0, 2 * BLOCK)
        negative_sum += tl.sum(tl.load(sums + rows, rows < BP, other=0.0), 0)
        positive_sum += tl.sum(tl.load(sums + BP + rows, rows < BP, other=0.0), 0)
        positive_count += tl.sum(tl.load(sums + 2 * BP + rows, rows < BP, other=0.0), 0)
    if tl.program_id(0) == 0:
        tl.store(loss, tl.where(negative_sum == 0, 0.0, tl.log(negative_sum) - positive_sum / positive_count))

    row = _program_rows()
    negative_factor = B / negative_sum
    positive_slope = tl.where(negative_sum == 0, 0.0, -B / positive_count)
    for start in range(0, BP, BLOCK):
        column = _columns(start)
        value, is_positive, is_negative = _load_pairs(cosine, label, row, start, BP)
        d_cosine = tl.where(is_positive & (row != column), positive_slope, 0.0)
        d_cosine = tl.where(is_negative, tl.exp(value) * negative_factor, d_cosine)
        tl.store(cosine + row * BP + column, d_cosine, column < BP)


def padded_shape(x: Tensor) -> tuple[int, int]:
    """Return (BP, MP), the shape in which `forward` gives the unit rows."""
    return round_up(max(x.shape[0], 1), 16), round_up(x.shape[1], 16)


def forward(x: Tensor, label: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, x's rows at unit length [BP, MP], and `d_cosine` [BP, BP]. The last two are in `dtype`."""
    B, M = x.shape
    BP, MP = padded_shape(x)
    unit = x.new_empty(BP, MP, dtype=dtype)
    padded_label = label.new_empty(BP)
    sums = x.new_empty(3, BP, dtype=torch.float32)
    loss = x.new_empty((), dtype=torch.float32)
    grid = (BP // ROWS.value,)

    supcon_unit_kernel[grid](
        x=x,
        d_unit=None,
        grad_output=None,
        label=label,
        out=unit,
        padded_label=padded_label,
        label_stride=label.stride(0),
        B=B,
        M=M,
        MP=MP,
        **warps(8),
    )
    cosine = unit @ unit.T
    supcon_sums_kernel[grid](cosine=cosine, label=padded_label, sums=sums, BP=BP, **warps(8))
    supcon_pairs_kernel[grid](cosine=cosine, label=padded_label, sums=sums, loss=loss, B=B, BP=BP, **warps(8))
    return loss, unit, cosine  # which now holds `d_cosine`


def backward(x: Tensor, unit: Tensor, d_cosine: Tensor, grad_output: Tensor) -> Tensor:
    """Return x's gradient, from the last two results of `forward`."""
    B, M = x.shape
    BP, MP = unit.shape
    d_x = torch.empty_like(x)
    supcon_unit_kernel[(BP // ROWS.value,)](
        x=x,
        d_unit=d_cosine @ unit,
        grad_output=grad_output,
        label=None,
        out=d_x,
        padded_label=None,
        label_stride=0,
        B=B,
        M=M,
        MP=MP,
        **warps(8),
    )
    return d_x
