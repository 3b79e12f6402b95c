"""The loss of x @ weight.T as one operator pair, for a head on one device that is not worked in tiles.

A library computes the product, a row kernel overwrites it with its gradient, and two more products follow. The
upstream gradient scales the narrow side of each, so the [B, C] buffer is only read again. There are four plans:

- "value": no gradient is wanted.
- "keep": the product fits one chunk, and is kept for the backward pass.
- "early": it does not, and the loss is one number, so the forward pass takes the gradients chunk by chunk.
- "recompute": it does not, and each row has its own upstream gradient, so the backward pass repeats the product.

The last two sum the weight's gradient in float32. On a GPU, by_class.py takes the heads for which that is too dear.

cuBLAS keeps its fast kernels for matrices whose rows are whole multiples of 16 bytes, and a stride that is one does
not suffice. So on a GPU all three products take a weight with a few more classes, whose gradient the kernels make 0.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import sizes_satisfy, wants_gradient
from .._core.backends import backend_module
from .._core.memory import empty
from .._core.products import add_product, matmul
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import by_class, reference
from .chunked import max_kept_rows, row_chunks
from .rows import LossArgs, Needs, RowResults, ScaledRows, is_transposed

Maybe = Tensor | None


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    partials: Tensor  # as in RowResults
    share: Maybe  # for a mean: one over its divisor
    grad_logits: Maybe  # under "keep": [B, C or more]
    padded: Maybe  # under "keep": the padded weight, if it needs padding
    d_x: Maybe  # under "early": the summed loss's gradients
    d_weight: Maybe
    d_bias: Maybe


def _padding(weight: Tensor, backend: str) -> int:
    """How many classes the products add to the weight."""
    classes = weight.shape[0]
    room = backend_module("cross_entropy", backend).row_length(classes) - classes  # a CPU's rows have none
    return room and min(-classes % (16 // weight.element_size()), classes)


def _padded(weight: Tensor, backend: str) -> Tensor:
    """The added classes repeat the first ones, which takes one launch where zeros would take two."""
    padding = _padding(weight, backend)
    return torch.cat([weight, weight[:padding]]) if padding else weight


def _is_transposed(weight: Tensor, backend: str) -> bool:
    return is_transposed(weight) and not _padding(weight, backend)


def _new_gradients(
    x: Tensor, weight: Tensor, needs: Needs, dtype: torch.dtype, backend: str
) -> tuple[Maybe, Maybe, Maybe]:
    """For x in its own dtype, and for the weight and the bias in `dtype`."""
    d_weight = None
    if needs.weight:
        transposed = _is_transposed(weight, backend)
        d_weight = empty(x, weight.shape[::-1], dtype).T if transposed else empty(x, weight.shape, dtype)
    d_bias = x.new_empty(weight.shape[0], dtype=dtype) if needs.bias else None
    return x.new_empty(x.shape) if needs.x else None, d_weight, d_bias


def _in_chunks(
    x: Tensor, weight: Tensor, args: LossArgs, needs: Needs, scaled: ScaledRows
) -> tuple[RowResults, Maybe, Maybe, Maybe]:
    """Each row's results, and the gradients of x (unscaled), of the weight and of the bias (both in float32)."""
    kernels, (classes, width) = backend_module("cross_entropy", args.backend), weight.shape
    results, padded = RowResults.empty(args.target), _padded(weight, args.backend)
    d_x, d_weight, d_bias = _new_gradients(x, padded, needs, torch.float32, args.backend)
    # Each chunk makes a pass over d_weight, so a chunk may be as large as the weight.
    for part in list(row_chunks(x.shape[0], classes * x.element_size(), at_least=width)) or [slice(0, 0)]:
        product, first = kernels.product(x[part], padded), part.start == 0
        kernels.row_losses(product, x[part], weight, part.start, any(needs), results, args)
        product = product[:, : len(padded)]
        if d_x is not None:
            add_product(d_x[part], product, padded, overwrite=True)
        if d_weight is not None and scaled.x is not None:
            add_product(d_weight, product.T, scaled.x[part], overwrite=first)
        if d_bias is not None and scaled.ones is not None:
            add_product(d_bias[None], scaled.ones[:, part], product, overwrite=first)
        del product  # before the next chunk is made
    return results, d_x, None if d_weight is None else d_weight[:classes], None if d_bias is None else d_bias[:classes]


def _fake_loss(x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs) -> tuple[Maybe, ...]:
    losses, _, partials = RowResults.empty(args.target)
    row_length = backend_module("cross_entropy", args.backend).row_length(weight.shape[0])
    padding, needs = _padding(weight, args.backend), Needs(*(plan == "early" and need for need in asked))
    return (
        losses if args.reduction == "none" else losses.new_empty(()),
        partials,
        losses.new_empty(()) if args.reduction == "mean" else None,
        x.new_empty(x.shape[0], row_length) if plan == "keep" else None,
        weight.new_empty(weight.shape[0] + padding, weight.shape[1]) if plan == "keep" and padding else None,
        *_new_gradients(x, weight, needs, torch.float32, args.backend),
    )


