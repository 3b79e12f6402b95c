"""Splits logits that are too large to keep into chunks of rows, or of classes."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_BYTES = 256_000_000  # the memory that a chunk of logits may take
MIN_CHUNK_CLASSES = 1024  # a chunk may always have so many; with fewer, a GPU would be mostly idle


def _ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def chunk_rows(row_bytes: int, at_least: int = 1) -> int:
    """Return how many rows of this size fit in CHUNK_BYTES, or `at_least` if that is more."""
    return max(CHUNK_BYTES // row_bytes, at_least, 1)


def max_kept_rows(weight: Tensor, dtype: torch.dtype) -> int:
    """Return how many rows of logits may be kept for the backward pass: one chunk, or as much as the weight [C, M]."""
    classes, width = weight.shape
    return chunk_rows(max(classes, 1) * dtype.itemsize, at_least=width)


def even_slices(rows: int, max_rows: int) -> Iterator[slice]:
    """Yield the fewest slices of at most `max_rows` that cover the rows. Their lengths differ by one at most."""
    count = _ceil_div(rows, max_rows)
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def row_chunks(rows: int, row_bytes: int, at_least: int = 1) -> Iterator[slice]:
    """Yield even slices of the rows. Each fits in CHUNK_BYTES, or else has no more than `at_least` rows."""
    return even_slices(rows, chunk_rows(row_bytes, at_least))


def class_chunks(x: Tensor, classes: int, multiple: int) -> list[slice]:
    """Return slices of a weight's rows, at least one, for a batch x [B, M].

    All but the last have the same length, which is a multiple of `multiple`. A chunk's logits take half of CHUNK_BYTES
    at most, and so would its part of the weight's gradient in float32. But each chunk makes a pass over x's gradient,
    so its logits may always be as large as x.
    """
    rows, width = x.shape
    logit_bytes = rows * x.element_size()  # of one class
    gradient_bytes = 4 * width
    max_length = chunk_rows(2 * max(logit_bytes, gradient_bytes, 1), at_least=max(width, MIN_CHUNK_CLASSES))
    max_length = max(max_length // multiple, 1) * multiple
    count = max(_ceil_div(classes, max_length), 1)
    length = max(_ceil_div(classes, count * multiple), 1) * multiple  # as even as that many chunks can be
    return [slice(start, min(start + length, classes)) for start in range(0, max(classes, 1), length)]
