"""Triton device functions that turn a row's cosines into margin logits. reference.py has the same in plain PyTorch.

`column` is a vector of classes, some of which may lie past the last one. A class has CENTERS consecutive cosines, one
for each of its sub-centres, of which the largest counts. KIND is "arc" for cos(θ + m), "cos" for cos θ − m, or "none".
FAST allows the GPU's approximate sine, cosine and logarithm. An option that is None is left out of the build.
"""

import triton
import triton.language as tl

from .._core.triton_common import normal, require, sincos
from . import rows

MAX_MARGIN = tl.constexpr(rows.MAX_MARGIN)


@triton.jit
def apply_margin(cosine: tl.tensor, margin: tl.tensor, KIND: tl.constexpr, FAST: tl.constexpr) -> tuple:
    """Return the cosine with its margin, and that value's derivatives by the cosine and by the margin."""
    if KIND == "none":
        value = cosine
        by_cosine = 1.0
        by_margin = 0.0
    elif KIND == "cos":
        value = cosine - margin
        by_cosine = 1.0
        by_margin = -1.0
    else:
        sin_m, cos_m = sincos(margin, FAST)
        sine_squared = (1 - cosine) * (1 + cosine)
        past_pi = cosine <= -cos_m  # there cos(θ + m) would rise again, so cos θ − m·sin m takes its place
        # At the poles the sine's derivative is infinite, and counts as 0.
        inverse_sine = tl.where(sine_squared > 1e-12, tl.rsqrt(tl.maximum(sine_squared, 1e-12)), 0.0)
        sine = sine_squared * inverse_sine
        value = tl.where(past_pi, cosine - margin * sin_m, cosine * cos_m - sine * sin_m)
        by_cosine = tl.where(past_pi, 1.0, cos_m + cosine * inverse_sine * sin_m)
        by_margin = -tl.where(past_pi, sin_m + margin * cos_m, cosine * sin_m + sine * cos_m)
    return value, by_cosine, by_margin


@triton.jit
def require_radians(margin: tl.tensor) -> None:
    """Assert that no margin is above π. NaN passes, and shows in the loss."""
    require(~(tl.abs(margin) > MAX_MARGIN), "a margin is above pi: margins are in radians, not degrees")


@triton.jit
def nearest_center(product: tl.tensor, column: tl.tensor, mask: tl.tensor, CENTERS: tl.constexpr) -> tuple:
    """Load each class's largest cosine from the row at `product`. Return it, and which sub-centre has it."""
    cosine = tl.load(product + column * CENTERS, mask, other=0.0).to(tl.float32)
    center = tl.zeros_like(column)
    for j in tl.static_range(1, CENTERS):
        candidate = tl.load(product + column * CENTERS + j, mask, other=0.0).to(tl.float32)
        nearer = (candidate > cosine) | (candidate != candidate)  # NaN wins, as in torch.max
        cosine = tl.where(nearer, candidate, cosine)
        center = tl.where(nearer, j, center)
    return cosine, center


@triton.jit
def exact_products(
    x: tl.tensor, weight_rows: tl.tensor, feature_stride: int, features: int, mask: tl.tensor, STEP: tl.constexpr
) -> tuple:
    """Return x·w, x·x and w·w in float32, for the row at `x` and each row w that `weight_rows` points at.

    It takes STEP features at a time, and skips the rows where `mask` is false.
    """
    xw = tl.zeros(mask.shape, tl.float32)
    xx = 0.0
    ww = tl.zeros(mask.shape, tl.float32)
    for start in range(0, features, STEP):
        i = start + tl.arange(0, STEP)
        pointers = weight_rows[:, None] + i[None, :].to(tl.int64) * feature_stride
        x_part = tl.load(x + i, i < features, other=0.0).to(tl.float32)
        w_part = tl.load(pointers, mask[:, None] & (i < features)[None, :], other=0.0).to(tl.float32)
        xw += tl.sum(x_part[None, :] * w_part, 1)
        xx += tl.sum(x_part * x_part, 0)
        ww += tl.sum(w_part * w_part, 1)
    return xw, xx, ww


