"""Region attention on the C++ kernel, which reads float32 and bfloat16."""

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu, readable
from .arguments import AttentionArgs


def _readable(tensor: Tensor) -> Tensor:
    return readable(tensor).contiguous()


def _inputs(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple:
    seed = 0 if args.seed is None else int(args.seed)
    return keys, values, query.float().contiguous(), args.counts, args.image, args.dropout, seed


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    dtype, keys, values = values.dtype, _readable(keys), _readable(values)
    pooled = values.new_empty(len(query), values.shape[2])
    weights = query.new_empty(len(query), keys.shape[1], dtype=torch.float32)
    cpu.attend.default(*_inputs(keys, values, query, args), weights, pooled, None, None)
    return pooled.to(dtype), weights


def backward(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = _inputs(_readable(keys), _readable(values), query, args)
    d_keys, d_query = empty(inputs[0], keys.shape), weights.new_empty(query.shape)
    cpu.attend.default(*inputs, weights, _readable(grad_output), d_keys, d_query)
    d_values = weights.new_zeros(values.shape if need_values else 0)
    if need_values:
        d_values.index_add_(0, args.image, weights[:, :, None] * grad_output[:, None])
    return d_keys.to(keys.dtype), d_values.to(values.dtype), d_query.to(query.dtype)
