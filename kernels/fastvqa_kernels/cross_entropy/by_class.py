"""A large head's loss on a GPU as an operator pair that goes class by class, and keeps no logit.

The forward pass leaves a few numbers for each row. The backward pass makes the logits again, and finishes the weight's
gradient for some classes at a time, already scaled. That takes four products where head.py takes three. Two methods:

- "chunks", in triton_chunks.py: the library's products, for a weight whose gradient is too large to sum in float32.
- "tiles", in margin/triton_tiles.py: the products and the normalisation inside the kernels, for a narrow ArcFace head.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.backends import backend_module, triton_uses_tensor_cores
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import chunked, reference
from .rows import LossArgs, Needs, RowResults, is_transposed, row_gradients

Maybe = Tensor | None

MAX_TILED_WIDTH = 128  # a tile of wider rows, with its gradient, does not fit a program's registers
MIN_TILED_CLASSES = 16_384  # a program takes 64 classes, so fewer leave a large GPU's multiprocessors idle


class Kept(NamedTuple):
    """What a method's forward pass leaves for its backward pass."""

    slopes: Tensor  # see triton_spans.py
    unit_x: Maybe  # of "tiles": x's rows at length 1, in the products' dtype
    d_x: Maybe  # of "tiles": each row's loss differentiated by the row, in float32


class GradientBuffers(NamedTuple):
    """The gradients to fill. One that is not asked for is None."""

    x: Maybe
    weight: Maybe
    bias: Maybe


def new_slopes(x: Tensor, args: LossArgs) -> Tensor:
    """Room for the slopes of x's rows."""
    return x.new_empty(4 + 2 * args.target.shape[1], x.shape[0], dtype=torch.float32)


def shifts_every_class(args: LossArgs) -> bool:
    """Whether the unlabelled classes have a margin too."""
    return args.class_margin is not None or args.seed is not None or args.fixed_class_margin != 0


def asked_gradients(saved: Saved) -> list[bool]:
    """The fields of `Needs` for a backward pass."""
    needs = saved.needs
    return ["x" in needs, "weight" in needs, "bias" in needs, bool(needs & {"score", "target_margin", "scale"})]


def named_gradients(saved: Saved, d_x: Maybe, d_weight: Maybe, d_bias: Maybe, partials: Any) -> Gradients:
    """A head's gradients by their inputs' names. The last three inputs have theirs in the scaled partials."""
    return {"x": d_x, "weight": d_weight, "bias": d_bias, **row_gradients(partials, saved.needs)}


def _kernels(method: str) -> ModuleType:
    return backend_module("margin" if method == "tiles" else "cross_entropy", f"triton_{method}")


def _fake_loss(
    x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, for_x: bool, args: LossArgs
) -> tuple[Maybe, ...]:
    losses, _, partials = RowResults.empty(args.target)
    return (
        losses if args.reduction == "none" else losses.new_empty(()),
        partials,
        losses.new_empty(()) if args.reduction == "mean" else None,
        new_slopes(x, args),
        x.new_empty(x.shape, dtype=dtype) if method == "tiles" else None,
        losses.new_empty(x.shape) if method == "tiles" and for_x else None,
    )


@operator(_fake_loss)
def _by_class_loss(
    x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, for_x: bool, args: LossArgs
) -> tuple[Tensor, Tensor, Maybe, Tensor, Maybe, Maybe]:
    """The loss, the partials, one over a mean's divisor, and the fields of `Kept`. `for_x` prepares x's gradient."""
    results = RowResults.empty(args.target)
    kept = _kernels(method).forward(x, weight, dtype, for_x, results, args)
    share = None
    if args.reduction == "mean":
        loss, share = backend_module("cross_entropy", "triton").mean(results.losses, results.counts)
    else:
        loss = results.losses.sum() if args.reduction == "sum" else results.losses
    return loss, results.partials, share, kept.slopes, kept.unit_x, kept.d_x


