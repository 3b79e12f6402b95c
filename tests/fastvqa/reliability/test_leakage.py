"""What a run has seen is found again by content, in every split that is scored, and names nobody."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bench import leaks
from fastvqa import InputError, Predictor, api, evaluate
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs import finishing
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.files import read_tensors, write_tensors
from tests.support import RELEASED_FOLDERS, tiny

FORMAT_3 = RELEASED_FOLDERS / "3"
SHORT = leaks.SETTINGS | {"epochs": 1, "width": 16}


@pytest.fixture(scope="module", autouse=True)
def no_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finishing, "write_report", lambda path, *_: path.touch())
        yield


class Table:
    """600 synthetic pictures, each with a question and a patient, and ways to prepare any of them."""

    def __init__(self, folder):
        self.folder = folder
        rows = leaks.write_source(folder, leaks.Repeats("", 600, 1, 0.0), np.random.default_rng(0))
        self.rows = [row | {"id": n, "patient_id": 100_000 + n} for n, row in enumerate(rows)]

    def prepare(self, out, options=None, **splits):
        files = {name: tiny.write_csv(out.with_name(f"{out.name}-{name}.csv"), rows) for name, rows in splits.items()}
        return api.prepare(split=files, out=out, **options or {"features": self.folder / "features"}).path

    def renamed(self, rows, change=lambda features: features, prefix="again"):
        """Under other names and ids, and with no patients."""
        features = self.folder / "features"
        for row in rows:
            np.save(features / f"{prefix}-{row['image']}", change(np.load(features / f"{row['image']}.npy")))
        return [row | {"image": f"{prefix}-{row['image']}", "id": 1000 + row["id"], "patient_id": ""} for row in rows]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return Table(tmp_path_factory.mktemp("table"))


@pytest.fixture
def trained(table, tmp_path):
    """A run on the first 200 rows, with the next 200 for its val. Its data is gone."""
    data = table.prepare(tmp_path / "own", train=table.rows[:200], val=table.rows[200:400])
    api.train(data, tmp_path / "run", **SHORT)
    shutil.rmtree(data)
    return tmp_path / "run"


def plain_hashes(texts):
    return [int.from_bytes(hashlib.sha256(str(text).encode()).digest()[:8], signed=True) for text in texts]


def recovered(run, guesses):
    """How many of the `guesses` someone without the key can confirm from the run's fingerprints."""
    stored = [t.flatten() for t in read_tensors(run / "seen.safetensors")[0].values() if t.dtype == torch.int64]
    return int(np.isin(plain_hashes(guesses), torch.cat(stored).numpy()).sum())


def with_trained_patients(table, out):
    """New pictures, of which 100 are of trained patients."""
    rows = [row | {"patient_id": 100_000 + n} for n, row in enumerate(table.rows[400:500])]
    return table.prepare(out, val=rows + table.rows[500:])


def test_patient_ids_do_not_come_back_from_a_run(table, trained, tmp_path):
    assert recovered(trained, range(100_000, 101_000)) == 0
    metrics = api.calibrate(trained, data=with_trained_patients(table, tmp_path / "d"), out=tmp_path / "new")
    assert metrics["splits"]["val"]["related_to_training"] == 100
    assert recovered(tmp_path / "new", range(100_000, 101_000)) == 0


def test_the_names_of_pictures_do_not_come_back_from_a_run_without_pictures(table, tmp_path):
    data = table.prepare(tmp_path / "d", {"no_images": True}, train=table.rows[:200])
    api.train(data, tmp_path / "run", **SHORT)
    names = [row["image"] for row in table.rows]
    assert recovered(tmp_path / "run", names + [f"{name} what is it" for name in names]) == 0
    assert api.evaluate(tmp_path / "run", split="train").metrics["splits"]["train"]["related_to_training"] == 180


def test_unkeyed_hashes_of_a_stored_run_find_their_overlap_and_are_not_passed_on(table, trained, tmp_path):
    tensors = read_tensors(trained / "seen.safetensors")[0]
    old = {name: tensors[name] for name in ("pictures", "questions", "wordings", "centre", "deviation", "points")}
    old["groups"] = torch.tensor(plain_hashes(range(100_000, 100_200)))
    write_tensors(trained / "seen.safetensors", old, None)
    metrics = api.calibrate(trained, data=with_trained_patients(table, tmp_path / "d"), out=tmp_path / "new")
    assert metrics["splits"]["val"]["related_to_training"] == 100
    assert recovered(trained, range(100_000, 101_000)) == 200
    assert recovered(tmp_path / "new", range(100_000, 101_000)) == 0


