"""The Triton kernels that move the GRU's data into its packed, padded buffers, and its gradients out of them.

B sequences of up to T words are sorted by length and packed position by position. `order[i]` is the i-th longest
sequence, and its word t has the packed row `start[t] + i`. So `start[T]` is the batch's number of words, and the
buffers have `packed_rows` rows, which is at least that. `tokens` holds each packed row's word id.

The input width E is padded to EP, and the hidden width H to HP. triton.py describes `history` and `d_gates`.
"""

import triton
import triton.language as tl

from .._core.triton_blocks import dot
from .._core.triton_common import require
from .._core.triton_launch import kernel

ROWS = tl.constexpr(16)  # that one program copies
COLUMNS = tl.constexpr(256)  # that it copies at a time
EMBEDDING_TILE = tl.constexpr(64)  # the side of a tile of the embedding's gradient
SEQUENCES = tl.constexpr(128)  # in a tile of words
POSITIONS = tl.constexpr(16)  # in a tile of words


@triton.jit
def _lengths(words: tl.tensor, sequence: tl.tensor, B: int, T: int, vocabulary: int) -> tl.tensor:
    """Return these sequences' lengths as a column, with −1 past the batch, and assert that their words are in range."""
    length = tl.where(sequence < B, T, -1)
    for first_position in range(0, T, POSITIONS):
        t = first_position + tl.arange(0, POSITIONS)[None, :]
        row = sequence[:, None].to(tl.int64)
        word = tl.load(words + row * T + t, (row < B) & (t < T), other=0)
        require((word >= 0) & (word < vocabulary), "a word is out of range")
        length = tl.minimum(length, tl.min(tl.where(word == 0, t, T), 1))
    return length[:, None]


@kernel(checked=True)
def gru_sort_kernel(
    words: tl.tensor,  # [B, T]
    start: tl.tensor,  # written: [T + 2]
    order: tl.tensor,  # written: [B]
    tokens: tl.tensor,  # written: the first start[T]
    B: int,
    T: int,
    vocabulary: int,
    capacity: int,
) -> None:
    """Sort the sequences by falling length and pack their words, by a stable counting sort in one program.

    Even a batch with a bad word, or with more words than `capacity`, gets indices that stay in bounds.
    """
    word_count = 0
    for first_position in range(0, T + 2, POSITIONS):
        t = first_position + tl.arange(0, POSITIONS)
        longer = tl.zeros([POSITIONS], tl.int32)  # how many sequences have more than t words
        for first_sequence in range(0, B, SEQUENCES):
            length = _lengths(words, first_sequence + tl.arange(0, SEQUENCES), B, T, vocabulary)
            longer += tl.sum((length > t[None, :]).to(tl.int32), 0)
        tl.store(start + t, tl.minimum(word_count + tl.cumsum(longer, 0) - longer, capacity), t < T + 2)
        word_count += tl.sum(longer, 0)

        next_rank = longer  # in `order`, for a sequence of exactly t words
        for first_sequence in range(0, B, SEQUENCES):
            sequence = first_sequence + tl.arange(0, SEQUENCES)
            has_length = (_lengths(words, sequence, B, T, vocabulary) == t[None, :]).to(tl.int32)
            rank = tl.sum(has_length * (next_rank[None, :] + tl.cumsum(has_length, 0) - 1), 1)
            tl.store(order + rank, sequence, tl.max(has_length, 1) > 0)
            next_rank += tl.sum(has_length, 0)
    require(word_count <= capacity, "the batch has more words than capacity")
    tl.debug_barrier()  # other threads now read `start` and `order`

    for first_position in range(0, T, POSITIONS):
        position = first_position + tl.arange(0, POSITIONS)[None, :]
        first_row = tl.load(start + position, position < T, other=0)
        end_row = tl.load(start + position + 1, position < T, other=0)
        for first_rank in range(0, B, SEQUENCES):
            i = first_rank + tl.arange(0, SEQUENCES)[:, None]
            source_row = tl.load(order + i, i < B, other=0).to(tl.int64)
            has_word = i < end_row - first_row
            word = tl.load(words + source_row * T + position, has_word, other=0)
            tl.store(tokens + first_row + i, tl.where((word >= 0) & (word < vocabulary), word, 0), has_word)


