"""The heads' part of the shortcut that _core/shortcut.py describes.

Their `cpu.small_*` operators run the kernels of cpu_whole.py, on tensors in float32 or bfloat16.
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

Maybe = Tensor | None


def _loss_again(x: Tensor, u: Maybe, weight: Tensor, bias: Maybe, args: LossArgs) -> Tensor:
    """Return a small call's loss in the usual way. The labels in `args` are still as the caller gave them."""
    if args.target.is_floating_point():
        head = (x, weight) if u is None else (x.float() @ u.float(), weight.T)
        return probabilities.loss(probabilities.logits(*head, bias, "reference"), args)
    target, score = flat_labels(x.shape[:1], weight.shape[0 if u is None else 1], args.target, args.score)
    weighted_mean = args.kind == "softmax" and args.class_weight is not None and args.target.dim() == 1
    args = args._replace(target=target, score=score, bias=bias, weighted_mean=weighted_mean)
    route = cpu_whole.whole_loss if comparison.records else cpu_whole.reference_loss  # the first is to be compared
    return route(x, u, weight, torch.float32, args)


class _Loss(torch.autograd.Function):
    """Gives its gradient to a loss that `cpu.small_loss` has made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, u: Maybe, weight: Tensor, bias: Maybe, made: tuple, options: tuple) -> Tensor:
        loss, *constants = made
        ctx.save_for_backward(x, u, weight, bias, *constants)
        ctx.options = options
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Maybe, ...]:
        x, u, weight, bias, kept, target, score, class_weight = ctx.saved_tensors
        binary, reduction, smoothing, ignore_index = ctx.options
        if not needs_usual_route():
            head = x, u, weight, None if target.is_floating_point() else target, binary, ignore_index
            asked = ctx.needs_input_grad[:4]
            return *cpu.small_loss_backward.default(*head, kept, grad_output.contiguous(), *asked), None, None
        kind = "binary" if binary else "softmax"
        args = LossArgs(
            target, score, reduction, "cpu", kind, ignore_index, class_weight=class_weight, smoothing=smoothing
        )
        return *usual_gradients(partial(_loss_again, args=args), (x, u, weight, bias), grad_output), None, None


def loss(
    x: Tensor, u: Maybe, weight: Tensor, bias: Maybe, target: Tensor, score: Maybe, class_weight: Maybe, binary: bool,
    reduction: str, smoothing: float, ignore_index: int,
) -> Maybe:  # fmt: skip
    """Return the loss of a linear or, with `u`, a low-rank head, or None if the call is not for this route."""
    small = small_operator("small_loss", x, u, weight, bias, target, score, class_weight)
    code = cpu_whole.REDUCTIONS.get(reduction)
    if small is None or code is None or type(smoothing) is not float:
        return None
    keep = False
    if torch.is_grad_enabled():
        if target.requires_grad or (score is not None and score.requires_grad):
            return None
        if class_weight is not None and class_weight.requires_grad:
            return None
        keep = x.requires_grad or weight.requires_grad
        keep = keep or (u is not None and u.requires_grad) or (bias is not None and bias.requires_grad)
    made, kept = small(x, u, weight, bias, target, score, class_weight, binary, code, smoothing, ignore_index, keep)
    if kept is None:
        return made
    options = binary, reduction, smoothing, ignore_index
    return _Loss.apply(x, u, weight, bias, (made, kept, target, score, class_weight), options)
