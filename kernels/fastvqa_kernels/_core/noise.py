"""Random numbers as a hash of (seed, row, column), so that every back end draws the same ones and keeps no state.

The C++ and Triton kernels repeat this arithmetic in uint32. Here int64 stands in for it. A seed is a 0-d int64 tensor.
"""

import math

import torch
from torch import Tensor

MASK = 0xFFFFFFFF  # the low 32 bits
DROPOUT_STEPS = 2**24  # a dropout rate is a multiple of 1 / DROPOUT_STEPS


def _multiply(bits: Tensor, factor: int) -> Tensor:
    """Return the low 32 bits of bits · factor. The factor's highest bit is taken apart, or int64 would overflow."""
    by_low_bits = bits * (factor & 0x7FFFFFFF)
    by_high_bit = (bits & (factor >> 31)) << 31
    return (by_low_bits + by_high_bit) & MASK


def _mix(bits: Tensor) -> Tensor:
    """Hash 32 bits to 32 bits."""
    bits = bits & MASK
    bits = _multiply(bits ^ (bits >> 16), 0x7FEB352D)
    bits = _multiply(bits ^ (bits >> 15), 0x846CA68B)
    return bits ^ (bits >> 16)


def _grid(seed: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return the row indices [rows, 1] and the column indices [columns], on the seed's device."""
    return torch.arange(rows, device=seed.device)[:, None], torch.arange(columns, device=seed.device)


def _bits_at(seed: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """Return two draws of 32 random bits for each (row, column). The indices broadcast."""
    row_key = _mix(_mix((seed & MASK) + 0x9E3779B9) ^ row)
    row_offset = _mix(_mix((seed >> 32) + 0x3C6EF372) + row_key)
    bits = _mix(_multiply(column ^ row_key, 0x2C1B3C6D) + row_offset)
    return bits, _mix(bits + row_key)


def random_bits(seed: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Return two tensors [rows, columns] of 32 random bits each."""
    return _bits_at(seed, *_grid(seed, rows, columns))


def normal_at(seed: Tensor, row: Tensor, column: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a standard normal number for each (row, column), by the Box–Muller transform. The indices broadcast."""
    radius_bits, angle_bits = _bits_at(seed, row, column)
    uniform = ((radius_bits >> 8).to(dtype) + 1) / 2**24  # 24 bits, which float32 holds exactly, and never 0
    angle = (angle_bits >> 8).to(dtype) * (math.pi / 2**24)
    return (-2 * uniform.log()).sqrt() * angle.cos()


def normal(seed: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Return standard normal numbers [rows, columns]."""
    return normal_at(seed, *_grid(seed, rows, columns), dtype)


def draw_seed(device: torch.device) -> Tensor:
    """Draw a seed from torch's generator for this device."""
    return torch.randint(2**62, (), device=device)


def checked_dropout(dropout: float) -> float:
    """Check a dropout rate, and round it down to a number that float32 holds, so that back ends drop the same units."""
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return int(dropout * DROPOUT_STEPS) / DROPOUT_STEPS


def keep_mask(seed: Tensor, rows: int, columns: int, dropout: float) -> Tensor:
    """Return a mask [rows, columns] that is true at the units that dropout keeps."""
    bits, _ = random_bits(seed, rows, columns)
    return bits >= int(dropout * 2**32)
