"""Turns the images or features that a trained model is asked about into the feature store that it reads.

A model was trained in one of four ways, which decides what it accepts:

    without images           nothing
    on pixels                images, which its backbone reads itself
    on an encoder's features images, which go through that encoder, or features
    on imported features     features alone

`ModelImages` applies these rules both to the values that `Predictor` is given and to the files that `predict` is given.
"""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.feature_arrays import read_regions, regions_from_array
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.utils.public import preserved_generators
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.images import ImageInput, UnreadableImageError, image_loader

# Imported only where a source is read, since it loads the file readers, which one question does not need.
if TYPE_CHECKING:
    from fastvqa.ingest.image_sources import ImageSource, PreparedFeatures

Features = NDArray[Any] | str | PathLike[str]  # [regions, width] or a grid, or a .npy, .npz or .pth file
Boxes = NDArray[Any]  # [regions, 4] as fractions of the image's sides
_MAX_RECENT_IMAGES = 32  # whose features are kept for follow-up questions


class VisualInput(NamedTuple):
    """What a question is about: an image, or features with or without their boxes. What was not given is None."""

    image: ImageInput | None
    features: Features | None
    boxes: Boxes | None
    image_id: Hashable  # equal for two copies of one image in memory; not used for an image that is given by its path


class ModelImages:
    """Makes feature stores for one trained model. Several threads may use it at once.

    It is also the `EncoderProvider` that `predict` gives to an `ImageResolver`.

    Attributes:
        load_image: Decodes an image as training did.
    """

    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained
        self._backbone = trained.model.backbone
        self._backbone_name = trained.config.settings.backbone
        self.load_image = image_loader(trained.config.encoder)
        # Features by image content, oldest first. The dict is replaced and never changed, so threads may share it.
        self._recent: dict[Hashable, Regions] = {}

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder that made the training features, which is loaded on first use."""
        return open_encoder(self._trained)

    def load_encoder(self, images: Iterable[Path] = (), like: EncoderConfig | None = None) -> Encoder:
        """Return the model's own encoder, whatever the images."""
        return self.encoder

    def check_compatible(self, prepared: "PreparedFeatures") -> None:
        """Refuse prepared data whose features were not made as the model's were."""
        Evaluator(self._trained, prepared.folder)

    def check_accepts(self, has_images: bool, has_features: bool) -> None:
        """Refuse any image or features for a model that was trained without images."""
        if self._trained.config.encoder is None and (has_images or has_features):
            raise InputError("this model was trained with --no-images, and takes the question alone")

    def store_from_values(self, inputs: Mapping[str, VisualInput]) -> FeatureStore | None:
        """Return a store in memory with each input under its key, or None for a model that takes no images."""
        images = {key: given.image for key, given in inputs.items() if given.image is not None}
        features = {key: given.features for key, given in inputs.items() if given.features is not None}
        self.check_accepts(bool(images), bool(features))
        if self._trained.config.encoder is None:
            return None
        if any((key in images) == (key in features) for key in inputs):
            raise InputError("this model needs the question's image: give either --image or --features")
        if self._backbone.reads_pixels:
            if features:
                raise InputError(f"{self._backbone_name} reads pixels, so give --image")
            return FeatureStore.from_images(images, self.load_image)

        regions = self._encode_with_cache(images, inputs) if images else []
        regions += [self._read_features(key, value, inputs[key].boxes) for key, value in features.items()]
        where = "features"  # for error messages, which can name the file if it is the only input
        paths = [value for value in features.values() if isinstance(value, str | PathLike)]
        if len(inputs) == len(paths) == 1:
            where = os.fspath(paths[0])
        return FeatureStore.in_memory(regions, where, self._trained.config.region_width)

    def _encode_with_cache(self, images: dict[str, ImageInput], inputs: Mapping[str, VisualInput]) -> list[Regions]:
        """Return the features of `images`. Only those that are not among the recent ones go through the encoder."""
        recent = self._recent
        contents = {key: _content_of(inputs[key]) for key in images}
        new_keys = [key for key in images if contents[key] not in recent]
        encoded = dict(zip(new_keys, self.encoder([images[key] for key in new_keys], new_keys), strict=True))
        used = {content: encoded.get(key) or recent[content] for key, content in contents.items()}
        unused = [(content, regions) for content, regions in recent.items() if content not in used]
        self._recent = dict([*unused, *used.items()][-_MAX_RECENT_IMAGES:])
        return [used[content]._replace(key=key) for key, content in contents.items()]

    def _read_features(self, key: str, features: Features, boxes: Boxes | None) -> Regions:
        """Return the regions in an array or a file. `boxes` take the place of any that the file has."""
        if isinstance(features, np.ndarray):
            regions = regions_from_array(key, features, boxes, (1, 1), "features")
        else:
            regions = read_regions(Path(features), key)
            if boxes is not None:
                regions = regions._replace(boxes=boxes, size=(1, 1))
        if regions.boxes is None and self._backbone.reads_boxes:
            raise InputError(f"{self._backbone_name} also needs the regions' boxes: give --boxes")
        return regions

    def store_from_source(
        self, source: "ImageSource", keys: list[str], scratch: Path, skip_unreadable: bool
    ) -> FeatureStore | None:
        """Return a store with the images that have these sorted `keys` in `source`.

        Args:
            source: The images or features. Any image that cannot be read is added to its `unreadable`.
            keys: The images that are needed.
            scratch: A folder in which the features can be written.
            skip_unreadable: Whether to go on after an image that cannot be read.

        Returns:
            The store. None if no image can be read or, without `skip_unreadable`, as soon as one cannot.
        """
        from fastvqa.ingest.image_sources import ImageFiles, PreparedFeatures

        if isinstance(source, PreparedFeatures):  # which is read where it lies
            return Evaluator(self._trained, source.folder).store
        if self._backbone.reads_pixels:
            return self._store_of_pixels(source, keys, skip_unreadable)

        source.plan(keys)
        with StoreWriter(scratch) as writer:
            writer.width = self._trained.config.region_width
            has_images = _process_images(source.write(keys, writer), source, len(keys), skip_unreadable)
        if not has_images:
            return None
        store = FeatureStore.open(scratch)
        is_imported = not isinstance(source, ImageFiles)
        if self._backbone.reads_boxes and is_imported and not store.has_boxes():
            raise InputError(f"{self._backbone_name} needs the regions' boxes, and these features have none")
        return store

    def _store_of_pixels(self, source: "ImageSource", keys: list[str], skip_unreadable: bool) -> FeatureStore | None:
        """Do `store_from_source` for a backbone that reads pixels. Each file is decoded once, to see that it can be."""
        from fastvqa.ingest.image_sources import ImageFiles

        if not isinstance(source, ImageFiles):
            raise InputError(f"{self._backbone_name} reads pixels, so give --images")
        files = source.files(keys)
        if not _process_images(self._decode_each(files, source.unreadable), source, len(keys), skip_unreadable):
            return None
        return FeatureStore.from_images(files, self.load_image)

    def _decode_each(self, files: dict[str, Path], unreadable: dict[str, str]) -> Iterator[None]:
        """Decode each file, and yield after it. One that cannot be read goes into `unreadable`, with the reason."""
        for key, file in files.items():
            try:
                self.load_image(file)
            except UnreadableImageError as error:
                unreadable[key] = str(error)
            yield


