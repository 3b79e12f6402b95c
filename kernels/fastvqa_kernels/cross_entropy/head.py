"""The loss of x [B, M] @ weight [C, M].T on the library's matrix products, for a head on one device.

The library computes the logits, a fused kernel overwrites each row with its gradient, and two more products give the
gradients of x and of the weight. The upstream gradient scales the narrow side of each, so the [B, C] buffer is only
read again. The kernels are in cpu.py and triton.py. A call follows one of four plans:

- "value": no gradient is wanted.
- "keep": the logits fit in one chunk, and their gradient is kept for the backward pass.
- "early": they do not, and the loss is one number, so the forward pass computes the gradients chunk by chunk.
- "recompute": they do not, and each row has its own upstream gradient, so the backward pass computes them again.

The last two sum the weight's gradient in float32. On a GPU, by_class.py takes the heads for which that is too large.

cuBLAS keeps its fast kernels for matrices whose rows are whole multiples of 16 bytes, and a stride that is one does
not suffice. So on a GPU all three products take a weight with a few more classes, whose gradient the kernels make 0.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.backends import backend_module
from .._core.products import add_product, matmul
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import by_class, reference
from .chunked import max_kept_rows, row_chunks
from .rows import (
    GradientBuffers,
    LossArgs,
    Needs,
    RowResults,
    ScaledRows,
    asked_gradients,
    is_transposed,
    named_gradients,
    new_weight_gradient,
)

# The gradients of x, the weight and the bias, and the partials of `RowResults` times the gradients of their rows.
_HeadGradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_NO_GRADIENTS = GradientBuffers(None, None, None)
_NO_NEEDS = Needs(x=False, weight=False, bias=False, partials=False)


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    partials: Tensor  # as in `RowResults`
    inverse_count: Tensor | None  # for a mean: one over its divisor
    grad_logits: Tensor | None  # under "keep": each row's loss differentiated by its logits, [B, C or more]
    padded_weight: Tensor | None  # under "keep", if the weight needs padding
    d_x: Tensor | None  # under "early", these three: the gradients of the sum of the rows' losses
    d_weight: Tensor | None
    d_bias: Tensor | None


def _padding(weight: Tensor, backend: str) -> int:
    """Return how many classes the products add to the weight."""
    classes = weight.shape[0]
    if backend_module("cross_entropy", backend).row_length(classes) == classes:  # as always on a CPU
        return 0
    return min(-classes % (16 // weight.element_size()), classes)


def _padded(weight: Tensor, backend: str) -> Tensor:
    """Return the weight with its padding. That repeats the first classes, in one launch where zeros would take two."""
    padding = _padding(weight, backend)
    if not padding:
        return weight
    return torch.cat([weight, weight[:padding]])


def _new_gradients(x: Tensor, weight: Tensor, needs: Needs, dtype: torch.dtype, backend: str) -> GradientBuffers:
    """Allocate the gradients that are needed: x's in its own dtype, and the weight's and the bias's in `dtype`."""
    d_x = d_weight = d_bias = None
    if needs.weight:
        d_weight = new_weight_gradient(weight, dtype, may_transpose=not _padding(weight, backend))
    if needs.bias:
        d_bias = x.new_empty(weight.shape[0], dtype=dtype)
    if needs.x:
        d_x = x.new_empty(x.shape)
    return GradientBuffers(d_x, d_weight, d_bias)


def _in_chunks(
    x: Tensor, weight: Tensor, args: LossArgs, needs: Needs, scaled: ScaledRows
) -> tuple[RowResults, GradientBuffers]:
    """Compute each row's results and the needed gradients, a chunk of rows at a time.

    The weight's and the bias's gradients are in float32, and come from the rows in `scaled`. That of x is not scaled.
    """
    kernels = backend_module("cross_entropy", args.backend)
    classes, width = weight.shape
    results = RowResults.empty(args.target)
    padded_weight = _padded(weight, args.backend)
    d_x, d_weight, d_bias = _new_gradients(x, padded_weight, needs, torch.float32, args.backend)
    # Each chunk makes a pass over d_weight, so a chunk may be as large as the weight.
    chunks = list(row_chunks(x.shape[0], classes * x.element_size(), at_least=width))
    if not chunks:  # an empty batch must still zero the gradients
        chunks = [slice(0, 0)]
    for rows in chunks:
        is_first = rows.start == 0
        product = kernels.product(x[rows], padded_weight)
        kernels.row_losses(product, x[rows], weight, rows.start, any(needs), results, args)
        grad_logits = product[:, : len(padded_weight)]
        if d_x is not None:
            add_product(d_x[rows], grad_logits, padded_weight, overwrite=True)
        if d_weight is not None and scaled.x is not None:
            add_product(d_weight, grad_logits.T, scaled.x[rows], overwrite=is_first)
        if d_bias is not None and scaled.ones is not None:
            add_product(d_bias[None], scaled.ones[:, rows], grad_logits, overwrite=is_first)
        del product, grad_logits  # before the next chunk is allocated
    if d_weight is not None:
        d_weight = d_weight[:classes]
    if d_bias is not None:
        d_bias = d_bias[:classes]
    return results, GradientBuffers(d_x, d_weight, d_bias)


