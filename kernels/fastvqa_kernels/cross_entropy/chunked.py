"""How a product that is too large to keep is cut into chunks of rows, or of classes."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_BYTES = 256_000_000
MIN_CHUNK_CLASSES = 1024  # that a chunk is allowed; with fewer, its products and its programs would be mostly idle


def chunk_rows(row_bytes: int, at_least: int = 1) -> int:
    return max(CHUNK_BYTES // row_bytes, at_least, 1)


def max_kept_rows(weight: Tensor, dtype: torch.dtype) -> int:
    """How many rows' worth of logits may wait for the backward pass."""
    return chunk_rows(max(weight.shape[0], 1) * dtype.itemsize, at_least=weight.shape[1])


def even_slices(rows: int, most: int) -> Iterator[slice]:
    count = -(-rows // most)
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def row_chunks(rows: int, row_bytes: int, at_least: int = 1) -> Iterator[slice]:
    """Even slices of the rows, each within CHUNK_BYTES or of no more than `at_least` rows."""
    return even_slices(rows, chunk_rows(row_bytes, at_least))


def class_chunks(x: Tensor, classes: int, multiple: int) -> list[slice]:
    """At least one slice of a weight's rows. All but the last have the same length, a multiple of `multiple`.

    A chunk's logits take half of CHUNK_BYTES at most, and so would its gradient in float32. Each chunk makes a pass
    over x's gradient, so its logits may also be as large as x.
    """
    rows, width = x.shape
    most = chunk_rows(2 * max(rows * x.element_size(), 4 * width, 1), at_least=max(width, MIN_CHUNK_CLASSES))
    count = max(-(-classes // max(most // multiple * multiple, multiple)), 1)
    length = max(-(-classes // (count * multiple)), 1) * multiple
    return [slice(start, min(start + length, classes)) for start in range(0, max(classes, 1), length)]
