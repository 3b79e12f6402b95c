"""Lists and reads the region features that other tools made.

`--features` takes any of these:

- Prepared data. Beside `--images`, an image is looked up there by its content, and encoded only if it is new or
  changed. One that is not in `--images` is taken by its name.
- The TSV files of bottom-up attention or LXMERT.
- HDF5 files with `image_features`, and optionally `image_bb` and `pos_boxes`. Give each with its index from image id to
  row, as JSON or a pickled dict.
- The `.lmdb` folders of MMF or ViLBERT.
- A folder with a `.npy`, `.npz` or `.pth` file for each image. Features are named `features` or `x`, and boxes `boxes`
  or `bbox`. MMF's `NAME_info.npy` gives its boxes.

An array is `[width]`, `[regions, width]`, `[h, w, width]` or `[width, h, w]`, perhaps in a batch of one. A grid's width
must be its longest axis. A shape that may be transposed is refused. Images may differ in their number of regions.

A model accepts only features of the same width and `--features-name`. Unnamed ones are compared by their values, and
refused if they look like another extractor's. If only your images differ, give `--features-name 'imported features'`.

Implementation:

Listing decodes no features, so that missing images can be reported before the slow work begins.
"""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray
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

LMDB_FILE = "data.mdb"  # the database inside an LMDB folder
_LMDB_SIGNATURE = (0xBEEFC0DE).to_bytes(4, "little")  # at bytes 16 to 20
_PICKLE_STARTS = (b"\x80", b"(", b"}")  # how a pickled dict begins, in each protocol
_HDF5_BLOCK_BYTES = 1 << 16
_MAX_TSV_ROW_BYTES = 6 * MAX_REGIONS * MAX_WIDTH  # a float32 takes under 6 characters in base64


class LazyFeatures(NamedTuple):
    """One image's features, which have not been read yet."""

    name: str  # the image's name or id in its source
    where: str  # the file and the place in it, for messages
    read: Callable[[], Regions]


class _TsvLayout(NamedTuple):
    """The indices of three cells in a TSV row. The last two cells always hold the boxes and the features."""

    image_width: int
    image_height: int
    region_count: int


_TSV_LAYOUTS = {  # by the number of cells
    6: _TsvLayout(image_width=1, image_height=2, region_count=3),  # bottom-up attention
    10: _TsvLayout(image_width=2, image_height=1, region_count=7),  # LXMERT
}


def list_features(paths: Sequence[Path], stack: ExitStack) -> list[LazyFeatures]:
    """List every image in the files and folders of --features.

    Args:
        paths: The files and folders. The first HDF5 file goes with the first index among them, and so on. An index maps
            each image id to its row.
        stack: Keeps the files open for reading, until it exits.
    """
    formats = [(path, _detect_format(path)) for path in paths]
    hdf5_files = [path for path, file_format in formats if file_format == "hdf5"]
    indices = [path for path, file_format in formats if file_format == "index"]
    if len(hdf5_files) != len(indices):
        raise InputError(
            f"each HDF5 file needs one index from image id to row, as JSON or a pickled dict; --features has "
            f"{len(hdf5_files)} HDF5 files and {len(indices)} others that are not TSV or LMDB: "
            + ", ".join(map(str, hdf5_files + indices))
        )
    images: list[LazyFeatures] = []
    for hdf5_file, index in zip(hdf5_files, indices, strict=True):
        images += _list_hdf5(hdf5_file, index, stack)
    for path, file_format in formats:
        if file_format == "folder":
            images += _list_folder(path)
        elif file_format == "lmdb":
            images += _list_lmdb(path, stack)
        elif file_format == "tsv":
            images += _list_tsv(path, stack.enter_context(open_binary(path)))
    return images


def _detect_format(path: Path) -> Literal["folder", "lmdb", "hdf5", "tsv", "index"]:
    """Return the format of `path`, judged by its content. A file of no other format is taken for an HDF5 index."""
    if path.is_dir():
        return "lmdb" if (path / LMDB_FILE).is_file() else "folder"
    with as_input_error(path, *GZIP_ERRORS), open_binary(path) as file:
        start = file.read(200)
    if start.startswith(b"\x93NUMPY") or path.suffix.lower() in ARRAY_SUFFIXES:
        raise InputError(f"{path} is one image's array; give --features the folder that holds such files")
    if start[16:20] == _LMDB_SIGNATURE:
        return "lmdb"
    if h5py.is_hdf5(path):
        return "hdf5"
    is_pickle_or_json = start.startswith((b"\x80", b"{"))
    first_line = start.partition(b"\n")[0]
    if first_line.count(b"\t") >= 3 and not is_pickle_or_json:
        return "tsv"
    return "index"


