"""The bias head in Triton, around cuBLAS's three products.

The classes are padded to a multiple of 16, CP, so that rows start on 16 bytes. `terms` [1 + G, CP] holds the bias, with
−inf at the padding, and then a 1 for each class that is possible in each group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._core.arguments import contiguous_or_none
from .._core.labels import NO_LABEL
from .._core.triton_blocks import require_in_range, round_up
from .._core.triton_common import accumulate_softmax
from .._core.triton_launch import kernel, warps
from .arguments import RULED_OUT, BiasHeadArgs, Workspace

CLASS_MULTIPLE = tl.constexpr(16)
BLOCK = tl.constexpr(1024)
ROWS = tl.constexpr(256)  # in a tile of the gradient
_RULED_OUT, _NO_LABEL = tl.constexpr(RULED_OUT), tl.constexpr(NO_LABEL)


@kernel(aligned=["CP", "M"], checked=True)
def bias_head_pad_kernel(
    weight: tl.tensor, bias: tl.tensor, possible: tl.tensor, target: tl.tensor, group: tl.tensor, padded: tl.tensor,
    terms: tl.tensor, B: int, K: int, C: int, CP: int, M: int, G: int,
) -> None:  # fmt: skip
    """Each program pads a piece of the weight and a piece of the terms. The first also checks the indices."""
    if padded is not None:
        i, width = tl.program_id(0).to(tl.int64) * (8 * BLOCK) + tl.arange(0, 8 * BLOCK), tl.cast(M, tl.int64)
        tl.store(padded + i, tl.load(weight + i, i < C * width, other=0.0).to(tl.float32), i < CP * width)

    pieces = tl.cdiv(CP, BLOCK)
    row, column = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)
    if row == 0:
        term = tl.where(column < C, 0.0, -float("inf"))
        if bias is not None:
            term += tl.load(bias + column, column < C, other=0.0).to(tl.float32)
        tl.store(terms + column, term, column < CP)
    elif row <= G:
        flag = tl.load(possible + (row - 1) * C + column, column < C, other=1)
        tl.store(terms + row * CP + column, flag.to(tl.float32), column < CP)

    if tl.program_id(0) == 0:
        require_in_range(target, B * K, 0, C, _NO_LABEL, "target is out of range")
        require_in_range(group, B, 0, G, None, "group is out of range")


@triton.jit
def _flags(terms: tl.tensor, group: tl.tensor, G: int, CP: int) -> tl.tensor:
    return terms + (1 + tl.minimum(tl.maximum(group, 0), G - 1)) * CP


@triton.jit
def _logits(product: tl.tensor, terms: tl.tensor, flags: tl.tensor, column: tl.tensor, live: tl.tensor) -> tuple:
    """The logits, the same with classes ruled out, and which classes are possible. Lanes not `live` hold −inf."""
    z = tl.load(product + column, live, other=0.0).to(tl.float32) + tl.load(terms + column, live, other=-float("inf"))
    is_possible = tl.load(flags + column, live, other=1.0) > 0
    return z, tl.where(is_possible, z, _RULED_OUT), is_possible


@kernel(aligned=["CP"])
def bias_head_kernel(
    product: tl.tensor, terms: tl.tensor, target: tl.tensor, score: tl.tensor, group: tl.tensor, losses: tl.tensor,
    margins: tl.tensor, normalisers: tl.tensor, tempered_labels: tl.tensor, K: int, C: int, CP: int, G: int,
    coldness: float, LABELS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row. `coldness` is 1 / temperature."""
    row = tl.program_id(0).to(tl.int64)
    product, flags = product + row * CP, _flags(terms, tl.load(group + row), G, CP)
    top, total, cold_top, cold_total = -float("inf"), 0.0, -float("inf"), 0.0
    for start in range(0, CP, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z, masked, _ = _logits(product, terms, flags, column, column < CP)
        top, total = accumulate_softmax(top, total, z, 0)
        new_top = tl.maximum(cold_top, tl.max(masked, 0))
        origin = tl.where(new_top == -float("inf"), 0.0, new_top)
        cold_total = cold_total * tl.exp((cold_top - origin) * coldness) + tl.sum(tl.exp((masked - origin) * coldness))
        cold_top = new_top
    tl.store(normalisers + 4 * row, top)
    tl.store(normalisers + 4 * row + 1, 1 / total)
    tl.store(normalisers + 4 * row + 2, cold_top)
    tl.store(normalisers + 4 * row + 3, 1 / cold_total)

    k = tl.arange(0, LABELS)
    label = tl.load(target + row * K + k, k < K, other=-1)
    labelled = (label >= 0) & (label < C)
    z, masked, _ = _logits(product, terms, flags, label, labelled)
    weight = tl.load(score + row * K + k, labelled, other=0.0)
    tl.store(losses + row, tl.sum(weight * tl.where(weight != 0, top - z + tl.log(total), 0.0), 0))
    tempered = tl.exp((masked - cold_top) * coldness) / cold_total
    tl.store(margins + row * K + k, tl.where(labelled, 1 - tempered, 0.0), k < K)
    tl.store(tempered_labels + row * K + k, tempered, k < K)


@kernel(aligned=["CP"], unaligned=["grad_losses", "grad_margins"])
def bias_head_backward_kernel(
    product: tl.tensor, terms: tl.tensor, target: tl.tensor, score: tl.tensor, group: tl.tensor, normalisers: tl.tensor,
    tempered_labels: tl.tensor, grad_losses: tl.tensor, grad_margins: tl.tensor, grad_logits: tl.tensor,
    d_bias: tl.tensor, loss_stride: tl.int64, margin_row_stride: tl.int64, margin_stride: tl.int64, B: int, K: int,
    C: int, CP: int, G: int, coldness: float,
) -> None:  # fmt: skip
    """One program for a few classes of every row, so that it also has their bias's whole gradient."""
    column = tl.program_id(0) * CLASS_MULTIPLE + tl.arange(0, CLASS_MULTIPLE)
    by_class = tl.zeros([CLASS_MULTIPLE], tl.float32)
    for first in range(0, B, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        live, gradient = row < B, tl.zeros([ROWS, CLASS_MULTIPLE], tl.float32)
        flags = _flags(terms, tl.load(group + row, live, other=0), G, CP)
        z, masked, is_possible = _logits(
            product + row[:, None] * CP, terms + 0 * row[:, None], flags[:, None], column[None, :], live[:, None]
        )
        if grad_losses is not None:
            top, share = tl.load(normalisers + 4 * row, live), tl.load(normalisers + 4 * row + 1, live)
            p = tl.exp(z - top[:, None]) * share[:, None]
            gradient = _softmax_gradient(p, score + row * K, 1, None, target, row, live, column, K)
            gradient *= tl.load(grad_losses + row * loss_stride, live)[:, None]
        if grad_margins is not None:
            top, share = tl.load(normalisers + 4 * row + 2, live), tl.load(normalisers + 4 * row + 3, live)
            p = tl.exp((masked - top[:, None]) * coldness) * share[:, None]
            weights = grad_margins + row * margin_row_stride
            by_margin = _softmax_gradient(p, weights, margin_stride, tempered_labels, target, row, live, column, K)
            gradient += tl.where(is_possible, by_margin * coldness, 0.0)
        gradient = tl.where(live[:, None] & (column < C)[None, :], gradient, 0.0)
        tl.store(grad_logits + row[:, None] * CP + column[None, :], gradient, live[:, None])
        by_class += tl.sum(gradient, 0)
    tl.store(d_bias + column, by_class, column < C)


@triton.jit
def _softmax_gradient(
    p: tl.tensor, weights: tl.tensor, stride: int, factors: tl.tensor, target: tl.tensor, row: tl.tensor,
    live: tl.tensor, column: tl.tensor, K: int,
) -> tl.tensor:  # fmt: skip
    """Σₖ wₖ·(p − [class is label k]) over a row's labels, where w is `weights`, times `factors` if given."""
    mass, at_labels = tl.zeros(row.shape, tl.float32), tl.zeros(p.shape, tl.float32)
    for k in range(K):
        label = tl.load(target + row * K + k, live, other=-1).to(tl.int32)
        weight = tl.load(weights + k * tl.cast(stride, tl.int64), live)
        if factors is not None:
            weight *= tl.load(factors + row * K + k, live)
        weight = tl.where(label >= 0, weight, 0.0)
        mass += weight
        at_labels += tl.where(label[:, None] == column[None, :], weight[:, None], 0.0)
    return mass[:, None] * p - at_labels


def _float_sizes(args: BiasHeadArgs) -> list[int]:
    """Of the terms, each row's four normalisers and the tempered probability of each label."""
    groups, classes = args.possible.shape
    return [(1 + groups) * round_up(classes, CLASS_MULTIPLE.value), 4 * args.target.shape[0], args.target.numel()]


def _needs_copy(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[0] % CLASS_MULTIPLE.value != 0 or weight.dtype != x.dtype


def new_workspace(x: Tensor, args: BiasHeadArgs) -> Workspace:
    """The product, the padded weight if one is needed, and the float32 tables."""
    classes = round_up(args.weight.shape[0], CLASS_MULTIPLE.value)
    padded = x.new_empty(classes if _needs_copy(x, args.weight) else 0, x.shape[1])
    return x.new_empty(x.shape[0], classes), padded, args.score.new_empty(sum(_float_sizes(args)))


def forward(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Workspace]:
    product, padded, floats = workspace = new_workspace(x, args)
    terms, normalisers, tempered_labels = floats.split(_float_sizes(args))
    (B, K), (G, C), CP, copies = args.target.shape, args.possible.shape, product.shape[1], _needs_copy(x, args.weight)
    losses, margins = floats.new_empty(B), floats.new_empty(B, K)

    programs = max(triton.cdiv(padded.numel(), 8 * BLOCK.value), (1 + G) * triton.cdiv(CP, BLOCK.value))
    bias_head_pad_kernel[(programs,)](
        args.weight.contiguous() if copies else None, contiguous_or_none(args.bias),
        args.possible.contiguous(), args.target, args.group, padded if copies else None, terms,
        B, K, C, CP, x.shape[1], G, **warps(8),
    )  # fmt: skip
    if B:
        torch.mm(x, (padded if copies else args.weight).T, out=product)
        bias_head_kernel[(B,)](
            product, terms, args.target, args.score, args.group, losses, margins, normalisers, tempered_labels,
            K, C, CP, G, 1 / args.temperature, LABELS=triton.next_power_of_2(max(K, 2)), **warps(4),
        )  # fmt: skip
    return losses, margins, workspace


def backward(
    grad_losses: Tensor | None, grad_margins: Tensor | None, x: Tensor, args: BiasHeadArgs, workspace: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    product, padded, floats = workspace
    terms, normalisers, tempered_labels = floats.split(_float_sizes(args))
    (B, K), (G, C), CP = args.target.shape, args.possible.shape, product.shape[1]
    grad_logits, d_bias = torch.empty_like(product), (floats if args.bias is None else args.bias).new_empty(C)
    loss_stride = 0 if grad_losses is None else grad_losses.stride(0)
    margin_strides = (0, 0) if grad_margins is None else grad_margins.stride()
    bias_head_backward_kernel[(CP // CLASS_MULTIPLE.value,)](
        product, terms, args.target, args.score, args.group, normalisers, tempered_labels, grad_losses, grad_margins,
        grad_logits, d_bias, loss_stride, *margin_strides, B, K, C, CP, G, 1 / args.temperature, **warps(8),
    )  # fmt: skip
    return grad_logits @ (padded if _needs_copy(x, args.weight) else args.weight), (grad_logits.T @ x)[:C], d_bias
