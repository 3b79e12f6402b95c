"""The mean probability of low-rank heads on a CPU, "whole": both products and the softmax run in one C++ call.

A head is z [B, M], u [M, R], v [R, C] and a bias [C]. For an ensemble, each has a leading axis of members.
"""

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


def suits(z: Tensor, u: Tensor, v: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the C++ products are faster than the library's for these heads, in this dtype."""
    return is_small(z.shape[-2], u.numel() + v.numel()) or prefers_own_products(dtype)


def _operands(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the four in dtypes and layouts that the C++ products read."""
    if bias is not None:
        bias = bias.float().contiguous()
    return z.float().contiguous(), as_operand(u), as_operand(v), bias


def _new_probabilities(z: Tensor, u: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty(z, (z.shape[-2], v.shape[-1]), torch.float32)


@operator(_new_probabilities)
def whole_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the mean probability [B, C], with products in `dtype`."""
    probabilities = _new_probabilities(z, u, v)
    cpu.lowrank_answers.default(*_operands(z, u, v, bias), multiplies_in_bfloat16(dtype), probabilities, None)
    return probabilities


def _new_gradients(grad_output: Tensor, z: Tensor, u: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    d_bias = z.new_empty(size=(*v.shape[:-2], v.shape[-1]))
    return torch.empty_like(z), torch.empty_like(u), empty_like(v), d_bias


@operator(_new_gradients)
def _whole_softmax_backward(
    grad_output: Tensor, z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of z, u, v and the bias, which come from `_operands`.

    The logits are made again, one member at a time.
    """
    d_z, d_u, d_v, d_bias = _new_gradients(grad_output, z, u, v)
    grad_output = grad_output.contiguous()
    logits = empty_like(grad_output)
    cpu.lowrank_answers_backward.default(
        z, u, v, bias, multiplies_in_bfloat16(dtype),
        grad_output,
        logits,  # scratch
        d_z, d_u, d_v, d_bias,  # written
    )  # fmt: skip
    return d_z, d_u, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    operands = _operands(saved.z, saved.u, saved.v, saved.bias)
    d_z, d_u, d_v, d_bias = _whole_softmax_backward(grad_output, *operands, saved.dtype)
    return {"z": d_z, "u": d_u, "v": d_v, "bias": d_bias}


def _reference(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return reference.softmax(z, u, v, bias)


register_derivatives(whole_softmax, _backward, _reference)


def _softmax_again(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Recompute a small call by the reference or, while `gradient_errors` is comparing gradients, by the operator."""
    if comparison.records:
        return whole_softmax(z, u, v, bias, torch.float32)
    return reference.softmax(z, u, v, bias)


class _SmallSoftmax(torch.autograd.Function):
    """Attaches a gradient to probabilities that `cpu.small_softmax` has already made.

    They are passed in a tuple, since autograd would return a view of a tensor input.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, result: tuple[Tensor]) -> Tensor:
        ctx.save_for_backward(z, u, v, bias)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if needs_usual_route():
            return *usual_gradients(_softmax_again, inputs, grad_output), None
        d_z, d_u, d_v, d_bias = _whole_softmax_backward.function(grad_output, *_operands(*inputs), torch.float32)
        if not ctx.needs_input_grad[3]:  # there may be no bias at all
            d_bias = None
        return d_z, d_u, d_v, d_bias, None


def small_softmax(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, ensemble: bool) -> Tensor | None:
    """Return the mean probability of a small eager call straight from C++, or None if that does not take the call.

    The arguments need not have been checked.
    """
    small_kernel = small_operator("small_softmax", z, u, v, bias)
    if small_kernel is None:
        return None
    probabilities = small_kernel(z, u, v, bias, ensemble)
    if probabilities is None or not wants_gradient(z, u, v, bias):
        return probabilities
    return _SmallSoftmax.apply(z, u, v, bias, (probabilities,))


def _new_predictions(z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = z.shape[-2], k
    return z.new_empty(size=shape, dtype=torch.float32), z.new_empty(size=shape, dtype=torch.int64)


@operator(_new_predictions)
def whole_predict(
    z: Tensor, u: Tensor, v: Tensor, bias: Tensor | None, k: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the k largest mean probabilities of each row, and their classes, each [B, k]."""
    probability, index = _new_predictions(z, u, v, bias, k)
    cpu.lowrank_answers.default(*_operands(z, u, v, bias), multiplies_in_bfloat16(dtype), probability, index)
    return probability, index