@operator(_fake_loss)
def _head_loss(
    x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs
) -> tuple[Tensor, Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The loss, and then the fields of `Kept`. `asked` has the fields of `Needs`."""
    kernels = backend_module("cross_entropy", args.backend)
    share = grad_logits = padded = d_x = d_weight = d_bias = None
    if plan == "keep":
        padded = _padded(weight, args.backend) if _padding(weight, args.backend) else None
        results, grad_logits = RowResults.empty(args.target), kernels.product(x, weight if padded is None else padded)
        kernels.row_losses(grad_logits, x, weight, 0, True, results, args)
    else:
        needs = Needs(*asked) if plan == "early" else Needs(*asked)._replace(x=False, weight=False, bias=False)
        unscaled = ScaledRows(x, x.new_ones(1, x.shape[0]) if needs.bias else None, None)
        results, d_x, d_weight, d_bias = _in_chunks(x, weight, args, needs, unscaled)
    if args.reduction == "mean":
        loss, share = kernels.mean(results.losses, results.counts)
    else:
        loss = results.losses.sum() if args.reduction == "sum" else results.losses
    return loss, results.partials, share, grad_logits, padded, d_x, d_weight, d_bias


def _fake_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, tensors: list[Any], plan: str, asked: list[bool], args: LossArgs
) -> tuple[Maybe, ...]:
    needs, partials = Needs(*asked), Kept(*tensors).partials
    gradients = _new_gradients(x, weight, needs, x.dtype, args.backend)
    return *gradients, torch.empty_like(partials) if needs.partials else None


@operator(_fake_gradients)
def _head_loss_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, tensors: list[Maybe], plan: str, asked: list[bool], args: LossArgs
) -> tuple[Maybe, Maybe, Maybe, Maybe]:
    """The gradients of x, the weight and the bias, and the scaled partials. `tensors` has the fields of `Kept`."""
    kernels, kept, needs = backend_module("cross_entropy", args.backend), Kept._make(tensors), Needs(*asked)
    share, classes = kept.share if args.reduction == "mean" else None, weight.shape[0]

    if plan == "early":
        factor = (grad_output if share is None else grad_output * share).view(1)  # 0-d, it would be rounded first
        d_x, d_weight, d_bias = _new_gradients(x, weight, needs, x.dtype, args.backend)
        for summed, out in ((kept.d_x, d_x), (kept.d_weight, d_weight), (kept.d_bias, d_bias)):
            if summed is not None and out is not None:
                torch.mul(summed, factor, out=out)
        return d_x, d_weight, d_bias, kept.partials * factor if needs.partials else None

    if plan == "recompute":
        scaled = kernels.scale_rows(grad_output, share, x, None, kept.partials, needs)
        _, d_x, d_weight, d_bias = _in_chunks(x, weight, args, needs, scaled)
        return (
            None if d_x is None else d_x.mul_(grad_output[:, None]),
            None if d_weight is None else d_weight.to(x.dtype),
            None if d_bias is None else d_bias.to(x.dtype),
            scaled.partials,
        )

    product, d_weight = kept.grad_logits, None
    padded = kept.padded if _padding(weight, args.backend) else weight
    assert product is not None and padded is not None
    grad_logits = product if product.shape[1] == len(padded) else product[:, : len(padded)]
    d_x = matmul(grad_logits, padded) if needs.x else None
    scaled = kernels.scale_rows(grad_output, share, x, d_x, kept.partials, needs)
    if needs.weight and _is_transposed(weight, args.backend):
        d_weight = matmul(scaled.x.T, grad_logits).T
    elif needs.weight:
        d_weight = matmul(grad_logits.T, scaled.x)[:classes]
    return d_x, d_weight, torch.mm(scaled.ones, product)[0, :classes] if needs.bias else None, scaled.partials


def _plan(x: Tensor, weight: Tensor, asked: list[bool], args: LossArgs) -> str:
    if not any(asked):
        return "value"
    if sizes_satisfy(x.shape[0] <= max_kept_rows(weight, x.dtype)):
        return "keep"
    return "recompute" if args.reduction == "none" else "early"


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    x, weight, args, plan = saved.x, saved.weight, saved.args, saved.plan
    kept = [saved.partials, saved.share, saved.grad_logits, saved.padded, saved.d_x, saved.d_weight, saved.d_bias]
    asked = by_class.asked_gradients(saved)
    if any(now and not before for now, before in zip(asked, saved.asked, strict=True)):  # exported without them
        plan = _plan(x, weight, asked, args)
        kept = list(_head_loss(x, weight, plan, asked, args)[1:])
    return by_class.named_gradients(saved, *_head_loss_backward(grad_output, x, weight, kept, plan, asked, args))


register_derivatives(
    _head_loss,
    _backward,
    lambda x, weight, plan, asked, args: reference.head_loss(x, weight, args),
    outputs=("_", *Kept._fields),
)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """The loss of x @ weight.T on a fused back end. The arguments are checked, and x and weight have one dtype."""
    partials = wants_gradient(args.score, args.target_margin, args.scale)
    asked = [wants_gradient(x), wants_gradient(weight), wants_gradient(args.bias), partials]
    plan = _plan(x, weight, asked, args)
    if plan in ("early", "recompute") and by_class.chunks_suit(x, weight, args):
        return by_class.chunked_loss(x, weight, args)
    return _head_loss(x, weight, plan, asked, args)[0]
