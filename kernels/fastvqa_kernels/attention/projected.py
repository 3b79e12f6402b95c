"""UpDn's whole attention, with the layer that makes its keys. On a CPU that is one operator."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_shape, wants_gradient
from .._core.backends import choose_backend, device_type
from .._core.products import cpu_has_amx, linear, product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import cpu, reference
from .arguments import ProjectedArgs
from .op import checked_args, region_attention


def _fake_outputs(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    (images, regions, width), (rows, hidden) = values.shape, query.shape
    pooled, weights = query.new_empty(rows, width, dtype=args.dtype), query.new_empty(rows, regions, dtype=torch.float)
    return pooled, weights, pooled.new_empty(images, regions, hidden)


@operator(_fake_outputs)
def _project_and_attend(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    """The result [B, D], the softmax's weights [B, K], and the keys, which may be 0 where no question reads them."""
    return cpu.project(values, query, args)


def _fake_gradients(grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, ...]:
    hidden = query.shape[1]
    return weights.new_empty(query.shape), weights.new_empty(hidden, values.shape[2]), weights.new_empty(hidden)


@operator(_fake_gradients)
def _project_and_attend_backward(
    grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, keys: Tensor, args: ProjectedArgs
) -> tuple[Tensor, Tensor, Tensor]:
    return cpu.project_backward(grad_output, values, query, weights, keys, args)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inputs = saved.values, saved.query, saved.weights, saved.keys, saved.args
    return dict(zip(("query", "weight", "bias"), _project_and_attend_backward(grad_output, *inputs), strict=True))


register_derivatives(
    _project_and_attend,
    _backward,
    reference.projected_attention,
    outputs=("_", "weights", "keys"),
    exact=("values", "scale", "shift"),
)


def projected_attention(
    values: Tensor,  # [U, K, D]
    weight: Tensor,  # [H, D]
    bias: Tensor | None,  # [H]
    query: Tensor,  # [B, H]
    gain: Tensor,  # [H]
    count: Tensor,  # [U]
    image: Tensor,  # [B]
    *,
    scale: Tensor | None = None,  # [D]
    shift: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """region_attention(linear(x, weight, bias), x, relu(query)·gain, count, image), for x = values·scale + shift.

    The result has autocast's dtype, or else the weight's. `values` may be in float16 whatever that is.
    """
    check_shape("values", values, "U", "K", "D")
    images, regions, width = values.shape
    check_shape("weight", weight, "H", width)
    hidden = weight.shape[0]
    check_shape("bias", bias, hidden)
    check_shape("query", query, "B", hidden)
    check_shape("gain", gain, hidden)
    if (scale is None) != (shift is None):
        raise ValueError("scale and shift must be given together")
    if scale is not None:
        check_shape("scale", scale, width)
        check_shape("shift", shift, width)
    if 0 in (hidden, width, regions) or (query.shape[0] and not images):
        raise ValueError(f"values and weight must not be empty, got {list(values.shape)} and {list(weight.shape)}")
    device = device_type(values)
    positive = query.relu()
    scaled = positive * gain
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    backend = choose_backend(weight, values, bias, scaled, scale, shift, count, image)
    if backend == "cpu" and not wants_gradient(values, scale, shift):
        products = product_dtype(weight)
        # An exported program may later be asked for the values' gradient.
        if not torch.compiler.is_exporting() and not (products == torch.bfloat16 and cpu_has_amx()):
            attention = checked_args(values, scaled, count, image, dropout, seed, backend)
            args = ProjectedArgs(weight, bias, positive.bool(), scale, shift, products, *attention)
            return _project_and_attend(values, scaled, args)[0].to(dtype=dtype)
    x = reference.standardised(values, scale, shift).to(dtype)
    return region_attention(linear(x, weight, bias), x, scaled, count, image, dropout=dropout, seed=seed)
