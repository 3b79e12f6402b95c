"""Random numbers as a function of (seed, row, column). The C++ and Triton kernels repeat this arithmetic."""

import math

import torch
from torch import Tensor

MASK = 0xFFFFFFFF  # int64 stands in for uint32
DROPOUT_STEPS = 2**24


def _times(h: Tensor, factor: int) -> Tensor:
    """The low 32 bits of the product, with no overflow on the way."""
    return (h * (factor & 0x7FFFFFFF) + ((h & (factor >> 31)) << 31)) & MASK


def _mix(h: Tensor) -> Tensor:
    h = h & MASK
    h = _times(h ^ (h >> 16), 0x7FEB352D)
    h = _times(h ^ (h >> 15), 0x846CA68B)
    return h ^ (h >> 16)


def _grid(seed: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return torch.arange(rows, device=seed.device)[:, None], torch.arange(columns, device=seed.device)


def _bits_at(seed: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    first = _mix(_mix((seed & MASK) + 0x9E3779B9) ^ row)
    second = _mix(_mix((seed >> 32) + 0x3C6EF372) + first)
    bits = _mix(_times(column ^ first, 0x2C1B3C6D) + second)
    return bits, _mix(bits + first)


def random_bits(seed: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Two [rows, columns] tensors of 32 random bits."""
    return _bits_at(seed, *_grid(seed, rows, columns))


def normal_at(seed: Tensor, row: Tensor, column: Tensor, dtype: torch.dtype) -> Tensor:
    """Standard normal numbers, by the Box–Muller transform, at places that broadcast."""
    a, b = ((bits >> 8).to(dtype) for bits in _bits_at(seed, row, column))
    return (-2 * ((a + 1) / 2**24).log()).sqrt() * (b * (math.pi / 2**24)).cos()


def normal(seed: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return normal_at(seed, *_grid(seed, rows, columns), dtype)


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def checked_dropout(dropout: float) -> float:
    """A multiple of 1 / DROPOUT_STEPS, which float32 holds exactly, so that back ends drop the same units."""
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    return int(dropout * DROPOUT_STEPS) / DROPOUT_STEPS


def keep_mask(seed: Tensor, rows: int, columns: int, dropout: float) -> Tensor:
    """[rows, columns], true at the units that dropout keeps."""
    return random_bits(seed, rows, columns)[0] >= int(dropout * 2**32)
