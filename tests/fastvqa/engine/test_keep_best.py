"""`--keep best` and `--keep last`."""

from itertools import compress

import numpy as np
import pytest
import torch

from fastvqa.engine.checkpoint import Checkpointer
from fastvqa.engine.plugins import resolve
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs import training
from fastvqa.utils.files import read_tensors
from tests.support import tiny

CONSTANT = ["--method", "baseline", "--schedule", "constant", "--warmup", 0]


def weights(run):
    return {name: t for name, t in read_tensors(run / "model.safetensors")[0].items() if name.startswith("model.")}


def script_val(monkeypatch, *accuracies):
    """Val gives these accuracies in turn, and None stops the run. Returns the questions that val is asked about."""
    remaining, asked = iter(accuracies), set()

    def scores(training, collator):
        asked.update(collator.questions)
        if (value := next(remaining)) is None:
            raise KeyboardInterrupt
        return np.full(len(collator.questions), value)

    monkeypatch.setattr(training._Training, "_scores", scores)
    return asked


def test_the_best_epoch_is_kept_across_a_stop(data, tmp_path, monkeypatch):
    assert tiny.train(data, tmp_path / "three", *CONSTANT, "--keep", "last", "--epochs", 3)["kept_epoch"] == 3
    asked = script_val(monkeypatch, 0.9, 0.2, 0.9, 0.5, None, 0.6)
    # The script needs the fourth epoch's checkpoint, which would be skipped if the third's were still being written.
    save = Checkpointer.save
    monkeypatch.setattr(Checkpointer, "save", lambda self, progress, wait: save(self, progress, wait=True))
    with pytest.raises(KeyboardInterrupt):
        tiny.train(data, tmp_path / "five", *CONSTANT, "--epochs", 5)
    assert tiny.train(data, tmp_path / "five", *CONSTANT, "--epochs", 5, "--resume")["kept_epoch"] == 3
    torch.testing.assert_close(weights(tmp_path / "five"), weights(tmp_path / "three"), rtol=0, atol=0)
    # The other pictures test the thresholds of risk, which holds only if they chose nothing.
    val = open_data(data).split("val")
    assert asked == set(compress(val, selection_mask(val)))


def test_the_paper_preset_keeps_the_last_epoch():
    assert [resolve({"preset": preset}, 10).keep for preset in ("paper", "small")] == ["last", "best"]
