"""The four places that image features can come from, behind one interface.

    ImageFiles         image files, which an encoder turns into features
    ImportedFeatures   features in another tool's files
    PreparedFeatures   the features of prepared data, which are copied
    ExtendedFeatures   prepared data for the images that it has, and image files for the rest

`image_resolver` chooses among them. A source holds each image under a key, which becomes its key in the feature store.
An embedded image is one that came inside a file of questions, and its key is its content hash.
"""

import heapq
import os
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from fastvqa.data.encoder_config import UNNAMED_FEATURES, EncoderConfig
from fastvqa.data.hashes import content_hash
from fastvqa.data.regions import Regions
from fastvqa.data.store import EMBEDDED_IMAGES
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.features import LMDB_FILE, list_features
from fastvqa.ingest.names import ARRAY_SUFFIXES, FilenameIndex, NameMatches, files_under
from fastvqa.ingest.prepared import open_data
from fastvqa.ingest.reading import format_list
from fastvqa.utils.errors import InputError
from fastvqa.vision.dicom import patient_group
from fastvqa.vision.distributed_encoding import encode_distributed
from fastvqa.vision.encoder import Encoder


class EncoderProvider(Protocol):
    """Supplies the encoder for image files: the one that `prepare`'s flags name, or that of a trained model."""

    def load_encoder(self, images: Iterable[Path], like: EncoderConfig | None = None) -> Encoder:
        """Return the encoder for `images`. Its features will be stored beside ones that `like` describes, if given."""

    def check_compatible(self, prepared: "PreparedFeatures") -> None:
        """Raise `InputError` unless this encoder makes features of the kind that `prepared` holds."""