def test_a_stored_run_with_dicom_and_column_groups_passes_on_no_unkeyed_hash(table, trained, tmp_path):
    patients = Questions.of([Question(n, "", "", (), "", "")._replace(group=f"DICOM key {n}") for n in range(2)])
    tensors = read_tensors(trained / "seen.safetensors")[0]
    old = {name: tensors[name] for name in ("pictures", "questions", "wordings")}
    old["groups"] = torch.tensor(plain_hashes([*range(100_000, 100_200), "DICOM", "DICOM key", "DICOM key 0"]))
    write_tensors(trained / "seen.safetensors", old, None)
    data = with_trained_patients(table, tmp_path / "d")
    assert api.calibrate(trained, data=data, out=tmp_path / "new")["splits"]["val"]["related_to_training"] == 100
    assert recovered(tmp_path / "new", range(100_000, 101_000)) == 0
    known = RunFolder(tmp_path / "new").read_fingerprints().trained
    assert known.has_subjects_of(patients).tolist() == [True, False]
    assert not known.cannot_compare_names(patients, open_data(data).store)


def test_under_another_key_the_groups_come_from_the_training_data_or_are_in_doubt(table, tmp_path, monkeypatch, capsys):
    own = table.prepare(tmp_path / "own", train=table.rows[:200], val=table.rows[200:400])
    api.train(own, tmp_path / "run", **SHORT)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another machine"))
    data = with_trained_patients(table, tmp_path / "d")
    metrics = api.calibrate(tmp_path / "run", data=data, out=tmp_path / "a")
    assert metrics["splits"]["val"]["related_to_training"] == 100
    assert "another key" not in " ".join(metrics["calibration_notes"])
    assert "groups_unchecked" not in api.evaluate(tmp_path / "run", data=data).metrics["splits"]["val"]
    shutil.rmtree(own)
    evaluate.main([str(tmp_path / "run"), "--data", str(data)])
    assert "groups of val were hashed under another key" in " ".join(capsys.readouterr().out.split())
    assert "another key" in " ".join(
        api.calibrate(tmp_path / "run", data=data, out=tmp_path / "b")["calibration_notes"]
    )


def test_evaluate_checks_every_split_of_other_data(table, trained, tmp_path, capsys):
    near = table.renamed(table.rows[50:80], lambda features: features + 0.01, "near")
    splits = {"val": table.rows[400:450], "test": table.renamed(table.rows[:50]), "extra": near + table.rows[500:]}
    data = table.prepare(tmp_path / "d", **splits)
    found = api.evaluate(trained, data=data).metrics["splits"]
    assert {name: found[name]["related_to_training"] for name in splits} == {"val": 0, "test": 50, "extra": 30}
    evaluate.main([str(trained), "--data", str(data)])
    printed = " ".join(capsys.readouterr().out.split())
    assert "50 of the 50 questions of test were trained on" in printed and "30 of the 130 questions of extra" in printed
    evaluate.main([str(api.export(trained, out=tmp_path / "exported")), "--data", str(data)])
    assert "test was not checked for overlap" in " ".join(capsys.readouterr().out.split())


def test_a_renamed_val_is_still_marked_as_fitted(table, trained, tmp_path):
    data = table.prepare(tmp_path / "d", test=table.renamed(table.rows[200:400]))
    assert api.evaluate(trained, data=data).metrics["splits"]["test"]["fitted"]


@pytest.fixture
def selections(monkeypatch):
    """For each fit of a model, the row numbers of the questions in val's fitting part."""
    found = []
    fit = TrainedModel.fit

    def watched(self, val, *arguments, **keywords):
        found.append({q.id % 1000 for q, is_fitting in zip(val, selection_mask(val), strict=True) if is_fitting})
        return fit(self, val, *arguments, **keywords)

    monkeypatch.setattr(TrainedModel, "fit", watched)
    return found


def test_val_is_divided_by_content_in_every_later_run(table, selections, trained, tmp_path):
    data = table.prepare(tmp_path / "d", train=table.rows[400:450], val=table.renamed(table.rows[200:400]))
    api.calibrate(trained, data=data, out=tmp_path / "calibrated")
    api.train(data, tmp_path / "started", init_from=trained, epochs=1)
    assert 30 < len(selections[0]) < 70 and selections[0] == selections[1] == selections[2]
    saved_again = table.renamed(table.rows[200:400], lambda features: features + 0.01, "near")
    api.calibrate(trained, data=table.prepare(tmp_path / "near", val=saved_again), out=tmp_path / "again")
    assert selections[0] <= selections[3]


def test_a_val_without_pictures_is_divided_alike_under_other_ids(table, selections, tmp_path):
    def rows(numbers, shift=0):
        return [{"id": n + shift, "question": f"what is w{n % 300}?", "answer": "ab"[n % 2]} for n in numbers]

    blind = {"no_images": True}
    val = [*range(100, 200), *range(400, 500)]
    api.train(table.prepare(tmp_path / "own", blind, train=rows(range(100)), val=rows(val)), tmp_path / "r", **SHORT)
    api.calibrate(tmp_path / "r", data=table.prepare(tmp_path / "d", blind, val=rows(val, 1000)), out=tmp_path / "new")
    assert selections[0] == selections[1]


