"""Writes a feature store, one image at a time, so that interrupted work can be resumed.

`fastvqa.data.store` describes the files. The index cannot be appended to, so while a store is written a journal takes
its place. Each line of the journal is a JSON list of some images, each as its entry and the checksum of its mean.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastvqa.data.hashes import content_hash
from fastvqa.data.image_index import Entry, ImageIndex
from fastvqa.data.regions import Regions, to_stored_arrays
from fastvqa.data.store import (
    BOX_BYTES,
    BOXES,
    FEATURE_BYTES,
    FEATURES,
    INDEX,
    MEAN_BYTES,
    MEANS,
    describe,
    image_checksum,
    mean_feature,
)
from fastvqa.utils.files import atomic_file, remove

JOURNAL = "images.journal"
STORE_FILES = (INDEX, JOURNAL, FEATURES, BOXES, MEANS)

_JOURNAL_SECONDS = 0.1  # at least, between two lines of the journal


class StoreWriter(ExitStack):
    """A context manager that appends images to the store in `folder`, which it creates if there is none.

    Of an existing store it keeps the images that were written in full, and removes whatever follows them. The store
    can be opened once the block has ended without an error.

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
        self._mean_checksums: list[int] = []
        self._unrecorded: list[tuple[Entry, int]] = []  # the images that the journal lacks so far
        self._next_record_time = 0.0
        self.push(self._replace_journal)  # which runs last, when the files are closed
        self._features = self.enter_context((folder / FEATURES).open("a+b"))
        self._boxes = self.enter_context((folder / BOXES).open("a+b"))
        self._means = self.enter_context((folder / MEANS).open("a+b"))
        self._resume()
        with atomic_file(folder / JOURNAL) as draft:
            draft.write_bytes(self._next_line())
        remove(folder / INDEX)
        self._journal = self.enter_context((folder / JOURNAL).open("ab"))
        self.callback(self._record)

    def _resume(self) -> None:
        """Take over the images that all the arrays hold in full, and truncate each file after the last of them.

        After a power cut, a file may have its full length and not all its content. So the images of a store that was
        never finished are also compared with their checksums.
        """
        files = (self._features, self._boxes, self._means)
        sizes = [file.tell() for file in files]  # a file that is opened for appending is positioned at its end
        ends = [0] * len(files)
        was_finished = (self.folder / INDEX).exists()
        for file in files:
            file.seek(0)
        for entry, mean_checksum in _recorded_images(self.folder):
            next_ends = [end + size for end, size in zip(ends, _stored_bytes(entry), strict=True)]
            if any(end > size for end, size in zip(next_ends, sizes, strict=True)):
                break
            if not was_finished and not self._next_image_matches(entry, mean_checksum):
                break
            ends = next_ends
            self._take(entry, mean_checksum)
        for file, end in zip(files, ends, strict=True):
            file.seek(end)
            file.truncate()
            file.seek(0, os.SEEK_END)  # which drops what was read ahead

    def _next_image_matches(self, entry: Entry, mean_checksum: int) -> bool:
        """Read the next image from each of the arrays, and return whether it has these checksums."""
        feature_bytes, box_bytes, mean_bytes = _stored_bytes(entry)
        checksum = image_checksum(self._features.read(feature_bytes), self._boxes.read(box_bytes))
        return checksum == entry.crc32 and zlib.crc32(self._means.read(mean_bytes)) == mean_checksum

    def add(self, image: Regions, where: str) -> None:
        """Check an image's regions, hash them, and append them.

        Args:
            image: The regions. Their `path`, if they have one, is absolute or relative to the store's folder.
            where: Their origin, for error messages.
        """
        features, boxes = to_stored_arrays(image, where, self.width)
        features_hash = content_hash(features.data)
        file_hash = image.file_hash or features_hash
        entry = describe(image, features, boxes, identity=file_hash, digest=features_hash)
        self.append(entry, features, boxes)

    def append(self, entry: Entry, features: NDArray[np.float16], boxes: NDArray[np.float32]) -> None:
        """Append an image that is in the stored form already, such as one read from another store."""
        self._features.write(features.data)
        self._boxes.write(boxes.data)
        mean_checksum = 0
        if entry.regions > 1:
            mean = mean_feature(features).data
            self._means.write(mean)
            mean_checksum = zlib.crc32(mean)
        self._take(entry, mean_checksum)
        if time.monotonic() >= self._next_record_time:
            self._record()

    def _take(self, entry: Entry, mean_checksum: int) -> None:
        """Count an image, whose arrays are written, as a part of the store."""
        self._unrecorded.append((entry, mean_checksum))
        self._mean_checksums.append(mean_checksum)
        self.entries[entry.key] = entry
        self.width = entry.width

    def _next_line(self) -> bytes:
        """Return the journal's line for the images that it lacks, which then count as recorded."""
        images = self._unrecorded
        self._unrecorded = []
        return json.dumps(images, check_circular=False).encode() + b"\n" if images else b""

    def _record(self) -> None:
        """Bring the journal up to date. The arrays go first, so that it lists only what they hold."""
        for file in (self._features, self._boxes, self._means):
            file.flush()
        self._journal.write(self._next_line())
        self._journal.flush()
        self._next_record_time = time.monotonic() + _JOURNAL_SECONDS

    def _replace_journal(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Write the index in the place of the journal, unless the block ended with an error."""
        if error_type:
            return
        if self.entries:
            index = ImageIndex.of(list(self.entries.values()), np.array(self._mean_checksums, np.uint32))
            index.write(self.folder / INDEX)
        remove(self.folder / JOURNAL)


def _recorded_images(folder: Path) -> Iterator[tuple[Entry, int]]:
    """Yield each image's entry and the checksum of its mean, from the index or else from the journal's whole lines."""
    if (folder / INDEX).exists():
        index = ImageIndex.read(folder / INDEX)
        assert index.mean_checksums is not None
        yield from zip(index, index.mean_checksums.tolist(), strict=True)
    elif (folder / JOURNAL).exists():
        whole_lines = (folder / JOURNAL).read_bytes().split(b"\n")[:-1]
        for line in whole_lines:
            try:
                images = json.loads(line)
            except ValueError:  # a power cut can leave a hole, and the images from there on are written again
                return
            for fields, mean_checksum in images:
                yield Entry(*fields), mean_checksum


def _stored_bytes(entry: Entry) -> list[int]:
    """Return how many bytes an image takes among the features, the boxes and the means."""
    mean_bytes = entry.width * MEAN_BYTES if entry.regions > 1 else 0
    return [entry.regions * entry.width * FEATURE_BYTES, entry.regions * BOX_BYTES, mean_bytes]
