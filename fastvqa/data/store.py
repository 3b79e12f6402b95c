"""The feature store, which holds the region features and boxes of a data set's images.

On disk it is three files. `features.f16` and `boxes.f32` are flat little-endian arrays, in which one image's regions
follow another's. `images.jsonl`, the index, has one line for each image, in the same order. An image's key is its
name, by which questions refer to it, and its row is its position in the index.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import WHOLE_IMAGE_BOX, Regions, to_stored_arrays
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading

if TYPE_CHECKING:
    from PIL.Image import Image

FEATURES = "features.f16"
BOXES = "boxes.f32"
INDEX = "images.jsonl"
EMBEDDED_IMAGES = "pictures"  # the subfolder for images that came inside a file of questions

FEATURE_BYTES = 2  # one float16
BOX_BYTES = 16  # four float32
_IMAGES_CHECKED_FOR_BOXES = 16

# Decodes an image from a path, or from whatever was given to `FeatureStore.from_images`. This package decodes no image
# itself: a caller that needs pixels passes in one of the loaders of `fastvqa.vision.images`.
ImageLoader = Callable[[Any], "Image"]


class Entry(NamedTuple):
    """One line of the index, which describes one image. The fields' names are the line's JSON keys."""

    key: str
    regions: int  # how many it has
    width: int  # of each region's feature vector
    size: Sequence[int] | None  # the image's width and height in pixels, if they are known
    path: str | None  # the image's file; None for imported features
    crc32: int  # of the features and the boxes; it finds damage, and is too short to tell images apart
    identity: str = ""  # the content hash of its file, or of imported features; older folders lack it
    digest: str = ""  # the content hash of its features; older folders lack it
    group: str = ""  # the hashed patient that its DICOM file names
    hashed_later: bool = False  # whether the file was hashed later than it was encoded, and may have changed in between

    @classmethod
    def of(cls, image: Regions, features: NDArray[np.float16], boxes: NDArray[np.float32]) -> Self:
        """Describe an image whose stored arrays are `features` and `boxes`. The content hashes are left empty."""
        return cls(
            key=image.key,
            regions=len(features),
            width=features.shape[1],
            size=image.size,
            path=image.path,
            crc32=_crc32(features, boxes),
            group=image.patient,
        )


def _crc32(features: NDArray[Any], boxes: NDArray[Any]) -> int:
    return zlib.crc32(boxes.data, zlib.crc32(features.data))


class FeatureStore:
    """Read access to the features of some images. Make one with `open`, `in_memory` or `from_images`.

    A store on disk keeps no file open and maps no page, so it can cross a fork, and its features take no memory.

    Attributes:
        entries: The description of each row's image.
        folder: Where the store's files are, or None for a store in memory.
        rows: The row of each key.
        counts: The number of regions in each row.
        width: The length of a region's feature vector.
    """

    def __init__(
        self,
        entries: list[Entry],
        folder: Path | None = None,
        arrays: Sequence[tuple[NDArray[np.float16], NDArray[np.float32]]] = (),
        loader: ImageLoader | None = None,
        images: Sequence[Any] = (),
    ) -> None:
        self.entries = entries
        self.folder = folder
        self.rows = {entry.key: row for row, entry in enumerate(entries)}
        self.counts = np.array([entry.regions for entry in entries], dtype=np.int64)
        self.width = entries[0].width
        self._arrays = arrays  # each row's features and boxes, in a store that has no folder
        self._loader = loader
        self._images = images  # what to give the loader for each row, if not the entry's path
        self._first_regions = np.cumsum(self.counts) - self.counts  # where each row starts in the flat arrays
        self._is_verified = np.zeros(len(entries), dtype=bool)  # whether each row's checksum has been compared

    @classmethod
    def open(cls, folder: Path, loader: ImageLoader | None = None) -> Self:
        """Open the store in `folder`. Only `load_image` needs the `loader`.

        Raises:
            InputError: If a file is missing, or does not have the size that the index says.
        """
        root = folder.resolve()
        with reading(folder / INDEX), (folder / INDEX).open("rb") as lines:
            entries = [_with_absolute_path(Entry(**json.loads(line)), root) for line in lines]
            store = cls(entries, folder, loader=loader)
        region_count = store.counts.sum()
        _check_file_size(folder / FEATURES, region_count * store.width * FEATURE_BYTES)
        _check_file_size(folder / BOXES, region_count * BOX_BYTES)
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
        entries = [Entry.of(image, features, boxes) for image, (features, boxes) in zip(images, arrays, strict=True)]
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
        """Do `read_into` for a store on disk. Without buffering, the bytes go straight into the arrays."""
        with (
            (folder / FEATURES).open("rb", buffering=0) as features_file,
            (folder / BOXES).open("rb", buffering=0) as boxes_file,
        ):
            for row, row_features, row_boxes in zip(rows, features, boxes, strict=True):
                count = self.counts[row]
                for file, destination in ((features_file, row_features), (boxes_file, row_boxes)):
                    bytes_per_region = destination.strides[0]
                    file.seek(self._first_regions[row] * bytes_per_region)
                    file.readinto(destination[:count].data)
                    destination[count:] = 0
                if not self._is_verified[row]:
                    if _crc32(row_features[:count], row_boxes[:count]) != self.entries[row].crc32:
                        raise InputError(f"{folder / FEATURES} is damaged at image {self.entries[row].key}")
                    self._is_verified[row] = True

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
        entry = self.entry_with_hashes(self.rows[key])
        return entry.identity or entry.digest, entry.digest


def _with_absolute_path(entry: Entry, root: Path) -> Entry:
    """Resolve the path of an embedded image, which is stored relative to `root`. Other paths are absolute already."""
    if not entry.path:
        return entry
    return entry._replace(path=os.path.join(root, entry.path))


def _check_file_size(path: Path, expected: int) -> None:
    with reading(path):
        size = path.stat().st_size
    if size != expected:
        raise InputError(f"{path} is damaged: it has {size:,} bytes, and should have {expected:,}")
