"""Batches from questions: their tensors, their order in training, and their grouping in evaluation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.question import Question
from fastvqa.data.sources import Rows, Source, to_device
from fastvqa.data.store import Store
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.distributed import rank, world
from fastvqa.models.base import Backbone
from fastvqa.settings import Settings

FILLER = -1  # a row that only fills up a batch


class Loader:
    """Makes a batch of any rows of `questions`."""

    def __init__(
        self,
        questions: Sequence[Question],
        vocabulary: Vocabulary,
        backbone: Backbone,
        store: Store | None,
        source: Source,
        device: torch.device,
    ) -> None:
        self.questions, self.source, self.device = questions, source, device
        self.words = backbone.tokenise([q.text for q in questions]).numpy()
        self.group = vocabulary.groups(questions)
        self.target, self.score = vocabulary.targets(questions)
        self.image = np.array([store.rows[q.image] for q in questions]) if store else np.arange(len(questions))

    def batch(self, rows: Rows, dtype: torch.dtype = torch.float32, images: int | None = None) -> Batch:
        """Each image is loaded once. Given `images`, there are exactly that many and no shape depends on `rows`."""
        real = (rows != FILLER)[:, None]
        rows = np.where(rows != FILLER, rows, max(rows[0], 0))
        distinct, image = np.unique(self.image[rows], return_inverse=True)
        words = self.words[rows]
        if images is None:
            words = np.ascontiguousarray(words[:, : words.any(0).sum()])
        else:
            distinct = np.pad(distinct, (0, images - len(distinct)), "edge")
        target, score = np.where(real, self.target.numpy()[rows], NO_LABEL), real * self.score.numpy()[rows]
        small = [
            to_device(torch.from_numpy(a), self.device) for a in (words, image, self.group.numpy()[rows], target, score)
        ]
        return Batch(*small[:2], *self.source(distinct, dtype, images is not None), *small[2:])  # type: ignore[call-arg]

    def by_image(self, size: int) -> list[Rows]:
        """All rows, in batches of about `size` that keep an image's questions together so that it is projected once."""
        order = np.argsort(self.image, kind="stable")
        batches, start = [], 0
        for end in [*(np.flatnonzero(np.diff(self.image[order])) + 1).tolist(), len(order)]:
            if end - start >= size or end == len(order):
                batches += np.array_split(order[start:end], -(-(end - start) // (2 * size)))
                start = end
        return batches


class Part(NamedTuple):
    """What this process computes at once."""

    batch: Batch
    share: float  # of the step's questions that this part holds, over all processes


class Plan:
    """Which questions each step takes. It depends on the seed alone, so a run can start at any step."""

    def __init__(self, loader: Loader, settings: Settings, dtype: torch.dtype, static: bool) -> None:
        self.loader, self.settings, self.dtype, self.static = loader, settings, dtype, static
        self.rows = np.flatnonzero(loader.target[:, 0].numpy() != NO_LABEL)
        self.batch_size = min(settings.batch_size, len(self.rows))
        self.steps_per_epoch = -(-len(self.rows) // self.batch_size)
        self.steps = self.steps_per_epoch * settings.epochs
        self._part_size = -(-self.batch_size // settings.accumulate)
        self._images = self._most_images() if static else None

    def epoch(self, epoch: int) -> list[Rows]:
        random = np.random.RandomState([self.settings.seed, epoch])
        rows = random.permutation(self.rows)
        if self.settings.batches == "grouped":
            place = random.permutation(self.loader.image.max() + 1)
            rows = rows[np.argsort(place[self.loader.image[rows]], kind="stable")]
        return np.split(rows, range(self.batch_size, len(rows), self.batch_size))

    def _own(self, rows: Rows) -> Iterator[tuple[Rows, float]]:
        for start in range(0, len(rows), self._part_size):
            part = rows[start : start + self._part_size]
            each = -(-(self._part_size if self.static else len(part)) // world())
            own = part[rank() * each : (rank() + 1) * each]
            yield np.concatenate([own, np.full(each - len(own), FILLER)]), len(part) / len(rows)

    def _most_images(self) -> int:
        parts = (own for e in range(self.settings.epochs) for rows in self.epoch(e) for own, _ in self._own(rows))
        return max(1, *(len(np.unique(self.loader.image[own[own != FILLER]])) for own in parts))

    def parts(self, rows: Rows) -> list[Part]:
        return [Part(self.loader.batch(own, self.dtype, self._images), share) for own, share in self._own(rows)]


def prefetched(load: Callable[[Rows], list[Part]], steps: Iterable[Rows], device: torch.device) -> Iterator[list[Part]]:
    """On a GPU, a thread reads and copies the next steps on its own stream while this one is computed."""
    if device.type != "cuda":
        yield from map(load, steps)
        return
    stream, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(main)

    def fetch(rows: Rows) -> tuple[list[Part], torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return load(rows), stream.record_event()

    def hand_over(fetched: Future[tuple[list[Part], torch.cuda.Event]]) -> list[Part]:
        parts, copied = fetched.result()
        main.wait_event(copied)
        for part in parts:
            for tensor in part.batch:
                tensor.record_stream(main)
        return parts

    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[tuple[list[Part], torch.cuda.Event]]] = deque()
        for rows in steps:
            ahead.append(thread.submit(fetch, rows))
            if len(ahead) > 2:
                yield hand_over(ahead.popleft())
        while ahead:
            yield hand_over(ahead.popleft())
