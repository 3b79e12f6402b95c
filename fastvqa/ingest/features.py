"""Region features that other tools made: bottom-up and LXMERT TSV files, HDF5, and folders of .npy files."""

import base64
import gzip
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import h5py
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from fastvqa.data.store import MAX_REGIONS, MAX_WIDTH, Regions
from fastvqa.ingest.documents import json_values, open_binary, read_text
from fastvqa.ingest.names import files_under
from fastvqa.utils.errors import InputError

_LONGEST_ROW = 6 * MAX_REGIONS * MAX_WIDTH  # base64 of float32
# By the number of cells: where the width, the height and the number of boxes stand. Boxes and features come last.
_TSV_LAYOUTS = {6: (1, 2, 3), 10: (2, 1, 7)}


class LazyFeatures(NamedTuple):
    """One image of a source, not yet read."""

    name: str
    where: str
    read: Callable[[], Regions]


def offers(paths: Sequence[Path], stack: Any) -> list[LazyFeatures]:
    """Every image in `paths`. An HDF5 file takes the next index among them. `stack` closes the files."""
    kinds = [_kind(path) for path in paths]
    tables = [path for path, kind in zip(paths, kinds, strict=True) if kind == "hdf5"]
    indices = [path for path, kind in zip(paths, kinds, strict=True) if kind == "index"]
    if len(tables) != len(indices):
        raise InputError(
            f"each HDF5 file needs one index from image id to row, as JSON or a pickled dict; --features has "
            f"{len(tables)} HDF5 files and {len(indices)} others that are not TSV: "
            + ", ".join(map(str, tables + indices))
        )
    found = [offer for table, index in zip(tables, indices, strict=True) for offer in _hdf5(table, index, stack)]
    for path, kind in zip(paths, kinds, strict=True):
        if kind == "folder":
            found += _folder(path)
        elif kind == "tsv":
            found += _tsv(path, stack.enter_context(open_binary(path)))
    return found


def _kind(path: Path) -> str:
    if path.is_dir():
        return "folder"
    with open_binary(path) as file:
        start = file.read(200)
    if start.startswith(b"\x93NUMPY"):
        raise InputError(f"{path} is one image's array; give --features the folder that holds the .npy files")
    if h5py.is_hdf5(path):
        return "hdf5"
    return "tsv" if start.split(b"\n")[0].count(b"\t") >= 3 and start[:1] not in (b"\x80", b"{") else "index"


def read_array(path: Path) -> NDArray[Any]:
    """[K, D] from a .npy file of regions, of a grid [H, W, D] or of one vector."""
    try:
        array = np.lib.format.open_memmap(path, "r")  # which refuses pickled objects
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy array of numbers: {error}") from error
    return array.reshape(-1, array.shape[-1]) if array.ndim and array.size else array


def _folder(folder: Path) -> Iterator[LazyFeatures]:
    def read(name: str) -> Regions:
        return Regions(name, read_array(folder / name))

    names = (name for name in files_under(folder, (".npy",)) if not name.endswith("_info.npy"))
    return (LazyFeatures(name, str(folder / name), partial(read, name)) for name in names)


def _tsv(path: Path, file: IO[bytes]) -> Iterator[LazyFeatures]:
    """A first pass notes where each row starts, so that missing images are known before any is decoded."""

    def read(start: int, name: str, where: str) -> Regions:
        file.seek(start)
        return _tsv_row(file.readline().rstrip(b"\r\n").split(b"\t"), name, where)

    start = 0
    lines = iter(partial(file.readline, _LONGEST_ROW), b"")
    try:
        for number, line in enumerate(tqdm(lines, f"listing {path.name}", unit=" rows", delay=2), 1):
            if len(line) == _LONGEST_ROW:
                raise InputError(f"{path}, row {number} is past the limit of {_LONGEST_ROW:,} bytes")
            name = line[:1000].partition(b"\t")[0].decode("utf-8-sig", "replace").strip()
            if name and name.lower() not in ("image_id", "img_id"):
                where = f"{path}, row {number} (image {name})"
                yield LazyFeatures(name, where, partial(read, start, name, where))
            start += len(line)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from error


def _tsv_row(cells: list[bytes], name: str, where: str) -> Regions:
    if len(cells) not in _TSV_LAYOUTS:
        raise InputError(f"{where}: {len(cells)} cells, where bottom-up has 6 and LXMERT 10; is the file cut off?")
    try:
        width, height, count = (int(cells[place]) for place in _TSV_LAYOUTS[len(cells)])
        # Writers run under Python 3 leave b'…' around the base64.
        packed = (cell[2:-1] if cell.startswith(b"b'") else cell for cell in cells[-2:])
        boxes, features = (np.frombuffer(base64.b64decode(cell, validate=True), "<f4") for cell in packed)
        return Regions(name, features.reshape(count, -1), boxes.reshape(count, 4), (width, height))
    except ValueError as error:
        raise InputError(f"{where}: the row is cut off or damaged ({error})") from error


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading that could run code")


def _row_index(path: Path) -> dict[str, int]:
    with open_binary(path) as file:
        if file.read(1) in (b"\x80", b"(", b"}"):
            file.seek(0)
            try:
                index = _PlainUnpickler(file, encoding="utf-8").load()
            except Exception as error:  # a damaged pickle can raise nearly anything
                raise InputError(f"{path} is not a pickle of a plain dict: {error}. Save it as JSON") from error
        else:
            index = next(json_values(read_text(path), path), None)
    if not isinstance(index, dict) or not all(type(row) is int for row in index.values()):
        raise InputError(f"{path} must map each image id to its row number")
    return {str(name): row for name, row in index.items()}


def _hdf5(path: Path, index: Path, stack: Any) -> Iterator[LazyFeatures]:
    try:
        file = stack.enter_context(h5py.File(path, "r"))
    except OSError as error:
        raise InputError(f"{path} is cut off or damaged: {error}") from error
    features, boxes, spans = (_dataset(file, name, path) for name in ("image_features", "image_bb", "pos_boxes"))
    if features is None or features.ndim != (3 if spans is None else 2):
        raise InputError(f"{path} needs image_features [images, regions, width], or [regions, width] with pos_boxes")
    if features.shape[-1] > MAX_WIDTH or (spans is None and features.shape[1] > MAX_REGIONS):
        raise InputError(f"{path}: {features.shape} is past the limit of {MAX_REGIONS} regions of width {MAX_WIDTH}")
    rows = len(features if spans is None else spans)

    def read(name: str, row: int, where: str) -> Regions:
        try:
            part = row if spans is None else slice(*map(int, spans[row]))
            if isinstance(part, slice) and not 0 <= part.start < part.stop <= min(
                len(features), part.start + MAX_REGIONS
            ):
                raise ValueError(f"pos_boxes gives regions {part.start} to {part.stop} of {len(features)}")
            return Regions(name, features[part], None if boxes is None else boxes[part])
        except (OSError, ValueError, IndexError, TypeError) as error:
            raise InputError(f"{where}: cannot be read ({error})") from error

    for name, row in sorted(_row_index(index).items(), key=lambda pair: pair[1]):
        if not 0 <= row < rows:
            raise InputError(f"{index}: image {name} has row {row}, and {path} has {rows} rows")
        where = f"{path}, row {row} (image {name})"
        yield LazyFeatures(name, where, partial(read, name, row, where))


def _dataset(file: h5py.File, name: str, path: Path) -> Any:
    link = file.get(name, getlink=True)
    if link is None:
        return None
    found = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise InputError(f"{path}: {name} must be an array stored in this file, not a link to other files")
    return found
