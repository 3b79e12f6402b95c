"""Attention over an image's regions on the C++ kernels. arguments.py names the sizes.

One binding, `cpu.attend`, serves every pass. Given a projection, it first makes the keys. Given `d_keys` and `d_query`,
it is the backward pass, and takes the upstream gradient in the place of its result. Its arguments are positional,
since keywords take longer to bind.
"""

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu, widen_float16
from .._core.products import matmul
from .arguments import AttentionArgs, ProjectedArgs

# From this many questions to an image, they read so many of its keys that one large product makes those faster.
SHARED_FROM = 2
# The keys' gradient is made for about this many regions at a time, and used while it is in the cache.
REGIONS_AT_ONCE = 1536

_NO_STANDARDISING = None, None  # scale and shift
_NO_PROJECTION = None, None, None  # weight, bias and active


def _contiguous_input(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous, and in a dtype that the kernels read."""
    return widen_float16(tensor).contiguous()


def _contiguous_float(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def _questions(query: Tensor, args: AttentionArgs | ProjectedArgs) -> tuple:
    """Return the arguments of `cpu.attend` that describe the questions: query, count, image, dropout and seed."""
    seed = 0 if args.seed is None else int(args.seed)
    return _contiguous_float(query), args.counts, args.image, args.dropout, seed


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    """Return the pooled values [B, D] and the attention weights [B, K]."""
    rows = query.shape[0]
    pooled = widen_float16(values.new_empty(rows, values.shape[2]))
    weights = query.new_empty(rows, keys.shape[1], dtype=torch.float32)
    cpu.attend.default(
        _contiguous_input(keys),
        values.contiguous(), *_NO_STANDARDISING,
        *_questions(query, args),
        weights, pooled,  # written
    )  # fmt: skip
    return pooled.type_as(values), weights


def backward(
    grad_output: Tensor,
    keys: Tensor,
    values: Tensor,
    query: Tensor,
    weights: Tensor,
    need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the keys, the values and the query. That of the values is empty unless `need_values`."""
    kernel_keys = _contiguous_input(keys)
    d_keys = empty(keys, keys.shape, kernel_keys.dtype)
    d_query = weights.new_empty(size=query.shape)
    cpu.attend.default(
        kernel_keys,
        values.contiguous(), *_NO_STANDARDISING,
        *_questions(query, args),
        weights, _contiguous_input(grad_output),
        *_NO_PROJECTION,
        d_keys, d_query,  # written
    )  # fmt: skip
    if need_values:
        d_values = weights.new_zeros(size=values.shape)
        d_values.index_add_(0, args.image, weights[:, :, None] * grad_output[:, None])
    else:
        d_values = weights.new_zeros(size=(0,))
    return d_keys.type_as(keys), d_values.type_as(values), d_query.type_as(query)


def project(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    """Make the keys from the values, and attend. Return the pooled values, the attention weights and the keys."""
    images, regions, width = values.shape
    rows, hidden = query.shape
    values = values.contiguous()
    weight = args.weight.to(dtype=args.dtype).contiguous()
    pooled = query.new_empty(rows, width, dtype=args.dtype)
    weights = query.new_empty(rows, regions, dtype=torch.float32)

    projection: tuple
    if rows >= SHARED_FROM * images and args.scale is None:  # one product makes all the keys
        x = values
        if values.dtype != args.dtype:
            x = empty(values, values.shape, args.dtype).copy_(values)
        bias = None if args.bias is None else args.bias.to(dtype=args.dtype)
        keys = matmul(x.flatten(0, 1), weight.T, bias).view(images, regions, hidden)
        projection = ()
    else:  # the kernel makes only those that a question reads
        keys = empty(pooled, (images, regions, hidden))
        projection = weight, _contiguous_float(args.bias), args.active.contiguous()
    cpu.attend.default(
        keys,
        values, _contiguous_float(args.scale), _contiguous_float(args.shift),
        *_questions(query, args),
        weights, pooled,  # written
        *projection,
    )  # fmt: skip
    return pooled, weights, keys


def project_backward(
    grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, keys: Tensor, args: ProjectedArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, and of the weight and the bias that make the keys, in float32."""
    images, regions, hidden = keys.shape
    values = values.contiguous()
    scale = _contiguous_float(args.scale)
    shift = _contiguous_float(args.shift)
    questions = _questions(query, args)
    grad_output = _contiguous_input(grad_output)
    images_at_once = max(REGIONS_AT_ONCE // regions, 1)

    d_keys = weights.new_empty(min(images_at_once, images), regions, hidden)  # of one chunk of images
    d_query = weights.new_empty(size=query.shape)
    d_weight = weights.new_zeros(size=args.weight.shape)
    d_bias = weights.new_zeros(hidden)
    for first_image in range(0, images, images_at_once):
        chunk = values
        if images > images_at_once:
            chunk = values[first_image : first_image + images_at_once]
        if chunk.shape[0] < d_keys.shape[0]:  # the last chunk
            d_keys = d_keys[: chunk.shape[0]]
        cpu.attend.default(
            keys,
            values, scale, shift,
            *questions,
            weights, grad_output,
            *_NO_PROJECTION,
            d_keys, d_query, first_image,  # written for this chunk's images and their questions
        )  # fmt: skip
        d_key_rows = d_keys.flatten(0, 1)
        cpu.add_key_gradient.default(d_key_rows, chunk.flatten(0, 1), scale, shift, d_weight)
        d_bias += d_key_rows.sum(0)
    return d_query.mul_(args.active), d_weight, d_bias
