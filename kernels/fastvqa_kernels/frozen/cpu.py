"""The frozen layers on a CPU. The packed weight's layout depends on the instruction set, so it is never stored."""

import torch
from torch import Tensor

from .._core import products
from .._core.backends import fused_on_cpu
from .._core.native import cpu, readable, simd_level
from .reference import ACTIVATIONS


def bits(dtype: torch.dtype) -> int:
    """Of the numbers that are multiplied. Half precision that the processor lacks is widened."""
    return 8 if dtype == torch.int8 else 16 if dtype == torch.bfloat16 and products.cpu_has_bf16() else 32


def suits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether our products are the faster. Only the library uses AMX, and we have tuned ours for x86 alone."""
    if dtype == torch.float64 or not fused_on_cpu(tensor):
        return False
    return simd_level() in ("avx2", "avx512") and not (dtype == torch.bfloat16 and products.cpu_has_amx())


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    packed = weight.new_empty(cpu.packed_size(*weight.shape, bits(dtype)), dtype=torch.float32)
    cpu.pack_weight.default(weight.float().contiguous(), bits(dtype), packed)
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
    out = x.new_empty(len(x), len(bias), dtype=torch.bfloat16 if out_dtype == torch.bfloat16 else torch.float32)
    residual = None if residual is None else residual.float().contiguous()
    code = list(ACTIVATIONS).index(activation)
    cpu.frozen_linear.default(readable(x).contiguous(), packed, bits(dtype), bias, norm, eps, code, residual, out)
    return out.to(out_dtype)


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    parts = readable(qkv).contiguous().unflatten(2, (3, heads, -1))
    out = parts.new_empty(parts[:, :, 0].shape)
    cpu.self_attention.default(parts, bits(qkv.dtype) == 16, out)
    return out.flatten(2).to(qkv.dtype)
