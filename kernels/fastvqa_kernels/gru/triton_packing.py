"""The GRU's way into its packed, padded buffers and out of them. triton.py describes the layout."""

import triton
import triton.language as tl

from .._core.triton_blocks import dot
from .._core.triton_common import require
from .._core.triton_launch import kernel

ROWS = tl.constexpr(16)  # that one program copies
OWNERS = tl.constexpr(64)  # the side of a tile of the embedding's gradient
QUESTIONS, POSITIONS = tl.constexpr(128), tl.constexpr(16)  # in a tile of words


@triton.jit
def _lengths(words: tl.tensor, question: tl.tensor, B: int, T: int, vocabulary: int) -> tl.tensor:
    """These questions' lengths, as a column. They are −1 past the batch."""
    length = tl.where(question < B, T, -1)
    for first in range(0, T, POSITIONS):
        t, row = first + tl.arange(0, POSITIONS)[None, :], question[:, None].to(tl.int64)
        word = tl.load(words + row * T + t, (row < B) & (t < T), other=0)
        require((word >= 0) & (word < vocabulary), "a word is out of range")
        length = tl.minimum(length, tl.min(tl.where(word == 0, t, T), 1))
    return length[:, None]


@kernel(checked=True)
def gru_sort_kernel(
    words: tl.tensor, start: tl.tensor, order: tl.tensor, tokens: tl.tensor, B: int, T: int, vocabulary: int,
    capacity: int,
) -> None:  # fmt: skip
    """A stable counting sort by length, in one program. Even a bad batch gets a plan that stays in bounds."""
    total = 0
    for first_t in range(0, T + 2, POSITIONS):
        t = first_t + tl.arange(0, POSITIONS)
        longer = tl.zeros([POSITIONS], tl.int32)  # how many questions have more than t words
        for first in range(0, B, QUESTIONS):
            length = _lengths(words, first + tl.arange(0, QUESTIONS), B, T, vocabulary)
            longer += tl.sum((length > t[None, :]).to(tl.int32), 0)
        tl.store(start + t, tl.minimum(total + tl.cumsum(longer, 0) - longer, capacity), t < T + 2)
        total += tl.sum(longer, 0)

        next_rank = longer  # for a question of t words
        for first in range(0, B, QUESTIONS):
            question = first + tl.arange(0, QUESTIONS)
            ends = (_lengths(words, question, B, T, vocabulary) == t[None, :]).to(tl.int32)
            rank = tl.sum(ends * (next_rank[None, :] + tl.cumsum(ends, 0) - 1), 1)
            tl.store(order + rank, question, tl.max(ends, 1) > 0)
            next_rank += tl.sum(ends, 0)
    require(total <= capacity, "the batch has more words than capacity")
    tl.debug_barrier()

    for first_t in range(0, T, POSITIONS):
        position = first_t + tl.arange(0, POSITIONS)[None, :]
        here = tl.load(start + position, position < T, other=0)
        after = tl.load(start + position + 1, position < T, other=0)
        for first in range(0, B, QUESTIONS):
            i = first + tl.arange(0, QUESTIONS)[:, None]
            row, live = tl.load(order + i, i < B, other=0).to(tl.int64), i < after - here
            word = tl.load(words + row * T + position, live, other=0)
            tl.store(tokens + here + i, tl.where((word >= 0) & (word < vocabulary), word, 0), live)


@triton.jit
def _copy_rows(
    target: tl.tensor, written: tl.tensor, WRITTEN: tl.constexpr, source: tl.tensor, read: tl.tensor,
    READ: tl.constexpr, MARK: tl.constexpr,
) -> None:  # fmt: skip
    """Each `written` row of target gets READ values from source if it is `read`, then MARK, and zeros elsewhere."""
    for first in range(0, WRITTEN, 256):
        column = first + tl.arange(0, 256)[None, :]
        values = tl.load(source + column, read & (column < READ), other=0.0).to(tl.float32)
        tl.store(target + column, tl.where(column == READ, MARK, values), written & (column < WRITTEN))


@triton.jit
def _zero_rows(target: tl.tensor, written: tl.tensor, WRITTEN: tl.constexpr) -> None:
    for first in range(0, WRITTEN, 256):
        column = first + tl.arange(0, 256)[None, :]
        tl.store(target + column, tl.zeros([ROWS, 256], tl.float32), written & (column < WRITTEN))


