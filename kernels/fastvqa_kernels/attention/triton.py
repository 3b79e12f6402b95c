"""Region attention in Triton. Each pass reads a question's keys and values once, in tiles, so any width fits.

The backward pass goes by question and then by image. An image adds up its own questions in their order, so there are
no atomics. The tiles are fixed and not tuned, since their size decides the order of the sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.noise import DROPOUT_STEPS
from .._core.triton_blocks import require_in_range
from .._core.triton_common import accumulate_softmax, random_bits
from .._core.triton_launch import kernel, warps
from .arguments import AttentionArgs

REGIONS = tl.constexpr(4)  # in a tile
QUESTIONS_PER_SCAN = 1024
_STEPS = tl.constexpr(DROPOUT_STEPS)


@triton.jit
def _dropped(x: tl.tensor, seed: tl.tensor, row: tl.tensor, unit: tl.tensor, dropout: float) -> tl.tensor:
    """x [regions, units] with zeros where dropout falls. The caller scales by 1 / (1 − dropout)."""
    if seed is not None:
        threshold = (dropout * tl.full([], _STEPS, tl.float32)).to(tl.uint32) << 8
        x = tl.where(random_bits(seed, row[:, None], unit[None, :]) >= threshold, x, 0.0)
    return x


@triton.jit
def _load_tile(rows: tl.tensor, k: tl.tensor, count: int, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = (k < count)[:, None] & (column < WIDTH)[None, :]
    return tl.load(rows + k[:, None].to(tl.int64) * WIDTH + column[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # keeps NaN


@triton.jit
def _my_image(image: tl.tensor, count: tl.tensor, U: int, K: int) -> tuple:
    """This question's image and its number of regions, both forced into range."""
    u = tl.minimum(tl.maximum(tl.load(image + tl.program_id(0)), 0), U - 1)
    return u, tl.minimum(tl.maximum(tl.load(count + u), 0), K).to(tl.int32)


