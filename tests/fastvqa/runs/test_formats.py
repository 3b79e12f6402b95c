"""What a release wrote must always open. formats/N holds synthetic folders of format N: never remake them."""

import json
import shutil

import numpy as np
import pytest

from fastvqa import InputError, Predictor, api, evaluate
from fastvqa.data.overlap import QuestionHashes
from fastvqa.ingest.prepared import open_data
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from tests.support import RELEASED_FOLDERS, tiny
from tests.support.stored import FORMATS, assert_same_figures


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize("run", ["rmlvqa", "glen"])
def test_a_finished_run_gives_its_figures(folder, run, capsys):
    found = tiny.printed_json(evaluate, capsys, folder / run, "--data", folder / "data", "--device", "cpu")
    assert_same_figures(found, json.loads((folder / run / "metrics.json").read_text()), 1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stopped_run_goes_on_to_the_same_end(folder, tmp_path):
    found = tiny.train(folder / "data", shutil.copytree(folder / "stopped", tmp_path / "r"), "--resume")
    assert_same_figures(found, json.loads((folder / "rmlvqa/metrics.json").read_text()), 1e-2)


@pytest.mark.parametrize("folder", FORMATS[:2], ids=lambda path: path.name)
def test_a_run_that_did_not_store_what_it_saw_still_refuses_its_training_questions(folder, tmp_path):
    run = shutil.copytree(folder / "rmlvqa", tmp_path / "r")
    record = json.loads((run / "run.json").read_text()) | {"data_path": "gone"}
    record["settings"]["init_from"] = str(run)  # as when a run has been moved to its source's place
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="was trained on that split"):
        api.calibrate(run, data=folder / "data", split="train", out=tmp_path / "new")
    seen, data = training_fingerprints(RunFolder(run), open_data(folder / "data")), open_data(folder / "data")
    assert QuestionHashes.of(data.split("train"), data.store).repeats_question(seen.trained.identities).all()


def test_a_stored_run_says_when_what_its_source_saw_is_lost(tmp_path, capsys):
    run = shutil.copytree(FORMATS[1] / "rmlvqa", tmp_path / "r")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["init_from"] = str(tmp_path / "gone")
    (run / "run.json").write_text(json.dumps(record))
    assert (
        training_fingerprints(RunFolder(run), open_data(FORMATS[1] / "data"))
        and "nothing checks" in capsys.readouterr().err
    )


@pytest.mark.parametrize("folder", FORMATS[2:], ids=lambda path: path.name)
def test_an_exported_model_gives_its_answers(folder):
    """It has an encoder and a memory, and was calibrated on other questions than its own val."""
    predictor = Predictor(folder / "exported/model", "cpu")
    assert predictor.trained.model.memory and predictor.trained.scorer.calibration.corrections
    for picture, question, answer, confidence in json.loads((folder / "exported/answers.json").read_text()):
        found = predictor.ask(question, folder / "exported" / picture, risk=0.2)
        assert found.answer == answer and found.confidence == pytest.approx(confidence, abs=1e-3)


def test_data_of_format_5_holds_what_format_4_does_and_trains_the_same_run(tmp_path):
    lines, columns = (open_data(RELEASED_FOLDERS / number / "data") for number in "45")
    assert list(columns.sizes) == ["train", "val", "test"]
    for name in lines.sizes:
        assert columns.split(name) == lines.split(name)
    rows = range(len(lines.store.counts))
    assert np.array_equal(columns.store.means(rows), lines.store.means(rows))
    found = tiny.train(RELEASED_FOLDERS / "5/data", tmp_path / "r", "--no-memory")
    assert_same_figures(found, json.loads((RELEASED_FOLDERS / "4/rmlvqa/metrics.json").read_text()), 1e-2)
