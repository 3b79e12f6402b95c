"""Finds the fastest encoder for a model whose features agree with those of transformers."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.engine.device import choose_precision
from fastvqa.utils import hub
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.images import WHITE_POINT, ImageInput, UnreadableImageError
from fastvqa.vision.transformers_model import TransformersModel
from fastvqa.vision.vit import Architecture, MissingWeightError

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_GRID = 3  # left, middle and right; top, middle and bottom
PRECISIONS = ("auto", "fp32", "bf16", "int8")
# How far our features may lie from those of transformers in float32, as a share of their length.
_TOLERANCE = {"fp32": 0.005, "bf16": 0.05, "fp16": 0.05, "int8": 0.07}
_CHECKED = 2  # pictures


def choose_encoder(
    name: str,
    device: torch.device,
    grid: int = DEFAULT_GRID,
    precision: str = "auto",
    pictures: Iterable[ImageInput] = (),
) -> Encoder:
    """The check is made on the first of `pictures`."""
    if grid < 0:
        raise InputError(f"--grid must be 0 or more, got {grid}")
    if precision not in PRECISIONS:
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision == "int8" and device.type == "cuda":
        log("int8 is for CPUs, so the GPU encodes as with --precision auto")
        precision = "auto"
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    record: dict[str, Any] = {"kind": "model", "name": name, "revision": hub.current_revision(name), "grid": str(grid)}
    record |= WHITE_POINT | {"reduced_decoding": True, "preprocessing": {}, "precision": "fp32", "tuned": None}
    plain = Encoder(record, device)
    record, pixels, tuned = plain.record, _first_pixels(plain, pictures), _tuning(plain)
    expected = plain.features(pixels)
    if not tuned and _distance(plain.features(pixels), expected) > _TOLERANCE["fp32"]:
        raise InputError(f"--encoder {name} gives other features each time for one picture, as a masking model does")
    del plain  # so that two models are never in memory

    chosen = choose_precision(precision, device)
    candidates = [chosen]
    if precision == "auto":
        prefers_int8 = device.type == "cpu" and fk.cpu_prefers_int8()
        candidates = ["int8"] * prefers_int8 + [chosen] + ["fp32"] * (chosen != "fp32")
    for tried in candidates if tuned else []:
        try:
            encoder = Encoder(record | {"precision": tried, "tuned": tuned}, device)
        except MissingWeightError as error:  # transformers knows more spellings than the publishers' own
            log(f"the fused encoder is not used: {error}")
            tuned = None
            break
        distance = _distance(encoder.features(pixels), expected)
        if distance <= _TOLERANCE[tried]:
            return encoder
        del encoder
        log(f"the fused encoder is not used in {tried}, where its features are {distance:.1%} off transformers' own")
    if precision == "int8":
        unfit = "needs a SigLIP, CLIP, DINOv2 or ViT that the fused encoder can read"
        cause = f"is too coarse for {name} with --grid {grid}" if tuned else unfit
        raise InputError(f"--precision int8 {cause}; leave it out")
    return Encoder(record | {"precision": chosen}, device)


def _tuning(plain: Encoder) -> dict[str, Any] | None:
    """What `VisionTransformer` needs to run this model, if it can."""
    assert isinstance(plain.model, TransformersModel)
    architecture = Architecture.of(plain.model.model.config)
    file = hub.weights_file(plain.record["name"], plain.record["revision"])
    return {"file": file, "architecture": architecture._asdict()} if architecture and file else None


def _first_pixels(encoder: Encoder, pictures: Iterable[ImageInput]) -> Tensor:
    squares = []
    for picture in pictures:
        with suppress(UnreadableImageError):  # which is reported when its turn comes
            squares.append(encoder.decode(picture)[0])
        if len(squares) == _CHECKED:
            break
    return torch.from_numpy(np.stack(squares or [encoder.decode(Image.linear_gradient("L"))[0]])).to(encoder.device)


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
