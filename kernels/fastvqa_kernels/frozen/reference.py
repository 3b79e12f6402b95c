"""A frozen linear layer and self-attention in plain PyTorch, which is also what a GPU runs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

ROTATED = 64  # channels that one Hadamard matrix mixes
# In the order of `Activation` in csrc/cpu/kernels.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def rotate(x: Tensor) -> Tensor:
    """Spreads each outlier over 64 channels, and keeps all dot products. It needs no data, so a row stands alone."""
    hadamard = sign = x.new_tensor([[1, 1], [1, -1]])
    while len(hadamard) < ROTATED:
        hadamard = torch.kron(sign, hadamard)
    groups = F.pad(x, (0, -x.shape[-1] % ROTATED)).unflatten(-1, (-1, ROTATED))
    return (groups @ (hadamard / ROTATED**0.5)).flatten(-2)


def _rounded(x: Tensor, largest: Tensor) -> Tensor:
    step = largest.amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / step).round() * step


def rounded_input(x: Tensor) -> Tensor:
    """What int8 keeps of each rotated row."""
    x = rotate(x)
    return _rounded(x, x.abs())


def rounded_weight(weight: Tensor) -> Tensor:
    """The same for a weight. Each pair's sum must fit too, since AVX2 adds two products in 16 bits."""
    weight = rotate(weight)
    return _rounded(weight, torch.cat([weight, weight.unflatten(-1, (-1, 2)).sum(-1)], -1).abs())


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return rounded_weight(weight.float()) if dtype == torch.int8 else weight.to(dtype, copy=True)


def frozen_linear(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Tensor | None, eps: float, activation: str, dtype: torch.dtype
) -> Tensor:
    """`weight` comes from `pack`, and `norm` [2, M] is a layer norm's weight and bias."""
    if norm is not None:
        x = F.layer_norm(x.to(norm.dtype), x.shape[-1:], norm[0], norm[1], eps)
    x = rounded_input(x.float()) if dtype == torch.int8 else x.to(dtype)
    return ACTIVATIONS[activation](F.linear(x, weight, bias.to(x.dtype)))


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
