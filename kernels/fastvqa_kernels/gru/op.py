"""The GRU along the batch's prefix tree, on the C++ kernels.

The input product runs once per distinct word, and the hidden product once per distinct prefix that
some question continues. Buffers have room for a batch that shares nothing, so shapes are static.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import as_index, check_shape
from .._core.backends import fused_on_cpu
from .._core.memory import empty
from .._core.native import cpu
from .._core.products import matmul, product_dtype
from .._core.registration import Gradients, Saved, differentiate, operator
from . import reference

ROW_STEP = 16  # oneDNN generates code for each new shape, so row counts are rounded up to few of them


class Tree(NamedTuple):
    levels: list[tuple[Tensor, slice]]  # each level's edges, and the nodes that they leave
    last: Tensor  # each question's node
    used: Tensor  # the distinct words
    parents: int
    nodes: int


def _tree(words: Tensor, vocabulary: int) -> Tree:
    rows, length = words.shape
    edges, starts = words.new_empty(rows * length, 3), words.new_empty(length + 1, 2)
    last, used = words.new_empty(rows), words.new_empty(rows * length)
    distinct = cpu.prefix_tree.default(words, vocabulary, edges, starts, last, used)
    bounds = starts.tolist()
    levels = [(edges[a[0] : b[0]], slice(a[1], b[1])) for a, b in pairwise(bounds) if b[0] > a[0]]
    return Tree(levels, last, used[:distinct], bounds[-1][1], bounds[-1][0] + 1)


def _padded(rows: Tensor, dtype: torch.dtype, step: int = ROW_STEP) -> Tensor:
    out = rows.new_empty(-(-len(rows) // step) * step, rows.shape[1], dtype=dtype)
    out[: len(rows)], out[len(rows) :] = rows, 0
    return out


def _times(rows: Tensor, weight: Tensor) -> Tensor:
    return matmul(_padded(rows, weight.dtype), weight)[: len(rows)]


def _outer(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return matmul(_padded(left, dtype, 4 * ROW_STEP).T, _padded(right, dtype, 4 * ROW_STEP)).float()


def _new_states(words: Tensor, embedding: Tensor, weight_ih: Tensor, weight_hh: Tensor, *_: Any) -> tuple[Tensor, ...]:
    room, hidden = words.numel() + 1, weight_hh.shape[1]
    shapes = (words.shape[0], hidden), (room, hidden), (room, 3 * hidden), (room, 3 * hidden)
    return tuple(empty(embedding, shape) for shape in shapes)


@operator(_new_states)
def _prefix_gru(
    words: Tensor, embedding: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    tree, weight_hh = _tree(words, len(embedding)), weight_hh.to(dtype)
    out, state, from_word, from_state = _new_states(words, embedding, weight_ih, weight_hh)
    torch.add(_times(embedding[tree.used], weight_ih.to(dtype).T), bias_ih, out=from_word[: len(tree.used)])
    state[0], from_state[0] = 0, bias_hh
    for edges, parents in tree.levels:
        if parents.start:
            torch.add(_times(state[parents], weight_hh.T), bias_hh, out=from_state[parents])
        cpu.gru_cells.default(edges, from_word, from_state, state, None, None, None)
    return torch.index_select(state, 0, tree.last, out=out), state, from_word, from_state


def _fake_gradients(
    grad_output: Tensor, words: Tensor, embedding: Tensor, weight_ih: Tensor, weight_hh: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    shapes = embedding.shape, weight_ih.shape, weight_hh.shape, weight_hh.shape[:1], weight_hh.shape[:1]
    return tuple(embedding.new_empty(shape) for shape in shapes)


@operator(_fake_gradients)
def _prefix_gru_backward(
    grad_output: Tensor, words: Tensor, embedding: Tensor, weight_ih: Tensor, weight_hh: Tensor, state: Tensor,
    from_word: Tensor, from_state: Tensor, dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    tree, weight_hh = _tree(words, len(embedding)), weight_hh.to(dtype)
    forward = from_word[: len(tree.used)], from_state[: tree.parents], state[: tree.nodes]
    d_from_word, d_from_state, d_state = (torch.zeros_like(tensor) for tensor in forward)
    d_state.index_add_(0, tree.last, grad_output)
    for edges, parents in reversed(tree.levels):
        cpu.gru_cells.default(edges, *forward, d_from_word, d_from_state, d_state)
        if parents.start:
            d_state[parents].add_(_times(d_from_state[parents], weight_hh))
    d_embedding = embedding.new_zeros(embedding.shape)
    d_embedding[tree.used] = _times(d_from_word, weight_ih.to(dtype)).float()
    d_weight_ih = _outer(d_from_word, embedding[tree.used], dtype)
    d_weight_hh = _outer(d_from_state, state[: tree.parents], dtype)
    return d_embedding, d_weight_ih, d_weight_hh, d_from_word.sum(0), d_from_state.sum(0)


def _backward(saved: Saved, grad_output: Tensor) -> Gradients:
    inputs = saved.words, saved.embedding, saved.weight_ih, saved.weight_hh
    gradients = _prefix_gru_backward(grad_output, *inputs, saved.state, saved.from_word, saved.from_state, saved.dtype)
    return dict(zip(("embedding", "weight_ih", "weight_hh", "bias_ih", "bias_hh"), gradients, strict=True))


differentiate(
    _prefix_gru,
    _backward,
    lambda *arguments: reference.last_state(*arguments[:-1]),
    outputs=("_", "state", "from_word", "from_state"),
)


def prefix_gru(
    words: Tensor,  # [B, T]; a sequence ends at its first 0
    embedding: Tensor,  # [V, E]
    weight_ih: Tensor,  # the four parameters of nn.GRUCell
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
) -> Tensor:
    """The GRU's state after each sequence's last word, [B, H]."""
    check_shape("embedding", embedding, "V", "E")
    check_shape("weight_hh", weight_hh, 3 * weight_hh.shape[-1], "H")
    check_shape("weight_ih", weight_ih, weight_hh.shape[0], embedding.shape[1])
    check_shape("bias_ih", bias_ih, weight_hh.shape[0])
    check_shape("bias_hh", bias_hh, weight_hh.shape[0])
    words, parameters = as_index("words", words), (embedding, weight_ih, weight_hh, bias_ih, bias_hh)
    if words.dim() != 2:
        raise ValueError(f"words must have shape [B, T], got {list(words.shape)}")
    if all(tensor.dtype == torch.float32 for tensor in parameters) and fused_on_cpu(embedding):
        return _prefix_gru(words, *parameters, product_dtype(embedding))[0]
    return reference.last_state(words, *parameters)
