"""Matrix products: their dtype, and the library that runs them."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_exporting

from .arguments import sizes_satisfy
from .backends import device_type, forced_backend, fused_on_cpu, why_unavailable
from .memory import HUGE_FROM, empty
from .native import byte_instruction, cpu, simd_level
from .registration import Gradients, Saved, is_traced, operator, register_derivatives
from .torch_private import compile_time, onednn_linear

PLAIN_BELOW = 1 << 23  # multiply-adds; a smaller product goes straight to torch, since no other way repays its cost
ONEDNN_FROM = 1 << 23  # multiply-adds; below this, oneDNN's cost per call outweighs its rate
SPARSE_FROM = 1 << 24  # multiply-adds; a smaller product is not worth a look at its zeros
PADDED_FROM = 128  # outputs; on a GPU, a narrower product is too small to repay the copies that align it


@cache
def _processor() -> dict[str, Any]:
    return dict(torch.cpu.get_capabilities())


@compile_time
def cpu_has_bf16() -> bool:
    """Whether this processor multiplies bfloat16 in hardware."""
    return bool(_processor().get("avx512_bf16") or _processor().get("amx_bf16"))


@compile_time
def cpu_has_amx() -> bool:
    """Whether this processor has matrix units for bfloat16, which only the library uses."""
    return bool(_processor().get("amx_bf16"))


@compile_time
def onednn_is_faster() -> bool:
    """Whether oneDNN runs some float32 products faster than MKL, torch's BLAS. torch ships both."""
    return "AMD" in _processor().get("cpu_name", "") and torch.backends.mkldnn.is_available()


@compile_time
def _has_avx512() -> bool:
    return bool(_processor().get("avx512_f"))


@compile_time
def library_has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether torch multiplies this dtype on hardware that our kernels do not use: Intel's AMX, or Apple's."""
    if dtype == torch.bfloat16 and cpu_has_amx():
        return True
    return sys.platform == "darwin" and dtype.is_floating_point


def prefers_own_products(dtype: torch.dtype) -> bool:
    """Whether the C++ product kernel is at least as fast as the library's in this dtype."""
    if simd_level() == "neon" and dtype == torch.int8:
        return byte_instruction() == "sdot"
    return simd_level() in ("avx2", "avx512", "neon") and not library_has_matrix_unit(dtype)


def native_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """This dtype, or float32 in the place of a half precision that the tensor's processor lacks."""
    lacked = dtype == torch.float16 or (dtype == torch.bfloat16 and not cpu_has_bf16())
    return torch.float32 if like.is_cpu and lacked else dtype


def product_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype in which to multiply these: autocast's or their common one, if the hardware has it."""
    first = tensors[0]
    device = device_type(first)
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    else:
        dtype = first.dtype
        for tensor in tensors:
            if tensor.dtype != dtype:
                dtype = torch.promote_types(dtype, tensor.dtype)
    native = native_dtype(dtype, first)
    return native if native != dtype and fused_on_cpu(first) else dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    device = device_type(tensor)
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def to_full_precision(*tensors: Tensor) -> list[Tensor]:
    """The tensors in float32, or all in float64 if one is."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype=dtype) for tensor in tensors]


def suits_onednn(a: Tensor, columns: int) -> bool:
    """On AMD processors MKL leaves AVX-512 unused, and is slow where the result's rows are no multiple of 32 bytes."""
    large = a.is_cpu and a.dtype == torch.float32 and sizes_satisfy(a.numel() * columns >= ONEDNN_FROM)
    return large and onednn_is_faster() and (columns % 8 != 0 or _has_avx512())


def _may_skip_zeros(a: Tensor, columns: int) -> bool:
    return a.is_cpu and a.dtype == torch.float32 and sizes_satisfy(a.numel() * columns >= SPARSE_FROM)