class ImageSource(ABC):
    """Where features come from. Call `match`, then `plan`, then `write`.

    Attributes:
        index: The names of the images that it has.
        embedded_keys: The keys of its embedded images, which need no matching.
        unreadable: Why each image that `write` passed over could not be read, by key.
        notes: What the user should be told, once `plan` has been called.
    """

    def __init__(self, index: FilenameIndex, embedded_keys: Collection[str] = ()) -> None:
        self.index = index
        self.embedded_keys = embedded_keys
        self.unreadable: dict[str, str] = {}
        self.notes: list[str] = []

    def match(self, names: Collection[str]) -> NameMatches:
        """Find the key for each of the `names` by which questions give their images."""
        return self.index.match(names)

    @abstractmethod
    def plan(self, keys: Sequence[str]) -> EncoderConfig:
        """Get ready to write these images, and return the description of what makes their features."""

    @abstractmethod
    def cache_keys(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return a JSON value for each image that changes when its origin does, so that stale features are noticed."""

    @abstractmethod
    def write(self, keys: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Write the features of these images, whose `keys` are sorted. Yield after each, to show progress."""


def _file_cache_key(path: Path) -> list[Any]:
    """Return a file's path, size and time of last change."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns]


class ImageFiles(ImageSource):
    """Image files, which are encoded.

    Args:
        folder: A folder of images, which is searched with its subfolders.
        embedded: By key, the file to which each embedded image was saved.
        encoders: Supplies the encoder.
        records_origin: Whether to store each image's path, content hash and DICOM patient with its features.
    """

    def __init__(
        self, folder: Path | None, embedded: dict[str, Path], encoders: EncoderProvider, records_origin: bool
    ) -> None:
        self.paths: dict[str, Path] = {}  # by key
        if folder:
            names = files_under(folder, ARRAY_SUFFIXES, exclude=True)  # an image may have any other suffix, or none
            self.paths = {name: folder / name for name in names}
            index = FilenameIndex(names, str(folder), [folder])
        else:
            index = FilenameIndex([], "the files of questions; give --images")
        super().__init__(index, embedded)
        self.paths |= embedded
        self._encoders = encoders
        self._records_origin = records_origin

    def content_hash(self, key: str) -> str:
        """Return the hash of an image's file. A file that cannot be read equals no other, and is reported later."""
        try:
            return content_hash(self.paths[key])
        except OSError:
            return f"unread {key}"

    def files(self, keys: Sequence[str]) -> dict[str, Path]:
        """Return the file of each image, for a model that reads pixels. This takes the place of `plan` and `write`."""
        return {key: self.paths[key] for key in keys}

    def plan(self, keys: Sequence[str]) -> EncoderConfig:
        """Load the encoder. That is slow, and so waits until any missing image has been reported."""
        self._encoder = self._encoders.load_encoder(self.paths[key] for key in keys)
        return self._encoder.config

    def cache_keys(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return each file's path, size and time. An embedded image is saved anew each time, so its hash is used."""
        return {key: key if key in self.embedded_keys else _file_cache_key(self.paths[key]) for key in keys}

    def write(self, keys: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Encode and write these images. One that cannot be read goes into `unreadable` instead."""
        for regions in self._encode_with(self._encoder, keys):
            self._write_encoded(regions, writer)
            yield

    def _encode_with(self, encoder: Encoder, keys: Sequence[str]) -> Iterator[Regions]:
        """Yield the regions of each of these images that can be read."""
        files = {key: self.paths[key] for key in keys}
        return encode_distributed(encoder, files, self.unreadable, self._records_origin)

    def _write_encoded(self, regions: Regions, writer: StoreWriter) -> None:
        """Write one encoded image. The path of an embedded one is stored relative to the folder."""
        if regions.path and regions.key in self.embedded_keys:
            regions = regions._replace(path=f"{EMBEDDED_IMAGES}/{regions.key}")
        writer.add(regions, str(self.paths[regions.key]))


class ImportedFeatures(ImageSource):
    """Features in another tool's files.

    Args:
        paths: The files and folders of --features.
        name: What made the features, from --features-name.
        stack: Closes the files when it exits.
    """

    def __init__(self, paths: Sequence[Path], name: str | None, stack: ExitStack) -> None:
        images = list_features(paths, stack)
        self._images = {image.name: image for image in images}
        self._paths = paths
        self._folders = [path for path in paths if path.is_dir()]
        self._name = name
        names = [image.name for image in images]  # with any repeats, which the index reports
        super().__init__(FilenameIndex(names, ", ".join(map(str, paths)), self._folders, holds_images=False))

    def plan(self, keys: Sequence[str]) -> EncoderConfig:
        """Return a config that has only the features' name."""
        # Features without a name may have come from any extractor. By spelling out the default name in --features-name,
        # the user vouches that these are of the same kind as the unnamed ones on which a run was trained.
        return EncoderConfig("imported", self._name or UNNAMED_FEATURES, vouched=self._name == UNNAMED_FEATURES)

    def cache_keys(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return a checksum of the files that hold many images, followed by what identifies the image's own file."""
        shared_files = [file for path in self._paths for file in (path, path / LMDB_FILE) if file.is_file()]
        checksum = zlib.crc32(ascii([_file_cache_key(file) for file in shared_files]).encode())
        cache_keys: dict[str, list[Any]] = {key: [checksum] for key in keys}
        for folder in self._folders:
            root = str(folder.resolve())  # once, since resolving a path takes longer than reading a small file
            for key in keys:
                path = os.path.join(root, key)
                if os.path.isfile(path):
                    status = os.stat(path)
                    cache_keys[key].append([path, status.st_ino, status.st_size, status.st_mtime_ns])
        return cache_keys

    def write(self, keys: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Write these images in the order of the source's files, since a gzipped file can only be read forwards."""
        wanted = set(keys)
        first_with_boxes = ""
        first_without_boxes = ""
        for key, image in self._images.items():
            if key not in wanted:
                continue
            regions = image.read()
            if regions.boxes is None:
                first_without_boxes = first_without_boxes or image.where
            else:
                first_with_boxes = first_with_boxes or image.where
            if first_with_boxes and first_without_boxes:
                raise InputError(
                    f"{first_without_boxes} has no boxes, though {first_with_boxes} has; "
                    "give boxes for every image or for none"
                )
            writer.add(regions, image.where)
            yield


class PreparedFeatures(ImageSource):
    """The features of the prepared data in `folder`, which are copied bit for bit.

    Attributes:
        store: Its feature store.
        config: What made its features.
    """

    def __init__(self, folder: Path) -> None:
        data = open_data(folder)
        if data.store is None or data.encoder is None:
            raise InputError(f"{folder} was prepared with --no-images, and has no features")
        self.folder = folder
        self.store = data.store
        self.config = data.encoder
        self._embedded_folder = folder.resolve() / EMBEDDED_IMAGES
        embedded_keys = set()
        roots = set()  # the folders that were given to --images when it was prepared
        for entry in self.store.entries:
            if not entry.path:
                continue
            if Path(entry.path).parent == self._embedded_folder:
                embedded_keys.add(entry.key)
            elif entry.path.endswith(entry.key):
                roots.add(Path(entry.path.removesuffix(entry.key)))
        super().__init__(FilenameIndex(self.store.rows, str(folder), sorted(roots)), embedded_keys)

    def plan(self, keys: Sequence[str]) -> EncoderConfig:
        """Return the prepared data's own config."""
        return self.config

    def cache_keys(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the checksum of each image's stored features."""
        return {key: self.store.entries[self.store.rows[key]].crc32 for key in keys}

    def write(self, keys: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Copy these images' features."""
        for key in keys:
            self.copy(key, writer)
            yield

    def copy(self, old_key: str, writer: StoreWriter, **changes: Any) -> None:
        """Copy one image's features, with `changes` to its entry in the store's index.

        The file of an embedded image is copied too, unless `changes` give it another path.
        """
        row = self.store.rows[old_key]
        entry = self.store.entry_with_hashes(row)
        if old_key in self.embedded_keys and "path" not in changes:
            (writer.folder / EMBEDDED_IMAGES).mkdir(exist_ok=True)
            shutil.copyfile(self._embedded_folder / old_key, writer.folder / EMBEDDED_IMAGES / old_key)
            entry = entry._replace(path=f"{EMBEDDED_IMAGES}/{old_key}")
        features, boxes = next(self.store.read([row]))
        writer.append(entry._replace(**changes), features, boxes)


class ExtendedFeatures(ImageFiles):
    """Prepared data together with image files. Only the images that the data lacks are encoded, as its own were.

    An image whose file is given is looked for in the prepared data by its content, because the same name may now stand
    for another image. An image without a file can only be looked for by its name.

    Args:
        prepared: The prepared data. The other arguments are those of `ImageFiles`.
    """

    def __init__(
        self,
        prepared: PreparedFeatures,
        folder: Path | None,
        embedded: dict[str, Path],
        encoders: EncoderProvider,
        records_origin: bool,
    ) -> None:
        super().__init__(folder, embedded, encoders, records_origin)
        if not prepared.config.is_model:
            raise InputError(
                f"{prepared.folder} holds {prepared.config.name}, which cannot be made here from --images; "
                "give --features the files of both the old images and the new"
            )
        encoders.check_compatible(prepared)
        self._prepared = prepared
        # The prepared data's embedded images can be used too, unless a given file has the same key.
        self.embedded_keys = set(embedded) | (set(prepared.embedded_keys) - self.paths.keys())
        # For each image whose features will be copied, its key in the prepared data. `match` and `plan` add to this.
        self._old_keys = {key: key for key in self.embedded_keys if key in prepared.embedded_keys}
        # For each given file whose name the prepared data also knows, the key there. It may be another image.
        self._old_keys_by_name: dict[str, str] = {}

    def match(self, names: Collection[str]) -> NameMatches:
        """Match each name to a given file or, if it fits none, to an image of the prepared data."""
        in_files = self.index.match(names)
        in_prepared = self._prepared.match(names)
        if in_files.found and len(in_prepared.dropped_folders) > len(in_files.dropped_folders):
            # `dropped_folders` is the start of the names, such as "new/", that had to be ignored for them to match. If
            # the prepared data needs more ignored than the files do, it is not used: new/7.jpg is not the old 7.jpg.
            in_prepared = NameMatches({}, dict.fromkeys(names, self._prepared.index.absent_cause), "")

        self._old_keys_by_name = {}
        for name, old_key in in_prepared.found.items():
            if name in in_files.found:
                self._old_keys_by_name[in_files.found[name]] = old_key

        found = dict(in_files.found)
        causes = {}
        for name, cause in in_files.causes.items():
            if cause != self.index.absent_cause:  # several files fit, and the prepared data cannot settle which
                causes[name] = cause
            elif name in in_prepared.found:
                found[name] = self._take_from_prepared(in_prepared.found[name])
            else:
                causes[name] = f"{cause}, and {in_prepared.causes[name]}"
        dropped_folders = in_files.dropped_folders if in_files.found else in_prepared.dropped_folders
        return NameMatches(found, causes, dropped_folders)

    def _take_from_prepared(self, old_key: str) -> str:
        """Note that an image of the prepared data is to be copied, and return its new key."""
        key = old_key
        if key in self.paths:  # old/1.jpg and new/1.jpg cannot both have the key 1.jpg, so the old one gets its path
            store = self._prepared.store
            key = str(store.entries[store.rows[old_key]].path)
        self._old_keys[key] = old_key
        return key

    def files(self, keys: Sequence[str]) -> dict[str, Path]:
        """Return the given file of each image, or else the file from which the prepared data was made."""
        store = self._prepared.store
        files = {}
        for key in keys:
            if key in self.paths:
                files[key] = self.paths[key]
            else:
                files[key] = store.unchanged_file(store.rows[self._old_keys[key]])
        return files

    def plan(self, keys: Sequence[str]) -> EncoderConfig:
        """Find the given files that the prepared data already holds. No encoder is loaded yet: none may be needed."""
        # An entry's `identity` is its file's content hash. If it was `hashed_later` than it was encoded, the file may
        # have changed in between, and so the hash is not trusted.
        entries = self._prepared.store.entries
        trusted_hashes = {entry.key: entry.identity for entry in entries if entry.identity and not entry.hashed_later}
        old_key_of_hash = {file_hash: old_key for old_key, file_hash in trusted_hashes.items()}
        given = [key for key in keys if key in self.paths]
        for key in tqdm(given, "comparing", delay=2):
            if old_key := old_key_of_hash.get(self.content_hash(key)):
                self._old_keys[key] = old_key

        new = [key for key in given if key not in self._old_keys]
        folder = self._prepared.folder
        self.notes = [
            f"images: {len(given) - len(new):,} taken from {folder} by their content and {len(keys) - len(given):,} by "
            f"their name alone; {len(new):,} to encode"
        ]
        if known_names := [key for key in new if key in self._old_keys_by_name]:
            if all(self._old_keys_by_name[key] in trusted_hashes for key in known_names):
                reason = "holds other images"
            else:
                reason = "cannot tell whether it holds the same images"
            examples = format_list(known_names, 3)
            self.notes.append(f"images: encoded anew, since {folder} {reason} under these names: {examples}")
        return self._prepared.config

    def cache_keys(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return the cache key of each image's given file, or else that of its prepared features."""
        cache_keys = super().cache_keys([key for key in keys if key in self.paths])
        for key in keys:
            if key not in self.paths:
                cache_keys[key] = self._prepared.cache_keys([self._old_keys[key]])
        return cache_keys

    def write(self, keys: Sequence[str], writer: StoreWriter) -> Iterator[None]:
        """Copy or encode each image. They are written in sorted order, just as encoding all of them would do."""
        to_copy = ((key, None) for key in keys if key in self._old_keys)
        encoded = self._encode([key for key in keys if key not in self._old_keys])
        for key, regions in heapq.merge(to_copy, encoded):
            if regions is not None:
                self._write_encoded(regions, writer)
            elif self._records_origin and key not in self.paths:  # it keeps its old origin
                self._prepared.copy(self._old_keys[key], writer, key=key)
            else:
                path, patient = self._origin(key)
                self._prepared.copy(self._old_keys[key], writer, key=key, path=path, group=patient)
            yield

    def _origin(self, key: str) -> tuple[str | None, str]:
        """Return the path and the DICOM patient to store with the copied features of a given file."""
        if not self._records_origin:
            return None, ""
        patient = patient_group(self.paths[key])
        if key in self.embedded_keys:
            return f"{EMBEDDED_IMAGES}/{key}", patient
        return str(self.paths[key].resolve()), patient

    def _encode(self, keys: Sequence[str]) -> Iterator[tuple[str, Regions]]:
        """Yield each readable image's key and features. The encoder is loaded only if there is an image."""
        if not keys:
            return
        encoder = self._encoders.load_encoder((self.paths[key] for key in keys), like=self._prepared.config)
        for regions in self._encode_with(encoder, keys):
            yield regions.key, regions
