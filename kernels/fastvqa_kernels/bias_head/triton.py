"""RMLVQA's bias head in Triton, around cuBLAS's three products.

There are B rows of M features, each with K labels and one of G groups. The C classes are padded to CP, a multiple of
16, so that rows start on 16 bytes. The head has two softmaxes: the plain one for the loss, and for the margins a
"tempered" one, of logits / temperature among the classes that are possible in the row's group.

The kernels share three float32 tables:

    class_table      [1 + G, CP]  the bias, with −inf at the padding; then for each group a 1 at each possible class
    normalisers      [B, 4]       each softmax's largest logit, and one over its sum of exponentials
    tempered_labels  [B, K]       each label's tempered probability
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
BLOCK = tl.constexpr(1024)  # classes at a time
COPY_BLOCK = tl.constexpr(8192)  # entries of the weight that one program copies
ROWS = tl.constexpr(256)  # in a tile of the gradient
_RULED_OUT = tl.constexpr(RULED_OUT)
_NO_LABEL = tl.constexpr(NO_LABEL)


@kernel(aligned=["CP", "M"], checked=True)
def bias_head_pad_kernel(
    weight: tl.tensor,  # [C, M], or None if it needs no copy
    bias: tl.tensor,  # [C], or None
    possible: tl.tensor,  # [G, C]
    target: tl.tensor,  # [B, K]
    group: tl.tensor,  # [B]
    padded_weight: tl.tensor,  # written: [CP, M], or None
    class_table: tl.tensor,  # written
    B: int,
    K: int,
    C: int,
    CP: int,
    M: int,
    G: int,
) -> None:
    """Write one block of the padded weight and one of the class table. The first program also checks the indices."""
    if padded_weight is not None:
        offset = tl.program_id(0).to(tl.int64) * COPY_BLOCK + tl.arange(0, COPY_BLOCK)
        width = tl.cast(M, tl.int64)
        values = tl.load(weight + offset, offset < C * width, other=0.0).to(tl.float32)
        tl.store(padded_weight + offset, values, offset < CP * width)

    blocks_per_row = tl.cdiv(CP, BLOCK)
    row = (tl.program_id(0) // blocks_per_row).to(tl.int64)
    column = tl.program_id(0) % blocks_per_row * BLOCK + tl.arange(0, BLOCK)
    if row == 0:
        padded_bias = tl.where(column < C, 0.0, -float("inf"))
        if bias is not None:
            padded_bias += tl.load(bias + column, column < C, other=0.0).to(tl.float32)
        tl.store(class_table + column, padded_bias, column < CP)
    elif row <= G:
        # The padding counts as possible, so that it keeps its −inf in the tempered softmax too.
        is_possible = tl.load(possible + (row - 1) * C + column, column < C, other=1)
        tl.store(class_table + row * CP + column, is_possible.to(tl.float32), column < CP)

    if tl.program_id(0) == 0:
        require_in_range(target, B * K, 0, C, _NO_LABEL, "target is out of range")
        require_in_range(group, B, 0, G, None, "group is out of range")


@triton.jit
def _group_row(class_table: tl.tensor, group: tl.tensor, G: int, CP: int) -> tl.tensor:
    """Return a pointer to a group's row of the class table. The group is clamped into range."""
    return class_table + (1 + tl.minimum(tl.maximum(group, 0), G - 1)) * CP