def _skip_zeros(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """out = a @ b, if either has enough zeros for our kernel to beat the library. Says whether it did."""
    if not _may_skip_zeros(a, b.shape[1]) or is_traced(a) or why_unavailable("cpu", "cpu") or b.dtype != a.dtype:
        return False
    operands: list[Tensor | bool] = []
    for matrix in (a, b):
        if not (matrix.is_contiguous() or matrix.T.is_contiguous()):
            return False
        operands += [matrix, False] if matrix.is_contiguous() else [matrix.T, True]
    # The kernel's costs were measured with AVX2. With other instruction sets it must promise a wider lead.
    return cpu.sparse_product.default(*operands, out, 1.0 if simd_level() == "avx2" else 0.6)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias for matrices, inside an operator."""
    if sizes_satisfy(a.numel() * b.shape[1] < PLAIN_BELOW):
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    out = empty(a, (a.shape[0], b.shape[1]))
    if _skip_zeros(out, a, b):
        return out if bias is None else out.add_(bias)
    if suits_onednn(a, b.shape[1]) and (b.is_contiguous() or b.T.is_contiguous()):
        del out  # oneDNN makes its own
        return onednn_linear(a, b.T, None if bias is None else bias.contiguous())
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def each_matmul(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """a[i] @ b[i] for each i: in one call where the results fit the cache together, and otherwise one at a time."""
    if a.shape[0] * a.shape[1] * b.shape[2] <= 1 << 20 and not suits_onednn(a[0], b.shape[2]):
        return iter(torch.bmm(a, b).unbind())
    return map(matmul, a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False) -> None:
    """total += a @ b, or total = a @ b, with no buffer for the product where the library allows it."""
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype and not suits_onednn(a, b.shape[1]):
        total.addmm_(a, b, beta=beta)
    elif not total.is_cpu:  # cuBLAS adds a product of half-precision matrices to a float32 one
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(matmul(a, b))
    else:
        total += matmul(a, b)


@operator(lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))
def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(a, b, bias)


def _product_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    a, b, gradients = saved.a, saved.b, {}
    if "a" in saved.needs:
        gradients["a"] = _product(grad_output, b.T, None)
    if "b" in saved.needs:  # in b's own layout, which spares autograd a transposing copy
        gradients["b"] = _product(a.T, grad_output, None) if b.is_contiguous() else _product(grad_output.T, a, None).T
    if "bias" in saved.needs:
        gradients["bias"] = grad_output.sum(0)
    return gradients


register_derivatives(_product, _product_backward, lambda a, b, bias: F.linear(a, b.T, bias))


def _aligned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS keeps its fast kernels for rows of whole multiples of 16 bytes, so the products get a few more outputs."""
    outputs = weight.shape[0]
    padding = -outputs % (16 // product_dtype(x, weight).itemsize)
    is_layer = weight.dim() == 2 and (bias is None or bias.shape == (outputs,))
    if is_layer and sizes_satisfy(outputs >= PADDED_FROM) and sizes_satisfy(padding > 0):
        bias = None if bias is None else F.pad(bias, (0, padding))
        return F.linear(x, F.pad(weight, (0, 0, 0, padding)), bias)[..., :outputs].contiguous()
    return F.linear(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear. On a CPU it skips zeros or takes the faster library, and huge pages. On a GPU it aligns the outputs."""
    outputs = weight.shape[0]
    knows_sizes = not is_exporting()
    if knows_sizes and outputs < PADDED_FROM and x.numel() * outputs < PLAIN_BELOW:  # on every device
        return F.linear(x, weight, bias)
    forced = forced_backend()
    if forced == "triton" or (x.is_cuda and not forced):
        return _aligned_linear(x, weight, bias)
    if knows_sizes and x.numel() * outputs < PLAIN_BELOW:
        return F.linear(x, weight, bias)
    plain = not torch.is_autocast_enabled("cpu") and weight.dtype == x.dtype
    large = x.dtype == torch.float32 and sizes_satisfy(4 * math.prod(x.shape[:-1]) * outputs >= HUGE_FROM)
    if plain and (large or _may_skip_zeros(x, outputs) or suits_onednn(x, outputs)) and fused_on_cpu(x):
        return _product(x.reshape(-1, x.shape[-1]), weight.T, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)
