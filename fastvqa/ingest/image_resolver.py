"""Decides where the features of some questions' images come from, for both `prepare` and `predict`.

    The user gave                   The source is
    --images, or nothing            ImageFiles
    --features with a tool's files  ImportedFeatures
    --features with prepared data   PreparedFeatures, or ExtendedFeatures if there are further images to encode

Images may also be embedded: stored inside the files of questions. Those are saved to a folder as the questions are
read, and are then treated like any other image file.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.folder import MANIFEST
from fastvqa.data.questions import Questions
from fastvqa.data.store import EMBEDDED_IMAGES
from fastvqa.engine.device import choose_device
from fastvqa.ingest.image_sources import (
    EncoderProvider,
    ExtendedFeatures,
    ImageFiles,
    ImageSource,
    ImportedFeatures,
    PreparedFeatures,
)
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder, precision_on
from fastvqa.vision.encoder_choice import DEFAULT_ENCODER, DEFAULT_GRID, choose_encoder


class ImageResolver:
    """Chooses the image source. Use it as a context manager, which closes any files of features at the end.

    First read the questions, saving their embedded images to `embedded_folder`. Then call `resolve`.

    Args:
        images: The folder of --images.
        features: The paths of --features.
        encoders: Supplies the encoder, if any image has to be encoded.
        features_name: The value of --features-name.
        records_origin: Whether to store each image's path, content hash and DICOM patient with its features. Prepared
            data needs them, and a temporary store does not.
    """

    def __init__(
        self,
        images: Path | None,
        features: Sequence[Path],
        encoders: EncoderProvider,
        *,
        features_name: str | None = None,
        records_origin: bool = True,
    ) -> None:
        self._images = images
        self._features = features
        self._encoders = encoders
        self._features_name = features_name
        self._records_origin = records_origin
        self._open_files = ExitStack()
        self._has_prepared_data = any((path / MANIFEST).is_file() for path in features)
        if images and features and not self._has_prepared_data:
            raise InputError(f"beside --images, --features takes prepared data, and {features[0]} has no {MANIFEST}")
        if self._has_prepared_data and (len(features) > 1 or features_name):
            raise InputError("--features takes prepared data alone, and with the name that its features already have")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    @cached_property
    def _prepared(self) -> PreparedFeatures:
        return PreparedFeatures(self._features[0])

    @property
    def _can_encode(self) -> bool:
        """Whether image files are of any use. Beside imported features they are not: no encoder here makes those."""
        if self._has_prepared_data:
            return self._prepared.config.is_model
        return not self._features

    def embedded_folder(self, store_folder: Path) -> Path | None:
        """Return the place in `store_folder` for embedded images, or None if they need not be saved."""
        return store_folder / EMBEDDED_IMAGES if self._can_encode else None

    def resolve(self, questions: Questions, store_folder: Path) -> ImageSource | None:
        """Return the source for the images of `questions`, or None if neither the flags nor the questions give any."""
        if self._features and not self._has_prepared_data:
            return ImportedFeatures(self._features, self._features_name, self._open_files)
        # As a question is read, it gets a `named_image` only if its image is embedded.
        hashes = questions.image.take(questions.named_image.is_truthy()).distinct()
        embedded = {key: store_folder / EMBEDDED_IMAGES / key for key in hashes}
        if self._has_prepared_data:
            # Embedded images go by their content, since the prepared data may have another image of the same name.
            has_new_embedded = self._can_encode and any(key not in self._prepared.embedded_keys for key in embedded)
            if self._images or has_new_embedded:
                return ExtendedFeatures(self._prepared, self._images, embedded, self._encoders, self._records_origin)
            return self._prepared
        if self._images or embedded:
            return ImageFiles(self._images, embedded, self._encoders, self._records_origin)
        return None


@dataclass(frozen=True)
class EncoderFlags:
    """The `EncoderProvider` of `prepare`, which loads the encoder that the user asked for.

    Attributes:
        name: The value of --encoder.
        grid: The value of --grid.
        precision: The value of --precision.
        device_name: The value of --device.
        stored_config: If `name` is the folder of a run or of prepared data, the encoder that made its features.
    """

    name: str | None
    grid: int | None
    precision: str
    device_name: str | None
    stored_config: EncoderConfig | None

    @cached_property
    def device(self) -> torch.device:
        """Where the encoder runs."""
        return choose_device(self.device_name)

    def load_encoder(self, images: Iterable[Path], like: EncoderConfig | None = None) -> Encoder:
        """Return the encoder that `like` describes, or else that of the flags, checked on the first of `images`."""
        if like is not None:
            return Encoder(like, self.device)
        if self.stored_config is None:
            grid = DEFAULT_GRID if self.grid is None else self.grid
            return choose_encoder(self.name or DEFAULT_ENCODER, self.device, grid, self.precision, images)
        if self.grid is not None or self.precision != "auto":
            raise InputError(
                f"--encoder {self.name} brings its own grid and precision, and takes no --grid or --precision"
            )
        return Encoder(self.stored_config, self.device)

    def check_compatible(self, prepared: PreparedFeatures) -> None:
        """Refuse flags that contradict how `prepared` was encoded.

        Flags that agree are allowed, so that the command that made the data can be given again with --features added.
        """
        config = prepared.config
        is_same_model = (
            self.name is None
            or config.name in (self.name, str(Path(self.name).resolve()))
            or self.stored_config == config
        )
        is_same_grid = self.grid in (None, config.grid)
        is_same_precision = precision_on(self.device, self.precision) in ("auto", config.precision)
        if not (is_same_model and is_same_grid and is_same_precision):
            raise InputError(
                f"new images are encoded as those of {prepared.folder} were, with --encoder {config.name} "
                f"--grid {config.grid} --precision {config.precision}; leave out either those flags or --features"
            )
