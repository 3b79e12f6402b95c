"""Attention of B questions over the K regions of U images, as an operator that makes no [B, K, H] intermediate."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_index, check_shape
from .._core.backends import backend_module, choose_backend
from .._core.noise import checked_dropout, draw_seed
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import AttentionArgs


def _fake_outputs(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    rows = query.shape[0]
    pooled = values.new_empty(rows, values.shape[2])
    weights = query.new_empty(rows, keys.shape[1], dtype=torch.float32)
    return pooled, weights


@operator(_fake_outputs)
def _attend(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    """Return the pooled values [B, D] and the attention weights [B, K]."""
    return backend_module("attention", args.backend).forward(keys, values, query, args)


def _fake_gradients(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_values = values.new_empty(values.shape if need_values else 0)
    return keys.new_empty(keys.shape), d_values, query.new_empty(query.shape)


@operator(_fake_gradients)
def _attend_backward(
    grad_output: Tensor,
    keys: Tensor,
    values: Tensor,
    query: Tensor,
    weights: Tensor,
    need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the keys, the values and the query. That of the values is empty unless `need_values`."""
    kernels = backend_module("attention", args.backend)
    return kernels.backward(grad_output, keys, values, query, weights, need_values, args)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    need_values = "values" in saved.needs
    d_keys, d_values, d_query = _attend_backward(
        grad_output, saved.keys, saved.values, saved.query, saved.weights, need_values, saved.args
    )
    return {"keys": d_keys, "values": d_values, "query": d_query}


register_derivatives(_attend, _backward, reference.region_attention, outputs=("_", "weights"))


def checked_args(
    values: Tensor, query: Tensor, count: Tensor, image: Tensor, dropout: float, seed: int | Tensor | None, backend: str
) -> AttentionArgs:
    """Check the indices' shapes and the dropout, and draw a seed if one is needed."""
    count = as_index("count", count)
    image = as_index("image", image)
    dropout = checked_dropout(dropout)
    if count.shape != (values.shape[0],):
        raise ValueError(f"count must have shape [{values.shape[0]}], got {list(count.shape)}")
    if image.shape != (query.shape[0],):
        raise ValueError(f"image must have shape [{query.shape[0]}], got {list(image.shape)}")
    if dropout == 0:
        seed = None
    elif seed is None:
        seed = draw_seed(values.device)
    elif isinstance(seed, Tensor):
        seed = as_index("seed", seed).to(values.device).reshape(())
    else:
        seed = image.new_full((), seed)
    return AttentionArgs(count, image, seed, dropout, backend)


def region_attention(
    keys: Tensor,
    values: Tensor,
    query: Tensor,
    count: Tensor,
    image: Tensor,
    *,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """Pool the regions of each question's image by attention.

    A region's logit is Σₕ dropout(relu(keys)·query), and the result is Σₖ softmaxₖ(logits)·values. An index that is
    out of range raises an error on a CPU, and fails a device assertion on a GPU.

    Args:
        keys: The keys of U images, each with K regions of H units, [U, K, H].
        values: The regions' features, [U, K, D].
        query: One vector for each of B questions, [B, H].
        count: Each image's number of real regions, from 1 to K, [U]. The regions after them are zero padding.
        image: The image that each question asks about, [B].
        dropout: The probability of dropping each term of a logit, at least 0 and below 1.
        seed: What is dropped depends on this, the question's row, the region and the unit, and is the same on every
            back end. If it is None, one is drawn from torch's generator.

    Returns:
        The pooled values, [B, D], in the dtype of `values`.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype.
        ValueError: If a shape is wrong or empty, or `dropout` is out of range.
    """
    check_shape("keys", keys, "U", "K", "H")
    images, regions, hidden = keys.shape
    check_shape("values", values, images, regions, "D")
    check_shape("query", query, "B", hidden)
    questions_lack_images = images == 0 and query.shape[0] > 0
    if 0 in (regions, hidden, values.shape[2]) or questions_lack_images:
        raise ValueError(f"keys and values must not be empty, got {list(keys.shape)} and {list(values.shape)}")
    backend = choose_backend(keys, values, query, count, image)
    args = checked_args(values, query, count, image, dropout, seed, backend)
    if backend == "reference":
        return reference.region_attention(keys, values, query, args)
    pooled, _ = _attend(keys, values, query, args)
    return pooled
