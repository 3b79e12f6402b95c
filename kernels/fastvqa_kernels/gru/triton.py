"""The GRU in Triton: one launch for each position, with the gates in the product's epilogue.

Questions are sorted by length on the device and packed position by position: `order[i]` is the i-th longest question,
and its word t has row `start[t] + i`. Shapes are static, so a tile that has no word leaves at once.

Widths are padded with zeros, H to HP and E to EP, so that no product needs a mask and cuBLAS gets aligned rows.
    history  [room, 5·HP + EP]  for each word: the entering state; r, z, n and W_hn·h + b_hn; its vector, then a 1
    d_gates  [room, 4·HP]       the gradients before the gates n, r and z, and that of W_hn·h + b_hn
The first three blocks of d_gates face weight_ih, whose padded copy is in that order, and the last three face weight_hh.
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

PADDING = 64
LATE = 6  # from this position on, few of a batch's questions are left
# A tile's size does not change the order of any sum, so the tuner's choice does not change the result.
FORWARD_CONFIGS = [
    config(4, 4, BM=64, BN=32, BK=64),
    config(8, 4, BM=128, BN=32, BK=64),
    config(4, 4, BM=64, BN=16, BK=128),
]
BACKWARD_CONFIGS = [config(4, 4, BM=64, BN=32, BK=128), config(8, 4, BM=64, BN=64, BK=128)]
FLOAT32_CONFIG = config(8, 3, BM=64, BN=32, BK=16)


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_biases(bias: tl.tensor, unit: tl.tensor, H: tl.constexpr) -> tuple:
    return _load(bias + unit, unit < H), _load(bias + H + unit, unit < H), _load(bias + 2 * H + unit, unit < H)


@triton.jit
def _tile(HP: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    """This program's first rank, its ranks [BM, 1] and its hidden units [1, BN]."""
    first = tl.program_id(0) // (HP // BN) * BM
    unit = tl.program_id(0) % (HP // BN) * BN + tl.arange(0, BN)
    return first, (first + tl.arange(0, BM)).to(tl.int64)[:, None], unit[None, :]


@kernel()
def gru_forward_kernel(
    from_word: tl.tensor, weight_hh: tl.tensor, bias_ih: tl.tensor, bias_hh: tl.tensor, start: tl.tensor,
    order: tl.tensor, history: tl.tensor, out: tl.tensor, state: tl.tensor, next_state: tl.tensor, t: int,
    tuning_key: int, H: tl.constexpr, EP: tl.constexpr, HP: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    DEPTH: tl.constexpr = BK if HP % BK == 0 else 64
    STRIDE: tl.constexpr = 5 * HP + EP
    first, i, unit = _tile(HP, BM, BN)
    here, after = tl.load(start + t), tl.load(start + t + 1)
    if first >= after - here:
        return
    live, goes_on = i < after - here, i < tl.load(start + t + 2) - after
    record, from_word = history + (here + i) * STRIDE, from_word + (here + i) * 3 * HP + unit
    word_n = tl.load(from_word, live, other=0.0)  # these loads are in flight during the product
    word_r = tl.load(from_word + HP, live, other=0.0)
    word_z = tl.load(from_word + 2 * HP, live, other=0.0)
    h, question = _load(state + i * HP + unit, live & (t > 0)), tl.load(order + i, live, other=0)
    input_r, input_z, input_n = _load_biases(bias_ih, unit, H)
    hidden_r, hidden_z, hidden_n = _load_biases(bias_hh, unit, H)

    r, z, memory = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    weight_r, weight_z = weight_hh + unit.to(tl.int64) * HP, weight_hh + (HP + unit).to(tl.int64) * HP
    weight_n = weight_hh + (2 * HP + unit).to(tl.int64) * HP
    for depth in range(0, tl.where(t > 0, HP, 0), DEPTH):
        k = depth + tl.arange(0, DEPTH)
        entering = tl.load(record + k[None, :], live, other=0.0)
        r = dot(entering, tl.load(weight_r + k[:, None]), r, PRECISION)
        z = dot(entering, tl.load(weight_z + k[:, None]), z, PRECISION)
        memory = dot(entering, tl.load(weight_n + k[:, None]), memory, PRECISION)
    r = tl.sigmoid(r + word_r.to(tl.float32) + (input_r + hidden_r))
    z = tl.sigmoid(z + word_z.to(tl.float32) + (input_z + hidden_z))
    memory += hidden_n
    n = 2 * tl.sigmoid(2 * (r * memory + word_n.to(tl.float32) + input_n)) - 1
    h = n + z * (h - n)

    tl.store(record + HP + unit, r, live)
    tl.store(record + 2 * HP + unit, z, live)
    tl.store(record + 3 * HP + unit, n, live)
    tl.store(record + 4 * HP + unit, memory, live)
    tl.store(next_state + i * HP + unit, h, goes_on)
    tl.store(history + (after + i) * STRIDE + unit, h, goes_on)
    tl.store(out + question.to(tl.int64) * H + unit, h, live & ~goes_on & (unit < H))


@kernel()
def gru_backward_kernel(
    grad_output: tl.tensor, weight_hh: tl.tensor, start: tl.tensor, order: tl.tensor, history: tl.tensor,
    d_gates: tl.tensor, carry: tl.tensor, next_carry: tl.tensor, t: int, tuning_key: int, H: tl.constexpr,
    EP: tl.constexpr, HP: tl.constexpr, PRECISION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """`carry` is the part of the state's gradient that passed the next word's update gate."""
    DEPTH: tl.constexpr = BK if HP % BK == 0 else 64
    first, i, unit = _tile(HP, BM, BN)
    here, after = tl.load(start + t), tl.load(start + t + 1)
    if first >= after - here:
        return
    going_on = tl.load(start + t + 2) - after
    live, goes_on, record = i < after - here, i < going_on, history + (here + i) * (5 * HP + EP) + unit
    h = tl.load(record, live, other=0.0)  # these loads are in flight during the product
    r = tl.load(record + HP, live, other=0.0)
    z = tl.load(record + 2 * HP, live, other=0.0)
    n = tl.load(record + 3 * HP, live, other=0.0)
    memory = tl.load(record + 4 * HP, live, other=0.0)
    carried, question = _load(carry + i * HP + unit, goes_on), tl.load(order + i, live, other=0)

    d_h, later = tl.zeros([BM, BN], tl.float32), d_gates + (after + i) * 4 * HP + HP
    for depth in range(0, tl.where(first < going_on, 3 * HP, 0), DEPTH):
        k = depth + tl.arange(0, DEPTH)
        weight = tl.load(weight_hh + k[:, None].to(tl.int64) * HP + unit)
        d_h = dot(tl.load(later + k[None, :], goes_on, other=0.0), weight, d_h, PRECISION)
    d_h += carried + _load(grad_output + question.to(tl.int64) * H + unit, live & ~goes_on & (unit < H))

    r, z, n = r.to(tl.float32), z.to(tl.float32), n.to(tl.float32)
    d_n, d_gates = d_h * (1 - z) * (1 - n * n), d_gates + (here + i) * 4 * HP + unit
    tl.store(next_carry + i * HP + unit, d_h * z, live)
    tl.store(d_gates, d_n, live)
    tl.store(d_gates + HP, d_n * memory.to(tl.float32) * r * (1 - r), live)
    tl.store(d_gates + 2 * HP, d_h * (h.to(tl.float32) - n) * z * (1 - z), live)
    tl.store(d_gates + 3 * HP, d_n * r, live)


tuned_forward = gru_forward_kernel.tuned(FORWARD_CONFIGS, key=["tuning_key", "HP"])
tuned_backward = gru_backward_kernel.tuned(BACKWARD_CONFIGS, key=["tuning_key", "HP"])


class Layout(NamedTuple):
    B: int
    T: int
    E: int
    H: int
    EP: int
    HP: int
    room: int
    pads_hh: bool  # whether the products need a copy of weight_hh

    @classmethod
    def of(cls, words: Tensor, args: GRUArgs) -> "Layout":
        (B, T), E, H = words.shape, args.embedding.shape[1], args.weight_hh.shape[1]
        ready = H % PADDING == 0 and args.weight_hh.dtype == args.dtype
        room = round_up(max(args.capacity, 1), PADDING)
        return cls(B, T, E, H, round_up(E + 1, PADDING), round_up(H, PADDING), room, not ready)

    @property
    def plan_sizes(self) -> list[int]:
        """Of tokens, order and start, each of which begins on 16 bytes."""
        return [self.room, round_up(self.B, 4), self.T + 2]

    def weights(self, padded: Tensor, args: GRUArgs) -> tuple[Tensor, Tensor]:
        """weight_ih and weight_hh as the products read them."""
        rows, size = 3 * self.HP, 3 * self.HP * self.EP
        weight_hh = padded[size:].view(rows, self.HP) if self.pads_hh else args.weight_hh.contiguous()
        return padded[:size].view(rows, self.EP), weight_hh


def new_workspace(words: Tensor, args: GRUArgs) -> Workspace:
    """The plan (tokens, order and start), the history and the padded weights."""
    layout = Layout.of(words, args)
    return (
        words.new_empty(sum(layout.plan_sizes), dtype=torch.int32),
        words.new_empty(layout.room, 5 * layout.HP + layout.EP, dtype=args.dtype),
        words.new_empty(3 * layout.HP * (layout.EP + (layout.HP if layout.pads_hh else 0)), dtype=args.dtype),
    )


def _run_positions(
    untuned: Kernel, tuned: Kernel, positions: range, layout: Layout, dtype: torch.dtype, *tensors: Tensor
) -> None:
    """One launch for each position. Each reads one float32 [B, HP] buffer and writes the other."""
    buffers = tensors[0].new_empty(2, layout.B, layout.HP, dtype=torch.float32).unbind()
    constants = {"H": layout.H, "EP": layout.EP, "HP": layout.HP, "PRECISION": dot_precision(dtype)}

    def grid(tile: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(layout.B, tile["BM"]) * (layout.HP // tile["BN"]),)

    for t in positions:
        likely_rows = max(triton.next_power_of_2(layout.B) // (4 if t >= LATE else 1), 64)
        arguments = *tensors, buffers[t % 2], buffers[1 - t % 2], t, likely_rows
        if dtype == torch.float32 or t == positions[0]:  # the first launch has no product, so it cannot be the trial
            tile = FLOAT32_CONFIG if dtype == torch.float32 else tuned.configs[0]
            untuned[grid](*arguments, **constants, **tile.all_kwargs())
        else:
            tuned[grid](*arguments, **constants)


def _row_programs(*row_counts: int) -> tuple[int]:
    return (triton.cdiv(max(row_counts), packing.ROWS.value),)


def forward(words: Tensor, args: GRUArgs, out: Tensor, workspace: Workspace) -> None:
    layout, (plan, history, padded) = Layout.of(words, args), workspace
    B, T, E, H, EP, HP, room, pads_hh = layout
    tokens, order, start = plan.split(layout.plan_sizes)
    weight_ih, weight_hh = layout.weights(padded, args)

    packing.gru_sort_kernel[(1,)](words, start, order, tokens, B, T, len(args.embedding), args.capacity, **warps(8))
    packing.gru_pad_kernel[_row_programs(room, 3 * HP, B)](
        args.embedding.contiguous(), args.weight_ih.contiguous(), args.weight_hh.contiguous() if pads_hh else None,
        start, tokens, history, weight_ih, weight_hh if pads_hh else None, out, B, T, room, E, H, EP, HP, **warps(8),
    )  # fmt: skip
    from_word = history[:, 5 * HP :] @ weight_ih.T
    tensors = from_word, weight_hh, args.bias_ih.contiguous(), args.bias_hh.contiguous(), start, order, history, out
    _run_positions(gru_forward_kernel, tuned_forward, range(T), layout, args.dtype, *tensors)


def backward(grad_output: Tensor, words: Tensor, args: GRUArgs, workspace: Workspace) -> tuple[Tensor, ...]:
    layout, (plan, history, padded), vocabulary = Layout.of(words, args), workspace, len(args.embedding)
    _, T, E, H, EP, HP, room, pads_hh = layout
    tokens, order, start = plan.split(layout.plan_sizes)
    weight_ih, weight_hh = layout.weights(padded, args)
    d_embedding, d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh = (p.new_empty(p.shape) for p in args.parameters)

    d_gates = history.new_empty(room, 4 * HP)
    packing.gru_clear_kernel[_row_programs(room, vocabulary)](
        d_gates, d_embedding, start, T, room, vocabulary, E, HP, **warps(8)
    )
    tensors = grad_output.contiguous(), weight_hh, start, order, history, d_gates
    _run_positions(gru_backward_kernel, tuned_backward, range(T - 1, -1, -1), layout, args.dtype, *tensors)

    by_input = d_gates.T @ history[:, 5 * HP :]
    by_state = torch.mm(d_gates[:, HP:].T, history[:, :HP], out=None if pads_hh else d_weight_hh)
    packing.gru_unpad_kernel[_row_programs(3 * H)](
        by_input, by_state if pads_hh else None, d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh, E, H, EP, HP,
        **warps(8),
    )  # fmt: skip
    side = packing.OWNERS.value
    packing.gru_embedding_kernel[triton.cdiv(min(vocabulary, room), side), triton.cdiv(E, side)](
        d_gates[:, : 3 * HP] @ weight_ih, tokens, start, d_embedding, T, room, vocabulary, E, EP,
        DEPTH=16 if args.dtype == torch.float32 else PADDING, PRECISION=dot_precision(args.dtype), **warps(4),
    )  # fmt: skip
    return d_embedding, d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh
