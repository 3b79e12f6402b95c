"""Region features that other tools made: bottom-up and LXMERT TSV files, HDF5, LMDB, and folders of arrays."""

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from tqdm import tqdm

from fastvqa.data.regions import MAX_REGIONS, MAX_WIDTH, Regions
from fastvqa.ingest.documents import GZIP_ERRORS, decode, json_values, open_binary, read_bytes
from fastvqa.ingest.feature_arrays import (
    MAX_FILE_BYTES,
    TOO_LARGE,
    read_regions,
    regions_from_array,
    regions_from_fields,
)
from fastvqa.ingest.names import ARRAY_SUFFIXES, IMAGE_SUFFIXES, files_under
from fastvqa.utils.errors import InputError, as_input_error
from fastvqa.utils.pickles import load_plain

_LMDB_SIGNATURE = (0xBEEFC0DE).to_bytes(4, "little")
_LONGEST_ROW = 6 * MAX_REGIONS * MAX_WIDTH  # base64 of float32
# By the number of cells: where the width, the height and the number of boxes stand. Boxes and features come last.
_TSV_LAYOUTS = {6: (1, 2, 3), 10: (2, 1, 7)}


class LazyFeatures(NamedTuple):
    """One image of a source, not yet read."""

    name: str
    where: str
    read: Callable[[], Regions]


def list_features(paths: Sequence[Path], stack: ExitStack) -> list[LazyFeatures]:
    """Every image in `paths`. An HDF5 file takes the next index among them. `stack` closes the files."""
    kinds = [_kind(path) for path in paths]
    tables = [path for path, kind in zip(paths, kinds, strict=True) if kind == "hdf5"]
    indices = [path for path, kind in zip(paths, kinds, strict=True) if kind == "index"]
    if len(tables) != len(indices):
        raise InputError(
            f"each HDF5 file needs one index from image id to row, as JSON or a pickled dict; --features has "
            f"{len(tables)} HDF5 files and {len(indices)} others that are not TSV or LMDB: "
            + ", ".join(map(str, tables + indices))
        )
    images = [image for table, index in zip(tables, indices, strict=True) for image in _hdf5(table, index, stack)]
    for path, kind in zip(paths, kinds, strict=True):
        if kind == "folder":
            images += _folder(path)
        elif kind == "lmdb":
            images += _lmdb(path, stack)
        elif kind == "tsv":
            images += _tsv(path, stack.enter_context(open_binary(path)))
    return images


def _kind(path: Path) -> str:
    if path.is_dir():
        return "lmdb" if (path / "data.mdb").is_file() else "folder"
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        start = file.read(200)
    if start.startswith(b"\x93NUMPY") or path.suffix.lower() in ARRAY_SUFFIXES:
        raise InputError(f"{path} is one image's array; give --features the folder that holds such files")
    if start[16:20] == _LMDB_SIGNATURE:
        return "lmdb"
    if h5py.is_hdf5(path):
        return "hdf5"
    return "tsv" if start.split(b"\n")[0].count(b"\t") >= 3 and start[:1] not in (b"\x80", b"{") else "index"


def _folder(folder: Path) -> list[LazyFeatures]:
    names = [name for name in files_under(folder, ARRAY_SUFFIXES) if not name.endswith("_info.npy")]
    if not names:
        advice = "; for pictures, use --images" if files_under(folder, IMAGE_SUFFIXES) else ""
        raise InputError(f"{folder} is not prepared data or LMDB, and has no {', '.join(ARRAY_SUFFIXES)} files{advice}")
    return [LazyFeatures(name, str(folder / name), partial(read_regions, folder / name, name)) for name in names]


def _lmdb(path: Path, stack: ExitStack) -> Iterator[LazyFeatures]:
    """MMF's and ViLBERT's: a pickled dict for each image, and the list of their keys under `keys`."""
    import lmdb

    def read(key: bytes, name: str, where: str) -> Regions:
        with as_input_error(where, lmdb.Error):
            content = transaction.get(key) or b""
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{where} {TOO_LARGE}")
        fields = load_plain(content, where)
        return regions_from_fields(fields if isinstance(fields, dict) else {"features": fields}, name, where)

    with as_input_error(path, lmdb.Error, problem="cannot be opened"):
        database = stack.enter_context(lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False))
        # Reading a mapped page that the file lacks would kill the process.
        size = (path / "data.mdb" if path.is_dir() else path).stat().st_size
        if size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
            raise InputError(f"{path} is cut off")
        transaction = stack.enter_context(database.begin(buffers=True))
        keys = [bytes(key) for key in transaction.cursor().iternext(values=False) if key != b"keys"]
    for key in keys:
        name = key.decode("utf-8", "replace")
        where = f"{path} (image {name})"
        yield LazyFeatures(name, where, partial(read, key, name, where))


