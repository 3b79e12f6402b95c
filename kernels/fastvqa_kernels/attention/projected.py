"""UpDn's whole attention, including the linear layer that makes its keys. On a CPU that is one operator."""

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
    images, regions, width = values.shape
    rows, hidden = query.shape
    pooled = query.new_empty(rows, width, dtype=args.dtype)
    weights = query.new_empty(rows, regions, dtype=torch.float32)
    keys = pooled.new_empty(images, regions, hidden)
    return pooled, weights, keys


@operator(_fake_outputs)
def _project_and_attend(values: Tensor, query: Tensor, args: ProjectedArgs) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pooled values [B, D], the attention weights [B, K] and the keys [U, K, H].

    A key that no question reads may be left at 0.
    """
    return cpu.project(values, query, args)


def _fake_gradients(grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, ...]:
    hidden = query.shape[1]
    d_query = weights.new_empty(query.shape)
    d_weight = weights.new_empty(hidden, values.shape[2])
    d_bias = weights.new_empty(hidden)
    return d_query, d_weight, d_bias


@operator(_fake_gradients)
def _project_and_attend_backward(
    grad_output: Tensor, values: Tensor, query: Tensor, weights: Tensor, keys: Tensor, args: ProjectedArgs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the query, and of the weight and the bias that make the keys."""
    return cpu.project_backward(grad_output, values, query, weights, keys, args)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    d_query, d_weight, d_bias = _project_and_attend_backward(
        grad_output, saved.values, saved.query, saved.weights, saved.keys, saved.args
    )
    return {"query": d_query, "weight": d_weight, "bias": d_bias}


register_derivatives(
    _project_and_attend,
    _backward,
    reference.projected_attention,
    outputs=("_", "weights", "keys"),
    exact=("values", "scale", "shift"),
)


def projected_attention(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    query: Tensor,
    gain: Tensor,
    count: Tensor,
    image: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """Make keys from each image's regions with a linear layer, and pool the regions by attention.

    It is `region_attention(linear(x, weight, bias), x, relu(query)·gain, count, image)` for x = values·scale + shift.

    Args:
        values: The features of U images, each with K regions, [U, K, D]. They may be in float16, whatever the dtype of
            the result.
        weight: The weight of the layer that makes the keys, [H, D].
        bias: That layer's bias, [H], or None.
        query: One vector for each of B questions, before its ReLU, [B, H].
        gain: What each unit counts for in a region's logit, [H].
        count: Each image's number of real regions, from 1 to K, [U].
        image: The image that each question asks about, [B].
        scale: Multiplies the values, [D]. It is given together with `shift`.
        shift: Is added to the scaled values, [D].
        dropout: As for `region_attention`.
        seed: As for `region_attention`.

    Returns:
        The pooled x, [B, D], in autocast's dtype, or without autocast in the weight's.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype.
        ValueError: If a shape is wrong or empty, `scale` or `shift` is given alone, or `dropout` is out of range.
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
    questions_lack_images = images == 0 and query.shape[0] > 0
    if 0 in (hidden, width, regions) or questions_lack_images:
        raise ValueError(f"values and weight must not be empty, got {list(values.shape)} and {list(weight.shape)}")

    device = device_type(values)
    out_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    rectified = query.relu()
    scaled_query = rectified * gain
    backend = choose_backend(weight, values, bias, scaled_query, scale, shift, count, image)

    # The single operator gives the values no gradient, and an exported program may later be asked for that one.
    if backend == "cpu" and not wants_gradient(values, scale, shift) and not torch.compiler.is_exporting():
        key_dtype = product_dtype(weight)
        library_is_faster = key_dtype == torch.bfloat16 and cpu_has_amx()
        if not library_is_faster:
            attention = checked_args(values, scaled_query, count, image, dropout, seed, backend)
            args = ProjectedArgs(weight, bias, rectified.bool(), scale, shift, key_dtype, *attention)
            pooled, _, _ = _project_and_attend(values, scaled_query, args)
            return pooled.to(dtype=out_dtype)

    x = reference.standardised(values, scale, shift).to(out_dtype)
    return region_attention(linear(x, weight, bias), x, scaled_query, count, image, dropout=dropout, seed=seed)
