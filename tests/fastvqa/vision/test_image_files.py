"""Every kind of image file is read as it looks, or refused with its cause, by each way into fastvqa."""

import base64
import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from fastvqa import InputError, Predictor, api
from fastvqa.data.store import INDEX, FeatureStore
from fastvqa.ingest.image_cells import read_image_cells
from fastvqa.ingest.prepared import open_data
from fastvqa.vision import limits
from fastvqa.vision.dicom import patient_group
from fastvqa.vision.images import is_flat, open_image, reads_differently
from tests.support import tiny
from tests.support.image_files import COLOUR, GREY, READ, REFUSED, TWELVE_BITS, WHITE, deep, png, scan, tiff
from tests.support.images import saved


def as_rgb(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), COLOUR.shape).astype(np.uint8)


def write(folder, files):
    """Write the files, and a table that asks one question of each."""
    (folder / "photos").mkdir(parents=True)
    for name, content in files.items():
        (folder / "photos" / name).write_bytes(content)
    rows = [{"image": name, "question": "Which shape?", "answer": "ball"} for name in files]
    return tiny.write_csv(folder / "q.csv", rows), folder / "photos"


@pytest.mark.parametrize("name", READ)
def test_a_file_is_read_as_it_looks(name):
    make, shown = READ[name]
    np.testing.assert_array_equal(open_image(io.BytesIO(make())), as_rgb(shown))


