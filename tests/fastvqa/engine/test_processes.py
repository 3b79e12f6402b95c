"""Two processes under torchrun, and the compiled step, against one eager process."""

import json

import pytest
import torch

from fastvqa import evaluate
from tests.support import TORCHRUN, python, tiny
from tests.support.stored import assert_close_runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flags",
    [
        "--method rmlvqa",
        "--method glen --member rmlvqa --radii 0.5 2 --accumulate 2 --rank 4",
        "--method baseline --backbone pythia --accumulate 2",
    ],
)
def test_two_processes_train_and_score_as_one(data, tmp_path, capsys, flags):
    flags = [
        *flags.split(),
        *tiny.usable(tiny.STEADY, flags.split()),
        "--batch-size",
        "15",
        "--device",
        "cpu",
    ]  # the last batch has one question
    python(*TORCHRUN, "fastvqa.train", "--data", data, "--out", tmp_path / "two", *tiny.SMALL, *flags)
    tiny.train(data, tmp_path / "one", *flags)
    assert_close_runs(tmp_path / "one", tmp_path / "two", 1e-5)
    alone = tiny.printed_json(evaluate, capsys, tmp_path / "two", "--device", "cpu")
    assert alone == json.loads((tmp_path / "two/metrics.json").read_text())


def test_the_compiled_step_trains_as_the_eager_one_and_compiles_once(data, tmp_path):
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert tiny.train(data, tmp_path / "compiled", "--compile", *tiny.STEADY)["step"] == "tuned"
    tiny.train(data, tmp_path / "eager", *tiny.STEADY)
    assert_close_runs(tmp_path / "compiled", tmp_path / "eager", 1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", ["--method rmlvqa", "--method glen", "--method glen --member rmlvqa --accumulate 2"])
@pytest.mark.parametrize("resident", [True, False])
def test_the_cuda_graph_trains_as_the_cpu_does(data, tmp_path, monkeypatch, flags, resident):
    if not resident:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    flags = [*flags.split(), *tiny.usable(tiny.STEADY, flags.split())]
    assert tiny.train(data, tmp_path / "cuda", *flags, "--device", "cuda")["step"] == "captured"
    tiny.train(data, tmp_path / "cpu", *flags)
    assert_close_runs(tmp_path / "cuda", tmp_path / "cpu", 1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_cuda_graph_passes_its_check_in_half_precision_with_dropout(data, tmp_path, precision):
    assert tiny.train(data, tmp_path / "r", "--device", "cuda", "--precision", precision)["step"] == "captured"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_replay_their_graphs_and_train_as_one(data, tmp_path):
    flags = [*tiny.STEADY, "--device", "cuda"]
    python(*TORCHRUN, "fastvqa.train", "--data", data, "--out", tmp_path / "two", *tiny.SMALL, *flags)
    assert json.loads((tmp_path / "two/metrics.json").read_text())["step"] == "captured"
    tiny.train(data, tmp_path / "one", *flags)
    assert_close_runs(tmp_path / "one", tmp_path / "two", 1e-3)