def _tsv(path: Path, file: IO[bytes]) -> Iterator[LazyFeatures]:
    """A first pass notes where each row starts, so that missing images are known before any is decoded."""

    def read(start: int, name: str, where: str) -> Regions:
        file.seek(start)
        return _tsv_row(file.readline().rstrip(b"\r\n").split(b"\t"), name, where)

    start = 0
    lines = iter(partial(file.readline, _LONGEST_ROW), b"")
    with as_input_error(path, *GZIP_ERRORS):
        for number, line in enumerate(tqdm(lines, f"listing {path.name}", unit=" rows", delay=2), 1):
            if len(line) == _LONGEST_ROW:
                raise InputError(f"{path}, row {number} is past the limit of {_LONGEST_ROW:,} bytes")
            name = line[:1000].partition(b"\t")[0].decode("utf-8-sig", "replace").strip()
            if name and name.lower() not in ("image_id", "img_id"):
                where = f"{path}, row {number} (image {name})"
                yield LazyFeatures(name, where, partial(read, start, name, where))
            start += len(line)


def _tsv_row(cells: list[bytes], name: str, where: str) -> Regions:
    if len(cells) not in _TSV_LAYOUTS:
        raise InputError(f"{where}: {len(cells)} cells, where bottom-up has 6 and LXMERT 10; is the file cut off?")
    with as_input_error(where, ValueError):
        width, height, count = (int(cells[place]) for place in _TSV_LAYOUTS[len(cells)])
        # Writers run under Python 3 leave b'…' around the base64.
        packed = (cell[2:-1] if cell.startswith(b"b'") else cell for cell in cells[-2:])
        boxes, features = (np.frombuffer(base64.b64decode(cell, validate=True), "<f4") for cell in packed)
        return Regions(name, features.reshape(count, -1), boxes.reshape(count, 4), (width, height))


def _row_index(path: Path) -> dict[str, int]:
    content = read_bytes(path)
    if content.startswith((b"\x80", b"(", b"}")):
        index = load_plain(content, str(path))
    else:
        index = next(json_values(decode(content, path), path), None)
    if not isinstance(index, dict) or not all(type(row) is int for row in index.values()):
        raise InputError(f"{path} must map each image id to its row number")
    return {str(name): row for name, row in index.items()}


def _hdf5(path: Path, index: Path, stack: ExitStack) -> Iterator[LazyFeatures]:
    with as_input_error(path, OSError):
        file = stack.enter_context(h5py.File(path, "r"))
    features, boxes, spans = (_dataset(file, name, path) for name in ("image_features", "image_bb", "pos_boxes"))
    if features is None or features.ndim != (3 if spans is None else 2):
        raise InputError(f"{path} needs image_features [images, regions, width], or [regions, width] with pos_boxes")
    if features.shape[-1] > MAX_WIDTH or (spans is None and features.shape[1] > MAX_REGIONS):
        raise InputError(f"{path}: {features.shape} {TOO_LARGE}")
    rows = len(features if spans is None else spans)

    def read(name: str, row: int, where: str) -> Regions:
        part: int | slice = row
        with as_input_error(where, OSError, ValueError, IndexError, TypeError, problem="cannot be read"):
            if spans is not None:
                part = slice(*map(int, spans[row]))
                if not 0 <= part.start < part.stop <= min(len(features), part.start + MAX_REGIONS):
                    raise ValueError(f"pos_boxes gives regions {part.start} to {part.stop} of {len(features)}")
            return regions_from_array(name, features[part], None if boxes is None else boxes[part], None, where)

    for name, row in sorted(_row_index(index).items(), key=lambda pair: pair[1]):
        if not 0 <= row < rows:
            raise InputError(f"{index}: image {name} has row {row}, and {path} has {rows} rows")
        where = f"{path}, row {row} (image {name})"
        yield LazyFeatures(name, where, partial(read, name, row, where))


def _dataset(file: h5py.File, name: str, path: Path) -> Any:
    link = file.get(name, getlink=True)
    if link is None:
        return None
    dataset = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise InputError(f"{path}: {name} must be an array stored in this file, not a link to other files")
    return dataset
