"""The GRU along the batch's prefix tree, on the C++ kernels.

Each distinct prefix of the sequences is a node with one state, and node 0 is the empty prefix. An edge adds a word to
a "parent" node. Level t holds the edges of position t. So the input product, `from_word`, runs once for each distinct
word, and the hidden product, `from_state`, once for each parent.

Buffers have room for a batch that shares nothing, so shapes are static. States and gates are float32, and the weights
stay in the products' dtype. The kernels run backward when they are given three gradients in the place of `_FORWARD`.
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

ROW_MULTIPLE = 16  # oneDNN generates code for each new shape, so row counts are rounded up to few of them
IN_ONE_CALL = 1 << 25  # multiply-adds of the hidden products, up to which one thread runs every level in float32
_FORWARD = None, None, None  # no gradients of from_word, from_state and state


class PrefixTree(NamedTuple):
    """A batch's prefix tree. The parents are numbered first, level by level, so each level's are a range of nodes."""

    edges: Tensor  # [nodes − 1, 3], by level: the parent, an index into `distinct_words`, and the child
    level_starts: Tensor  # [T + 1, 2]: each level's first edge and first parent, and then their totals
    last_node: Tensor  # [B]: the node of each whole sequence
    distinct_words: Tensor
    parent_count: int
    node_count: int

    def levels(self) -> list[tuple[Tensor, slice]]:
        """Return the edges and the range of parents of each level that has any."""
        levels = []
        for (first_edge, first_parent), (end_edge, end_parent) in pairwise(self.level_starts.tolist()):
            if end_edge > first_edge:
                levels.append((self.edges[first_edge:end_edge], slice(first_parent, end_parent)))
        return levels


def _prefix_tree(words: Tensor, vocabulary: int) -> PrefixTree:
    """Build the prefix tree of words [B, T], and refuse a word that is not below `vocabulary`."""
    rows, length = words.shape
    edges = words.new_empty(rows * length, 3)
    level_starts = words.new_empty(length + 1, 2)
    last_node = words.new_empty(rows)
    distinct_words = words.new_empty(rows * length)
    word_count = cpu.prefix_tree.default(words, vocabulary, edges, level_starts, last_node, distinct_words)
    edge_count, parent_count = level_starts.tolist()[-1]
    node_count = edge_count + 1
    return PrefixTree(
        edges[:edge_count], level_starts, last_node, distinct_words[:word_count], parent_count, node_count
    )


def _padded(matrix: Tensor, dtype: torch.dtype, multiple: int) -> Tensor:
    """Return a copy of the matrix in this dtype, with rows of zeros added up to a multiple."""
    rows = len(matrix)
    out = matrix.new_empty(rows + -rows % multiple, matrix.shape[1], dtype=dtype)
    out[:rows] = matrix
    out[rows:] = 0
    return out


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """Return rows @ weight in the weight's dtype. For oneDNN, the rows are padded first."""
    if weight.dtype == torch.float32 and not suits_onednn(rows, weight.shape[1]):
        return matmul(rows.float(), weight)
    return matmul(_padded(rows, weight.dtype, ROW_MULTIPLE), weight)[: len(rows)]


