"""The promise of risk on data as it really comes: with copies, patients, and questions that the weights have seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bench import leaks
from fastvqa import InputError, Predictor, api, train
from fastvqa.data.dataset import SplitRule
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.report.findings import verdict
from fastvqa.runs import finishing
from tests.support import shared, tiny
from tests.support.stored import with_question_lines

RISK = np.array([0.2])
SINGLE = leaks.Repeats("", 900, 1, 0.0)
SHORT = leaks.SETTINGS | {"epochs": 1, "width": 32}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())


@pytest.mark.slow
@pytest.mark.parametrize("kind", leaks.KINDS, ids=lambda kind: kind.label)
def test_repeated_pictures_support_no_low_risk(kind):
    coverage, errors = leaks.whole_run(kind, 0, np.array([0.2, 0.7]))
    assert coverage[0] == 0
    assert coverage[1] > 0.9 and 0.45 < errors[1] < 0.7


@pytest.mark.slow
def test_near_copies_taken_for_unrelated_pictures_would_break_the_promise():
    coverage, errors = leaks.whole_run(leaks.KINDS[2], 0, RISK, near_copies=False)
    assert coverage[0] > 0.3 and errors[0] > 0.4


@pytest.mark.parametrize("width", [2, 8, 64, 300])
def test_unrelated_pictures_are_seldom_joined(width):
    random = np.random.default_rng(width)
    store = FeatureStore.in_memory([Regions(str(n), random.normal(size=(2, width))) for n in range(1000)], "")
    assert len(find_groups(Questions.of([Question(n, str(n), "why") for n in range(1000)]), store).joined) <= 10


def test_groups_and_copies_join_through_each_other():
    features = {"a": 1, "b": 1, "c": 2, "d": 3, "e": 4}
    store = FeatureStore.in_memory([Regions(key, np.full((1, 3), value)) for key, value in features.items()], "")
    questions = Questions.of(
        [Question(0, image, "why", group=group) for image, group in zip("abcde", ["", "p", "p", "q", ""], strict=True)]
    )
    assert list(find_groups(questions, store).apply(questions).group_names) == list("aaade")
    assert list(find_groups(questions, None).apply(questions).group_names) == list("abbde")


@pytest.mark.parametrize(
    ("column", "options", "groups"),
    [("Patient ID", {}, 3), ("study_id", {}, 3), ("subject", {}, 0), ("ward", {"column": "group=ward"}, 3)],
)
def test_prepare_says_what_it_joined_and_what_crosses_the_splits(tmp_path, column, options, groups):
    def rows(*values):
        return [{"image": f"{v}{n}", "question": "Why?", "answer": "so", column: v} for v in values for n in range(2)]

    tiny.write_csv(tmp_path / "train.csv", rows("a", "b", "NULL")), tiny.write_csv(tmp_path / "val.csv", rows("B", "c"))
    notes = " ".join(api.prepare(tmp_path, no_images=True, out=tmp_path / "data", **options).notes)
    assert f"named subjects ({groups})" in notes
    assert not groups or (
        "related images: 5." in notes and "val has 2 questions in 1 groups that are in train" in notes
    )


def test_a_val_cut_from_a_split_keeps_clusters_whole(tmp_path):
    rows = leaks.write_source(tmp_path, leaks.Repeats("", 40, 2, 0.0), np.random.default_rng(0))
    table = tiny.write_csv(tmp_path / "questions.csv", rows)
    data = open_data(api.prepare(table, features=tmp_path / "features", val_from="train", out=tmp_path / "d").path)
    marks = [{data.store.content_hashes(q.image) for q in data.split(name)} for name in ("train", "val")]
    assert len(marks[0]) == len(marks[1]) == 20 and not marks[0] & marks[1]


def test_data_that_was_stored_without_clusters_gets_them(tmp_path):
    rows = leaks.write_source(tmp_path, leaks.Repeats("", 60, 5, 0.3), np.random.default_rng(0))
    table = tiny.write_csv(tmp_path / "questions.csv", rows)
    new, old = (
        api.prepare(table, features=tmp_path / "features", near_copies=near, out=tmp_path / str(near)).path
        for near in (True, False)
    )
    manifest = with_question_lines(old)
    del manifest["near_copies"]
    (old / "data.json").write_text(json.dumps(manifest | {"format": 2}))
    assert (
        open_data(old).train_and_val(0.3)
        == open_data(new).train_and_val(0.3)
        != open_data(old).train_and_val(0.3, SplitRule.AS_STORED)
    )


def test_vqa_rad_with_a_file_for_each_question_is_cut_as_with_one_for_each_picture(encoder, tmp_path):
    source = shared("data/vqa-rad")
    records = json.loads((source / "VQA_RAD Dataset Public.json").read_text())
    names = sorted({record["image_name"] for record in records})[:12]
    (tmp_path / "images").mkdir()
    rows, picture_of = [], {}
    for number, record in enumerate(record for record in records if record["image_name"] in names):
        shutil.copy(source / "images" / record["image_name"], tmp_path / "images" / f"{number}.jpg")
        rows.append({"image": f"{number}.jpg", "question": record["question"], "answer": record["answer"]})
        picture_of[f"{number}.jpg"] = record["image_name"]
    table = tiny.write_csv(tmp_path / "questions.csv", rows)
    data = open_data(api.prepare(table, images=tmp_path / "images", encoder=encoder, out=tmp_path / "d").path)
    kept, held_out = ({picture_of[q.image] for q in part} for part in data.train_and_val(0.25))
    assert (len(kept), len(held_out)) == (9, 3) and not kept & held_out


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A run that knows 600 pictures by heart, and a way to prepare any rows. The last 300 rows are new to it."""
    folder = tmp_path_factory.mktemp("toy")
    rows = leaks.write_source(folder, SINGLE, np.random.default_rng(0))
    rows = [row | {"patient": number} for number, row in enumerate(rows)]

    def prepare(name, **splits):
        files = {split: tiny.write_csv(folder / f"{name}-{split}.csv", part) for split, part in splits.items()}
        return api.prepare(split=files, features=folder / "features", out=folder / name).path

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finishing, "write_report", lambda path, *_: path.touch())
        data = prepare("own", train=rows[:600], val=rows[:400] + rows[600:750])
        api.train(data, folder / "run", **leaks.SETTINGS | {"epochs": 12})
    shutil.rmtree(data)
    return folder / "run", rows, prepare


