"""Resizing a vision transformer's position embeddings for images of another size than it was trained on."""

import math

from torch import Tensor
from torch.nn.functional import interpolate


def interpolate_positions(
    positions: Tensor, rows: int, columns: int, mode: str = "bicubic", align_corners: bool = False
) -> Tensor:
    """Interpolate the embeddings of a square grid of patches to a grid of another shape.

    Args:
        positions: [side · side, D], row by row, without the embedding of any class token.
        rows: The height of the new grid, in patches.
        columns: Its width.
        mode: As for `torch.nn.functional.interpolate`.
        align_corners: Likewise.

    Returns:
        [rows · columns, D], row by row. It is not contiguous.
    """
    square = positions.T.unflatten(1, (math.isqrt(len(positions)), -1))  # [D, side, side]
    grid = interpolate(square[None], (rows, columns), mode=mode, align_corners=align_corners)[0]
    return grid.flatten(1).T