def _fake_loss(x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs) -> tuple[Tensor | None, ...]:
    losses, _, partials = RowResults.empty(args.target)
    loss = losses if args.reduction == "none" else losses.new_empty(())
    inverse_count = grad_logits = padded_weight = None
    gradients = _NO_GRADIENTS
    if args.reduction == "mean":
        inverse_count = losses.new_empty(())
    if plan == "keep":
        classes, width = weight.shape
        grad_logits = x.new_empty(x.shape[0], backend_module("cross_entropy", args.backend).row_length(classes))
        padding = _padding(weight, args.backend)
        if padding:
            padded_weight = weight.new_empty(classes + padding, width)
    elif plan == "early":
        gradients = _new_gradients(x, weight, Needs(*asked), torch.float32, args.backend)
    return loss, *Kept(partials, inverse_count, grad_logits, padded_weight, *gradients)


@operator(_fake_loss)
def _head_loss(
    x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Return the loss, and then the fields of `Kept`. `asked` has the fields of `Needs`."""
    kernels = backend_module("cross_entropy", args.backend)
    inverse_count = grad_logits = padded_weight = None
    gradients = _NO_GRADIENTS
    if plan == "keep":
        if _padding(weight, args.backend):
            padded_weight = _padded(weight, args.backend)
        results = RowResults.empty(args.target)
        grad_logits = kernels.product(x, weight if padded_weight is None else padded_weight)
        kernels.row_losses(grad_logits, x, weight, first_row=0, with_gradient=True, out=results, args=args)
    else:
        needs = Needs(*asked)
        if plan != "early":
            needs = _NO_NEEDS._replace(partials=needs.partials)
        ones = x.new_ones(1, x.shape[0]) if needs.bias else None
        results, gradients = _in_chunks(x, weight, args, needs, ScaledRows(x, ones, partials=None))
    loss = results.losses
    if args.reduction == "mean":
        loss, inverse_count = kernels.mean(results.losses, results.counts)
    elif args.reduction == "sum":
        loss = results.losses.sum()
    return loss, results.partials, inverse_count, grad_logits, padded_weight, *gradients


def _fake_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, kept_fields: list[Any], plan: str, asked: list[bool], args: LossArgs
) -> _HeadGradients:
    needs = Needs(*asked)
    scaled_partials = torch.empty_like(Kept(*kept_fields).partials) if needs.partials else None
    return *_new_gradients(x, weight, needs, x.dtype, args.backend), scaled_partials


@operator(_fake_gradients)
def _head_loss_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    kept_fields: list[Tensor | None],
    plan: str,
    asked: list[bool],
    args: LossArgs,
) -> _HeadGradients:
    """Return the gradients that are `asked` for, and None for the others."""
    kept = Kept._make(kept_fields)
    if args.reduction != "mean" and kept.inverse_count is not None:  # a traced call has an empty tensor for it
        kept = kept._replace(inverse_count=None)
    needs = Needs(*asked)
    if plan == "early":
        return _scale_early_gradients(grad_output, x, weight, kept, needs, args)
    if plan == "recompute":
        return _recompute_gradients(grad_output, x, weight, kept, needs, args)
    return _gradients_from_kept_logits(grad_output, x, weight, kept, needs, args)


def _scale_early_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, kept: Kept, needs: Needs, args: LossArgs
) -> _HeadGradients:
    """Finish the plan "early": multiply the forward pass's gradients by the upstream one."""
    factor = grad_output
    if kept.inverse_count is not None:
        factor = factor * kept.inverse_count
    factor = factor.view(1)  # as a 0-d tensor, it would first be rounded to the other operand's dtype
    gradients = _new_gradients(x, weight, needs, x.dtype, args.backend)
    for unscaled, out in zip((kept.d_x, kept.d_weight, kept.d_bias), gradients, strict=True):
        if unscaled is not None and out is not None:
            torch.mul(unscaled, factor, out=out)
    scaled_partials = kept.partials * factor if needs.partials else None
    return *gradients, scaled_partials


def _recompute_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, kept: Kept, needs: Needs, args: LossArgs
) -> _HeadGradients:
    """Finish the plan "recompute": go through the chunks again, now that each row's upstream gradient is known."""
    kernels = backend_module("cross_entropy", args.backend)
    scaled = kernels.scale_rows(grad_output, kept.inverse_count, x, None, kept.partials, needs)
    _, (d_x, d_weight, d_bias) = _in_chunks(x, weight, args, needs, scaled)
    if d_x is not None:
        d_x.mul_(grad_output[:, None])
    if d_weight is not None:
        d_weight = d_weight.to(x.dtype)
    if d_bias is not None:
        d_bias = d_bias.to(x.dtype)
    return d_x, d_weight, d_bias, scaled.partials


