"""The mean of softmax(hidden @ v + bias) over E members, and its largest entries, as operators.

hidden is [E, B, R] in the product's dtype, v is [E, R, C], and the bias [E, C]. The product is fused into the Triton
kernel where that pays. Otherwise it runs in the library, on chunks of rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.backends import backend_module
from .._core.memory import empty
from .._core.products import matmul
from .._core.registration import Gradients, Saved, operator, register_derivatives
from ..cross_entropy.chunked import row_chunks
from . import reference, routes

MAX_FUSED_K = 16  # the most classes of a row that a kernel selects itself; more go to torch.topk
_TOPK_BUFFERS = 7  # the room that is left for the mean and for torch.topk, in float32 buffers of the logits' size


def _chunks(hidden: Tensor, v: Tensor, buffers: int) -> Iterator[slice]:
    """Split the rows into chunks that leave room for so many float32 buffers of their logits' size."""
    return row_chunks(hidden.shape[1], 4 * buffers * v.shape[2])


def _members_at_once(v: Tensor, backend: str) -> int:
    """Return how many members' logits exist at one time. A GPU makes them all in one product."""
    return v.shape[0] if backend == "triton" else 1


def _new_probabilities(hidden: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty(hidden, (hidden.shape[1], v.shape[2]), torch.float32)


@operator(_new_probabilities)
def lowrank_softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """Return the members' mean probability, [B, C]."""
    kernels = backend_module("lowrank", backend)
    out = _new_probabilities(hidden, v)
    if hidden.shape[1] > 0 and routes.softmax_fuses_product(backend, hidden):
        kernels.softmax(hidden.contiguous(), v, bias, out)
        return out
    v_operand, bias_operand = kernels.library_operands(v, bias, hidden.dtype)
    for rows in _chunks(hidden, v, buffers=_members_at_once(v, backend)):
        kernels.softmax_by_library(hidden[:, rows], v_operand, bias_operand, out[rows])
    return out


def _new_gradients(grad_output: Tensor, hidden: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    d_hidden = hidden.new_empty(hidden.shape)
    d_v = grad_output.new_zeros(v.shape)
    d_bias = grad_output.new_zeros(len(v), v.shape[2])
    return d_hidden, d_v, d_bias


@operator(_new_gradients)
def _lowrank_softmax_backward(
    grad_output: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of hidden, v and the bias. The logits are made again, by chunk and by member."""
    d_hidden, d_v, d_bias = _new_gradients(grad_output, hidden, v)
    v = v.to(hidden.dtype)
    members = len(v)
    for rows in _chunks(hidden, v, buffers=3):
        for member in range(members):
            chunk = hidden[member, rows]
            logits = matmul(chunk, v[member]).float()
            if bias is not None:
                logits.add_(bias[member])
            probability = logits.softmax(1)
            # A softmax's gradient is p·g − p·Σ(p·g). It takes the logits' buffer.
            d_logits = torch.mul(probability, grad_output[rows], out=logits)
            d_logits.addcmul_(probability, d_logits.sum(1, keepdim=True), value=-1).div_(members)
            d_bias[member] += d_logits.sum(0)
            d_logits = d_logits.to(v.dtype)
            d_hidden[member, rows] = matmul(d_logits, v[member].T)
            d_v[member] += matmul(chunk.T, d_logits)
    return d_hidden, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    d_hidden, d_v, d_bias = _lowrank_softmax_backward(grad_output, saved.hidden, saved.v, saved.bias)
    return {"hidden": d_hidden, "v": d_v, "bias": d_bias}


def _reference(hidden: Tensor, v: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return reference.mean_softmax(hidden, v, bias)


register_derivatives(lowrank_softmax, _backward, _reference)


def _new_predictions(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[1], k
    return hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int64)


@operator(_new_predictions)
def lowrank_predict(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, backend: str) -> tuple[Tensor, Tensor]:
    """Return the k largest mean probabilities of each row, and their classes, each [B, k]."""
    kernels = backend_module("lowrank", backend)
    if hidden.shape[1] > 0 and k <= MAX_FUSED_K and routes.softmax_fuses_product(backend, hidden):
        return kernels.predict(hidden.contiguous(), v, bias, k)
    probability, index = _new_predictions(hidden, v, bias, k)
    v_operand, bias_operand = kernels.library_operands(v, bias, hidden.dtype)
    for rows in _chunks(hidden, v, buffers=_TOPK_BUFFERS + _members_at_once(v, backend)):
        mean = _new_probabilities(hidden[:, rows], v)
        kernels.softmax_by_library(hidden[:, rows], v_operand, bias_operand, mean)
        torch.topk(mean, k, out=(probability[rows], index[rows]))
    return probability, index
