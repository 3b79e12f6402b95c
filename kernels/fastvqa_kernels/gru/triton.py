"""The GRU in Triton: one launch for each position, with the gates in the epilogue of the hidden product.

The names are those of `nn.GRUCell`. For a word vector x and an entering state h:

    r = σ(W_ir·x + b_ir + W_hr·h + b_hr)      hidden_n = W_hn·h + b_hn
    z = σ(W_iz·x + b_iz + W_hz·h + b_hz)      n = tanh(W_in·x + b_in + r·hidden_n)      h′ = n + z·(h − n)

`words` [B, T] holds word ids. A sequence ends before its first 0, and an empty one has the output 0. It is an error for
the batch to have more than `args.capacity` words.

Sequences are sorted by length on the device, and packed position by position. `order[i]` is the sequence of rank i,
the i-th longest, and its word t has the packed row `start[t] + i`. So `start[t + 1] − start[t]` sequences
reach position t, and `start` has T + 2 entries so that the last position can look one ahead. `tokens` has the word id
of each packed row. Shapes are static, so a tile that has no word returns at once.

Widths are padded with zeros, H to HP and E to EP, so that no product needs a mask and cuBLAS gets aligned rows.

    history  [packed_rows, 5·HP + EP]  for each word: h, r, z, n, hidden_n, and then x followed by a 1
    d_gates  [packed_rows, 4·HP]       the gradients of n, r and z before their activations, and that of hidden_n

The blocks n, r and z of d_gates give the gradient of weight_ih, whose padded copy is in that order. The blocks r, z and
hidden_n give that of weight_hh. triton_packing.py has the kernels that sort, pad and unpad.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.triton_blocks import dot, dot_precision, round_up
from .._core.triton_launch import Kernel, config, kernel, warps
from . import triton_packing as packing
from .arguments import GRUArgs, Workspace

PADDING = 64  # the widths and the packed rows are multiples of this
LATE_POSITION = 6  # from this position on, few of a batch's questions are left
# A tile is BM sequences by BN hidden units, and its product goes BK deep at a time.
# The first two numbers of a config are its warps and its pipeline stages.
# A tile's size does not change the order of any sum, so the tuner's choice does not change the result.
FORWARD_CONFIGS = [
    config(4, 4, BM=64, BN=32, BK=64),
    config(8, 4, BM=128, BN=32, BK=64),
    config(4, 4, BM=64, BN=16, BK=128),
]
BACKWARD_CONFIGS = [config(4, 4, BM=64, BN=32, BK=128), config(8, 4, BM=64, BN=64, BK=128)]
FLOAT32_CONFIG = config(8, 3, BM=64, BN=32, BK=16)


@triton.jit
def _load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_biases(bias: tl.tensor, unit: tl.tensor, H: tl.constexpr) -> tuple:
    """Load these units' biases for the gates r, z and n."""
    bias_r = _load_float(bias + unit, unit < H)
    bias_z = _load_float(bias + H + unit, unit < H)
    bias_n = _load_float(bias + 2 * H + unit, unit < H)
    return bias_r, bias_z, bias_n


