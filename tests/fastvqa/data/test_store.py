"""The feature store's means, its index, and the journal from which a stopped writer goes on."""

import pickle

import numpy as np
import pytest
import torch

from fastvqa import InputError
from fastvqa.data import store_writer
from fastvqa.data.image_index import ImageIndex
from fastvqa.data.regions import Regions, to_stored_arrays
from fastvqa.data.store import FEATURES, INDEX, MEANS, FeatureStore
from fastvqa.data.store_writer import JOURNAL, StoreWriter

RANDOM = np.random.default_rng(0)
IMAGES = [Regions(f"é{n}", RANDOM.normal(size=(count, 8))) for n, count in enumerate([3, 1, 5, 2, 1, 4])]


def write(folder, images=IMAGES):
    folder.mkdir(exist_ok=True)
    with StoreWriter(folder) as writer:
        for image in images:
            if image.key not in writer.entries:
                writer.add(image, "test")
    return FeatureStore.open(folder)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_means_are_the_same_whether_stored_or_computed(tmp_path):
    stored = write(tmp_path)
    without_means = FeatureStore.open(tmp_path, index=ImageIndex.of(list(stored.entries)))
    rows = [5, 0, 1, 2, 2, 4]
    expected = np.stack([IMAGES[row].features.astype("f2").astype("f4").mean(0) for row in rows])
    np.testing.assert_allclose(stored.means(rows), expected, atol=1e-6)
    for other in (without_means, FeatureStore.in_memory(IMAGES, "test"), pickle.loads(pickle.dumps(stored))):
        assert np.array_equal(other.means(rows), stored.means(rows))


def test_stored_means_need_no_features(tmp_path):
    store = write(tmp_path)
    (tmp_path / FEATURES).unlink()
    assert store.means([0, 2, 3, 5]).shape == (4, 8)


def test_a_changed_mean_is_noticed(tmp_path):
    store = write(tmp_path)
    content = bytearray((tmp_path / MEANS).read_bytes())
    content[40] ^= 1
    (tmp_path / MEANS).write_bytes(content)
    with pytest.raises(InputError, match=f"{MEANS} is damaged at image é2"):
        store.means([0, 2])


@pytest.mark.parametrize("cut", [FEATURES, "boxes.f32", MEANS, JOURNAL, None])
def test_a_writer_goes_on_after_any_file_was_cut_short(tmp_path, monkeypatch, cut):
    monkeypatch.setattr(store_writer, "_JOURNAL_SECONDS", 0)
    write(tmp_path / "whole")
    folder = tmp_path / "stopped"
    write(folder, IMAGES[:1])
    with pytest.raises(KeyboardInterrupt), StoreWriter(folder) as writer:
        for image in IMAGES[1:4]:
            writer.add(image, "test")
        raise KeyboardInterrupt
    assert not (folder / INDEX).exists()
    if cut:
        (folder / cut).write_bytes((folder / cut).read_bytes()[:-3])
    with StoreWriter(folder) as writer:
        assert len(writer.entries) == (3 if cut else 4)
    write(folder)
    assert files_of(folder) == files_of(tmp_path / "whole")


@pytest.mark.parametrize("damaged", [FEATURES, "boxes.f32", MEANS, JOURNAL])
def test_a_writer_writes_again_what_a_power_cut_left_as_zeros(tmp_path, monkeypatch, damaged):
    monkeypatch.setattr(store_writer, "_JOURNAL_SECONDS", 0)
    write(tmp_path / "whole")
    folder = tmp_path / "stopped"
    folder.mkdir()
    with pytest.raises(KeyboardInterrupt), StoreWriter(folder) as writer:
        for image in IMAGES[:4]:
            writer.add(image, "test")
        raise KeyboardInterrupt
    content = bytearray((folder / damaged).read_bytes())
    content[-12:-2] = bytes(10)
    (folder / damaged).write_bytes(content)
    with StoreWriter(folder) as writer:
        assert len(writer.entries) == 3
        for image in IMAGES[3:]:
            writer.add(image, "test")
    assert files_of(folder) == files_of(tmp_path / "whole")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
def test_large_features_are_checked_and_rounded_as_numpy_would(dtype):
    features = (RANDOM.normal(size=(64, 128)) * np.logspace(-9, 4, 128)).astype(dtype)
    features.flags.writeable = False
    assert to_stored_arrays(Regions("a", features.T), "", None)[0].tobytes() == features.T.astype("<f2").tobytes()
    for bad in (torch.nan, -torch.inf):
        features = features.copy()
        features[40, 7] = bad
        with pytest.raises(InputError, match="NaN or infinity"):
            to_stored_arrays(Regions("a", features), "", None)
