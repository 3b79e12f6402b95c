"""Pictures as their owners see them, those that cannot be read, and how a picture is known again."""

import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps

from fastvqa import InputError, Predictor, api
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.overlap import QuestionHashes
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.runs import finishing
from fastvqa.vision import images
from fastvqa.vision.images import open_image
from tests.support import tiny
from tests.support.images import NOISE, RAMP, dicom, saved
from tests.support.vision_language import save_model


def grey(picture):
    return np.asarray(open_image(picture))[..., 0]


@pytest.fixture
def prepare(tmp_path, encoder):
    """Takes the bytes of each picture by its name, and asks one question of each."""

    def run(files, out="data", named=None, columns=None, **options):
        folder = tmp_path / f"{out}-photos"
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        rows = [{"image": name, "question": "Wet?", "answer": "yn"[n % 2]} for n, name in enumerate(named or files)]
        rows = [row | {name: cells[n] for name, cells in (columns or {}).items()} for n, row in enumerate(rows)]
        table = tiny.write_csv(tmp_path / f"{out}.csv", rows)
        return api.prepare(table, images=folder, encoder=encoder, out=tmp_path / out, near_copies=False, **options)

    return run


def train_of(summary):
    return open_data(summary.path).split("train")


@pytest.mark.parametrize(
    ("dtype", "tag"),
    [
        (np.float32, "-9999"),
        (np.float32, "-3.40282346638528860e+38"),
        (np.float32, "nan"),
        (np.float32, None),
        (np.uint16, "65535"),
        (np.int32, "2147483647"),
    ],
)
def test_a_pixel_without_data_leaves_the_ramp_a_ramp(dtype, tag):
    values = (RAMP / 255 if dtype is np.float32 else RAMP.astype(int) * 16).astype(dtype)
    values[0, 0] = float(tag or "nan")
    np.testing.assert_array_equal(grey(saved(values, "TIFF", tiffinfo={42113: tag} if tag else {})), RAMP)


@pytest.mark.parametrize("values", [RAMP.astype(np.uint16) * 16, RAMP / np.float32(255)], ids=["16 bits", "float"])
def test_white_is_zero_at_every_depth(values):
    file = saved(values, "TIFF", tiffinfo={262: 0})
    np.testing.assert_array_equal(grey(file), 255 - RAMP)
    as_a_stored_run_reads_it = images.image_loader(EncoderConfig("model", "old", white="brightest"))(file)
    np.testing.assert_array_equal(np.asarray(as_a_stored_run_reads_it)[..., 0], RAMP)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_picture_is_turned_once_whatever_its_other_tags(kind, orientation):
    def exif(*entries):
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)

    turn, resolution_as_text = struct.pack("<HHII", 274, 3, 1, orientation), struct.pack("<HHI4s", 282, 2, 3, b"72")
    clean = saved(NOISE[0], kind, exif=exif(turn))
    upright = ImageOps.exif_transpose(Image.open(clean))
    odd = clean if kind == "TIFF" else saved(NOISE[0], kind, exif=exif(turn, resolution_as_text))
    for picture in (odd, Image.open(odd), open_image(odd)):
        np.testing.assert_array_equal(open_image(picture), upright)
    assert upright.size == ((20, 30) if orientation > 4 else (30, 20))


@pytest.mark.parametrize("exif", [b"Exif\0\0rubbish, and more", b"Exif\0\0II*\0"])
def test_damaged_exif_is_passed_over(exif):
    np.testing.assert_array_equal(open_image(saved(NOISE[0], "PNG", exif=exif)), NOISE[0])


def test_a_stored_run_keeps_the_upper_8_bits_of_a_colour_png():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = (NOISE[0].astype(int) * 128 + 5).astype(">u2")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 30, 20, 16, 2, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)))
    file = io.BytesIO(b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b""))
    np.testing.assert_array_equal(open_image(file, "tagged"), values >> 8)


def test_a_picture_may_have_any_suffix(prepare):
    names = ["a.jfif", "b.JPE", "c.pjpeg", "d", "1.2.840.7", "e.jfif"]
    files = {name: saved(NOISE[n], "JPEG").getvalue() for n, name in enumerate(names)}
    summary = prepare(files | {"e.txt": b"a caption", "e.npy": b""}, named=[*names[:-1], "e"])
    assert [q.image for q in train_of(summary)] == names


def test_an_unreadable_picture_is_a_bad_row(prepare):
    good = {f"{n:02}.jpg": saved(NOISE[n], "JPEG").getvalue() for n in range(22)}
    bad = {"00.jpg": good["00.jpg"][:800], "09.jpg": b"", "10.jpg": b"<html>404</html>", "zz.heic": b"ftypheic"}
    files = good | bad
    with pytest.raises(InputError, match=r"(?s)id 0: .*00\.jpg cannot be read.*5 rows in all.*--skip-bad-rows"):
        prepare(files, named=[*files, "09.jpg"])
    summary = prepare({}, named=[*files, "09.jpg"], skip_bad_rows=True)
    assert any(note.startswith("skipped: 5 bad rows") for note in summary.read)
    clean = prepare({name: content for name, content in good.items() if name not in bad}, "clean")
    assert [q.image for q in train_of(summary)] == [q.image for q in train_of(clean)]
    found, wanted = (np.fromfile(each.path / "features.f16", "<f2") for each in (summary, clean))
    np.testing.assert_allclose(found, wanted, atol=0.05)
    with pytest.raises(InputError, match=r"4 rows in all cannot be used$"):
        prepare(bad, "nothing", skip_bad_rows=True)


