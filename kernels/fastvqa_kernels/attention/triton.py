"""Attention over an image's regions in Triton. Each pass reads a question's keys and values once, in tiles.

There are B questions about U images. An image has up to K regions, each with H key units and D value features. In the
kernels b is a question, u an image, k some regions, h some units and d some features.

The backward pass goes by question and then by image. An image adds up its own questions in their order, so there are
no atomics. The tiles are fixed and not tuned, since their size decides the order of the sums.
"""

from functools import partial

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
QUESTIONS_PER_SCAN = 1024  # that a search for an image's questions reads at a time
_DROPOUT_STEPS = tl.constexpr(DROPOUT_STEPS)


@triton.jit
def _dropped(x: tl.tensor, seed: tl.tensor, row: tl.tensor, unit: tl.tensor, dropout: float) -> tl.tensor:
    """Return x [regions, units] with zeros where dropout falls. The caller scales by 1 / (1 − dropout).

    `row` is b·K + k for each region. Without a seed nothing is dropped.
    """
    if seed is not None:
        threshold = (dropout * tl.full([], _DROPOUT_STEPS, tl.float32)).to(tl.uint32) << 8  # from 24 bits to 32
        x = tl.where(random_bits(seed, row[:, None], unit[None, :]) >= threshold, x, 0.0)
    return x