@triton.jit
def _load_logits(
    product: tl.tensor, bias: tl.tensor, group_row: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tuple:
    """Return these classes' logits, the same with impossible classes ruled out, and which classes are possible.

    Outside the mask both logits are −inf.
    """
    logit = tl.load(product + column, mask, other=0.0).to(tl.float32)
    logit += tl.load(bias + column, mask, other=-float("inf"))
    is_possible = tl.load(group_row + column, mask, other=1.0) > 0
    return logit, tl.where(is_possible, logit, _RULED_OUT), is_possible


@kernel(aligned=["CP"])
def bias_head_kernel(
    product: tl.tensor,  # [B, CP]: the logits without their bias
    class_table: tl.tensor,
    target: tl.tensor,  # [B, K]
    score: tl.tensor,  # [B, K]
    group: tl.tensor,  # [B]
    losses: tl.tensor,  # written: [B]
    margins: tl.tensor,  # written: [B, K]
    normalisers: tl.tensor,  # written
    tempered_labels: tl.tensor,  # written
    K: int,
    C: int,
    CP: int,
    G: int,
    inverse_temperature: float,
    LABELS: tl.constexpr,  # a power of two, at least K
) -> None:
    """Write one row's loss and margins, and what the backward pass needs of its two softmaxes."""
    row = tl.program_id(0).to(tl.int64)
    product += row * CP
    group_row = _group_row(class_table, tl.load(group + row), G, CP)

    max_logit = -float("inf")
    sum_exp = 0.0
    tempered_max = -float("inf")  # before the division by the temperature
    tempered_sum = 0.0
    for start in range(0, CP, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit, possible_logit, _ = _load_logits(product, class_table, group_row, column, column < CP)
        max_logit, sum_exp = accumulate_softmax(max_logit, sum_exp, logit, 0)
        new_max = tl.maximum(tempered_max, tl.max(possible_logit, 0))
        origin = tl.where(new_max == -float("inf"), 0.0, new_max)  # −inf less −inf would be NaN
        tempered_sum *= tl.exp((tempered_max - origin) * inverse_temperature)
        tempered_sum += tl.sum(tl.exp((possible_logit - origin) * inverse_temperature))
        tempered_max = new_max
    tl.store(normalisers + 4 * row, max_logit)
    tl.store(normalisers + 4 * row + 1, 1 / sum_exp)
    tl.store(normalisers + 4 * row + 2, tempered_max)
    tl.store(normalisers + 4 * row + 3, 1 / tempered_sum)

    k = tl.arange(0, LABELS)
    label = tl.load(target + row * K + k, k < K, other=-1)
    is_labelled = (label >= 0) & (label < C)
    label_logit, possible_label_logit, _ = _load_logits(product, class_table, group_row, label, is_labelled)
    label_score = tl.load(score + row * K + k, is_labelled, other=0.0)
    nll = tl.where(label_score != 0, max_logit - label_logit + tl.log(sum_exp), 0.0)  # a score of 0 silences even inf
    tl.store(losses + row, tl.sum(label_score * nll, 0))
    tempered = tl.exp((possible_label_logit - tempered_max) * inverse_temperature) / tempered_sum
    tl.store(margins + row * K + k, tl.where(is_labelled, 1 - tempered, 0.0), k < K)
    tl.store(tempered_labels + row * K + k, tempered, k < K)


@triton.jit
def _softmax_gradient(
    probability: tl.tensor,  # [rows, classes]
    weights: tl.tensor,  # a pointer to each row's first label weight
    weight_stride: int,
    factors: tl.tensor,  # [B, K]: multiplies the weights, or None
    target: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    column: tl.tensor,
    K: int,
) -> tl.tensor:
    """Return a tile of Σₖ weightₖ·(probability − one_hot(labelₖ)), summed over each row's labels."""
    weight_sum = tl.zeros(row.shape, tl.float32)
    at_labels = tl.zeros(probability.shape, tl.float32)
    for k in range(K):
        label = tl.load(target + row * K + k, is_row, other=-1).to(tl.int32)
        weight = tl.load(weights + k * tl.cast(weight_stride, tl.int64), is_row)
        if factors is not None:
            weight *= tl.load(factors + row * K + k, is_row)
        weight = tl.where(label >= 0, weight, 0.0)
        weight_sum += weight
        at_labels += tl.where(label[:, None] == column[None, :], weight[:, None], 0.0)
    return weight_sum[:, None] * probability - at_labels


@kernel(aligned=["CP"], unaligned=["grad_losses", "grad_margins"])
def bias_head_backward_kernel(
    product: tl.tensor,
    class_table: tl.tensor,
    target: tl.tensor,
    score: tl.tensor,
    group: tl.tensor,
    normalisers: tl.tensor,
    tempered_labels: tl.tensor,
    grad_losses: tl.tensor,  # [B], or None
    grad_margins: tl.tensor,  # [B, K], or None
    d_logits: tl.tensor,  # written: [B, CP]
    d_bias: tl.tensor,  # written: [C]
    loss_stride: tl.int64,
    margin_row_stride: tl.int64,
    margin_label_stride: tl.int64,
    B: int,
    K: int,
    C: int,
    CP: int,
    G: int,
    inverse_temperature: float,
) -> None:
    """Write the logits' gradient for a few classes of every row, and so also the whole gradient of their bias."""
    column = tl.program_id(0) * CLASS_MULTIPLE + tl.arange(0, CLASS_MULTIPLE)
    bias_total = tl.zeros([CLASS_MULTIPLE], tl.float32)
    for first_row in range(0, B, ROWS):
        row = (first_row + tl.arange(0, ROWS)).to(tl.int64)
        is_row = row < B
        gradient = tl.zeros([ROWS, CLASS_MULTIPLE], tl.float32)
        group_row = _group_row(class_table, tl.load(group + row, is_row, other=0), G, CP)
        product_row = product + row[:, None] * CP
        bias_row = class_table + 0 * row[:, None]  # the same for every row, but in the mask's shape
        logit, possible_logit, is_possible = _load_logits(
            product_row, bias_row, group_row[:, None], column[None, :], is_row[:, None]
        )
        if grad_losses is not None:
            max_logit = tl.load(normalisers + 4 * row, is_row)
            inverse_sum = tl.load(normalisers + 4 * row + 1, is_row)
            probability = tl.exp(logit - max_logit[:, None]) * inverse_sum[:, None]
            gradient = _softmax_gradient(probability, score + row * K, 1, None, target, row, is_row, column, K)
            gradient *= tl.load(grad_losses + row * loss_stride, is_row)[:, None]
        if grad_margins is not None:
            # A margin is 1 − p, whose gradient is p times that of −log p.
            tempered_max = tl.load(normalisers + 4 * row + 2, is_row)
            inverse_sum = tl.load(normalisers + 4 * row + 3, is_row)
            tempered = tl.exp((possible_logit - tempered_max[:, None]) * inverse_temperature) * inverse_sum[:, None]
            upstream = grad_margins + row * margin_row_stride
            from_margins = _softmax_gradient(
                tempered, upstream, margin_label_stride, tempered_labels, target, row, is_row, column, K
            )
            gradient += tl.where(is_possible, from_margins * inverse_temperature, 0.0)
        gradient = tl.where(is_row[:, None] & (column < C)[None, :], gradient, 0.0)
        tl.store(d_logits + row[:, None] * CP + column[None, :], gradient, is_row[:, None])
        bias_total += tl.sum(gradient, 0)
    tl.store(d_bias + column, bias_total, column < C)


def _table_sizes(args: BiasHeadArgs) -> list[int]:
    """Return the lengths of the class table, the normalisers and the tempered labels, which share one buffer."""
    groups, classes = args.possible.shape
    return [(1 + groups) * round_up(classes, CLASS_MULTIPLE.value), 4 * args.target.shape[0], args.target.numel()]


def _needs_copy(x: Tensor, weight: Tensor) -> bool:
    """Return whether the weight must be padded or cast before the products."""
    return weight.shape[0] % CLASS_MULTIPLE.value != 0 or weight.dtype != x.dtype


def new_workspace(x: Tensor, args: BiasHeadArgs) -> Workspace:
    """Allocate the product [B, CP], the padded weight, which is empty if it is not needed, and the three tables."""
    CP = round_up(args.weight.shape[0], CLASS_MULTIPLE.value)
    product = x.new_empty(x.shape[0], CP)
    padded_weight = x.new_empty(CP if _needs_copy(x, args.weight) else 0, x.shape[1])
    tables = args.score.new_empty(sum(_table_sizes(args)))
    return product, padded_weight, tables


def forward(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Workspace]:
    """Return the losses [B], the margins [B, K] and the filled workspace."""
    workspace = new_workspace(x, args)
    product, padded_weight, tables = workspace
    class_table, normalisers, tempered_labels = tables.split(_table_sizes(args))
    B, K = args.target.shape
    G, C = args.possible.shape
    CP = product.shape[1]
    needs_copy = _needs_copy(x, args.weight)
    losses = tables.new_empty(B)
    margins = tables.new_empty(B, K)

    weight_blocks = triton.cdiv(padded_weight.numel(), COPY_BLOCK.value)
    table_blocks = (1 + G) * triton.cdiv(CP, BLOCK.value)
    bias_head_pad_kernel[(max(weight_blocks, table_blocks),)](
        weight=args.weight.contiguous() if needs_copy else None,
        bias=contiguous_or_none(args.bias),
        possible=args.possible.contiguous(),
        target=args.target,
        group=args.group,
        padded_weight=padded_weight if needs_copy else None,
        class_table=class_table,
        B=B,
        K=K,
        C=C,
        CP=CP,
        M=x.shape[1],
        G=G,
        **warps(8),
    )
    if B:
        weight = padded_weight if needs_copy else args.weight
        torch.mm(x, weight.T, out=product)
        bias_head_kernel[(B,)](
            product=product,
            class_table=class_table,
            target=args.target,
            score=args.score,
            group=args.group,
            losses=losses,
            margins=margins,
            normalisers=normalisers,
            tempered_labels=tempered_labels,
            K=K,
            C=C,
            CP=CP,
            G=G,
            inverse_temperature=1 / args.temperature,
            LABELS=triton.next_power_of_2(max(K, 2)),
            **warps(4),
        )
    return losses, margins, workspace


def backward(
    grad_losses: Tensor | None, grad_margins: Tensor | None, x: Tensor, args: BiasHeadArgs, workspace: Workspace
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias. A result that was not used has the gradient None."""
    product, padded_weight, tables = workspace
    class_table, normalisers, tempered_labels = tables.split(_table_sizes(args))
    B, K = args.target.shape
    G, C = args.possible.shape
    CP = product.shape[1]
    d_logits = torch.empty_like(product)
    d_bias = tables.new_empty(C) if args.bias is None else args.bias.new_empty(C)
    loss_stride = 0 if grad_losses is None else grad_losses.stride(0)
    margin_row_stride, margin_label_stride = (0, 0) if grad_margins is None else grad_margins.stride()

    bias_head_backward_kernel[(CP // CLASS_MULTIPLE.value,)](
        product=product,
        class_table=class_table,
        target=args.target,
        score=args.score,
        group=args.group,
        normalisers=normalisers,
        tempered_labels=tempered_labels,
        grad_losses=grad_losses,
        grad_margins=grad_margins,
        d_logits=d_logits,
        d_bias=d_bias,
        loss_stride=loss_stride,
        margin_row_stride=margin_row_stride,
        margin_label_stride=margin_label_stride,
        B=B,
        K=K,
        C=C,
        CP=CP,
        G=G,
        inverse_temperature=1 / args.temperature,
        **warps(8),
    )
    weight = padded_weight if _needs_copy(x, args.weight) else args.weight
    d_x = d_logits @ weight
    d_weight = (d_logits.T @ x)[:C]
    return d_x, d_weight, d_bias
