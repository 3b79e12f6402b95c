"""What every reader of images checks in a file's header, before it decodes any pixel."""

MAX_PIXELS = 170_000_000  # just below the size at which Pillow itself refuses an image
_MAX_BYTES = 8 * MAX_PIXELS  # of the decoded samples: four channels of 16 bits


def check_size(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Raise `ValueError` if an image of this size is too large to decode."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} × {height} is past the limit of {MAX_PIXELS:,} pixels")
    if width * height * bytes_per_pixel > _MAX_BYTES:
        raise ValueError(
            f"{width} × {height} pixels of {bytes_per_pixel} bytes are past the limit of {_MAX_BYTES:,} bytes"
        )


def check_single(count: int, parts: str) -> None:
    """Raise `ValueError` if a file holds several images, which it calls `parts`."""
    if count > 1:
        raise ValueError(f"it has {count:,} {parts}; save the one that is meant as a file of its own")
