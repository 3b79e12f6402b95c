"""An attention map: boxes over an image, each weighted by how much the model's answer relied on it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SALIENT_RATIO = 1.25  # a box stands out if its weight is more than this many times the mean weight


class Attention(NamedTuple):
    """Where a model looked in an image to answer one question.

    Attributes:
        boxes: [K, 4] left, top, right and bottom, as fractions of the image's sides.
        weights: [K] one for each box. They sum to 1, or are all 0 if no part of the image matters.
        by_occlusion: Whether each weight measures the drop in the answer's probability when its box is hidden.
            Otherwise the weights are the backbone's own attention.
    """

    boxes: NDArray[np.float32]
    weights: NDArray[np.float32]
    by_occlusion: bool

    def salient_box(self) -> int | None:
        """Return the index of the heaviest box, or None if the weights are too even for it to stand out."""
        if self.weights.max() > _SALIENT_RATIO * self.weights.mean():
            return int(self.weights.argmax())
        return None