@triton.jit
def _program_tile(HP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    """Return this program's first rank, its ranks [BM, 1] and its hidden units [1, BN]."""
    first_rank = tl.program_id(0) // (HP // BN) * BM
    unit = tl.program_id(0) % (HP // BN) * BN + tl.arange(0, BN)
    rank = (first_rank + tl.arange(0, BM)).to(tl.int64)
    return first_rank, rank[:, None], unit[None, :]


@kernel()
def gru_forward_kernel(
    from_word: tl.tensor,  # [packed_rows, 3·HP]: the input products, for n, r and z in turn
    weight_hh: tl.tensor,  # [3·HP, HP]
    bias_ih: tl.tensor,  # [3H]
    bias_hh: tl.tensor,  # [3H]
    start: tl.tensor,
    order: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,  # written: [B, H], for the sequences that end here
    carry: tl.tensor,  # [B, HP] by rank: the entering states in float32, which `history` may have rounded
    next_carry: tl.tensor,  # written: the same for the next position
    t: int,  # the position
    tuning_key: int,  # only for the tuner: about how many sequences reach this position
    H: tl.constexpr,
    EP: tl.constexpr,
    HP: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Advance one tile of the states by the words at position t, and record the gates in `history`."""
    DEPTH: tl.constexpr = BK if HP % BK == 0 else 64
    STRIDE: tl.constexpr = 5 * HP + EP
    first_rank, rank, unit = _program_tile(HP, BM, BN)
    this_start = tl.load(start + t)
    next_start = tl.load(start + t + 1)
    if first_rank >= next_start - this_start:
        return
    has_word = rank < next_start - this_start
    has_next_word = rank < tl.load(start + t + 2) - next_start
    record = history + (this_start + rank) * STRIDE
    from_word = from_word + (this_start + rank) * 3 * HP + unit

    # These loads are in flight during the product.
    word_n = tl.load(from_word, has_word, other=0.0)
    word_r = tl.load(from_word + HP, has_word, other=0.0)
    word_z = tl.load(from_word + 2 * HP, has_word, other=0.0)
    h = _load_float(carry + rank * HP + unit, has_word & (t > 0))
    sequence = tl.load(order + rank, has_word, other=0)
    bias_ir, bias_iz, bias_in = _load_biases(bias_ih, unit, H)
    bias_hr, bias_hz, bias_hn = _load_biases(bias_hh, unit, H)

    hidden_r = tl.zeros([BM, BN], tl.float32)
    hidden_z = tl.zeros([BM, BN], tl.float32)
    hidden_n = tl.zeros([BM, BN], tl.float32)
    weight_r = weight_hh + unit.to(tl.int64) * HP
    weight_z = weight_hh + (HP + unit).to(tl.int64) * HP
    weight_n = weight_hh + (2 * HP + unit).to(tl.int64) * HP
    for depth in range(0, tl.where(t > 0, HP, 0), DEPTH):  # the first state is 0, and needs no product
        k = depth + tl.arange(0, DEPTH)
        entering = tl.load(record + k[None, :], has_word, other=0.0)
        hidden_r = dot(entering, tl.load(weight_r + k[:, None]), hidden_r, PRECISION)
        hidden_z = dot(entering, tl.load(weight_z + k[:, None]), hidden_z, PRECISION)
        hidden_n = dot(entering, tl.load(weight_n + k[:, None]), hidden_n, PRECISION)
    r = tl.sigmoid(hidden_r + word_r.to(tl.float32) + (bias_ir + bias_hr))
    z = tl.sigmoid(hidden_z + word_z.to(tl.float32) + (bias_iz + bias_hz))
    hidden_n += bias_hn
    n = 2 * tl.sigmoid(2 * (r * hidden_n + word_n.to(tl.float32) + bias_in)) - 1  # tanh
    h = n + z * (h - n)

    tl.store(record + HP + unit, r, has_word)
    tl.store(record + 2 * HP + unit, z, has_word)
    tl.store(record + 3 * HP + unit, n, has_word)
    tl.store(record + 4 * HP + unit, hidden_n, has_word)
    tl.store(next_carry + rank * HP + unit, h, has_next_word)
    tl.store(history + (next_start + rank) * STRIDE + unit, h, has_next_word)
    tl.store(out + sequence.to(tl.int64) * H + unit, h, has_word & ~has_next_word & (unit < H))


@kernel()
def gru_backward_kernel(
    grad_output: tl.tensor,  # [B, H]
    weight_hh: tl.tensor,  # [3·HP, HP]
    start: tl.tensor,
    order: tl.tensor,
    history: tl.tensor,
    d_gates: tl.tensor,  # read at position t + 1, and written at t
    carry: tl.tensor,  # [B, HP] by rank: the part of the state's gradient that passed the next word's update gate
    next_carry: tl.tensor,  # written: the same for position t − 1
    t: int,  # the position
    tuning_key: int,  # only for the tuner: about how many sequences reach this position
    H: tl.constexpr,
    EP: tl.constexpr,
    HP: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Take one tile of the states' gradient back through the words at position t."""
    DEPTH: tl.constexpr = BK if HP % BK == 0 else 64
    first_rank, rank, unit = _program_tile(HP, BM, BN)
    this_start = tl.load(start + t)
    next_start = tl.load(start + t + 1)
    if first_rank >= next_start - this_start:
        return
    next_words = tl.load(start + t + 2) - next_start
    has_word = rank < next_start - this_start
    has_next_word = rank < next_words
    record = history + (this_start + rank) * (5 * HP + EP) + unit

    # These loads are in flight during the product.
    h = tl.load(record, has_word, other=0.0)
    r = tl.load(record + HP, has_word, other=0.0)
    z = tl.load(record + 2 * HP, has_word, other=0.0)
    n = tl.load(record + 3 * HP, has_word, other=0.0)
    hidden_n = tl.load(record + 4 * HP, has_word, other=0.0)
    carried = _load_float(carry + rank * HP + unit, has_next_word)
    sequence = tl.load(order + rank, has_word, other=0)

    # The gradient of h′ comes through the next word's gates and its update or, after the last word, from the output.
    d_state = tl.zeros([BM, BN], tl.float32)
    next_d_gates = d_gates + (next_start + rank) * 4 * HP + HP
    for depth in range(0, tl.where(first_rank < next_words, 3 * HP, 0), DEPTH):
        k = depth + tl.arange(0, DEPTH)
        weight = tl.load(weight_hh + k[:, None].to(tl.int64) * HP + unit)
        d_state = dot(tl.load(next_d_gates + k[None, :], has_next_word, other=0.0), weight, d_state, PRECISION)
    is_output = has_word & ~has_next_word & (unit < H)
    d_state += carried + _load_float(grad_output + sequence.to(tl.int64) * H + unit, is_output)

    r = r.to(tl.float32)
    z = z.to(tl.float32)
    n = n.to(tl.float32)
    d_n = d_state * (1 - z) * (1 - n * n)
    d_gates = d_gates + (this_start + rank) * 4 * HP + unit
    tl.store(next_carry + rank * HP + unit, d_state * z, has_word)
    tl.store(d_gates, d_n, has_word)
    tl.store(d_gates + HP, d_n * hidden_n.to(tl.float32) * r * (1 - r), has_word)
    tl.store(d_gates + 2 * HP, d_state * (h.to(tl.float32) - n) * z * (1 - z), has_word)
    tl.store(d_gates + 3 * HP, d_n * r, has_word)


tuned_forward = gru_forward_kernel.tuned(FORWARD_CONFIGS, key=["tuning_key", "HP"])
tuned_backward = gru_backward_kernel.tuned(BACKWARD_CONFIGS, key=["tuning_key", "HP"])


class Layout(NamedTuple):
    """The sizes of one call and of its packed, padded buffers."""

    B: int  # sequences
    T: int  # positions
    E: int  # the input width
    H: int  # the hidden width
    EP: int  # E + 1, padded; the 1 after each word vector gives the biases' gradients
    HP: int  # H, padded
    packed_rows: int  # the most words that the batch may have, padded
    copies_hh: bool  # whether weight_hh must be padded or cast

    @classmethod
    def of(cls, words: Tensor, args: GRUArgs) -> "Layout":
        """Return the layout of a call."""
        B, T = words.shape
        E = args.embedding.shape[1]
        H = args.weight_hh.shape[1]
        return cls(
            B=B,
            T=T,
            E=E,
            H=H,
            EP=round_up(E + 1, PADDING),
            HP=round_up(H, PADDING),
            packed_rows=round_up(max(args.capacity, 1), PADDING),
            copies_hh=H % PADDING != 0 or args.weight_hh.dtype != args.dtype,
        )

    @property
    def index_sizes(self) -> list[int]:
        """The lengths of `tokens`, `order` and `start`, which share one buffer and each begin on 16 bytes."""
        return [self.packed_rows, round_up(self.B, 4), self.T + 2]

    def weights(self, padded_weights: Tensor, args: GRUArgs) -> tuple[Tensor, Tensor]:
        """Return weight_ih and weight_hh as the products read them, given the flat buffer for their copies."""
        rows = 3 * self.HP
        ih_size = rows * self.EP
        weight_ih = padded_weights[:ih_size].view(rows, self.EP)
        if self.copies_hh:
            return weight_ih, padded_weights[ih_size:].view(rows, self.HP)
        return weight_ih, args.weight_hh.contiguous()


def new_workspace(words: Tensor, args: GRUArgs) -> Workspace:
    """Allocate the indices (`tokens`, `order` and `start`), the history, and the padded copies of the weights."""
    layout = Layout.of(words, args)
    copied_columns = layout.EP
    if layout.copies_hh:
        copied_columns += layout.HP
    indices = words.new_empty(sum(layout.index_sizes), dtype=torch.int32)
    history = words.new_empty(layout.packed_rows, 5 * layout.HP + layout.EP, dtype=args.dtype)
    padded_weights = words.new_empty(3 * layout.HP * copied_columns, dtype=args.dtype)
    return indices, history, padded_weights


def _run_positions(untuned: Kernel, tuned: Kernel, positions: range, layout: Layout, **tensors: Tensor) -> None:
    """Launch a kernel on these tensors once for each position. Two carry buffers take turns to be read and written."""
    history = tensors["history"]
    is_float32 = history.dtype == torch.float32
    carries = history.new_empty(2, layout.B, layout.HP, dtype=torch.float32).unbind()
    shared = {**tensors, "H": layout.H, "EP": layout.EP, "HP": layout.HP, "PRECISION": dot_precision(history.dtype)}

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(layout.B, tile["BM"]) * (layout.HP // tile["BN"]),)

    for t in positions:
        likely_rows = triton.next_power_of_2(layout.B)
        if t >= LATE_POSITION:
            likely_rows //= 4
        own = {"carry": carries[t % 2], "next_carry": carries[1 - t % 2], "t": t, "tuning_key": max(likely_rows, 64)}
        if is_float32:
            untuned[grid](**shared, **own, **FLOAT32_CONFIG.all_kwargs())
        elif t == positions[0]:  # the first launch has no product, so the tuner would learn nothing from it
            untuned[grid](**shared, **own, **tuned.configs[0].all_kwargs())
        else:
            tuned[grid](**shared, **own)


def _row_grid(*row_counts: int) -> tuple[int]:
    """Return the grid of a packing kernel that works on buffers with so many rows."""
    return (triton.cdiv(max(row_counts), packing.ROWS.value),)


def forward(words: Tensor, args: GRUArgs, out: Tensor, workspace: Workspace) -> None:
    """Fill the workspace, and `out` [B, H] with each sequence's last state."""
    indices, history, padded_weights = workspace
    layout = Layout.of(words, args)
    B, T, E, H, EP, HP, packed_rows, copies_hh = layout
    tokens, order, start = indices.split(layout.index_sizes)
    weight_ih, weight_hh = layout.weights(padded_weights, args)

    packing.gru_sort_kernel[(1,)](
        words=words,
        start=start,
        order=order,
        tokens=tokens,
        B=B,
        T=T,
        vocabulary=len(args.embedding),
        capacity=args.capacity,
        **warps(8),
    )
    packing.gru_pad_kernel[_row_grid(packed_rows, 3 * HP, B)](
        embedding=args.embedding.contiguous(),
        weight_ih=args.weight_ih.contiguous(),
        weight_hh=args.weight_hh.contiguous() if copies_hh else None,
        start=start,
        tokens=tokens,
        history=history,
        padded_ih=weight_ih,
        padded_hh=weight_hh if copies_hh else None,
        out=out,
        B=B,
        T=T,
        packed_rows=packed_rows,
        E=E,
        H=H,
        EP=EP,
        HP=HP,
        **warps(8),
    )
    word_vectors = history[:, 5 * HP :]
    _run_positions(
        gru_forward_kernel,
        tuned_forward,
        range(T),
        layout,
        from_word=word_vectors @ weight_ih.T,
        weight_hh=weight_hh,
        bias_ih=args.bias_ih.contiguous(),
        bias_hh=args.bias_hh.contiguous(),
        start=start,
        order=order,
        history=history,
        out=out,
    )


def backward(grad_output: Tensor, words: Tensor, args: GRUArgs, workspace: Workspace) -> tuple[Tensor, ...]:
    """Return the gradients of `args.parameters`, each in its parameter's dtype."""
    indices, history, padded_weights = workspace
    layout = Layout.of(words, args)
    _, T, E, H, EP, HP, packed_rows, copies_hh = layout
    vocabulary = len(args.embedding)
    tokens, order, start = indices.split(layout.index_sizes)
    weight_ih, weight_hh = layout.weights(padded_weights, args)
    gradients = tuple(parameter.new_empty(parameter.shape) for parameter in args.parameters)
    d_embedding, d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh = gradients

    d_gates = history.new_empty(packed_rows, 4 * HP)
    packing.gru_clear_kernel[_row_grid(packed_rows, vocabulary)](
        d_gates=d_gates,
        d_embedding=d_embedding,
        start=start,
        T=T,
        packed_rows=packed_rows,
        vocabulary=vocabulary,
        E=E,
        HP=HP,
        **warps(8),
    )
    _run_positions(
        gru_backward_kernel,
        tuned_backward,
        range(T - 1, -1, -1),
        layout,
        grad_output=grad_output.contiguous(),
        weight_hh=weight_hh,
        start=start,
        order=order,
        history=history,
        d_gates=d_gates,
    )

    word_vectors = history[:, 5 * HP :]
    entering_states = history[:, :HP]
    by_input = d_gates.T @ word_vectors  # the padded gradient of weight_ih and, in column E, those of the biases
    by_state = None  # the padded gradient of weight_hh, unless it can be written in place
    if copies_hh:
        by_state = torch.mm(d_gates[:, HP:].T, entering_states)
    else:
        torch.mm(d_gates[:, HP:].T, entering_states, out=d_weight_hh)
    packing.gru_unpad_kernel[_row_grid(3 * H)](
        by_input=by_input,
        by_state=by_state,
        d_weight_ih=d_weight_ih,
        d_weight_hh=d_weight_hh,
        d_bias_ih=d_bias_ih,
        d_bias_hh=d_bias_hh,
        E=E,
        H=H,
        EP=EP,
        HP=HP,
        **warps(8),
    )

    tile = packing.EMBEDDING_TILE.value
    packing.gru_embedding_kernel[triton.cdiv(min(vocabulary, packed_rows), tile), triton.cdiv(E, tile)](
        d_input=d_gates[:, : 3 * HP] @ weight_ih,
        tokens=tokens,
        start=start,
        d_embedding=d_embedding,
        T=T,
        packed_rows=packed_rows,
        vocabulary=vocabulary,
        E=E,
        EP=EP,
        DEPTH=16 if args.dtype == torch.float32 else PADDING,
        PRECISION=dot_precision(args.dtype),
        **warps(4),
    )
    return gradients
