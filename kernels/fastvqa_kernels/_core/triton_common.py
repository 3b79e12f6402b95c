"""What the Triton kernels share: assertions, the running softmax, trigonometry and noise."""

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)
_COMPILED = tl.constexpr(not INTERPRETED)

if INTERPRETED:  # the interpreter drops device asserts in any case

    def require(condition: tl.tensor, MESSAGE: tl.constexpr) -> None:
        if tl.min(tl.ravel(condition.to(tl.int32) + tl.zeros([1], tl.int32)), 0) == 0:
            raise AssertionError(MESSAGE)

else:

    @triton.jit
    def require(condition: tl.tensor, MESSAGE: tl.constexpr) -> None:
        tl.device_assert(condition, MESSAGE)


@triton.jit
def accumulate_softmax(top: tl.tensor, total: tl.tensor, z: tl.tensor, AXIS: tl.constexpr) -> tuple:
    """Adds a tile of logits to a running maximum and sum of exponentials. Masked lanes hold −inf."""
    new_top = tl.maximum(top, tl.max(z, AXIS))
    origin = tl.where(new_top == -float("inf"), 0.0, new_top)
    shifted = z - origin if AXIS == 0 else z - origin[:, None]
    return new_top, total * tl.exp(top - origin) + tl.sum(tl.exp(shifted), AXIS)


@triton.jit
def _hardware(NAME: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction, good to about 5e-7."""
    return tl.inline_asm_elementwise(NAME + ".approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _series_sincos(x: tl.tensor) -> tuple:
    """Taylor series after reduction by π. tl.sin keeps a table in local memory for huge angles."""
    k = tl.floor(x * 0.318309886 + 0.5)
    r = x - k * 3.140625 - k * 9.67653590e-4
    q = r * r
    sine = ((((q * (-1 / 39916800) + 1 / 362880) * q - 1 / 5040) * q + 1 / 120) * q - 1 / 6) * q * r + r
    cosine = (((((q * (1 / 479001600) - 1 / 3628800) * q + 1 / 40320) * q - 1 / 720) * q + 1 / 24) * q - 0.5) * q + 1
    sign = 1 - 2 * (k - 2 * tl.floor(k * 0.5))
    return sign * sine, sign * cosine


@triton.jit
def sincos(x: tl.tensor, FAST: tl.constexpr = False) -> tuple:
    """FAST uses the hardware's instructions, which suit angles up to a few π."""
    if FAST and _COMPILED:
        sine, cosine = _hardware("sin", x), _hardware("cos", x)
    else:
        sine, cosine = _series_sincos(x)
    return sine, cosine


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D
    h = (h ^ (h >> 15)) * 0x846CA68B
    return h ^ (h >> 16)


@triton.jit
def normal(seed: tl.tensor, row: tl.tensor, column: tl.tensor, FAST: tl.constexpr = False) -> tl.tensor:
    """noise.normal, for some columns of one row."""
    first = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ row.to(tl.uint32))
    second = _mix(_mix((seed >> 32).to(tl.uint32) + 0x3C6EF372) + first)
    a = _mix((column.to(tl.uint32) ^ first) * 0x2C1B3C6D + second)
    b = _mix(a + first)
    _, cosine = sincos((b >> 8).to(tl.float32) * (3.14159265 / 16777216), FAST)
    uniform = ((a >> 8) + 1).to(tl.float32) * (1 / 16777216)
    logarithm = 0.693147181 * _hardware("lg2", uniform) if FAST and _COMPILED else tl.log(uniform)
    return tl.sqrt(tl.maximum(-2 * logarithm, 0.0)) * cosine


@triton.jit
def random_bits(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The first result of noise.random_bits."""
    first = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ row.to(tl.uint32))
    second = _mix(_mix((seed >> 32).to(tl.uint32) + 0x3C6EF372) + first)
    return _mix((column.to(tl.uint32) ^ first) * 0x2C1B3C6D + second)
