"""The loss of x @ weight.T as one operator pair.

A library computes the product, a row kernel overwrites it with its gradient, and two more products follow. The
upstream gradient scales the narrow side of each, so the [B, C] buffer is only read again. There are four plans:

- "value": no gradient is wanted.
- "keep": the product fits one chunk, and is kept for the backward pass.
- "early": it does not, and the loss is one number, so the forward pass takes the gradients chunk by chunk.
- "recompute": it does not, and each row has its own upstream gradient, so the backward pass repeats the product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import wants_gradient
from .._core.backends import implementation
from .._core.memory import empty
from .._core.products import add_product, matmul
from .._core.registration import Gradients, Saved, differentiate, operator
from . import reference
from .chunked import chunk_rows, chunks
from .rows import LossArgs, Needs, RowResults


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass. A tensor that the plan does not use is empty."""

    share: Tensor  # 0-d: one over the mean's divisor
    partials: Tensor  # as in RowResults
    grad_logits: Tensor  # [B, C or more], under "keep"
    d_x: Tensor  # these three are the summed loss's, under "early"
    d_weight: Tensor
    d_bias: Tensor


def _is_transposed(weight: Tensor) -> bool:
    """Such a weight gets its gradient in the same layout, which spares autograd a copy."""
    return weight.stride(0) == 1 and weight.stride(1) != 1


