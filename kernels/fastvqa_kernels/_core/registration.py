"""Registers Python functions as torch operators, at a fraction of custom_op's cost per call.

A fused operator has a first derivative of its own. Higher ones come from its reference, or raise. Under torch.func and
forward mode `backends.choose` picks the reference, so those calls never arrive here.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import itemgetter
from types import GenericAlias, SimpleNamespace
from typing import Any, get_args, get_origin

import torch
from torch import Tensor

from . import comparison
from .arguments import wants_gradient
from .comparison import Gradients
from .torch_private import autocast_disabled, in_autocast, in_batched_backward, in_dispatch_mode, in_transform

_library = torch.library.Library("fastvqa", "FRAGMENT")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced(first: Tensor) -> bool:
    """Whether something traces this call, and so must see it as one operator."""
    return (
        torch.compiler.is_compiling()
        or type(first) not in PLAIN_TYPES
        or first.is_meta
        or in_dispatch_mode()
        or torch.jit.is_tracing()
    )


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that picks these places of a tuple. It spares each call a loop in Python."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Operator:
    """The function `_name` as the operator fastvqa::name. It runs without autocast, on its first tensor's device.

    The function's last parameter may be a NamedTuple. torch sees its fields as so many more inputs. One of
    several outputs may be None, which spares a plain call an allocation. A traced call gets an empty tensor for it.
    """

    def __init__(self, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__.lstrip("_")
        signature = inspect.signature(function)
        self.parameters = list(signature.parameters)
        self.inputs = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        last = self.inputs[self.parameters[-1]]
        self.record = last if hasattr(last, "_fields") else None
        if self.record is not None:
            self.inputs.popitem()
            self.inputs |= self.record.__annotations__
        self.tensor_places = [i for i, kind in enumerate(self.inputs.values()) if kind in (Tensor, Tensor | None)]
        self.tensors_of = _picker(self.tensor_places)
        self.with_autograd: Callable[..., Any] | None = None

        _library.define(self.name + _schema(self.inputs, signature), tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(self.name, self._for_dispatcher(self.run), "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.fastvqa, self.name).default
        torch.library.register_fake(self.op, self._for_dispatcher(lambda arguments: fake(*arguments)), lib=_library)

    def _for_dispatcher(self, function: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            output = function(self.gather(inputs))
            if not isinstance(output, tuple):
                return output
            return tuple(inputs[0].new_empty(0) if tensor is None else tensor for tensor in output)

        return call

    def gather(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """From torch's flat inputs to the function's arguments."""
        if self.record is None:
            return inputs
        count = len(self.parameters) - 1
        return *inputs[:count], self.record(*inputs[count:])

    def run(self, arguments: Sequence[Any]) -> Any:
        """Call the function itself, without autocast and on the first tensor's device."""
        if arguments[0].is_cuda:
            with autocast_disabled(), torch.cuda.device(arguments[0].device):
                return self.function(*arguments)
        if in_autocast():
            with autocast_disabled():
                return self.function(*arguments)
        return self.function(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        if in_transform():
            raise NotImplementedError(f"fastvqa::{self.name} does not run under torch.func or forward-mode autograd")
        inputs = arguments if self.record is None else arguments[:-1] + tuple(arguments[-1])
        if is_traced(arguments[0]):
            return self.op(*inputs)
        # A plain eager call goes around the dispatcher, which would double the cost of a small one.
        if not (torch.is_grad_enabled() and wants_gradient(*self.tensors_of(inputs))):
            return self.run(arguments)
        if self.with_autograd is not None:
            return self.with_autograd(*inputs)
        with torch.no_grad():
            return self.run(arguments)


def _schema(inputs: dict[str, Any], signature: inspect.Signature) -> str:
    def prototype() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in inputs.items()]
    returns: Any = signature.return_annotation
    if get_origin(returns) is tuple:
        returns = GenericAlias(tuple, tuple(Tensor if part == Tensor | None else part for part in get_args(returns)))
    vars(prototype)["__signature__"] = signature.replace(parameters=parameters, return_annotation=returns)
    return torch.library.infer_schema(prototype, mutates_args=())


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Operator]:
    """Decorates a function to make it an `Operator`. `fake` takes the same arguments and returns empty outputs."""
    return lambda function: Operator(function, fake)


class Saved(SimpleNamespace):
    """What a backward pass reads by name: the operator's arguments and its saved outputs."""

    needs: set[str]  # the inputs that want a gradient


