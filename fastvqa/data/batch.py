"""What a backbone and a method are given."""

from typing import NamedTuple

from torch import Tensor

NO_LABEL = -100


class Batch(NamedTuple):
    """B questions about U distinct images. A row that only fills up the batch has no label."""

    words: Tensor  # [B, T] from the backbone's `tokenise`; 0 pads
    image: Tensor  # [B] each question's row among the images
    regions: Tensor  # [U, K, D], zero past an image's count; [U, 3, H, W] for a backbone that reads pixels
    boxes: Tensor  # [U, K, 4] left, top, right and bottom, as shares of the image's sides
    counts: Tensor  # [U] regions of each image
    group: Tensor  # [B] question type
    target: Tensor  # [B, A] answer classes, the best first; NO_LABEL pads
    score: Tensor  # [B, A] their soft targets
