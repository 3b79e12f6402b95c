"""The members' mean probability over many classes, on the C++ tiles.

A probability needs its row's whole sum, so the exponentials of a few rows wait in one buffer that all rows reuse.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.memory import empty
from .._core.native import cpu
from ..cross_entropy import cpu_unlabelled as tiles
from ..cross_entropy.chunked import chunk_rows, even_slices
from ..cross_entropy.rows import LossArgs
from ..cross_entropy.spans import Span, exp_below
from .routes import FEWEST_TILED_ROWS

ROWS = 198  # of all members at a time, or the rank for each if that is more: each chunk of rows reads all of v
FEWEST_ROWS = 24  # at a time, however large the buffer: below this, reading v costs more than fresh pages do


def _terms(hidden: Tensor, v: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each chunk of rows, the exponentials [E, tiles, rows, tile], and the factors that make them a mean."""
    (members, rows, rank), classes = hidden.shape, v.shape[2]
    span, tile = Span(0, classes, 1, hidden.dtype), tiles.tile_columns(rank)
    wanted = max(ROWS // members, FEWEST_TILED_ROWS, rank)
    most = min(wanted, chunk_rows(4 * members * classes, at_least=FEWEST_ROWS))
    count = -(-classes // tile)
    buffer = empty(hidden, members * count * min(rows, most) * tile, torch.float32)
    for part in even_slices(rows, most):
        x = hidden[:, part].float()
        factors = x.new_empty(members, count, x.shape[1])
        terms = buffer[: factors.numel() * tile].view(*factors.shape, tile)
        for e in range(members):
            no_labels = x.new_empty(x.shape[1], 0, dtype=torch.int64)
            args = LossArgs(no_labels, None, "none", "cpu", bias=None if bias is None else bias[e].contiguous())
            sums, _ = tiles.forward(x[e], v[e].T, span, (terms[e], factors[e]), args)  # which leaves the tiles' tops
            torch.div(exp_below(factors[e], sums.top), members * sums.total, out=factors[e])
        yield part, terms, factors


def softmax(hidden: Tensor, v: Tensor, bias: Tensor | None, out: Tensor) -> None:
    for part, terms, factors in _terms(hidden, v, bias):
        cpu.mean_tiles.default(terms, factors, v.shape[2], tiles.count_parts(v.shape[2]), out[part], None)


def top(hidden: Tensor, v: Tensor, bias: Tensor | None, probability: Tensor, index: Tensor) -> None:
    """Each part of the tiles finds its own k likeliest classes. Among equals the lower class comes first."""
    parts, k = tiles.count_parts(v.shape[2]), index.shape[1]
    for part, terms, factors in _terms(hidden, v, bias):
        shape = parts, factors.shape[2], k
        values, classes = probability.new_full(shape, -1), index.new_zeros(shape)
        cpu.mean_tiles.default(terms, factors, v.shape[2], parts, values, classes)
        classes, by_class = classes.transpose(0, 1).flatten(1).sort()
        values, order = values.transpose(0, 1).flatten(1).gather(1, by_class).sort(descending=True, stable=True)
        probability[part], index[part] = values[:, :k], classes.gather(1, order[:, :k])
