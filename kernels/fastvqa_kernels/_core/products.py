"""Matrix products: the dtype to run them in, and the fastest code to run them with.

"The library" is what torch itself would call: MKL on a CPU, and cuBLAS on a GPU. On a CPU there are two other ways.
oneDNN, which torch also ships, is faster on some AMD processors. Our C++ kernel is faster where most entries are zero.
"""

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

from .arguments import contiguous_or_none, sizes_satisfy
from .backends import device_type, forced_backend, fused_on_cpu, why_unavailable
from .memory import HUGE_FROM, empty
from .native import byte_instruction, cpu, simd_level
from .registration import Gradients, Saved, is_traced, operator, register_derivatives
from .torch_private import compile_time, onednn_linear

PLAIN_BELOW = 1 << 23  # multiply-adds; a smaller product goes straight to torch, since no other way repays its cost
ONEDNN_FROM = 1 << 23  # multiply-adds; below this, oneDNN's cost per call outweighs its speed
SPARSE_FROM = 1 << 24  # multiply-adds; in a smaller product, counting the zeros is not worth its time
PADDED_FROM = 128  # outputs; on a GPU, a narrower product is too small to repay the copies that align it
MAX_CACHED_RESULTS = 1 << 20  # entries of a batched product that fit the cache together


@cache
def _processor() -> dict[str, Any]:
    """Return this processor's name and its flags."""
    return dict(torch.cpu.get_capabilities())


@compile_time
def cpu_has_bf16() -> bool:
    """Return whether this processor multiplies bfloat16 in hardware, with AVX-512 BF16 or AMX."""
    return bool(_processor().get("avx512_bf16") or _processor().get("amx_bf16"))


@compile_time
def cpu_has_amx() -> bool:
    """Return whether this processor has matrix units for bfloat16, which only the library uses."""
    return bool(_processor().get("amx_bf16"))


@compile_time
def onednn_is_faster() -> bool:
    """Return whether oneDNN runs some float32 products faster than MKL on this processor."""
    return "AMD" in _processor().get("cpu_name", "") and torch.backends.mkldnn.is_available()


@compile_time
def _has_avx512() -> bool:
    return bool(_processor().get("avx512_f"))


@compile_time
def library_has_matrix_unit(dtype: torch.dtype) -> bool:
    """Return whether torch multiplies this dtype on hardware that our kernels do not use: Intel's AMX, or Apple's."""
    if dtype == torch.bfloat16 and cpu_has_amx():
        return True
    return sys.platform == "darwin" and dtype.is_floating_point


def prefers_own_products(dtype: torch.dtype) -> bool:
    """Return whether our C++ product kernel is at least as fast as the library's in this dtype."""
    if simd_level() == "neon" and dtype == torch.int8:
        return byte_instruction() == "sdot"
    return simd_level() in ("avx2", "avx512", "neon") and not library_has_matrix_unit(dtype)


def native_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """Return `dtype`, or float32 if `like` is on a CPU that cannot multiply that half precision in hardware."""
    cpu_lacks_dtype = dtype == torch.float16 or (dtype == torch.bfloat16 and not cpu_has_bf16())
    if like.is_cpu and cpu_lacks_dtype:
        return torch.float32
    return dtype


