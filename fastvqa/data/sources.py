"""Where a batch's images come from: the store on disk, a copy on the device, or the image files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from fastvqa.data.images import open_image
from fastvqa.data.store import FeatureStore
from fastvqa.utils.errors import InputError
from fastvqa_kernels._core.memory import empty

Indices = NDArray[np.int64]
Pixels = Callable[[Sequence[Image]], Tensor]
Loaded = tuple[Tensor, Tensor, Tensor]  # a batch's regions, boxes and count
_RESIDENT_ON_CPU = 512 << 20  # bytes


class FeatureReader(Protocol):
    def __call__(self, rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        """`static` asks for the same number of regions in every batch."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def feature_reader(store: FeatureStore | None, pixels: Pixels | None, device: torch.device) -> FeatureReader:
    """`pixels` belongs to a backbone that reads the image files themselves."""
    if pixels:
        if store is None or store.entries[0].path is None:
            raise InputError("this backbone reads pixels, so it needs data prepared with --images")
        return _from_files(store, pixels, device)
    if store is None:
        return lambda rows, dtype, static: _no_regions(torch.empty(0, 0, 0, device=device))
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _RESIDENT_ON_CPU
    fits = 2 * len(store.counts) * store.counts.max() * store.width <= room
    return (resident if fits else streamed)(store, device)


def _no_regions(pixels: Tensor) -> Loaded:
    return pixels, pixels.new_empty(len(pixels), 0, 4), pixels.new_zeros(len(pixels), dtype=torch.int64)


def streamed(store: FeatureStore, device: torch.device) -> FeatureReader:
    def load(rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        counts = store.counts[rows]
        most = (store.counts if static else counts).max()
        on_gpu = device.type == "cuda"  # half precision crosses the bus, and widens on the other side
        shape = len(rows), int(most), store.width
        regions = (
            torch.empty(shape, dtype=torch.float16, pin_memory=True) if on_gpu else empty(torch.empty(0), shape, dtype)
        )
        boxes = np.zeros((len(rows), most, 4), dtype=np.float32)
        for slot, place, (features, corners) in zip(regions, boxes, store.read(rows.tolist()), strict=True):
            slot[: len(features)] = torch.from_numpy(features)
            place[: len(features)] = corners
            if len(features) < most:
                slot[len(features) :] = 0
        small = (to_device(torch.from_numpy(array), device) for array in (boxes, counts))
        return regions.to(device, non_blocking=True).to(dtype), next(small), next(small)

    return load


def resident(store: FeatureStore, device: torch.device) -> FeatureReader:
    total, most = len(store.counts), store.counts.max()
    regions = torch.empty(total, most, store.width, dtype=torch.float16, device=device)
    boxes, count = torch.empty(total, most, 4, device=device), torch.from_numpy(store.counts).to(device)
    read = streamed(store, device)
    for start in range(0, total, 256):
        part = slice(start, start + 256)
        regions[part], boxes[part], _ = read(np.arange(total)[part], torch.float16, True)

    def load(rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        index, used = to_device(torch.from_numpy(rows), device), most if static else store.counts[rows].max()
        return regions[:, :used].index_select(0, index).to(dtype), boxes[:, :used].index_select(0, index), count[index]

    return load


def _from_files(store: FeatureStore, pixels: Pixels, device: torch.device) -> FeatureReader:
    def load(rows: Indices, dtype: torch.dtype, static: bool) -> Loaded:
        images = torch.cat([pixels([open_image(Path(str(store.entries[row].path)))]) for row in rows])
        return _no_regions(to_device(images, device))

    return load
