"""`prepare --features DATA --images DIR` encodes only what DATA lacks, and makes what a fresh `prepare` would."""

import hashlib
import json
import re
import shutil

import pytest
from PIL import Image

from fastvqa import api
from fastvqa.data.image_index import ImageIndex
from fastvqa.data.store_writer import StoreWriter
from fastvqa.ingest.prepared import open_data
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder
from tests.support import tiny
from tests.support.images import NOISE, RAMP, dicom, saved
from tests.support.published import write_parquet
from tests.support.stored import with_question_lines


def draw(folder, **numbers):
    folder.mkdir(exist_ok=True)
    for name, number in numbers.items():
        Image.fromarray(NOISE[number] // 2).save(folder / f"{name}.png")
    return folder


@pytest.fixture
def prepare(tmp_path):
    def run(out, names, **options):
        rows = [{"image": name, "question": "Which shape?", "answer": tiny.SHAPES[len(name) % 2]} for name in names]
        return api.prepare(tiny.write_csv(tmp_path / f"{out}.csv", rows), out=tmp_path / out, **options)

    return run


def features_of(data):
    """By the name that the questions give each picture."""
    data = open_data(getattr(data, "path", data))
    questions = [q for split in data.sizes for q in data.split(split)]
    return {q.named_image: next(data.store.read([data.store.rows[q.image]]))[0].tobytes() for q in questions}


def files_of(summary):
    files = {str(path.relative_to(summary.path)): content for path, content in tiny.snapshot(summary.path).items()}
    return files | {"data.json": json.loads(files["data.json"])}


def test_the_folder_is_that_of_a_fresh_prepare(prepare, pictures, encoder, encoded, tmp_path, monkeypatch):
    photos = shutil.copytree(pictures, tmp_path / "photos")
    (photos / "scan.dcm").write_bytes(dicom(RAMP, PatientID="7").getvalue())
    flags = {"encoder": encoder, "grid": 1, "precision": "int8"}
    old = prepare("old", sorted(path.name for path in photos.iterdir()), images=photos, **flags)
    photos = photos.rename(tmp_path / "moved")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))  # another key for patients
    (photos / "val0.png").rename(photos / "renamed.png")
    shutil.copy(photos / "val1.png", photos / "copy.png")
    Image.open(photos / "val2.png").save(photos / "near.bmp")
    (photos / "cut.png").write_bytes(b"cut")
    names = sorted(path.name for path in draw(photos, a=0, train3=1, z=2).iterdir())
    fresh = prepare("fresh", names, images=photos, skip_bad_rows=True, **flags)
    assert re.search(
        r"exact copies \(1\), near-copies \([1-9]\) and the images of named subjects \(1\)", " ".join(fresh.notes)
    )
    for out, repeated in (("plain", {}), ("repeated", flags), ("named", {"encoder": old.path})):
        encoded.clear()
        new = prepare(out, names, images=photos, features=old, skip_bad_rows=True, **repeated)
        assert files_of(new) == files_of(fresh) and encoded[0] == 5  # a, cut, near, train3 and z
    assert "holds other images under these names: train3.png" in " ".join(new.read)


def test_nothing_new_loads_no_encoder(source, pictures, picture_data, tmp_path, monkeypatch):
    monkeypatch.delattr(Encoder, "__init__")
    tiny.prepare(source, "--features", picture_data, "--images", pictures, "--out", tmp_path / "d")
    assert open_data(tmp_path / "d").fingerprint == open_data(picture_data).fingerprint


def test_a_folder_of_new_pictures_alone_and_a_run_that_goes_on_with_them(
    prepare, picture_data, picture_run, encoded, tmp_path
):
    before = features_of(picture_data)
    photos = draw(tmp_path / "new", **{f"n{number}": number for number in range(6)})
    options = {"images": photos, "features": picture_data, "encoder": picture_run}
    new = prepare("d", [*before, *(path.name for path in photos.iterdir())], **options)
    assert encoded == [6] and before.items() < features_of(new).items()
    api.train(new, tmp_path / "r", init_from=picture_run, epochs=1, device="cpu")
    calibrated = api.calibrate(picture_run, data=new, split="train", out=tmp_path / "c", device="cpu")
    assert "30 of val's questions were trained on" in " ".join(calibrated["calibration_notes"])


def test_a_name_never_takes_another_picture(prepare, encoder, tmp_path):
    folders = draw(tmp_path / "old", a=0, b=1), draw(tmp_path / "new", a=2)
    old = prepare("d", ["a.png", "b.png"], images=folders[0], encoder=encoder)
    names = ["old/a.png", "old/b.png", "new/a.png"]
    both = prepare("both", names, images=folders[1], features=old)
    assert features_of(both) == features_of(prepare("fresh", names, images=tmp_path, encoder=old))
    assert features_of(prepare("again", names, images=folders[1], features=both)) == features_of(both)
    with pytest.raises(InputError, match=r"new/b.png is not in .*new, and is not in .*d "):
        prepare("never", ["new/a.png", "new/b.png"], images=folders[1], features=old)
    draw(folders[1] / "x", b=3), draw(folders[1] / "y", b=4)
    with pytest.raises(InputError, match=r"could be x/b\.png or y/b\.png"):
        prepare("never", ["b.png"], images=folders[1], features=old)


