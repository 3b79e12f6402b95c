"""The GPU's step without a GPU: run in Triton's interpreter, and counted at the papers' size."""

import os
import signal

import pytest
import torch

import fastvqa_kernels as fk
from bench import paper_size
from fastvqa.engine import loop
from fastvqa.engine.checkpoint import Progress
from fastvqa.engine.step_choice import fastest_step
from fastvqa.utils.errors import Stopped
from fastvqa.utils.files import read_tensors
from tests.kernels.dry_run import dry_run
from tests.support import tiny
from tests.support.stepping import build, traced_step

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def data(source, tmp_path_factory):
    """Four training questions, since the interpreter takes a second for each."""
    folder = tmp_path_factory.mktemp("few")
    for split, questions in (("train", 4), ("val", 2)):
        lines = (source / f"{split}.csv").read_text().splitlines(keepends=True)
        (folder / f"{split}.csv").write_text("".join(lines[: 1 + questions]))
    tiny.prepare(folder, "--features", source / "features", "--out", folder / "data")
    return folder / "data"


def weights_and_losses(run):
    tensors, notes = read_tensors(run / "model.safetensors")
    return tensors, [epoch["loss"] for epoch in notes["fitted"]["history"]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["baseline", "focal", "adavqa", "rmlvqa", "glen --members 2 --no-factorise"])
def test_a_run_follows_the_reference_and_resumes_to_the_same_weights(data, tmp_path, monkeypatch, method):
    flags = ["--method", *method.split(), "--epochs", 3, "--max-words", 2, "--min-word-groups", 1, "--device", DEVICE]
    monkeypatch.setenv("FASTVQA_BACKEND", "reference")
    tiny.train(data, tmp_path / "reference", *flags)
    monkeypatch.setenv("FASTVQA_BACKEND", "triton")
    metrics = tiny.train(data, tmp_path / "whole", *flags)
    assert (metrics["backend"], metrics["step"]) == ("triton", "captured" if DEVICE == "cuda" else "tuned")
    weights, losses = weights_and_losses(tmp_path / "whole")
    assert losses == pytest.approx(weights_and_losses(tmp_path / "reference")[1], rel=1e-3)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(loop.tqdm, "update", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        tiny.train(data, tmp_path / "stopped", *flags)
    tiny.train(data, tmp_path / "stopped", *flags, "--resume")
    torch.testing.assert_close(weights_and_losses(tmp_path / "stopped"), (weights, losses), rtol=0, atol=0)


def test_a_paper_size_step_has_at_most_130_launches():
    trace = traced_step(
        *paper_size.build(paper_size.synthetic_texts(), 513, torch.device("cpu"), torch.bfloat16), torch.bfloat16
    )
    assert len(trace.operations) <= 130 and not trace.host and not trace.unaligned, trace


@pytest.mark.parametrize(
    "given",
    [
        *({"method": name} for name in ("baseline", "focal", "adavqa", "glen")),
        {"bias_head": False, "supcon": "printed"},
        {"method": "glen", "member": "rmlvqa", "weighting": "kl", "accumulate": 2},
        {"preset": "small", "accumulate": 2},
    ],
    ids=str,
)
def test_no_step_waits_for_the_device_or_copies_from_the_host(given):
    trace = traced_step(*build(dtype=torch.float16, **given), torch.float16)
    assert trace.launches and not trace.host, trace


def test_the_loop_leaves_the_device_alone_within_an_epoch(monkeypatch):
    class Enough(Exception):
        pass

    def count_a_step(*_):
        host_calls.append(len(trace.host))
        if len(host_calls) == sampler.steps_per_epoch:
            raise Enough

    (model, sampler), host_calls = build(method="baseline", batch_size=1, questions=60), []
    monkeypatch.setattr(loop.tqdm, "update", count_a_step)
    with dry_run() as trace, pytest.raises(Enough):
        assert fk.backend_for(model.counts) == "triton"
        loop.train(fastest_step(model, sampler, torch.float32, None), Progress(), None, 1e9, None, None)
    assert len(set(host_calls)) == 1, trace.host
