"""A frozen linear layer and self-attention in plain PyTorch, which is also what a GPU runs.

int8 is emulated here: both operands are rotated, rounded to 8 bits and scaled back, and then multiplied in float32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

HADAMARD_SIZE = 64  # the channels that one rotation mixes
# In the order of `Activation` in csrc/cpu/kernels.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def rotate(x: Tensor) -> Tensor:
    """Multiply each 64 channels of x by an orthonormal Hadamard matrix, after padding the last axis with zeros.

    That spreads each outlier over 64 channels, and keeps all dot products. It needs no calibration data, so a row's
    result does not depend on other rows.
    """
    smallest_hadamard = x.new_tensor([[1, 1], [1, -1]])
    hadamard = smallest_hadamard
    while len(hadamard) < HADAMARD_SIZE:
        hadamard = torch.kron(smallest_hadamard, hadamard)
    groups = F.pad(x, (0, -x.shape[-1] % HADAMARD_SIZE)).unflatten(-1, (-1, HADAMARD_SIZE))
    return (groups @ (hadamard / HADAMARD_SIZE**0.5)).flatten(-2)


def _round_to_int8(x: Tensor, magnitudes: Tensor) -> Tensor:
    """Round each row to multiples of a step, of which the row's largest magnitude is 127."""
    step = magnitudes.amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (x / step).round() * step


def rounded_input(x: Tensor) -> Tensor:
    """Return x's rows rotated, and rounded as int8 would keep them."""
    x = rotate(x)
    return _round_to_int8(x, x.abs())


def rounded_weight(weight: Tensor) -> Tensor:
    """Return the weight's rows rotated, and rounded as int8 would keep them.

    The sum of each two neighbours must fit 8 bits too, since AVX2 adds two products in 16 bits.
    """
    weight = rotate(weight)
    pair_sums = weight.unflatten(-1, (-1, 2)).sum(-1)
    return _round_to_int8(weight, torch.cat([weight, pair_sums], -1).abs())


def pack(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of the weight [C, M] as `frozen_linear` takes it for products in this dtype."""
    if dtype == torch.int8:
        return rounded_weight(weight.float())
    return weight.to(dtype, copy=True)


def frozen_linear(
    x: Tensor, weight: Tensor, bias: Tensor, norm: Tensor | None, eps: float, activation: str, dtype: torch.dtype
) -> Tensor:
    """Return activation(linear(layer_norm(x))), with the product in `dtype`.

    `weight` comes from `pack`. `norm` [2, M] holds the layer norm's weight and bias, or is None for no layer norm.
    """
    if norm is not None:
        x = F.layer_norm(x.to(norm.dtype), x.shape[-1:], norm[0], norm[1], eps)
    x = rounded_input(x.float()) if dtype == torch.int8 else x.to(dtype)
    return ACTIVATIONS[activation](F.linear(x, weight, bias.to(x.dtype)))


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return multi-head attention [N, T, M] without a mask, from the queries, keys and values [N, T, 3·M]."""
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # each [N, heads, T, M / heads]
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
