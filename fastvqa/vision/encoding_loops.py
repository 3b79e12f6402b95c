"""The two ways to keep a device busy with images, while the caller writes the features that are ready.

`encode_in_batches` gives the whole device one batch at a time. `encode_on_each_core` gives each core of a CPU an image
of its own. Both yield an outcome for each image, in order: its regions, or the error that says why it cannot be read.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.regions import Regions
from fastvqa.vision.images import UnreadableImageError
from fastvqa.vision.threads import map_ahead, single_core_workers

_MAX_CPU_DECODERS = 4  # threads that decode at once; each may hold an image at its full size
_WORKERS_PER_DECODER = 4  # with more workers than this for each of those, decoding would be the limit
_IMAGES_AHEAD = 4  # for each core, so that the others go on while the system has paused the one whose result is next


class DecodedImage(NamedTuple):
    """An image that is ready for the model. All fields but `square` become those of its `Regions`."""

    square: NDArray[np.uint8]  # [side, side, 3]
    key: str
    size: tuple[int, int]
    path: str | None = None
    patient: str = ""
    file_hash: str = ""
    is_flat: bool = False

    def with_features(self, features: NDArray[np.float32]) -> Regions:
        """Return the image's regions, given their features [regions, width]."""
        boxes = _cached_grid_boxes(len(features)) * (*self.size, *self.size)
        return Regions(self.key, features, boxes, self.size, self.path, self.patient, self.file_hash, self.is_flat)


Decode = Callable[[int], DecodedImage]  # takes an image's number, and may raise `UnreadableImageError`
Model = Callable[[Tensor], Tensor]  # from bytes [N, side, side, 3] to features [N, regions, width]
Outcome = Regions | UnreadableImageError


def grid_boxes(count: int) -> np.ndarray:
    """Return the boxes [count, 4] of a square grid's cells, row by row, as fractions of the image's sides."""
    side = math.isqrt(count)
    rows, columns = np.divmod(np.arange(count), side)
    return np.stack([columns, rows, columns + 1, rows + 1], 1) / side


_cached_grid_boxes = cache(grid_boxes)


def encode_on_each_core(decode: Decode, count: int, model: Model) -> Iterator[Outcome]:
    """Encode `count` images on a CPU. Each of torch's threads decodes and encodes whole images, one at a time.

    Threads that share an image spin at the end of each operator until the last has finished, which on a busy machine
    takes long. These never wait for each other, and an image's features cannot depend on how many there are.
    """
    decoders = max(_MAX_CPU_DECODERS, torch.get_num_threads() // _WORKERS_PER_DECODER)
    decoding_slots = threading.Semaphore(decoders)
    uses_reference = fk.backend_for(torch.empty(0, device="cpu")) == "reference"  # `fk.backend` holds in one thread

    def encode(number: int) -> Outcome:
        with decoding_slots:
            image = _decoded_or_error(decode, number)
        if isinstance(image, UnreadableImageError):
            return image
        with fk.backend("reference") if uses_reference else nullcontext():
            features = model(torch.from_numpy(np.stack([image.square])))
        return image.with_features(features.numpy()[0])

    return map_ahead(single_core_workers(), encode, range(count), _IMAGES_AHEAD * torch.get_num_threads())


def encode_in_batches(
    decode: Decode, count: int, model: Model, device: torch.device, batch_size: int
) -> Iterator[Outcome]:
    """Encode `count` images, a batch at a time.

    While the caller has one batch's outcomes, a GPU works on the next batch, and threads decode the one after that.
    """
    pool = ThreadPoolExecutor(_decoder_count(device))
    with closing(map_ahead(pool, partial(_decoded_or_error, decode), range(count), batch_size)) as decoded:
        previous = None
        while images := list(islice(decoded, batch_size)):
            launched = _Batch(images, model, device, batch_size)
            if previous:
                yield from previous.outcomes()
            previous = launched
        if previous:
            yield from previous.outcomes()


class _Batch:
    """A batch that has been given to the model. On a GPU, making one only queues the work and the copies."""

    def __init__(
        self, images: Sequence[DecodedImage | UnreadableImageError], model: Model, device: torch.device, size: int
    ) -> None:
        self._images = images
        self._features = torch.empty(0, device="cpu")  # [readable images, regions, width]
        self._copied: torch.cuda.Event | None = None  # until this has passed, `_features` may not be read
        squares = [image.square for image in images if isinstance(image, DecodedImage)]
        if not squares:
            return
        on_gpu = device.type == "cuda"
        # A GPU's libraries choose their kernels, and so their rounding, by the batch's size, so a short one is padded.
        rows = size if on_gpu else len(squares)
        pixels = torch.empty(rows, *squares[0].shape, dtype=torch.uint8, pin_memory=on_gpu)
        np.stack(squares, out=pixels.numpy()[: len(squares)])
        pixels.numpy()[len(squares) :] = 0
        features = model(pixels.to(device, non_blocking=True))
        self._features = features[: len(squares)].to("cpu", non_blocking=True)
        if on_gpu:
            self._copied = torch.cuda.current_stream(device).record_event()

    def outcomes(self) -> Iterator[Outcome]:
        """Wait for this batch, but for none that was launched after it, and yield each image's outcome."""
        if self._copied is not None:
            self._copied.synchronize()
        features = iter(self._features.numpy())
        for image in self._images:
            if isinstance(image, UnreadableImageError):
                yield image
            else:
                yield image.with_features(next(features))


def _decoded_or_error(decode: Decode, number: int) -> DecodedImage | UnreadableImageError:
    try:
        return decode(number)
    except UnreadableImageError as error:
        return error


def _decoder_count(device: torch.device) -> int:
    """Return how many threads decode batches. Beside a GPU, that is this process's part of all the cores."""
    cores = os.cpu_count() or 1
    if device.type == "cuda":
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return math.ceil(cores / processes)
    return min(cores, _MAX_CPU_DECODERS)
