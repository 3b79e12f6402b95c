"""Region attention on the C++ kernels."""

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu, readable
from .._core.products import matmul
from .arguments import AttentionArgs, ProjectedArgs

SHARED_FROM = 2  # questions to an image, which then read so many of its keys that one large product is faster
REGIONS_AT_ONCE = 1536  # whose keys' gradient is made and used while it is in the cache


def _readable(tensor: Tensor) -> Tensor:
    return readable(tensor).contiguous()


def _float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _questions(query: Tensor, args: AttentionArgs | ProjectedArgs) -> tuple:
    return _float(query), args.counts, args.image, args.dropout, 0 if args.seed is None else int(args.seed)


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    pooled = readable(values.new_empty(len(query), values.shape[2]))
    weights = query.new_empty(len(query), keys.shape[1], dtype=torch.float32)
    cpu.attend.default(_readable(keys), values.contiguous(), None, None, *_questions(query, args), weights, pooled)
    return pooled.to(values.dtype), weights


def backward(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs: tuple = _readable(keys), values.contiguous(), None, None, *_questions(query, args)
    d_keys, d_query = empty(keys, keys.shape, inputs[0].dtype), weights.new_empty(query.shape)
    cpu.attend.default(*inputs, weights, _readable(grad_output), d_keys=d_keys, d_query=d_query)
    d_values = weights.new_zeros(values.shape if need_values else 0)
    if need_values:
        d_values.index_add_(0, args.image, weights[:, :, None] * grad_output[:, None])
    return d_keys.to(keys.dtype), d_values.to(values.dtype), d_query.to(query.dtype)


def project(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    (images, regions, width), (rows, hidden), values = values.shape, query.shape, values.contiguous()
    pooled, weights = query.new_empty(rows, width, dtype=args.dtype), query.new_empty(rows, regions, dtype=torch.float)
    inputs = values, _float(args.scale), _float(args.shift), *_questions(query * args.active, args), weights, pooled
    weight = args.weight.to(args.dtype).contiguous()
    if rows >= SHARED_FROM * images and args.scale is None:
        x = values if values.dtype == args.dtype else empty(values, values.shape, args.dtype).copy_(values)
        bias = None if args.bias is None else args.bias.to(args.dtype)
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
    inputs = keys, values, *standardising, *_questions(query * args.active, args), weights, _readable(grad_output)
    room, d_query = weights.new_empty(min(at_once, images), regions, hidden), weights.new_empty(query.shape)
    d_weight, d_bias = weights.new_zeros(args.weight.shape), weights.new_zeros(hidden)
    for first in range(0, images, at_once):
        block = values[first : first + at_once].flatten(0, 1)
        d_keys = room[: images - first]
        cpu.attend.default(*inputs, d_keys=d_keys, d_query=d_query, first_image=first)
        cpu.add_key_gradient.default(d_keys.view(-1, hidden), block, *standardising, d_weight)
        d_bias += d_keys.sum((0, 1))
    return d_query.mul_(args.active), d_weight, d_bias
