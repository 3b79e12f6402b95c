"""How a product that is too large to keep is cut into chunks of rows."""

from collections.abc import Iterator

CHUNK_BYTES = 256_000_000


def chunk_rows(row_bytes: int, at_least: int = 1) -> int:
    return max(CHUNK_BYTES // row_bytes, at_least, 1)


def chunks(rows: int, row_bytes: int, at_least: int = 1) -> Iterator[slice]:
    """Even slices of the rows, each within CHUNK_BYTES or of no more than `at_least` rows."""
    count = -(-rows // chunk_rows(row_bytes, at_least))
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))