def assert_honest(metrics, run, usable, note):
    assert note in " ".join(metrics["calibration_notes"]) and metrics["risk"]["lowest"] > 0.4
    assert Predictor(run, "cpu").trained.fitted.risk.questions == usable


def test_rows_of_val_that_are_in_train_are_left_out_and_counted(toy):
    metrics = json.loads((toy[0] / "metrics.json").read_text())
    assert metrics["splits"]["val"]["accuracy"] > 0.8
    assert_honest(metrics, toy[0], 150, "400 of val's questions were trained on")


def renamed(rows, folder):
    for row in rows:
        shutil.copy(folder / f"features/{row['image']}.npy", folder / f"features/again-{row['image']}.npy")
    return [{"image": f"again-{row['image']}", "question": "WHAT is it", "answer": row["answer"]} for row in rows]


def test_calibrate_leaves_out_training_rows_in_any_guise(toy, tmp_path):
    run, rows, prepare = toy
    repeats = renamed(rows[:150], run.parent)
    half = prepare("half", train=[row | {"patient": ""} for row in repeats + rows[750:]])
    assert_honest(api.calibrate(run, data=half, out=tmp_path / "a"), tmp_path / "a", 150, "150 of val's questions were")
    with pytest.raises(InputError, match="on all 150 of the questions"):
        api.calibrate(run, data=prepare("all", train=repeats), out=tmp_path / "b")


