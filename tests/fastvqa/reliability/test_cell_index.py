"""The approximate index finds what the search of all pairs finds."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.cluster.hierarchy import linkage

from bench import clusters
from fastvqa import api
from fastvqa.reliability.leakage import cell_index, grouping, near_copies
from fastvqa.reliability.leakage.cell_index import CellIndex
from fastvqa.reliability.leakage.spanning_tree import probed_spanning_tree
from tests.support import shared, tiny

IMAGES = 4000


@pytest.fixture(scope="module", params=clusters.KINDS)
def planted(request):
    features, subjects = clusters.planted_features(request.param, IMAGES)
    questions, store = clusters.as_data(features, subjects)
    return questions, store, subjects, clusters.groups_of(questions, store, approximate=False)


def test_the_index_finds_the_planted_copies_and_clips_that_all_pairs_show(planted):
    questions, store, subjects, exact = planted
    with clusters.index_scaled_to(IMAGES):
        found = clusters.groups_of(questions, store, approximate=True)
    merges = clusters.agreement(exact, found)
    assert merges.exact > 400 and merges.missed == 0 and merges.extra <= 4
    for clip in np.flatnonzero(np.bincount(subjects) >= 5):
        assert len(set(found[subjects == clip])) == 1


@pytest.mark.slow
def test_the_index_finds_what_all_pairs_show_among_real_scans():
    def thumbnail(image):
        return np.asarray(image.resize((16, 16)), float).ravel()

    features = []
    for number, path in enumerate(sorted(shared("data/vqa-med-2019/images").rglob("*.jpg"))[:2000]):
        with Image.open(path) as file:
            file.draft("L", (64, 64))
            image = file.convert("L").resize((100, 100))
        features.append(thumbnail(image))
        if number % 10 == 0:
            features.append(thumbnail(image.crop((1, 0, 100, 99))))
    questions, store = clusters.as_data(np.stack(features), np.arange(len(features)))
    with clusters.index_scaled_to(len(features)):
        exact, found = (clusters.groups_of(questions, store, approximate) for approximate in (False, True))
    merges = clusters.agreement(exact, found)
    assert merges.exact > 100 and merges.missed == 0 and merges.extra <= 2


def test_the_comparison_notices_an_index_that_probes_too_little(planted, monkeypatch):
    questions, store, _, exact = planted
    for name, value in {"MAX_EXACT_PAIRS": 1, "_MIN_COMPARED": 1, "_MIN_PROBES": 1, "_CELL_SIZE": 40}.items():
        monkeypatch.setattr(cell_index, name, value)
    assert clusters.agreement(exact, clusters.groups_of(questions, store, approximate=True)).missed > 0


def test_the_index_finds_the_images_that_resemble_trained_ones(planted):
    _, store, _, _ = planted
    with clusters.index_scaled_to(IMAGES):
        found, exact = (clusters.resembling(store, approximate) for approximate in (True, False))
    assert exact.sum() > 100 and found.tolist() == exact.tolist()


def test_the_number_of_threads_changes_nothing(planted):
    questions, store, _, _ = planted
    before = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with clusters.index_scaled_to(IMAGES):
                results.append(clusters.groups_of(questions, store, approximate=True).tolist())
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1]


def test_with_every_cell_probed_the_tree_is_exact():
    points = clusters.planted_features("structured", 1000)[0]
    points[:200] = points[0]
    tensor = torch.from_numpy(points).float()
    tree = probed_spanning_tree(CellIndex(tensor).search_own_points())
    np.testing.assert_allclose(tree.lengths, linkage(points, "single")[:, 2], atol=1e-2)


def test_sets_that_no_probe_leaves_are_joined_too():
    random = np.random.default_rng(0)
    points = (
        torch.from_numpy(10 * random.normal(size=(4, 1, 32)) + random.normal(size=(4, 500, 32))).float().flatten(0, 1)
    )
    with clusters.index_scaled_to(len(points)):
        probes = CellIndex(points).search_own_points()
    assert (probes.nearest // 500 == np.arange(2000)[:, None] // 500).all()
    exact = linkage(points.numpy(), "single")[:, 2]
    np.testing.assert_allclose(probed_spanning_tree(probes).lengths, exact, rtol=0.05)


def test_only_prepare_uses_the_index_and_only_for_many_images(tmp_path, monkeypatch):
    features, subjects = clusters.planted_features("structured", 600)
    (tmp_path / "features").mkdir()
    for row, vector in enumerate(features):
        np.save(tmp_path / "features" / f"{row}.npy", vector)
    rows = [{"image": f"{row}.npy", "question": "What?", "answer": subject % 7} for row, subject in enumerate(subjects)]
    table = tiny.write_csv(tmp_path / "q.csv", rows)
    indexed = []
    monkeypatch.setattr(grouping, "CellIndex", lambda points: indexed.append(len(points)) or CellIndex(points))
    api.prepare(table, features=tmp_path / "features", out=tmp_path / "few")
    assert not indexed
    with clusters.index_scaled_to(600):
        api.prepare(table, features=tmp_path / "features", out=tmp_path / "many")
        grouping.find_groups(*clusters.as_data(features, subjects))  # as for data of an earlier release
    assert indexed == [600]


def test_distinct_rows_are_torch_s():
    points = torch.randint(-2, 3, (300, 4), generator=torch.Generator().manual_seed(0)) * torch.tensor(
        [0.5, -3, 1e-9, 7]
    )
    assert torch.equal(near_copies._distinct_rows(points), points.unique(dim=0))


@pytest.mark.parametrize("count", [20, 300, 3000])
def test_the_bound_on_the_local_scale_holds(count):
    points = torch.from_numpy(clusters.planted_features("structured", 4000)[0]).float()
    reference = near_copies._Reference(points[:count])
    assert (reference.local_scale_bound(points) >= reference.local_scale(points)).all()
