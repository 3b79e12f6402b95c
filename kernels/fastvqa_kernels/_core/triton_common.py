"""What the Triton kernels share: assertions, the online softmax, trigonometry and noise."""

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_COMPILED = tl.constexpr(not INTERPRETED)

if INTERPRETED:

    def require(condition: tl.tensor, MESSAGE: tl.constexpr) -> None:
        """Assert that `condition` is true in every lane. The interpreter would ignore `tl.device_assert`."""
        lanes = tl.ravel(condition.to(tl.int32) + tl.zeros([1], tl.int32))  # the sum makes a scalar a vector
        if tl.min(lanes, 0) == 0:
            raise AssertionError(MESSAGE)

else:

    @triton.jit
    def require(condition: tl.tensor, MESSAGE: tl.constexpr) -> None:
        """Assert that `condition` is true in every lane. The kernel must be declared with `checked=True`."""
        tl.device_assert(condition, MESSAGE)


@triton.jit
def accumulate_softmax(max_logit: tl.tensor, total: tl.tensor, logits: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Add a tile of logits to an online softmax. Return the new largest logit, and the new Σ exp(logit − largest).

    The classes lie along AXIS: 0 for one row's vector, and 1 for a tile of several rows. Masked lanes hold −inf.
    """
    new_max = tl.maximum(max_logit, tl.max(logits, AXIS))
    origin = tl.where(new_max == -float("inf"), 0.0, new_max)  # −inf − (−inf) would be NaN
    shifted = logits - origin if AXIS == 0 else logits - origin[:, None]
    return new_max, total * tl.exp(max_logit - origin) + tl.sum(tl.exp(shifted), AXIS)


@triton.jit
def _approximate(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Return "sin", "cos" or "lg2" of x by a single GPU instruction, which is good to about 5e-7."""
    return tl.inline_asm_elementwise(NAME + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _series_sincos(x: tl.tensor) -> tuple:
    """Return sin x and cos x by their Taylor series. tl.sin would keep a table for huge angles in local memory."""
    half_turns = tl.floor(x * 0.318309886 + 0.5)
    r = x - half_turns * 3.140625 - half_turns * 9.67653590e-4  # x − half_turns·π, with π in two parts for accuracy
    q = r * r
    sine = ((((q * (-1 / 39916800) + 1 / 362880) * q - 1 / 5040) * q + 1 / 120) * q - 1 / 6) * q * r + r
    cosine = (((((q * (1 / 479001600) - 1 / 3628800) * q + 1 / 40320) * q - 1 / 720) * q + 1 / 24) * q - 0.5) * q + 1
    sign = 1 - 2 * (half_turns - 2 * tl.floor(half_turns * 0.5))  # −1 after an odd number of half turns
    return sign * sine, sign * cosine


@triton.jit
def sincos(x: tl.tensor, FAST: tl.constexpr = False) -> tuple:
    """Return sin x and cos x. FAST uses the GPU's approximate instructions, which suit angles up to a few π."""
    if FAST and _COMPILED:
        sine = _approximate("sin", x)
        cosine = _approximate("cos", x)
    else:
        sine, cosine = _series_sincos(x)
    return sine, cosine


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """Hash 32 bits to 32 bits."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def _bits_and_row_key(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple:
    """Return 32 random bits for each (row, column), and the row's key, from which a second draw follows."""
    row_key = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ row.to(tl.uint32))
    row_offset = _mix(_mix((seed >> 32).to(tl.uint32) + 0x3C6EF372) + row_key)
    return _mix((column.to(tl.uint32) ^ row_key) * 0x2C1B3C6D + row_offset), row_key


@triton.jit
def random_bits(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Return 32 random bits for each (row, column): the first result of `random_bits` in noise.py."""
    bits, _row_key = _bits_and_row_key(seed, row, column)
    return bits


@triton.jit
def normal(seed: tl.tensor, row: tl.tensor, column: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """Return standard normal numbers for some columns of one row: those of `normal` in noise.py."""
    radius_bits, row_key = _bits_and_row_key(seed, row, column)
    angle_bits = _mix(radius_bits + row_key)
    _, cosine = sincos((angle_bits >> 8).to(tl.float32) * (3.14159265 / 16777216), FAST)
    uniform = ((radius_bits >> 8) + 1).to(tl.float32) * (1 / 16777216)
    logarithm = 0.693147181 * _approximate("lg2", uniform) if FAST and _COMPILED else tl.log(uniform)
    return tl.sqrt(tl.maximum(-2 * logarithm, 0.0)) * cosine