def _new_gradients(
    x: Tensor, weight: Tensor, partials: Tensor, asked: list[bool], *_: Any
) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    needs = Needs(*asked)
    d_weight = None
    if needs.weight:
        d_weight = weight.new_empty(weight.shape[::-1]).T if is_transposed(weight) else weight.new_empty(weight.shape)
    return (
        x.new_empty(x.shape) if needs.x else None,
        d_weight,
        partials.new_empty(weight.shape[0]) if needs.bias else None,
        torch.empty_like(partials) if needs.partials else None,
    )


@operator(_new_gradients)
def _by_class_loss_backward(
    x: Tensor, weight: Tensor, partials: Tensor, asked: list[bool], grad_output: Tensor, share: Maybe,
    tensors: list[Maybe], method: str, dtype: torch.dtype, args: LossArgs,
) -> tuple[Maybe, Maybe, Maybe, Maybe]:  # fmt: skip
    """The gradients of x, the weight and the bias, and the scaled partials. `tensors` has the fields of `Kept`."""
    kept = Kept._make(tensors)
    d_x, d_weight, d_bias, scaled_partials = _new_gradients(x, weight, partials, asked)
    factors, unit = backend_module("cross_entropy", "triton_spans").row_factors(grad_output, share, kept.slopes, dtype)
    _kernels(method).backward(x, weight, kept, factors, unit, GradientBuffers(d_x, d_weight, d_bias), args)
    if scaled_partials is not None:
        torch.mul(partials, factors[:, None], out=scaled_partials)
    return d_x, d_weight, d_bias, scaled_partials


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    share = saved.share if saved.args.reduction == "mean" else None
    gradients = _by_class_loss_backward(
        saved.x, saved.weight, saved.partials, asked_gradients(saved), grad_output, share,
        [saved.slopes, saved.unit_x, saved.d_x], saved.method, saved.dtype, saved.args,
    )  # fmt: skip
    return named_gradients(saved, *gradients)


def _reference(x: Tensor, weight: Tensor, method: str, dtype: torch.dtype, for_x: bool, args: LossArgs) -> Tensor:
    if method == "tiles":
        x = reference.unit_rows(x.float())
        weight = reference.unit_rows(weight.float())
    return reference.head_loss(x, weight, args)


register_derivatives(_by_class_loss, _backward, _reference, outputs=("_", "partials", "share", *Kept._fields))


def chunks_suit(x: Tensor, weight: Tensor, args: LossArgs) -> bool:
    """Whether a head whose logits are too large to keep is better cut by class than by row."""
    if args.backend != "triton" or not wants_gradient(weight):
        return False
    classes = weight.shape[0]
    if not (sizes_satisfy(classes > x.shape[0]) and sizes_satisfy(classes > chunked.MIN_CHUNK_CLASSES)):
        return False
    # By row, a loss of one number takes a product less. That is worth a float32 sum as large as one chunk.
    return args.reduction == "none" or sizes_satisfy(4 * weight.numel() > chunked.CHUNK_BYTES)


def chunked_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """The loss of x @ weight.T, in chunks of classes. The two have one dtype."""
    return _by_class_loss(x, weight, "chunks", x.dtype, False, args)[0]


def tiles_suit(x: Tensor, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> bool:
    """Whether a margin loss, with products in this dtype, would spend more on moving its logits than on making them."""
    if args.backend != "triton" or dtype == torch.float32:
        return False
    is_narrow = sizes_satisfy(0 < x.shape[1] <= MAX_TILED_WIDTH) and sizes_satisfy(weight.shape[0] >= MIN_TILED_CLASSES)
    is_plain = args.target.shape[1] == 1 and args.sub_centers == 1 and not shifts_every_class(args)
    return is_narrow and is_plain and sizes_satisfy(x.shape[0] > 0) and triton_uses_tensor_cores(x.device)


def tiled_loss(x: Tensor, weight: Tensor, dtype: torch.dtype, args: LossArgs) -> Tensor:
    """The margin loss of x and the weight, which are not normalised yet, in tiles."""
    for_x = wants_gradient(x) or torch.compiler.is_exporting()  # an exported program may be asked for it later
    return _by_class_loss(x, weight, "tiles", dtype, for_x, args)[0]