def _list_folder(folder: Path) -> list[LazyFeatures]:
    """List a folder with one array file for each image. A file NAME_info.npy belongs to NAME.npy, and is no image."""
    names = [name for name in files_under(folder, ARRAY_SUFFIXES) if not name.endswith("_info.npy")]
    if not names:
        message = f"{folder} is not prepared data or LMDB, and has no {', '.join(ARRAY_SUFFIXES)} files"
        if files_under(folder, IMAGE_SUFFIXES):
            message += "; for images, use --images"
        raise InputError(message)
    paths = {name: folder / name for name in names}
    return [LazyFeatures(name, str(path), partial(read_regions, path, name)) for name, path in paths.items()]


def _list_lmdb(path: Path, stack: ExitStack) -> Iterator[LazyFeatures]:
    """List an LMDB database, which has a pickled dict for each image, and a list of their keys under `keys`."""
    import lmdb

    with as_input_error(path, lmdb.Error, problem="cannot be opened"):
        database = stack.enter_context(lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False))
        # LMDB maps the file into memory, and reading a page that a truncated file lacks would kill the process.
        data_file = path / LMDB_FILE if path.is_dir() else path
        page_count = database.info()["last_pgno"] + 1
        if data_file.stat().st_size < page_count * database.stat()["psize"]:
            raise InputError(f"{path} is cut off; copy or download it again")
        transaction = stack.enter_context(database.begin(buffers=True))
        keys = [bytes(key) for key in transaction.cursor().iternext(values=False) if key != b"keys"]

    def read(key: bytes, name: str, where: str) -> Regions:
        with as_input_error(where, lmdb.Error):
            content = transaction.get(key) or b""
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{where} {TOO_LARGE}")
        fields = load_plain(content, where)
        if not isinstance(fields, dict):
            fields = {"features": fields}
        return regions_from_fields(fields, name, where)

    for key in keys:
        name = key.decode("utf-8", "replace")
        where = f"{path} (image {name})"
        yield LazyFeatures(name, where, partial(read, key, name, where))


def _list_tsv(path: Path, file: IO[bytes]) -> Iterator[LazyFeatures]:
    """List a TSV file with one row for each image, by noting where each row starts."""

    def read(offset: int, length: int, name: str, where: str) -> Regions:
        file.seek(offset)
        # The last cell is nearly all of the row, and `rpartition` passes over it far faster than `split`.
        others, tab, last = file.read(length).rpartition(b"\t")
        cells = others.split(b"\t") if tab else []
        return _decode_tsv_row([*cells, last.rstrip(b"\r\n")], name, where)

    offset = 0
    lines = iter(partial(file.readline, _MAX_TSV_ROW_BYTES), b"")
    with as_input_error(path, *GZIP_ERRORS):
        for number, line in enumerate(tqdm(lines, f"listing {path.name}", unit=" rows", delay=2), 1):
            if len(line) == _MAX_TSV_ROW_BYTES:
                raise InputError(f"{path}, row {number} is past the limit of {_MAX_TSV_ROW_BYTES:,} bytes")
            first_cell = line[:1000].partition(b"\t")[0]  # the slice avoids copying the whole row
            name = first_cell.decode("utf-8-sig", "replace").strip()
            is_header = name.lower() in ("image_id", "img_id")
            if name and not is_header:
                where = f"{path}, row {number} (image {name})"
                yield LazyFeatures(name, where, partial(read, offset, len(line), name, where))
            offset += len(line)


def _decode_tsv_row(cells: list[bytes], name: str, where: str) -> Regions:
    """Return the features, the boxes and the image's size in one TSV row."""
    if len(cells) not in _TSV_LAYOUTS:
        raise InputError(f"{where}: {len(cells)} cells, where bottom-up has 6 and LXMERT 10; is the file cut off?")
    layout = _TSV_LAYOUTS[len(cells)]
    with as_input_error(where, ValueError):
        size = (int(cells[layout.image_width]), int(cells[layout.image_height]))
        count = int(cells[layout.region_count])
        boxes = _decode_floats(cells[-2])
        features = _decode_floats(cells[-1])
        return Regions(name, features.reshape(count, -1), boxes.reshape(count, 4), size)


