"""Where a data folder's features come from: pictures and an encoder, other tools' files, or another data folder."""

import heapq
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fastvqa.data.encoder_config import UNNAMED_FEATURES, EncoderConfig
from fastvqa.data.folder import MANIFEST
from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import Regions
from fastvqa.data.store import EMBEDDED_IMAGES
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.features import list_features
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.names import ARRAY_SUFFIXES, FilenameIndex, files_under
from fastvqa.ingest.prepared import open_data
from fastvqa.ingest.reading import format_list
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_json, reading
from fastvqa.vision.dicom import patient_group
from fastvqa.vision.distributed_encoding import encode_distributed
from fastvqa.vision.encoder import Encoder, precision_on
from fastvqa.vision.encoder_choice import DEFAULT_ENCODER, DEFAULT_GRID, choose_encoder


class ImageSource:
    index: FilenameIndex
    keys: Collection[str] = ()  # of pictures that came inside a file of questions, which need no matching
    unreadable: dict[str, str] = {}  # the images that `write` passed over, each with the cause
    notes: list[str] = []  # for the account, once `identity` has been called
    is_extensible = False  # whether it is prepared data, beside which more pictures can be encoded

    def match(self, names: Collection[str]) -> tuple[dict[str, str], dict[str, str], str]:
        return self.index.match(names)

    def identity(self, names: Sequence[str]) -> EncoderConfig:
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


class EncoderChoice(NamedTuple):
    """As the user gave --encoder, --grid and --precision."""

    name: str | None = None
    grid: int | None = None
    precision: str = "auto"


class ImageFiles(ImageSource):
    """The files of `folder`, and those in `embedded`, which lie in the data folder being made."""

    def __init__(
        self, folder: Path | None, embedded: dict[str, Path], device: torch.device, choice: EncoderChoice
    ) -> None:
        self.keys, self.unreadable = embedded, {}
        names = files_under(folder, ARRAY_SUFFIXES, others=True) if folder else []  # a picture may have any suffix
        self.paths = {name: folder / name for name in names if folder} | embedded
        self.index = FilenameIndex(
            names, str(folder or "the files of questions; give --images"), [folder] if folder else []
        )
        self.device, self.choice = device, choice

    def content(self, name: str) -> str:
        """Its identity. A file that cannot be read equals no other, and is reported when it is encoded."""
        with suppress(OSError):
            return content_hash(self.paths[name])
        return f"unread {name}"

    def identity(self, names: Sequence[str]) -> EncoderConfig:
        """Loads the encoder, and so comes after a missing picture has been reported."""
        name, grid, precision = self.choice.name or DEFAULT_ENCODER, self.choice.grid, self.choice.precision
        record = _encoder_record(Path(name))
        if not _has_manifest(Path(name)):
            pictures = (self.paths[key] for key in names)
            self.encoder = choose_encoder(
                name, self.device, DEFAULT_GRID if grid is None else grid, precision, pictures
            )
        elif record and record.is_model and grid is None and precision == "auto":
            self.encoder = Encoder(record, self.device)
        else:
            raise InputError(
                f"--encoder {name} needs a run or data made from pictures, and takes no --grid or --precision"
            )
        return self.encoder.config

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: name if name in self.keys else _stamp(self.paths[name]) for name in names}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        for regions in encode_distributed(self.encoder, self.paths, names, self.unreadable):
            self._add(regions, writer)
            yield

    def _add(self, regions: Regions, writer: StoreWriter) -> None:
        """Store an encoded image, with its file's path and, for a DICOM file, its patient."""
        file = self.paths[regions.key]
        writer.add(regions._replace(path=self._stored_path(regions.key), patient=patient_group(file)), str(file))

    def _stored_path(self, name: str) -> str:
        return f"{EMBEDDED_IMAGES}/{name}" if name in self.keys else str(self.paths[name].resolve())


def _has_manifest(folder: Path) -> bool:
    """Return whether `folder` is a run or prepared data, and not a model's name or folder."""
    return RunFolder(folder).manifest.is_file() or (folder / MANIFEST).is_file()


def _encoder_record(folder: Path) -> EncoderConfig | None:
    """Return what made the features of a run or of prepared data. None if it is neither, or has no images."""
    for path in (RunFolder(folder).manifest, folder / MANIFEST):
        if path.is_file():
            with reading(path):
                return RunFolder(folder).located(upgrade_encoder(read_json(path)["encoder"]))
    return None


class ImportedFeatures(ImageSource):
    def __init__(self, paths: Sequence[Path], name: str | None, stack: ExitStack) -> None:
        images = list_features(paths, stack)
        self.paths, self.name, self.images = paths, name, {i.name: i for i in images}
        folders = [path for path in paths if path.is_dir()]
        self.index = FilenameIndex((image.name for image in images), ", ".join(map(str, paths)), folders, False)

    def identity(self, names: Sequence[str]) -> EncoderConfig:
        # By giving the name of unnamed features, the user says that they are of one kind with a run's unnamed ones.
        return EncoderConfig("imported", self.name or UNNAMED_FEATURES, vouched=self.name == UNNAMED_FEATURES)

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