def test_an_unreadable_picture_inside_a_file_is_a_bad_row(tmp_path, encoder):
    contents = [saved(NOISE[0], "PNG").getvalue(), saved(NOISE[1], "PNG").getvalue()[:300]]
    rows = [{"image": {"bytes": content, "path": None}, "question": "Wet?", "answer": "no"} for content in contents]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "q.parquet")
    summary = api.prepare(tmp_path / "q.parquet", encoder=encoder, out=tmp_path / "data", skip_bad_rows=True)
    assert summary.splits["train"].questions == len(list((summary.path / "pictures").iterdir())) == 1


@pytest.mark.parametrize("reads_pixels", [False, True])
def test_ask_many_names_an_unreadable_picture_by_its_index(picture_data, pictures, tmp_path, reads_pixels):
    backbone = ["--backbone", save_model("siglip", tmp_path / "m"), "--freeze"] if reads_pixels else []
    tiny.train(picture_data, tmp_path / "r", "--method", "baseline", "--epochs", 1, *backbone)
    predictor, good, cut = Predictor(tmp_path / "r", "cpu"), pictures / "val0.png", tmp_path / "cut.png"
    cut.write_bytes(good.read_bytes()[:300])
    for bad in (cut, str(tmp_path / "absent.png"), io.BytesIO(b"no"), Image.open(cut), np.zeros((2, 2, 7)), b"bytes"):
        with pytest.raises(InputError, match=r"^images\[2\]: .*cannot be read"):
            predictor.ask_many(["Which shape?"] * 4, [good, good, bad, bad])


def item(**tags):
    dataset = pytest.importorskip("pydicom").Dataset()
    dataset.update(tags)
    return dataset


SCAN = np.uint16([[0, 864, 964, 1164, 1263, 4095]])
TO_HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1024}
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}
SHOWN = [0, 0, 64, 192, 255, 255]  # by the standard's formula, PS3.3 C.11.2.1.2.1
INVERTED = [255 - value for value in SHOWN]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (SOFT_TISSUE, SHOWN),
        (SOFT_TISSUE | {"compression": "1.2.840.10008.1.2.5"}, SHOWN),
        ({"WindowCenter": [40, -600], "WindowWidth": [400, 1500]}, SHOWN),
        (SOFT_TISSUE | {"photometric": "MONOCHROME1"}, INVERTED),
        (SOFT_TISSUE | {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, INVERTED),
        (SOFT_TISSUE | {"PresentationLUTShape": "INVERSE"}, INVERTED),
        (SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"}, [0, 30, 69, 186, 224, 255]),
        ({"WindowCenter": 1024, "WindowWidth": 8192}, [64, 91, 94, 100, 103, 191]),  # wider than the values
        ({"WindowCenter": None, "WindowWidth": None}, [0, 54, 60, 72, 79, 255]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 54, 60, 72, 79, 255]),
        ({"PixelPaddingValue": 4095}, [0, 174, 195, 235, 255, 0]),
    ],
)
def test_dicom_has_its_window_and_polarity(options, shown):
    assert grey(dicom(SCAN, bits=12, **TO_HOUNSFIELD, **options))[0].tolist() == shown


def test_dicom_is_rescaled_by_a_slope_or_an_intercept_alone():
    assert grey(dicom(SCAN, RescaleIntercept=-1024, **SOFT_TISSUE))[0].tolist() == SHOWN
    assert grey(dicom(SCAN, RescaleSlope=0, RescaleIntercept=-1024, **SOFT_TISSUE))[0].tolist() == SHOWN
    doubled = 2 * (SCAN.astype(np.int16) - 1024)
    assert grey(dicom(doubled, RescaleSlope=0.5, **SOFT_TISSUE))[0].tolist() == SHOWN


