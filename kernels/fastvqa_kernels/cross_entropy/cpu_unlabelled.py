"""The CPU back end of unlabelled.py: the softmax's sums over a large head's unlabelled classes, in C++.

Each thread takes a part of the weight's rows, and goes through it in tiles: a few hundred columns of logits for the
whole batch, which stay in the cache. The backward pass computes again the tiles that the forward pass could not keep.
Shapes have B rows and M features. A column of the logits is a row of the weight: a class, or one of its sub-centres.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy
from .._core.memory import empty
from .._core.native import cpu, simd_level, widen_float16
from .._core.products import prefers_own_products
from .chunked import max_kept_rows
from .cpu import KIND_CODES, as_float
from .rows import MARGIN_KINDS, GradientBuffers, LossArgs, is_transposed
from .spans import Span, Sums, merge, shifted_exp

TILE = 192  # columns; a multiple of the product kernel's width in every instruction set
MIN_COLUMNS = 16384
MAX_WIDTH = 1024  # features; past this only the products count, and the library's are a little faster
MIN_WORK = 1 << 30  # multiply-adds that repay the Python of this route


def tiles_win(rows: int, width: int, columns: int, dtype: torch.dtype) -> bool:
    """Return whether the head is large, and our products are as fast as the library's on this processor."""
    if columns < MIN_COLUMNS or width > MAX_WIDTH:
        return False
    # Reading the weight costs as much as about 32 rows, and a softmax as much as about 64 features.
    work = (rows + 32) * (width + 64) * columns
    return prefers_own_products(dtype) and sizes_satisfy(work >= MIN_WORK)


def recomputing_pays(width: int) -> bool:
    """Return whether computing a logit again from so many features costs less than sending it through memory."""
    max_width = 256 if simd_level() == "avx512" else 128
    return width <= max_width


def tile_columns(width: int, centers: int = 1) -> int:
    """Return the number of columns in a tile, which holds whole classes."""
    columns = TILE
    if width <= 128:  # a narrow weight leaves the cache room for more
        columns *= 2
    return max(columns // centers, 1) * centers


def count_parts(columns: int) -> int:
    """Return among how many threads to divide the columns."""
    return max(min(torch.get_num_threads(), columns // TILE), 1)


def new_kept(x: Tensor, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Allocate the tiles [tiles, B, columns] to keep for the backward pass, and their largest logits [tiles, B]."""
    rows, width = x.shape
    columns = tile_columns(width, args.sub_centers)
    tiles: Any = 0
    # Smoothing with a cap needs the cap's derivative as well, which a kept tile does not hold.
    if keep and not (args.smoothing and args.softcap):
        all_tiles = weight.shape[0] // columns
        # Some are never kept, so that this and the threads' working memory stay below one buffer of logits. That
        # memory grows with the width.
        tenths = 9 if width <= 512 else 7
        within_limit = all_tiles * max_kept_rows(weight, dtype) // torch.sym_max(rows, 1)
        tiles = torch.sym_min(all_tiles * tenths // 10, within_limit)
    return empty(x, (tiles, rows, columns), dtype), x.new_empty(tiles, rows)


def _reads_transposed(weight: Tensor, args: LossArgs) -> bool:
    """Return whether the kernel reads this weight, and writes its gradient, as [M, columns]."""
    return is_transposed(weight) and args.kind not in MARGIN_KINDS


def _shared_arguments(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> dict[str, Any]:
    """Return the keywords of `cpu.unlabelled_tiles` that both passes give it."""
    transposed = _reads_transposed(weight, args)
    stored_weight = weight.T if transposed else weight
    kept_tiles, kept_maxima = kept
    return {
        "x": x.contiguous(),
        "weight": widen_float16(stored_weight).contiguous(),  # no copy, unless it is float16 or has gaps
        "transposed": transposed,
        "pairs": span.dtype == torch.bfloat16,  # whether to multiply in bfloat16
        "parts": count_parts(weight.shape[0]),
        "kept": kept_tiles,
        "kept_tops": kept_maxima,
        "target": args.target,
        "kind": KIND_CODES[args.kind],
        "first_class": span.first_class,
        "all_classes": span.all_classes,
        "bias": as_float(args.bias),
        "class_weight": as_float(args.class_weight),
        "sums_logits": args.smoothing > 0,
        "softcap": args.softcap,
        "centers": args.sub_centers,
        "table": as_float(args.class_margin),
        "fixed_margin": args.fixed_class_margin,
        "group": args.group,
        "seed": 0 if args.seed is None else args.seed.item(),
        "noise_std": args.noise_std,
        "noise_rows": span.noise_rows,
        "scale": args.fixed_scale if args.scale is None else args.scale.item(),
        "learns_scale": args.scale is not None,
    }


def forward(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple[Sums, Tensor]:
    """Fill `kept`. Return the sums, and the derivative [B] of their total by the scale."""
    of_parts = x.new_empty(count_parts(weight.shape[0]), 4, x.shape[0])
    cpu.unlabelled_tiles.default(
        **_shared_arguments(x, weight, span, kept, args),
        sums=of_parts,
        upstream=None,
        d_x=None,
        d_weight=None,
        d_bias=None,
    )
    max_logit, total, logit_sum, total_by_scale = of_parts.unbind(1)
    sums = merge(Sums(max_logit, total, logit_sum))
    return sums, (total_by_scale * shifted_exp(max_logit, sums.max_logit)).sum(0)


def backward(
    x: Tensor,
    weight: Tensor,
    span: Span,
    kept: Sequence[Tensor],
    args: LossArgs,
    upstream: Tensor,
    out: GradientBuffers,
) -> None:
    """Fill `out`. `upstream` [3, B] holds the largest logit, and the gradients of the total and of the logits' sum."""
    rows, width = x.shape
    d_x_parts = None  # each thread adds to a gradient of its own
    if out.x is not None:
        d_x_parts = x.new_zeros(count_parts(weight.shape[0]), rows, cpu.padded(width))
    d_weight = writable_d_weight = out.weight
    if out.weight is not None:
        d_weight = out.weight.T if _reads_transposed(weight, args) else out.weight
        is_writable = d_weight.is_contiguous() and d_weight.dtype != torch.float16
        writable_d_weight = d_weight if is_writable else x.new_empty(d_weight.shape)
    if out.bias is not None:
        out.bias.zero_()
    cpu.unlabelled_tiles.default(
        **_shared_arguments(x, weight, span, kept, args),
        sums=None,
        upstream=upstream,
        d_x=d_x_parts,
        d_weight=writable_d_weight,
        d_bias=out.bias,
    )
    if d_x_parts is not None:
        torch.sum(d_x_parts[:, :, :width], 0, out=out.x)
    if d_weight is not None and writable_d_weight is not None and writable_d_weight is not d_weight:
        d_weight.copy_(writable_d_weight)
