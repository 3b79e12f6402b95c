"""A transformer's layers for inference. A block is four `FrozenLinear` layers and one `self_attention`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core import shortcut
from .._core.arguments import check_constant, check_shape, wants_gradient
from .._core.backends import fused_on_cpu
from .._core.products import library_has_matrix_unit, native_dtype, prefers_own_products, without_autocast
from .._core.registration import Operator
from . import cpu, reference

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


def _fake_linear(x: Tensor, packed: Tensor, bias: Tensor, *others: Any) -> Tensor:
    out_dtype = others[-1]
    return x.new_empty(x.shape[0], bias.shape[0], dtype=out_dtype)


def _fake_attention(qkv: Tensor, heads: int) -> Tensor:
    sequences, tokens, columns = qkv.shape
    return qkv.new_empty(sequences, tokens, columns // 3)


_frozen_linear = Operator(cpu.frozen_linear, _fake_linear)
_self_attention = Operator(cpu.self_attention, _fake_attention)


class FrozenLinear:
    """A linear layer for inference, which computes residual + activation(linear(norm(x))). It has no gradient.

    It packs a copy of the weights once, and stays on the device and the back end that it was made with. It is not for
    saving: keep the weights.

    Args:
        weight: The layer's weight, [C, M].
        bias: Its bias, [C].
        dtype: The dtype of the product, whatever autocast says: float32, bfloat16, float16 or int8. With int8, each
            row of x and of the weight is rotated and rounded to 8 bits. A processor without the half precision
            multiplies in float32.
        norm: A layer norm over the M features, which is applied to x first.
        activation: "identity", "gelu", "gelu_tanh" or "quick_gelu".

    Raises:
        TypeError: If `dtype` is none of the four.
        ValueError: If a shape is wrong or empty, the activation is unknown, or `norm` does not fit the weight.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        norm: nn.LayerNorm | None = None,
        activation: str = "identity",
    ) -> None:
        _check_layer(weight, bias, dtype, norm, activation)
        self.out_features, self.in_features = weight.shape
        self.dtype = dtype
        self.activation = activation
        self.eps = 0.0
        self._product_dtype = native_dtype(dtype, weight)
        self._out_dtype = torch.bfloat16 if dtype == torch.int8 else dtype
        self._bias = _float_copy(bias, 0, self.out_features, weight.device)
        self._norm = None  # [2, M]: the layer norm's weight and bias
        if norm is not None:
            norm_weight = _float_copy(norm.weight, 1, self.in_features, weight.device)
            norm_bias = _float_copy(norm.bias, 0, self.in_features, weight.device)
            self._norm = torch.stack([norm_weight, norm_bias])
            self.eps = norm.eps

        # The weight's own dtype must not decide the back end, so an empty float32 tensor stands in for it.
        self._is_fused = cpu.suits(weight.new_empty(0, dtype=torch.float32), self._product_dtype)
        pack = cpu.pack if self._is_fused else reference.pack
        with without_autocast(weight):
            self._weight = pack(weight.detach(), self._product_dtype)

        self._small_layer = None  # the layer's part of the arguments of `small_frozen_linear`, if that may serve it
        if self._is_fused and dtype == torch.float32:
            activation_code = cpu.ACTIVATION_CODES[activation]
            self._small_layer = self.in_features, self._weight, self._bias, self._norm, self.eps, activation_code

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: The input, [..., M].
            residual: What is added after the activation, [..., C].

        Returns:
            The output, [..., C]. It has the residual's dtype, or without one the layer's, which for int8 is bfloat16.

        Raises:
            ValueError: If a tensor has the wrong shape, is on another device, or requires a gradient.
        """
        # A small eager call goes straight to C++, which returns None for whatever it does not take.
        if self._small_layer:
            small_linear = shortcut.small_operator("small_frozen_linear", x, residual)
            if small_linear and not wants_gradient(x, residual):
                out = small_linear(x, residual, *self._small_layer)
                if out is not None:
                    return out

        leading = x.shape[:-1]
        check_shape("x", x, *leading, self.in_features)
        check_shape("residual", residual, *leading, self.out_features)
        for name, tensor in (("x", x), ("residual", residual)):
            check_constant(name, tensor)
            if tensor is not None and tensor.device != self._weight.device:
                raise ValueError(f"{name} is on {tensor.device}, and the layer was made on {self._weight.device}")
        out_dtype = self._out_dtype if residual is None else residual.dtype
        layer = self._weight, self._bias, self._norm, self.eps, self.activation, self._product_dtype

        if not self._is_fused:
            with without_autocast(x):
                out = reference.frozen_linear(x, *layer)
            if residual is not None:
                out = residual + out
            return out.to(out_dtype)

        if x.dtype == torch.float64:
            x = x.float()
        if len(leading) == 1:
            return _frozen_linear(x, *layer, residual, out_dtype)
        residual_rows = None if residual is None else residual.reshape(-1, self.out_features)
        out = _frozen_linear(x.reshape(-1, self.in_features), *layer, residual_rows, out_dtype)
        return out.view(*leading, self.out_features)


def _check_layer(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, norm: nn.LayerNorm | None, activation: str
) -> None:
    check_shape("weight", weight, "C", "M")
    out_features, in_features = weight.shape
    check_shape("bias", bias, out_features)
    if not weight.numel():
        raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
    if dtype not in _DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, got {dtype}")
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}, got {activation!r}")
    if norm is not None and (not isinstance(norm, nn.LayerNorm) or norm.normalized_shape != (in_features,)):
        raise ValueError(f"norm must be an nn.LayerNorm over {in_features} features, got {norm}")


def _float_copy(values: Tensor | None, default: float, size: int, device: torch.device) -> Tensor:
    """Return a float32 copy of a vector, or a vector that is all `default` if there is none."""
    out = torch.full((size,), default, dtype=torch.float32, device=device)
    if values is not None:
        out.copy_(values.detach())
    return out


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Compute multi-head self-attention, with no mask and no gradient.

    Args:
        qkv: The queries, keys and values of N sequences of T tokens, side by side: [N, T, 3·M].
        heads: The number of heads, which must divide M.

    Returns:
        The heads' outputs side by side, [N, T, M], in the dtype of `qkv`.

    Raises:
        ValueError: If the shape is wrong, or `qkv` requires a gradient.
    """
    check_shape("qkv", qkv, "N", "T", "3·M")
    check_constant("qkv", qkv)
    width = qkv.shape[2]
    if heads < 1 or width == 0 or width % (3 * heads) != 0:
        raise ValueError(f"qkv's width must be a positive multiple of 3 × heads, got {width} and {heads} heads")
    dtype = native_dtype(qkv.dtype, qkv)
    if cpu.suits(qkv, dtype):
        return _self_attention(qkv, heads)
    with without_autocast(qkv):
        return reference.self_attention(qkv.to(dtype), heads).to(qkv.dtype)


def cpu_prefers_int8() -> bool:
    """Return whether `FrozenLinear` is faster in int8 on this processor than in any other dtype."""
    if not fused_on_cpu(torch.empty(0, device="cpu")) or library_has_matrix_unit(torch.bfloat16):
        return False
    return prefers_own_products(torch.int8)
