"""Arrays of features that users bring: their axes, their boxes and their limit of size."""

import numpy as np
import pytest
import torch

from fastvqa.data.regions import to_stored_arrays
from fastvqa.ingest.feature_arrays import read_regions
from fastvqa.utils.errors import InputError


@pytest.mark.parametrize("suffix", [".npy", ".pth"])
@pytest.mark.parametrize(
    ("shape", "regions"),
    [
        ((512, 7, 7), (49, 512)),
        ((7, 7, 512), (49, 512)),
        ((1, 2048, 1, 1), (1, 2048)),
        ((1, 36, 2048), (36, 2048)),
        ((2048,), (1, 2048)),
        ((8, 14, 14), None),
        ((14, 14, 8), None),
        ((2048, 49), None),
        ((2, 512, 7, 7), None),
    ],
)
def test_an_array_s_axes_are_known_or_refused(tmp_path, suffix, shape, regions):
    path = tmp_path / f"a{suffix}"
    np.save(path, np.ones(shape)) if suffix == ".npy" else torch.save(torch.ones(shape, dtype=torch.bfloat16), path)
    if regions:
        assert read_regions(path, "a").features.shape == regions
    else:
        with pytest.raises(InputError, match="cannot be told"):
            read_regions(path, "a")


def test_a_grid_s_cells_keep_their_values_and_places(tmp_path):
    grid = torch.arange(48.0).reshape(1, 8, 2, 3)
    torch.save(grid, tmp_path / "a.pth")
    features, boxes = to_stored_arrays(read_regions(tmp_path / "a.pth", "a"), "", None)
    assert features[4].tolist() == grid[0, :, 1, 1].tolist() and boxes[4] == pytest.approx([1 / 3, 0.5, 2 / 3, 1])


def test_packed_features_past_the_limit_are_refused(tmp_path):
    torch.save(torch.zeros(1).expand(10**6, 10**6), tmp_path / "a.pth")
    with pytest.raises(InputError, match="past the limit"):
        read_regions(tmp_path / "a.pth", "a")


def test_files_with_one_header_keep_their_own_values_and_a_short_one_is_refused(tmp_path):
    arrays = np.random.default_rng(0).normal(size=(2, 3, 5))
    for order in "CF":
        for array in arrays:
            np.save(tmp_path / "a.npy", np.asarray(array, order=order))
            assert np.array_equal(read_regions(tmp_path / "a.npy", "a").features, array)
    np.save(tmp_path / "b.npy", arrays[0])
    (tmp_path / "b.npy").write_bytes((tmp_path / "b.npy").read_bytes()[:-8])
    with pytest.raises(InputError, match="not a whole"):
        read_regions(tmp_path / "b.npy", "b")
