"""The frozen layers on a CPU. The packed weight's layout depends on the instruction set, so it is never stored."""

import torch
from torch import Tensor

from .._core.backends import forced_backend, fused_on_cpu
from .._core.native import cpu, widen_float16
from .._core.products import native_dtype, prefers_own_products
from .reference import ACTIVATIONS

CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def suits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether our kernels serve a product in this dtype: where they are the faster, or where `cpu` is forced."""
    if dtype == torch.float64 or not fused_on_cpu(tensor):
        return False
    return forced_backend() == "cpu" or prefers_own_products(dtype)


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    packed = weight.new_empty(cpu.packed_size(*weight.shape, 8 * dtype.itemsize), dtype=torch.float32)
    cpu.pack_weight.default(weight.float().contiguous(), 8 * dtype.itemsize, packed)
    return packed


def frozen_linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor,
    norm: Tensor | None,
    eps: float,
    activation: str,
    dtype: torch.dtype,
    residual: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    written = torch.bfloat16 if out_dtype == torch.bfloat16 else torch.float32
    out = x.new_empty(x.shape[0], bias.shape[0], dtype=written)
    residual = None if residual is None else residual.float().contiguous()
    bits = 8 * dtype.itemsize
    cpu.frozen_linear.default(
        widen_float16(x).contiguous(), packed, bits, bias, norm, eps, CODES[activation], residual, out
    )
    return out if written == out_dtype else out.to(out_dtype)


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    sequences, tokens, columns = qkv.shape
    width = columns // (3 * heads)
    parts = widen_float16(qkv).contiguous().view(sequences, tokens, 3, heads, width)
    out = parts.new_empty(sequences, tokens, heads, width)
    cpu.self_attention.default(parts, native_dtype(qkv.dtype, qkv) == torch.bfloat16, out)
    return out.flatten(2).type_as(qkv)
