"""Which questions each training step takes.

A batch is an array of row numbers in the collator. Under `--accumulate` it is computed in several parts, or
micro-batches, and under torchrun each process takes a slice of every part. Where a slice must be longer than the
questions that it has, it is filled up with `FILLER`, which stands for a row without a label.
"""

from collections.abc import Sequence

import numpy as np

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.collator import FILLER, Collator
from fastvqa.data.feature_readers import Indices
from fastvqa.settings import Settings
from fastvqa.utils.distributed import rank, world_size


class BatchSampler:
    """Deals the labelled questions into batches. The order depends on the seed alone, so a run can start at any step.

    Attributes:
        rows: The collator's rows that have a label.
        steps: The number of steps in the whole run.
        parts: The number of micro-batches in each batch.
    """

    def __init__(self, collator: Collator, settings: Settings) -> None:
        self.collator = collator
        self.settings = settings
        self.rows = np.flatnonzero(collator.target[:, 0].numpy() != NO_LABEL)
        self.batch_size = min(settings.batch_size, len(self.rows))
        self.steps_per_epoch = _ceil_div(len(self.rows), self.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        self._part_size = _ceil_div(self.batch_size, settings.accumulate)
        self.parts = _ceil_div(self.batch_size, self._part_size)

    def epoch(self, epoch: int) -> list[Indices]:
        """Return the batches of this epoch, which counts from 0. The last batch may be short."""
        random = np.random.RandomState([self.settings.seed, epoch])
        rows = random.permutation(self.rows)
        if self.settings.batches == "grouped":  # shuffle the images, and keep each one's questions together
            image_position = random.permutation(self.collator.image.max() + 1)
            rows = rows[np.argsort(image_position[self.collator.image[rows]], kind="stable")]
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))

    def micro_batches(self, indices: Indices) -> list[Indices]:
        """Return this process's rows of each part of a batch. Every process gets equally many, and at least one."""
        parts = []
        for start in range(0, self.batch_size, self._part_size):
            part = indices[start : start + self._part_size]
            per_process = max(1, _ceil_div(len(part), world_size()))
            local = part[rank() * per_process : (rank() + 1) * per_process]
            parts.append(np.concatenate([local, np.full(per_process - len(local), FILLER)]))
        return parts

    def padded(self, batches: Sequence[Indices]) -> Indices:
        """Return this process's rows as [steps, parts, rows], filled up so that every step has the same shape."""
        all_rows = np.full((len(batches), self.parts * self._part_size), FILLER)
        for step_rows, indices in zip(all_rows, batches, strict=True):
            step_rows[: len(indices)] = indices
        per_process = _ceil_div(self._part_size, world_size())
        by_part = all_rows.reshape(len(batches), self.parts, -1)
        local = by_part[..., rank() * per_process : (rank() + 1) * per_process]
        return np.pad(local, [(0, 0), (0, 0), (0, per_process - local.shape[2])], constant_values=FILLER)

    def largest_part(self) -> tuple[int, int]:
        """Return the most distinct images, and the most words, in any of this process's parts over the whole run."""
        lengths = (self.collator.words != 0).sum(1)
        max_images = 1
        max_words = 1
        for epoch in range(self.settings.epochs):
            rows = self.padded(self.epoch(epoch))
            rows = np.where(rows != FILLER, rows, rows[..., :1].clip(0))  # the collator repeats the first row too
            sorted_images = np.sort(self.collator.image[rows])
            distinct_images = 1 + (np.diff(sorted_images) != 0).sum(2)
            max_images = max(max_images, int(distinct_images.max()))
            max_words = max(max_words, int(lengths[rows].sum(2).max()))
        return max_images, max_words


def _ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)
