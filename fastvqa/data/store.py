"""The feature store, which holds the region features and boxes of a data set's images.

On disk it is four files. `features.f16` and `boxes.f32` are flat little-endian arrays, in which one image's regions
follow another's. `means.f32` has the mean feature of each image that has more than one region. `images.safetensors`,
the index (see `fastvqa.data.image_index`), describes the images in the same order. An image's key is its name, by
which questions refer to it, and its row is its position in the index.
"""

import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fastvqa.data.hashes import content_hash
from fastvqa.data.image_index import Entry, ImageIndex
from fastvqa.data.regions import WHOLE_IMAGE_BOX, Regions, to_stored_arrays
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading

if TYPE_CHECKING:
    from PIL.Image import Image

FEATURES = "features.f16"
BOXES = "boxes.f32"
MEANS = "means.f32"
INDEX = "images.safetensors"
EMBEDDED_IMAGES = "pictures"  # the subfolder for images that came inside a file of questions

FEATURE_BYTES = 2  # one float16
MEAN_BYTES = 4  # one float32
BOX_BYTES = 16  # four float32
_IMAGES_CHECKED_FOR_BOXES = 16

# Decodes an image from a path, or from whatever was given to `FeatureStore.from_images`. This package decodes no image
# itself: a caller that needs pixels passes in one of the loaders of `fastvqa.vision.images`.
ImageLoader = Callable[[Any], "Image"]


def describe(
    image: Regions, features: NDArray[np.float16], boxes: NDArray[np.float32], identity: str = "", digest: str = ""
) -> Entry:
    """Return the entry of an image whose stored arrays are `features` and `boxes`, with any content hashes."""
    return Entry(
        key=image.key,
        regions=len(features),
        width=features.shape[1],
        size=image.size,
        path=image.path,
        crc32=image_checksum(features.data, boxes.data),
        identity=identity,
        digest=digest,
        group=image.patient,
        flat=image.is_flat,
    )


def mean_feature(features: NDArray[np.float16]) -> NDArray[np.float32]:
    """Return the mean [D] of an image's stored features [K, D]."""
    return torch.from_numpy(np.require(features, requirements="W")).float().mean(0).numpy()


def image_checksum(features: bytes | memoryview, boxes: bytes | memoryview) -> int:
    """Return the `Entry.crc32` of an image's stored features and boxes."""
    return zlib.crc32(boxes, zlib.crc32(features))


