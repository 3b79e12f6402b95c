import base64
import gzip
import json
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.prepared import open_data
from fastvqa.utils.errors import InputError
from fastvqa.vision import images, limits
from tests.support import published, tiny

FEATURES = {name: np.random.RandomState(name).rand(3, 4).astype(np.float32) for name in (9, 25, 30)}
BOXES = np.float32([[0, 0, 200, 100], [50, 50, 100, 100], [0, 25, 20, 50]])


@pytest.fixture
def prepare(tmp_path):
    questions = tiny.write_csv(tmp_path / "q.csv", [{"image_id": i, "question": "Why?", "answer": i} for i in (25, 9)])

    def run(*paths):
        tiny.prepare("--split", "train", questions, "--out", tmp_path / "out", "--features", *paths)
        return open_data(tmp_path / "out")

    return run


def packed(array):
    return base64.b64encode(array.tobytes()).decode()


def write_tsv(folder, features=FEATURES):
    rows = (f"{name}\t200\t100\t3\t{packed(BOXES)}\t{packed(array)}\r\n" for name, array in features.items())
    (folder / "f.tsv").write_text("".join(rows))
    return [folder / "f.tsv"]


def write_lxmert(folder):
    rows = (
        f"COCO_val2014_{name:012}\t100\t200\ta\tb\tc\td\t3\t{packed(BOXES)}\t{packed(array)}\n"
        for name, array in FEATURES.items()
    )
    (folder / "f.gz").write_bytes(gzip.compress("".join(rows).encode()))
    return [folder / "f.gz"]


def write_hdf5(folder, protocol=2):
    with h5py.File(folder / "f.h5", "w") as file:
        file["image_features"], file["image_bb"] = np.stack(list(FEATURES.values())), np.stack([BOXES] * 3)
    (folder / "index").write_bytes(pickle.dumps({9: 0, 25: 1, 30: 2}, protocol))
    return [folder / "f.h5", folder / "index"]


def write_ban(folder):
    with h5py.File(folder / "f.h5", "w") as file:
        file["image_features"], file["image_bb"] = np.concatenate(list(FEATURES.values())), np.tile(BOXES, (3, 1))
        file["pos_boxes"] = [[0, 3], [3, 6], [6, 9]]
    (folder / "index").write_text(json.dumps({9: 0, 25: 1, 30: 2}))
    return [folder / "index", folder / "f.h5"]


def write_arrays(folder):
    (folder / "f").mkdir()
    for name, array in FEATURES.items():
        np.save(folder / "f" / f"COCO_val2014_{name:012}.npy", array)
        np.save(
            folder / "f" / f"COCO_val2014_{name:012}_info.npy", {"bbox": BOXES, "image_width": 200, "image_height": 100}
        )
    return [folder / "f"]


def write_npz(folder):
    """OpenVQA's, with the regions along the second axis."""
    (folder / "f").mkdir()
    for name, array in FEATURES.items():
        np.savez_compressed(folder / "f" / f"{name}.jpg.npz", x=array.T, bbox=BOXES, image_w=200, image_h=100, info={})
    return [folder / "f"]


def write_pth(folder):
    (folder / "f").mkdir()
    for name, array in FEATURES.items():
        torch.save({"features": torch.tensor(array), "boxes": torch.tensor(BOXES)}, folder / "f" / f"{name}.pth")
    return [folder / "f"]


def write_lmdb(folder):
    size = {"bbox": BOXES, "image_width": np.int64(200), "image_height": 100, "objects": None}
    images = {f"val2014/COCO_val2014_{name:012}": size | {"features": array} for name, array in FEATURES.items()}
    return [published.write_lmdb(folder / "f.lmdb", images)]


def write_vilbert(folder):
    size = {"boxes": packed(BOXES), "image_w": "200", "image_h": "100"}
    images = {str(name): size | {"features": packed(array)} for name, array in FEATURES.items()}
    return [published.write_lmdb(folder / "f.lmdb", images) / "data.mdb"]


WRITERS = [
    write_tsv,
    write_lxmert,
    write_hdf5,
    write_ban,
    write_arrays,
    write_npz,
    write_pth,
    write_lmdb,
    write_vilbert,
]


