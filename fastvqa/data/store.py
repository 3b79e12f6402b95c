"""Region features on disk: two flat arrays, and an index with one line for each image."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from fastvqa.data.hashes import content_hash
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading
from fastvqa.vision.dicom import patient_group
from fastvqa.vision.images import ImageInput, ImageLoader, open_image

FEATURES, BOXES, INDEX = "features.f16", "boxes.f32", "images.jsonl"
EMBEDDED_IMAGES = "pictures"  # the folder for those that came inside a file of questions
MAX_REGIONS, MAX_WIDTH = 4096, 16_384
_BOX_BYTES = 16
_WHOLE = np.array([0.0, 0, 1, 1])


class Regions(NamedTuple):
    """One image's features, as a source gives them."""

    key: str
    features: NDArray[Any]  # [K, D]
    boxes: NDArray[Any] | None = None  # [K, 4] left, top, right, bottom in pixels
    size: tuple[int, int] | None = None  # width and height
    path: str | None = None


class Entry(NamedTuple):
    key: str
    regions: int
    width: int
    size: Sequence[int] | None
    path: str | None
    crc32: int  # of the features and the boxes; it finds damage, and is too short to tell images apart
    identity: str = ""
    digest: str = ""  # the hash of its features
    group: str = ""  # the patient that its file names
    hashed_later: bool = False  # than it was encoded, so that its file may have changed in between


def to_stored_arrays(image: Regions, where: str, width: int | None) -> tuple[NDArray[np.float16], NDArray[np.float32]]:
    """Checks an image's features, and gives them in half precision with boxes as shares of its sides."""
    features, boxes = image.features, image.boxes
    if features.ndim != 2 or features.dtype.kind not in "fiu" or not features.size:
        raise InputError(f"{where}: features must be numbers [regions, width], got {features.dtype} {features.shape}")
    if len(features) > MAX_REGIONS or features.shape[1] > MAX_WIDTH:
        raise InputError(f"{where}: {features.shape} is past the limit of {MAX_REGIONS} regions of width {MAX_WIDTH}")
    if width is not None and features.shape[1] != width:
        raise InputError(f"{where}: features have width {features.shape[1]}, where {width} is expected")
    largest = max(float(features.max()), -float(features.min()))
    if not largest <= float(np.finfo(np.float16).max):
        cause = f"{largest:.3g} is past float16's range of ±65504" if np.isfinite(largest) else "hold NaN or infinity"
        raise InputError(f"{where}: features {'are too large: ' if np.isfinite(largest) else ''}{cause}")
    if boxes is None:
        shares = np.tile(_WHOLE, (len(features), 1))
    elif boxes.shape != (len(features), 4) or not np.isfinite(boxes).all():
        raise InputError(f"{where}: boxes must be {len(features)} rows of 4 finite numbers, got shape {boxes.shape}")
    else:  # with no size on record, the boxes' own extent is the best guess at it
        shares = boxes / np.tile(np.maximum(image.size or boxes[:, 2:].max(0), 1), 2)
    return np.ascontiguousarray(features, dtype="<f2"), np.ascontiguousarray(shares, dtype="<f4")


