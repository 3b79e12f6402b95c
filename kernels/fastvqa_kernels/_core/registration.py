"""Registers Python functions as torch operators, at a fraction of custom_op's cost per call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.function import once_differentiable

_library = torch.library.Library("fastvqa", "FRAGMENT")
Function = TypeVar("Function", bound=Callable[..., Any])


def is_traced(first: torch.Tensor) -> bool:
    """Whether something traces or transforms this call, and so must see it as one operator."""
    return (
        torch.compiler.is_compiling()
        or type(first) not in (torch.Tensor, torch.nn.Parameter)
        or first.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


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

        def call(*arguments: Any) -> Any:
            # A plain eager call goes around the dispatcher, which would double the cost of a small one.
            if is_traced(arguments[0]):
                return op(*arguments)
            if call.eager is not None:  # type: ignore[attr-defined]
                return call.eager(*arguments)  # type: ignore[attr-defined]
            with torch.no_grad():
                return run(*arguments)

        vars(call).update(op=op, run=run, eager=None)
        return call

    return register


def differentiate(call: Any, setup: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives an operator its backward pass. A second derivative raises."""
    backward = once_differentiable(backward)
    torch.library.register_autograd(call.op, backward, setup_context=setup, lib=_library)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = call.run(*inputs)
        setup(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(call.op.__name__.partition(".")[0], (torch.autograd.Function,), methods)
    call.eager = function.apply


def keep_for_backward(ctx: Any, *outputs: torch.Tensor) -> None:
    """Marks outputs that exist only for the backward pass, so that autograd makes no zeros for them."""
    ctx.mark_non_differentiable(*outputs)
    ctx.set_materialize_grads(False)


def compile_time(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of the compiler and of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
