"""Clips of frames that no group column names are found, whatever their size and their share of the data."""

import json

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import linkage

from bench import clips
from fastvqa import InputError, Predictor, api
from fastvqa.data.groups import group_indices
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.runs import finishing
from tests.support.stored import with_question_lines

SHORT = clips.SETTINGS | {"epochs": 1, "width": 16}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(finishing, "write_report", lambda path, *_: path.touch())


def clusters_of(points, answers=None, texts=None):
    """Each point's cluster, numbered in the order in which they appear."""
    store = FeatureStore.in_memory([Regions(str(n), point[None]) for n, point in enumerate(points)], "")
    questions = Questions.of(
        [
            Question(n, str(n), "what?" if texts is None else texts[n], () if answers is None else (str(answers[n]),))
            for n in range(len(points))
        ]
    )
    return group_indices(find_groups(questions, store).apply(questions))


def frames_of(sizes, noise=0.3):
    random = np.random.default_rng(0)
    subjects = np.repeat(np.arange(len(sizes)), sizes)
    return random.normal(size=(len(sizes), 64))[subjects] + noise * random.normal(size=(len(subjects), 64)), subjects


@pytest.mark.parametrize("sizes", [[1] * 300, [40] * 6, [2, 30, 1, 1, 100] * 3], ids=["singles", "clips", "mixed"])
def test_the_spanning_tree_is_scipy_s(sizes):
    from fastvqa.reliability.leakage.spanning_tree import spanning_tree

    points = frames_of(sizes)[0]
    points[1] = points[0]
    tree = spanning_tree(torch.from_numpy(points).float())
    np.testing.assert_allclose(tree.lengths, linkage(points, "single")[:, 2], atol=1e-3)


@pytest.mark.parametrize("singles", [0, 150])
@pytest.mark.parametrize("sizes", [[5] * 8, [20] * 40, [100] * 2, [100] * 12, [5, 10, 20, 50, 100]], ids=str)
def test_each_clip_is_one_cluster(sizes, singles):
    points, subjects = frames_of(sizes + [1] * singles)
    assert clusters_of(points, subjects % 4).tolist() == subjects.tolist()


def test_one_clip_may_be_most_of_the_data():
    points, subjects = frames_of([300] + [1] * 20)
    assert clusters_of(points, subjects % 4).tolist() == subjects.tolist()


