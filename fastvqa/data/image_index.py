"""The index of a feature store, which describes each of its images, held as a column for each field of `Entry`.

Its file is in the safetensors format. A column of numbers is a tensor, and any other is the UTF-8 bytes of a JSON list,
which is parsed only when that column is first used.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from fastvqa.utils.files import atomic_file, reading

_MEAN_CHECKSUMS = "mean_crc32"
_NUMBER_TYPES = {"regions": np.int32, "width": np.int32, "crc32": np.uint32, "hashed_later": np.bool_, "flat": np.bool_}


class Entry(NamedTuple):
    """The description of one image. The fields' names are keys of the stored format."""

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
    flat: bool = False  # whether the image was read as nearly one colour; older folders lack it


class ImageIndex(Sequence[Entry]):
    """A sequence of entries, which makes an `Entry` only of the rows that are asked for.

    Args:
        load: Returns the column of a field of `Entry`.
        mean_checksums: The CRC-32 of each image's stored mean feature, or None if the store holds no means.
    """

    def __init__(self, load: Callable[[str], list[Any]], mean_checksums: NDArray[np.uint32] | None = None) -> None:
        self.mean_checksums = mean_checksums
        self._load = load
        self._columns: dict[str, list[Any]] = {}

    @staticmethod
    def of(entries: Sequence[Entry], mean_checksums: NDArray[np.uint32] | None = None) -> "ImageIndex":
        """Return the index with these entries."""
        columns = {name: [entry[field] for entry in entries] for field, name in enumerate(Entry._fields)}
        return ImageIndex(columns.__getitem__, mean_checksums)

    @staticmethod
    def read(path: Path) -> "ImageIndex":
        """Open a file that `write` made."""
        with reading(path):
            arrays = load_file(path)
            mean_checksums = arrays[_MEAN_CHECKSUMS]
        arrays.setdefault("flat", np.zeros(len(mean_checksums), np.bool_))

        def load(name: str) -> list[Any]:
            with reading(path):
                array = arrays[name]
                return list(array.tolist() if name in _NUMBER_TYPES else json.loads(array.tobytes()))

        return ImageIndex(load, mean_checksums)

    def write(self, path: Path) -> None:
        """Write the index, which must have `mean_checksums`. Equal indices give equal bytes."""
        assert self.mean_checksums is not None
        arrays: dict[str, NDArray[Any]] = {_MEAN_CHECKSUMS: self.mean_checksums}
        for name in Entry._fields:
            if name in _NUMBER_TYPES:
                arrays[name] = np.array(self.column(name), _NUMBER_TYPES[name])
            else:
                arrays[name] = np.frombuffer(json.dumps(self.column(name)).encode(), np.uint8)
        with atomic_file(path) as draft:
            save_file(arrays, draft)

    def with_absolute_paths(self, folder: Path) -> "ImageIndex":
        """Resolve the paths of embedded images, which are stored relative to `folder`. Others are absolute already."""
        root = str(folder.resolve())

        def load(name: str) -> list[Any]:
            if name == "path":
                return [path and os.path.join(root, path) for path in self.column(name)]
            return self.column(name)

        return ImageIndex(load, self.mean_checksums)

    def column(self, name: str) -> list[Any]:
        """Return one field of every entry."""
        if name not in self._columns:
            self._columns[name] = self._load(name)
        return self._columns[name]

    def __len__(self) -> int:
        return len(self.column("regions"))

    @overload
    def __getitem__(self, row: int) -> Entry: ...
    @overload
    def __getitem__(self, row: slice) -> list[Entry]: ...
    def __getitem__(self, row: int | slice) -> Entry | list[Entry]:
        if isinstance(row, slice):
            return list(self)[row]
        return Entry._make(self.column(name)[row] for name in Entry._fields)

    def __setitem__(self, row: int, entry: Entry) -> None:
        for name, value in entry._asdict().items():
            self.column(name)[row] = value

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry, *map(self.column, Entry._fields))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageIndex.of, (list(self), self.mean_checksums)
