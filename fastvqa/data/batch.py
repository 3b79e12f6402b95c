"""The batch of tensors that a backbone and a method are given."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_LABEL = -100  # pads `Batch.target`


class Batch(NamedTuple):
    """B questions about U distinct images. Questions about the same image share its row of `regions`.

    T is the number of tokens, K of regions, D of a region's features and A of a question's answers; each is padded to
    one length. A question that only fills the batch up to its size has `NO_LABEL` for all its targets.

    Attributes:
        words: [B, T] token ids from the backbone's `tokenise`, padded with 0.
        image: [B] each question's row in `regions`, `boxes` and `counts`.
        regions: [U, K, D] region features, which are zero past an image's count. For a backbone that reads pixels, it
            is the images [U, 3, H, W] instead.
        boxes: [U, K, 4] each region's left, top, right and bottom, as fractions of the image's sides.
        counts: [U] the number of regions that each image has.
        group: [B] the index of each question's type, such as "how many".
        target: [B, A] the classes of each question's answers, the best first, padded with `NO_LABEL`.
        score: [B, A] the soft targets of those classes, from 0 to 1.
        sentence: [B, S] the frozen `--text-encoder`'s vector for each question whose wording is new to the trained
            model, and zeros for the others. It is empty in training, and wherever there is no such question.
    """

    words: Tensor
    image: Tensor
    regions: Tensor
    boxes: Tensor
    counts: Tensor
    group: Tensor
    target: Tensor
    score: Tensor
    sentence: Tensor = torch.empty(0, 0)
