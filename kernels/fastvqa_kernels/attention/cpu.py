"""Region attention on the C++ kernels."""

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu, widen_float16
from .._core.products import matmul
from .arguments import AttentionArgs, ProjectedArgs

SHARED_FROM = 2  # questions to an image, which then read so many of its keys that one large product is faster
REGIONS_AT_ONCE = 1536  # whose keys' gradient is made and used while it is in the cache


def _readable(tensor: Tensor) -> Tensor:
    return widen_float16(tensor).contiguous()


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _questions(query: Tensor, args: AttentionArgs | ProjectedArgs) -> tuple:
    return _float(query), args.counts, args.image, args.dropout, 0 if args.seed is None else int(args.seed)


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    rows = query.shape[0]
    pooled = widen_float16(values.new_empty(rows, values.shape[2]))
    weights = query.new_empty(rows, keys.shape[1], dtype=torch.float32)
    cpu.attend.default(_readable(keys), values.contiguous(), None, None, *_questions(query, args), weights, pooled)
    return pooled.type_as(values), weights


def backward(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs: tuple = _readable(keys), values.contiguous(), None, None, *_questions(query, args)
    d_keys = empty(keys, keys.shape, inputs[0].dtype)
    d_query = weights.new_empty(size=query.shape)
    cpu.attend.default(*inputs, weights, _readable(grad_output), None, None, None, d_keys, d_query)
    d_values = weights.new_zeros(size=values.shape if need_values else (0,))
    if need_values:
        d_values.index_add_(0, args.image, weights[:, :, None] * grad_output[:, None])
    return d_keys.type_as(keys), d_values.type_as(values), d_query.type_as(query)


def project(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    (images, regions, width), (rows, hidden), values = values.shape, query.shape, values.contiguous()
    pooled, weights = query.new_empty(rows, width, dtype=args.dtype), query.new_empty(rows, regions, dtype=torch.float)
    inputs = values, _float(args.scale), _float(args.shift), *_questions(query, args), weights, pooled
    weight = args.weight.to(dtype=args.dtype).contiguous()
    if rows >= SHARED_FROM * images and args.scale is None:
        x = values if values.dtype == args.dtype else empty(values, values.shape, args.dtype).copy_(values)
        bias = None if args.bias is None else args.bias.to(dtype=args.dtype)
        keys = matmul(x.flatten(0, 1), weight.T, bias).view(images, regions, hidden)
        cpu.attend.default(keys, *inputs)
    else:
        keys = empty(pooled, (images, regions, hidden))
        cpu.attend.default(keys, *inputs, weight, _float(args.bias), args.active.contiguous())
    return pooled, weights, keys


def project_backward(
    grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, keys: Tensor, args: ProjectedArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the weight and the bias, in float32."""
    (images, regions, hidden), values = keys.shape, values.contiguous()
    standardising, at_once = (_float(args.scale), _float(args.shift)), max(REGIONS_AT_ONCE // regions, 1)
    inputs = keys, values, *standardising, *_questions(query, args), weights, _readable(grad_output)
    d_keys = weights.new_empty(min(at_once, images), regions, hidden)
    d_query = weights.new_empty(size=query.shape)
    d_weight = weights.new_zeros(size=args.weight.shape)
    d_bias = weights.new_zeros(hidden)
    for first in range(0, images, at_once):
        block = values if images <= at_once else values[first : first + at_once]
        if block.shape[0] < d_keys.shape[0]:
            d_keys = d_keys[: block.shape[0]]
        cpu.attend.default(*inputs, None, None, None, d_keys, d_query, first)
        d_regions = d_keys.flatten(0, 1)
        cpu.add_key_gradient.default(d_regions, block.flatten(0, 1), *standardising, d_weight)
        d_bias += d_regions.sum(0)
    return d_query.mul_(args.active), d_weight, d_bias