def test_dicom_of_other_kinds():
    assert grey(dicom(SCAN.astype(np.int16) - 1024, **SOFT_TISSUE))[0].tolist() == SHOWN
    group = item(PixelValueTransformationSequence=[item(**TO_HOUNSFIELD)], FrameVOILUTSequence=[item(**SOFT_TISSUE)])
    assert grey(dicom(SCAN, SharedFunctionalGroupsSequence=[group]))[0].tolist() == SHOWN
    table = item(LUTDescriptor=[3, 1, 12], LUTData=np.uint16([819, 1638, 4095]).tobytes())
    assert grey(dicom(np.uint16([[0, 1, 2, 9]]), VOILUTSequence=[table]))[0].tolist() == [51, 51, 102, 255]
    np.testing.assert_array_equal(grey(dicom(RAMP // 2)), RAMP // 2)
    np.testing.assert_array_equal(open_image(dicom(NOISE[0], "RGB")), NOISE[0])
    ybr = np.asarray(Image.fromarray(NOISE[0]).convert("YCbCr"))
    np.testing.assert_allclose(np.asarray(open_image(dicom(ybr, "YBR_FULL")), int), NOISE[0], atol=3)
    palette = {}
    for colour, levels in (("Red", [65535, 0]), ("Green", [0, 0]), ("Blue", [0, 65535])):
        palette[f"{colour}PaletteColorLookupTableDescriptor"] = [2, 0, 16]
        palette[f"{colour}PaletteColorLookupTableData"] = np.uint16(levels).tobytes()
    shown = open_image(dicom(np.uint8([[0, 1]]), "PALETTE COLOR", **palette))
    assert np.asarray(shown).tolist() == [[[255, 0, 0], [0, 0, 255]]]


def test_dicom_that_is_not_one_whole_picture_is_refused():
    for file, cause in (
        (dicom(np.stack([RAMP] * 3)), "has 3 frames"),
        (io.BytesIO(dicom(RAMP).getvalue()[:-100]), "less than expected"),
        (dicom(RAMP, Rows=60_000, Columns=60_000), "past the limit"),
    ):
        with pytest.raises(InputError, match=cause):
            open_image(file)


def scans(patients, start=0, suffix=".dcm"):
    contents = (dicom(NOISE[start + n], "RGB", PatientID=patient).getvalue() for n, patient in enumerate(patients))
    return {f"scan{n}{suffix}": content for n, content in enumerate(contents)}


def test_a_dicom_patient_is_a_group_and_cannot_be_found_from_it(prepare, tmp_path, monkeypatch):
    files = scans(["MRN-70412", "MRN-70412", "MRN-55555", "MRN-66666", "", "Anonymous", "Anonymous"], suffix="")
    summary = prepare(files)
    first, second, third, _, *nameless = groups = [q.group for q in train_of(summary)]
    assert first == second != third and not any(nameless) and len(set(train_of(summary).group_names)) == 6
    stored = b"".join(tiny.snapshot(summary.path).values()).lower()
    key = Path(os.environ["XDG_CONFIG_HOME"], "fastvqa", "patients.key")
    assert b"mrn-" not in stored and key.read_bytes().hex().encode() not in stored and key.stat().st_mode & 0o077 == 0

    reused = api.prepare(tmp_path / "data.csv", features=summary.path, out=tmp_path / "reused")
    assert [q.group for q in train_of(reused)] == [q.group for q in train_of(prepare(files, "again"))] == groups
    assert not any(q.group for q in train_of(prepare(files, "ignored", column="group=")))
    both = train_of(prepare(files, "both", columns={"study_id": "abccdef"}))
    assert len(set(both.group_names)) == 5
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    assert train_of(prepare(files, "theirs"))[0].group.split()[-1] != first.split()[-1]


def test_a_run_knows_its_dicom_patients_in_other_data(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())
    own = prepare(scans([f"p{n // 2}" for n in range(20)]))
    tiny.train(own.path, tmp_path / "r", "--method", "baseline", "--epochs", 1)

    def notes(name):
        data = prepare(scans([f"p{n}" for n in range(14)], start=20), name)
        return " ".join(api.calibrate(tmp_path / "r", data=data, out=tmp_path / f"r-{name}")["calibration_notes"])

    same = notes("same")
    assert "9 of val's questions are about trained images or groups" in same and "another key" not in same
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    assert "another key" in notes("other")


def test_features_with_one_checksum_are_two_pictures(tmp_path):
    (tmp_path / "f").mkdir()
    by_checksum = {}
    for features in np.random.default_rng(0).normal(size=(400_000, 1, 8)).astype("<f2"):
        if (twin := by_checksum.setdefault(zlib.crc32(features.data), features)) is not features:
            break
    for name, array in (("a", features), ("b", twin), ("c", features)):
        np.save(tmp_path / "f" / name, array)
    table = tiny.write_csv(tmp_path / "q.csv", [{"image": name, "question": "Wet?", "answer": "no"} for name in "abc"])
    folder = api.prepare(table, features=tmp_path / "f", out=tmp_path / "data").path
    new = FeatureStore.open(folder)
    without_hashes = FeatureStore([entry._replace(identity="", digest="") for entry in new.entries], folder)
    assert len({entry.crc32 for entry in new.entries}) == 1
    a, b, c = (Question(0, f"{name}.npy", "Wet?") for name in "abc")
    for store in (new, without_hashes):
        assert QuestionHashes.of(Questions.of([b, c]), store).repeats_image(
            QuestionHashes.of(Questions.of([a]), new)
        ).tolist() == [False, True]
        assert find_groups(Questions.of([a, b, c]), store, near=False).joined == {"c.npy": "a.npy"}


def test_an_upload_that_is_no_image_is_described_in_plain_words():
    with pytest.raises(InputError, match=r"^the given file cannot be read as an image: .* format that fastvqa reads$"):
        open_image(io.BytesIO(b"not an image"))
