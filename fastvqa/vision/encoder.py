"""A pretrained vision model as a source of grid features. Its record says all that decides them."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastvqa.data.store import Regions
from fastvqa.engine.device import DTYPES, choose_precision
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError
from fastvqa.vision.images import FULL_SIZE, ImageInput, open_image
from fastvqa.vision.preprocessing import Preprocessing
from fastvqa.vision.transformers_model import TransformersModel
from fastvqa.vision.vit import Architecture, VisionTransformer

_GPU_BATCH_SIZE = 32
_CPU_DECODERS = 4  # threads, at most; each may hold a picture at its full size


class Encoder:
    """Averages the model's patches into `grid` × `grid` regions, each followed by the model's summary of the whole
    picture, where it makes one. A `grid` of 0 gives the patches themselves, and no summary.

    docs/encoders.md lists the record's fields. What it lacks of the preprocessing and the hashes is filled in.
    """

    def __init__(self, record: dict[str, Any], device: torch.device) -> None:
        name, revision, tuned = record["name"], record["revision"], record["tuned"]
        self.device, self.grid = device, int(record["grid"])
        dtype = _product_dtype(record["precision"], device)
        self.model: VisionTransformer | TransformersModel
        if tuned:  # with no need of transformers, which takes seconds to import
            path, side = hub.file_of(name, tuned["file"], revision), record["preprocessing"]["side"]
            self.model = VisionTransformer(path, Architecture(**tuned["architecture"]), side, dtype, device)
        else:
            self.model = TransformersModel(name, revision, self.grid, dtype, device)
        mark = "tuned_sha256" if tuned else "sha256"
        if record.get(mark, self.model.sha256) != self.model.sha256:
            raise InputError(f"the weights of {name} are no longer those that made the training features")
        steps = record["preprocessing"]
        if "side" not in steps:
            steps = Preprocessing.of(hub.load("AutoImageProcessor", name, revision=revision), name)._asdict() | steps
        self.preprocessing = Preprocessing(**steps)
        # Down to twice the model's side, what a JPEG's decoder leaves out is finer than the resizing keeps.
        self.draft_side = 2 * self.preprocessing.side if record["reduced_decoding"] else None
        self.record: dict[str, Any] = record | {mark: self.model.sha256, "preprocessing": steps}

    def __call__(self, pictures: Sequence[ImageInput], keys: Sequence[str]) -> Iterator[Regions]:
        """Takes any number of pictures. The next batch is decoded while the model works on this one."""
        on_gpu, cores = self.device.type == "cuda", os.cpu_count() or 1
        size = _GPU_BATCH_SIZE if on_gpu else self.model.cpu_batch_size
        decoders = (
            math.ceil(cores / int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else min(cores, _CPU_DECODERS)
        )
        with ThreadPoolExecutor(decoders) as pool:
            upcoming = pool.map(self.decode, pictures[:size])
            for start in range(0, len(pictures), size):
                squares, sizes = zip(*upcoming, strict=True)
                upcoming = pool.map(self.decode, pictures[start + size : start + 2 * size])
                # A GPU's libraries choose their kernels, and so their rounding, by the batch's size.
                batch = torch.zeros(
                    size if on_gpu else len(squares), *squares[0].shape, dtype=torch.uint8, pin_memory=on_gpu
                )
                np.stack(squares, out=batch.numpy()[: len(squares)])
                grids = self.features(batch.to(self.device, non_blocking=True))[: len(squares)].cpu().numpy()
                boxes = grid_boxes(grids.shape[1])
                for index, (grid, full_size) in enumerate(zip(grids, sizes, strict=True), start):
                    picture = pictures[index]
                    path = str(Path(picture).resolve()) if isinstance(picture, str | PathLike) else None
                    yield Regions(keys[index], grid, boxes * np.tile(full_size, 2), full_size, path)

    def decode(self, picture: ImageInput) -> tuple[NDArray[np.uint8], tuple[int, int]]:
        """The model's square of pixels, and the picture's own size."""
        image = open_image(picture, self.record["white"], self.draft_side)
        return self.preprocessing.resized(image), image.info.get(FULL_SIZE, image.size)

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """From bytes [N, side, side, 3] to [N, regions, width]."""
        with torch.autocast(self.device.type, enabled=False):
            patches, summary = self.model(self.preprocessing.normalised(pixels))
        if not self.grid:
            return patches
        side = math.isqrt(patches.shape[1])
        square = patches.transpose(1, 2).unflatten(2, (side, side))
        means = nn.functional.adaptive_avg_pool2d(square, min(self.grid, side)).flatten(2).transpose(1, 2)
        return means if summary is None else torch.cat([means, summary[:, None].expand_as(means)], 2)


def _product_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the dtype in which this device encodes for a recorded precision.

    A GPU would only emulate int8, and an old one bfloat16. Each gives way to a dtype that is nearer to float32.
    """
    if device.type != "cuda":
        return torch.int8 if precision == "int8" else DTYPES[precision]
    native_half = choose_precision("auto", device)
    if precision == "int8":
        return DTYPES[native_half]
    if precision == "bf16" and native_half != "bf16":
        return torch.float32  # a model that was recorded in bfloat16 may overflow float16
    return DTYPES[precision]


def grid_boxes(count: int) -> np.ndarray:
    """The boxes of a square grid's cells, as shares of the picture's sides."""
    side = math.isqrt(count)
    rows, columns = np.divmod(np.arange(count), side)
    return np.stack([columns, rows, columns + 1, rows + 1], 1) / side
