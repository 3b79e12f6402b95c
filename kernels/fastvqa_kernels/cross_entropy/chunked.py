"""How a product that is too large to keep is cut into chunks of rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_BYTES = 256_000_000


def chunk_rows(row_bytes: int, at_least: int = 1) -> int:
    return max(CHUNK_BYTES // row_bytes, at_least, 1)


def kept_rows(weight: Tensor, dtype: torch.dtype) -> int:
    """How many rows' worth of logits may wait for the backward pass."""
    return chunk_rows(max(weight.shape[0], 1) * dtype.itemsize, at_least=weight.shape[1])


def even_slices(rows: int, most: int) -> Iterator[slice]:
    count = -(-rows // most)
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def chunks(rows: int, row_bytes: int, at_least: int = 1) -> Iterator[slice]:
    """Even slices of the rows, each within CHUNK_BYTES or of no more than `at_least` rows."""
    return even_slices(rows, chunk_rows(row_bytes, at_least))