def _gradients_from_kept_logits(
    grad_output: Tensor, x: Tensor, weight: Tensor, kept: Kept, needs: Needs, args: LossArgs
) -> _HeadGradients:
    """Finish the plan "keep": multiply the logits' gradient by the weight, and by x."""
    kernels = backend_module("cross_entropy", args.backend)
    classes = weight.shape[0]
    padding = _padding(weight, args.backend)
    padded_weight = kept.padded_weight if padding else weight
    assert kept.grad_logits is not None and padded_weight is not None
    grad_logits = kept.grad_logits
    if grad_logits.shape[1] != classes + padding:  # the buffer's rows may be longer than the product's
        grad_logits = grad_logits[:, : classes + padding]

    d_x = d_weight = d_bias = None
    if needs.x:
        d_x = matmul(grad_logits, padded_weight)
    scaled = kernels.scale_rows(grad_output, kept.inverse_count, x, d_x, kept.partials, needs)
    if needs.weight and is_transposed(weight) and not padding:
        d_weight = matmul(scaled.x.T, grad_logits).T
    elif needs.weight:
        d_weight = matmul(grad_logits.T, scaled.x)[:classes]
    if needs.bias:
        d_bias = torch.mm(scaled.ones, kept.grad_logits)[0, :classes]
    return d_x, d_weight, d_bias, scaled.partials


def _choose_plan(x: Tensor, weight: Tensor, asked: list[bool], args: LossArgs) -> str:
    if not any(asked):
        return "value"
    if sizes_satisfy(x.shape[0] <= max_kept_rows(weight, x.dtype)):
        return "keep"
    if args.reduction == "none":
        return "recompute"
    return "early"


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    plan = saved.plan
    kept_fields = [getattr(saved, name) for name in Kept._fields]
    asked = asked_gradients(saved)
    if any(now and not before for now, before in zip(asked, saved.asked, strict=True)):
        # The program was exported without some of these gradients, so its forward pass kept too little.
        plan = _choose_plan(saved.x, saved.weight, asked, saved.args)
        _, *kept_fields = _head_loss(saved.x, saved.weight, plan, asked, saved.args)
    gradients = _head_loss_backward(grad_output, saved.x, saved.weight, kept_fields, plan, asked, saved.args)
    return named_gradients(saved, *gradients)


register_derivatives(
    _head_loss,
    _backward,
    lambda x, weight, plan, asked, args: reference.head_loss(x, weight, args),
    outputs=("_", *Kept._fields),
)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """Return the loss of x @ weight.T on a fused back end. The arguments are checked, and the two have one dtype."""
    wants_partials = wants_gradient(args.score, args.target_margin, args.scale)
    asked = [wants_gradient(x), wants_gradient(weight), wants_gradient(args.bias), wants_partials]
    plan = _choose_plan(x, weight, asked, args)
    if plan in ("early", "recompute") and by_class.chunks_suit(x, weight, args):
        return by_class.chunked_loss(x, weight, args)
    return _head_loss(x, weight, plan, asked, args)[0]
