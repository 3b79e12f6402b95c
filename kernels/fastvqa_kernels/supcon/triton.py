"""The contrastive term in Triton, around two cuBLAS products. Rows and width are padded to BP and MP."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_blocks import round_up
from .._core.triton_launch import kernel, warps

ROWS = tl.constexpr(8)  # of one program
BLOCK = tl.constexpr(512)


@triton.jit
def _my_rows() -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def _columns(start: int) -> tl.tensor:
    return (start + tl.arange(0, BLOCK))[None, :]


@kernel(aligned=["M", "MP"], unaligned=["grad_output", "label"])
def supcon_unit_kernel(
    x: tl.tensor, d_unit: tl.tensor, grad_output: tl.tensor, label: tl.tensor, out: tl.tensor,
    padded_label: tl.tensor, label_stride: tl.int64, B: int, M: int, MP: int,
) -> None:  # fmt: skip
    """Writes x's rows at length 1 and the labels, both padded. Given `d_unit`, it writes x's gradient instead."""
    row = _my_rows()
    squares, along = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, M, BLOCK):
        i = _columns(start)
        value = tl.load(x + row * M + i, (row < B) & (i < M), other=0.0).to(tl.float32)
        squares += value * value
        if d_unit is not None:
            along += value * tl.load(d_unit + row * MP + i, i < MP, other=0.0).to(tl.float32)
    norm = tl.sqrt_rn(tl.sum(squares, 1))[:, None]
    inverse = 1 / tl.where(norm == 0, 1.0, norm)
    radial = tl.sum(along, 1)[:, None] * inverse
    for start in range(0, MP, BLOCK):
        i = _columns(start)
        value = tl.load(x + row * M + i, (row < B) & (i < M), other=0.0).to(tl.float32) * inverse
        if d_unit is None:
            tl.store(out + row * MP + i, value, i < MP)
        else:
            value = tl.load(d_unit + row * MP + i, i < MP, other=0.0).to(tl.float32) - value * radial
            tl.store(out + row * M + i, value * inverse * (tl.load(grad_output) * 2 / B), (row < B) & (i < M))
    if d_unit is None:
        tl.store(padded_label + row, tl.load(label + row * label_stride, row < B, other=-1))


@triton.jit
def _load_pairs(cosine: tl.tensor, label: tl.tensor, row: tl.tensor, start: int, BP: int) -> tuple:
    """A tile of cosines, and which pairs have the same label and which have different ones."""
    i, column = start + tl.arange(0, BLOCK), _columns(start)
    mine = tl.load(label + tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    other = tl.load(label + i, i < BP, other=-1)[None, :]
    both, value = (mine >= 0) & (other >= 0), tl.load(cosine + row * BP + column, column < BP, other=0.0)
    return value.to(tl.float32), both & (mine == other), both & (mine != other)


@kernel(aligned=["BP"])
def supcon_sums_kernel(cosine: tl.tensor, label: tl.tensor, sums: tl.tensor, BP: int) -> None:
    """For each row: Σ exp(cosine) over different labels, Σ cosine over the same label, and how many have the same."""
    row, apart = _my_rows(), tl.zeros([ROWS, BLOCK], tl.float32)
    together, count = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, BP, BLOCK):
        value, same, different = _load_pairs(cosine, label, row, start, BP)
        apart += tl.where(different, tl.exp(value), 0.0)
        together += tl.where(same, value, 0.0)
        count += tl.where(same, 1.0, 0.0)
    tl.store(sums + row, tl.sum(apart, 1)[:, None])
    tl.store(sums + BP + row, tl.sum(together, 1)[:, None])
    tl.store(sums + 2 * BP + row, tl.sum(count, 1)[:, None])


@kernel(aligned=["BP"])
def supcon_pairs_kernel(cosine: tl.tensor, label: tl.tensor, sums: tl.tensor, loss: tl.tensor, B: int, BP: int) -> None:
    """Turns the cosines into `pairs`. Every program adds up the rows' sums for itself, in the same order."""
    apart, together, count = 0.0, 0.0, 0.0
    for start in range(0, BP, 2 * BLOCK):
        i = start + tl.arange(0, 2 * BLOCK)
        apart += tl.sum(tl.load(sums + i, i < BP, other=0.0), 0)
        together += tl.sum(tl.load(sums + BP + i, i < BP, other=0.0), 0)
        count += tl.sum(tl.load(sums + 2 * BP + i, i < BP, other=0.0), 0)
    if tl.program_id(0) == 0:
        tl.store(loss, tl.where(apart == 0, 0.0, tl.log(apart) - together / count))
    row, push, pull = _my_rows(), B / apart, tl.where(apart == 0, 0.0, -B / count)
    for start in range(0, BP, BLOCK):
        column = _columns(start)
        value, same, different = _load_pairs(cosine, label, row, start, BP)
        pairs = tl.where(different, tl.exp(value) * push, tl.where(same & (row != column), pull, 0.0))
        tl.store(cosine + row * BP + column, pairs, column < BP)


def padded_shape(x: Tensor) -> tuple[int, int]:
    return round_up(max(x.shape[0], 1), 16), round_up(x.shape[1], 16)


def forward(x: Tensor, label: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    (B, M), (BP, MP) = x.shape, padded_shape(x)
    unit, padded_label, grid = x.new_empty(BP, MP, dtype=dtype), label.new_empty(BP), (BP // ROWS.value,)
    sums, loss = x.new_empty(3, BP, dtype=torch.float32), x.new_empty((), dtype=torch.float32)
    supcon_unit_kernel[grid](x, None, None, label, unit, padded_label, label.stride(0), B, M, MP, **warps(8))
    pairs = unit @ unit.T
    supcon_sums_kernel[grid](pairs, padded_label, sums, BP, **warps(8))
    supcon_pairs_kernel[grid](pairs, padded_label, sums, loss, B, BP, **warps(8))
    return loss, unit, pairs


def backward(x: Tensor, unit: Tensor, pairs: Tensor, grad_output: Tensor) -> Tensor:
    d_x, (BP, MP) = torch.empty_like(x), unit.shape
    grid = (BP // ROWS.value,)
    supcon_unit_kernel[grid](x, pairs @ unit, grad_output, None, d_x, None, 0, *x.shape, MP, **warps(8))
    return d_x
