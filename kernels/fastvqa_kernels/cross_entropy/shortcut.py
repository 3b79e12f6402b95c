"""The heads' losses for a small eager call on a CPU, which goes straight to C++.

`cpu.small_loss` takes the caller's own tensors, in float32 or bfloat16, and runs the kernels of cpu_whole.py. It
returns None for anything large, unusual or invalid, which the usual route then serves. See _core/shortcut.py.

With `u` the head is a low-rank one, whose logits are x @ u @ weight + bias. Otherwise they are x @ weight.T + bias.
Such a call takes microseconds, so this file adds as few Python calls and objects to it as it can.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import comparison
from .._core.labels import flat_labels
from .._core.native import cpu
from .._core.shortcut import needs_usual_route, small_operator, usual_gradients
from . import cpu_whole, probabilities
from .rows import LossArgs


def _loss_again(x: Tensor, u: Tensor | None, weight: Tensor, bias: Tensor | None, args: LossArgs) -> Tensor:
    """Return a small call's loss in a way that autograd can follow. The labels in `args` are the caller's own."""
    args = args._replace(bias=bias)
    if args.target.is_floating_point():
        if u is not None:
            x = x.float() @ u.float()
            weight = weight.T
        return probabilities.loss(probabilities.logits(x, weight, bias, "reference"), args)
    classes = weight.shape[0] if u is None else weight.shape[1]
    target, score = flat_labels(x.shape[:1], classes, args.target, args.score)
    weighted_mean = args.kind == "softmax" and args.class_weight is not None and args.target.dim() == 1
    args = args._replace(target=target, score=score, weighted_mean=weighted_mean)
    if comparison.records:  # `gradient_errors` is on, and must see the fused kernels
        return cpu_whole.whole_loss(x, u, weight, torch.float32, args)
    return cpu_whole.reference_loss(x, u, weight, torch.float32, args)


class _Loss(torch.autograd.Function):
    """Attaches its gradient to a loss that `cpu.small_loss` has already computed.

    `computed` holds that loss and then the tensors that get no gradient. In a tuple, autograd does not count them as
    inputs, and so makes no view of the loss.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, u: Tensor | None, weight: Tensor, bias: Tensor | None, computed: tuple, options: tuple
    ) -> Tensor:
        loss, *constants = computed
        ctx.save_for_backward(x, u, weight, bias, *constants)
        ctx.options = options
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, u, weight, bias, kept, target, score, class_weight = ctx.saved_tensors
        binary, reduction, smoothing, ignore_index = ctx.options
        if needs_usual_route():
            args = LossArgs(
                target,
                score,
                reduction,
                backend="cpu",
                kind="binary" if binary else "softmax",
                ignore_index=ignore_index,
                class_weight=class_weight,
                smoothing=smoothing,
            )
            gradients = usual_gradients(partial(_loss_again, args=args), (x, u, weight, bias), grad_output)
        else:
            labels = None if target.is_floating_point() else target
            asked = ctx.needs_input_grad[:4]
            gradients = cpu.small_loss_backward.default(
                x, u, weight, labels, binary, ignore_index, kept, grad_output.contiguous(), *asked
            )
        return *gradients, None, None


def loss(
    x: Tensor,
    u: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    score: Tensor | None,
    class_weight: Tensor | None,
    binary: bool,
    reduction: str,
    smoothing: float,
    ignore_index: int,
) -> Tensor | None:
    """Return a head's loss, or None if the call is not for this route.

    The arguments are the caller's own, not yet checked. With `binary` the loss is the binary cross-entropy, and
    `class_weight` is its `pos_weight`.
    """
    small_loss = small_operator("small_loss", x, u, weight, bias, target, score, class_weight)
    reduction_code = cpu_whole.REDUCTIONS.get(reduction)
    if small_loss is None or reduction_code is None or type(smoothing) is not float:
        return None
    needs_backward = False
    if torch.is_grad_enabled():
        # This route has no gradient for the labels or the class weights.
        if target.requires_grad or (score is not None and score.requires_grad):
            return None
        if class_weight is not None and class_weight.requires_grad:
            return None
        needs_backward = (
            x.requires_grad
            or weight.requires_grad
            or (u is not None and u.requires_grad)
            or (bias is not None and bias.requires_grad)
        )
    result, kept = small_loss(
        x, u, weight, bias, target, score, class_weight, binary, reduction_code, smoothing, ignore_index, needs_backward
    )
    if kept is None:  # no gradient is wanted, or the operator declined and `result` is None too
        return result
    options = (binary, reduction, smoothing, ignore_index)
    return _Loss.apply(x, u, weight, bias, (result, kept, target, score, class_weight), options)
