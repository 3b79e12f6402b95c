"""The members' mean probability on a CPU, from z to the result in one C++ call. A single head has no member axis."""

from typing import Any

import torch
from torch import Tensor

from .._core import comparison
from .._core.arguments import wants_gradient
from .._core.memory import empty, empty_like
from .._core.native import cpu
from .._core.products import prefers_own_products
from .._core.registration import Gradients, Saved, operator, register_derivatives
from .._core.shortcut import needs_usual_route, small_operator, usual_gradients
from ..cross_entropy.cpu_whole import as_operand, is_small, multiplies_in_bfloat16
from . import reference

Maybe = Tensor | None


def suits(z: Tensor, u: Tensor, v: Tensor, dtype: torch.dtype) -> bool:
    """Whether our products are the faster for these heads."""
    return is_small(z.shape[-2], u.numel() + v.numel()) or prefers_own_products(dtype)


def _operands(z: Tensor, u: Tensor, v: Tensor, bias: Maybe) -> tuple[Tensor, Tensor, Tensor, Maybe]:
    return z.float().contiguous(), as_operand(u), as_operand(v), None if bias is None else bias.float().contiguous()


def _new_mean(z: Tensor, u: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty(z, (z.shape[-2], v.shape[-1]), torch.float32)


@operator(_new_mean)
def whole_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Maybe, dtype: torch.dtype) -> Tensor:
    """Return the mean probability [B, C], with products in `dtype`."""
    mean = _new_mean(z, u, v)
    cpu.lowrank_answers.default(*_operands(z, u, v, bias), multiplies_in_bfloat16(dtype), mean, None)
    return mean


def _new_gradients(grad_output: Tensor, z: Tensor, u: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(z), torch.empty_like(u), empty_like(v), z.new_empty(size=(*v.shape[:-2], v.shape[-1]))


@operator(_new_gradients)
def _whole_softmax_backward(
    grad_output: Tensor, z: Tensor, u: Tensor, v: Tensor, bias: Maybe, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of operands that the C++ products can read. The logits are made again, one member at a time."""
    d_z, d_u, d_v, d_bias = _new_gradients(grad_output, z, u, v)
    upstream = grad_output.contiguous()
    logits = empty_like(upstream)
    cpu.lowrank_answers_backward.default(
        z, u, v, bias, multiplies_in_bfloat16(dtype), upstream, logits, d_z, d_u, d_v, d_bias
    )
    return d_z, d_u, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    gradients = _whole_softmax_backward(grad_output, *_operands(saved.z, saved.u, saved.v, saved.bias), saved.dtype)
    return dict(zip(("z", "u", "v", "bias"), gradients, strict=True))


register_derivatives(whole_softmax, _backward, lambda z, u, v, bias, _: reference.softmax(z, u, v, bias))


def _softmax_again(z: Tensor, u: Tensor, v: Tensor, bias: Maybe) -> Tensor:
    """Return the probabilities by the reference, or by the operator where its gradients are to be compared."""
    return whole_softmax(z, u, v, bias, torch.float32) if comparison.records else reference.softmax(z, u, v, bias)


class _SmallSoftmax(torch.autograd.Function):
    """Gives their gradient to probabilities that `cpu.small_softmax` has made."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, u: Tensor, v: Tensor, bias: Maybe, made: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(z, u, v, bias)
        return made[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Maybe, ...]:
        inputs = ctx.saved_tensors
        if needs_usual_route():
            return *usual_gradients(_softmax_again, inputs, grad_output), None
        d_z, d_u, d_v, d_bias = _whole_softmax_backward.function(grad_output, *_operands(*inputs), torch.float32)
        return d_z, d_u, d_v, d_bias if ctx.needs_input_grad[3] else None, None


def small_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Maybe, ensemble: bool) -> Maybe:
    """Return the mean probability of unchecked arguments, or None if the shortcut is not for them."""
    small = small_operator("small_softmax", z, u, v, bias)
    mean = small and small(z, u, v, bias, ensemble)
    if mean is None or not wants_gradient(z, u, v, bias):
        return mean
    return _SmallSoftmax.apply(z, u, v, bias, (mean,))


def _new_top(z: Tensor, u: Tensor, v: Tensor, bias: Maybe, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = z.shape[-2], k
    return z.new_empty(size=shape, dtype=torch.float32), z.new_empty(size=shape, dtype=torch.int64)


@operator(_new_top)
def whole_predict(z: Tensor, u: Tensor, v: Tensor, bias: Maybe, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the k largest mean probabilities of each row, and their classes."""
    probability, index = _new_top(z, u, v, bias, k)
    cpu.lowrank_answers.default(*_operands(z, u, v, bias), multiplies_in_bfloat16(dtype), probability, index)
    return probability, index
