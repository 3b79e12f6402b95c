"""Loads the images of a batch onto the device.

A feature reader is called with rows of a feature store, each of which stands for one image. `feature_reader` chooses
among three kinds: `ResidentFeatures`, a copy that stays on the device; `streaming_reader`, which reads the store for
each batch; and a reader that decodes the image files, for a backbone that reads pixels.
"""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.data.store import FEATURE_BYTES, FeatureStore
from fastvqa.utils.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Indices = NDArray[np.int64]
Pixels = Callable[[Sequence["Image"]], Tensor]  # a backbone's preprocessing, from N images to [N, 3, H, W]

_MAX_RESIDENT_CPU_BYTES = 512 << 20  # of features, or of decoded pixels, that are kept in the host's memory
_LOAD_CHUNK_BYTES = 64 << 20  # read at a time while resident features are loaded
_CAST_CHUNK_BYTES = 4 << 20  # gathered at a time, so that they are still in the CPU's cache when they are cast
_MAX_READ_THREADS = min(8, os.cpu_count() or 1)  # for one batch
_MIN_BYTES_PER_THREAD = 4 << 20  # less is not worth a thread


class LoadedImages(NamedTuple):
    """The fields of a `Batch` that describe its U images."""

    regions: Tensor  # [U, K, D], or pixels [U, 3, H, W]
    boxes: Tensor  # [U, K, 4]
    counts: Tensor  # [U] the number of regions that each image has


class FeatureReader(Protocol):
    """A function that loads images of a feature store onto the device."""

    def __call__(self, rows: Indices, dtype: torch.dtype, static: bool) -> LoadedImages:
        """Load the images of `rows`, with their features in `dtype`.

        With `static`, K is the largest number of regions in the whole store, so that every batch has the same shape.
        Without it, K is the largest among these images.
        """


def feature_reader(
    store: FeatureStore | None,
    pixels: Pixels | None,
    device: torch.device,
    reused: Collection[str] = (),
    dtype: torch.dtype = torch.float32,
    reserve: int | None = None,
) -> FeatureReader:
    """Return the fastest reader that fits into memory.

    Args:
        store: The images' features, or None for data without images.
        pixels: The preprocessing of a backbone that reads pixels, or None for one that reads features.
        device: Where the batches go.
        reused: The keys of the images that will be read many times, and so are worth keeping in memory. If any are
            given, the reader may serve no other images.
        dtype: The dtype in which the features will be asked for.
        reserve: How many bytes must stay free on a GPU. By default, half of what is free now.

    Raises:
        InputError: If the backbone reads pixels, and the data has no image files.
    """
    if pixels:
        if store is None or store.entries.column("path")[0] is None:
            raise InputError("this backbone reads pixels, so it needs data prepared with --images")
        return _pixel_reader(store, pixels, device, cache_bytes=_MAX_RESIDENT_CPU_BYTES if reused else 0)
    if store is None:
        return ResidentFeatures(torch.empty(1, 0, 0, device=device))

    rows = np.unique(np.fromiter(map(store.rows.__getitem__, reused), np.int64))
    needed_bytes = len(rows) * store.counts.max() * store.width * FEATURE_BYTES
    available_bytes = _resident_budget(device, reserve)
    if 0 < needed_bytes <= available_bytes:
        # The store holds float16, so keeping float32 would take twice the memory and add nothing.
        kept_dtype = torch.float16 if dtype == torch.float32 else dtype
        return load_resident(store, rows, device, kept_dtype)
    return streaming_reader(store, device)