@triton.jit
def _load_tile(matrix: tl.tensor, k: tl.tensor, count: int, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a tile of one image's matrix [K, WIDTH] in float32, with zeros past its first `count` regions."""
    in_bounds = (k < count)[:, None] & (column < WIDTH)[None, :]
    return tl.load(matrix + k[:, None].to(tl.int64) * WIDTH + column[None, :], in_bounds, other=0.0).to(tl.float32)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # keeps NaN


@triton.jit
def _image_of_question(image: tl.tensor, count: tl.tensor, U: int, K: int) -> tuple:
    """Return the image of this program's question and its number of regions, both clamped into range."""
    u = tl.minimum(tl.maximum(tl.load(image + tl.program_id(0)), 0), U - 1)
    regions = tl.minimum(tl.maximum(tl.load(count + u), 0), K).to(tl.int32)
    return u, regions


@kernel(checked=True)
def attention_kernel(
    keys: tl.tensor,  # [U, K, H]
    values: tl.tensor,  # [U, K, D]
    query: tl.tensor,  # [B, H]
    count: tl.tensor,  # [U]: each image's real regions
    image: tl.tensor,  # [B]: each question's image
    seed: tl.tensor,  # 0-d, or None without dropout
    logits: tl.tensor,  # scratch: [B, K]
    weights: tl.tensor,  # written: [B, K]
    out: tl.tensor,  # written: [B, D]
    B: int,
    U: int,
    K: int,
    dropout: float,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write one question's attention weights and pooled values. One more program checks the indices."""
    b = tl.program_id(0).to(tl.int64)
    if b == B:
        require_in_range(image, B, 0, U, None, "image is out of range")
        require_in_range(count, U, 1, K + 1, None, "count is out of range")
        return
    u, regions = _image_of_question(image, count, U, K)
    if seed is not None:
        seed = tl.load(seed)

    max_logit = -float("inf")
    sum_exp = 0.0
    for first_region in range(0, regions, REGIONS):
        k = first_region + tl.arange(0, REGIONS)
        logit = tl.zeros([REGIONS], tl.float32)
        for start in range(0, H, BLOCK_H):
            h = start + tl.arange(0, BLOCK_H)
            key_tile = _relu(_load_tile(keys + u * K * H, k, regions, h, H))
            key_tile = _dropped(key_tile, seed, b * K + k, h, dropout)
            query_tile = tl.load(query + b * H + h[None, :], h[None, :] < H, other=0.0).to(tl.float32)
            logit += tl.sum(key_tile * query_tile, 1)
        logit = tl.where(k < regions, logit / (1 - dropout), -float("inf"))
        tl.store(logits + b * K + k, logit, k < regions)
        max_logit, sum_exp = accumulate_softmax(max_logit, sum_exp, logit, 0)
    tl.debug_barrier()  # other threads now read the stored logits

    for start in range(0, D, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        pooled = tl.zeros([BLOCK_D], tl.float32)
        for first_region in range(0, K, REGIONS):
            k = first_region + tl.arange(0, REGIONS)
            weight = tl.exp(tl.load(logits + b * K + k, k < regions, other=-float("inf")) - max_logit) / sum_exp
            pooled += tl.sum(weight[:, None] * _load_tile(values + u * K * D, k, regions, d, D), 0)
            tl.store(weights + b * K + k, weight, (k < K) & (start == 0))
        tl.store(out + b * D + d, pooled, d < D)


@triton.jit
def _find_question(image: tl.tensor, u: tl.tensor, lowest: tl.tensor, B: int, SCAN: tl.constexpr) -> tl.tensor:
    """Return the first question from `lowest` on that asks about image u, or B if there is none."""
    found = B + tl.zeros([], tl.int32)
    start = lowest // SCAN * SCAN
    while (found == B) & (start < B):
        b = start + tl.arange(0, SCAN)
        matches = (tl.load(image + b, b < B, other=-1) == u) & (b >= lowest)
        found = tl.min(tl.where(matches, b, B), 0)
        start += SCAN
    return found


@kernel()
def attention_by_question_kernel(
    grad_output: tl.tensor,  # [B, D]
    keys: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    image: tl.tensor,
    seed: tl.tensor,
    weights: tl.tensor,  # [B, K], from the forward pass
    d_weights: tl.tensor,  # scratch: [B, K]
    d_logits: tl.tensor,  # written: [B, K], with dropout's scale folded in
    d_query: tl.tensor,  # written: [B, H]
    first_question: tl.tensor,  # written: [U]
    next_question: tl.tensor,  # written: [B]
    B: int,
    U: int,
    K: int,
    dropout: float,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """Write the gradients of one question's logits and query.

    The programs also link each image's questions into a list. Image u's starts at `first_question[u]`, goes on from b
    to `next_question[b]`, and ends at B.
    """
    program = tl.program_id(0)
    if program < U:
        tl.store(first_question + program, _find_question(image, program, tl.zeros([], tl.int32), B, SCAN))
    if program >= B:
        return
    b = program.to(tl.int64)
    u, regions = _image_of_question(image, count, U, K)
    if seed is not None:
        seed = tl.load(seed)
    tl.store(next_question + b, _find_question(image, u, program + 1, B, SCAN))

    mean_d_weight = 0.0  # Σ weight·d_weight, which a softmax's gradient subtracts
    for first_region in range(0, regions, REGIONS):
        k = first_region + tl.arange(0, REGIONS)
        d_weight = tl.zeros([REGIONS], tl.float32)
        for start in range(0, D, BLOCK_D):
            d = start + tl.arange(0, BLOCK_D)
            gradient = tl.load(grad_output + b * D + d[None, :], d[None, :] < D, other=0.0).to(tl.float32)
            d_weight += tl.sum(_load_tile(values + u * K * D, k, regions, d, D) * gradient, 1)
        tl.store(d_weights + b * K + k, d_weight, k < regions)
        mean_d_weight += tl.sum(d_weight * tl.load(weights + b * K + k, k < regions, other=0.0), 0)
    tl.debug_barrier()  # other threads now read the stored d_weights

    for start in range(0, H, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        total = tl.zeros([BLOCK_H], tl.float32)
        for first_region in range(0, regions, REGIONS):
            k = first_region + tl.arange(0, REGIONS)
            offset = b * K + k
            is_region = k < regions
            weight = tl.load(weights + offset, is_region, other=0.0)
            d_logit = weight * (tl.load(d_weights + offset, is_region, other=0.0) - mean_d_weight)
            d_logit /= 1 - dropout
            key_tile = _relu(_load_tile(keys + u * K * H, k, regions, h, H))
            key_tile = _dropped(key_tile, seed, offset, h, dropout)
            total += tl.sum(d_logit[:, None] * key_tile, 0)
            tl.store(d_logits + offset, d_logit, is_region & (start == 0))
        tl.store(d_query + b * H + h, total, h < H)


@kernel()
def attention_by_image_kernel(
    by_region: tl.tensor,  # [B, K]
    by_column: tl.tensor,  # [B, WIDTH]
    keys: tl.tensor,  # [U, K, WIDTH], or None
    count: tl.tensor,
    seed: tl.tensor,
    first_question: tl.tensor,
    next_question: tl.tensor,
    out: tl.tensor,  # written: [U, K, WIDTH]
    B: int,
    K: int,
    dropout: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write a tile of out[u] = Σ by_region[b] ⊗ by_column[b], summed over image u's questions.

    That is the values' gradient. Given `keys` and `seed`, it also passes the ReLU and dropout, and is the keys'.
    """
    tiles_per_image = tl.cdiv(K, REGIONS)
    u = (tl.program_id(0) // tiles_per_image).to(tl.int64)
    k = tl.program_id(0) % tiles_per_image * REGIONS + tl.arange(0, REGIONS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    regions = tl.minimum(tl.load(count + u), K)
    if seed is not None:
        seed = tl.load(seed)
    if keys is not None:
        key_tile = _load_tile(keys + u * K * WIDTH, k, regions, column, WIDTH)

    total = tl.zeros([REGIONS, BLOCK], tl.float32)
    b = tl.load(first_question + u).to(tl.int64)
    while b < B:
        left = tl.load(by_region + b * K + k, k < regions, other=0.0)
        right = tl.load(by_column + b * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
        total += _dropped(left[:, None] * right[None, :], seed, b * K + k, column, dropout)
        b = tl.load(next_question + b).to(tl.int64)
    if keys is not None:
        total = tl.where(key_tile > 0, total, 0.0)
    tl.store(out + (u * K + k[:, None]) * WIDTH + column[None, :], total, (k < K)[:, None] & (column < WIDTH)[None, :])


def _block(width: int, limit: int) -> int:
    return min(triton.next_power_of_2(width), limit)


def _tile_options(keys: Tensor, values: Tensor) -> dict[str, int]:
    """Return the constants and launch options of the two kernels that have a program for each question."""
    H = keys.shape[2]
    D = values.shape[2]
    return {"H": H, "D": D, "BLOCK_H": _block(H, 1024), "BLOCK_D": _block(D, 2048), **warps(4)}


def forward(keys: Tensor, values: Tensor, query: Tensor, args: AttentionArgs) -> tuple[Tensor, Tensor]:
    """Return the pooled values [B, D] and the attention weights [B, K]."""
    U, K, D = values.shape
    B = len(query)
    logits = query.new_empty(B, K, dtype=torch.float32)
    weights = query.new_empty(B, K, dtype=torch.float32)
    pooled = values.new_empty(B, D)
    attention_kernel[(B + 1,)](
        keys=keys.contiguous(),
        values=values.contiguous(),
        query=query.contiguous(),
        count=args.counts,
        image=args.image,
        seed=args.seed,
        logits=logits,
        weights=weights,
        out=pooled,
        B=B,
        U=U,
        K=K,
        dropout=args.dropout,
        **_tile_options(keys, values),
    )
    return pooled, weights


def _sum_by_image(
    out: Tensor,
    *,
    by_region: Tensor,
    by_column: Tensor,
    keys: Tensor | None,
    seed: Tensor | None,
    first_question: Tensor,
    next_question: Tensor,
    args: AttentionArgs,
) -> None:
    """Fill `out` [U, K, width] with `attention_by_image_kernel`."""
    U, K, width = out.shape
    block = _block(width, 1024)
    attention_by_image_kernel[U * triton.cdiv(K, REGIONS.value), triton.cdiv(width, block)](
        by_region=by_region,
        by_column=by_column,
        keys=keys,
        count=args.counts,
        seed=seed,
        first_question=first_question,
        next_question=next_question,
        out=out,
        B=len(by_region),
        K=K,
        dropout=args.dropout,
        WIDTH=width,
        BLOCK=block,
        **warps(4),
    )


def backward(
    grad_output: Tensor,
    keys: Tensor,
    values: Tensor,
    query: Tensor,
    weights: Tensor,
    need_values: bool,
    args: AttentionArgs,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the keys, the values and the query. That of the values is empty unless `need_values`."""
    U, K, _ = keys.shape
    B = len(query)
    keys = keys.contiguous()
    grad_output = grad_output.contiguous()
    d_keys = keys.new_empty(keys.shape)
    d_query = query.new_empty(query.shape)
    d_values = values.new_empty(values.shape if need_values else 0)
    if U == 0:
        return d_keys, d_values, d_query

    d_weights = torch.empty_like(weights)
    d_logits = torch.empty_like(weights)
    first_question = keys.new_empty(U, dtype=torch.int32)
    next_question = keys.new_empty(B, dtype=torch.int32)
    attention_by_question_kernel[(max(B, U),)](
        grad_output=grad_output,
        keys=keys,
        values=values.contiguous(),
        count=args.counts,
        image=args.image,
        seed=args.seed,
        weights=weights,
        d_weights=d_weights,
        d_logits=d_logits,
        d_query=d_query,
        first_question=first_question,
        next_question=next_question,
        B=B,
        U=U,
        K=K,
        dropout=args.dropout,
        SCAN=QUESTIONS_PER_SCAN,
        **_tile_options(keys, values),
    )

    sum_by_image = partial(_sum_by_image, first_question=first_question, next_question=next_question, args=args)
    sum_by_image(d_keys, by_region=d_logits, by_column=query.contiguous(), keys=keys, seed=args.seed)
    if need_values:
        sum_by_image(d_values, by_region=weights, by_column=grad_output, keys=None, seed=None)
    return d_keys, d_values, d_query