class FeatureStore:
    """Read access to the features of some images. Make one with `open`, `in_memory` or `from_images`.

    A store on disk keeps no file open and maps no page, so it can cross a fork, and its features take no memory.

    Attributes:
        entries: The description of each row's image.
        folder: Where the store's files are, or None for a store in memory.
        counts: The number of regions in each row.
        width: The length of a region's feature vector.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        folder: Path | None = None,
        arrays: Sequence[tuple[NDArray[np.float16], NDArray[np.float32]]] = (),
        loader: ImageLoader | None = None,
        images: Sequence[Any] = (),
    ) -> None:
        self.entries = entries if isinstance(entries, ImageIndex) else ImageIndex.of(entries)
        self.folder = folder
        self.counts = np.array(self.entries.column("regions"), dtype=np.int64)
        self.width: int = self.entries.column("width")[0]
        self._arrays = arrays  # each row's features and boxes, in a store that has no folder
        self._loader = loader
        self._images = images  # what to give the loader for each row, if not the entry's path
        self._first_regions = np.cumsum(self.counts) - self.counts  # where each row starts in the flat arrays
        self._is_verified = np.zeros(len(entries), dtype=bool)  # whether each row's checksum has been compared
        self._has_stored_mean = (self.counts > 1) & (self.entries.mean_checksums is not None)
        self._mean_positions = np.cumsum(self._has_stored_mean) - 1  # where each row is among the stored means

    @classmethod
    def open(cls, folder: Path, loader: ImageLoader | None = None, index: ImageIndex | None = None) -> Self:
        """Open the store in `folder`.

        Args:
            folder: Where its files are.
            loader: What `load_image` decodes images with. Nothing else needs it.
            index: Its index, if that has been read already.

        Raises:
            InputError: If a file is missing, or does not have the size that the index says.
        """
        if index is None:
            index = ImageIndex.read(folder / INDEX)
        store = cls(index.with_absolute_paths(folder), folder, loader=loader)
        region_count = store.counts.sum()
        _check_file_size(folder / FEATURES, region_count * store.width * FEATURE_BYTES)
        _check_file_size(folder / BOXES, region_count * BOX_BYTES)
        if index.mean_checksums is not None:
            _check_file_size(folder / MEANS, store._has_stored_mean.sum() * store.width * MEAN_BYTES)
        return store

    @classmethod
    def in_memory(cls, images: Sequence[Regions], where: str, width: int | None = None) -> Self:
        """Make a store that keeps its features in memory.

        Args:
            images: Each image's regions.
            where: Their origin, for error messages.
            width: The width that the features must have, or None for any.
        """
        arrays = [to_stored_arrays(image, where, width) for image in images]
        entries = [describe(image, features, boxes) for image, (features, boxes) in zip(images, arrays, strict=True)]
        return cls(entries, arrays=arrays)

    @classmethod
    def from_images(cls, images: Mapping[str, Any], loader: ImageLoader) -> Self:
        """Make a store without features, for a backbone that reads pixels.

        Args:
            images: For each key, anything from which `loader` can decode an image.
            loader: What `load_image` decodes them with.
        """
        # The path is empty, since None would mean imported features, which have no pixels.
        entries = [Entry(key, regions=0, width=0, size=None, path="", crc32=0) for key in images]
        return cls(entries, loader=loader, images=list(images.values()))

    @cached_property
    def rows(self) -> dict[str, int]:
        """The row of each key."""
        return dict(zip(self.entries.column("key"), range(len(self.entries)), strict=True))

    def read(self, rows: Sequence[int]) -> Iterator[tuple[NDArray[np.float16], NDArray[np.float32]]]:
        """Yield the features [K, width] and the boxes [K, 4] of each row, where K is its number of regions."""
        for row in rows:
            features = np.empty((1, self.counts[row], self.width), dtype="<f2")
            boxes = np.empty((1, self.counts[row], 4), dtype="<f4")
            self.read_into([row], features, boxes)
            yield features[0], boxes[0]

    def read_into(self, rows: Sequence[int], features: NDArray[np.float16], boxes: NDArray[np.float32]) -> None:
        """Fill `features` [rows, K, width] and `boxes` [rows, K, 4], with zeros past each image's last region.

        Several threads may call it at once.

        Raises:
            InputError: If a row on disk does not match its checksum, which is compared when it is first read.
        """
        if self.folder:
            self._read_files_into(self.folder, rows, features, boxes)
            return
        for row, row_features, row_boxes in zip(rows, features, boxes, strict=True):
            count = self.counts[row]
            row_features[:count], row_boxes[:count] = self._arrays[row]
            row_features[count:] = 0
            row_boxes[count:] = 0

    def _read_files_into(
        self, folder: Path, rows: Sequence[int], features: NDArray[np.float16], boxes: NDArray[np.float32]
    ) -> None:
        """Do `read_into` for a store on disk."""
        selected = np.asarray(rows, dtype=np.int64)
        starts = self._first_regions[selected]
        counts = self.counts[selected]
        region_bytes = self.width * FEATURE_BYTES
        feature_parts = _read_spans(folder / FEATURES, starts * region_bytes, counts * region_bytes, features)
        box_parts = _read_spans(folder / BOXES, starts * BOX_BYTES, counts * BOX_BYTES, boxes)
        for position in np.flatnonzero(counts < features.shape[1]).tolist():
            features[position, counts[position] :] = 0
            boxes[position, counts[position] :] = 0

        checksums = self.entries.column("crc32")
        unverified = np.flatnonzero(~self._is_verified[selected])
        for position, row in zip(unverified.tolist(), selected[unverified].tolist(), strict=True):
            if image_checksum(feature_parts[position], box_parts[position]) != checksums[row]:
                raise InputError(f"{folder / FEATURES} is damaged at image {self.entries[row].key}")
        self._is_verified[selected] = True

    def means(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """Return each row's mean over its regions, as [rows, width]. Where none is stored, the features are read.

        Raises:
            InputError: If a row on disk does not match its checksum.
        """
        selected = np.asarray(rows, dtype=np.int64)
        is_stored = self._has_stored_mean[selected]
        if is_stored.all():
            return self._stored_means(selected)
        means = np.empty((len(selected), self.width), np.float32)
        means[is_stored] = self._stored_means(selected[is_stored])

        is_single = self.counts[selected] == 1
        single_rows = selected[is_single].tolist()
        single_regions = np.empty((len(single_rows), 1, self.width), "<f2")
        self.read_into(single_rows, single_regions, np.empty((len(single_rows), 1, 4), "<f4"))
        means[is_single] = torch.from_numpy(single_regions[:, 0]).float().numpy()

        others = np.flatnonzero(~is_stored & ~is_single)
        for position, (features, _) in zip(others, self.read(selected[others].tolist()), strict=True):
            means[position] = mean_feature(features)
        return means

    def _stored_means(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Read and verify the means of some rows that have a stored one."""
        means = np.empty((len(rows), self.width), "<f4")
        if not len(rows):
            return means
        assert self.folder and self.entries.mean_checksums is not None
        sizes = np.full(len(rows), self.width * MEAN_BYTES)
        parts = _read_spans(self.folder / MEANS, self._mean_positions[rows] * sizes, sizes, means)
        damaged = rows[self.entries.mean_checksums[rows] != list(map(zlib.crc32, parts))].tolist()
        if damaged:
            raise InputError(f"{self.folder / MEANS} is damaged at image {self.entries[damaged[0]].key}")
        return means

    def has_boxes(self) -> bool:
        """Return whether the features came with boxes, judging by a few evenly spaced images."""
        step = math.ceil(len(self.entries) / _IMAGES_CHECKED_FOR_BOXES)
        sample = range(0, len(self.entries), step)
        return any((boxes != WHOLE_IMAGE_BOX).any() for _, boxes in self.read(sample))

    def load_image(self, row: int) -> "Image":
        """Decode a row's image with the store's loader. Imported features have no image."""
        if self._loader is None:
            raise ValueError("this feature store was made without an image loader, so it cannot decode its images")
        if self._images:
            return self._loader(self._images[row])
        return self._loader(str(self.unchanged_file(row)))

    def unchanged_file(self, row: int) -> Path:
        """Return the path of a row's image file.

        Raises:
            InputError: If the file now holds another image than when the store was written.
        """
        entry = self.entries[row]
        path = Path(str(entry.path))
        if entry.identity and path.is_file() and content_hash(path) != entry.identity:
            raise InputError(
                f"{path} has changed since {self.folder} was prepared; restore the file, or prepare the data again"
            )
        return path

    def entry_with_hashes(self, row: int) -> Entry:
        """Return a row's entry, after computing and keeping any content hash that it lacks.

        The hash of the image's file stays empty if the file is gone.
        """
        entry = self.entries[row]
        if not entry.digest:
            features, _ = next(self.read([row]))
            entry = entry._replace(digest=content_hash(features.data))
        if not entry.identity and entry.path and os.path.isfile(entry.path):
            entry = entry._replace(identity=content_hash(Path(entry.path)), hashed_later=True)
        self.entries[row] = entry
        return entry

    def content_hashes(self, key: str) -> tuple[str, str]:
        """Return the content hash of an image's file, and that of its features.

        If the file's hash is not known, the features' hash takes its place.
        """
        row = self.rows[key]
        identity = self.entries.column("identity")[row]
        digest = self.entries.column("digest")[row]
        if identity and digest:
            return identity, digest
        entry = self.entry_with_hashes(row)
        return entry.identity or entry.digest, entry.digest


def _read_spans(path: Path, starts: NDArray[np.int64], sizes: NDArray[np.int64], out: NDArray[Any]) -> list[memoryview]:
    """Read a span of a file's bytes into the start of each row of `out`, and return those parts of `out`."""
    if not out.size:
        return []
    out_bytes = out.view(np.uint8).data.cast("B")
    row_starts = range(0, out.nbytes, out[0].nbytes)
    parts = [out_bytes[start : start + size] for start, size in zip(row_starts, sizes.tolist(), strict=True)]
    position = 0
    with path.open("rb", buffering=0) as file:  # without buffering, the bytes go straight into the array
        for start, part in zip(starts.tolist(), parts, strict=True):
            if start != position:
                file.seek(start)
            position = start + file.readinto(part)
    return parts


def _check_file_size(path: Path, expected: int) -> None:
    with reading(path):
        size = path.stat().st_size
    if size != expected:
        raise InputError(f"{path} is damaged: it has {size:,} bytes, and should have {expected:,}")