def test_a_clip_whose_scene_and_answer_drift_is_one_cluster():
    random = np.random.default_rng(0)
    points = random.normal(size=(5, 1, 64)) + 0.15 * random.normal(size=(5, 100, 64)).cumsum(1)
    found = clusters_of(points.reshape(500, 64), np.arange(500) // 25 % 3)
    assert found.tolist() == (np.arange(500) // 100).tolist()


def test_outliers_do_not_make_one_subject_of_the_rest():
    points, _ = frames_of([1] * 400)
    points[:3] *= 30
    assert clusters_of(points).max() > 390
    points[3:20] *= 30
    assert clusters_of(points, points[:, 0] > 0).max() > 390


@pytest.mark.parametrize("evidence", ["answers", "questions"])
def test_a_large_kind_of_image_is_no_subject_if_its_labels_show_that(evidence):
    points, kinds = frames_of([150] * 3)
    assert clusters_of(points, kinds).max() == 2
    if evidence == "answers":
        assert clusters_of(points, np.arange(450) % 7).max() > 440
    else:
        assert clusters_of(points, kinds, [f"what is w{n}?" for n in range(450)]).max() > 440


def test_sets_that_may_be_classes_are_taken_for_subjects_and_that_is_said(tmp_path):
    random = np.random.default_rng(0)
    subjects = clips.synthetic_subjects(30, 5, random)
    subjects = [subject._replace(asked=[("Which product?", str(n))]) for n, subject in enumerate(subjects)]
    data = clips.prepare_subjects(subjects, tmp_path / "data", random)
    train, val = open_data(data).train_and_val(0.2)
    assert not {q.answers for q in train} & {q.answers for q in val}
    notes = " ".join(api.train(data, tmp_path / "run", **SHORT).metrics["calibration_notes"])
    assert "taken for subjects" in notes and "--no-near-copies" in notes


def classes_of(count, random):
    subjects = clips.synthetic_subjects(count, 40, random)
    return [subject._replace(asked=[("Which product?", str(n))]) for n, subject in enumerate(subjects)]


@pytest.mark.parametrize("count", [2, 3])
def test_too_few_sets_to_train_on_are_refused_with_the_cure_for_classes(tmp_path, count):
    random = np.random.default_rng(0)
    data = clips.prepare_subjects(classes_of(count, random), tmp_path / "data", random)
    with pytest.raises(InputError, match=r"taken for subjects.*--no-near-copies"):
        api.train(data, tmp_path / "run", **SHORT)


def test_classes_with_a_val_of_their_own_are_all_learnt_and_promise_nothing(tmp_path):
    random = np.random.default_rng(0)
    features = clips.prepare_subjects(classes_of(3, random), tmp_path / "all", random)
    header, *rows = (tmp_path / "all.csv").read_text().splitlines()
    for name, lines in {"train": rows[::2], "val": rows[1::2]}.items():
        (tmp_path / f"{name}.csv").write_text("\n".join([header, *lines]))
    splits = {name: tmp_path / f"{name}.csv" for name in ("train", "val")}
    api.train(api.prepare(split=splits, features=features, out=tmp_path / "data"), tmp_path / "run", **SHORT)
    trained = Predictor(tmp_path / "run", "cpu").trained
    assert sorted(trained.vocabulary.answers) == ["0", "1", "2"]
    assert trained.guarantee(0.5).threshold is None


@pytest.mark.parametrize(("count", "frames"), [(6, 40), (40, 20)])
def test_further_frames_of_trained_clips_calibrate_nothing(tmp_path, count, frames):
    random = np.random.default_rng(0)
    subjects = clips.synthetic_subjects(count, frames + 1, random)
    own = clips.prepare_subjects([s._replace(frames=s.frames[1:]) for s in subjects], tmp_path / "own", random)
    api.train(own, tmp_path / "run", **SHORT)
    later = [s._replace(frames=s.frames[:1]) for s in subjects] + clips.synthetic_subjects(60, 1, random)
    data = clips.prepare_subjects(later, tmp_path / "later", random)
    metrics = api.calibrate(tmp_path / "run", data=data, out=tmp_path / "new")
    assert metrics["splits"]["train"]["related_to_training"] == count - round(count / 10)


def test_calibrate_counts_a_clip_as_one_observation(tmp_path):
    random = np.random.default_rng(0)
    own = clips.prepare_subjects(clips.synthetic_subjects(100, 1, random), tmp_path / "own", random)
    api.train(own, tmp_path / "run", **SHORT)
    data = clips.prepare_subjects(clips.synthetic_subjects(12, 20, random), tmp_path / "clips", random)
    api.calibrate(tmp_path / "run", data=data, out=tmp_path / "new")
    assert Predictor(tmp_path / "new", "cpu").trained.fitted.risk.pictures == 12


def test_data_of_format_3_gets_its_tight_groups_and_a_stored_run_keeps_its_val(tmp_path):
    random = np.random.default_rng(0)
    clips.prepare_subjects(clips.synthetic_subjects(10, 20, random), tmp_path / "data", random)
    old = api.prepare(tmp_path / "data.csv", features=tmp_path / "data", near_copies=False, out=tmp_path / "old").path
    manifest = with_question_lines(old) | {"format": 3, "near_copies": True}
    manifest.pop("tight_groups", None)
    (old / "data.json").write_text(json.dumps(manifest))
    assert open_data(old).train_and_val(0.1) == open_data(tmp_path / "data").train_and_val(0.1)
    assert group_indices(open_data(old).train_and_val(0.1, rule=1)[1]).max() == 19


@pytest.mark.slow
def test_clips_do_not_break_the_guarantee():
    assert not clips.one_draw(clips.synthetic_subjects, 20, 150, seed=0)[:, 0].any()