class PreparedFeatures(ImageSource):
    """The features of a prepared folder, copied bit for bit."""

    def __init__(self, folder: Path) -> None:
        data = open_data(folder)
        if data.store is None or data.encoder is None:
            raise InputError(f"{folder} was prepared with --no-images, and has no features")
        self.store, self.encoder, self.inside = data.store, data.encoder, folder.resolve() / EMBEDDED_IMAGES
        self.is_extensible = data.encoder.is_model
        paths = {entry.key: entry.path for entry in self.store.entries if entry.path}
        self.keys = {key for key, path in paths.items() if Path(path).parent == self.inside}
        roots = {
            Path(path.removesuffix(key)) for key, path in paths.items() if key not in self.keys and path.endswith(key)
        }
        self.index = FilenameIndex(self.store.rows, str(folder), sorted(roots))

    def identity(self, names: Sequence[str]) -> EncoderConfig:
        return self.encoder

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self.store.entries[self.store.rows[name]].crc32 for name in names}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        for name in names:
            self.copy(name, writer)
            yield

    def copy(self, name: str, writer: StoreWriter, **changes: Any) -> None:
        """`changes` are to its entry."""
        row = self.store.rows[name]
        entry = self.store.entry_with_hashes(row)
        if name in self.keys and "path" not in changes:
            (writer.folder / EMBEDDED_IMAGES).mkdir(exist_ok=True)
            shutil.copyfile(self.inside / name, writer.folder / EMBEDDED_IMAGES / name)
            entry = entry._replace(path=f"{EMBEDDED_IMAGES}/{name}")
        writer.append(entry._replace(**changes), *next(self.store.read([row])))


class ExtendedFeatures(ImageFiles):
    """Pictures, of which only those that a prepared folder lacks are encoded, and as its own were.

    One whose file is given is looked for there by its content. Any other is looked for by its name.
    """

    def __init__(
        self,
        old: PreparedFeatures,
        folder: Path | None,
        embedded: dict[str, Path],
        device: torch.device,
        choice: EncoderChoice,
    ) -> None:
        super().__init__(folder, embedded, device, choice)
        self.old, record = old, old.encoder
        if not old.is_extensible:
            raise InputError(
                f"{old.store.folder} holds {record.name}, which cannot be made here from --images; "
                "give --features the files of both the old images and the new"
            )
        _check_agreement(record, old.store.folder, choice, device)
        self.keys = {*embedded, *(set(old.keys) - self.paths.keys())}
        self.had = {key: key for key in self.keys if key in old.keys}  # from a key here to that in `old`
        self._namesakes: dict[str, str] = {}  # likewise, for the files that are given

    def match(self, names: Collection[str]) -> tuple[dict[str, str], dict[str, str], str]:
        (matches, causes, dropped), (known, old_causes, old_dropped) = self.index.match(names), self.old.match(names)
        if matches and len(old_dropped) > len(dropped):  # a missing new/7.jpg is not the old 7.jpg
            known, old_causes = {}, dict.fromkeys(names, self.old.index.absence)
        self._namesakes = {matches[name]: key for name, key in known.items() if name in matches}
        dropped, store = dropped if matches else old_dropped, self.old.store
        for name in [name for name, cause in causes.items() if cause == self.index.absence]:
            if key := known.get(name):  # old/1.jpg and new/1.jpg cannot both have the key 1.jpg
                matches[name] = str(store.entries[store.rows[key]].path) if key in self.paths else key
                self.had[matches[name]] = key
                del causes[name]
            else:
                causes[name] += f", and {old_causes[name]}"
        return matches, causes, dropped

    def identity(self, names: Sequence[str]) -> EncoderConfig:
        entries, folder = self.old.store.entries, self.old.store.folder
        trusted = {entry.key: entry.identity for entry in entries if entry.identity and not entry.hashed_later}
        hashed = {identity: key for key, identity in trusted.items()}
        given = [name for name in names if name in self.paths]
        self.had |= {name: key for name in tqdm(given, "comparing", delay=2) if (key := hashed.get(self.content(name)))}
        new, by_name = [name for name in given if name not in self.had], len(names) - len(given)
        self.notes = [
            f"images: {len(given) - len(new):,} taken from {folder} by their content and {by_name:,} by their name "
            f"alone; {len(new):,} to encode"
        ]
        if again := [name for name in new if name in self._namesakes]:
            is_sure = {self._namesakes[name] for name in again} <= trusted.keys()
            why = "holds other pictures" if is_sure else "cannot tell whether it holds the same pictures"
            self.notes += [f"images: encoded anew, since {folder} {why} under these names: {format_list(again, 3)}"]
        return self.old.encoder

    def stamp(self, names: Sequence[str]) -> dict[str, Any]:
        own = super().stamp([name for name in names if name in self.paths])
        return own | {name: self.old.stamp([self.had[name]]) for name in names if name not in own}

    def write(self, names: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """In the order of `names`, which are sorted, so that the folder is what encoding them all would make."""
        new = [name for name in names if name not in self.had]
        if new:
            self.encoder = Encoder(self.old.encoder, self.device)
        encoded = encode_distributed(self.encoder, self.paths, new, self.unreadable) if new else ()
        copied = ((name, None) for name in names if name in self.had)
        for name, regions in heapq.merge(copied, ((regions.key, regions) for regions in encoded)):
            if regions:
                self._add(regions, writer)
            elif name in self.paths:
                path, group = self._stored_path(name), patient_group(self.paths[name])
                self.old.copy(self.had[name], writer, key=name, path=path, group=group)
            else:
                self.old.copy(self.had[name], writer, key=name)
            yield


def _check_agreement(record: EncoderConfig, data: Path | None, choice: EncoderChoice, device: torch.device) -> None:
    """The command that made `data` may be given again, with --features added."""
    name, grid, precision = choice
    is_named = name is None or record.name in (name, str(Path(name).resolve()))
    is_same = is_named or _encoder_record(Path(str(name))) == record
    is_auto = precision_on(device, precision) == "auto"
    if not is_same or grid not in (None, record.grid) or not (is_auto or precision == record.precision):
        raise InputError(
            f"new pictures are encoded as those of {data} were, with --encoder {record.name} "
            f"--grid {record.grid} --precision {record.precision}; leave out either those flags or --features"
        )
