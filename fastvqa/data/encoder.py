"""A pretrained vision model as a source of grid features."""

import hashlib
import inspect
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fastvqa.data.images import WHITE_POINT, Picture, picture_reader
from fastvqa.data.store import Regions
from fastvqa.utils import hub
from fastvqa.utils.device import DTYPES, autocast, choose_precision
from fastvqa.utils.errors import InputError

DEFAULT = "google/siglip-base-patch16-224"
GRID = 3  # left, middle and right; top, middle and bottom
_BATCH_SIZE = {"cpu": 8, "cuda": 64}
_DECODERS = 4  # threads; each holds one picture at its full size


class _Decoded(NamedTuple):
    pixels: Tensor  # [3, side, side]
    size: tuple[int, int]  # of the picture as it came


def _vision_tower(model: Any) -> Any:
    return getattr(model, "vision_model", model)  # CLIP and SigLIP have two towers


class Encoder:
    """Averages the model's patches into `grid` × `grid` regions, each followed by the model's summary of the whole
    picture, where it makes one. A `grid` of 0 gives the patches themselves, and no summary.
    """

    def __init__(self, name: str, device: torch.device, grid: int = GRID, precision: str = "auto") -> None:
        if grid < 0:
            raise InputError(f"--grid must be 0 or more, got {grid}")
        self.device, self.grid, self.dtype = device, grid, DTYPES[choose_precision(precision, device)]
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.model = hub.load_model("AutoModel", name, _vision_tower, unused=["pooler"]).eval().to(device)
        if "pixel_values" not in inspect.signature(self.model.forward).parameters:
            raise InputError(f"--encoder {name} is not a vision model")
        self.processor = hub.load("AutoImageProcessor", name)
        self.reading = dict(WHITE_POINT)  # how a picture of more than 8 bits is read
        blank = Image.new("RGB", (256, 256))
        self.side = self.processor(blank, return_tensors="pt")["pixel_values"].shape[-1]

    @classmethod
    def matching(cls, identity: dict[str, str], device: torch.device) -> Self:
        """The encoder that made a run's features. In float32, an answer does not depend on the rest of its batch."""
        encoder = cls(identity["name"], device, int(identity["grid"]), "fp32")
        encoder.reading = {key: identity[key] for key in WHITE_POINT}
        if encoder.identity()["sha256"] != identity["sha256"]:
            raise InputError(f"the weights of {identity['name']} are no longer those that made the training features")
        return encoder

    def identity(self) -> dict[str, str]:
        """What makes the features. `sha256` covers the weights and the grid."""
        digest = hashlib.sha256(f"grid {self.grid}".encode() if self.grid else b"")
        for name, tensor in self.model.state_dict().items():
            if "pooler" not in name:  # unused, and random when the checkpoint has none
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return {"kind": "model", "name": self.name, "sha256": digest.hexdigest(), "grid": str(self.grid)} | self.reading

    def __call__(self, pictures: Sequence[Picture], keys: Sequence[str]) -> Iterator[Regions]:
        """Takes any number of pictures. The next batch is decoded while the model works on this one."""
        size = _BATCH_SIZE[self.device.type]
        with ThreadPoolExecutor(_DECODERS) as pool:
            upcoming = pool.map(self._decode, pictures[:size])
            for start in range(0, len(pictures), size):
                decoded = list(upcoming)
                upcoming = pool.map(self._decode, pictures[start + size : start + 2 * size])
                grids = self.grids(*self.outputs(torch.stack([item.pixels for item in decoded]))).cpu().numpy()
                cells = _cells(math.isqrt(grids.shape[1]))
                for index, (grid, item) in enumerate(zip(grids, decoded, strict=True), start):
                    picture = pictures[index]
                    path = str(Path(picture).resolve()) if isinstance(picture, str | PathLike) else None
                    yield Regions(keys[index], grid, cells * np.tile(item.size, 2), item.size, path)

    def _decode(self, picture: Picture) -> _Decoded:
        image = picture_reader(self.reading)(picture)
        # The whole picture is kept: a question may be about the edge that a centre crop would lose.
        square = image.resize((self.side, self.side), Image.Resampling.BICUBIC)
        inputs = self.processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
        return _Decoded(inputs["pixel_values"][0], image.size)

    @torch.no_grad()
    def outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The patches [N, side², D] in reading order, and the summary [N, D] of a model that makes one."""
        with autocast(self.device, self.dtype):
            output = self.model(pixel_values=pixels.to(self.device))
        hidden = output.last_hidden_state.float()
        if hidden.ndim == 4:  # a convolutional map [N, D, H, W]
            return hidden.flatten(2).transpose(1, 2), None
        patches = math.isqrt(hidden.shape[1]) ** 2
        if patches < hidden.shape[1]:  # the class token, and any register tokens, come before the patches
            return hidden[:, -patches:], hidden[:, 0]
        return hidden, output.pooler_output.float() if getattr(self.model, "use_head", False) else None  # SigLIP's

    def grids(self, patches: Tensor, summary: Tensor | None) -> Tensor:
        """[N, regions, width]"""
        if not self.grid:
            return patches
        side = math.isqrt(patches.shape[1])
        square = patches.transpose(1, 2).unflatten(2, (side, side))
        cells = nn.functional.adaptive_avg_pool2d(square, min(self.grid, side)).flatten(2).transpose(1, 2)
        return cells if summary is None else torch.cat([cells, summary[:, None].expand_as(cells)], 2)


def _cells(side: int) -> np.ndarray:
    """The boxes of a grid's cells, as shares of the picture's sides."""
    rows, columns = np.divmod(np.arange(side * side), side)
    return np.stack([columns, rows, columns + 1, rows + 1], 1) / side
