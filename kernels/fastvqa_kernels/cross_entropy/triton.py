"""The Triton back end of head.py: a padded matrix product, a row kernel, and kernels for the mean and for scaling.

cpu.py has the same functions for a CPU. Nothing is autotuned, so a new batch size or number of classes costs no trial
runs, and every process sums in the same order. Shapes have B rows and M features.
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
    """Round a row up to a multiple of 16 columns, for cuBLAS's fastest kernels and for our loads of 16 bytes."""
    return (columns + 15) // 16 * 16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T, in a buffer whose rows are padded to `row_length`. The padding is left unwritten."""
    out = x.new_empty(x.shape[0], row_length(weight.shape[0]))
    torch.mm(x, weight.T, out=out[:, : weight.shape[0]])
    return out


def _tile_options(classes: int, args: LossArgs) -> dict[str, int]:
    """Return a row kernel's BLOCK and warps. A thread takes 8 classes, or 16 if the kernel needs few registers."""
    if classes <= 1024:
        return {"BLOCK": 1024, **warps(4)}
    needs_few_registers = args.kind == "softmax" and args.class_weight is None and not args.softcap
    if not needs_few_registers:
        return {"BLOCK": ONE_TILE, **warps(16)}
    if classes <= ONE_TILE:
        return {"BLOCK": ONE_TILE, **warps(8)}
    return {"BLOCK": 2 * ONE_TILE, **warps(16)}


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, with_gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """Compute the losses of some consecutive rows of a batch.

    Args:
        product: x @ weight.T, with padded rows.
        x: Those rows of the batch.
        weight: The head's weight, without padding.
        first_row: Where the rows begin in the batch.
        with_gradient: Whether to overwrite each row of `product` with the gradient of its loss, and its padding with 0.
        out: The whole batch's results, of which these rows' are filled.
        args: The whole batch's labels, and the options.
    """
    rows, stride = product.shape
    classes = weight.shape[0] // args.sub_centers
    if not rows:
        return
    if rows < FEW_ROWS and classes >= MIN_SHARED_CLASSES:
        triton_spans.row_losses(product, x, weight, first_row, with_gradient, out, args)
        return
    tile_options = _tile_options(classes, args)
    is_long = classes > tile_options["BLOCK"]
    shared = {
        "target": args.target,
        "score": args.score,
        **out._asdict(),
        "first_row": first_row,
        "classes": classes,
        "stride": stride,
        "labels_per_row": args.target.shape[1],
        "ignore_index": args.ignore_index,
        "GRADIENT": with_gradient,
        "LABELS": label_lanes(args),
        **tile_options,
    }
    if args.kind == "binary":
        binary_loss_kernel[(rows,)](product, **shared, bias=args.bias, pos_weight=args.class_weight)
    elif args.kind == "softmax":
        softmax_loss_kernel[(rows,)](product, **shared, **softmax_arguments(args), LONG=is_long)
    else:
        margin_loss_kernel[(rows,)](
            product,
            **shared,
            **margin_arguments(args),
            **target_arguments(args),
            x=x.contiguous(),
            weight=weight.contiguous(),
            features=x.shape[1],
            KIND=args.kind,
            CLASS_KIND=class_kind(args),
            LONG=is_long,
        )


@kernel()
def mean_kernel(
    losses: tl.tensor,
    counts: tl.tensor,
    loss: tl.tensor,
    inverse_count: tl.tensor,
    rows: int,
    loss_stride: tl.int64,
    count_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Store the two results of `mean` in `loss` and `inverse_count`. It runs as a single program."""
    total = tl.zeros([BLOCK], tl.float32)
    count = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK)
        total += tl.load(losses + row * loss_stride, row < rows, other=0.0)
        count += tl.load(counts + row * count_stride, row < rows, other=0.0)
    divisor = tl.sum(count, 0)
    inverse = tl.div_rn(1.0, tl.where(divisor == 0, 1.0, divisor))
    tl.store(loss, tl.sum(total, 0) * inverse)
    tl.store(inverse_count, inverse)


def mean(losses: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ losses / Σ counts, and 1 / Σ counts. A divisor of 0 counts as 1."""
    loss = losses.new_empty(())
    inverse_count = losses.new_empty(())
    mean_kernel[(1,)](
        losses,
        counts,
        loss,
        inverse_count,
        rows=losses.shape[0],
        loss_stride=losses.stride(0),
        count_stride=counts.stride(0),
        BLOCK=1024,
    )
    return loss, inverse_count


@triton.jit
def _scale_row(source: tl.tensor, step: int, out: tl.tensor, size: int, factor: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Multiply `size` entries of `source`, which lie `step` apart, by `factor`, and store them at `out`."""
    for start in range(0, size, BLOCK):
        i = (start + tl.arange(0, BLOCK)).to(tl.int64)
        tl.store(out + i, tl.load(source + i * step, i < size).to(tl.float32) * factor, i < size)


@kernel(aligned=["x_row_stride", "width"], unaligned=["grad_output"])
def scale_rows_kernel(
    grad_output: tl.tensor,
    inverse_count: tl.tensor,
    x: tl.tensor,
    d_x: tl.tensor,
    partials: tl.tensor,
    scaled_x: tl.tensor,
    scaled_ones: tl.tensor,
    scaled_partials: tl.tensor,
    grad_stride: tl.int64,
    x_row_stride: tl.int64,
    X_COLUMN_STRIDE: tl.constexpr,
    width: int,
    partials_width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Do the work of `scale_rows` for one row. An output that is None is left out."""
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(grad_output + row * grad_stride)
    if inverse_count is not None:
        factor *= tl.load(inverse_count)
    if d_x is not None:
        _scale_row(d_x + row * width, 1, d_x + row * width, width, factor, BLOCK)
    if scaled_x is not None:
        _scale_row(x + row * x_row_stride, X_COLUMN_STRIDE, scaled_x + row * width, width, factor, BLOCK)
    if scaled_ones is not None:
        tl.store(scaled_ones + row, factor)
    if scaled_partials is not None:
        offset = row * partials_width
        _scale_row(partials + offset, 1, scaled_partials + offset, partials_width, factor, 128)


def scale_rows(
    grad_output: Tensor, inverse_count: Tensor | None, x: Tensor, d_x: Tensor | None, partials: Tensor, needs: Needs
) -> ScaledRows:
    """Multiply each row by the gradient of its loss: `d_x` in place, and the others in the result.

    That gradient is `grad_output`, which is 0-d or [B], and for a mean times `inverse_count`.
    """
    rows, width = x.shape
    scaled = ScaledRows(
        x=x.new_empty(rows, width) if needs.weight else None,
        ones=x.new_empty(1, row_length(rows))[:, :rows] if needs.bias else None,  # aligned for cuBLAS
        partials=torch.empty_like(partials) if needs.partials else None,
    )
    if rows:
        scale_rows_kernel[(rows,)](
            grad_output,
            inverse_count=inverse_count,
            x=x,
            d_x=d_x,
            partials=partials,
            scaled_x=scaled.x,
            scaled_ones=scaled.ones,
            scaled_partials=scaled.partials,
            grad_stride=grad_output.stride(0) if grad_output.dim() else 0,
            x_row_stride=x.stride(0),
            X_COLUMN_STRIDE=x.stride(1),
            width=width,
            partials_width=partials.shape[1],
            BLOCK=1024,
        )
    return scaled