def _process_images(steps: Iterator[object], source: "ImageSource", count: int, skip_unreadable: bool) -> bool:
    """Run `steps`, one for each of `count` images, under a progress bar. Return whether the result can be used."""
    for _ in tqdm(steps, total=count, unit=" images"):
        if source.unreadable and not skip_unreadable:
            return False
    if skip_unreadable:
        return len(source.unreadable) < count
    return not source.unreadable


def _content_of(given: VisualInput) -> Hashable:
    """Return a value that is equal for two images only if their content is.

    A file is hashed each time, since a camera may write every image to the same path. A pipe, or a file that cannot be
    read, equals no other.
    """
    if not isinstance(given.image, str | PathLike):
        return given.image_id
    with suppress(OSError):
        if os.path.isfile(given.image):
            return content_hash(Path(given.image))
    return object()


def open_encoder(trained: TrainedModel, **changes: Any) -> Encoder:
    """Load the encoder that made a model's training features, with these `changes` to its config."""
    config = trained.config.encoder
    assert config is not None
    if not config.is_model:
        raise InputError(
            f"this model was trained on {config.name}, which cannot be made here from an image; give --features"
        )
    try:
        with preserved_generators(trained.model.device):  # transformers draws the weights that a file lacks
            return Encoder(replace(config, **changes), trained.model.device)
    except InputError as error:
        if trained.config.is_exported:
            remedy = "Copy the whole exported folder again."
        else:
            remedy = "On a machine that has it, `python -m fastvqa.export RUN --out DIR` writes a folder that holds it."
        raise InputError(f"this model's encoder cannot be had: {str(error).rstrip('.')}. {remedy}") from error
