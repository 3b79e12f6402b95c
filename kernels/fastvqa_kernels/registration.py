"""Registers Python functions as torch operators, at a third of custom_op's cost per call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.function import once_differentiable

_library = torch.library.Library("fastvqa", "FRAGMENT")
Function = TypeVar("Function", bound=Callable[..., Any])


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Makes `_name` the operator fastvqa::name. It runs without autocast, on its first tensor's device."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__.lstrip("_")

        def run(first: torch.Tensor, *rest: Any) -> Any:
            with torch._C._DisableAutocast():
                if not first.is_cuda:
                    return function(first, *rest)
                with torch.cuda.device(first.device):
                    return function(first, *rest)

        schema = torch.library.infer_schema(function, mutates_args=())
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        op = getattr(torch.ops.fastvqa, name).default
        torch.library.register_fake(op, fake, lib=_library)
        return op

    return register


def differentiate(op: Any, setup: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives an operator its backward pass. A second derivative raises."""
    torch.library.register_autograd(op, once_differentiable(backward), setup_context=setup, lib=_library)


def keep_for_backward(ctx: Any, *outputs: torch.Tensor) -> None:
    """Marks outputs that exist only for the backward pass, so that autograd makes no zeros for them."""
    ctx.mark_non_differentiable(*outputs)
    ctx.set_materialize_grads(False)


def compile_time(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of the compiler and of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
