"""Where a batch's images come from: the store on disk, a copy on the device, or the image files."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastvqa.data.store import FeatureStore
from fastvqa.utils.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Indices = NDArray[np.int64]
Pixels = Callable[[Sequence["Image"]], Tensor]
Loaded = tuple[Tensor, Tensor, Tensor]  # a batch's regions, boxes and count
_RESIDENT_ON_CPU = 512 << 20  # bytes
_LOADED_AT_ONCE = 64 << 20  # bytes
_READERS = min(8, os.cpu_count() or 1)  # threads that read one batch
_READER_BYTES = 4 << 20  # the least that is worth a thread
_CACHED = 4 << 20  # bytes that are gathered at once, so that they are still in the cache when they are cast


class FeatureReader(Protocol):
    def __call__(self, rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        """`static` asks for the same number of regions in every batch."""


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy asks for huge pages. Without them, first touching a batch's regions takes longer than copying them."""
    return torch.from_numpy(np.empty(shape, dtype=f"i{dtype.itemsize}")).view(dtype)


def feature_reader(
    store: FeatureStore | None,
    pixels: Pixels | None,  # of a backbone that reads the image files themselves
    device: torch.device,
    reused: Collection[str] = (),  # images that will be read many times; the reader then serves these alone
    dtype: torch.dtype = torch.float32,  # in which they will be asked for
    reserve: int | None = None,  # bytes that must stay free on a GPU; by default, half of what is
) -> FeatureReader:
    if pixels:
        if store is None or store.entries[0].path is None:
            raise InputError("this backbone reads pixels, so it needs data prepared with --images")
        return _from_files(store, pixels, device, room=_RESIDENT_ON_CPU if reused else 0)
    if store is None:
        return ResidentFeatures(torch.empty(1, 0, 0, device=device))
    rows = np.unique([store.rows[key] for key in reused])
    room = _RESIDENT_ON_CPU
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        room = free // 2 if reserve is None else free - reserve
    if 0 < 2 * len(rows) * store.counts.max() * store.width <= room:
        return resident(store, rows, device, torch.float16 if dtype == torch.float32 else dtype)
    return streamed(store, device)


def streamed(store: FeatureStore, device: torch.device) -> FeatureReader:
    """Threads share the reading, since one cannot keep up with a GPU. Half precision crosses the bus."""

    def load(rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        counts = store.counts[rows]
        shape = len(rows), int((store.counts if static else counts).max()), store.width
        on_gpu = device.type == "cuda"
        half = torch.empty(shape, dtype=torch.half, pin_memory=True) if on_gpu else _host_buffer(shape, torch.half)
        boxes = np.empty((*shape[:2], 4), dtype=np.float32)
        readers = min(_READERS, half.nbytes // _READER_BYTES)
        if readers > 1:
            with ThreadPoolExecutor(readers) as threads:
                list(threads.map(store.read_into, *(np.array_split(a, readers) for a in (rows, half.numpy(), boxes))))
        else:
            store.read_into(rows.tolist(), half.numpy(), boxes)
        if on_gpu or dtype == torch.float16:
            regions = half.to(device, non_blocking=True).to(dtype)
        else:
            regions = _host_buffer(shape, dtype).copy_(half)
        return regions, to_device(boxes, device), to_device(counts, device)

    return load


class ResidentFeatures:
    """Some of a store's images on the device, each in a slot. Data without images has one slot, with no regions."""

    def __init__(self, regions: Tensor, rows: Indices | None = None, counts: Indices | None = None) -> None:
        self.regions, self.boxes = regions, regions.new_zeros(*regions.shape[:2], 4, dtype=torch.float32)
        self._rows, self._counts = rows, np.zeros(1, dtype=np.int64) if counts is None else counts
        self.counts = torch.from_numpy(self._counts).to(regions.device)

    def slots(self, rows: Indices) -> Indices:
        return np.zeros_like(rows) if self._rows is None else np.searchsorted(self._rows, rows)

    def __call__(self, rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        slots = self.slots(rows)
        index = to_device(slots, self.regions.device)
        used = self.regions.shape[1] if static else self._counts[slots].max()
        table, boxes = self.regions[:, :used], self.boxes[:, :used].index_select(0, index)
        if table.is_cuda or not used:
            return table.index_select(0, index).to(dtype), boxes, self.counts[index]
        regions = _host_buffer((len(slots), *table.shape[1:]), dtype)
        if dtype == table.dtype:
            return torch.index_select(table, 0, index, out=regions), boxes, self.counts[index]
        for start in range(0, len(slots), step := max(1, _CACHED // table[0].nbytes)):
            regions[start : start + step] = table.index_select(0, index[start : start + step])
        return regions, boxes, self.counts[index]


def resident(store: FeatureStore, rows: Indices, device: torch.device, dtype: torch.dtype) -> ResidentFeatures:
    """`rows` are sorted."""
    table = torch.empty(len(rows), store.counts.max(), store.width, dtype=dtype, device=device)
    features, read = ResidentFeatures(table, rows, store.counts[rows]), streamed(store, device)
    at_once = max(1, _LOADED_AT_ONCE // table[0].nbytes)
    for start in range(0, len(rows), at_once):
        slots = slice(start, start + at_once)
        features.regions[slots], features.boxes[slots], _ = read(rows[slots], torch.float16, True)
    return features


def _from_files(store: FeatureStore, pixels: Pixels, device: torch.device, room: int) -> FeatureReader:
    """The first pictures, up to `room` bytes of pixels, are decoded only once."""
    kept: dict[int, Tensor] = {}

    def decode(row: int) -> Tensor:
        image = pixels([store.load_image(row)])
        if (len(kept) + 1) * image.nbytes <= room:
            kept[row] = image
        return image

    def load(rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        images = to_device(torch.cat([kept[row] if row in kept else decode(row) for row in rows.tolist()]), device)
        return images, images.new_empty(len(rows), 0, 4), images.new_zeros(len(rows), dtype=torch.int64)

    return load