def _new_gradients(x: Tensor, weight: Tensor, needs: Needs, weight_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    if needs.weight and _is_transposed(weight):
        d_weight = empty(x, weight.shape[::-1], weight_dtype).T
    else:
        d_weight = empty(x, weight.shape if needs.weight else 0, weight_dtype)
    d_bias = x.new_empty(weight.shape[0] if needs.bias else 0, dtype=weight_dtype)
    return x.new_empty(x.shape if needs.x else 0), d_weight, d_bias


def _in_chunks(
    x: Tensor, weight: Tensor, args: LossArgs, needs: Needs, scaled_x: Tensor | None, scaled_ones: Tensor | None
) -> tuple[RowResults, Tensor, Tensor, Tensor]:
    """Each row's results, and the gradients of x (unscaled), of the weight and of the bias (both in float32)."""
    kernels, (classes, width) = implementation("cross_entropy", args.backend), weight.shape
    results = RowResults.empty(args.target)
    d_x, d_weight, d_bias = _new_gradients(x, weight, needs, torch.float32)
    # Each chunk makes a pass over d_weight, so a chunk may be as large as the weight.
    for part in chunks(x.shape[0], classes * x.element_size(), at_least=width):
        product, first = kernels.product(x[part], weight), part.start == 0
        kernels.row_losses(product, classes, part.start, any(needs), results, args)
        if needs.x:
            add_product(d_x[part], product[:, :classes], weight, overwrite=True)
        if needs.weight and scaled_x is not None:
            add_product(d_weight, product[:, :classes].T, scaled_x[part], overwrite=first)
        if needs.bias and scaled_ones is not None:
            add_product(d_bias[None], scaled_ones[:, part], product[:, :classes], overwrite=first)
        del product  # before the next chunk is made
    return results, d_x, d_weight, d_bias


def _fake_loss(x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs) -> tuple[Tensor, ...]:
    losses, _, partials = RowResults.empty(args.target)
    row_length = implementation("cross_entropy", args.backend).row_length(weight.shape[0])
    early = Needs(*(plan == "early" and need for need in asked))
    return (
        losses if args.reduction == "none" else losses.new_empty(()),
        losses.new_empty(() if args.reduction == "mean" else 0),
        partials,
        x.new_empty((x.shape[0], row_length) if plan == "keep" else 0),
        *_new_gradients(x, weight, early, torch.float32),
    )


@operator(_fake_loss)
def _head_loss(
    x: Tensor, weight: Tensor, plan: str, asked: list[bool], args: LossArgs
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, and then the fields of `Kept`. `asked` has the fields of `Needs`."""
    kernels = implementation("cross_entropy", args.backend)
    if plan == "keep":
        results, grad_logits = RowResults.empty(args.target), kernels.product(x, weight)
        kernels.row_losses(grad_logits, weight.shape[0], 0, True, results, args)
        d_x, d_weight, d_bias = x.new_empty(0), results.losses.new_empty(0), results.losses.new_empty(0)
    else:
        needs = Needs(*asked) if plan == "early" else Needs(False, False, False, partials=asked[-1])
        ones = x.new_ones(1, x.shape[0]) if needs.bias else None
        results, d_x, d_weight, d_bias = _in_chunks(x, weight, args, needs, x, ones)
        grad_logits = x.new_empty(0)
    if args.reduction == "mean":
        loss, share = kernels.mean(results.losses, results.counts)
    else:
        loss, share = results.losses.sum() if args.reduction == "sum" else results.losses, results.losses.new_empty(0)
    return loss, share, results.partials, grad_logits, d_x, d_weight, d_bias


def _fake_gradients(
    grad_output: Tensor, x: Tensor, weight: Tensor, tensors: list[Tensor], plan: str, asked: list[bool], *_: Any
) -> tuple[Tensor, ...]:
    needs, partials = Needs(*asked), Kept(*tensors).partials
    return *_new_gradients(x, weight, needs, x.dtype), partials.new_empty(partials.shape if needs.partials else 0)


@operator(_fake_gradients)
def _head_loss_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, tensors: list[Tensor], plan: str, asked: list[bool], args: LossArgs
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias, and the scaled partials. `tensors` has the fields of `Kept`."""
    kernels, kept, needs = implementation("cross_entropy", args.backend), Kept(*tensors), Needs(*asked)
    share, classes = kept.share if args.reduction == "mean" else None, weight.shape[0]
    if plan == "early":
        factor = grad_output if share is None else grad_output * share
        d_x, d_weight, d_bias = _new_gradients(x, weight, needs, x.dtype)
        for needed, summed, out in zip(
            needs, (kept.d_x, kept.d_weight, kept.d_bias), (d_x, d_weight, d_bias), strict=False
        ):
            if needed:
                torch.mul(summed, factor.view(1), out=out)  # as a 0-d tensor, the factor would be rounded first
        return d_x, d_weight, d_bias, kept.partials * factor if needs.partials else kept.partials.new_empty(0)

    if plan == "recompute":
        scaled = kernels.scale_rows(grad_output, share, x, None, kept.partials, needs)
        _, d_x, d_weight, d_bias = _in_chunks(x, weight, args, needs, scaled.x, scaled.ones)
        d_x = d_x.mul_(grad_output[:, None]) if needs.x else d_x
        d_weight, d_bias = d_weight.to(x.dtype), d_bias.to(x.dtype)
    else:
        padded = kept.grad_logits
        grad_logits = padded if padded.shape[1] == classes else padded[:, :classes]
        d_x = matmul(grad_logits, weight) if needs.x else x.new_empty(0)
        scaled = kernels.scale_rows(grad_output, share, x, d_x if needs.x else None, kept.partials, needs)
        if not needs.weight:
            d_weight = x.new_empty(0)
        elif _is_transposed(weight):
            d_weight = matmul(scaled.x.T, grad_logits).T
        else:
            d_weight = matmul(grad_logits.T, scaled.x)
        d_bias = torch.mm(scaled.ones, padded)[0, :classes] if needs.bias else x.new_empty(0)
    return d_x, d_weight, d_bias, scaled.partials if needs.partials else kept.partials.new_empty(0)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    args, needs = saved.args, saved.needs
    kept = [saved.share, saved.partials, saved.grad_logits, saved.d_x, saved.d_weight, saved.d_bias]
    d_x, d_weight, d_bias, partials = _head_loss_backward(
        grad_output, saved.x, saved.weight, kept, saved.plan, saved.asked, args
    )
    gradients, labels = {"x": d_x, "weight": d_weight, "bias": d_bias}, args.target.shape[1]
    if "scale" in needs:
        gradients["scale"] = partials[:, 0].sum()
    if "score" in needs:
        gradients["score"] = partials[:, 1 : 1 + labels]
    if "target_margin" in needs:
        gradients["target_margin"] = partials[:, 1 + labels :]
    return gradients


differentiate(
    _head_loss,
    _backward,
    lambda x, weight, plan, asked, args: reference.head_loss(x, weight, args),
    outputs=("_", *Kept._fields),
)


def head_loss(x: Tensor, weight: Tensor, args: LossArgs) -> Tensor:
    """The loss of x @ weight.T on a fused back end. The arguments are checked, and x and weight have one dtype."""
    partials = wants_gradient(args.score, args.target_margin, args.scale)
    asked = [wants_gradient(x), wants_gradient(weight), wants_gradient(args.bias), partials]
    if not any(asked):
        plan = "value"
    elif x.shape[0] <= chunk_rows(weight.shape[0] * x.element_size(), at_least=weight.shape[1]):
        plan = "keep"
    else:
        plan = "recompute" if args.reduction == "none" else "early"
    return _head_loss(x, weight, plan, asked, args)[0]
