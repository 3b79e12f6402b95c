"""A frozen linear layer and self-attention on the C++ kernels.

The layout of a packed weight depends on the instruction set, so one is never stored.
"""

import torch
from torch import Tensor

from .._core.backends import forced_backend, fused_on_cpu
from .._core.native import cpu, widen_float16
from .._core.products import native_dtype, prefers_own_products
from .reference import ACTIVATIONS

ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def suits(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Return whether these kernels serve a product in this dtype: where they beat the library, or `cpu` is forced."""
    if dtype == torch.float64 or not fused_on_cpu(tensor):
        return False
    return forced_backend() == "cpu" or prefers_own_products(dtype)


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of the weight [C, M] in the kernel's own layout for products in this dtype."""
    bits = 8 * dtype.itemsize
    packed = weight.new_empty(cpu.packed_size(*weight.shape, bits), dtype=torch.float32)
    cpu.pack_weight.default(weight.float().contiguous(), bits, packed)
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
    """Return residual + activation(linear(layer_norm(x))) for x [B, M], with the product in `dtype`.

    `packed` comes from `pack`. `norm` [2, M] holds the layer norm's weight and bias, or is None for no layer norm.
    """
    written_dtype = torch.bfloat16 if out_dtype == torch.bfloat16 else torch.float32  # the two that the kernel writes
    out = x.new_empty(x.shape[0], bias.shape[0], dtype=written_dtype)
    if residual is not None:
        residual = residual.float().contiguous()
    bits = 8 * dtype.itemsize
    cpu.frozen_linear.default(
        widen_float16(x).contiguous(),
        packed, bits, bias,
        norm, eps,
        ACTIVATION_CODES[activation],
        residual,
        out,
    )  # fmt: skip
    if written_dtype != out_dtype:
        out = out.to(out_dtype)
    return out


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return multi-head attention [N, T, M] without a mask, from the queries, keys and values [N, T, 3·M]."""
    sequences, tokens, columns = qkv.shape
    head_width = columns // (3 * heads)
    by_head = widen_float16(qkv).contiguous().view(sequences, tokens, 3, heads, head_width)
    out = by_head.new_empty(sequences, tokens, heads, head_width)
    multiplies_bfloat16 = native_dtype(qkv.dtype, qkv) == torch.bfloat16
    cpu.self_attention.default(by_head, multiplies_bfloat16, out)
    return out.flatten(2).type_as(qkv)
