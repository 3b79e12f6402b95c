"""Which questions each training step takes."""

from collections.abc import Sequence

import numpy as np

from fastvqa.data.batch import NO_LABEL
from fastvqa.data.collator import FILLER, Collator
from fastvqa.data.feature_readers import Indices
from fastvqa.settings import Settings
from fastvqa.utils.distributed import rank, world_size


class BatchSampler:
    """The order depends on the seed alone, so a run can start at any step."""

    def __init__(self, collator: Collator, settings: Settings) -> None:
        self.collator, self.settings = collator, settings
        self.rows = np.flatnonzero(collator.target[:, 0].numpy() != NO_LABEL)
        self.batch_size = min(settings.batch_size, len(self.rows))
        self.steps_per_epoch = -(-len(self.rows) // self.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        self._part_size = -(-self.batch_size // settings.accumulate)
        self.parts = -(-self.batch_size // self._part_size)

    def epoch(self, epoch: int) -> list[Indices]:
        random = np.random.RandomState([self.settings.seed, epoch])
        rows = random.permutation(self.rows)
        if self.settings.batches == "grouped":
            place = random.permutation(self.collator.image.max() + 1)
            rows = rows[np.argsort(place[self.collator.image[rows]], kind="stable")]
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))

    def micro_batches(self, indices: Indices) -> list[Indices]:
        """This process's rows of each part of a batch. FILLER gives every process as many, and at least one."""
        parts = []
        for start in range(0, self.batch_size, self._part_size):
            part = indices[start : start + self._part_size]
            each = max(1, -(-len(part) // world_size()))
            local = part[rank() * each : (rank() + 1) * each]
            parts.append(np.concatenate([local, np.full(each - len(local), FILLER)]))
        return parts

    def padded(self, batches: Sequence[Indices]) -> Indices:
        """[steps, parts, rows]: this process's rows, filled up so that every step has the same shape."""
        whole = np.full((len(batches), self.parts * self._part_size), FILLER)
        for row, indices in zip(whole, batches, strict=True):
            row[: len(indices)] = indices
        each = -(-self._part_size // world_size())
        local = whole.reshape(len(batches), self.parts, -1)[..., rank() * each : (rank() + 1) * each]
        return np.pad(local, [(0, 0), (0, 0), (0, each - local.shape[2])], constant_values=FILLER)

    def largest_part(self) -> tuple[int, int]:
        """The most distinct images, and the most words, that one of this process's parts holds in the whole run."""
        lengths, images, words = (self.collator.words != 0).sum(1), 1, 1
        for epoch in range(self.settings.epochs):
            rows = self.padded(self.epoch(epoch))
            rows = np.where(rows != FILLER, rows, rows[..., :1].clip(0))  # as the collator fills them
            distinct = 1 + (np.diff(np.sort(self.collator.image[rows])) != 0).sum(2)
            images, words = max(images, int(distinct.max())), max(words, int(lengths[rows].sum(2).max()))
        return images, words