@pytest.mark.parametrize("by", ["picture", "patient"])
def test_new_questions_about_what_was_trained_on_test_no_risk(toy, tmp_path, by):
    run, rows, prepare = toy
    if by == "picture":
        related = [row | {"question": "What is it, then?", "patient": ""} for row in rows[:140]]
    else:
        related = [row | {"patient": number} for number, row in enumerate(rows[600:740])]
    enough, few = prepare(f"{by}-enough", train=related + rows[750:]), prepare(f"{by}-few", train=related + rows[890:])
    assert_honest(
        api.calibrate(run, data=enough, out=tmp_path / "a"), tmp_path / "a", 150, "140 of val's questions are"
    )
    assert_honest(api.calibrate(run, data=few, out=tmp_path / "b"), tmp_path / "b", 150, "Too few others exist")


def test_a_source_s_source_is_remembered_when_its_folders_are_gone(toy, tmp_path):
    run, rows, prepare = toy
    source = shutil.copytree(run, tmp_path / "source")
    api.train(prepare("middle", train=rows[600:700]), tmp_path / "middle", init_from=source, epochs=1, lr=0)
    shutil.rmtree(source)
    val = [row | {"patient": ""} for row in renamed(rows[:300], run.parent) + rows[750:]]
    data = prepare("last", train=rows[700:750], val=val)
    metrics = api.train(data, tmp_path / "last", init_from=tmp_path / "middle", epochs=1, lr=0).metrics
    assert_honest(metrics, tmp_path / "last", 150, "300 of val's questions were trained on")
    assert_honest(
        api.calibrate(tmp_path / "middle", data=data, out=tmp_path / "c"), tmp_path / "c", 150, "300 of val's"
    )


def test_a_val_that_is_too_small_is_named_with_its_cure(toy, tmp_path, capsys):
    run, rows, prepare = toy
    train.main(
        ["--data", str(prepare("twelve", train=rows[800:812])), "--init-from", str(run), "--out", str(tmp_path / "r")]
    )
    printed = "".join(capsys.readouterr())
    assert printed.count("Val is too small") == 1 and "Label a few hundred" in printed


@pytest.mark.parametrize("column", ["id", "image_id"])
def test_questions_without_pictures_are_known_whatever_their_ids(tmp_path, column):
    def prepare(name, numbers, shift):
        rows = [{column: n + shift, "question": f"what is w{n}?", "answer": "ab"[n % 2]} for n in numbers]
        return api.prepare(tiny.write_csv(tmp_path / f"{name}.csv", rows), no_images=True, out=tmp_path / name)

    api.train(prepare("own", range(100), 0), tmp_path / "r", **SHORT)
    metrics = api.calibrate(tmp_path / "r", data=prepare("shifted", range(160), 700), out=tmp_path / "new")
    assert "90 of val's questions were trained on" in metrics["calibration_notes"][0]


def test_pictures_are_known_whatever_the_precision_of_their_features(source, pictures, encoder, tmp_path):
    own = api.prepare(source, images=pictures, encoder=encoder, precision="bf16", out=tmp_path / "own")
    api.train(own, tmp_path / "r", **SHORT)
    again = api.prepare(
        source / "train.csv", images=pictures, encoder=encoder, precision="fp32", out=tmp_path / "again"
    )
    first, second = (open_data(Path(data)).store.content_hashes("train0.png") for data in (own, again))
    assert first[1] != second[1]
    with pytest.raises(InputError, match="on all 61 of the questions"):
        api.calibrate(tmp_path / "r", data=again, out=tmp_path / "new")


