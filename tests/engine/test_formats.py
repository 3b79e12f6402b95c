"""What a release wrote must always open. formats/N holds synthetic folders of format N: never remake them."""

import json
import shutil
from pathlib import Path

import pytest

from fastvqa import evaluate

from . import tiny

FORMATS = sorted((Path(__file__).parent / "formats").iterdir())


def assert_same_figures(found, wanted, error):
    assert found["splits"].keys() == wanted["splits"].keys() and found["steps"] == wanted["steps"]
    for name, split in wanted["splits"].items():
        for figure in ("questions", "accuracy", "oc", "fitted"):
            assert found["splits"][name][figure] == pytest.approx(split[figure], abs=error)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
@pytest.mark.parametrize("run", ["rmlvqa", "glen"])
def test_a_finished_run_gives_its_figures(folder, run, capsys):
    found = tiny.printed_json(evaluate, capsys, folder / run, "--data", folder / "data", "--device", "cpu")
    assert_same_figures(found, json.loads((folder / run / "metrics.json").read_text()), 1e-4)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stopped_run_goes_on_to_the_same_end(folder, tmp_path):
    found = tiny.train(folder / "data", shutil.copytree(folder / "stopped", tmp_path / "r"), "--resume")
    assert_same_figures(found, json.loads((folder / "rmlvqa/metrics.json").read_text()), 1e-2)
