"""The GRU along the batch's prefix tree, on the C++ kernels.

The input product runs once per distinct word, and the hidden product once per distinct prefix that
some question continues. Buffers have room for a batch that shares nothing, so shapes are static.
States and gates are float32, and the weights stay in the products' dtype.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu
from .._core.products import matmul, suits_onednn
from .arguments import GRUArgs, Workspace
from .reference import assert_capacity

ROW_STEP = 16  # oneDNN generates code for each new shape, so row counts are rounded up to few of them
IN_ONE_CALL = 1 << 25  # multiply-adds of the hidden products, up to which one thread runs every level in float32


class Tree(NamedTuple):
    edges: Tensor  # by level
    starts: Tensor  # of each level's edges, and of the nodes that they leave
    last: Tensor  # each question's node
    used: Tensor  # the distinct words
    parents: int
    nodes: int

    def levels(self) -> list[tuple[Tensor, slice]]:
        bounds = pairwise(self.starts.tolist())
        return [(self.edges[a[0] : b[0]], slice(a[1], b[1])) for a, b in bounds if b[0] > a[0]]


def _tree(words: Tensor, vocabulary: int) -> Tree:
    rows, length = words.shape
    edges, starts = words.new_empty(rows * length, 3), words.new_empty(length + 1, 2)
    last, used = words.new_empty(rows), words.new_empty(rows * length)
    distinct = cpu.prefix_tree.default(words, vocabulary, edges, starts, last, used)
    count, parents = starts.tolist()[-1]
    return Tree(edges[:count], starts, last, used[:distinct], parents, count + 1)


def _padded(rows: Tensor, dtype: torch.dtype, step: int) -> Tensor:
    out = rows.new_empty(-(-len(rows) // step) * step, rows.shape[1], dtype=dtype)
    out[: len(rows)], out[len(rows) :] = rows, 0
    return out


def _times(rows: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 and not suits_onednn(rows, weight.shape[1]):
        return matmul(rows.float(), weight)
    return matmul(_padded(rows, weight.dtype, ROW_STEP), weight)[: len(rows)]


def _outer(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32 and not suits_onednn(left, right.shape[1]):
        return matmul(left.T, right.float())
    return matmul(_padded(left, dtype, 4 * ROW_STEP).T, _padded(right, dtype, 4 * ROW_STEP))


def _all_levels(tree: Tree, args: GRUArgs, *buffers: Tensor | None) -> bool:
    """Runs a small tree in one call, and says whether it did."""
    if is_small := tree.parents * args.weight_hh.numel() <= IN_ONE_CALL:
        weight, bias = args.weight_hh.float().contiguous(), args.bias_hh.float().contiguous()
        cpu.gru_levels.default(tree.starts, weight, bias, tree.edges, *buffers)
    return is_small


def new_workspace(words: Tensor, args: GRUArgs) -> Workspace:
    """Each node's state, each distinct word's product and each parent's product."""
    room, hidden = args.capacity + 1, args.weight_hh.shape[1]
    state, from_word, from_state = (empty(words, (room, n * hidden), torch.float32) for n in (1, 3, 3))
    return state, from_word, from_state


def forward(words: Tensor, args: GRUArgs, out: Tensor, workspace: Workspace) -> None:
    assert_capacity(words, args.capacity)
    state, from_word, from_state = workspace
    tree = _tree(words, len(args.embedding))
    product = _times(args.embedding.index_select(0, tree.used), args.weight_ih.to(args.dtype).T)
    torch.add(product, args.bias_ih.float(), out=from_word[: len(tree.used)])
    state[0] = 0
    if not _all_levels(tree, args, from_word, from_state, state, None, None, None):
        weight_hh, bias_hh = args.weight_hh.to(args.dtype), args.bias_hh.float()
        from_state[0] = bias_hh
        for edges, parents in tree.levels():
            if parents.start:
                torch.add(_times(state[parents], weight_hh.T), bias_hh, out=from_state[parents])
            cpu.gru_cells.default(edges, from_word, from_state, state, None, None, None)
    out.copy_(state.index_select(0, tree.last))


def backward(grad_output: Tensor, words: Tensor, args: GRUArgs, workspace: Workspace) -> tuple[Tensor, ...]:
    state, from_word, from_state = workspace
    embedding, dtype = args.embedding, args.dtype
    tree = _tree(words, len(embedding))
    filled = from_word[: len(tree.used)], from_state[: tree.parents], state[: tree.nodes]
    sizes = [tensor.numel() for tensor in filled]
    zeros = empty(state, sum(sizes)).zero_().split(sizes)  # as one, they are large enough for huge pages
    d_from_word, d_from_state, d_state = (part.view_as(tensor) for part, tensor in zip(zeros, filled, strict=True))
    d_state.index_add_(0, tree.last, grad_output.float())
    if not _all_levels(tree, args, *filled, d_from_word, d_from_state, d_state):
        weight_hh = args.weight_hh.to(dtype)
        for edges, parents in reversed(tree.levels()):
            cpu.gru_cells.default(edges, *filled, d_from_word, d_from_state, d_state)
            if parents.start:
                d_state[parents].add_(_times(d_from_state[parents], weight_hh))
    d_words = _times(d_from_word, args.weight_ih.to(dtype)).to(embedding.dtype)
    d_embedding = embedding.new_zeros(embedding.shape).index_copy_(0, tree.used, d_words)
    d_weight_ih = _outer(d_from_word, embedding.index_select(0, tree.used), dtype)
    d_weight_hh = _outer(d_from_state, state[: tree.parents], dtype)
    gradients = d_embedding, d_weight_ih, d_weight_hh, d_from_word.sum(0), d_from_state.sum(0)
    return tuple(gradient.to(parameter.dtype) for gradient, parameter in zip(gradients, args.parameters, strict=True))
