"""A large head's loss on a GPU, which goes through the classes a few at a time and keeps no logits.

The forward pass leaves a few numbers for each row. The backward pass computes the logits again, and finishes the
weight's gradient for some classes at a time. That takes four matrix products, where head.py takes three. There are
two methods, each a module with a `forward` and a `backward`:

- "chunks", in triton_chunks.py: the library's products, for a weight whose gradient is too large to sum in float32.
- "tiles", in margin/triton_tiles.py: the products and the normalisation inside the kernels, for a narrow ArcFace head.

Shapes have B rows, M features, C classes and K labels to a row.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.backends import backend_module, triton_uses_tensor_cores
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import chunked, reference
from .rows import (
    GradientBuffers,
    LossArgs,
    Needs,
    RowResults,
    asked_gradients,
    named_gradients,
    new_weight_gradient,
    shifts_every_class,
)

MAX_TILED_WIDTH = 128  # a tile of wider rows, with its gradient, does not fit a program's registers
MIN_TILED_CLASSES = 16_384  # a program takes 64 classes, so fewer leave a large GPU's multiprocessors idle

# The gradients of x, the weight and the bias, and the partials of `RowResults` times the gradients of their rows.
_HeadGradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Kept(NamedTuple):
    """What a method's forward pass leaves for its backward pass."""

    slopes: Tensor  # [4 + 2K, B]: the numbers from which any logit's gradient follows. triton_spans.py lists them.
    unit_x: Tensor | None  # only of "tiles": x's rows at length 1, in the products' dtype
    d_x: Tensor | None  # only of "tiles": each row's loss differentiated by the row, in float32


def new_slopes(x: Tensor, args: LossArgs) -> Tensor:
    """Allocate `Kept.slopes` for x's rows."""
    return x.new_empty(4 + 2 * args.target.shape[1], x.shape[0], dtype=torch.float32)


def _kernels(method: str) -> ModuleType:
    if method == "tiles":
        return backend_module("margin", "triton_tiles")
    return backend_module("cross_entropy", "triton_chunks")


def _fake_loss(
    x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, wants_d_x: bool, args: LossArgs
) -> tuple[Tensor | None, ...]:
    losses, _, partials = RowResults.empty(args.target)
    loss = losses if args.reduction == "none" else losses.new_empty(())
    inverse_count = unit_x = d_x = None
    if args.reduction == "mean":
        inverse_count = losses.new_empty(())
    if method == "tiles":
        unit_x = x.new_empty(x.shape, dtype=dtype)
        if wants_d_x:
            d_x = losses.new_empty(x.shape)
    return loss, partials, inverse_count, *Kept(new_slopes(x, args), unit_x, d_x)


@operator(_fake_loss)
def _by_class_loss(
    x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, wants_d_x: bool, args: LossArgs
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    """Return the loss, the partials of `RowResults`, one over a mean's divisor, and the fields of `Kept`."""
    results = RowResults.empty(args.target)
    kept = _kernels(method).forward(x, weight, dtype, wants_d_x, results, args)
    loss = results.losses
    inverse_count = None
    if args.reduction == "mean":
        loss, inverse_count = backend_module("cross_entropy", "triton").mean(results.losses, results.counts)
    elif args.reduction == "sum":
        loss = results.losses.sum()
    return loss, results.partials, inverse_count, kept.slopes, kept.unit_x, kept.d_x


def _new_gradients(x: Tensor, weight: Tensor, partials: Tensor, asked: list[bool], *_: object) -> _HeadGradients:
    needs = Needs(*asked)
    return (
        x.new_empty(x.shape) if needs.x else None,
        new_weight_gradient(weight) if needs.weight else None,
        partials.new_empty(weight.shape[0]) if needs.bias else None,
        torch.empty_like(partials) if needs.partials else None,
    )


@operator(_new_gradients)
def _by_class_loss_backward(
    x: Tensor,
    weight: Tensor,
    partials: Tensor,
    asked: list[bool],
    grad_output: Tensor,
    inverse_count: Tensor | None,
    kept_fields: list[Tensor | None],
    method: str,
    dtype: torch.dtype,
    args: LossArgs,
) -> _HeadGradients:
    """Return the gradients that are `asked` for, and None for the others."""
    kept = Kept._make(kept_fields)
    d_x, d_weight, d_bias, scaled_partials = _new_gradients(x, weight, partials, asked)
    triton_spans = backend_module("cross_entropy", "triton_spans")
    grad_losses, gradient_unit = triton_spans.row_factors(grad_output, inverse_count, kept.slopes, dtype)
    _kernels(method).backward(x, weight, kept, grad_losses, gradient_unit, GradientBuffers(d_x, d_weight, d_bias), args)
    if scaled_partials is not None:
        torch.mul(partials, grad_losses[:, None], out=scaled_partials)
    return d_x, d_weight, d_bias, scaled_partials


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inverse_count = saved.inverse_count if saved.args.reduction == "mean" else None
    gradients = _by_class_loss_backward(
        saved.x,
        saved.weight,
        saved.partials,
        asked_gradients(saved),
        grad_output,
        inverse_count,
        [saved.slopes, saved.unit_x, saved.d_x],
        saved.method,
        saved.dtype,
        saved.args,
    )
    return named_gradients(saved, *gradients)


def _reference(x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, wants_d_x: bool, args: LossArgs) -> Tensor:
    if method == "tiles":  # which normalises the rows itself
        return reference.margin_cross_entropy(x, weight, args)
    return reference.head_loss(x, weight, args)


register_derivatives(_by_class_loss, _backward, _reference, outputs=("_", "partials", "inverse_count", *Kept._fields))


def chunks_suit(x: Tensor, weight: Tensor, args: LossArgs) -> bool:
    """Return whether a head whose logits are too large to keep is better split by class than by row."""
    if args.backend != "triton" or not wants_gradient(weight):
        return False
    classes = weight.shape[0]
    if not (sizes_satisfy(classes > x.shape[0]) and sizes_satisfy(classes > chunked.MIN_CHUNK_CLASSES)):
        return False
    if args.reduction == "none":  # split by row, it would take four products too
        return True
    # Split by row, a sum or a mean takes three. That is worth summing the weight's gradient in float32, unless that
    # needs more memory than one chunk.
    return sizes_satisfy(4 * weight.numel() > chunked.CHUNK_BYTES)


def chunked_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of x @ weight.T by the "chunks" method. x and the weight must have one dtype."""
    return _by_class_loss(x, weight, "chunks", x.dtype, False, args)[0]


def tiles_suit(x: Tensor, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> bool:
    """Return whether "tiles" can serve this margin loss, and its logits would cost more to move than to compute."""
    if args.backend != "triton" or dtype == torch.float32:
        return False
    is_narrow = sizes_satisfy(0 < x.shape[1] <= MAX_TILED_WIDTH) and sizes_satisfy(weight.shape[0] >= MIN_TILED_CLASSES)
    is_plain = args.target.shape[1] == 1 and args.sub_centers == 1 and not shifts_every_class(args)
    return is_narrow and is_plain and sizes_satisfy(x.shape[0] > 0) and triton_uses_tensor_cores(x.device)


def tiled_loss(x: Tensor, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """Return the margin loss by the "tiles" method, with products in `dtype`. x and the weight are not normalised."""
    wants_d_x = wants_gradient(x) or torch.compiler.is_exporting()  # an exported program may be asked for it later
    return _by_class_loss(x, weight, "tiles", dtype, wants_d_x, args)[0]
