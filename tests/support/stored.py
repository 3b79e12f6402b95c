"""Checks on what runs and exports store."""

import hashlib
import json

import pytest
import torch

from fastvqa.ingest.prepared import open_data
from fastvqa.utils.files import read_tensors
from tests.support import RELEASED_FOLDERS

FORMATS = sorted(path.parent for path in RELEASED_FOLDERS.glob("*/rmlvqa"))


def assert_same_figures(found, wanted, error):
    assert found["splits"].keys() == wanted["splits"].keys() and found["steps"] == wanted["steps"]
    for name, split in wanted["splits"].items():
        for figure in ("questions", "accuracy", "oc", "fitted"):
            assert found["splits"][name][figure] == pytest.approx(split[figure], abs=error)


def files_that_hold(folder, *texts):
    files = {path: path.read_bytes().lower() for path in folder.rglob("*") if path.is_file()}
    return [
        path.name for path, content in files.items() if any(str(text).lower().encode() in content for text in texts)
    ]


def assert_close_runs(first, second, error):
    (a, a_notes), (b, b_notes) = (read_tensors(run / "model.safetensors") for run in (first, second))
    losses = [[epoch["loss"] for epoch in notes["fitted"]["history"]] for notes in (a_notes, b_notes)]
    assert losses[0] == pytest.approx(losses[1], rel=error)
    trained = [name for name in a if "backbone" in name]
    torch.testing.assert_close([a[name] for name in trained], [b[name] for name in trained], atol=10 * error, rtol=0)


def with_question_lines(data):
    """Rewrite prepared data's questions as formats 1 to 4 stored them, and return the manifest that says so."""
    manifest = json.loads((data / "data.json").read_text())
    prepared = open_data(data)
    for name, split in manifest["splits"].items():
        content = "".join(json.dumps(question) + "\n" for question in prepared.split(name)).encode()
        (data / f"{name}.split.jsonl").write_bytes(content)
        (data / split.pop("file")).unlink()
        split["sha256"] = hashlib.sha256(content).hexdigest()
    return manifest
