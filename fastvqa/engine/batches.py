"""Turns a step's question indices into its tensors, either on the host or wholly on the device.

A batch is computed in one or more parts, or micro-batches. Batches are static if every step's tensors have the same
shapes and come from the same addresses, as a CUDA graph and torch.compile need.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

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

_ALIGNMENT = 16  # bytes; kernels load a tensor that starts at a multiple of this with wide instructions
_PREFETCHED_STEPS = 2


class Batches:
    """The source of each step's tensors.

    The loop calls `queue` with an epoch's batches. Each step then calls `advance`, `part` for each of its parts, and
    `finish`. Only `part` and `finish` run inside a CUDA graph.

    Attributes:
        dtype: That of the image features.
        max_images: The number of images to which each part is padded, or None if the batches are not static.
        max_words: The most words that any part holds, or None if the batches are not static.
    """

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, static: bool) -> None:
        self.sampler = sampler
        self.collator = sampler.collator
        self.dtype = dtype
        self.static = static
        self.max_images: int | None = None
        self.max_words: int | None = None
        if static:
            self.max_images, self.max_words = sampler.largest_part()
        self._queued: deque[Indices] = deque()

    def queue(self, batches: Sequence[Indices]) -> None:
        """Announce the batches of the coming steps, in the place of any that are still queued."""
        self._queued = deque(batches)

    def advance(self, indices: Indices) -> None:
        """Move to this batch. If it is not the next in the queue, it replaces the queue."""
        if not self._queued or self._queued[0] is not indices:
            self.queue([indices])
        self._queued.popleft()

    def part(self, index: int) -> Batch:
        """Return the tensors of one part of the current batch."""
        raise NotImplementedError

    def finish(self) -> None:
        """End the current step."""


class HostBatches(Batches):
    """Batches that the collator builds on the host. They serve any features, streamed or not, and pixels."""

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, static: bool) -> None:
        super().__init__(sampler, dtype, static)
        self._parts: list[Batch] = []
        self._loaded: Iterator[list[Batch]] = iter(())  # the parts of each queued batch

    def queue(self, batches: Sequence[Indices]) -> None:
        """Announce the coming batches. On a GPU, they are loaded ahead of their steps."""
        super().queue(batches)
        if self.collator.device.type == "cuda":
            self._loaded = _prefetched(self._load, batches, self.collator.device)
        else:
            self._loaded = map(self._load, batches)

    def advance(self, indices: Indices) -> None:
        """Load this batch. Static batches are copied into the tensors of the first one."""
        super().advance(indices)
        if self.static and self._parts:
            for fixed_part, new_part in zip(self._parts, next(self._loaded), strict=True):
                for fixed, new in zip(fixed_part, new_part, strict=True):
                    fixed.copy_(new)
        else:
            self._parts.clear()  # to free the last batch before the next is loaded
            self._parts = next(self._loaded)

    def part(self, index: int) -> Batch:
        """Return the tensors of one part of the current batch."""
        return self._parts[index]

    def _load(self, indices: Indices) -> list[Batch]:
        parts = self.sampler.padded([indices])[0] if self.static else self.sampler.micro_batches(indices)
        return [self.collator.batch(rows, self.dtype, self.max_images) for rows in parts]


class _SmallTensors(NamedTuple):
    """The fields of a `Batch` without its features, and with `slots` to say where those lie."""

    words: Tensor
    image: Tensor
    slots: Tensor  # the row of `ResidentFeatures` for each of the batch's images
    counts: Tensor
    question_type: Tensor
    target: Tensor
    score: Tensor


class _Placement(NamedTuple):
    """Where one tensor lies in a row of bytes, and how to read it."""

    span: slice
    dtype: torch.dtype
    shape: torch.Size


class DeviceBatches(Batches):
    """Static batches of features that stay on the device, which a CUDA graph can gather with no help from the host.

    `queue` gathers the small tensors of a whole epoch, and packs those of each part into one row of bytes. A step
    reads its row by a counter on the device, and then gathers the features that the row names.
    """

    def __init__(self, sampler: BatchSampler, dtype: torch.dtype, features: ResidentFeatures) -> None:
        super().__init__(sampler, dtype, static=True)
        collator = self.collator
        device = collator.device
        self.features = features
        # Tables with a row for each question
        self._words = torch.from_numpy(collator.words).to(device)
        self._question_type = collator.question_type.to(device)
        self._target = collator.target.to(device)
        self._score = collator.score.to(device)
        self._slot = torch.from_numpy(features.slots(collator.image)).to(device)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)  # the current step, among those queued

        self._layout = []
        row_bytes = 0
        for example in self._gather([sampler.rows[:1]]):
            size = example[0, 0].numel() * example.element_size()
            self._layout.append(_Placement(slice(row_bytes, row_bytes + size), example.dtype, example.shape[2:]))
            row_bytes += size + -size % _ALIGNMENT
        self._packed = torch.zeros(sampler.parts, sampler.steps_per_epoch, row_bytes, dtype=torch.uint8, device=device)

    def queue(self, batches: Sequence[Indices]) -> None:
        """Pack the small tensors of these batches on the device, and point the counter at the first."""
        super().queue(batches)
        for placement, tensor in zip(self._layout, self._gather(batches), strict=True):
            destination = self._packed[:, : len(batches), placement.span].view(placement.dtype)
            destination.copy_(tensor.flatten(2).transpose(0, 1))
        self._cursor.zero_()

    def part(self, index: int) -> Batch:
        """Return the tensors of one part of the batch that the counter points at."""
        row = self._packed[index].index_select(0, self._cursor)[0]
        small = _SmallTensors(*(row[span].view(dtype).view(shape) for span, dtype, shape in self._layout))
        regions = self.features.regions.index_select(0, small.slots)
        boxes = self.features.boxes.index_select(0, small.slots)
        return Batch(
            words=small.words,
            image=small.image,
            regions=regions.to(self.dtype),
            boxes=boxes,
            counts=small.counts,
            group=small.question_type,
            target=small.target,
            score=small.score,
            sentence=small.score.new_empty(0, 0),  # the default is on the CPU, where no stream can record it
        )

    def finish(self) -> None:
        """Move the counter to the next batch."""
        self._cursor.add_(1)

    def _gather(self, batches: Sequence[Indices]) -> _SmallTensors:
        """Return what `Collator.batch` would give for static shapes, for all these batches: [steps, parts, ...]."""
        rows = to_device(self.sampler.padded(batches), self.collator.device)
        is_real = rows != FILLER
        rows = torch.where(is_real, rows, rows[..., :1].clamp_min(0))  # a filler repeats the first row, unlabelled

        # This is `unique` with its inverse, for each part at once, and padded by repeating the last image.
        sorted_slots, order = self._slot[rows].sort(-1)
        sorted_image = F.pad((sorted_slots.diff() != 0).cumsum(-1), (1, 0))
        image = torch.empty_like(sorted_image).scatter_(-1, order, sorted_image)
        assert self.max_images is not None
        slots = sorted_slots[..., -1:].repeat(1, 1, self.max_images).scatter_(-1, sorted_image, sorted_slots)

        return _SmallTensors(
            words=self._words[rows],
            image=image,
            slots=slots,
            counts=self.features.counts[slots],
            question_type=self._question_type[rows],
            target=self._target[rows].where(is_real[..., None], NO_LABEL),
            score=self._score[rows] * is_real[..., None],
        )


def choose_batches(sampler: BatchSampler, dtype: torch.dtype, static: bool) -> Batches:
    """Return `DeviceBatches` if they are to be static and the features are on the device, or else `HostBatches`."""
    source = sampler.collator.source
    if static and isinstance(source, ResidentFeatures):
        return DeviceBatches(sampler, dtype, source)
    return HostBatches(sampler, dtype, static)


def step_memory_bound(model: VQAModel, store: FeatureStore | None) -> int | None:
    """Return a generous bound on the bytes that a GPU needs for a step and its check. Features may take the rest.

    It is None without features, and for a backbone that is not `capturable`. The needs of such a backbone are unknown,
    and it is slow enough for streamed features to keep up with it.
    """
    if store is None or not model.backbone.capturable:
        return None
    settings = model.settings
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    rows = -(-settings.batch_size // settings.accumulate)
    # One float32 tensor with a vector for each region of each question
    activation_bytes = 4 * rows * int(store.counts.max()) * max(store.width, model.backbone.width)
    return (1 << 30) + 8 * weight_bytes + (6 + 2 * settings.members) * activation_bytes


def reads_float16(model: VQAModel) -> bool:
    """Return whether the model can take its features in float16, as they are stored, in any precision.

    That holds if only the CPU's kernel of `fk.projected_attention` sees them: in UpDn, under a built-in method.
    """
    is_built_in = type(model.backbone) is UpDn and not is_import_path(model.settings.member_method)
    return is_built_in and fk.backend_for(model.counts) == "cpu"


def input_dtype(model: VQAModel, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a step in the precision `dtype` is given its image features."""
    if any(isinstance(module, Standardise) for module in model.modules()):
        dtype = torch.float32  # rounding must wait until they are standardised
    if dtype == torch.float32 and reads_float16(model):
        return torch.float16
    return dtype


def _prefetched(
    load: Callable[[Indices], list[Batch]], batches: Sequence[Indices], device: torch.device
) -> Iterator[list[Batch]]:
    """Yield `load` of each batch. A thread loads the next ones on a CUDA stream of its own while a step is computed."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def fetch(indices: Indices) -> tuple[list[Batch], torch.cuda.Event]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return load(indices), stream.record_event()

    def hand_over(fetched: Future[tuple[list[Batch], torch.cuda.Event]]) -> list[Batch]:
        parts, copied = fetched.result()
        main_stream = torch.cuda.current_stream(device)
        main_stream.wait_event(copied)
        for part in parts:
            for tensor in part:
                tensor.record_stream(main_stream)  # or its memory could be reused while the step still reads it
        return parts

    with ThreadPoolExecutor(1) as thread:
        pending: deque[Future[tuple[list[Batch], torch.cuda.Event]]] = deque()
        for indices in batches:
            pending.append(thread.submit(fetch, indices))
            if len(pending) > _PREFETCHED_STEPS:
                yield hand_over(pending.popleft())
        while pending:
            yield hand_over(pending.popleft())
