"""Turns images into region features with a pretrained vision model.

The model gives a vector for each patch of an image and, in most families, a summary vector of the whole image. The
encoder averages the patches into a coarse grid, whose cells are the image's regions.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import Regions
from fastvqa.engine.device import DTYPES, choose_precision
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError
from fastvqa.vision.dicom import patient_group
from fastvqa.vision.encoding_loops import DecodedImage, encode_in_batches, encode_on_each_core
from fastvqa.vision.formats import is_dicom
from fastvqa.vision.images import FULL_SIZE, ImageInput, UnreadableImageError, is_flat, open_image
from fastvqa.vision.preprocessing import Preprocessing
from fastvqa.vision.transformers_model import TransformersModel
from fastvqa.vision.vit import VisionTransformer
from fastvqa.vision.vit_checkpoint import Architecture

_GPU_BATCH_SIZE = 32  # where somebody waits for a few images, which are padded to a whole batch
_LARGE_GPU_BATCH_SIZE = 128  # for files, so that a batch's work lasts longer than the launches of its kernels
_MAX_SIDE_OF_LARGE_BATCH = 256  # pixels; larger images give a small batch enough work, and need more memory


class Encoder:
    """A pretrained vision model, with the decoding and resizing before it and the pooling after it.

    An image becomes `config.grid` × `config.grid` regions. A region's features are the mean of its patches, followed
    by the model's summary of the whole image if it makes one. A grid of 0 gives the patches themselves, and no summary.

    Attributes:
        config: The config that was given, completed with the preprocessing and the hash of the weights.
        model: The fused model if the config names one, and otherwise that of transformers.
        preprocessing: How an image is resized and normalised.
        draft_side: A JPEG file may be decoded at a reduced size, with sides of at least this. None forbids that.

    Raises:
        InputError: If the model cannot be loaded, or its weights do not have the hash that the config gives.
    """

    def __init__(self, config: EncoderConfig, device: torch.device) -> None:
        self.device = device
        dtype = _matmul_dtype(config.precision, device)
        self.model: VisionTransformer | TransformersModel
        if config.fused:  # this needs no transformers, which takes seconds to import
            path = hub.file_of(config.name, config.fused.file, config.revision)
            architecture = Architecture(**config.fused.architecture)
            self.model = VisionTransformer(path, architecture, config.preprocessing["side"], dtype, device)
            expected_hash = config.fused_sha256
            config = replace(config, fused_sha256=self.model.sha256)
        else:
            self.model = TransformersModel(config.name, config.revision, config.grid, dtype, device)
            expected_hash = config.sha256
            config = replace(config, sha256=self.model.sha256)
        if expected_hash is not None and expected_hash != self.model.sha256:
            raise InputError(f"the weights of {config.name} are no longer those that made the training features")

        self.preprocessing = _preprocessing_of(config)
        self.config = replace(config, preprocessing=self.preprocessing._asdict())
        # Down to twice the model's side, what a JPEG's decoder leaves out is finer than the resizing keeps.
        self.draft_side = 2 * self.preprocessing.side if config.reduced_decoding else None

    def __call__(self, images: Sequence[ImageInput], keys: Sequence[str]) -> Iterator[Regions]:
        """Yield the regions of each image, in order, and under its key.

        The whole device works on each batch, which gives a few images' features soonest.

        Raises:
            UnreadableImageError: If an image cannot be decoded.
        """

        def decode(number: int) -> DecodedImage:
            square, size = self.decode(images[number])
            return DecodedImage(square, keys[number], size, _absolute_path(images[number]))

        batch_size = _GPU_BATCH_SIZE if self.device.type == "cuda" else self.model.cpu_batch_size
        for outcome in encode_in_batches(decode, len(images), self.features, self.device, batch_size):
            if isinstance(outcome, UnreadableImageError):
                raise outcome
            yield outcome

    def encode_files(
        self, files: Mapping[str, Path], unreadable: dict[str, str], records_origin: bool = False
    ) -> Iterator[Regions]:
        """Yield the regions of each file that can be read, in order. This is the fastest way through many images.

        On a CPU, an image's features depend neither on the other images nor on the number of threads.

        Args:
            files: The file of each key.
            unreadable: The key of each other file is added to this, with the error's message, when its turn comes.
            records_origin: Whether the regions get their file's path, content hash and DICOM patient, and `is_flat`.
        """
        keys = list(files)
        resolved_folder = cache(Path.resolve)

        def decode(number: int) -> DecodedImage:
            key = keys[number]
            file = files[key]
            square, size = self.decode(file)
            if not records_origin:
                return DecodedImage(square, key, size)
            # Each system call passes Python's lock among the threads, so the file is read once for both of its uses,
            # and each folder is resolved once.
            content = file.read_bytes()
            patient = patient_group(file) if is_dicom(content) else ""
            path = file.resolve() if file.is_symlink() else resolved_folder(file.parent) / file.name
            return DecodedImage(square, key, size, str(path), patient, content_hash(content), is_flat(square))

        if self.device.type == "cuda":
            is_small = self.preprocessing.side <= _MAX_SIDE_OF_LARGE_BATCH
            batch_size = _LARGE_GPU_BATCH_SIZE if is_small else _GPU_BATCH_SIZE
            outcomes = encode_in_batches(decode, len(keys), self.features, self.device, batch_size)
        else:
            outcomes = encode_on_each_core(decode, len(keys), self.features)
        for key, outcome in zip(keys, outcomes, strict=True):
            if isinstance(outcome, UnreadableImageError):
                unreadable[key] = str(outcome)
            else:
                yield outcome

    def decode(self, image: ImageInput) -> tuple[NDArray[np.uint8], tuple[int, int]]:
        """Return the image resized to the model's square, [side, side, 3], and its original width and height."""
        decoded = open_image(image, self.config.white, self.draft_side)
        return self.preprocessing.resized(decoded), decoded.info.get(FULL_SIZE, decoded.size)

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """Return the features [N, regions, width] of resized images, given as bytes [N, side, side, 3]."""
        with torch.autocast(self.device.type, enabled=False):
            patches, summary = self.model(self.preprocessing.normalised(pixels))
        if not self.config.grid:
            return patches
        patches_per_side = math.isqrt(patches.shape[1])
        feature_map = patches.transpose(1, 2).unflatten(2, (patches_per_side, patches_per_side))  # [N, D, H, W]
        pooled = nn.functional.adaptive_avg_pool2d(feature_map, min(self.config.grid, patches_per_side))
        regions = pooled.flatten(2).transpose(1, 2)  # [N, regions, D]
        if summary is None:
            return regions
        return torch.cat([regions, summary[:, None].expand_as(regions)], 2)