def test_pictures_inside_a_file_are_known_by_their_content(prepare, encoder, encoded, tmp_path):
    def made(out, numbers, **options):
        inside = [{"bytes": saved(NOISE[n], "PNG").getvalue(), "path": "x.png"} for n in numbers]
        write_parquet(tmp_path / "q.parquet", [{"image": one, "question": "Wet?", "answer": "no"} for one in inside])
        return api.prepare(tmp_path / "q.parquet", out=tmp_path / out, **options)

    old = made("old", [0, 1], encoder=encoder)
    new = made("new", [1, 2, 0], features=old)
    assert encoded == [2, 1] and files_of(new) == files_of(made("fresh", [1, 2, 0], encoder=encoder))
    assert files_of(made("same", [0, 1], features=new)) == files_of(old) and encoded == [2, 1, 3]
    namesake = prepare("namesake", ["x.png"], images=draw(tmp_path / "photos", x=3), encoder=encoder)
    assert features_of(made("other", [0], features=namesake)) == features_of(made("own", [0], encoder=encoder))


def as_an_earlier_release_wrote_it(data, number):
    entries = ImageIndex.read(data / "images.safetensors")
    index, manifest = data / "images.jsonl", with_question_lines(data)
    index.write_text("".join(json.dumps(dict([*entry._asdict().items()][:6])) + "\n" for entry in entries))
    (data / "images.safetensors").unlink()
    (data / "means.f32").unlink()
    del manifest["images_file"]
    manifest |= {"format": number, "images_sha256": hashlib.sha256(index.read_bytes()).hexdigest()}
    manifest["encoder"] = {key: manifest["encoder"][key] for key in ("kind", "name", "sha256", "grid")}
    del manifest["near_copies"]
    (data / "data.json").write_text(json.dumps(manifest))
    return data


@pytest.mark.parametrize("number", [1, 2])
def test_a_file_that_was_not_hashed_as_it_was_encoded_is_not_trusted(prepare, encoder, encoded, tmp_path, number):
    photos, names = draw(tmp_path / "photos", a=0, b=1), ["a.png", "b.png"]
    old = as_an_earlier_release_wrote_it(prepare("old", names, images=photos, encoder=encoder).path, number)
    draw(photos, a=2)
    by_name = prepare("by-name", [*names, "c.png"], images=draw(tmp_path / "new", c=3), features=old)
    assert encoded == [2, 1] and features_of(old).items() < features_of(by_name).items()
    wanted = features_of(prepare("fresh", names, images=photos, encoder=old))
    for out, data in (("direct", old), ("copied", prepare("copy", names, features=old)), ("extended", by_name)):
        new = prepare(out, names, images=photos, features=data)
        assert features_of(new) == wanted != features_of(old)
        assert "cannot tell whether" in " ".join(new.read)
    encoded.clear()
    assert features_of(prepare("again", names, images=photos, features=new)) == wanted and not encoded


def test_it_goes_on_where_it_stopped(prepare, picture_data, encoded, tmp_path, monkeypatch):
    names, add = ["a.png", "val0", "z.png"], StoreWriter.add
    options = {"images": draw(tmp_path / "new", a=0, z=1), "features": picture_data}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            StoreWriter, "add", lambda self, image, where: 1 / (image.key != "z.png") and add(self, image, where)
        )
        prepare("d", names, **options)
    resumed = prepare("d", names, **options)
    assert encoded == [2, 1] and files_of(resumed) == files_of(prepare("whole", names, **options))


def test_what_contradicts_the_data_is_refused(prepare, source, data, picture_data, pictures, tmp_path):
    other = prepare("other", ["val0"], images=pictures, encoder=open_data(picture_data).encoder.name, grid=1)
    for options, message in [
        ({"grid": 0}, "encoded as those of .* --grid 3"),
        ({"precision": "bf16"}, "encoded as those of"),
        ({"encoder": "another/model"}, "encoded as those of"),
        ({"encoder": other.path}, "encoded as those of"),
        ({"features_name": "mine"}, "takes prepared data alone"),
        ({"features": [picture_data, data]}, "takes prepared data alone"),
        ({"no_images": True}, "--no-images cannot go"),
        ({"features": data}, "imported features, which cannot be made here"),
        ({"features": source / "features"}, "beside --images, --features takes prepared data"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare("never", ["val0"], **{"images": pictures, "features": picture_data} | options)
    assert not list(tmp_path.glob("never*/"))