def product_dtype(*tensors: Tensor) -> torch.dtype:
    """Return the dtype in which to multiply these tensors: autocast's if it is on, and otherwise their common one.

    The C++ back end uses float32 in the place of a half precision that the processor lacks.
    """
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
    if native != dtype and fused_on_cpu(first):
        return native
    return dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which autocast is off on this tensor's device."""
    device = device_type(tensor)
    if torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def to_full_precision(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors in float32, or all in float64 if any is."""
    has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors)
    dtype = torch.float64 if has_float64 else torch.float32
    return [tensor.to(dtype=dtype) for tensor in tensors]


def suits_onednn(a: Tensor, columns: int) -> bool:
    """Return whether oneDNN beats MKL at the product of `a` with a matrix of so many columns."""
    is_large = a.is_cpu and a.dtype == torch.float32 and sizes_satisfy(a.numel() * columns >= ONEDNN_FROM)
    if not (is_large and onednn_is_faster()):
        return False
    # On AMD processors, MKL is slow where the result's rows are no multiple of 32 bytes, and leaves AVX-512 unused.
    return columns % 8 != 0 or _has_avx512()


def _may_skip_zeros(a: Tensor, columns: int) -> bool:
    """Return whether the product of `a` with a matrix of so many columns is worth a look at its zeros."""
    return a.is_cpu and a.dtype == torch.float32 and sizes_satisfy(a.numel() * columns >= SPARSE_FROM)


def _skip_zeros(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Write a @ b into `out`, if either has enough zeros for our kernel to beat the library. Return whether it did."""
    if not _may_skip_zeros(a, b.shape[1]) or b.dtype != a.dtype:
        return False
    if is_traced(a) or why_unavailable("cpu", "cpu"):
        return False
    operands: list[Tensor | bool] = []  # each matrix as it is stored, and then whether that is its transpose
    for matrix in (a, b):
        if matrix.is_contiguous():
            operands += [matrix, False]
        elif matrix.T.is_contiguous():
            operands += [matrix.T, True]
        else:
            return False
    # The kernel estimates its own time from costs that were measured with AVX2. With any other instruction set, that
    # estimate must be well below the library's time.
    max_relative_cost = 1.0 if simd_level() == "avx2" else 0.6
    return cpu.sparse_product.default(*operands, out, max_relative_cost)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return a @ b + bias for two matrices, in the fastest way. It is for use inside an operator, without autograd."""
    if sizes_satisfy(a.numel() * b.shape[1] < PLAIN_BELOW):
        if bias is None:
            return torch.mm(a, b)
        return torch.addmm(bias, a, b)
    out = empty(a, (a.shape[0], b.shape[1]))
    if _skip_zeros(out, a, b):
        if bias is not None:
            out.add_(bias)
        return out
    if suits_onednn(a, b.shape[1]) and (b.is_contiguous() or b.T.is_contiguous()):
        del out  # oneDNN allocates its own
        return onednn_linear(a, b.T, contiguous_or_none(bias))
    if bias is None:
        return torch.mm(a, b, out=out)
    return torch.addmm(bias, a, b, out=out)


def each_matmul(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Yield a[i] @ b[i] for each i: from one call if all the results fit the cache, and otherwise one at a time."""
    results = a.shape[0] * a.shape[1] * b.shape[2]
    if results <= MAX_CACHED_RESULTS and not suits_onednn(a[0], b.shape[2]):
        return iter(torch.bmm(a, b).unbind())
    return map(matmul, a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor, *, overwrite: bool = False) -> None:
    """Add a @ b to `total`, or with `overwrite` store it there. No buffer is made where the library can do without."""
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype and not suits_onednn(a, b.shape[1]):
        total.addmm_(a, b, beta=beta)
    elif not total.is_cpu:  # cuBLAS can add a product of half-precision matrices to a float32 one
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(matmul(a, b))
    else:
        total += matmul(a, b)


@operator(lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))
def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Return `matmul(a, b, bias)`, as an operator that has derivatives."""
    return matmul(a, b, bias)


def _product_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    gradients = {}
    if "a" in saved.needs:
        gradients["a"] = _product(grad_output, saved.b.T, None)
    if "b" in saved.needs:  # in b's own layout, which spares autograd a transposing copy
        if saved.b.is_contiguous():
            gradients["b"] = _product(saved.a.T, grad_output, None)
        else:
            gradients["b"] = _product(grad_output.T, saved.a, None).T
    if "bias" in saved.needs:
        gradients["bias"] = grad_output.sum(0)
    return gradients


register_derivatives(_product, _product_backward, lambda a, b, bias: F.linear(a, b.T, bias))


def _aligned_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return F.linear, computed with a few more outputs. cuBLAS's fast kernels need rows of a multiple of 16 bytes."""
    outputs = weight.shape[0]
    padding = -outputs % (16 // product_dtype(x, weight).itemsize)
    has_layer_shapes = weight.dim() == 2 and (bias is None or bias.shape == (outputs,))
    if not (has_layer_shapes and sizes_satisfy(outputs >= PADDED_FROM) and sizes_satisfy(padding > 0)):
        return F.linear(x, weight, bias)
    if bias is not None:
        bias = F.pad(bias, (0, padding))
    padded = F.linear(x, F.pad(weight, (0, 0, 0, padding)), bias)
    return padded[..., :outputs].contiguous()


def _matmul_may_beat_torch(x: Tensor, weight: Tensor) -> bool:
    """Return whether `matmul` has something that F.linear lacks for this layer: huge pages, sparsity or oneDNN."""
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (x.is_cpu and is_float32) or forced_backend() == "triton":
        return False
    outputs = weight.shape[0]
    result_bytes = 4 * math.prod(x.shape[:-1]) * outputs
    may_gain = sizes_satisfy(result_bytes >= HUGE_FROM) or _may_skip_zeros(x, outputs) or suits_onednn(x, outputs)
    return may_gain and fused_on_cpu(x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, as F.linear does, but faster for some large layers.

    On a CPU, it skips zeros, takes the faster of MKL and oneDNN, and puts a large result on huge pages. On a GPU, it
    pads the outputs to a number that suits cuBLAS. Any other call goes straight to F.linear.

    Args:
        x: The inputs, [..., M].
        weight: The layer's weight, [C, M].
        bias: The layer's bias, [C].

    Returns:
        The outputs, [..., C].
    """
    outputs = weight.shape[0]
    has_symbolic_sizes = is_exporting()
    if has_symbolic_sizes or outputs >= PADDED_FROM:
        forced = forced_backend()
        if forced == "triton" or (x.is_cuda and not forced):
            return _aligned_linear(x, weight, bias)
    is_small = not has_symbolic_sizes and x.numel() * outputs < PLAIN_BELOW
    if is_small or not _matmul_may_beat_torch(x, weight):
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    return _product(rows, weight.T, bias).view(*x.shape[:-1], -1)
