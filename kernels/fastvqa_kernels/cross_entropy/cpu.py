"""The head loss on the C++ row kernel."""

from typing import Any

import torch
from torch import Tensor

from .._core.native import cpu
from .._core.products import matmul
from .rows import MARGIN_KINDS, LossArgs, Needs, RowResults, ScaledRows

KIND_CODES = {"softmax": 0, "binary": 1, "arc": 2, "cos": 3}  # as in csrc/cpu/kernels.h


def row_length(columns: int) -> int:
    return columns


def product(x: Tensor, weight: Tensor) -> Tensor:
    return matmul(x, weight.T)


def as_float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def kind_options(args: LossArgs) -> tuple[Any, ...]:
    """Return the options of this kind of loss, in the order of csrc/cpu/bind_head.h."""
    if args.kind not in MARGIN_KINDS:
        class_weights = as_float(args.class_weight), args.weighted_mean
        return as_float(args.bias), *class_weights, args.smoothing, args.softcap, args.z_loss
    class_margins = as_float(args.class_margin), args.fixed_class_margin, args.group
    noise = 0 if args.seed is None else args.seed.item(), args.noise_std
    blend = args.fixed_blend if args.blend is None else args.blend.item()
    target_margins = as_float(args.target_margin), args.fixed_target_margin, blend
    scale = args.fixed_scale if args.scale is None else args.scale.item(), args.scale is not None
    return args.sub_centers, *class_margins, *noise, *target_margins, *scale


def row_losses(
    product: Tensor, x: Tensor, weight: Tensor, first_row: int, gradient: bool, out: RowResults, args: LossArgs
) -> None:
    """Fills `out` from `first_row` on. With `gradient`, each row of x @ weight.T becomes its loss's gradient."""
    common = (
        product,
        args.target,
        as_float(args.score),
        *out,
        first_row,
        gradient,
        args.ignore_index,
        KIND_CODES[args.kind],
    )
    if args.kind not in MARGIN_KINDS:
        cpu.linear_loss.default(*common, *kind_options(args))
        return
    factors = () if x.dtype == torch.float32 else (x.contiguous(), weight.contiguous())  # for the labels' cosines
    cpu.margin_loss.default(*common, *kind_options(args), *factors)


def mean(losses: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Σ losses / Σ counts, and one over that divisor. A divisor of 0 counts as 1."""
    loss, share = losses.new_empty(()), losses.new_empty(())
    cpu.mean_loss.default(losses.contiguous(), counts.contiguous(), loss, share)
    return loss, share


def scale_rows(
    grad_output: Tensor, share: Tensor | None, x: Tensor, d_x: Tensor | None, partials: Tensor, needs: Needs
) -> ScaledRows:
    """Multiplies each row by share·grad_output, which is one number or one for each row: `d_x` in place."""
    factor = grad_output if share is None else grad_output * share
    if factor.dim() or x.dtype != factor.dtype:  # as a 0-d tensor, it would first be rounded to x's dtype
        factor = factor.unsqueeze(-1)
    if d_x is not None:
        d_x.mul_(factor)
    return ScaledRows(
        (x * factor).to(x.dtype) if needs.weight else None,
        factor.to(x.dtype).expand(x.shape[0], 1).contiguous().view(1, x.shape[0]) if needs.bias else None,
        partials * factor if needs.partials else None,
    )
