"""A transformer's layers for inference: two `FrozenLinear` and `self_attention`, then two more, make a block."""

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


def _fake_linear(x: Tensor, packed: Tensor, bias: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape[0], bias.shape[0], dtype=options[-1])


_frozen_linear = Operator(cpu.frozen_linear, _fake_linear)
_self_attention = Operator(cpu.self_attention, lambda qkv, _: qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3))


class FrozenLinear:
    """residual + activation(linear(norm(x))), from a copy of the weights that is packed once. It has no gradient.

    `dtype` is that of the product. With torch.int8, each row of x and of the weight is rotated and rounded to 8 bits.
    The result has the residual's dtype, or without one that of the product, which for int8 is bfloat16.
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
        check_shape("weight", weight, "C", "M")
        self.out_features, self.in_features = weight.shape
        check_shape("bias", bias, self.out_features)
        if not weight.numel():
            raise ValueError(f"weight must not be empty, got shape {list(weight.shape)}")
        if dtype not in _DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, got {dtype}")
        if activation not in reference.ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}, got {activation!r}")
        if norm is not None and (not isinstance(norm, nn.LayerNorm) or norm.normalized_shape != (self.in_features,)):
            raise ValueError(f"norm must be an nn.LayerNorm over {self.in_features} features, got {norm}")
        self.dtype, self.activation, self.eps = dtype, activation, norm.eps if norm else 0.0
        self._product_dtype = native_dtype(dtype, weight)
        self._out_dtype = torch.bfloat16 if dtype == torch.int8 else dtype
        self._fused = cpu.suits(weight.new_empty(0, dtype=torch.float32), self._product_dtype)
        self._bias = _filled(bias, 0, self.out_features, weight.device)
        self._norm = None
        if norm is not None:
            parts = (norm.weight, 1), (norm.bias, 0)
            self._norm = torch.stack([_filled(part, fill, self.in_features, weight.device) for part, fill in parts])
        with without_autocast(weight):
            self._weight = (cpu.pack if self._fused else reference.pack)(weight.detach(), self._product_dtype)
        self._small_layer = None  # as the shortcut takes it
        if self._fused and dtype == torch.float32:
            self._small_layer = self.in_features, self._weight, self._bias, self._norm, self.eps, cpu.CODES[activation]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._small_layer and (small := shortcut.small_operator("small_frozen_linear", x, residual)):
            out = None if wants_gradient(x, residual) else small(x, residual, *self._small_layer)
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
        if self._fused:
            x = x.float() if x.dtype == torch.float64 else x
            if len(leading) == 1:
                return _frozen_linear(x, *layer, residual, out_dtype)
            rows = None if residual is None else residual.reshape(-1, self.out_features)
            out = _frozen_linear(x.reshape(-1, self.in_features), *layer, rows, out_dtype)
            return out.view(*leading, self.out_features)
        with without_autocast(x):
            out = reference.frozen_linear(x, *layer)
        return (out if residual is None else residual + out).to(out_dtype)


def _filled(values: Tensor | None, fill: float, size: int, device: torch.device) -> Tensor:
    out = torch.full((size,), fill, dtype=torch.float32, device=device)
    return out if values is None else out.copy_(values.detach())


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Attention with no mask and no gradient, from the queries, keys and values [N, T, 3·M] to [N, T, M]."""
    check_shape("qkv", qkv, "N", "T", "3·M")
    check_constant("qkv", qkv)
    if heads < 1 or qkv.shape[2] % (3 * heads) or not qkv.shape[2]:
        raise ValueError(f"qkv's width must be a positive multiple of 3 × heads, got {qkv.shape[2]} and {heads} heads")
    dtype = native_dtype(qkv.dtype, qkv)
    if cpu.suits(qkv, dtype):
        return _self_attention(qkv, heads)
    with without_autocast(qkv):
        return reference.self_attention(qkv.to(dtype), heads).to(qkv.dtype)


def cpu_prefers_int8() -> bool:
    """Whether `FrozenLinear` is faster in int8 on this processor than in any other dtype."""
    if not fused_on_cpu(torch.empty(0, device="cpu")) or library_has_matrix_unit(torch.bfloat16):
        return False
    return prefers_own_products(torch.int8)
