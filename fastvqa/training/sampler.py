"""Which questions each training step takes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.collator import FILLER, Collator
from fastvqa.data.sources import Indices
from fastvqa.settings import Settings
from fastvqa.utils.distributed import rank, world_size


class MicroBatch(NamedTuple):
    """What this process computes at once."""

    batch: Batch
    share: float  # of the step's questions that this part holds, over all processes


class BatchSampler:
    """Which questions each step takes. It depends on the seed alone, so a run can start at any step."""

    def __init__(self, collator: Collator, settings: Settings, dtype: torch.dtype, static: bool) -> None:
        self.collator, self.settings, self.dtype, self.static = collator, settings, dtype, static
        self.rows = np.flatnonzero(collator.target[:, 0].numpy() != NO_LABEL)
        self.batch_size = min(settings.batch_size, len(self.rows))
        self.steps_per_epoch = -(-len(self.rows) // self.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        self._part_size = -(-self.batch_size // settings.accumulate)
        self._images = self._most_images() if static else None

    def epoch(self, epoch: int) -> list[Indices]:
        random = np.random.RandomState([self.settings.seed, epoch])
        rows = random.permutation(self.rows)
        if self.settings.batches == "grouped":
            place = random.permutation(self.collator.image.max() + 1)
            rows = rows[np.argsort(place[self.collator.image[rows]], kind="stable")]
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))

    def _own(self, rows: Indices) -> Iterator[tuple[Indices, float]]:
        for start in range(0, len(rows), self._part_size):
            part = rows[start : start + self._part_size]
            each = -(-(self._part_size if self.static else len(part)) // world_size())
            own = part[rank() * each : (rank() + 1) * each]
            yield np.concatenate([own, np.full(each - len(own), FILLER)]), len(part) / len(rows)

    def _most_images(self) -> int:
        parts = (own for e in range(self.settings.epochs) for rows in self.epoch(e) for own, _ in self._own(rows))
        return max(1, *(len(np.unique(self.collator.image[own[own != FILLER]])) for own in parts))

    def parts(self, rows: Indices) -> list[MicroBatch]:
        return [MicroBatch(self.collator.batch(own, self.dtype, self._images), share) for own, share in self._own(rows)]


def prefetched(
    load: Callable[[Indices], list[MicroBatch]], steps: Iterable[Indices], device: torch.device
) -> Iterator[list[MicroBatch]]:
    """On a GPU, a thread reads and copies the next steps on its own stream while this one is computed."""
    if device.type != "cuda":
        yield from map(load, steps)
        return
    stream, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(main)

    def fetch(rows: Indices) -> tuple[list[MicroBatch], torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return load(rows), stream.record_event()

    def hand_over(fetched: Future[tuple[list[MicroBatch], torch.cuda.Event]]) -> list[MicroBatch]:
        parts, copied = fetched.result()
        main.wait_event(copied)
        for part in parts:
            for tensor in part.batch:
                tensor.record_stream(main)
        return parts

    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[tuple[list[MicroBatch], torch.cuda.Event]]] = deque()
        for rows in steps:
            ahead.append(thread.submit(fetch, rows))
            if len(ahead) > 2:
                yield hand_over(ahead.popleft())
        while ahead:
            yield hand_over(ahead.popleft())