class FeatureStore:
    """Holds no open file and maps no page, so it can cross a fork and costs no memory however large it is."""

    def __init__(
        self,
        entries: list[Entry],
        folder: Path | None = None,
        arrays: Sequence[Any] = (),
        read_picture: ImageLoader = open_image,
        pictures: Sequence[ImageInput] = (),
    ) -> None:
        self.entries, self.folder, self._arrays = entries, folder, arrays
        self._read_picture, self._pictures = read_picture, pictures
        self.rows = {entry.key: row for row, entry in enumerate(entries)}
        self.counts = np.array([entry.regions for entry in entries], dtype=np.int64)
        self.width = entries[0].width
        self._starts = np.cumsum(self.counts) - self.counts
        self._verified = np.zeros(len(entries), dtype=bool)

    @classmethod
    def in_memory(cls, images: Sequence[Regions], where: str, width: int | None = None) -> Self:
        arrays = [to_stored_arrays(image, where, width) for image in images]
        entries = [_entry(image, *pair) for image, pair in zip(images, arrays, strict=True)]
        return cls(entries, arrays=arrays)

    @classmethod
    def from_images(cls, pictures: Mapping[str, ImageInput], read_picture: ImageLoader) -> Self:
        """With no features, for a backbone that reads pixels."""
        entries = [Entry(key, regions=0, width=0, size=None, path="", crc32=0) for key in pictures]
        return cls(entries, read_picture=read_picture, pictures=list(pictures.values()))

    @classmethod
    def open(cls, folder: Path, read_picture: ImageLoader = open_image) -> Self:
        with reading(folder / INDEX), (folder / INDEX).open("rb") as lines:
            stored, root = (Entry(**json.loads(line)) for line in lines), folder.resolve()
            entries = [entry._replace(path=entry.path and os.path.join(root, entry.path)) for entry in stored]
            store = cls(entries, folder, read_picture=read_picture)
        for name, each in ((FEATURES, 2 * store.width), (BOXES, _BOX_BYTES)):
            with reading(folder / name):
                found, wanted = (folder / name).stat().st_size, each * store.counts.sum()
            if found != wanted:
                raise InputError(f"{folder / name} is damaged: it has {found:,} bytes, and should have {wanted:,}")
        return store

    def read(self, rows: Sequence[int]) -> Iterator[tuple[NDArray[np.float16], NDArray[np.float32]]]:
        """Each image's features and boxes."""
        for row in rows:
            features = np.empty((1, self.counts[row], self.width), dtype="<f2")
            boxes = np.empty((1, self.counts[row], 4), dtype="<f4")
            self.read_into([row], features, boxes)
            yield features[0], boxes[0]

    def read_into(self, rows: Sequence[int], features: NDArray[np.float16], boxes: NDArray[np.float32]) -> None:
        """Fills [rows, K, width] and [rows, K, 4], with zeros past each image's regions. It is thread-safe."""
        with ExitStack() as stack:
            paths = [self.folder / FEATURES, self.folder / BOXES] if self.folder else []
            files = [stack.enter_context(path.open("rb", buffering=0)) for path in paths]
            for row, *places in zip(rows, features, boxes, strict=True):
                count = self.counts[row]
                for index, place in enumerate(places):
                    place[count:] = 0
                    if files:
                        files[index].seek(self._starts[row] * place.strides[0])
                        files[index].readinto(place[:count].data)
                    else:
                        place[:count] = self._arrays[row][index]
                if files and not self._verified[row]:
                    if _crc32(*(place[:count] for place in places)) != self.entries[row].crc32:
                        raise InputError(f"{paths[0]} is damaged at image {self.entries[row].key}")
                    self._verified[row] = True

    def picture(self, row: int) -> Image:
        """As it was read when the data was prepared. Imported features have none."""
        return self._read_picture(self._pictures[row] if self._pictures else str(self.unchanged_file(row)))

    def unchanged_file(self, row: int) -> Path:
        """Return the path of a picture's file, and refuse it if it now holds another picture."""
        entry = self.entries[row]
        path = Path(str(entry.path))
        if entry.identity and path.is_file() and content_hash(path) != entry.identity:
            raise InputError(
                f"{path} has changed since {self.folder} was prepared; restore the file, or prepare the data again"
            )
        return path

    def has_boxes(self) -> bool:
        """Features that came without boxes are stored with the whole picture as each region's box."""
        sample = range(0, len(self.entries), -(-len(self.entries) // 16))
        return any((boxes != _WHOLE).any() for _, boxes in self.read(sample))

    def entry_with_hashes(self, row: int) -> Entry:
        """An entry with the hashes that it was stored without: its features', and its file's if that is there."""
        entry = self.entries[row]
        if not entry.digest:
            features, _ = next(self.read([row]))
            entry = entry._replace(digest=content_hash(features.data))
        if not entry.identity and entry.path and os.path.isfile(entry.path):
            entry = entry._replace(identity=content_hash(Path(entry.path)), hashed_later=True)
        self.entries[row] = entry
        return entry

    def content_hashes(self, key: str) -> tuple[str, str]:
        """An image's identity, and the hash of its features, which also stands in for an identity that is lost."""
        entry = self.entry_with_hashes(self.rows[key])
        return entry.identity or entry.digest, entry.digest


def _crc32(features: NDArray[Any], boxes: NDArray[Any]) -> int:
    return zlib.crc32(boxes.data, zlib.crc32(features.data))


def _entry(image: Regions, features: NDArray[Any], boxes: NDArray[Any]) -> Entry:
    return Entry(image.key, len(features), features.shape[1], image.size, image.path, _crc32(features, boxes))


class StoreWriter(ExitStack):
    """Appends images. The index is also the journal: what it lists in full is kept when the work is taken up again."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._files = [self.enter_context((folder / name).open("a+b")) for name in (FEATURES, BOXES, INDEX)]
        self.entries: dict[str, Entry] = {}
        self.width: int | None = None
        sizes, ends = [file.tell() for file in self._files], [0, 0, 0]
        self._files[2].seek(0)
        for line in self._files[2]:
            if not line.endswith(b"\n"):
                break
            entry = Entry(**json.loads(line))
            after = [
                ends[0] + 2 * entry.regions * entry.width,
                ends[1] + _BOX_BYTES * entry.regions,
                ends[2] + len(line),
            ]
            if any(end > size for end, size in zip(after, sizes, strict=True)):
                break
            self.entries[entry.key], self.width, ends = entry, entry.width, after
        for file, end in zip(self._files, ends, strict=True):
            file.truncate(end)
            file.seek(end)

    def add(self, image: Regions, where: str) -> None:
        features, boxes = to_stored_arrays(image, where, self.width)
        digest = content_hash(features.data)
        entry = _entry(image, features, boxes)._replace(identity=digest, digest=digest)
        if image.path:
            file = self.folder / image.path
            entry = entry._replace(identity=content_hash(file), group=patient_group(file))
        self.append(entry, features, boxes)

    def append(self, entry: Entry, features: NDArray[np.float16], boxes: NDArray[np.float32]) -> None:
        line = json.dumps(entry._asdict()).encode() + b"\n"
        for file, content in zip(self._files, (features.tobytes(), boxes.tobytes(), line), strict=True):
            file.write(content)
            file.flush()
        self.entries[entry.key], self.width = entry, entry.width