@kernel(checked=True)
def attention_kernel(
    keys: tl.tensor, values: tl.tensor, query: tl.tensor, count: tl.tensor, image: tl.tensor, seed: tl.tensor,
    logits: tl.tensor, weights: tl.tensor, out: tl.tensor, B: int, U: int, K: int, dropout: float,
    H: tl.constexpr, D: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each question, and one more that checks the indices."""
    b = tl.program_id(0).to(tl.int64)
    if b == B:
        require_in_range(image, B, 0, U, None, "image is out of range")
        require_in_range(count, U, 1, K + 1, None, "count is out of range")
        return
    u, regions = _my_image(image, count, U, K)
    if seed is not None:
        seed = tl.load(seed)

    top, total = -float("inf"), 0.0
    for first in range(0, regions, REGIONS):
        k, z = first + tl.arange(0, REGIONS), tl.zeros([REGIONS], tl.float32)
        for start in range(0, H, BH):
            h = start + tl.arange(0, BH)
            x = _dropped(_relu(_load_tile(keys + u * K * H, k, regions, h, H)), seed, b * K + k, h, dropout)
            z += tl.sum(x * tl.load(query + b * H + h[None, :], h[None, :] < H, other=0.0).to(tl.float32), 1)
        z = tl.where(k < regions, z / (1 - dropout), -float("inf"))
        tl.store(logits + b * K + k, z, k < regions)
        top, total = accumulate_softmax(top, total, z, 0)
    tl.debug_barrier()

    for start in range(0, D, BD):
        d, pooled = start + tl.arange(0, BD), tl.zeros([BD], tl.float32)
        for first in range(0, K, REGIONS):
            k = first + tl.arange(0, REGIONS)
            p = tl.exp(tl.load(logits + b * K + k, k < regions, other=-float("inf")) - top) / total
            pooled += tl.sum(p[:, None] * _load_tile(values + u * K * D, k, regions, d, D), 0)
            tl.store(weights + b * K + k, p, (k < K) & (start == 0))
        tl.store(out + b * D + d, pooled, d < D)


@triton.jit
def _first_question(image: tl.tensor, u: tl.tensor, lowest: tl.tensor, B: int, SCAN: tl.constexpr) -> tl.tensor:
    """The first question from `lowest` on that asks about image u, or B."""
    first, start = B + tl.zeros([], tl.int32), lowest // SCAN * SCAN
    while (first == B) & (start < B):
        b = start + tl.arange(0, SCAN)
        asks = (tl.load(image + b, b < B, other=-1) == u) & (b >= lowest)
        first, start = tl.min(tl.where(asks, b, B), 0), start + SCAN
    return first


@kernel()
def attention_by_question_kernel(
    grad_output: tl.tensor, keys: tl.tensor, values: tl.tensor, count: tl.tensor, image: tl.tensor, seed: tl.tensor,
    weights: tl.tensor, d_weights: tl.tensor, d_logits: tl.tensor, d_query: tl.tensor, heads: tl.tensor,
    links: tl.tensor, B: int, U: int, K: int, dropout: float, H: tl.constexpr, D: tl.constexpr, BH: tl.constexpr,
    BD: tl.constexpr, SCAN: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of the logits and the query. It also lists image u's questions: heads[u], links[heads[u]], …, B."""
    program = tl.program_id(0)
    if program < U:
        tl.store(heads + program, _first_question(image, program, tl.zeros([], tl.int32), B, SCAN))
    if program >= B:
        return
    b = program.to(tl.int64)
    u, regions = _my_image(image, count, U, K)
    if seed is not None:
        seed = tl.load(seed)
    tl.store(links + b, _first_question(image, u, program + 1, B, SCAN))

    mean = 0.0
    for first in range(0, regions, REGIONS):
        k, d_p = first + tl.arange(0, REGIONS), tl.zeros([REGIONS], tl.float32)
        for start in range(0, D, BD):
            d = start + tl.arange(0, BD)
            gradient = tl.load(grad_output + b * D + d[None, :], d[None, :] < D, other=0.0).to(tl.float32)
            d_p += tl.sum(_load_tile(values + u * K * D, k, regions, d, D) * gradient, 1)
        tl.store(d_weights + b * K + k, d_p, k < regions)
        mean += tl.sum(d_p * tl.load(weights + b * K + k, k < regions, other=0.0), 0)
    tl.debug_barrier()

    for start in range(0, H, BH):
        h, total = start + tl.arange(0, BH), tl.zeros([BH], tl.float32)
        for first in range(0, regions, REGIONS):
            k = first + tl.arange(0, REGIONS)
            at, live = b * K + k, k < regions
            d_z = tl.load(weights + at, live, other=0.0) * (tl.load(d_weights + at, live, other=0.0) - mean)
            d_z /= 1 - dropout
            x = _dropped(_relu(_load_tile(keys + u * K * H, k, regions, h, H)), seed, at, h, dropout)
            total += tl.sum(d_z[:, None] * x, 0)
            tl.store(d_logits + at, d_z, live & (start == 0))
        tl.store(d_query + b * H + h, total, h < H)


@kernel()
def attention_by_image_kernel(
    by_region: tl.tensor, by_column: tl.tensor, keys: tl.tensor, count: tl.tensor, seed: tl.tensor, heads: tl.tensor,
    links: tl.tensor, out: tl.tensor, B: int, K: int, dropout: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out[u] = Σ by_region[b] ⊗ by_column[b] over u's questions. With `keys`, it passes the dropout and the ReLU."""
    tiles = tl.cdiv(K, REGIONS)
    u, k = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * REGIONS + tl.arange(0, REGIONS)
    column, regions = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.minimum(tl.load(count + u), K)
    if seed is not None:
        seed = tl.load(seed)
    if keys is not None:
        x = _load_tile(keys + u * K * WIDTH, k, regions, column, WIDTH)
    total, b = tl.zeros([REGIONS, BLOCK], tl.float32), tl.load(heads + u).to(tl.int64)
    while b < B:
        left = tl.load(by_region + b * K + k, k < regions, other=0.0)
        right = tl.load(by_column + b * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
        total += _dropped(left[:, None] * right[None, :], seed, b * K + k, column, dropout)
        b = tl.load(links + b).to(tl.int64)
    if keys is not None:
        total = tl.where(x > 0, total, 0.0)
    tl.store(out + (u * K + k[:, None]) * WIDTH + column[None, :], total, (k < K)[:, None] & (column < WIDTH)[None, :])


def _block(width: int, most: int) -> int:
    return min(triton.next_power_of_2(width), most)


def _tiles(keys: Tensor, values: Tensor) -> dict[str, int]:
    H, D = keys.shape[2], values.shape[2]
    return {"H": H, "D": D, "BH": _block(H, 1024), "BD": _block(D, 2048), **warps(4)}


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    (U, K, D), B = values.shape, len(query)
    logits, weights = (query.new_empty(B, K, dtype=torch.float32) for _ in range(2))
    out = values.new_empty(B, D)
    attention_kernel[(B + 1,)](
        keys.contiguous(), values.contiguous(), query.contiguous(), args.counts,
        args.image, args.seed, logits, weights, out, B, U, K, args.dropout, **_tiles(keys, values),
    )  # fmt: skip
    return out, weights


def backward(
    grad_output: Tensor, keys: Tensor, values: Tensor, query: Tensor, weights: Tensor, need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (U, K, _), B, keys, grad_output = keys.shape, len(query), keys.contiguous(), grad_output.contiguous()
    d_keys, d_query = keys.new_empty(keys.shape), query.new_empty(query.shape)
    d_values = values.new_empty(values.shape if need_values else 0)
    if not U:
        return d_keys, d_values, d_query
    d_weights, d_logits = torch.empty_like(weights), torch.empty_like(weights)
    heads, links = keys.new_empty(U, dtype=torch.int32), keys.new_empty(B, dtype=torch.int32)
    attention_by_question_kernel[(max(B, U),)](
        grad_output, keys, values.contiguous(), args.counts, args.image, args.seed, weights, d_weights, d_logits,
        d_query, heads, links, B, U, K, args.dropout, SCAN=QUESTIONS_PER_SCAN, **_tiles(keys, values),
    )  # fmt: skip

    def by_image(by_region: Tensor, by_column: Tensor, gate: Tensor | None, seed: Tensor | None, out: Tensor) -> None:
        width, block = out.shape[2], _block(out.shape[2], 1024)
        attention_by_image_kernel[U * triton.cdiv(K, REGIONS.value), triton.cdiv(width, block)](
            by_region, by_column, gate, args.counts, seed, heads, links, out, B, K, args.dropout, width, block,
            **warps(4),
        )  # fmt: skip

    by_image(d_logits, query.contiguous(), keys, args.seed, d_keys)
    if need_values:
        by_image(weights, grad_output, None, None, d_values)
    return d_keys, d_values, d_query
