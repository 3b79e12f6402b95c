"""Attention over an image's regions, with no [B, K, H] intermediate."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_index, check_shape
from .._core.backends import backend_module, choose_backend
from .._core.noise import checked_dropout, draw_seed
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import AttentionArgs


def _fake_result(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    rows = query.shape[0]
    return values.new_empty(rows, values.shape[2]), query.new_empty(rows, keys.shape[1], dtype=torch.float32)


@operator(_fake_result)
def _attend(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    """The result [B, D] and the softmax's weights [B, K]."""
    return backend_module("attention", args.backend).forward(keys, values, query, args)


def _fake_gradients(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    d_values = values.new_empty(values.shape if need_values else 0)
    return keys.new_empty(keys.shape), d_values, query.new_empty(query.shape)


@operator(_fake_gradients)
def _attend_backward(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    backward = backend_module("attention", args.backend).backward
    return backward(grad_output, keys, values, query, weights, need_values, args)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    d_keys, d_values, d_query = _attend_backward(
        grad_output, saved.keys, saved.values, saved.query, saved.weights, "values" in saved.needs, saved.args
    )
    return {"keys": d_keys, "values": d_values, "query": d_query}


register_derivatives(_attend, _backward, reference.region_attention, outputs=("_", "weights"))


def region_attention(
    keys: Tensor,  # [U, K, H]
    values: Tensor,  # [U, K, D]
    query: Tensor,  # [B, H]
    count: Tensor,  # [U]: each image's real regions, at least 1; the rest are zero padding
    image: Tensor,  # [B]: each question's image
    *,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
) -> Tensor:
    """Σₖ softmaxₖ(Σₕ dropout(relu(keys)·query))·values over each question's image, [B, D].

    What is dropped depends on the seed, the question's row, the region and the unit, and is the same on every back end.
    """
    check_shape("keys", keys, "U", "K", "H")
    images, regions, hidden = keys.shape
    check_shape("values", values, images, regions, "D")
    check_shape("query", query, "B", hidden)
    if 0 in (regions, hidden, values.shape[2]) or (query.shape[0] and not images):
        raise ValueError(f"keys and values must not be empty, got {list(keys.shape)} and {list(values.shape)}")
    args = checked_args(values, query, count, image, dropout, seed, choose_backend(keys, values, query, count, image))
    if args.backend == "reference":
        return reference.region_attention(keys, values, query, args)
    return _attend(keys, values, query, args)[0]


def checked_args(
    values: Tensor, query: Tensor, count: Tensor, image: Tensor, dropout: float, seed: int | Tensor | None, backend: str
) -> AttentionArgs:
    """Check the indices and the dropout, and draw a seed if one is needed."""
    count, image, dropout = as_index("count", count), as_index("image", image), checked_dropout(dropout)
    if count.shape != (values.shape[0],):
        raise ValueError(f"count must have shape [{values.shape[0]}], got {list(count.shape)}")
    if image.shape != (query.shape[0],):
        raise ValueError(f"image must have shape [{query.shape[0]}], got {list(image.shape)}")
    if dropout == 0:
        seed = None
    elif isinstance(seed, Tensor):
        seed = as_index("seed", seed).to(values.device).reshape(())
    else:
        seed = draw_seed(values.device) if seed is None else image.new_full((), seed)
    return AttentionArgs(count, image, seed, dropout, backend)