@triton.jit
def _copy_rows(
    target: tl.tensor,
    is_written: tl.tensor,
    TARGET_WIDTH: tl.constexpr,
    source: tl.tensor,
    is_read: tl.tensor,
    SOURCE_WIDTH: tl.constexpr,
    FIRST_PADDING: tl.constexpr,
) -> None:
    """Copy rows, padding each with one FIRST_PADDING and then zeros.

    The pointers and the masks are [ROWS, 1]. A source row that is not read counts as zeros.
    """
    for first_column in range(0, TARGET_WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(source + column, is_read & (column < SOURCE_WIDTH), other=0.0).to(tl.float32)
        values = tl.where(column == SOURCE_WIDTH, FIRST_PADDING, values)
        tl.store(target + column, values, is_written & (column < TARGET_WIDTH))


@triton.jit
def _zero_rows(target: tl.tensor, is_written: tl.tensor, WIDTH: tl.constexpr) -> None:
    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        tl.store(target + column, tl.zeros([ROWS, COLUMNS], tl.float32), is_written & (column < WIDTH))


@triton.jit
def _program_rows() -> tl.tensor:
    """Return this program's rows, [ROWS, 1]. It works on those rows of every buffer that has them."""
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@kernel()
def gru_pad_kernel(
    embedding: tl.tensor,  # [V, E]
    weight_ih: tl.tensor,  # [3H, E]
    weight_hh: tl.tensor,  # [3H, H], or None if it needs no copy
    start: tl.tensor,
    tokens: tl.tensor,
    history: tl.tensor,
    padded_ih: tl.tensor,  # written: [3·HP, EP], with the gates in the order n, r, z
    padded_hh: tl.tensor,  # written: [3·HP, HP], or None
    out: tl.tensor,  # zeroed: [B, H]
    B: int,
    T: int,
    packed_rows: int,
    E: tl.constexpr,
    H: tl.constexpr,
    EP: tl.constexpr,
    HP: tl.constexpr,
) -> None:
    """Gather the word vectors into `history`, pad and cast the weights, and zero what no position will write."""
    row = _program_rows()
    word_count = tl.load(start + T)
    token = tl.load(tokens + row, row < word_count, other=0).to(tl.int64)
    record = history + row * (5 * HP + EP)
    is_unused = (row >= word_count) & (row < packed_rows)
    tl.store(tokens + row, 0, is_unused)
    _copy_rows(record + 5 * HP, row < packed_rows, EP, embedding + token * E, token > 0, E, FIRST_PADDING=1.0)
    is_first_word = row < tl.load(start + 1)
    _zero_rows(record, is_first_word | is_unused, HP)  # the entering state
    _zero_rows(out + row * H, row < B, H)  # which an empty sequence keeps

    gate = row // HP
    unit = row % HP
    is_written = gate < 3
    is_read = is_written & (unit < H)
    ih_row = (gate + 2) % 3 * H + unit  # torch's order is r, z, n
    _copy_rows(padded_ih + row * EP, is_written, EP, weight_ih + ih_row * E, is_read, E, FIRST_PADDING=0.0)
    if padded_hh is not None:
        hh_row = gate * H + unit
        _copy_rows(padded_hh + row * HP, is_written, HP, weight_hh + hh_row * H, is_read, H, FIRST_PADDING=0.0)


@kernel()
def gru_clear_kernel(
    d_gates: tl.tensor,
    d_embedding: tl.tensor,
    start: tl.tensor,
    T: int,
    packed_rows: int,
    vocabulary: int,
    E: tl.constexpr,
    HP: tl.constexpr,
) -> None:
    """Zero the rows of `d_gates` that hold no word, and all of the embedding's gradient."""
    row = _program_rows()
    is_unused = (row >= tl.load(start + T)) & (row < packed_rows)
    _zero_rows(d_gates + row * 4 * HP, is_unused, 4 * HP)
    _zero_rows(d_embedding + row * E, row < vocabulary, E)


@kernel()
def gru_unpad_kernel(
    by_input: tl.tensor,  # [4·HP, EP]: d_gatesᵀ @ the word vectors
    by_state: tl.tensor,  # [3·HP, HP]: the padded gradient of weight_hh, or None if that is already in place
    d_weight_ih: tl.tensor,
    d_weight_hh: tl.tensor,
    d_bias_ih: tl.tensor,
    d_bias_hh: tl.tensor,
    E: tl.constexpr,
    H: tl.constexpr,
    EP: tl.constexpr,
    HP: tl.constexpr,
) -> None:
    """Write the gradients of the weights and the biases, without padding and in torch's order of the gates.

    Each word vector is followed by a 1, so column E of `by_input` holds the biases' gradients.
    """
    row = _program_rows()
    gate = row // H
    unit = row % H
    in_bounds = row < 3 * H
    ih_source = by_input + ((gate + 1) % 3 * HP + unit) * EP  # its first three blocks are n, r and z
    hh_source = by_input + ((gate + 1) * HP + unit) * EP  # its last three are r, z and the hidden side of n
    _copy_rows(d_weight_ih + row * E, in_bounds, E, ih_source, in_bounds, E, FIRST_PADDING=0.0)
    tl.store(d_bias_ih + row, tl.load(ih_source + E, in_bounds).to(tl.float32), in_bounds)
    tl.store(d_bias_hh + row, tl.load(hh_source + E, in_bounds).to(tl.float32), in_bounds)
    if by_state is not None:
        source = by_state + (gate * HP + unit) * HP
        _copy_rows(d_weight_hh + row * H, in_bounds, H, source, in_bounds, H, FIRST_PADDING=0.0)


@kernel()
def gru_embedding_kernel(
    d_input: tl.tensor,  # [packed_rows, EP]: the gradient of each packed word's vector
    tokens: tl.tensor,
    start: tl.tensor,
    d_embedding: tl.tensor,  # written: [vocabulary, E]
    T: int,
    packed_rows: int,
    vocabulary: int,
    E: tl.constexpr,
    EP: tl.constexpr,
    DEPTH: tl.constexpr,  # packed rows at a time
    PRECISION: tl.constexpr,
) -> None:
    """Write a tile of the embedding's gradient as (word == token) @ d_input, which needs no sort and no atomics.

    The tiles cover the vocabulary's words or the batch's, whichever are fewer. A word that the batch repeats gets the
    same sum each time.
    """
    word_count = tl.load(start + T)
    index = tl.program_id(0) * EMBEDDING_TILE + tl.arange(0, EMBEDDING_TILE)
    column = (tl.program_id(1) * EMBEDDING_TILE + tl.arange(0, EMBEDDING_TILE))[None, :]
    word = tl.where(vocabulary <= packed_rows, index, tl.load(tokens + index, index < word_count, other=0))[:, None]
    gradient = tl.zeros([EMBEDDING_TILE, EMBEDDING_TILE], tl.float32)
    # No load needs a mask: packed_rows is a multiple of DEPTH, and d_input is 0 past the last word.
    for first_row in range(0, word_count, DEPTH):
        row = first_row + tl.arange(0, DEPTH)
        d_vectors = tl.load(d_input + row[:, None].to(tl.int64) * EP + column)
        matches = tl.where(word == tl.load(tokens + row)[None, :], 1.0, 0.0)
        gradient = dot(matches.to(d_vectors.dtype), d_vectors, gradient, PRECISION)
    in_bounds = (word > 0) & (word < vocabulary) & (column < E)
    tl.store(d_embedding + word.to(tl.int64) * E + column, gradient, in_bounds)
