"""The sums over unlabelled classes on the C++ tiles, whose logits stay in the cache."""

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
from .rows import MARGIN_KINDS, LossArgs, is_transposed
from .spans import Span, Sums, exp_below, merge

TILE = 192  # columns, in whole panels at any instruction set
MIN_COLUMNS = 16384
MAX_WIDTH = 1024  # past this the products are all that counts, and the library's are a little faster


def tiles_win(rows: int, width: int, columns: int, dtype: torch.dtype) -> bool:
    """Whether the head is large, and our products are as fast as the library's on this processor."""
    if columns < MIN_COLUMNS or width > MAX_WIDTH:
        return False
    # Reading the weight costs about 32 rows, and a softmax about 64 features. This much work repays the Python.
    return prefers_own_products(dtype) and sizes_satisfy((rows + 32) * (width + 64) * columns >= 1 << 30)


def fourth_product_pays(width: int) -> bool:
    """Whether making a logit again costs less than sending it through memory. The faster the products, the wider."""
    return width <= (256 if simd_level() == "avx512" else 128)


def tile_columns(width: int, centers: int = 1) -> int:
    """Whole classes. A narrow weight leaves the cache room for more."""
    return max(TILE * (2 if width <= 128 else 1) // centers, 1) * centers


def count_parts(columns: int) -> int:
    return max(min(torch.get_num_threads(), columns // TILE), 1)


def new_kept(x: Tensor, weight: Tensor, dtype: torch.dtype, keep: bool, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Room for the tiles that the backward pass need not make again, and for their tops."""
    rows, tile = x.shape[0], tile_columns(x.shape[1], args.sub_centers)
    tiles: Any = 0
    if keep and not (args.smoothing and args.softcap):  # together they need the cap's slope as well
        # Not all of them, so that with the threads' working memory this stays below one buffer of logits. That memory
        # grows with the width.
        all_tiles, tenths = weight.shape[0] // tile, 9 if x.shape[1] <= 512 else 7
        tiles = torch.sym_min(
            all_tiles * tenths // 10, all_tiles * max_kept_rows(weight, dtype) // torch.sym_max(rows, 1)
        )
    return empty(x, (tiles, rows, tile), dtype), x.new_empty(tiles, rows)


def _arguments(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple:
    transposed = is_transposed(weight) and args.kind not in MARGIN_KINDS
    stored = widen_float16(
        weight.T if transposed else weight
    ).contiguous()  # in place, unless it is float16 or has gaps
    head = x.contiguous(), stored, transposed, span.dtype == torch.bfloat16
    classes = args.target, KIND_CODES[args.kind], span.first_class, span.all_classes
    linear = as_float(args.bias), as_float(args.class_weight), args.smoothing > 0, args.softcap
    margins = args.sub_centers, as_float(args.class_margin), args.fixed_class_margin, args.group
    noise = 0 if args.seed is None else args.seed.item(), args.noise_std, span.noise_rows
    scale = args.fixed_scale if args.scale is None else args.scale.item(), args.scale is not None
    return *head, count_parts(weight.shape[0]), *kept, *classes, *linear, *margins, *noise, *scale


def forward(x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs) -> tuple[Sums, Tensor]:
    """The sums, and the total's slope in the scale."""
    parts = x.new_empty(count_parts(weight.shape[0]), 4, x.shape[0])
    cpu.unlabelled_tiles.default(*_arguments(x, weight, span, kept, args), parts, None, None, None, None)
    top, total, logit_sum, by_scale = parts.unbind(1)
    sums = merge(Sums(top, total, logit_sum))
    return sums, (by_scale * exp_below(top, sums.top)).sum(0)


def backward(
    x: Tensor, weight: Tensor, span: Span, kept: Sequence[Tensor], args: LossArgs, upstream: Tensor, d_x: Tensor | None,
    d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fills the last three."""
    (rows, width), arguments = x.shape, _arguments(x, weight, span, kept, args)
    parts = None if d_x is None else x.new_zeros(count_parts(weight.shape[0]), rows, cpu.padded(width))
    written = None
    if d_weight is not None:
        d_weight = d_weight.T if arguments[2] else d_weight
        in_place = d_weight.is_contiguous() and d_weight.dtype != torch.float16
        written = d_weight if in_place else x.new_empty(d_weight.shape)
    cpu.unlabelled_tiles.default(*arguments, None, upstream, parts, written, None if d_bias is None else d_bias.zero_())
    if d_x is not None and parts is not None:
        torch.sum(parts[:, :, :width], 0, out=d_x)
    if d_weight is not None and written is not None and written is not d_weight:
        d_weight.copy_(written)
