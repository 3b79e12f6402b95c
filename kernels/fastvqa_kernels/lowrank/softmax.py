"""The members' mean of softmax(hidden @ v + bias), and its largest entries, as operators.

hidden is [E, B, R], contiguous and in the product's dtype. The product runs inside the Triton kernel
where that pays, and otherwise in the library, on chunks of rows.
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

MOST_K_INSIDE = 16


def _row_chunks(hidden: Tensor, v: Tensor, buffers: int) -> Iterator[slice]:
    """Chunks that leave room for so many float32 buffers of their logits' size."""
    return row_chunks(hidden.shape[1], 4 * buffers * v.shape[2])


def _logit_buffers(v: Tensor, backend: str) -> int:
    return v.shape[0] if backend == "triton" else 1  # a GPU makes all members' logits in one product


def _new_mean(hidden: Tensor, v: Tensor, *_: Any) -> Tensor:
    return empty(hidden, (hidden.shape[1], v.shape[2]), torch.float32)


@operator(_new_mean)
def lowrank_softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    kernels, out = backend_module("lowrank", backend), _new_mean(hidden, v)
    if hidden.shape[1] and routes.softmax_inside(backend, hidden):
        kernels.softmax(hidden.contiguous(), *kernels.operands(v, bias, hidden.dtype), out)
    else:
        operands = kernels.library_operands(v, bias, hidden.dtype)
        for part in _row_chunks(hidden, v, _logit_buffers(v, backend)):
            kernels.softmax_by_library(hidden[:, part], *operands, out[part])
    return out


def _new_gradients(grad_output: Tensor, hidden: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), grad_output.new_zeros(v.shape), grad_output.new_zeros(len(v), v.shape[2])


@operator(_new_gradients)
def _lowrank_softmax_backward(
    grad_output: Tensor, hidden: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    d_hidden, d_v, d_bias = _new_gradients(grad_output, hidden, v)
    v = v.to(hidden.dtype)
    for part in _row_chunks(hidden, v, 3):
        for e in range(len(v)):
            h, logits = hidden[e, part], matmul(hidden[e, part], v[e]).float()
            p = (logits if bias is None else logits.add_(bias[e])).softmax(1)
            grad_logits = torch.mul(p, grad_output[part], out=logits)
            grad_logits.addcmul_(p, grad_logits.sum(1, keepdim=True), value=-1).div_(len(v))
            d_bias[e] += grad_logits.sum(0)
            grad_logits = grad_logits.to(v.dtype)
            d_hidden[e, part] = matmul(grad_logits, v[e].T)
            d_v[e] += matmul(h.T, grad_logits)
    return d_hidden, d_v, d_bias


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    d_hidden, d_v, d_bias = _lowrank_softmax_backward(grad_output, saved.hidden, saved.v, saved.bias)
    return {"hidden": d_hidden, "v": d_v, "bias": d_bias}


register_derivatives(lowrank_softmax, _backward, lambda hidden, v, bias, _: reference.mean_softmax(hidden, v, bias))


def _new_top(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[1], k
    return hidden.new_empty(shape, dtype=torch.float32), hidden.new_empty(shape, dtype=torch.int64)


@operator(_new_top)
def lowrank_predict(hidden: Tensor, v: Tensor, bias: Tensor | None, k: int, backend: str) -> tuple[Tensor, Tensor]:
    kernels = backend_module("lowrank", backend)
    if hidden.shape[1] and k <= MOST_K_INSIDE and routes.softmax_inside(backend, hidden):
        return kernels.top(hidden.contiguous(), *kernels.operands(v, bias, hidden.dtype), k)
    probability, index = _new_top(hidden, v, bias, k)
    operands = kernels.library_operands(v, bias, hidden.dtype)
    for part in _row_chunks(hidden, v, 7 + _logit_buffers(v, backend)):
        mean = _new_mean(hidden[:, part], v)
        kernels.softmax_by_library(hidden[:, part], *operands, mean)
        torch.topk(mean, k, out=(probability[part], index[part]))
    return probability, index
