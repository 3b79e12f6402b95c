"""Whole runs against their recorded loss curves and answers, so that no change alters training unnoticed."""

import pytest

from fastvqa import api
from fastvqa.utils.files import read_tensors
from tests.support import golden

# Processors round differently, and a few steps of training keep those differences below this.
TOLERANCE = 2e-3
LR = 0.01
SETTINGS = {"width": 16, "word_width": 8, "epochs": 3, "batch_size": 16, "lr": LR, "precision": "fp32", "keep": "last"}
RUNS = {
    "rmlvqa": {"method": "rmlvqa"},
    "glen": {"method": "glen", "rank": 0},
    "baseline": {"method": "baseline"},
    "adavqa": {"method": "adavqa", "preset": "paper"},
}


def outcome(data, folder, **settings):
    """Train a run, and return its loss in each epoch and its answers to the test split."""
    api.train(data, folder / "run", device="cpu", **SETTINGS | settings)
    rows = api.predict(folder / "run", split="test", out=folder / "answers.csv", device="cpu")
    _, progress = read_tensors(folder / "run" / "checkpoint.safetensors")
    return {
        "losses": [epoch["loss"] for epoch in progress["history"]],
        "answers": [row["answer"] for row in rows],
        "confidences": [row["confidence"] for row in rows],
    }


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_pinned_losses_and_answers(data, tmp_path, name):
    pinned = golden("pinned_runs")[name]
    found = outcome(data, tmp_path, **RUNS[name])
    assert found["losses"] == pytest.approx(pinned["losses"], rel=TOLERANCE)
    assert found["answers"] == pinned["answers"]
    assert found["confidences"] == pytest.approx(pinned["confidences"], abs=TOLERANCE)


def test_a_slightly_other_learning_rate_leaves_the_pinned_curve(data, tmp_path):
    found = outcome(data, tmp_path, method="rmlvqa", lr=LR * 1.1)
    assert found["losses"] != pytest.approx(golden("pinned_runs")["rmlvqa"]["losses"], rel=TOLERANCE)