def test_the_val_of_a_stored_run_is_found_in_its_data(selections, tmp_path):
    run = shutil.copytree(FORMAT_3 / "rmlvqa", tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["data"]["path"] = record["calibration_data"]["path"] = str(FORMAT_3 / "data")
    (run / "run.json").write_text(json.dumps(record))
    own = open_data(FORMAT_3 / "data")
    val = own.split("val")
    (tmp_path / "features").mkdir()
    for question in val:
        features, _ = next(own.store.read([own.store.rows[question.image]]))
        np.save(tmp_path / "features" / f"again-{Path(question.image).stem}", features)
    rows = [{"image": f"again-{Path(q.image).stem}", "question": q.text, "answer": q.answers[0]} for q in val]
    data = api.prepare(tiny.write_csv(tmp_path / "q.csv", rows), features=tmp_path / "features", out=tmp_path / "d")
    api.calibrate(run, data=data, out=tmp_path / "new")
    assert selections[0] == set(np.flatnonzero(selection_mask(val)).tolist())


def mean_confidence_and_accuracy(run):
    pictures, classes = leaks.toy_images(np.random.default_rng(1), 1000)
    answers = Predictor(run, "cpu").ask_many([leaks.QUESTION] * 1000, features=list(pictures), top=1)
    right = [answer.answer == f"class {c}" for answer, c in zip(answers, classes, strict=True)]
    return np.mean([answer.confidence for answer in answers]), np.mean(right)


def asked_again(rows):
    return [row | {"question": "What is it, it?", "id": 1000 + row["id"]} for row in rows]


def test_a_val_about_trained_pictures_is_made_up_from_train(table, tmp_path):
    data = table.prepare(
        tmp_path / "d", train=table.rows + asked_again(table.rows[:300]), val=asked_again(table.rows[300:])
    )
    metrics = api.train(data, tmp_path / "run", **leaks.SETTINGS).metrics
    confidence, accuracy = mean_confidence_and_accuracy(tmp_path / "run")
    assert abs(confidence - accuracy) < 0.15
    assert metrics["splits"]["val"]["questions"] == 300 and metrics["splits"]["val"]["fitted"]
    assert "held out to calibrate" in " ".join(metrics["calibration_notes"])


@pytest.mark.parametrize("new", [0, 30])
def test_trained_pictures_do_not_raise_the_confidence(table, tmp_path, new):
    own = table.prepare(
        tmp_path / "own", train=table.rows[:400] + asked_again(table.rows[:100]), val=table.rows[400:500]
    )
    api.train(own, tmp_path / "run", **leaks.SETTINGS | {"epochs": 12})
    data = table.prepare(tmp_path / "d", val=asked_again(table.rows[100:400]) + table.rows[500 : 500 + new])
    api.calibrate(tmp_path / "run", data=data, out=tmp_path / "new")
    confidence, accuracy = mean_confidence_and_accuracy(tmp_path / "new")
    assert 0.15 < confidence < accuracy + 0.1


def test_unnamed_features_of_another_kind_are_refused(table, tmp_path):
    marks = np.random.default_rng(0).normal(size=(3, leaks.WIDTH))

    def prepare(name, rows, change):
        return table.prepare(tmp_path / name, train=table.renamed(rows, change, name))

    api.train(prepare("ours", table.rows[:100], lambda features: features + marks[0]), tmp_path / "run", **SHORT)
    other_images = prepare("shifted", table.rows[100:150], lambda features: features + marks[0] + marks[1])
    assert api.evaluate(tmp_path / "run", data=other_images).metrics["splits"]["train"]["questions"] == 50
    kinds = {"other": lambda features: features + marks[2], "normalised": lambda features: (features + marks[0]) / 8}
    for name, change in kinds.items():
        with pytest.raises(InputError, match="another kind of features"):
            api.calibrate(tmp_path / "run", data=prepare(name, table.rows[100:150], change), out=tmp_path / "new")
    vouched = {"features": table.folder / "features", "features_name": "imported features"}
    data = table.prepare(tmp_path / "vouched", vouched, train=table.renamed(table.rows[100:150], kinds["other"]))
    assert api.evaluate(tmp_path / "run", data=data).metrics["splits"]["train"]["questions"] == 50


def test_a_backbone_that_reads_pixels_refuses_overwritten_files(source, pictures, encoder, tmp_path):
    from tests.support.backbones import save_backbone

    files = shutil.copytree(pictures, tmp_path / "pictures")
    data = api.prepare(source, images=files, encoder=encoder, out=tmp_path / "data").path
    tiny.train(data, tmp_path / "run", "--backbone", save_backbone("vilt", tmp_path / "vilt"), "--epochs", 1)
    Image.new("RGB", (30, 20)).save(files / "test3.png")
    with pytest.raises(InputError, match=r"test3\.png has changed since"):
        api.evaluate(tmp_path / "run")
