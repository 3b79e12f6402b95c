"""From a step's question indices to its tensors, either on the host or wholly on the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import NO_LABEL, Batch
from fastvqa.data.collator import FILLER
from fastvqa.data.feature_readers import Indices, ResidentFeatures, to_device
from fastvqa.data.store import FeatureStore
from fastvqa.engine.sampler import BatchSampler
from fastvqa.methods.model import VQAModel
from fastvqa.models.standardise import Standardise
from fastvqa.models.updn import UpDn
from fastvqa.settings import is_import_path


class Batches:
    """`queue` names the coming steps, and `advance` moves to the next. Only `part` and `finish` run inside a graph.

    With `static`, every step has the same shapes and its tensors come from the same places.
    """

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, static: bool) -> None:
        self.sampler, self.collator, self.dtype = sampler, sampler.collator, dtype
        self.most_images: int | None = None
        self.most_words: int | None = None
        if static:
            self.most_images, self.most_words = sampler.largest_part()
        self._coming: deque[Indices] = deque()

    def queue(self, batches: Sequence[Indices]) -> None:
        self._coming = deque(batches)

    def advance(self, indices: Indices) -> None:
        if not self._coming or self._coming[0] is not indices:
            self.queue([indices])
        self._coming.popleft()

    def part(self, index: int) -> Batch:
        raise NotImplementedError

    def finish(self) -> None:
        """Ends a step."""


class HostBatches(Batches):
    """The collator builds each batch. This serves features that are streamed, and pictures."""

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, static: bool) -> None:
        super().__init__(sampler, dtype, static)
        self._parts: list[Batch] = []

    def _load(self, indices: Indices) -> list[Batch]:
        parts = self.sampler.padded([indices])[0] if self.most_images else self.sampler.micro_batches(indices)
        return [self.collator.batch(rows, self.dtype, self.most_images) for rows in parts]

    def queue(self, batches: Sequence[Indices]) -> None:
        super().queue(batches)
        device = self.collator.device
        self._loaded = _prefetched(self._load, batches, device) if device.type == "cuda" else map(self._load, batches)

    def advance(self, indices: Indices) -> None:
        super().advance(indices)
        if not (self.most_images and self._parts):
            self._parts.clear()  # before the next are loaded
            self._parts = next(self._loaded)
            return
        for slots, part in zip(self._parts, next(self._loaded), strict=True):
            for slot, tensor in zip(slots, part, strict=True):
                slot.copy_(tensor)

    def part(self, index: int) -> Batch:
        return self._parts[index]


class DeviceBatches(Batches):
    """An epoch's small tensors are gathered at its start, one row for each part. A step reads them by a counter."""

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, features: ResidentFeatures) -> None:
        super().__init__(sampler, dtype, static=True)
        self.features, collator = features, self.collator
        tables = torch.from_numpy(collator.words), collator.question_type, collator.target, collator.score
        self._words, self._group, self._target, self._score = (table.to(collator.device) for table in tables)
        self._slot = torch.from_numpy(features.slots(collator.image)).to(collator.device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=collator.device)

        example = self._fields([sampler.rows[:1]])
        self._layout, end = [], 0
        for field in example:  # each starts at a multiple of 16 bytes, so that kernels can load it wide
            size = field[0, 0].numel() * field.element_size()
            self._layout.append((slice(end, end + size), field.dtype, field.shape[2:]))
            end += size + -size % 16
        shape = sampler.parts, sampler.steps_per_epoch, end
        self._packed = torch.zeros(shape, dtype=torch.uint8, device=collator.device)

    def _fields(self, batches: Sequence[Indices]) -> list[Tensor]:
        """What `Collator.batch` gives for static shapes, each [steps, parts, ...], with slots in place of regions."""
        rows = to_device(self.sampler.padded(batches), self.collator.device)
        real = rows != FILLER
        rows = torch.where(real, rows, rows[..., :1].clamp_min(0))
        slots, order = self._slot[rows].sort(-1)
        place = F.pad((slots.diff() != 0).cumsum(-1), (1, 0))
        image = torch.empty_like(place).scatter_(-1, order, place)
        distinct = slots[..., -1:].repeat(1, 1, self.most_images or 1).scatter_(-1, place, slots)
        target, score = self._target[rows].where(real[..., None], NO_LABEL), self._score[rows] * real[..., None]
        return [self._words[rows], image, distinct, self.features.counts[distinct], self._group[rows], target, score]

    def queue(self, batches: Sequence[Indices]) -> None:
        super().queue(batches)
        for (span, dtype, _), field in zip(self._layout, self._fields(batches), strict=True):
            self._packed[:, : len(batches), span].view(dtype).copy_(field.flatten(2).transpose(0, 1))
        self._cursor.zero_()

    def part(self, index: int) -> Batch:
        row = self._packed[index].index_select(0, self._cursor)[0]
        fields = (row[span].view(dtype).view(shape) for span, dtype, shape in self._layout)
        words, image, slots, counts, group, target, score = fields
        regions, boxes = self.features.regions.index_select(0, slots), self.features.boxes.index_select(0, slots)
        return Batch(words, image, regions.to(self.dtype), boxes, counts, group, target, score)

    def finish(self) -> None:
        self._cursor.add_(1)


