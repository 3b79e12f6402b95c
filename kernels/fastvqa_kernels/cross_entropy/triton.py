"""The head loss in Triton: a padded product, a row kernel, and one launch each for the mean and for the scaling.

Nothing is autotuned, so a new batch size or class count costs no trial runs, and every process sums in one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_launch import kernel, warps
from . import triton_spans
from .rows import LossArgs, Needs, RowResults, ScaledRows
from .triton_arguments import class_kind, label_lanes, margin_arguments, softmax_arguments, target_arguments
from .triton_rows import binary_loss_kernel, margin_loss_kernel, softmax_loss_kernel

ONE_TILE = 4096  # a row of up to this many classes is read once, and stays in registers
# Fewer rows than this cannot fill a large GPU's multiprocessors, so several programs share each row that is long.
FEW_ROWS = 128
MIN_SHARED_CLASSES = 32_768  # a shorter row is done sooner than two more kernels are launched


def row_length(columns: int) -> int:
    """Rows of a multiple of 16 columns let cuBLAS use its fastest kernels, and ours load 16 bytes at a time."""
    return (columns + 15) // 16 * 16


def product(x: Tensor, weight: Tensor) -> Tensor:
    out = x.new_empty(x.shape[0], row_length(weight.shape[0]))
    torch.mm(x, weight.T, out=out[:, : weight.shape[0]])
    return out


def _tile(classes: int, light: bool) -> dict[str, int]:
    """Each thread takes 8 classes, which is 16 bytes, or 16 classes if the kernel is light on registers."""
    if classes <= 1024:
        return {"BLOCK": 1024, **warps(4)}
    if not light:
        return {"BLOCK": ONE_TILE, **warps(16)}
    return {"BLOCK": ONE_TILE, **warps(8)} if classes <= ONE_TILE else {"BLOCK": 2 * ONE_TILE, **warps(16)}


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """Fills `out` from `first_row` on. With `gradient`, each row of x @ weight.T becomes its loss's gradient."""
    (rows, stride), classes, labels = product.shape, weight.shape[0] // args.sub_centers, args.target.shape[1]
    if not rows:
        return
    if rows < FEW_ROWS and classes >= MIN_SHARED_CLASSES:
        triton_spans.row_losses(product, x, weight, first_row, gradient, out, args)
        return
    common = product, args.target, args.score, *out, first_row, classes, stride, labels, args.ignore_index
    tile = _tile(classes, light=args.kind == "softmax" and args.class_weight is None and not args.softcap)
    options = {"GRADIENT": gradient, "LABELS": label_lanes(args), **tile}
    long = classes > tile["BLOCK"]
    if args.kind == "binary":
        binary_loss_kernel[(rows,)](*common, bias=args.bias, pos_weight=args.class_weight, **options)
    elif args.kind == "softmax":
        softmax_loss_kernel[(rows,)](*common, **softmax_arguments(args), LONG=long, **options)
    else:
        margin_loss_kernel[(rows,)](
            *common,
            **margin_arguments(args),
            **target_arguments(args),
            x=x.contiguous(),
            weight=weight.contiguous(),
            features=x.shape[1],
            KIND=args.kind,
            CLASS_KIND=class_kind(args),
            LONG=long,
            **options,
        )


@kernel()
def mean_kernel(
    losses: tl.tensor, counts: tl.tensor, loss: tl.tensor, share: tl.tensor, rows: int, loss_stride: tl.int64,
    count_stride: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    total, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        total += tl.load(losses + row * loss_stride, row < rows, other=0.0)
        count += tl.load(counts + row * count_stride, row < rows, other=0.0)
    divisor = tl.sum(count, 0)
    inverse = tl.div_rn(1.0, tl.where(divisor == 0, 1.0, divisor))
    tl.store(loss, tl.sum(total, 0) * inverse)
    tl.store(share, inverse)


def mean(losses: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Σ losses / Σ counts, and one over that divisor. A divisor of 0 counts as 1."""
    loss, share = losses.new_empty(()), losses.new_empty(())
    mean_kernel[(1,)](losses, counts, loss, share, losses.shape[0], losses.stride(0), counts.stride(0), BLOCK=1024)
    return loss, share


@triton.jit
def _scale_row(
    source: tl.tensor, step: int, out: tl.tensor, size: int, factor: tl.tensor, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    for start in range(0, size, BLOCK):
        i = (start + tl.arange(0, BLOCK)).to(tl.int64)
        tl.store(out + i, tl.load(source + i * step, i < size).to(tl.float32) * factor, i < size)


@kernel(aligned=["x_row", "width"], unaligned=["grad_output"])
def scale_rows_kernel(
    grad_output: tl.tensor, share: tl.tensor, x: tl.tensor, d_x: tl.tensor, partials: tl.tensor, scaled_x: tl.tensor,
    scaled_ones: tl.tensor, scaled_partials: tl.tensor, grad_stride: tl.int64, x_row: tl.int64, X_COLUMN: tl.constexpr,
    width: int, partials_width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(grad_output + row * grad_stride)
    if share is not None:
        factor *= tl.load(share)
    if d_x is not None:
        _scale_row(d_x + row * width, 1, d_x + row * width, width, factor, BLOCK)
    if scaled_x is not None:
        _scale_row(x + row * x_row, X_COLUMN, scaled_x + row * width, width, factor, BLOCK)
    if scaled_ones is not None:
        tl.store(scaled_ones + row, factor)
    if scaled_partials is not None:
        at = row * partials_width
        _scale_row(partials + at, 1, scaled_partials + at, partials_width, factor, 128)


def scale_rows(
    grad_output: Tensor, share: Tensor | None, x: Tensor, d_x: Tensor | None, partials: Tensor, needs: Needs
) -> ScaledRows:
    """Multiplies each row by share·grad_output, which is one number or one for each row: `d_x` in place."""
    rows, width = x.shape
    scaled = ScaledRows(
        x.new_empty(rows, width) if needs.weight else None,
        x.new_empty(1, row_length(rows))[:, :rows] if needs.bias else None,
        torch.empty_like(partials) if needs.partials else None,
    )
    if rows:
        strides = grad_output.stride(0) if grad_output.dim() else 0, *x.stride()
        scale_rows_kernel[(rows,)](
            grad_output, share, x, d_x, partials, *scaled, *strides, width, partials.shape[1], BLOCK=1024
        )
    return scaled
