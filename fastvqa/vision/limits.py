"""What every reader of images checks in a file's header, before it decodes any pixel."""

MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses an image; a service may lower it
_BYTES_PER_PIXEL = 8  # that so large an image may have when decoded: four channels of 16 bits


def check_size(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Raise `ValueError` if an image of this size is too large to decode."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")
    max_bytes = _BYTES_PER_PIXEL * MAX_PIXELS
    if width * height * bytes_per_pixel > max_bytes:
        raise ValueError(
            f"{width} × {height} pixels of {bytes_per_pixel} bytes are past the limit of {max_bytes:,} bytes"
        )


def check_single(count: int, parts: str) -> None:
    """Raise `ValueError` if a file holds several images, which it calls `parts`."""
    if count > 1:
        raise ValueError(f"it has {count:,} {parts}; save the one that is meant as a file of its own")