def precision_on(device: torch.device, precision: str) -> str:
    """Return what a requested or stored precision means on a device: on a GPU, "int8" means "auto".

    The int8 kernels are for CPUs, and a GPU would only emulate them.
    """
    if precision == "int8" and device.type == "cuda":
        return "auto"
    return precision


def _matmul_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of the model's matrix products on this device, for a config's precision.

    A precision that a GPU would only emulate gives way to one that is nearer to float32.
    """
    precision = precision_on(device, precision)
    if precision == "int8":
        return torch.int8
    if device.type == "cuda":
        native_half = choose_precision("auto", device)
        if precision == "auto":
            return DTYPES[native_half]
        if precision == "bf16" and native_half != "bf16":
            return torch.float32  # a model that ran in bfloat16 may overflow float16
    return DTYPES[precision]


def _preprocessing_of(config: EncoderConfig) -> Preprocessing:
    """Return the config's preprocessing. Whatever it lacks is measured from the model's image processor."""
    if "side" in config.preprocessing:
        return Preprocessing(**config.preprocessing)
    processor = hub.load("AutoImageProcessor", config.name, revision=config.revision)
    return Preprocessing.of(processor, config.name)._replace(**config.preprocessing)


def _absolute_path(image: ImageInput) -> str | None:
    if isinstance(image, str | PathLike):
        return str(Path(image).resolve())
    return None
