"""Registers Python functions as torch operators, at a fraction of `torch.library.custom_op`'s cost per call.

Decorate the function with `operator`, and then give it its derivatives with `register_derivatives`. A fused operator
has a first derivative of its own. Higher ones come from its reference in plain PyTorch, or raise. Under torch.func and
forward-mode autograd, `choose_backend` picks the reference, so those calls never arrive here.

Below, "arguments" are what the Python function takes, and its last one may be a record: a NamedTuple. "Inputs" are
what torch sees: the same values, with the record's fields in the place of the record.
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
PLAIN_TYPES = (Tensor, torch.nn.Parameter)  # any other subclass, such as a fake tensor, may have no memory to read


def is_traced(first: Tensor) -> bool:
    """Return whether something traces the call whose first tensor this is, and so must see it as one operator."""
    return (
        torch.compiler.is_compiling()
        or type(first) not in PLAIN_TYPES
        or first.is_meta
        or in_dispatch_mode()
        or torch.jit.is_tracing()
    )


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that picks these positions of a tuple, as a tuple. It spares each call a loop in Python."""
    if len(positions) > 1:
        return itemgetter(*positions)
    if positions:  # for a single position, itemgetter would return the item itself
        return itemgetter(slice(positions[0], positions[0] + 1))
    return itemgetter(slice(0))