def test_any_model_s_answers_are_counted_by_patient(tmp_path):
    truths = [{"id": n, "image": f"{n}.jpg", "patient": n // 4, "question": "Why?", "answer": "so"} for n in range(80)]
    guesses = [{"id": n, "answer": "so", "confidence": 0.9} for n in range(80)]
    files = {
        "predictions": tiny.write_csv(tmp_path / "p.csv", guesses),
        "annotations": tiny.write_csv(tmp_path / "a.csv", truths),
    }
    api.calibrate(**files, out=tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text())["risk"]["pictures"] == 20


def with_noise(rows, folder, noise):
    """As when features are extracted again, or pictures are saved again."""
    random = np.random.default_rng(0)
    for row in rows:
        features = np.load(folder / f"features/{row['image']}.npy")
        np.save(folder / f"features/near-{row['image']}", features + noise * random.normal(size=features.shape))
    return [row | {"image": f"near-{row['image']}", "patient": ""} for row in rows]


def test_near_copies_of_trained_pictures_are_found_in_other_data(toy, tmp_path):
    run, rows, prepare = toy
    data = prepare("near", train=rows[700:750], val=with_noise(rows[:200], run.parent, 0.05) + rows[750:])
    for name, metrics in (
        ("calibrated", api.calibrate(run, data=data, out=tmp_path / "calibrated")),
        ("started", api.train(data, tmp_path / "started", init_from=run, epochs=1, lr=0).metrics),
    ):
        assert_honest(metrics, tmp_path / name, 150, "how closely they resemble")
        assert "200 of the 350 questions of val were trained on" in verdict(metrics)[0]


def test_a_cluster_is_trained_on_if_any_split_has_a_trained_part_of_it(toy, tmp_path):
    run, rows, prepare = toy
    visits = [row | {"patient": f"other {number}"} for number, row in enumerate(rows[:100])]
    later = [row | {"patient": f"other {number}"} for number, row in enumerate(rows[600:700])]
    metrics = api.calibrate(run, data=prepare("visits", train=visits, val=later + rows[750:]), out=tmp_path / "r")
    assert_honest(metrics, tmp_path / "r", 150, "100 of val's questions are about trained")


@pytest.mark.parametrize(("answers", "clusters"), [([80], 400), ([4], 80), ([80, 4], 80)])
def test_only_the_search_of_format_3_leaves_apart_the_look_alikes_that_the_answers_name(answers, clusters):
    random = np.random.default_rng(0)
    kinds = random.normal(size=(80, 1, 64))
    pictures = [Regions(str(n), kinds[n % 80] + 0.2 * random.normal(size=(1, 64))) for n in range(400)]
    questions = Questions.of(
        [Question(n, str(n), "what?", (f"{n % count} of {count}",)) for n in range(400) for count in answers]
    )
    for tight, wanted in ((False, clusters), (True, 80)):
        found = find_groups(questions, FeatureStore.in_memory(pictures, ""), tight=tight)
        assert len(set(found.apply(questions).group_names)) == wanted


def test_a_patient_s_whole_record_names_a_group(tmp_path):
    rows = [{"image": f"{n}.jpg", "question": "Why?", "answer": "so", "patient": {"id": n // 3}} for n in range(9)]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    assert "named subjects (3)" in " ".join(api.prepare(tmp_path / "q.json", no_images=True, out=tmp_path / "d").notes)


def test_a_run_says_when_likeness_was_not_looked_for(tmp_path):
    table = tiny.write_csv(
        tmp_path / "q.csv", leaks.write_source(tmp_path, leaks.Repeats("", 40, 1, 0.0), np.random.default_rng(0))
    )
    data = api.prepare(table, features=tmp_path / "features", near_copies=False, out=tmp_path / "d")
    assert "and not for new ones" in api.train(data, tmp_path / "r", **SHORT).metrics["calibration_notes"][-1]


def test_a_val_is_not_cut_from_a_split_without_answers(tmp_path):
    rows = [{"image": f"{n}.jpg", "question": "Why?"} for n in range(4)]
    (
        tiny.write_csv(tmp_path / "train.csv", [row | {"answer": "so"} for row in rows]),
        tiny.write_csv(tmp_path / "test.csv", rows),
    )
    with pytest.raises(InputError, match="--val-from test needs answers"):
        api.prepare(tmp_path, no_images=True, val_from="test", out=tmp_path / "d")


def test_a_look_alike_does_not_hide_that_val_is_too_small(toy, tmp_path):
    run, rows, prepare = toy
    data = prepare("dozen", train=with_noise(rows[:1], run.parent, 0.05) + rows[800:811])
    notes = " ".join(api.calibrate(run, data=data, out=tmp_path / "r")["calibration_notes"])
    assert "how closely they resemble" in notes and "Val is too small" in notes
