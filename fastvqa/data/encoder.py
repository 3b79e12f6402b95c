"""A pretrained vision model as a source of grid features."""

import hashlib
import inspect
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastvqa.data.images import open_image
from fastvqa.data.store import Regions
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError

DEFAULT = "microsoft/resnet-50"


class Encoder:
    def __init__(self, name: str, device: torch.device) -> None:
        self.device = device
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        model = hub.load("AutoModel", name, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model).eval().to(device)  # CLIP has two towers
        if "pixel_values" not in inspect.signature(self.model.forward).parameters:
            raise InputError(f"--encoder {name} is not a vision model")
        self.processor = hub.load("AutoImageProcessor", name)
        blank = Image.new("RGB", (256, 256))
        self.side = self.processor(blank, return_tensors="pt")["pixel_values"].shape[-1]

    def identity(self) -> dict[str, str]:
        digest = hashlib.sha256()
        for name, tensor in self.model.state_dict().items():
            if "pooler" not in name:  # unused, and random when the checkpoint has none
                digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return {"kind": "model", "name": self.name, "sha256": digest.hexdigest()}

    @torch.no_grad()
    def __call__(self, paths: Sequence[Path], keys: Sequence[str]) -> list[Regions]:
        sizes, squares = [], []
        for path in paths:
            image = open_image(path)
            sizes.append(image.size)
            # The whole picture is kept: a question may be about the edge that a centre crop would lose.
            squares.append(image.resize((self.side, self.side), Image.Resampling.BICUBIC))
        pixels = self.processor(squares, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
        hidden = self.model(pixel_values=pixels.to(self.device)).last_hidden_state
        if hidden.ndim == 4:  # a convolutional map [N, D, H, W]
            hidden = hidden.flatten(2).transpose(1, 2)
        side = math.isqrt(hidden.shape[1])
        grids = hidden[:, -side * side :].cpu().numpy()  # class and register tokens come before the patches
        rows, columns = np.divmod(np.arange(side * side), side)
        cells = np.stack([columns, rows, columns + 1, rows + 1], 1) / side
        return [
            Regions(key, grid, cells * np.tile(size, 2), size, str(path.resolve()))
            for key, grid, size, path in zip(keys, grids, sizes, paths, strict=True)
        ]
