"""Chooses how to run a pretrained vision model: the fastest way whose features agree with those of transformers.

The encoder's features may differ from float32's by 7% in `int8`, 5% in `bf16` and 0.5% in `fp32`. That is checked on
two of your images. `--precision auto` starts with int8 on x86 with AVX2 and no AMX, and on ARM with `sdot` under Linux.
Elsewhere it starts with any native half precision. If the check fails, it tries the next precision, and last
transformers itself. That happens to SigLIP under `--grid 0`, where no averaging smooths the rounding.

Data and runs open on any machine, which may round otherwise by about as much as the precision does. A GPU uses half
precision in the place of int8, and a T4 uses float32 in the place of bf16. A large JPEG file is decoded at a reduced
size, so it gives slightly other features than the same image as an array.

A run accepts data whose encoder has the same weights, grid and preprocessing, in any precision. It keeps to the
encoder's commit on the hub. A model is refused if it gives two results for one image, as ViT-MAE does, or takes
anything but one square, as SigLIP 2's NaFlex does.

Implementation:

There are two implementations. The fused encoder (`fastvqa.vision.vit`) is fast, and can work in int8, but knows only
some families of models. The forward pass of transformers runs any model, and in float32 it is the reference.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.encoder_config import EncoderConfig, FusedModel
from fastvqa.engine.device import choose_precision
from fastvqa.utils import hub
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder, precision_on
from fastvqa.vision.images import ImageInput, UnreadableImageError
from fastvqa.vision.transformers_model import TransformersModel
from fastvqa.vision.vit_checkpoint import Architecture, MissingWeightError

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_GRID = 3  # left, middle and right; top, middle and bottom
PRECISIONS = ("auto", "fp32", "bf16", "int8")
# The largest relative error that the fused encoder's features may have against the reference, in each precision.
_TOLERANCE = {"fp32": 0.005, "bf16": 0.05, "fp16": 0.05, "int8": 0.07}
_SAMPLE_SIZE = 2  # images on which the two are compared


def choose_encoder(
    name: str,
    device: torch.device,
    grid: int = DEFAULT_GRID,
    precision: str = "auto",
    images: Iterable[ImageInput] = (),
) -> Encoder:
    """Load a model as the fastest encoder that agrees with the reference. Its `config` records the choice.

    Args:
        name: A model on the Hugging Face Hub, or its folder.
        device: Where it runs.
        grid: The number of regions along each side of an image, or 0 for the model's own patches.
        precision: One of `PRECISIONS`. "auto" takes the fastest that is accurate enough.
        images: The images that will be encoded. The comparison is made on the first few that can be read.

    Raises:
        InputError: If an argument is invalid, the model's features are random, or int8 was asked for and cannot be had.
    """
    _check_arguments(grid, precision)
    if precision_on(device, precision) != precision:
        log("int8 is for CPUs, so the GPU encodes as with --precision auto")
        precision = precision_on(device, precision)
    if Path(name).is_dir():
        name = str(Path(name).resolve())

    reference = Encoder(EncoderConfig("model", name, revision=hub.current_revision(name), grid=grid), device)
    config = reference.config
    pixels = _sample_pixels(reference, images)
    fused = _fused_model(reference)
    expected = reference.features(pixels)
    # The families that the fused encoder knows are deterministic. Any other model is run twice to check that.
    if not fused and _relative_error(reference.features(pixels), expected) > _TOLERANCE["fp32"]:
        raise InputError(f"--encoder {name} gives other features each time for one image, as a masking model does")
    del reference  # so that two models are never in memory

    if fused:
        try:
            encoder = _first_accurate(replace(config, fused=fused), precision, device, pixels, expected)
        except MissingWeightError as error:  # transformers accepts more names for the weights than the fused encoder
            log(f"the fused encoder is not used: {error}")
            fused = None
        else:
            if encoder:
                return encoder

    # Only transformers is left, and it has no int8.
    if precision == "int8" and fused:
        raise InputError(f"--precision int8 is too coarse for {name} with --grid {grid}; leave it out")
    if precision == "int8":
        raise InputError(
            "--precision int8 needs a SigLIP, CLIP, DINOv2 or ViT that the fused encoder can read; leave it out"
        )
    return Encoder(replace(config, precision=choose_precision(precision, device)), device)


def _check_arguments(grid: int, precision: str) -> None:
    if grid < 0:
        raise InputError(f"--grid must be 0 or more, got {grid}")
    if precision not in PRECISIONS:
        raise InputError(f"--precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")


def _first_accurate(
    config: EncoderConfig, precision: str, device: torch.device, pixels: Tensor, expected: Tensor
) -> Encoder | None:
    """Return the fused encoder in the fastest precision in which its features of `pixels` are close to `expected`."""
    for candidate in _candidate_precisions(precision, device):
        encoder = Encoder(replace(config, precision=candidate), device)
        error = _relative_error(encoder.features(pixels), expected)
        if error <= _TOLERANCE[candidate]:
            return encoder
        del encoder  # before the next one is loaded
        log(f"the fused encoder is not used in {candidate}, where its features are {error:.1%} off transformers' own")
    return None


def _candidate_precisions(precision: str, device: torch.device) -> list[str]:
    """Return the precisions to try for the one that was asked for, the fastest first."""
    candidates = [choose_precision(precision, device)]
    if precision == "auto":
        if device.type == "cpu" and fk.cpu_prefers_int8():
            candidates.insert(0, "int8")
        if "fp32" not in candidates:
            candidates.append("fp32")
    return candidates


def _fused_model(reference: Encoder) -> FusedModel | None:
    """Return what the fused encoder needs to run the reference's model, or None if it cannot run it."""
    assert isinstance(reference.model, TransformersModel)
    architecture = Architecture.of(reference.model.model.config)
    file = hub.weights_file(reference.config.name, reference.config.revision)
    if not (architecture and file):
        return None
    return FusedModel(file, architecture._asdict())


def _sample_pixels(encoder: Encoder, images: Iterable[ImageInput]) -> Tensor:
    """Return the first readable images as bytes [N, side, side, 3], or a grey gradient if there are none."""
    squares = []
    for image in images:
        with suppress(UnreadableImageError):  # which is reported when the image's turn to be encoded comes
            square, _ = encoder.decode(image)
            squares.append(square)
        if len(squares) == _SAMPLE_SIZE:
            break
    if not squares:
        square, _ = encoder.decode(Image.linear_gradient("L"))
        squares.append(square)
    return torch.from_numpy(np.stack(squares)).to(encoder.device)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