def step_memory_bound(model: VQAModel, store: FeatureStore | None) -> int | None:
    """A generous bound on the bytes that a GPU needs for a step and its check, or None for a backbone of unknown size.

    Those are slow enough for streaming to keep up with them.
    """
    if store is None or not model.backbone.capturable:
        return None
    settings, weights = model.settings, sum(p.nbytes for p in model.parameters() if p.requires_grad)
    rows = -(-settings.batch_size // settings.accumulate)
    activation = 4 * rows * int(store.counts.max()) * max(store.width, model.backbone.width)
    return (1 << 30) + 8 * weights + (6 + 2 * settings.members) * activation


def reads_float16(model: VQAModel) -> bool:
    """Whether only `fk.projected_attention` sees the features. A CPU's kernel reads them as they are stored."""
    is_built_in = type(model.backbone) is UpDn and not is_import_path(model.settings.member_method)
    return is_built_in and fk.backend_for(model.counts) == "cpu"


def input_dtype(model: VQAModel, dtype: torch.dtype) -> torch.dtype:
    """Features are rounded to the run's `dtype` as they are read, unless the model first standardises them."""
    if any(isinstance(module, Standardise) for module in model.modules()):
        dtype = torch.float32
    return torch.float16 if dtype == torch.float32 and reads_float16(model) else dtype


def choose_batches(sampler: BatchSampler, dtype: torch.dtype, static: bool) -> Batches:
    if static and isinstance(sampler.collator.source, ResidentFeatures):
        return DeviceBatches(sampler, dtype, sampler.collator.source)
    return HostBatches(sampler, dtype, static)


def _prefetched(
    load: Callable[[Indices], list[Batch]], batches: Sequence[Indices], device: torch.device
) -> Iterator[list[Batch]]:
    """A thread reads and copies the next steps on its own stream while this one is computed."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def fetch(indices: Indices) -> tuple[list[Batch], torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return load(indices), stream.record_event()

    def hand_over(fetched: Future[tuple[list[Batch], torch.cuda.Event]]) -> list[Batch]:
        (parts, copied), main = fetched.result(), torch.cuda.current_stream(device)
        main.wait_event(copied)
        for part in parts:
            for tensor in part:
                tensor.record_stream(main)
        return parts

    with ThreadPoolExecutor(1) as thread:
        ahead: deque[Future[tuple[list[Batch], torch.cuda.Event]]] = deque()
        for indices in batches:
            ahead.append(thread.submit(fetch, indices))
            if len(ahead) > 2:
                yield hand_over(ahead.popleft())
        while ahead:
            yield hand_over(ahead.popleft())