def register_derivatives(
    op: Operator,
    backward: Callable[..., Gradients],
    reference: Callable[..., Any] | None = None,
    *,
    outputs: Sequence[str] = ("_",),
    results: int = 1,
    exact: Sequence[str] = (),
) -> None:
    """Gives an operator its derivatives.

    `outputs` names each output for `Saved`, with "_" for one that need not be saved. The first `results` of them are
    differentiable. `backward(saved, *grad_results)` gives the first derivative; of several results, an unused one has
    the gradient None. `reference` takes the operator's arguments and returns those results in plain PyTorch. It serves
    where the gradient is itself differentiated, and without it that raises. `exact` is for `comparison.compare`.
    """
    names = list(op.inputs)
    constant_places = [i for i in range(len(names)) if i not in op.tensor_places]
    output_places = [i for i, name in enumerate(outputs) if name != "_"]
    constants_of = _picker(constant_places)
    saved_outputs_of = _picker(output_places)
    # The backward pass gets the saved outputs, the tensor inputs and the other inputs, in this order.
    kept_names = [outputs[i] for i in output_places] + [names[i] for i in op.tensor_places + constant_places]
    inputs_of = _picker([kept_names.index(name, len(output_places)) for name in names])
    saved_names = [outputs[i] for i in output_places] + op.parameters

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        output = (output,) if isinstance(output, Tensor) else output
        ctx.save_for_backward(*saved_outputs_of(output), *op.tensors_of(inputs))
        ctx.constants = tuple(constants_of(inputs))
        if len(output) > results:
            ctx.mark_non_differentiable(*[tensor for tensor in output[results:] if tensor is not None])
        ctx.set_materialize_grads(False)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = op.run(op.gather(inputs))
        setup_context(ctx, inputs, output)
        return output

    def any_backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_results = grad_outputs[:results]
        kept = ctx.saved_tensors + ctx.constants
        inputs = inputs_of(kept)
        needs = set(compress(names, ctx.needs_input_grad))
        gradients: Gradients
        if grad_results[0] is None and all(gradient is None for gradient in grad_results):
            gradients = {}
        elif torch.is_grad_enabled() or in_transform() or in_batched_backward():  # the first means create_graph=True
            gradients = _through_reference(op, reference, needs, dict(zip(names, inputs, strict=True)), grad_results)
        else:
            saved = Saved(needs=needs)
            vars(saved).update(zip(saved_names, (*kept[: len(output_places)], *op.gather(inputs)), strict=True))
            gradients = backward(saved, *grad_results)
            if comparison.records:
                expected = partial(_through_reference, op, reference, needs)
                named = dict(zip(names, inputs, strict=True))
                comparison.compare(op.name, gradients, expected, named, grad_results, exact)
        return tuple([gradients.get(name) if name in needs else None for name in names])

    torch.library.register_autograd(op.op, any_backward, setup_context=setup_context, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(any_backward)}
    function: Any = type(op.name, (torch.autograd.Function,), methods)
    op.with_autograd = function.apply


def _through_reference(
    op: Operator,
    reference: Callable[..., Any] | None,
    needs: set[str],
    inputs: dict[str, Any],
    grad_results: Sequence[Tensor | None],
) -> Gradients:
    """The gradients as differentiable functions of the inputs and of `grad_results`."""
    if reference is None:
        raise NotImplementedError(
            f'fastvqa::{op.name} cannot be differentiated twice: make the call under fk.backend("reference")'
        )
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), autocast_disabled():
        # Views, so that an input that was computed from another, as with tied weights, is not counted twice.
        leaves = {name: value.view_as(value) for name, value in inputs.items() if name in needs}
        for leaf in leaves.values():
            if not leaf.requires_grad:  # vmap refuses this call even where it would change nothing
                leaf.requires_grad_()
        results = reference(*op.gather(list((inputs | leaves).values())))
    pairs = zip((results,) if isinstance(results, Tensor) else results, grad_results, strict=True)
    used = [(result, grad.to(result.dtype)) for result, grad in pairs if grad is not None and result.requires_grad]
    if not used:
        return {}
    outputs, grad_outputs = zip(*used, strict=True)
    gradients = torch.autograd.grad(
        outputs, list(leaves.values()), grad_outputs, create_graph=create_graph, allow_unused=True
    )
    return dict(zip(leaves, gradients, strict=True))
