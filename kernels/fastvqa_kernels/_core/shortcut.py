"""The shortcut: a route that skips most of our Python for a small eager call on a CPU.

PyTorch takes a few microseconds for such a call, which is less than our checks of the arguments alone. So a C++
operator `cpu.small_*` gets the caller's own tensors. It runs the usual kernel if they are small, contiguous, valid and
of a dtype that it takes. Otherwise it returns None, and the usual route, with its checks and its choice of a back end,
serves the call or raises its error.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from . import comparison
from .backends import forced_backend, why_unavailable
from .native import cpu
from .registration import PLAIN_TYPES
from .torch_private import autocast_disabled, in_batched_backward, in_plain_eager_mode, without_wrapper


@cache
def _function(name: str) -> Callable[..., Any] | None:
    """Return the C++ function of this operator, or None if the C++ library cannot be loaded."""
    if why_unavailable("cpu", "cpu"):
        return None
    return without_wrapper(getattr(cpu, name).default)


def small_operator(name: str, x: Tensor, *others: Tensor | None) -> Callable[..., Any] | None:
    """Return the `cpu.small_*` operator of this name, or None if it may not be tried on these tensors.

    It may be tried on plain CPU tensors, while nothing traces the call and no back end is forced.
    """
    if not (in_plain_eager_mode() and type(x) in PLAIN_TYPES and x.is_cpu):
        return None
    if forced_backend():
        return None
    for tensor in others:
        if tensor is not None and not (type(tensor) in PLAIN_TYPES and tensor.is_cpu):
            return None
    return _function(name)


def needs_usual_route() -> bool:
    """Return whether this backward pass is itself differentiated, traced, batched, or compared with its reference."""
    return torch.is_grad_enabled() or not in_plain_eager_mode() or in_batched_backward() or bool(comparison.records)


def usual_gradients(
    call: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> list[Tensor | None]:
    """Compute `call(*inputs)` again under autograd. Return each input's gradient, or None where it wants none."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), autocast_disabled():
        # Views, so that no hook runs twice, and an input that was computed from another is not counted twice.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = call(*views)
    leaves = {position: view for position, view in enumerate(views) if view is not None and view.requires_grad}
    gradients = torch.autograd.grad(result, list(leaves.values()), grad_output, create_graph=create_graph)
    by_position = dict(zip(leaves, gradients, strict=True))
    return [by_position.get(position) for position in range(len(inputs))]


class _AttachGradient(torch.autograd.Function):
    """The node that `with_gradient` adds. The result comes in a tuple, since autograd would make a view of an input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: tuple) -> Tensor:
        result, ctx.gradient, ctx.usual_route = parts
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None]:
        if type(grad_output) is Tensor and not needs_usual_route():
            return ctx.gradient(grad_output), None
        return usual_gradients(ctx.usual_route, ctx.saved_tensors, grad_output)[0], None


def with_gradient(
    result: Tensor, x: Tensor, gradient: Callable[[Tensor], Tensor], usual_route: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return a small operator's result as a differentiable function of x, if x wants a gradient.

    Args:
        result: What the small operator returned.
        x: Its only differentiable input.
        gradient: Turns the result's gradient into x's.
        usual_route: Computes the result again from x. Autograd goes through it where `needs_usual_route`.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _AttachGradient.apply(x, (result, gradient, usual_route))
    return result