@pytest.mark.filterwarnings("ignore:The number of bytes of pixel data is sufficient")
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(name):
    make, words = REFUSED[name]
    with pytest.raises(InputError, match=words):
        open_image(io.BytesIO(make()))


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (deep(COLOUR, 16), COLOUR),
        (deep(GREY, 8, offset=31_768), GREY),
        (deep(GREY, 1e-5, np.float32), GREY),
        (deep(GREY // 2, 1, np.int32), GREY // 2),  # an ordinary image in another type stays dark
        (GREY // 2 / 255, GREY // 2),
        (GREY // 32, GREY // 32),  # and 8 bits are never stretched
    ],
)
def test_an_array_is_read_as_its_file_is(values, shown):
    for image in (values, io.BytesIO(tiff(values))):
        np.testing.assert_array_equal(open_image(image), as_rgb(shown))


def test_a_deep_colour_png_is_turned_by_exif_that_follows_its_pixels():
    exif = Image.Exif()
    exif[0x0112] = 3
    small = saved(GREY, "PNG", exif=exif).getvalue()
    chunk = small[small.index(b"eXIf") - 4 : small.index(b"IDAT") - 4]
    content = png(deep(COLOUR, 16))
    np.testing.assert_array_equal(open_image(io.BytesIO(content[:-12] + chunk + content[-12:])), COLOUR[::-1, ::-1])


def test_a_tiff_is_measured_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="32 × 32 is past the limit"):
        open_image(io.BytesIO(tiff(GREY, compression="zlib")[:-9]))


def test_a_dicom_file_without_a_preamble_names_its_patient(tmp_path):
    (tmp_path / "bare").write_bytes(READ["bare_implicit.dcm"][0]())
    (tmp_path / "whole").write_bytes(scan(PatientID="p7"))
    assert patient_group(tmp_path / "bare") == patient_group(tmp_path / "whole") != ""


@pytest.mark.parametrize("name", ["tiled_lzw_bigtiff.tif", "f32_be_zip.tif", "empty_rescale.dcm", "phone.heic"])
def test_base64_of_any_format_is_an_image_and_no_name(name, tmp_path):
    content = (READ | REFUSED)[name][0]()
    key, _ = read_image_cells([base64.b64encode(content).decode()], tmp_path)
    assert (tmp_path / key).read_bytes() == content


def test_prepare_predict_and_predictor_read_alike(picture_data, tmp_path):
    run = tmp_path / "run"
    tiny.train(picture_data, run, "--method", "baseline", "--epochs", 1)
    names = ["bands.tif", "u32.tif", "nir_alpha.tif", "white_ink.png", "rgb_12_bits.png", "bare_implicit.dcm"]
    files = {name: READ[name][0]() for name in names} | {"stack.tif": REFUSED["stack.tif"][0]()}
    table, photos = write(tmp_path, files)
    predictor = Predictor(run, "cpu")
    wanted = [predictor.ask("Which shape?", as_rgb(READ[name][1])).confidence for name in names]
    assert np.ptp(wanted) > 1e-4
    assert [predictor.ask("Which shape?", photos / name).confidence for name in names] == pytest.approx(wanted)

    options = {"images": photos, "skip_bad_rows": True}
    api.predict(run, questions=table, out=tmp_path / "answers.csv", device="cpu", **options)
    *rows, _ = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
    assert [float(row["confidence"]) for row in rows] == pytest.approx(wanted, abs=1e-5)
    data = open_data(api.prepare(split={"test": table}, encoder=run, out=tmp_path / "data", **options).path)
    found = predictor.trained.predict(data.split("test"), data.store).confidence
    assert found.tolist() == pytest.approx(wanted, abs=1e-5)

    with pytest.raises(InputError, match="5 pages or slices"):
        predictor.ask("Which shape?", photos / "stack.tif")
    with pytest.raises(InputError, match=r"(?s)stack\.tif.*5 pages or slices.*--skip-bad-rows"):
        api.prepare(table, images=photos, encoder=run, out=tmp_path / "refused")


def test_flat_means_nearly_one_colour_but_for_a_few_pixels():
    page = np.full((224, 224, 3), 250, np.uint8)
    page[5, 5] = 0
    assert is_flat(page) and is_flat(page * np.uint8([1, 0, 0])) and is_flat(COLOUR // 20)
    page[101:103, 40:180] = 0  # one line of writing
    assert not is_flat(page) and not is_flat(COLOUR // 10)


def test_prepare_counts_and_names_flat_images(encoder, tmp_path):
    hot_pixel = np.tile(TWELVE_BITS // 4, (8, 8))
    hot_pixel[3, 3] = 65_535
    files = {"blank.png": png(WHITE), "hot_pixel.tif": tiff(hot_pixel), "ramp.png": png(deep(COLOUR, 16))}
    table, photos = write(tmp_path, files)
    summary = api.prepare(table, images=photos, encoder=encoder, out=tmp_path / "data")
    assert summary.flat_images == ["blank.png", "hot_pixel.tif"]
    assert "2 images came out flat, in nearly one colour: blank.png, hot_pixel.tif." in str(summary)
    assert api.prepare(table, features=summary.path, out=tmp_path / "copied").flat_images == summary.flat_images

    rows = [{"image": {"path": name, "bytes": files[name]}, "question": "Wet?", "answer": "no"} for name in files]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "q.parquet")
    assert api.prepare(tmp_path / "q.parquet", encoder=encoder, out=tmp_path / "in").flat_images == summary.flat_images

    older = load_file(summary.path / INDEX)
    del older["flat"]
    save_file(older, summary.path / INDEX)
    assert [entry.flat for entry in FeatureStore.open(summary.path).entries] == [False] * 3


@pytest.mark.parametrize(
    ("name", "darkest", "brightest"),
    [
        ("ct_offset.png", 240, 255),
        ("rgb_12_bits.png", 0, 15),
        ("rgb_12_bits.tif", 0, 15),
        ("rgb_12_bits.jp2", 0, 16),
        ("rgb_12_bits.ppm", 0, 16),
        ("f32_small.tif", 0, 1),
        ("white_ink.png", 255, 255),
        ("nir_alpha.tif", 215, 255),
        ("window_misses.dcm", 255, 255),
    ],
)
def test_a_stored_run_sees_an_image_as_it_was_trained_to(name, darkest, brightest, tmp_path):
    (tmp_path / name).write_bytes(READ[name][0]())
    pixels = np.asarray(open_image(tmp_path / name, "tagged"))
    assert (pixels.min(), pixels.max()) == (darkest, brightest)
    assert reads_differently(str(tmp_path / name), "tagged", "stretched")


@pytest.mark.parametrize("name", ["half_clear.png", "stereo.mpo", "i16_be_zip.tif", "pyramid.tif", "empty_rescale.dcm"])
def test_a_stored_run_accepts_new_data_that_both_rules_read_alike(name, tmp_path):
    (tmp_path / name).write_bytes(READ[name][0]())
    assert not reads_differently(str(tmp_path / name), "tagged", "stretched")
