"""The head loss in Triton: one program per row, which ends holding the gradient."""

import triton
import triton.language as tl
from torch import Tensor

from .._core.arguments import assert_in_range
from .._core.labels import assert_target, labelled_rows, reduced, weighted
from .._core.triton_common import ROW_CONFIGS, accumulate_softmax, autotune, normal
from ..margin.triton import shift
from .rows import LossArgs


@triton.jit
def _class_term(
    table: tl.tensor, column: tl.tensor, live: tl.tensor, seed: tl.tensor, row: tl.tensor, noise_std: float
) -> tl.tensor:
    """The bias or the noisy margin of these columns."""
    term = tl.zeros(column.shape, tl.float32)
    if table is not None:
        term = tl.load(table + column, live, other=0.0)
    if seed is not None:
        term += noise_std * normal(tl.load(seed), row, column)
    return term


@triton.jit
def _logits(value: tl.tensor, term: tl.tensor, scale: float, KIND: tl.constexpr) -> tuple:
    if KIND == 0:
        z, d_value, d_term = value + term, 1.0, 1.0
    else:
        z, d_value, d_term = shift(value, term, scale, KIND)
    return tl.where(value == -float("inf"), -float("inf"), z), d_value, d_term


@autotune(ROW_CONFIGS, key=["classes", "KIND", "GRADIENT"], restore=["product"])
@triton.jit
def head_loss_kernel(
    product: tl.tensor, target: tl.tensor, score: tl.tensor, table: tl.tensor, group: tl.tensor,
    target_margin: tl.tensor, blend: tl.tensor, seed: tl.tensor, nll: tl.tensor, d_margin: tl.tensor,
    classes: int, groups: int, width: int, first_row: int, scale: float, noise_std: float, smoothing: float,
    KIND: tl.constexpr, GRADIENT: tl.constexpr, LABELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    product += row * classes
    if group is not None:
        table += tl.minimum(tl.maximum(tl.load(group + row), 0), groups - 1) * classes

    k = tl.arange(0, LABELS)
    at = row * width
    label = tl.load(target + at + k, k < width, other=-100)
    labelled = (label >= 0) & (label < classes)
    mass = tl.sum(tl.load(score + at + k, labelled, other=0.0), 0)
    first, class_score = k, tl.zeros([LABELS], tl.float32)  # a class may be labelled more than once
    for j in range(width):
        same = label == tl.load(target + at + j)
        first = tl.where(same, tl.minimum(first, j), first)
        class_score += tl.where(same, tl.load(score + at + j), 0.0)
    leading = labelled & (first == k)

    label_term = _class_term(table, label, labelled, seed, first_row + row, noise_std)
    share = 0.0
    if target_margin is not None:
        share = tl.load(blend)
        label_term = (1 - share) * label_term + share * tl.load(target_margin + at + first, labelled, other=0.0)
    label_value = tl.load(product + label, labelled, other=0.0).to(tl.float32)
    label_z, label_slope, label_d_margin = _logits(label_value, label_term, scale, KIND)

    top, total, z_sum = -float("inf"), 0.0, 0.0
    if target_margin is not None:  # blended classes enter the softmax here, and −inf hides them from the loops
        top, total = accumulate_softmax(top, total, tl.where(leading, label_z, -float("inf")), 0)
        tl.debug_barrier()
        tl.store(product + label, tl.full([LABELS], -float("inf"), tl.float32), leading)
        tl.debug_barrier()
    for start in range(0, classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        live = column < classes
        value = tl.load(product + column, live, other=-float("inf")).to(tl.float32)
        z, slope, d_term = _logits(
            value, _class_term(table, column, live, seed, first_row + row, noise_std), scale, KIND
        )
        top, total = accumulate_softmax(top, total, z, 0)
        if KIND == 0:
            z_sum += tl.sum(tl.where(live & (smoothing > 0), z, 0.0), 0)
    loss = (1 - smoothing) * (top - label_z) + smoothing * (top - z_sum / classes) + tl.log(total)
    tl.store(nll + at + k, tl.where(labelled, loss, 0.0), k < width)

    d_label = tl.zeros([LABELS], tl.float32)
    if GRADIENT:
        factor, floor = mass / total, mass * smoothing / classes
        tl.debug_barrier()
        for start in range(0, classes, BLOCK):
            column = start + tl.arange(0, BLOCK)
            live = column < classes
            value = tl.load(product + column, live, other=0.0).to(tl.float32)
            term = _class_term(table, column, live, seed, first_row + row, noise_std)
            z, slope, d_term = _logits(value, term, scale, KIND)  # noqa: RUF059
            tl.store(product + column, (tl.exp(z - top) * factor - floor) * slope, live)
        d_label = tl.exp(label_z - top) * factor - floor - (1 - smoothing) * class_score
        tl.debug_barrier()
        tl.store(product + label, d_label * label_slope, leading)
    tl.store(d_margin + at + k, tl.where(leading, d_label * label_d_margin * share, 0.0), k < width)


def row_losses(product: Tensor, r: LossArgs, first_row: int, gradient: bool, nll: Tensor, d_margin: Tensor) -> None:
    (rows, classes), width = product.shape, r.target.shape[1]
    groups = 1 if r.table is None else r.table.shape[0]
    assert_target(r.target, classes)
    if r.group is not None:
        assert_in_range("group", r.group, groups)
    if rows:
        head_loss_kernel[(rows,)](
            product, r.target, r.score, r.table, r.group, r.target_margin, r.blend, r.seed, nll, d_margin,
            classes, groups, width, first_row, r.scale, r.noise_std, r.smoothing,
            KIND=r.kind, GRADIENT=gradient, LABELS=triton.next_power_of_2(max(width, 2)),
        )  # fmt: skip


def reduce(nll: Tensor, target: Tensor, score: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """The loss, and what each row's counts for in it."""
    loss, share = weighted(nll, score), nll.new_ones(nll.shape[0])
    return reduced(loss, target, reduction), share.div_(labelled_rows(target)) if reduction == "mean" else share
