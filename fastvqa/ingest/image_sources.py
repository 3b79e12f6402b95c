"""Where a data folder's features come from: pictures and an encoder, other tools' files, or another data folder."""

import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from fastvqa.data.encoder import Encoder
from fastvqa.data.folder import MANIFEST
from fastvqa.data.identity import picture_identity
from fastvqa.data.new_encoder import DEFAULT, GRID, new_encoder
from fastvqa.data.shared_encoding import encode_together
from fastvqa.data.store import PICTURES, StoreWriter
from fastvqa.ingest.features import list_features
from fastvqa.ingest.names import ARRAY_SUFFIXES, FilenameIndex, files_under
from fastvqa.run import migrations
from fastvqa.run.opening import open_data
from fastvqa.run.run_folder import RunFolder
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, reading


class ImageSource:
    index: FilenameIndex
    keys: Collection[str] = ()  # of pictures that came inside a file of questions, which need no matching
    unreadable: dict[str, str] = {}  # the images that `write` passed over, each with the cause

    def match(self, names: Collection[str]) -> tuple[dict[str, str], dict[str, str], str]:
        return self.index.match(names)

    def identity(self, names: Sequence[str]) -> dict[str, Any]:
        """The record of what makes these images' features."""
        raise NotImplementedError

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        """Something for each image that changes when its source does."""
        raise NotImplementedError

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Yields after each image."""
        raise NotImplementedError


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns]


class Pictures(ImageSource):
    """The files of `folder`, and those in `embedded`, which lie in the data folder being made."""

    def __init__(
        self,
        folder: Path | None,
        embedded: dict[str, Path],
        device: torch.device,
        encoder: str | None = None,
        grid: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.keys, self.unreadable = embedded, {}
        names = files_under(folder, ARRAY_SUFFIXES, others=True) if folder else []  # a picture may have any suffix
        self.paths = {name: folder / name for name in names if folder} | embedded
        self.index = FilenameIndex(
            names, str(folder or "the files of questions; give --images"), [folder] if folder else []
        )
        self._choice = encoder or DEFAULT, grid, precision, device

    def content(self, name: str) -> str:
        """Its identity. A file that cannot be read equals no other, and is reported when it is encoded."""
        with suppress(OSError):
            return picture_identity(self.paths[name])
        return f"unread {name}"

    def identity(self, names: Sequence[str]) -> dict[str, Any]:
        """Loads the encoder, and so comes after a missing picture has been reported."""
        name, grid, precision, device = self._choice
        record = _encoder_record(Path(name))
        if record is None:
            pictures = (self.paths[key] for key in names)
            self.encoder = new_encoder(name, device, GRID if grid is None else grid, precision, pictures)
        elif record["kind"] == "model" and grid is None and precision == "auto":
            self.encoder = Encoder(record, device)
        else:
            raise InputError(
                f"--encoder {name} needs a run or data made from pictures, and takes no --grid or --precision"
            )
        return self.encoder.record

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: name if name in self.keys else _stamp(self.paths[name]) for name in names}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        for regions in encode_together(self.encoder, self.paths, names, self.unreadable):
            inside = regions._replace(path=f"{PICTURES}/{regions.key}") if regions.key in self.keys else regions
            writer.add(inside, str(self.paths[regions.key]))
            yield


def _encoder_record(folder: Path) -> dict[str, Any] | None:
    """What made the features of a run or of prepared data; None for a model's name or folder."""
    for path in (RunFolder(folder).manifest, folder / MANIFEST):
        if path.is_file():
            with reading(path):
                return migrations.encoder(read_json(path)["encoder"]) or {"kind": "none"}
    return None


class Imported(ImageSource):
    def __init__(self, paths: Sequence[Path], name: str | None, stack: ExitStack) -> None:
        images = list_features(paths, stack)
        self.paths, self.name, self.images = paths, name or "imported features", {i.name: i for i in images}
        folders = [path for path in paths if path.is_dir()]
        self.index = FilenameIndex((image.name for image in images), ", ".join(map(str, paths)), folders, False)

    def identity(self, names: Sequence[str]) -> dict[str, Any]:
        return {"kind": "imported", "name": self.name}

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        wholes = [file for path in self.paths for file in (path, path / "data.mdb") if file.is_file()]
        files = zlib.crc32(ascii([_stamp(path) for path in wholes]).encode())
        folders = [path for path in self.paths if path.is_dir()]
        return {name: [files, *(_stamp(f / name) for f in folders if (f / name).is_file())] for name in names}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        needed = set(names)
        first: dict[bool, str] = {}  # the first image without boxes, and the first with
        for name, image in self.images.items():  # in the source's order, which a gzipped file needs
            if name in needed:
                regions = image.read()
                first.setdefault(regions.boxes is None, image.where)
                if len(first) == 2:
                    raise InputError(f"{first[True]} has no boxes, though {first[False]} has")
                writer.add(regions, image.where)
                yield


class Reused(ImageSource):
    """The features of a prepared folder, copied bit for bit."""

    def __init__(self, folder: Path) -> None:
        data = open_data(folder)
        if data.store is None or data.encoder is None:
            raise InputError(f"{folder} was prepared with --no-images, and has no features")
        self.store, self.encoder, self.inside = data.store, data.encoder, folder.resolve() / PICTURES
        paths = {entry.key: entry.path for entry in self.store.entries if entry.path}
        self.keys = {key for key, path in paths.items() if Path(path).parent == self.inside}
        roots = {
            Path(path.removesuffix(key)) for key, path in paths.items() if key not in self.keys and path.endswith(key)
        }
        self.index = FilenameIndex(self.store.rows, str(folder), sorted(roots))

    def identity(self, names: Sequence[str]) -> dict[str, Any]:
        return self.encoder

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.store.entries[self.store.rows[name]].crc32 for name in names}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        rows = [self.store.rows[name] for name in names]
        for row, (features, boxes) in zip(rows, self.store.read(rows), strict=True):
            entry = self.store.identified(row)
            if entry.key in self.keys:
                (writer.folder / PICTURES).mkdir(exist_ok=True)
                shutil.copyfile(self.inside / entry.key, writer.folder / PICTURES / entry.key)
                entry = entry._replace(path=f"{PICTURES}/{entry.key}")
            writer.append(entry, features, boxes)
            yield