@triton.jit
def exact_nearest_center(
    x: tl.tensor,
    weight: tl.tensor,
    features: int,
    label: tl.tensor,
    labelled: tl.tensor,
    CENTERS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """Return what `nearest_center` does for a row's labels, but computed in float32 from the row and the weight.

    Near 1, a half-precision cosine has lost its angle.
    """
    cosine = tl.zeros(label.shape, tl.float32)
    center = tl.zeros_like(label)
    for j in tl.static_range(CENTERS):
        weight_rows = weight + (label.to(tl.int64) * CENTERS + j) * features
        xw, xx, ww = exact_products(x, weight_rows, 1, features, labelled, STEP)
        candidate = xw / tl.sqrt_rn(tl.where(xx * ww == 0, 1.0, xx * ww))  # rounding has moved the lengths off 1
        nearer = (candidate > cosine) | (candidate != candidate) | (j == 0)
        cosine = tl.where(nearer, candidate, cosine)
        center = tl.where(nearer, j, center)
    return cosine, center


@triton.jit
def store_at_center(
    product: tl.tensor, column: tl.tensor, mask: tl.tensor, value: tl.tensor, center: tl.tensor, CENTERS: tl.constexpr
) -> None:
    """Store each class's value at its sub-centre `center` in the row at `product`, and 0 at its other sub-centres."""
    for j in tl.static_range(CENTERS):
        tl.store(product + column * CENTERS + j, tl.where(center == j, value, 0.0), mask)


@triton.jit
def class_margins(
    table: tl.tensor,
    fixed_margin: float,
    seed: tl.tensor,
    noise_std: float,
    row: tl.tensor,
    column: tl.tensor,
    classes: int,
    CHECK: tl.constexpr,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Return these classes' margins, from `table` or else `fixed_margin`, plus their noise. CHECK asserts radians."""
    margin = tl.zeros(column.shape, tl.float32) + fixed_margin
    if table is not None:
        margin = tl.load(table + column, column < classes, other=0.0).to(tl.float32)
        if CHECK:
            require_radians(tl.max(tl.abs(margin), 0))
    if seed is not None:
        margin += noise_std * normal(tl.load(seed), row, column, FAST)
    return margin


@triton.jit
def checked_group(group: tl.tensor, row: tl.tensor, groups: int) -> tl.tensor:
    """Load the row's group and assert that it is in range. Return it clamped, so that no load goes astray."""
    index = tl.load(group + row)
    require((index >= 0) & (index < groups), "group is out of range")
    return tl.minimum(tl.maximum(index, 0), groups - 1)


@triton.jit
def target_margins(
    table: tl.tensor,
    fixed_margin: float,
    row: tl.tensor,
    labels_per_row: int,
    slot: tl.tensor,
    first_slot: tl.tensor,
    labelled: tl.tensor,
) -> tl.tensor:
    """Return the target margin of each of a row's labels. A class that is labelled twice has that of its first slot."""
    margin = tl.zeros(slot.shape, tl.float32) + fixed_margin
    if table is not None:
        require_radians(tl.load(table + row * labels_per_row + slot, labelled, other=0.0).to(tl.float32))
        margin = tl.load(table + row * labels_per_row + first_slot, labelled, other=0.0).to(tl.float32)
    return margin


@triton.jit
def margin_logits(
    product: tl.tensor,
    margin: tl.tensor,
    scale: float,
    column: tl.tensor,
    classes: int,
    extent: int,
    KIND: tl.constexpr,
    CENTERS: tl.constexpr,
    FAST: tl.constexpr,
) -> tuple:
    """Load some classes' cosines from the row at `product`, which may be read up to class `extent`.

    Returns:
        Their logits, the logits' derivatives by the cosine and by the scale, and their nearest sub-centres. A logit is
        −inf past the last class, and where the cosine was set to −inf to hide its class.
    """
    cosine, center = nearest_center(product, column, column < extent, CENTERS)
    shown = (column < classes) & (cosine != -float("inf"))
    value, by_cosine, _by_margin = apply_margin(tl.where(shown, cosine, 0.0), margin, KIND, FAST)
    return tl.where(shown, scale * value, -float("inf")), scale * by_cosine, value, center
