"""What the low-rank kernels share: v's layout, a tile of logits, and the pass that finds each row's normaliser.

A tile is 64 rows by 64 classes, the smallest that Hopper's wgmma takes, and the whole rank goes into one product.
The kernels read v class by class. A class's ranks then start on 16 bytes, whatever the number of classes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.triton_blocks import dot, dot_precision, round_up
from .._core.triton_launch import kernel, warps
from . import routes

TILE = tl.constexpr(64)
RANK_MULTIPLE = tl.constexpr(routes.RANK_MULTIPLE)
PROGRAMS = 256  # enough to fill a large GPU twice
MOST_SPANS = 64


def sizes(hidden: Tensor, v: Tensor) -> dict[str, int | str]:
    """A tile kernel's constants and launch options. Exact float32 needs the registers of twice as many threads."""
    rank, exact = hidden.shape[-1], hidden.dtype == torch.float32 and dot_precision(hidden.dtype) == "ieee"
    return {
        "rows": hidden.shape[-2],
        "classes": v.shape[-1],
        "RANK": rank,
        "LANES": max(1 << (rank - 1).bit_length(), 16),
        "PRECISION": dot_precision(hidden.dtype),
        **warps(8 if exact else 4),
    }


def tiles(size: int) -> int:
    return -(-size // TILE.value)


@triton.jit
def load_hidden(hidden: tl.tensor, row: tl.tensor, rows: int, RANK: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    r = tl.arange(0, LANES)[None, :]
    return tl.load(hidden + row[:, None].to(tl.int64) * RANK + r, (row[:, None] < rows) & (r < RANK), other=0.0)


@triton.jit
def load_v(v: tl.tensor, column: tl.tensor, classes: int, RANK: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """These classes of a packed v, [classes, LANES]."""
    return load_hidden(v, column, classes, (RANK + RANK_MULTIPLE - 1) // RANK_MULTIPLE * RANK_MULTIPLE, LANES)


@triton.jit
def load_bias(bias: tl.tensor, member: tl.tensor, column: tl.tensor, size: int) -> tl.tensor:
    """The bias of these classes, and −inf past the last class. `size` is a row of the bias, or else the classes."""
    if bias is None:
        values = tl.where(column < size, 0.0, -float("inf"))
    else:
        values = tl.load(bias + member * size + column, column < size, other=-float("inf")).to(tl.float32)
    return values


def bias_size(v: Tensor, bias: Tensor | None) -> int:
    return (v if bias is None else bias).shape[-1]


@kernel()
def pack_kernel(
    v: tl.tensor, bias: tl.tensor, packed_v: tl.tensor, packed_bias: tl.tensor, member_stride: tl.int64,
    rank_stride: tl.int64, class_stride: tl.int64, rank: int, classes: int,
) -> None:  # fmt: skip
    column, member = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.program_id(2).to(tl.int64)
    place, padded_rank = member * tl.num_programs(0) * TILE + column, tl.cdiv(rank, RANK_MULTIPLE) * RANK_MULTIPLE
    if bias is not None:
        tl.store(packed_bias + place, load_bias(bias, member, column, classes), tl.program_id(1) == 0)
    c, r = column[:, None], (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    values = tl.load(
        v + member * member_stride + r * rank_stride + c * class_stride, (c < classes) & (r < rank), other=0.0
    )
    tl.store(packed_v + place[:, None] * padded_rank + r, values.to(tl.float32), r < padded_rank)


def _packed(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """v [E, R, C] as a view of [E, padded C, padded R] whose padding is 0, and the bias padded with −inf."""
    members, rank, classes = v.shape
    padded_classes = tiles(classes) * TILE.value
    packed_v = v.new_empty(members, padded_classes, round_up(rank, RANK_MULTIPLE.value), dtype=dtype)
    packed_bias = None if bias is None else v.new_empty(members, padded_classes, dtype=torch.float32)
    pack_kernel[tiles(classes), tiles(rank), members](
        v, contiguous_or_none(bias), packed_v, packed_bias, *v.stride(), rank, classes, **warps(4)
    )
    return packed_v.mT, packed_bias


def _is_packed(v: Tensor, dtype: torch.dtype) -> bool:
    return v.dtype == dtype and v.shape[1] % RANK_MULTIPLE.value == 0 and v.mT.is_contiguous()


def operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """v [E, padded R, C] in this dtype and the bias, as the kernels read them: one launch, or none if v is ready."""
    if _is_packed(v, dtype):
        return v, contiguous_or_none(bias)
    packed_v, packed_bias = _packed(v, bias, dtype)
    return packed_v[:, :, : v.shape[2]], packed_bias


def library_operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The same for cuBLAS, whose fast kernels want the classes padded too."""
    if _is_packed(v, dtype) and v.shape[2] * dtype.itemsize % 16 == 0:
        return v, contiguous_or_none(bias)
    return _packed(v, bias, dtype)


@kernel(aligned=["member_stride", "bias_size", "classes"])
def statistics_kernel(
    hidden: tl.tensor, v: tl.tensor, bias: tl.tensor, normalisers: tl.tensor, expected: tl.tensor, sums: tl.tensor,
    member_stride: tl.int64, bias_size: int, rows: int, classes: int,
    RANK: tl.constexpr, LANES: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of rows and a span of the classes: the largest logit, and the sum of exponentials.

    For a loss, `expected` gets Σ exp(logit − largest)·v, as in flash attention, which gives hidden's gradient.
    For label smoothing, `sums` gets the span's sums of v and of the bias.
    """
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    span, spans, member = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    h = load_hidden(hidden + member * rows * RANK, row, rows, RANK, LANES)
    v += member * member_stride
    top, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    weighted_v = tl.zeros([TILE, LANES], tl.float32)
    for start in range(span * TILE, classes, spans * TILE):
        column = start + tl.arange(0, TILE)
        v_tile = load_v(v, column, classes, RANK, LANES)
        z = dot(h, tl.trans(v_tile), None, PRECISION) + load_bias(bias, member, column, bias_size)[None, :]
        new_top = tl.maximum(top, tl.max(z, 1))
        origin = tl.where(new_top == -float("inf"), 0.0, new_top)
        decay, p = tl.exp(top - origin), tl.exp(z - origin[:, None])
        top, total = new_top, total * decay + tl.sum(p, 1)
        if expected is not None:
            weighted_v = dot(p.to(v_tile.dtype), v_tile, weighted_v * decay[:, None], PRECISION)
    at, r = (member * rows + row) * spans + span, tl.arange(0, LANES)
    tl.store(normalisers + 2 * at, top, row < rows)
    tl.store(normalisers + 2 * at + 1, total, row < rows)
    if expected is not None:
        tl.store(expected + at[:, None] * LANES + r[None, :], weighted_v, row[:, None] < rows)
    if sums is not None:  # noqa: SIM102  (the first test is made at compile time)
        if tl.program_id(0) == 0:
            v_sum, bias_sum = tl.zeros([LANES], tl.float32), 0.0
            for start in range(span * TILE, classes, spans * TILE):
                column = start + tl.arange(0, TILE)
                v_sum += tl.sum(load_v(v, column, classes, RANK, LANES).to(tl.float32), 0)
                bias_sum += tl.sum(tl.where(column < classes, load_bias(bias, 0, column, bias_size), 0.0), 0)
            tl.store(sums + span * (LANES + 1) + r, v_sum)
            tl.store(sums + span * (LANES + 1) + LANES, bias_sum)


def count_spans(members: int, rows: int, classes: int) -> int:
    """Into how many spans to cut each row's classes, so that a small batch fills the GPU too. A power of two."""
    spans = min(tiles(classes), max(PROGRAMS // (members * tiles(rows)), 1), MOST_SPANS)
    return 1 << (spans - 1).bit_length()