def _decode_floats(cell: bytes) -> NDArray[np.float32]:
    """Return the float32 values in a cell of base64."""
    if cell.startswith(b"b'"):  # the original scripts leave b'...' around it when they are run under Python 3
        cell = cell[2:-1]
    return np.frombuffer(base64.b64decode(cell, validate=True), "<f4")


def _list_hdf5(path: Path, index: Path, stack: ExitStack) -> Iterator[LazyFeatures]:
    """List an HDF5 file in the order of its rows.

    With a fixed number of regions, `image_features` is [images, regions, width]. Otherwise it is [all regions, width],
    and `pos_boxes` [images, 2] gives the start and the end of each image's regions. `image_bb` has the boxes likewise.
    """
    with as_input_error(path, OSError):
        file = stack.enter_context(h5py.File(path, "r"))
    features = _hdf5_array(file, "image_features", path)
    boxes = _hdf5_array(file, "image_bb", path)
    spans = _hdf5_array(file, "pos_boxes", path)
    row_count = _count_hdf5_images(features, spans, path)

    feature_rows = _Hdf5Rows(features)
    box_rows = _Hdf5Rows(boxes)
    span_rows = _Hdf5Rows(spans)

    def read(name: str, row: int, where: str) -> Regions:
        with as_input_error(where, OSError, ValueError, IndexError, TypeError, problem="cannot be read"):
            if spans is None:
                image_features = feature_rows.read(row)
                image_boxes = None if boxes is None else box_rows.read(row)
            else:
                selection = _region_slice(span_rows.read(row), len(features))
                image_features = features[selection]
                image_boxes = None if boxes is None else boxes[selection]
            return regions_from_array(name, image_features, image_boxes, None, where)

    rows = _read_index(index)
    for name in sorted(rows, key=rows.__getitem__):
        row = rows[name]
        if not 0 <= row < row_count:
            raise InputError(f"{index}: image {name} has row {row}, and {path} has {row_count} rows")
        where = f"{path}, row {row} (image {name})"
        yield LazyFeatures(name, where, partial(read, name, row, where))


class _Hdf5Rows:
    """Reads the rows of an HDF5 array, with small ones in blocks, since a read costs far more than their bytes."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._start = 0
        self._block: Any = ()

    def read(self, row: int) -> Any:
        if not 0 <= row - self._start < len(self._block):
            row_bytes = math.prod(self._array.shape[1:]) * self._array.dtype.itemsize
            try:
                self._block = self._array[row : row + 1 + _HDF5_BLOCK_BYTES // max(1, row_bytes)]
            except OSError:  # the damage may lie in a later row, which may not be needed
                return self._array[row]
            self._start = row
        return self._block[row - self._start]


def _hdf5_array(file: h5py.File, name: str, path: Path) -> Any:
    """Return the array `name`, or None if there is none. One that would make HDF5 open other files is refused."""
    link = file.get(name, getlink=True)
    if link is None:
        return None
    array = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
        raise InputError(f"{path}: {name} must be an array stored in this file, not a link to other files")
    return array


def _count_hdf5_images(features: Any, spans: Any, path: Path) -> int:
    """Return the number of images in an HDF5 file, after checking the shape of its features."""
    has_fixed_regions = spans is None
    expected_dimensions = 3 if has_fixed_regions else 2
    if features is None or features.ndim != expected_dimensions:
        raise InputError(f"{path} needs image_features [images, regions, width], or [regions, width] with pos_boxes")
    if features.shape[-1] > MAX_WIDTH or (has_fixed_regions and features.shape[1] > MAX_REGIONS):
        raise InputError(f"{path}: {features.shape} {TOO_LARGE}")
    return len(features) if has_fixed_regions else len(spans)


def _region_slice(span: Sequence[int], total_regions: int) -> slice:
    """Return one row of `pos_boxes` as a slice, after checking that it is in range."""
    start, stop = map(int, span)
    if not 0 <= start < stop <= min(total_regions, start + MAX_REGIONS):
        raise ValueError(f"pos_boxes gives regions {start} to {stop} of {total_regions}")
    return slice(start, stop)


def _read_index(path: Path) -> dict[str, int]:
    """Read an HDF5 file's index: a JSON object or a pickled dict, from image id to row."""
    content = read_bytes(path)
    if content.startswith(_PICKLE_STARTS):
        index = load_plain(content, str(path))
    else:
        index = next(json_values(decode(content, path), path), None)
    if not isinstance(index, dict) or not all(type(row) is int for row in index.values()):
        raise InputError(f"{path} must map each image id to its row number")
    return {str(name): row for name, row in index.items()}