class Operator:
    """A function `_name`, registered as the operator fastvqa::name. Call it as you would call the function.

    The function runs without autocast, and with its first tensor's device as the current one. Its annotations give
    the operator's schema. If it has several outputs, some may be None, which spares an eager call an allocation. A
    traced call gets an empty tensor in the place of each None.

    Args:
        function: The implementation, whose first argument is a tensor.
        fake: Takes the same arguments, and returns empty outputs of the right shapes, for tracing.
    """

    def __init__(self, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
        self.function = function
        self.name = function.__name__.lstrip("_")
        signature = inspect.signature(function)
        self.argument_names = list(signature.parameters)
        self.input_types = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        last_type = self.input_types[self.argument_names[-1]]
        self.record_type = None
        if hasattr(last_type, "_fields"):
            self.record_type = last_type
            self.input_types.popitem()
            self.input_types |= last_type.__annotations__
        self.tensor_positions = [
            position for position, kind in enumerate(self.input_types.values()) if kind in (Tensor, Tensor | None)
        ]
        self.pick_tensors = _picker(self.tensor_positions)
        self.with_autograd: Callable[..., Any] | None = None  # `register_derivatives` sets it

        _library.define(self.name + _schema(self.input_types, signature), tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(self.name, self._for_dispatcher(self.run), "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.fastvqa, self.name).default
        torch.library.register_fake(self.op, self._for_dispatcher(lambda arguments: fake(*arguments)), lib=_library)

    def _for_dispatcher(self, function: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
        """Wrap a function of a tuple of arguments for torch's dispatcher, which passes inputs and takes no None."""

        def call(*inputs: Any) -> Any:
            output = function(self.to_arguments(inputs))
            if not isinstance(output, tuple):
                return output
            return tuple(inputs[0].new_empty(0) if tensor is None else tensor for tensor in output)

        return call

    def to_arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Turn torch's flat inputs into the function's arguments, by packing the last ones into the record."""
        if self.record_type is None:
            return inputs
        first_field = len(self.argument_names) - 1
        return *inputs[:first_field], self.record_type(*inputs[first_field:])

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
        """Run the operator: through torch's dispatcher if the call is traced, and otherwise directly."""
        if in_transform():
            raise NotImplementedError(f"fastvqa::{self.name} does not run under torch.func or forward-mode autograd")
        inputs = arguments
        if self.record_type is not None:
            inputs = arguments[:-1] + tuple(arguments[-1])
        if is_traced(arguments[0]):
            return self.op(*inputs)
        # A plain eager call goes around the dispatcher, which would double the cost of a small one.
        if not (torch.is_grad_enabled() and wants_gradient(*self.pick_tensors(inputs))):
            return self.run(arguments)
        if self.with_autograd is not None:
            return self.with_autograd(*inputs)
        with torch.no_grad():
            return self.run(arguments)


def _schema(input_types: dict[str, Any], signature: inspect.Signature) -> str:
    """Return torch's schema for these inputs and this signature's outputs, of which none is optional to torch."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in input_types.items()]
    returns: Any = signature.return_annotation
    if get_origin(returns) is tuple:
        outputs = [Tensor if output == Tensor | None else output for output in get_args(returns)]
        returns = GenericAlias(tuple, tuple(outputs))

    def prototype() -> None:
        """Carry the signature, since `infer_schema` takes a function."""

    vars(prototype)["__signature__"] = signature.replace(parameters=parameters, return_annotation=returns)
    return torch.library.infer_schema(prototype, mutates_args=())


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Operator]:
    """Return a decorator that makes a function an `Operator`. `fake` takes its arguments and returns empty outputs."""
    return lambda function: Operator(function, fake)


class Saved(SimpleNamespace):
    """What a backward pass gets: the operator's arguments and its saved outputs, as attributes under their names."""

    needs: set[str]  # the names of the inputs that want a gradient


def register_derivatives(
    op: Operator,
    backward: Callable[..., Gradients],
    reference: Callable[..., Any] | None = None,
    *,
    outputs: Sequence[str] = ("_",),
    results: int = 1,
    exact: Sequence[str] = (),
) -> None:
    """Give an operator its derivatives, for eager and for traced calls.

    Args:
        op: The operator.
        backward: `backward(saved, *grad_results)` returns the inputs' gradients by name. Of several results, an unused
            one has the gradient None.
        reference: Takes the operator's arguments, and returns its results in plain PyTorch. It serves where the
            gradient is itself differentiated, which without a reference raises.
        outputs: The name of each output in `Saved`, with "_" for one that need not be saved.
        results: How many of the outputs, from the first on, are differentiable. The others only serve `backward`.
        exact: The inputs that the operator reads in float32 whatever their dtype, for `gradient_errors`.
    """
    # All that can be is worked out here, once, since a small call would feel it.
    input_names = list(op.input_types)
    constant_positions = [i for i in range(len(input_names)) if i not in op.tensor_positions]
    pick_constants = _picker(constant_positions)
    output_positions = [i for i, name in enumerate(outputs) if name != "_"]
    pick_saved_outputs = _picker(output_positions)
    output_names = [outputs[i] for i in output_positions]
    saved_names = output_names + op.argument_names
    # The context keeps the saved outputs, the tensor inputs and the other inputs, in this order.
    kept_names = output_names + [input_names[i] for i in op.tensor_positions + constant_positions]
    pick_inputs = _picker([kept_names.index(name, len(output_names)) for name in input_names])

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        if isinstance(output, Tensor):
            output = (output,)
        ctx.save_for_backward(*pick_saved_outputs(output), *op.pick_tensors(inputs))
        ctx.constants = tuple(pick_constants(inputs))
        if len(output) > results:
            ctx.mark_non_differentiable(*[tensor for tensor in output[results:] if tensor is not None])
        ctx.set_materialize_grads(False)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = op.run(op.to_arguments(inputs))
        setup_context(ctx, inputs, output)
        return output

    def autograd_backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_results = grad_outputs[:results]
        kept = ctx.saved_tensors + ctx.constants
        inputs = pick_inputs(kept)
        needs = set(compress(input_names, ctx.needs_input_grad))
        gradients: Gradients
        # Testing the first gradient apart spares the usual call a generator.
        if grad_results[0] is None and all(gradient is None for gradient in grad_results):
            gradients = {}
        elif torch.is_grad_enabled() or in_transform() or in_batched_backward():  # the first means create_graph=True
            named_inputs = dict(zip(input_names, inputs, strict=True))
            gradients = _reference_gradients(op, reference, needs, named_inputs, grad_results)
        else:
            saved = Saved(needs=needs)
            saved_values = (*kept[: len(output_names)], *op.to_arguments(inputs))
            vars(saved).update(zip(saved_names, saved_values, strict=True))
            gradients = backward(saved, *grad_results)
            if comparison.records:
                expected = partial(_reference_gradients, op, reference, needs)
                named_inputs = dict(zip(input_names, inputs, strict=True))
                comparison.compare(op.name, gradients, expected, named_inputs, grad_results, exact)
        return tuple([gradients.get(name) if name in needs else None for name in input_names])

    # A traced call gets its derivative from the dispatcher, and an eager call from an autograd.Function.
    torch.library.register_autograd(op.op, autograd_backward, setup_context=setup_context, lib=_library)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(autograd_backward)}
    function: Any = type(op.name, (torch.autograd.Function,), methods)
    op.with_autograd = function.apply


def _reference_gradients(
    op: Operator,
    reference: Callable[..., Any] | None,
    needs: set[str],
    inputs: dict[str, Any],
    grad_results: Sequence[Tensor | None],
) -> Gradients:
    """Return the gradients of the inputs that `needs` names, by autograd through the reference.

    If grad mode is on, they are differentiable functions of the inputs and of `grad_results`.
    """
    if reference is None:
        raise NotImplementedError(
            f'fastvqa::{op.name} cannot be differentiated twice: make the call under fk.backend("reference")'
        )
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), autocast_disabled():
        # Views, so that an input that was computed from another, as with tied weights, is not counted twice.
        leaves = {name: value.view_as(value) for name, value in inputs.items() if name in needs}
        for leaf in leaves.values():
            if not leaf.requires_grad:  # vmap refuses `requires_grad_` even where it would change nothing
                leaf.requires_grad_()
        inputs = inputs | leaves
        results = reference(*op.to_arguments(list(inputs.values())))
    if isinstance(results, Tensor):
        results = (results,)

    outputs = []
    grad_outputs = []
    for result, grad_result in zip(results, grad_results, strict=True):
        if grad_result is not None and result.requires_grad:
            outputs.append(result)
            grad_outputs.append(grad_result.to(result.dtype))
    if not outputs:
        return {}
    gradients = torch.autograd.grad(
        outputs, list(leaves.values()), grad_outputs, create_graph=create_graph, allow_unused=True
    )
    return dict(zip(leaves, gradients, strict=True))
