"""Writes a feature store, one image at a time, so that interrupted work can be resumed.

`fastvqa.data.store` describes the three files: the features, the boxes, and an index with one line for each image.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import Regions, to_stored_arrays
from fastvqa.data.store import BOX_BYTES, BOXES, FEATURE_BYTES, FEATURES, INDEX, Entry


class StoreWriter(ExitStack):
    """A context manager that appends images to the store in `folder`, which it creates if there is none.

    Of an existing store it keeps the images that were written in full, and removes whatever follows them.

    Attributes:
        folder: Where the store's files are.
        entries: The images in the store so far, by their keys.
        width: The width that all features must have. If it is None, the first image sets it.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.width: int | None = None
        self._features = self.enter_context((folder / FEATURES).open("a+b"))
        self._boxes = self.enter_context((folder / BOXES).open("a+b"))
        self._index = self.enter_context((folder / INDEX).open("a+b"))
        self._resume()

    def _resume(self) -> None:
        """Take over the images that all three files hold in full, and truncate each file after the last of them."""
        features_size = self._features.tell()  # a file that is opened for appending is positioned at its end
        boxes_size = self._boxes.tell()
        features_end = boxes_end = index_end = 0
        self._index.seek(0)
        for line in self._index:
            if not line.endswith(b"\n"):
                break
            entry = Entry(**json.loads(line))
            features_bytes = entry.regions * entry.width * FEATURE_BYTES
            boxes_bytes = entry.regions * BOX_BYTES
            if features_end + features_bytes > features_size or boxes_end + boxes_bytes > boxes_size:
                break
            features_end += features_bytes
            boxes_end += boxes_bytes
            index_end += len(line)
            self.entries[entry.key] = entry
            self.width = entry.width
        _truncate(self._features, features_end)
        _truncate(self._boxes, boxes_end)
        _truncate(self._index, index_end)

    def add(self, image: Regions, where: str) -> None:
        """Check an image's regions, hash them and its file, and append them.

        Args:
            image: The regions. Their `path`, if they have one, is absolute or relative to the store's folder.
            where: Their origin, for error messages.
        """
        features, boxes = to_stored_arrays(image, where, self.width)
        features_hash = content_hash(features.data)
        file_hash = content_hash(self.folder / image.path) if image.path else features_hash
        entry = Entry.of(image, features, boxes)._replace(identity=file_hash, digest=features_hash)
        self.append(entry, features, boxes)

    def append(self, entry: Entry, features: NDArray[np.float16], boxes: NDArray[np.float32]) -> None:
        """Append an image that is in the stored form already, such as one read from another store."""
        line = json.dumps(entry._asdict()).encode() + b"\n"
        _write_through(self._features, features.tobytes())
        _write_through(self._boxes, boxes.tobytes())
        _write_through(self._index, line)  # last, so that the index lists only what the arrays hold
        self.entries[entry.key] = entry
        self.width = entry.width


def _truncate(file: BinaryIO, size: int) -> None:
    file.truncate(size)
    file.seek(size)


def _write_through(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
