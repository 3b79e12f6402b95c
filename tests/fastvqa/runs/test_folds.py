"""`train --folds`: its figures, its suspects, what it must leave alone, and how it is resumed."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch

from fastvqa import InputError, Predictor, api
from fastvqa.data.folds import data_for_fold, labelled_questions, plan_folds
from fastvqa.engine.checkpoint import Checkpointer
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.correctness_model import CorrectnessModel, CurveEvidence
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.suspicion import label_chances, suspicion
from fastvqa.report.findings import verdict
from fastvqa.utils.files import read_tensors
from tests.support import TORCHRUN, python, tiny
from tests.support.stored import files_that_hold
from tests.support.tasks import QUICK, prepared

SETTINGS = QUICK | {"method": "baseline", "epochs": 8, "batch_size": 16}
SPOILT = {"scan3", "scan50", "scan91"}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    """One table of 120 images with two questions each, three wrong labels, and a question type that names someone."""
    folder, random, rows = tmp_path_factory.mktemp("labels"), np.random.default_rng(0), []
    (folder / "features").mkdir()
    for number in range(120):
        name, colour, shape = f"scan{number}", number % 3, number % 2
        features = 0.5 * random.normal(size=(2, 8))
        features[:, [colour, 3 + shape]] += 2
        np.save(folder / "features" / f"{name}.npy", features.astype(np.float32))
        rows.append((name, "What colour is it?", tiny.COLOURS[(colour + (name in SPOILT)) % 3], "colour"))
        rows.append((name, "Which shape?", tiny.SHAPES[shape], "shape"))
    rows.append(("scan0", "Which shape has Zebulon?", "ball", "zebulon"))
    header = "image", "question", "answer", "question_type"
    tiny.write_csv(folder / "train.csv", [dict(zip(header, row, strict=True)) for row in rows])
    api.prepare(folder / "train.csv", features=folder / "features", out=folder / "data", near_copies=False)
    return folder / "data"


@pytest.fixture(scope="module")
def folded(labels):
    return api.train(labels, labels.parent / "folded", folds=3, **SETTINGS)


@pytest.fixture(scope="module")
def plain(labels):
    return api.train(labels, labels.parent / "plain", **SETTINGS)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("count", [2, 5])
def test_each_question_is_asked_once_of_a_model_that_was_not_given_its_group(data, count):
    dataset = open_data(data)
    questions = labelled_questions(dataset)
    assert len(questions) == 61 + 25  # and none of test
    plan = plan_folds(questions, count)
    assert list(plan) == sorted({0.25, 0.5, 1 - 1 / count})
    for fraction, folds in plan.items():
        assert (sum(fold.asked.astype(int) for fold in folds) == 1).all()
        for fold in folds:
            train, val = data_for_fold(dataset, fold).train_and_val(0.1)
            given = set((train + val).group_names)
            assert given.isdisjoint(questions[fold.asked].group_names)
            assert abs(len(given) - fraction * 44) < 1


def test_the_figures_are_those_of_the_table_and_of_all_labels(folded, labels, tmp_path):
    run, summary = folded.folders[0], folded.metrics["cross_validation"]
    rows = table(run / "out_of_fold.csv")
    api.predict(run, split="val", out=tmp_path / "val.csv", device="cpu")
    assert list(rows[0]) == [*table(tmp_path / "val.csv")[0], "suspicion"]
    assert len({row["question_id"] for row in rows}) == summary["questions"] == 241
    assert summary["accuracy"] == pytest.approx(np.mean([row["answer"] == row["references"] for row in rows]))
    assert summary["mean_confidence"] == pytest.approx(np.mean([float(row["confidence"]) for row in rows]))
    low, high = summary["accuracy_interval"]
    val_low, val_high = folded.metrics["splits"]["val"]["accuracy_interval"]
    assert low < summary["accuracy"] < high and high - low < val_high - val_low
    assert [point["questions"] for point in summary["learning_curve"]] == pytest.approx([60, 120, 161], abs=1)
    assert api.evaluate(run, device="cpu").metrics == folded.metrics
    assert f"[{100 * low:.2f}, {100 * high:.2f}]" in folded.table()
    assert not list((run / "folds").rglob("*.safetensors"))


def test_the_wrong_labels_lead_the_table_and_the_gallery(folded):
    rows = table(folded.folders[0] / "out_of_fold.csv")
    assert {row["image"] for row in rows[:3]} == SPOILT
    suspicions = [float(row["suspicion"]) for row in rows]
    assert suspicions == sorted(suspicions, reverse=True) and 0 <= suspicions[-1] < suspicions[0] <= 1
    page = (folded.folders[0] / "report.html").read_text()
    assert "Cross-validated in 3 folds on 241" in page and "Would more labels help?" in page
    assert rows[0]["image"] in page.split("Labels to check")[1].split("</article>")[0]


def test_folds_change_the_confidence_and_neither_the_model_nor_the_guarantee(folded, plain):
    (ours, our_notes), (theirs, their_notes) = (
        read_tensors(results.folders[0] / "model.safetensors") for results in (folded, plain)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    our_model, their_model = (notes["correctness"]["model"] for notes in (our_notes, their_notes))
    assert our_model["ranking"] == their_model["ranking"] and our_model["weights"] != their_model["weights"]
    our_risk, their_risk = (notes["fitted"]["risk"] for notes in (our_notes, their_notes))
    assert our_risk["pictures"] == 12 and len(our_risk["levels"]) > 1
    assert [level[::2] for level in our_risk["levels"]] == [level[::2] for level in their_risk["levels"]]
    assert "cross_validation" not in plain.metrics


def test_a_small_val_names_the_flag(data, tmp_path, capsys):
    tiny.train(data, tmp_path / "r", "--method", "baseline")
    assert "Val's 13 independent images give only a rough accuracy. `--folds 5`" in capsys.readouterr().err


def test_an_export_has_the_figures_and_no_row(folded, tmp_path):
    run = folded.folders[0]
    export = api.export(run, out=tmp_path / "export")
    assert "out_of_fold.csv" in files_that_hold(run, "zebulon") and not files_that_hold(export, "zebulon", "scan50")
    low, high = folded.metrics["cross_validation"]["accuracy_interval"]
    assert f"95% interval: {low:.1%} to {high:.1%}" in (export / "README.md").read_text()
    features = np.ones((2, 8), np.float32)
    answers = [Predictor(folder, "cpu").ask("Which shape?", features=features) for folder in (run, export)]
    assert answers[0] == answers[1]


def test_a_run_that_stops_within_a_fold_goes_on_to_the_same_end(folded, labels, tmp_path, monkeypatch, capsys):
    save = Checkpointer.save

    def save_and_stop(self, progress, wait=False):
        save(self, progress, wait=True)
        if self.path.parent.name == "fold-2" and len(progress.history) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "save", save_and_stop)
        api.train(labels, tmp_path / "r", folds=3, **SETTINGS)
    with pytest.raises(InputError, match="--folds was 3 and is now 4"):
        api.train(out=tmp_path / "r", resume=True, folds=4)
    capsys.readouterr()
    resumed = api.train(out=tmp_path / "r", resume=True, device="cpu")
    printed = capsys.readouterr().err
    assert "fold-1" not in printed and "--folds" not in printed and printed.count("resuming at step") == 1
    assert resumed.metrics["cross_validation"] == folded.metrics["cross_validation"]
    assert table(tmp_path / "r/out_of_fold.csv") == table(folded.folders[0] / "out_of_fold.csv")


@pytest.mark.parametrize(("folds", "message"), [(1, "at least 2"), (-1, "from 0 to 100"), (45, "for the 44 groups")])
def test_bad_folds_leave_nothing(data, tmp_path, folds, message):
    with pytest.raises(InputError, match=message):
        api.train(data, tmp_path / "r", folds=folds, **SETTINGS)
    assert not (tmp_path / "r").exists()


def test_a_source_that_knows_the_labels_cannot_be_cross_validated_on_them(plain, labels, tmp_path):
    with pytest.raises(InputError, match="12 groups of related images that --init-from has not trained on"):
        api.train(labels, tmp_path / "r", folds=20, init_from=plain.folders[0], device="cpu")


@pytest.mark.slow
def test_few_new_groups_are_cross_validated_though_a_fold_has_none(plain, labels, tmp_path):
    run = api.train(labels, tmp_path / "r", folds=12, init_from=plain.folders[0], epochs=1, device="cpu")
    stored = [json.loads(path.read_text()) for path in (tmp_path / "r/folds").glob("fold-*.json")]
    assert len(stored) == 12 and {} in stored
    assert run.metrics["cross_validation"]["questions"] == len(table(tmp_path / "r/out_of_fold.csv")) == 24


def test_evidence_corrects_an_overconfident_curve():
    random = np.random.default_rng(0)
    model = CorrectnessModel(ranking=[1.0], weights=[3.0, 0, 1], ceiling=0.98)
    inputs = torch.from_numpy(random.normal(size=(5000, 1)))
    truth = inputs.asinh()[:, 0].sigmoid().numpy()
    evidence = CurveEvidence(model.logit(model(inputs)).numpy(), (random.random(5000) < truth).astype(float))
    evidence.log_odds[:100] = np.nan
    assert np.abs(model.corrected(evidence.fit())(inputs).numpy() - truth).max() < 0.03
    assert np.abs(model(inputs).numpy() - truth).max() > 0.2


def test_a_new_answer_is_suspect_only_where_the_model_is_sure_of_another():
    log_p = torch.tensor([[0.98, 0.01, 0.01]]).log().expand(5, 3)
    target = torch.tensor([[0], [1], [-1], [-1], [1]])
    choices = torch.tensor([[-1, -1]] * 4 + [[1, 2]])  # the last has ruled out the model's favourite
    chances = [values.numpy() for values in label_chances(log_p, target, choices, torch.ones(3))]
    correct = np.array([1.0, 0, 0, 0, 0])
    outcomes = Outcomes(None, None, correct, correct, confidence=np.array([0.98, 0.98, 0.98, 0.1, 0.5]))
    agreed, disputed, typo, rare, chosen = suspicion(outcomes, *chances)
    assert min(disputed, typo) > 0.3 and max(agreed, rare, chosen) < 0.05


@pytest.mark.slow
def test_more_epochs_cross_validate_again_and_a_new_calibration_does_not(folded, tmp_path):
    run = shutil.copytree(folded.folders[0], tmp_path / "r")
    longer = api.train(out=run, resume=True, epochs=10, device="cpu").metrics
    assert longer["cross_validation"]["ece"] != folded.metrics["cross_validation"]["ece"]
    assert table(run / "epochs-8/out_of_fold.csv") == table(folded.folders[0] / "out_of_fold.csv")
    api.evaluate(run, report=tmp_path / "own.html", embed_pictures=True, device="cpu")
    assert "Labels to check" in (tmp_path / "own.html").read_text()
    assert "cross_validation" not in api.calibrate(run, out=tmp_path / "new", device="cpu")


@pytest.mark.slow
def test_seeds_share_a_row_and_tiny_data_has_a_shorter_curve(tmp_path):
    rows = [(f"Is thing{number} {word}?", word) for number in range(5) for word in ("red", "blue")]
    data = prepared(tmp_path, {"train": rows})
    results = api.train(data, tmp_path / "r", seeds=[1, 2], folds=4, calibration="temperature", **SETTINGS)
    summary = results.runs[0].metrics["cross_validation"]
    assert [point["fraction"] for point in summary["learning_curve"]] == [0.5, 0.75] and not summary["fits_confidence"]
    compared = api.evaluate(tmp_path / "r", report=tmp_path / "page.html", device="cpu")
    assert (compared.rows[-1].split, compared.rows[-1].seeds) == ("out of fold", [1, 2])


@pytest.mark.slow
def test_two_processes_cross_validate_as_one(data, tmp_path):
    flags = [*tiny.STEADY, "--folds", "2", "--device", "cpu"]
    python(*TORCHRUN, "fastvqa.train", "--data", data, "--out", tmp_path / "two", *tiny.SMALL, *flags)
    one = tiny.train(data, tmp_path / "one", *flags)["cross_validation"]
    two = json.loads((tmp_path / "two/metrics.json").read_text())["cross_validation"]
    assert two["accuracy"] == one["accuracy"] and two["ece"] == pytest.approx(one["ece"], abs=1e-3)


def test_the_repeats_of_a_question_without_an_image_share_a_fold(tmp_path):
    """Val's leakage check takes them for trained on, so no fold may be asked one that it was given."""
    rows = [(f"Is thing{number} red?", "yes" if number % 2 else "no") for number in range(30)]
    repeats = [(text.upper(), answer) for text, answer in rows]
    questions = labelled_questions(open_data(prepared(tmp_path, {"train": rows + repeats[:20], "val": repeats[20:]})))
    assert len(questions) == 60 and len(questions.group_names.distinct()) == 30
    for folds in plan_folds(questions, 5).values():
        for fold in folds:
            given, asked = ({text.lower() for text in questions[mask].text} for mask in (fold.given, fold.asked))
            assert asked and given.isdisjoint(asked)


@pytest.mark.parametrize(
    ("count", "shuffled", "sentence"),
    [
        (60, 0.5, "It uses the images: with them shuffled, its accuracy on val falls from 70.0% to 50.0%."),
        (20, 0.5, "There are too few questions to tell whether it uses the images: with them shuffled, its accuracy"),
        (60, 0.6, "It mostly answers from the question alone: with the images shuffled, it scores 60.0% on val"),
    ],
)
def test_the_shuffled_accuracy_is_set_beside_val_s_own_and_not_the_folds(folded, count, shuffled, sentence):
    val = {"fitted": True, "questions": count, "accuracy": 0.7, "accuracy_shuffled_pictures": shuffled}
    first, second, _ = verdict(folded.metrics | {"splits": {"val": val}})
    assert first.startswith("Cross-validated") and second.startswith(sentence)