@triton.jit
def _my_rows() -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@kernel()
def gru_pad_kernel(
    embedding: tl.tensor, weight_ih: tl.tensor, weight_hh: tl.tensor, start: tl.tensor, tokens: tl.tensor,
    history: tl.tensor, padded_ih: tl.tensor, padded_hh: tl.tensor, out: tl.tensor, B: int, T: int, room: int,
    E: tl.constexpr, H: tl.constexpr, EP: tl.constexpr, HP: tl.constexpr,
) -> None:  # fmt: skip
    """Gathers the word vectors, pads and casts the weights, and zeroes what no position will write."""
    row, total = _my_rows(), tl.load(start + T)
    token, record = tl.load(tokens + row, row < total, other=0).to(tl.int64), history + row * (5 * HP + EP)
    tl.store(tokens + row, 0, (row >= total) & (row < room))
    _copy_rows(record + 5 * HP, row < room, EP, embedding + token * E, token > 0, E, 1.0)
    _zero_rows(record, (row < tl.load(start + 1)) | ((row >= total) & (row < room)), HP)
    _zero_rows(out + row * H, row < B, H)

    gate, unit = row // HP, row % HP
    written, read = gate < 3, (gate < 3) & (unit < H)
    _copy_rows(padded_ih + row * EP, written, EP, weight_ih + ((gate + 2) % 3 * H + unit) * E, read, E, 0.0)
    if padded_hh is not None:
        _copy_rows(padded_hh + row * HP, written, HP, weight_hh + (gate * H + unit) * H, read, H, 0.0)


@kernel()
def gru_clear_kernel(
    d_gates: tl.tensor, d_embedding: tl.tensor, start: tl.tensor, T: int, room: int, vocabulary: int, E: tl.constexpr,
    HP: tl.constexpr,
) -> None:  # fmt: skip
    row = _my_rows()
    _zero_rows(d_gates + row * 4 * HP, (row >= tl.load(start + T)) & (row < room), 4 * HP)
    _zero_rows(d_embedding + row * E, row < vocabulary, E)


@kernel()
def gru_unpad_kernel(
    by_input: tl.tensor, by_state: tl.tensor, d_weight_ih: tl.tensor, d_weight_hh: tl.tensor, d_bias_ih: tl.tensor,
    d_bias_hh: tl.tensor, E: tl.constexpr, H: tl.constexpr, EP: tl.constexpr, HP: tl.constexpr,
) -> None:  # fmt: skip
    """Column E of `by_input` [4·HP, EP] met the word vectors' column of ones, so it holds the biases' gradients."""
    row = _my_rows()
    gate, unit, live = row // H, row % H, row < 3 * H
    of_ih, of_hh = by_input + ((gate + 1) % 3 * HP + unit) * EP, by_input + ((gate + 1) * HP + unit) * EP
    _copy_rows(d_weight_ih + row * E, live, E, of_ih, live, E, 0.0)
    tl.store(d_bias_ih + row, tl.load(of_ih + E, live).to(tl.float32), live)
    tl.store(d_bias_hh + row, tl.load(of_hh + E, live).to(tl.float32), live)
    if by_state is not None:
        _copy_rows(d_weight_hh + row * H, live, H, by_state + (gate * HP + unit) * HP, live, H, 0.0)


@kernel()
def gru_embedding_kernel(
    d_input: tl.tensor, tokens: tl.tensor, start: tl.tensor, d_embedding: tl.tensor, T: int, room: int,
    vocabulary: int, E: tl.constexpr, EP: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The embedding's gradient as (word == token) @ d_input, which needs no sort and no atomics.

    The words are the vocabulary's or the batch's, whichever are fewer. A repeated one gets the same sum each time.
    """
    total, i = tl.load(start + T), tl.program_id(0) * OWNERS + tl.arange(0, OWNERS)
    column = (tl.program_id(1) * OWNERS + tl.arange(0, OWNERS))[None, :]
    word = tl.where(vocabulary <= room, i, tl.load(tokens + i, i < total, other=0))[:, None]
    gradient = tl.zeros([OWNERS, OWNERS], tl.float32)
    for depth in range(0, total, DEPTH):  # room is a multiple of DEPTH, and d_input is zero past the total
        j = depth + tl.arange(0, DEPTH)
        rows = tl.load(d_input + j[:, None].to(tl.int64) * EP + column)
        same = tl.where(word == tl.load(tokens + j)[None, :], 1.0, 0.0)
        gradient = dot(same.to(rows.dtype), rows, gradient, PRECISION)
    tl.store(d_embedding + word.to(tl.int64) * E + column, gradient, (word > 0) & (word < vocabulary) & (column < E))