@pytest.mark.parametrize("write", [*WRITERS, lambda folder: write_hdf5(folder, 0)])
def test_every_layout_gives_the_same_store(tmp_path, prepare, write):
    data = prepare(*write(tmp_path))
    assert len(data.store.entries) == 2
    for question in data.split("train"):
        ((features, boxes),) = data.store.read([data.store.rows[question.image]])
        np.testing.assert_array_equal(features, FEATURES[int(question.answers[0])].astype(np.float16))
        np.testing.assert_allclose(boxes[1], [0.25, 0.5, 0.5, 1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (FEATURES[9] * np.nan, r"f.tsv, row 2 \(image 25\): features hold NaN"),
        (FEATURES[9] * -1e6, "row 2 .* past float16's range"),
        (np.ones((3, 5), np.float32), "row 2 .* width 5, where 4 is expected"),
        (np.ones(10, np.float32), "row 2 .* cut off or damaged"),
        (None, r"split train, id 0: image 25 is not in .*f.tsv \(1 of 2"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_bad_features_leave_no_data_folder(tmp_path, prepare, array, message):
    with pytest.raises(InputError, match=message):
        prepare(*write_tsv(tmp_path, {9: FEATURES[9]} | ({} if array is None else {25: array})))
    assert not (tmp_path / "out").exists()
    assert len(prepare(*write_tsv(tmp_path)).store.entries) == 2
    assert not (tmp_path / "out.partial").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_input_runs_code(tmp_path, prepare):
    table, index = write_hdf5(tmp_path)
    index.write_bytes(pickle.dumps({9: Touches(tmp_path / "ran")}))
    with pytest.raises(InputError, match="could run code"):
        prepare(table, index)
    (folder,) = write_arrays(tmp_path)
    np.save(folder / "COCO_val2014_000000000009.npy", np.array([Touches(tmp_path / "ran")]))
    with pytest.raises(InputError, match=r"not a whole \.npy array"):
        prepare(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["info", "pth", "npz", "lmdb", "imdb", "pickle"])
def test_no_packed_input_runs_code(tmp_path, prepare, kind):
    trap, folder = Touches(tmp_path / "ran"), tmp_path / "f"
    folder.mkdir()
    for name in (9, 25):
        if kind == "info":
            np.save(folder / f"{name}.npy", FEATURES[9])
            np.save(folder / f"{name}_info.npy", {"bbox": trap})
        elif kind == "pth":
            torch.save({"features": trap}, folder / f"{name}.pth")
        elif kind == "npz":
            np.savez(folder / f"{name}.npz", x=np.array([trap]))
    if kind == "lmdb":
        folder = published.write_lmdb(tmp_path / "f.lmdb", {"9": trap, "25": trap})
    elif kind == "imdb":
        with (tmp_path / "q.csv").open("wb") as file:
            np.save(file, np.array([{"question": trap}]))
    elif kind == "pickle":
        (tmp_path / "q.csv").write_bytes(pickle.dumps([{"question": trap}]))
    with pytest.raises(InputError, match=r"could run code|not a whole \.npz"):
        prepare(folder)
    assert not (tmp_path / "ran").exists()


def test_a_cut_off_lmdb_file(tmp_path, prepare):
    (folder,) = write_lmdb(tmp_path)
    (folder / "data.mdb").write_bytes((folder / "data.mdb").read_bytes()[:-4096])
    with pytest.raises(InputError, match=r"f\.lmdb is cut off"):
        prepare(folder)


def test_boxes_for_only_some_images_are_refused(tmp_path, prepare):
    (folder,) = write_arrays(tmp_path)
    (folder / "COCO_val2014_000000000025_info.npy").unlink()
    with pytest.raises(InputError, match=r"25\.npy has no boxes, though"):
        prepare(folder)


def test_a_cut_off_hdf5_file(tmp_path, prepare):
    table, index = write_hdf5(tmp_path)
    table.write_bytes(table.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"f\.h5 is cut off"):
        prepare(table, index)


@pytest.mark.parametrize("changed", [False, True])
def test_extraction_goes_on_where_it_stopped(source, data, tmp_path, monkeypatch, changed):
    features, added, add = shutil.copytree(source / "features", tmp_path / "features"), [], StoreWriter.add

    def add_or_stop(self, image, where):
        added.append(image.key)
        if len(added) == 11:
            raise KeyboardInterrupt
        add(self, image, where)

    monkeypatch.setattr(StoreWriter, "add", add_or_stop)
    with pytest.raises(KeyboardInterrupt):
        tiny.prepare(source, "--features", features, "--out", tmp_path / "out")
    for name in ("features.f16", "means.f32", "images.journal"):  # as a kill in mid-write leaves them
        with (tmp_path / "out.partial" / name).open("ab") as file:
            file.write(b'{"ke')
    if changed:
        (features / added[0]).touch()
    tiny.prepare(source, "--features", features, "--out", tmp_path / "out")
    assert len(added) == len(set(added)) + (11 if changed else 1)
    assert {p.name: b for p, b in tiny.snapshot(tmp_path / "out").items()} == {
        p.name: b for p, b in tiny.snapshot(data).items()
    }


def test_prepared_data_is_never_overwritten(source, data):
    with pytest.raises(InputError, match="already exists"):
        tiny.prepare(source, "--no-images", "--out", data)


def test_the_summary_and_val_from(source, tmp_path, capsys):
    tiny.prepare(
        "--split",
        "Train",
        source / "train.csv",
        "--split",
        "test",
        source / "test.csv",
        "--val-from",
        "test",
        "--no-images",
        "--out",
        tmp_path / "d",
    )
    printed, data = capsys.readouterr().out, open_data(tmp_path / "d")
    assert ["train", "61", "31", "100.00"] in [line.split() for line in printed.splitlines()] and "5 answers" in printed
    val, test = ({q.image for q in data.split(name)} for name in ("val", "test"))
    assert len(val) == len(test) == 7 and val.isdisjoint(test)


@pytest.mark.parametrize(
    "name", ["data.json", "train.split.safetensors", "images.safetensors", "features.f16", "boxes.f32", "means.f32"]
)
def test_a_damaged_data_folder_is_refused_by_name(data, tmp_path, name):
    path = shutil.copytree(data, tmp_path / "d") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        open_data(tmp_path / "d")


def test_changed_features_are_noticed_when_read(data, tmp_path):
    path = shutil.copytree(data, tmp_path / "d") / "features.f16"
    path.write_bytes(b"\0\0" + path.read_bytes()[2:])
    with pytest.raises(InputError, match="damaged at image test0"):
        list(open_data(tmp_path / "d").store.read([0]))


def test_images_become_grids_with_boxes_sizes_and_paths(picture_data, pictures):
    store = open_data(picture_data).store
    ((features, boxes),) = store.read([0])
    assert features.shape == (4, 16) and boxes[1].tolist() == [0.5, 0, 1, 0.5]
    assert store.entries[0].size == [30, 20] and Path(store.entries[0].path).parent == pictures


GREY = np.array([[0, 51, 255], [102, 204, 153]], dtype=np.uint8)


def sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(path, "PNG", exif=exif)


SAVERS = {
    "grey": lambda path: Image.fromarray(GREY).save(path, "PNG"),
    "CMYK": lambda path: Image.fromarray(GREY).convert("RGB").convert("CMYK").save(path, "TIFF"),
    "16-bit": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "PNG"),
    "12 of 16 bits": lambda path: Image.fromarray(GREY.astype(np.uint16) // 51 * 819).save(path, "PNG"),
    "float": lambda path: Image.fromarray(GREY / np.float32(255)).save(path, "TIFF"),
    "transparent": lambda path: Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])).save(path, "PNG"),
    "EXIF": sideways,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_every_kind_of_image_gives_the_same_picture(tmp_path, kind):
    SAVERS[kind](tmp_path / "a.jpg")
    np.testing.assert_array_equal(images.open_image(tmp_path / "a.jpg"), np.dstack([GREY] * 3))


def test_unreadable_and_oversized_images(tmp_path, pictures, monkeypatch):
    (tmp_path / "cut.png").write_bytes((pictures / "val0.png").read_bytes()[:300])
    with pytest.raises(InputError, match=r"cut\.png cannot be read"):
        images.open_image(tmp_path / "cut.png")
    monkeypatch.setattr(limits, "MAX_PIXELS", 599)
    with pytest.raises(InputError, match="30 × 20 is past the limit"):
        images.open_image(pictures / "val0.png")
