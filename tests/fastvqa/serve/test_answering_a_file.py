"""`predict --questions`: a user's file is answered as `Predictor.ask` would, with nothing prepared."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from fastvqa import Predictor, api
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder
from tests.support import tiny
from tests.support.asking import COLOUR, read_table, run_predict
from tests.support.images import RAMP, dicom
from tests.support.published import write_parquet
from tests.support.vision_language import save_model

NAMES = ["val3.png", "test0.png", "val3.png", "train7.png", "test0.png"]


def table(folder, names=NAMES, **columns):
    rows = [{"image": name, "question": [COLOUR, "Which shape?"][n % 2]} for n, name in enumerate(names)]
    rows = [row | {name: cells[n] for name, cells in columns.items()} for n, row in enumerate(rows)]
    return tiny.write_csv(folder / "q.csv", rows)


def assert_as_asked(row, answer):
    assert (row["answer"], row["familiar"], row["note"]) == (answer.answer, answer.familiar, answer.note)
    assert row["confidence"] == pytest.approx(answer.confidence, abs=1e-5)


@pytest.mark.parametrize("risk", [None, 0.9])
def test_each_row_is_what_ask_gives_in_the_file_s_order(picture_run, predictor, pictures, encoded, tmp_path, risk):
    photos, ids = shutil.copytree(pictures, tmp_path / "photos"), ["z", "007", "b", "a", "9", "0", "1"]
    shutil.copy(photos / "val3.png", photos / "copy.png")
    (photos / "scan.dcm").write_bytes(dicom(RAMP, PatientID="7").getvalue())
    names, choices = [*NAMES, "copy.png", "scan.dcm"], [["blue", "RED"], *[None] * 6]
    columns = {"id": ids, "split": ["test", "train"] * 4, "answer": ["blue", *[""] * 6]}
    file = table(tmp_path, names, choices=[own and json.dumps(own) for own in choices], **columns)
    options = {"confidence": True, "top": 2, "risk": risk, "device": "cpu"}
    rows = api.predict(picture_run, questions=file, images=photos, out=tmp_path / "a.json", **options)
    assert sum(encoded) == 4 and [row["question_id"] for row in rows] == ids
    assert rows == json.loads((tmp_path / "a.json").read_text())
    for row, asked, own in zip(rows, read_table(file), choices, strict=True):
        answer = predictor.ask(asked["question"], photos / asked["image"], choices=own, risk=risk, top=2)
        assert_as_asked(row, answer)
        assert [best["answer"] for best in row["top"]] == [text for text, _ in answer.top]
    assert len({row["confidence"] for row in rows}) > 2
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "q.csv", "a.json"}


def test_a_hidden_answer_costs_no_row(picture_run, pictures, tmp_path):
    file = table(tmp_path, NAMES[:3], A=["red"] * 3, B=["blue"] * 3, answer=["?", "B", "-1"])
    rows = api.predict(picture_run, questions=file, images=pictures, out=tmp_path / "a.csv")
    assert [row["references"] for row in rows] == ["", "blue", ""]
    assert all(row["answer"] in ("red", "blue") for row in rows)


@pytest.mark.parametrize("prior", ["train", "estimate"])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_file_on_imported_features_gets_its_split_s_table(run, source, data, tmp_path, prior, prepared):
    features = data if prepared else source / "features"
    flags = "--prior", prior, "--top", 2
    run_predict(run, "--questions", source / "test.csv", "--features", features, "--out", tmp_path / "a.csv", *flags)
    run_predict(run, "--split", "test", "--out", tmp_path / "b.csv", *flags)
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()


def test_the_run_s_data_may_be_gone_and_the_file_in_any_form(picture_data, pictures, tmp_path):
    tiny.train(shutil.copytree(picture_data, tmp_path / "d"), tmp_path / "r", "--method", "baseline")
    shutil.rmtree(tmp_path / "d")
    answer = Predictor(tmp_path / "r", "cpu").ask("Which shape, é?", pictures / "val3.png")
    (tmp_path / "q.txt").write_bytes("Survey\n\nPhoto;Frage\nVAL3;Which shape, é?\n".encode("cp1252"))
    reading = {"images": pictures, "encoding": "cp1252", "column": {"question": "Frage"}}
    (row,) = api.predict(tmp_path / "r", questions=tmp_path / "q.txt", out=tmp_path / "a.csv", **reading)
    assert_as_asked(row, answer)
    assert (row["question_id"], row["image"]) == (0, "VAL3")
    inside = [{"bytes": content, "path": "x.png"} for content in (b"cut", (pictures / "val3.png").read_bytes())]
    write_parquet(tmp_path / "q.parquet", [{"image": image, "question": "Which shape, é?"} for image in inside])
    cut, row = api.predict(tmp_path / "r", questions=tmp_path / "q.parquet", out=tmp_path / "b.csv", skip_bad_rows=True)
    assert_as_asked(row, answer)
    assert row["image"] == "x.png" and cut["note"].startswith("its embedded file cannot be read")


@pytest.mark.parametrize("reads_pixels", [False, True])
def test_a_row_without_its_picture_is_refused_or_keeps_its_place(
    picture_run, picture_data, pictures, tmp_path, capsys, reads_pixels
):
    run, out, photos = picture_run, tmp_path / "out", shutil.copytree(pictures, tmp_path / "photos")
    if reads_pixels:
        run, backbone = tmp_path / "r", save_model("siglip", tmp_path / "m")
        tiny.train(picture_data, run, "--method", "baseline", "--epochs", 1, "--backbone", backbone, "--freeze")
    (photos / "cut.png").write_bytes((pictures / "val0.png").read_bytes()[:300])
    for name, message in (("cut.png", "cannot be read"), ("gone.png", "is not in")):
        with pytest.raises(InputError, match=rf"(?s)^id 1: .*{name} {message}.*--skip-bad-rows"):
            api.predict(run, questions=table(tmp_path, ["val3.png", name]), images=photos, out=out / "a.csv")
        assert not list(out.iterdir())
    names = ["cut.png", "val3.png", "gone.png", "val1.png", "", "val2.png"]
    file = table(tmp_path, names, question=[COLOUR] * 3 + ["", COLOUR, COLOUR], answer=["red"] * 6)
    gold = table(out, names, question=[COLOUR] * 6, answer=["red"] * 6)
    for name in ("a.csv", "a.json"):
        options = {"skip_bad_rows": True, "confidence": True}
        rows = api.predict(run, questions=file, images=photos, out=out / name, **options)
        assert [row["question_id"] for row in rows] == [0, 1, 2, 4, 5]
        for row, cause in zip(rows, ["cannot be read", None, "is not in", "no image", None], strict=True):
            if cause:
                assert cause in row["note"] and row["answer"] is row["confidence"] is None
            else:
                assert_as_asked(row, Predictor(run, "cpu").ask(COLOUR, photos / names[row["question_id"]]))
        assert "line 5 (id 3): there is no question" in capsys.readouterr().err
        assert api.evaluate(predictions=out / name, annotations=gold)["missing"] == 4
    with pytest.raises(InputError, match="cannot be read"):
        api.predict(run, questions=table(tmp_path, ["cut.png"]), images=photos, out=out / "b.csv", skip_bad_rows=True)


def test_an_interrupted_job_leaves_nothing(picture_run, pictures, tmp_path, monkeypatch):
    call = Encoder.encode_files

    def interrupted(*arguments):
        yield next(call(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(Encoder, "encode_files", interrupted)
    with pytest.raises(KeyboardInterrupt):
        api.predict(picture_run, questions=table(tmp_path), images=pictures, out=tmp_path / "a.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["q.csv"]


def test_a_synthetic_model_says_so_and_a_blind_one_needs_no_pictures(source, pictures, tmp_path, capsys):
    file = table(tmp_path, ["a"])
    api.train(out=tmp_path / "synthetic", method="baseline", epochs=1, width=16, memory=False, device="cpu")
    (tmp_path / "f").mkdir()
    np.save(tmp_path / "f/a.npy", np.ones((6, Predictor(tmp_path / "synthetic").trained.config.region_width)))
    capsys.readouterr()
    api.predict(tmp_path / "synthetic", questions=file, features=tmp_path / "f", out=tmp_path / "a.csv")
    assert "trained on synthetic data" in capsys.readouterr().err
    tiny.train(api.prepare(source, no_images=True, out=tmp_path / "d").path, tmp_path / "blind")
    (row,) = api.predict(tmp_path / "blind", questions=file, out=tmp_path / "b.csv")
    assert_as_asked(row, Predictor(tmp_path / "blind").ask(COLOUR))
    with pytest.raises(InputError, match="takes the question alone"):
        api.predict(tmp_path / "blind", questions=file, images=pictures, out=tmp_path / "c.csv")


def test_what_cannot_be_done_is_refused_before_any_encoding(
    run, picture_run, pictures, source, data, encoded, tmp_path
):
    usual = {"questions": table(tmp_path), "images": pictures, "out": tmp_path / "a.json"}
    for changes, message in [
        ({"out": usual["questions"]}, "already exists"),
        ({"out": tmp_path / "a.xlsx"}, ".json or .csv"),
        ({"format": "coco"}, "--format must be"),
        ({"top": 0}, "at least 1"),
        ({"prior": "flat"}, "--prior must be"),
        ({"prior": "uniform", "risk": 0.1}, "--risk cannot go with"),
        ({"split": "test"}, "either --questions"),
        ({"questions": None, "split": "test"}, "either --questions"),
        ({"features": data}, "either --images or --features"),
        ({"images": None}, "hold no images"),
        ({"images": None, "features": data}, "needs features from"),
        ({"images": None, "features": source / "features"}, "width 8, where 16"),
    ]:
        with pytest.raises(InputError, match=message):
            api.predict(picture_run, **usual | changes)
    with pytest.raises(InputError, match="give --features"):
        api.predict(run, **usual)
    with pytest.raises(SystemExit):
        run_predict(picture_run, "--question", COLOUR, "--images", pictures)
    assert not encoded and [path.name for path in tmp_path.iterdir()] == ["q.csv"]


def test_a_picture_inside_the_file_is_not_taken_for_its_namesake(
    picture_run, picture_data, predictor, pictures, tmp_path
):
    inside = {"bytes": (pictures / "test1.png").read_bytes(), "path": "test0.png"}
    write_parquet(tmp_path / "q.parquet", [{"image": inside, "question": COLOUR}])
    (row,) = api.predict(picture_run, questions=tmp_path / "q.parquet", features=picture_data, out=tmp_path / "a.csv")
    own, namesake = (predictor.ask(COLOUR, pictures / name).confidence for name in ("test1.png", "test0.png"))
    assert row["confidence"] == own != namesake


@pytest.mark.parametrize("is_prepared", [False, True])
def test_imported_features_are_found_by_the_name_of_a_picture_inside_the_file(
    run, source, data, pictures, tmp_path, is_prepared
):
    inside = {"bytes": (pictures / "test0.png").read_bytes(), "path": "test0.png"}
    write_parquet(tmp_path / "q.parquet", [{"image": inside, "question": COLOUR}])
    features = data if is_prepared else source / "features"
    (row,) = api.predict(run, questions=tmp_path / "q.parquet", features=features, out=tmp_path / "a.csv")
    assert_as_asked(row, Predictor(run, "cpu").ask(COLOUR, features=next(source.glob("features/test0.*"))))


@pytest.mark.parametrize("reads_pixels", [False, True])
def test_prepared_data_gives_the_pictures_that_it_has_and_only_the_others_are_encoded(
    picture_run, picture_data, pictures, encoded, tmp_path, reads_pixels
):
    run = picture_run
    if reads_pixels:
        run, backbone = tmp_path / "r", save_model("siglip", tmp_path / "m")
        tiny.train(picture_data, run, "--method", "baseline", "--epochs", 1, "--backbone", backbone, "--freeze")
    Image.open(pictures / "val0.png").rotate(180).save(tmp_path / "new.png")
    files = [pictures / "test0.png", tmp_path / "new.png", pictures / "test1.png"]
    cells = [{"bytes": None, "path": "test0.png"}, *({"bytes": f.read_bytes(), "path": f.name} for f in files[1:])]
    write_parquet(tmp_path / "q.parquet", [{"image": cell, "question": COLOUR} for cell in cells])
    rows = api.predict(run, questions=tmp_path / "q.parquet", features=picture_data, out=tmp_path / "a.csv")
    assert sum(encoded) == (0 if reads_pixels else 1)
    for row, answer in zip(rows, Predictor(run, "cpu").ask_many([COLOUR] * 3, files), strict=True):
        assert_as_asked(row, answer)
