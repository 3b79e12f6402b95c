"""What the low-rank Triton kernels share: v's layout, loading tiles, and the pass that finds each row's normaliser.

The logits of E members are hidden [E, B, R] @ v [E, R, C] + bias [E, C]. They are made in tiles of 64 rows by 64
classes, the smallest that Hopper's wgmma takes. The whole rank goes into one product, padded to LANES, a power of two.

The kernels read v "packed": class by class, with the rank padded to a multiple of 8. A class's ranks then start on
16 bytes, whatever the number of classes.

So that a small batch fills the GPU too, a row's classes are split into "spans", each with a program of its own.
Span s has the tiles s, s + spans, s + 2·spans and so on.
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
MAX_SPANS = 64


def count_tiles(size: int) -> int:
    """Return how many tiles cover an axis of this length."""
    return (size + TILE.value - 1) // TILE.value


def count_spans(members: int, rows: int, classes: int) -> int:
    """Return into how many spans to split each row's classes. It is a power of two."""
    spans_to_fill_gpu = max(PROGRAMS // (members * count_tiles(rows)), 1)
    spans = min(count_tiles(classes), spans_to_fill_gpu, MAX_SPANS)
    return 1 << (spans - 1).bit_length()


def tile_options(hidden: Tensor, v: Tensor) -> dict[str, int | str]:
    """Return the sizes, constants and launch options that every kernel on tiles takes."""
    rank = hidden.shape[-1]
    precision = dot_precision(hidden.dtype)
    is_exact_float32 = hidden.dtype == torch.float32 and precision == "ieee"
    return {
        "rows": hidden.shape[-2],
        "classes": v.shape[-1],
        "RANK": rank,
        "LANES": max(1 << (rank - 1).bit_length(), 16),
        "PRECISION": precision,
        **warps(8 if is_exact_float32 else 4),  # exact float32 needs the registers of twice as many threads
    }


def bias_length(bias: Tensor | None, classes: int) -> int:
    """Return the `size` for `load_bias`: the length of a member's bias, which may be padded, or else the classes."""
    return classes if bias is None else bias.shape[-1]


@triton.jit
def load_rows(matrix: tl.tensor, row: tl.tensor, rows: int, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Load these rows of a matrix [rows, WIDTH] as a tile that is LANES wide, with zeros outside the matrix."""
    lane = tl.arange(0, LANES)[None, :]
    return tl.load(matrix + row[:, None].to(tl.int64) * WIDTH + lane, (row[:, None] < rows) & (lane < WIDTH), other=0.0)


@triton.jit
def load_v(v: tl.tensor, column: tl.tensor, classes: int, RANK: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Load these classes of one member's packed v, as a tile [classes, LANES]."""
    PADDED_RANK: tl.constexpr = (RANK + RANK_MULTIPLE - 1) // RANK_MULTIPLE * RANK_MULTIPLE
    return load_rows(v, column, classes, PADDED_RANK, LANES)


@triton.jit
def load_bias(bias: tl.tensor, member: tl.tensor, column: tl.tensor, size: int) -> tl.tensor:
    """Load a member's bias at these classes, with −inf past the last class. Without a bias the others get 0."""
    if bias is None:
        values = tl.where(column < size, 0.0, -float("inf"))
    else:
        values = tl.load(bias + member * size + column, column < size, other=-float("inf")).to(tl.float32)
    return values


@kernel()
def pack_kernel(
    v: tl.tensor,  # [E, rank, classes], with any strides
    bias: tl.tensor,  # [E, classes], or None
    packed_v: tl.tensor,  # written: [E, padded classes, padded rank]
    packed_bias: tl.tensor,  # written: [E, padded classes], or None
    member_stride: tl.int64,
    rank_stride: tl.int64,
    class_stride: tl.int64,
    rank: int,
    classes: int,
) -> None:
    """Pack one tile of classes and ranks of one member. The grid's axes are those three."""
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    member = tl.program_id(2).to(tl.int64)
    packed_row = member * tl.num_programs(0) * TILE + column
    padded_rank = tl.cdiv(rank, RANK_MULTIPLE) * RANK_MULTIPLE
    if bias is not None:
        tl.store(packed_bias + packed_row, load_bias(bias, member, column, classes), tl.program_id(1) == 0)
    lane = (tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE))[None, :]
    source = v + member * member_stride + lane * rank_stride + column[:, None] * class_stride
    values = tl.load(source, (column[:, None] < classes) & (lane < rank), other=0.0)
    tl.store(packed_v + packed_row[:, None] * padded_rank + lane, values.to(tl.float32), lane < padded_rank)


def _pack(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return a packed copy of v, viewed as [E, padded R, padded C] and padded with 0, and the bias padded with −inf."""
    members, rank, classes = v.shape
    member_stride, rank_stride, class_stride = v.stride()
    padded_classes = round_up(classes, TILE.value)
    packed_v = v.new_empty(members, padded_classes, round_up(rank, RANK_MULTIPLE.value), dtype=dtype)
    packed_bias = None if bias is None else v.new_empty(members, padded_classes, dtype=torch.float32)
    pack_kernel[count_tiles(classes), count_tiles(rank), members](
        v=v,
        bias=contiguous_or_none(bias),
        packed_v=packed_v,
        packed_bias=packed_bias,
        member_stride=member_stride,
        rank_stride=rank_stride,
        class_stride=class_stride,
        rank=rank,
        classes=classes,
        **warps(4),
    )
    return packed_v.mT, packed_bias


def _is_packed(v: Tensor, dtype: torch.dtype) -> bool:
    return v.dtype == dtype and v.shape[1] % RANK_MULTIPLE.value == 0 and v.mT.is_contiguous()


def kernel_operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return a packed v [E, padded R, C] in this dtype, and the bias. That takes one launch, or none if v is packed."""
    if _is_packed(v, dtype):
        return v, contiguous_or_none(bias)
    packed_v, packed_bias = _pack(v, bias, dtype)
    return packed_v[:, :, : v.shape[2]], packed_bias


def library_operands(v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return a packed v and the bias for cuBLAS, whose fast kernels want the classes padded to 16 bytes too."""
    if _is_packed(v, dtype) and v.shape[2] * dtype.itemsize % 16 == 0:
        return v, contiguous_or_none(bias)
    return _pack(v, bias, dtype)


@kernel(aligned=["member_stride", "bias_size", "classes"])
def statistics_kernel(
    hidden: tl.tensor,  # [E, rows, RANK]
    v: tl.tensor,  # packed
    bias: tl.tensor,  # [E, bias_size], or None
    normalisers: tl.tensor,  # written: [E, rows, spans, 2]
    weighted_v: tl.tensor,  # written: [rows, spans, LANES], or None
    class_sums: tl.tensor,  # written: [spans, LANES + 1], or None
    member_stride: tl.int64,
    bias_size: int,
    rows: int,
    classes: int,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write the largest logit and the sum of exponentials, for a tile of rows, one span and one member.

    For a loss's gradient, `weighted_v` gets Σ exp(logit − largest)·v over the span, as flash attention gets its output.
    For label smoothing, `class_sums` gets the span's sum of v, and then its sum of the bias.
    """
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    span = tl.program_id(1)
    spans = tl.num_programs(1)
    member = tl.program_id(2).to(tl.int64)
    hidden_tile = load_rows(hidden + member * rows * RANK, row, rows, RANK, LANES)
    v += member * member_stride

    max_logit = tl.full([TILE], -float("inf"), tl.float32)
    sum_exp = tl.zeros([TILE], tl.float32)
    weighted_sum = tl.zeros([TILE, LANES], tl.float32)
    for start in range(span * TILE, classes, spans * TILE):
        column = start + tl.arange(0, TILE)
        v_tile = load_v(v, column, classes, RANK, LANES)
        logits = (
            dot(hidden_tile, tl.trans(v_tile), None, PRECISION) + load_bias(bias, member, column, bias_size)[None, :]
        )
        new_max = tl.maximum(max_logit, tl.max(logits, 1))
        origin = tl.where(new_max == -float("inf"), 0.0, new_max)  # −inf less −inf would be NaN
        rescale = tl.exp(max_logit - origin)
        exponentials = tl.exp(logits - origin[:, None])
        max_logit = new_max
        sum_exp = sum_exp * rescale + tl.sum(exponentials, 1)
        if weighted_v is not None:
            weighted_sum = dot(exponentials.to(v_tile.dtype), v_tile, weighted_sum * rescale[:, None], PRECISION)

    record = (member * rows + row) * spans + span
    lane = tl.arange(0, LANES)
    tl.store(normalisers + 2 * record, max_logit, row < rows)
    tl.store(normalisers + 2 * record + 1, sum_exp, row < rows)
    if weighted_v is not None:
        tl.store(weighted_v + record[:, None] * LANES + lane[None, :], weighted_sum, row[:, None] < rows)
    if class_sums is not None:  # noqa: SIM102  (this test is made at compile time, and the next at run time)
        if tl.program_id(0) == 0:
            v_sum = tl.zeros([LANES], tl.float32)
            bias_sum = 0.0
            for start in range(span * TILE, classes, spans * TILE):
                column = start + tl.arange(0, TILE)
                v_sum += tl.sum(load_v(v, column, classes, RANK, LANES).to(tl.float32), 0)
                bias_sum += tl.sum(tl.where(column < classes, load_bias(bias, 0, column, bias_size), 0.0), 0)
            tl.store(class_sums + span * (LANES + 1) + lane, v_sum)
            tl.store(class_sums + span * (LANES + 1) + LANES, bias_sum)