def _resident_budget(device: torch.device, reserve: int | None) -> int:
    """Return how many bytes of features may stay on the device."""
    if device.type != "cuda":
        return _MAX_RESIDENT_CPU_BYTES
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if reserve is None:
        return free_bytes // 2
    return free_bytes - reserve


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Return values of the host as a tensor on the device. A copy to a GPU does not wait for it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def _host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised CPU tensor, allocated by NumPy.

    NumPy asks for huge pages. Without them, first touching a batch's regions takes longer than copying them.
    """
    integers = np.empty(shape, dtype=f"i{dtype.itemsize}")  # NumPy has no bfloat16
    return torch.from_numpy(integers).view(dtype)


def streaming_reader(store: FeatureStore, device: torch.device) -> FeatureReader:
    """Return a reader that reads each batch from the store. Features go to a GPU in float16, and are cast there."""
    on_gpu = device.type == "cuda"

    def load(rows: Indices, dtype: torch.dtype, static: bool) -> LoadedImages:
        counts = store.counts[rows]
        max_regions = int(store.counts.max() if static else counts.max())
        shape = (len(rows), max_regions, store.width)
        if on_gpu:
            stored = torch.empty(shape, dtype=torch.float16, pin_memory=True)
        else:
            stored = _host_buffer(shape, torch.float16)
        boxes = np.empty((len(rows), max_regions, 4), dtype=np.float32)
        _read_in_parallel(store, rows, stored.numpy(), boxes)
        if on_gpu or dtype == torch.float16:
            regions = stored.to(device, non_blocking=True).to(dtype)
        else:
            regions = _host_buffer(shape, dtype).copy_(stored)
        return LoadedImages(regions, to_device(boxes, device), to_device(counts, device))

    return load


def _read_in_parallel(
    store: FeatureStore, rows: Indices, features: NDArray[np.float16], boxes: NDArray[np.float32]
) -> None:
    """Do `store.read_into`, with several threads if the batch is large, since one cannot keep up with a GPU."""
    threads = min(_MAX_READ_THREADS, features.nbytes // _MIN_BYTES_PER_THREAD)
    if threads <= 1:
        store.read_into(rows.tolist(), features, boxes)
        return
    row_parts = np.array_split(rows, threads)
    feature_parts = np.array_split(features, threads)
    box_parts = np.array_split(boxes, threads)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(store.read_into, row_parts, feature_parts, box_parts))  # taking the results raises any error


class ResidentFeatures:
    """A feature reader that keeps some of a store's images on the device.

    An image's slot is its position in the tensors here. Data without images has a single slot with no regions, which
    every row maps to.

    Args:
        regions: [slots, K, D] on the device.
        rows: [slots] the store's row of each slot, sorted. None for data without images.
        counts: [slots] the number of regions in each slot. None for data without images.

    Attributes:
        regions: As given.
        boxes: [slots, K, 4] on the device. They are zero until the caller fills them.
        counts: [slots] on the device.
    """

    def __init__(self, regions: Tensor, rows: Indices | None = None, counts: Indices | None = None) -> None:
        if counts is None:
            counts = np.zeros(1, dtype=np.int64)
        self.regions = regions
        self.boxes = regions.new_zeros(*regions.shape[:2], 4, dtype=torch.float32)
        self.counts = torch.from_numpy(counts).to(regions.device)
        self._rows = rows
        self._host_counts = counts  # so that a batch's shape is known without waiting for the device

    def slots(self, rows: Indices) -> Indices:
        """Return the slot of each of the store's rows, which must be among those kept here."""
        if self._rows is None:
            return np.zeros_like(rows)
        return np.searchsorted(self._rows, rows)

    def __call__(self, rows: Indices, dtype: torch.dtype, static: bool) -> LoadedImages:
        """Gather the images of `rows`, as `FeatureReader` describes."""
        slots = self.slots(rows)
        index = to_device(slots, self.regions.device)
        max_regions = self.regions.shape[1] if static else self._host_counts[slots].max()
        boxes = self.boxes[:, :max_regions].index_select(0, index)
        regions = _gather(self.regions[:, :max_regions], index, dtype)
        return LoadedImages(regions, boxes, self.counts[index])


def _gather(table: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `table[index]` in `dtype`. On a CPU, no temporary tensor of the whole result's size is made."""
    has_regions = table.shape[1] > 0
    if table.is_cuda or not has_regions:
        return table.index_select(0, index).to(dtype)
    gathered = _host_buffer((len(index), *table.shape[1:]), dtype)
    if dtype == table.dtype:
        return torch.index_select(table, 0, index, out=gathered)
    chunk_size = max(1, _CAST_CHUNK_BYTES // table[0].nbytes)
    for start in range(0, len(index), chunk_size):
        chunk = slice(start, start + chunk_size)
        gathered[chunk] = table.index_select(0, index[chunk])
    return gathered


def load_resident(store: FeatureStore, rows: Indices, device: torch.device, dtype: torch.dtype) -> ResidentFeatures:
    """Copy some rows of a store to the device, where they are kept in `dtype`. The rows must be sorted."""
    regions = torch.empty(len(rows), store.counts.max(), store.width, dtype=dtype, device=device)
    resident = ResidentFeatures(regions, rows, store.counts[rows])
    read = streaming_reader(store, device)
    chunk_size = max(1, _LOAD_CHUNK_BYTES // regions[0].nbytes)
    for start in range(0, len(rows), chunk_size):
        slots = slice(start, start + chunk_size)
        resident.regions[slots], resident.boxes[slots], _ = read(rows[slots], torch.float16, static=True)
    return resident


def _pixel_reader(store: FeatureStore, pixels: Pixels, device: torch.device, cache_bytes: int) -> FeatureReader:
    """Return a reader that gives pixels in the place of regions, with no boxes.

    The first images that it decodes are kept, up to `cache_bytes`, and are not decoded again.
    """
    cached: dict[int, Tensor] = {}

    def pixels_of(row: int) -> Tensor:
        if row in cached:
            return cached[row]
        image = pixels([store.load_image(row)])
        if (len(cached) + 1) * image.nbytes <= cache_bytes:
            cached[row] = image
        return image

    def load(rows: Indices, dtype: torch.dtype, static: bool) -> LoadedImages:
        images = to_device(torch.cat([pixels_of(row) for row in rows.tolist()]), device)
        return LoadedImages(
            regions=images,
            boxes=images.new_empty(len(rows), 0, 4),
            counts=images.new_zeros(len(rows), dtype=torch.int64),
        )

    return load