def _weight_gradient(d_outputs: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Return d_outputsᵀ @ inputs in this dtype. For oneDNN, the rows of both are padded first."""
    if dtype == torch.float32 and not suits_onednn(d_outputs, inputs.shape[1]):
        return matmul(d_outputs.T, inputs.float())
    return matmul(_padded(d_outputs, dtype, 4 * ROW_MULTIPLE).T, _padded(inputs, dtype, 4 * ROW_MULTIPLE))


def _run_if_small(tree: PrefixTree, args: GRUArgs, *buffers: Tensor | None) -> bool:
    """Run all the levels in one call if the tree is small, and return whether it was.

    `buffers` are from_word, from_state and state, and then their three gradients or `_FORWARD`.
    """
    if tree.parent_count * args.weight_hh.numel() > IN_ONE_CALL:
        return False
    weight = args.weight_hh.float().contiguous()
    bias = args.bias_hh.float().contiguous()
    cpu.gru_levels.default(tree.level_starts, weight, bias, tree.edges, *buffers)
    return True


def new_workspace(words: Tensor, args: GRUArgs) -> Workspace:
    """Allocate each node's state, each distinct word's input product, and each parent's hidden product."""
    max_nodes = args.capacity + 1
    hidden = args.weight_hh.shape[1]
    state = empty(words, (max_nodes, hidden), torch.float32)
    from_word = empty(words, (max_nodes, 3 * hidden), torch.float32)
    from_state = empty(words, (max_nodes, 3 * hidden), torch.float32)
    return state, from_word, from_state


def forward(words: Tensor, args: GRUArgs, out: Tensor, workspace: Workspace) -> None:
    """Fill the workspace, and `out` [B, H] with each sequence's last state."""
    assert_capacity(words, args.capacity)
    state, from_word, from_state = workspace
    tree = _prefix_tree(words, len(args.embedding))
    input_product = _product(args.embedding.index_select(0, tree.distinct_words), args.weight_ih.to(args.dtype).T)
    torch.add(input_product, args.bias_ih.float(), out=from_word[: len(tree.distinct_words)])

    state[0] = 0
    if not _run_if_small(tree, args, from_word, from_state, state, *_FORWARD):
        weight_hh = args.weight_hh.to(args.dtype)
        bias_hh = args.bias_hh.float()
        from_state[0] = bias_hh  # the first level's only parent has the state 0, so it needs no product
        for edges, parents in tree.levels():
            if parents.start > 0:
                torch.add(_product(state[parents], weight_hh.T), bias_hh, out=from_state[parents])
            cpu.gru_cells.default(edges, from_word, from_state, state, *_FORWARD)
    out.copy_(state.index_select(0, tree.last_node))


def backward(grad_output: Tensor, words: Tensor, args: GRUArgs, workspace: Workspace) -> tuple[Tensor, ...]:
    """Return the gradients of `args.parameters`, each in its parameter's dtype."""
    state, from_word, from_state = workspace
    embedding = args.embedding
    tree = _prefix_tree(words, len(embedding))
    filled = from_word[: len(tree.distinct_words)], from_state[: tree.parent_count], state[: tree.node_count]
    sizes = [buffer.numel() for buffer in filled]
    zeros = empty(state, sum(sizes)).zero_().split(sizes)  # as one, they are large enough for huge pages
    d_from_word, d_from_state, d_state = (part.view_as(buffer) for part, buffer in zip(zeros, filled, strict=True))

    d_state.index_add_(0, tree.last_node, grad_output.float())
    if not _run_if_small(tree, args, *filled, d_from_word, d_from_state, d_state):
        weight_hh = args.weight_hh.to(args.dtype)
        for edges, parents in reversed(tree.levels()):
            cpu.gru_cells.default(edges, *filled, d_from_word, d_from_state, d_state)
            if parents.start > 0:
                d_state[parents].add_(_product(d_from_state[parents], weight_hh))

    d_word_vectors = _product(d_from_word, args.weight_ih.to(args.dtype)).to(embedding.dtype)
    d_embedding = embedding.new_zeros(embedding.shape).index_copy_(0, tree.distinct_words, d_word_vectors)
    d_weight_ih = _weight_gradient(d_from_word, embedding.index_select(0, tree.distinct_words), args.dtype)
    d_weight_hh = _weight_gradient(d_from_state, state[: tree.parent_count], args.dtype)
    d_bias_ih = d_from_word.sum(0)
    d_bias_hh = d_from_state.sum(0)
    gradients = d_embedding, d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh
    return tuple(gradient.to(parameter.dtype) for gradient, parameter in zip(gradients, args.parameters, strict=True))
