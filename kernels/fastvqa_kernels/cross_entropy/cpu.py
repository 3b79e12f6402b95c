"""The CPU back end of head.py: a matrix product, and a C++ kernel that turns each of its rows into a loss.

triton.py has the same functions for a GPU. Shapes have B rows, M features and C classes.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.products import matmul
from .rows import MARGIN_KINDS, LossArgs, Needs, RowResults, ScaledRows

KIND_CODES = {"softmax": 0, "binary": 1, "arc": 2, "cos": 3}  # as in csrc/cpu/kernels.h


def row_length(columns: int) -> int:
    """Return the length of a row of `product`. On a CPU it has no padding."""
    return columns


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T."""
    return matmul(x, weight.T)


def as_float(tensor: Tensor | None) -> Tensor | None:
    """Return a tensor in float32, or None for None."""
    return None if tensor is None else tensor.float()


def kind_options(args: LossArgs) -> tuple[Any, ...]:
    """Return the options of this kind of loss: LINEAR_OPTIONS or MARGIN_OPTIONS of csrc/cpu/bind_head.h.

    They are in that order and not by keyword, which a small call would feel.
    """
    if args.kind not in MARGIN_KINDS:
        return (
            as_float(args.bias),
            as_float(args.class_weight),
            args.weighted_mean,
            args.smoothing,
            args.softcap,
            args.z_loss,
        )
    seed = 0 if args.seed is None else args.seed.item()
    blend = args.fixed_blend if args.blend is None else args.blend.item()
    scale = args.fixed_scale if args.scale is None else args.scale.item()
    learns_scale = args.scale is not None
    return (
        args.sub_centers,
        as_float(args.class_margin),
        args.fixed_class_margin,
        args.group,
        seed,
        args.noise_std,
        as_float(args.target_margin),
        args.fixed_target_margin,
        blend,
        scale,
        learns_scale,
    )


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, with_gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """Compute the losses of some consecutive rows of a batch.

    Args:
        product: x @ weight.T.
        x: Those rows of the batch.
        weight: The head's weight.
        first_row: Where the rows begin in the batch.
        with_gradient: Whether to overwrite each row of `product` with the gradient of its loss.
        out: The whole batch's results, of which these rows' are filled.
        args: The whole batch's labels, and the options.
    """
    arguments = (
        product,
        args.target,
        as_float(args.score),
        *out,
        first_row,
        with_gradient,
        args.ignore_index,
        KIND_CODES[args.kind],
        *kind_options(args),
    )
    if args.kind not in MARGIN_KINDS:
        cpu.linear_loss.default(*arguments)
    elif x.dtype == torch.float32:
        cpu.margin_loss.default(*arguments)
    else:  # a half-precision cosine near 1 has lost its angle, so the kernel computes those of the labels again
        cpu.margin_loss.default(*arguments, x.contiguous(), weight.contiguous())


def mean(losses: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return Σ losses / Σ counts, and 1 / Σ counts. A divisor of 0 counts as 1."""
    loss = losses.new_empty(())
    inverse_count = losses.new_empty(())
    cpu.mean_loss.default(losses.contiguous(), counts.contiguous(), loss, inverse_count)
    return loss, inverse_count


def scale_rows(
    grad_output: Tensor, inverse_count: Tensor | None, x: Tensor, d_x: Tensor | None, partials: Tensor, needs: Needs
) -> ScaledRows:
    """Multiply each row by the gradient of its loss: `d_x` in place, and the others in the result.

    That gradient is `grad_output`, which is 0-d or [B], and for a mean times `inverse_count`.
    """
    factor = grad_output
    if inverse_count is not None:
        factor = factor * inverse_count
    if factor.dim() or x.dtype != factor.dtype:  # as a 0-d tensor, it would first be rounded to x's dtype
        factor = factor.unsqueeze(-1)
    if d_x is not None:
        d_x.mul_(factor)
    scaled_x = scaled_ones = scaled_partials = None
    if needs.weight:
        scaled_x = (x * factor).to(x.dtype)
    if needs.bias:
        scaled_ones = factor.to(x.dtype).expand(x.shape[0], 1).contiguous().view(1, x.shape[0])
    if needs.partials:
        scaled_partials = partials * factor
    return ScaledRows(scaled_x, scaled_ones, scaled_partials)
