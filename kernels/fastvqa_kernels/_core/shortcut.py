"""The way round our Python for a small eager call on a CPU.

PyTorch takes a few microseconds for such a call, less than our checks alone. So a `cpu.small_*` operator gets the
caller's own tensors, and runs the usual kernel if they are small, contiguous, valid and of a dtype that it takes.
Otherwise it returns None, and the usual route serves the call or raises its error.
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
    return None if why_unavailable("cpu", "cpu") else without_wrapper(getattr(cpu, name).default)


def small_operator(name: str, x: Tensor, *others: Tensor | None) -> Callable[..., Any] | None:
    """Return this `cpu.small_*` operator if it may be tried on these tensors."""
    if not (in_plain_eager_mode() and type(x) in PLAIN_TYPES and x.is_cpu) or forced_backend():
        return None
    for tensor in others:
        if tensor is not None and not (type(tensor) in PLAIN_TYPES and tensor.is_cpu):
            return None
    return _function(name)


def needs_usual_route() -> bool:
    """Whether this backward pass is itself differentiated, batched, traced, or compared with its reference."""
    return torch.is_grad_enabled() or not in_plain_eager_mode() or in_batched_backward() or bool(comparison.records)


def usual_gradients(
    call: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad_output: Tensor
) -> list[Tensor | None]:
    """Make a call again on these inputs, and return the gradients of those that want one."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), autocast_disabled():
        # Views, so that no hook runs twice, and an input that was computed from another is not counted twice.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        result = call(*views)
    leaves = [view for view in views if view is not None and view.requires_grad]
    gradients = iter(torch.autograd.grad(result, leaves, grad_output, create_graph=create_graph))
    return [next(gradients) if view is not None and view.requires_grad else None for view in views]


class _Attached(torch.autograd.Function):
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

    `gradient` takes the result's gradient to x's. Where `needs_usual_route`, `usual_route` makes the result again from
    x, and serves in its place.
    """
    if x.requires_grad and torch.is_grad_enabled():
        return _Attached.apply(x, (result, gradient, usual_route))
    return result
