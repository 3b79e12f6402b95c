"""Region attention on the C++ kernel, which makes no [B, K, H] intermediate."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_index, check_shape, wants_gradient
from .._core.backends import fused_on_cpu
from .._core.memory import empty
from .._core.native import cpu
from .._core.noise import draw_seed
from .._core.registration import Gradients, Saved, differentiate, operator
from . import reference


def _new_result(keys: Tensor, values: Tensor, query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return values.new_empty(query.shape[0], values.shape[2]), query.new_empty(query.shape[0], keys.shape[1])


@operator(_new_result)
def _attend(
    keys: Tensor, values: Tensor, query: Tensor, count: Tensor, image: Tensor, seed: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    pooled, weights = _new_result(keys, values, query)
    inputs = keys.contiguous(), values.contiguous(), query.contiguous(), count, image, dropout, int(seed)
    cpu.attend.default(*inputs, weights, pooled, None, None)
    return pooled, weights


def _new_gradients(keys: Tensor, values: Tensor, query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(keys, keys.shape), query.new_empty(query.shape)


@operator(_new_gradients)
def _attend_backward(
    keys: Tensor, values: Tensor, query: Tensor, count: Tensor, image: Tensor, seed: Tensor, weights: Tensor,
    grad_output: Tensor, dropout: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    d_keys, d_query = _new_gradients(keys, values, query)
    inputs = keys.contiguous(), values.contiguous(), query.contiguous(), count, image, dropout, int(seed)
    cpu.attend.default(*inputs, weights, grad_output.contiguous(), d_keys, d_query)
    return d_keys, d_query


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inputs = saved.keys, saved.values, saved.query, saved.count, saved.image, saved.seed
    d_keys, d_query = _attend_backward(*inputs, saved.weights, grad_output, saved.dropout)
    return {"keys": d_keys, "query": d_query}


differentiate(_attend, _backward, outputs=("_", "weights"))


def region_attention(
    keys: Tensor,  # [U, K, H]
    values: Tensor,  # [U, K, D]
    query: Tensor,  # [B, H]
    count: Tensor,  # [U]: each image's real regions; the rest are zero padding
    image: Tensor,  # [B]: each question's image
    *,
    dropout: float = 0.0,
) -> Tensor:
    """Σₖ softmaxₖ(Σₕ dropout(relu(keys)·query))·values over each question's image, [B, D]."""
    check_shape("keys", keys, "U", "K", "H")
    check_shape("values", values, *keys.shape[:2], "D")
    check_shape("query", query, "B", keys.shape[2])
    count, image = as_index("count", count), as_index("image", image)
    readable = all(tensor.dtype in (torch.float32, torch.bfloat16) for tensor in (keys, values))
    if not (readable and fused_on_cpu(keys)) or wants_gradient(values):
        return reference.region_attention(keys, values, query, count, image, dropout)
    seed = draw_seed(keys.device) if dropout > 0 else image.new_zeros(())
    return _attend(keys, values, query.float(), count, image, seed, float(dropout))[0]
