"""Training on a pretend GPU, beside the same run on the CPU, and the faults that the pretence must catch."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tqdm

import fastvqa_kernels as fk
from fastvqa import InputError, evaluate
from tests.support import tiny
from tests.support.stored import assert_close_runs

pytest.importorskip("triton")
from tests.support.pretend_device import MEMORY, DeviceFault, PretendDevice, assert_close_figures

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU"),
    pytest.mark.usefixtures("no_network", "transformers_looks_for_a_gpu_afresh"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"),
]
CUDA = "--device", "cuda"
METHODS = ["rmlvqa", "baseline", "glen --members 2 --rank 2"]


def train_on_both(data, folder, flags, **device):
    """Checks that the device trains as the CPU does, and returns its metrics."""
    flags = [*flags, *tiny.usable(tiny.STEADY, flags)]
    tiny.train(data, folder / "host", *flags)
    with PretendDevice(**device):
        metrics = tiny.train(data, folder / "device", *flags, *CUDA)
    assert_close_runs(folder / "device", folder / "host", 1e-3)
    assert metrics["backend"] == "triton"
    return metrics


@pytest.mark.parametrize("free_bytes", [MEMORY, 0], ids=["resident", "streamed"])
@pytest.mark.parametrize("method", METHODS)
def test_training_follows_the_cpu(data, tmp_path, method, free_bytes):
    assert train_on_both(data, tmp_path, ["--method", *method.split()], free_bytes=free_bytes)["step"] == "captured"


@pytest.mark.parametrize(
    ("flags", "step"),
    [("--no-compile", "tuned"), ("--method glen --member rmlvqa --members 2 --rank 2 --accumulate 2", "captured")],
)
def test_other_steps_follow_the_cpu(data, tmp_path, flags, step):
    assert train_on_both(data, tmp_path, flags.split())["step"] == step


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rmlvqa --precision fp16", METHODS[2]])  # the C++ kernels have no float16
def test_the_interpreted_kernels_are_given_only_the_devices_tensors(source, tmp_path, method):
    for split in ("train", "val"):
        lines = (source / f"{split}.csv").read_text().splitlines(keepends=True)
        (tmp_path / f"{split}.csv").write_text("".join(lines[:3]))
    tiny.prepare(tmp_path, "--features", source / "features", "--out", tmp_path / "data")
    flags = "--method", *method.split(), "--epochs", 1, "--max-words", 1, "--min-word-groups", 1, "--no-compile"
    with PretendDevice(interpreted=True) as device:
        assert tiny.train(tmp_path / "data", tmp_path / "run", *flags, *CUDA)["step"] == "tuned"
    assert device.launches


@pytest.mark.parametrize(("backbone", "step"), [("updn", "captured"), ("pythia", "plain")])
def test_bfloat16_is_chosen_and_passes_the_first_batch_check(data, tmp_path, backbone, step):
    with PretendDevice():
        metrics = tiny.train(data, tmp_path / "r", "--backbone", backbone, "--precision", "auto", "--epochs", 1, *CUDA)
    assert (metrics["backend"], metrics["precision"], metrics["step"]) == ("triton", "bf16", step)


def test_several_readers_fill_one_pinned_batch(source, tmp_path):
    """The features are wide enough for a batch to be shared among threads."""
    (tmp_path / "wide").mkdir()
    for path in (source / "features").iterdir():
        np.save(tmp_path / "wide" / path.name, np.tile(np.load(path), (20, 512)).astype(np.float16))
    tiny.prepare(source, "--features", tmp_path / "wide", "--out", tmp_path / "data")
    train_on_both(tmp_path / "data", tmp_path, ["--epochs", "1", "--batch-size", "32"], free_bytes=0)


def test_a_stopped_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    flags = *tiny.STEADY, *CUDA
    with PretendDevice():
        tiny.train(data, tmp_path / "whole", *flags)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 1 "):
            patch.setattr(tqdm.tqdm, "update", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
            tiny.train(data, tmp_path / "stopped", *flags)
        tiny.train(data, tmp_path / "stopped", *flags, "--resume")
    assert_close_runs(tmp_path / "stopped", tmp_path / "whole", 0)


def test_the_memory_is_made_and_asked_as_on_the_cpu(rare_answers, tmp_path, capsys):
    trained = train_on_both(rare_answers, tmp_path, ["--epochs", "1", "--batch-size", "120"])
    with PretendDevice():
        found = tiny.printed_json(evaluate, capsys, tmp_path / "device", "--prior", "estimate", *CUDA)
    expected = tiny.printed_json(evaluate, capsys, tmp_path / "device", "--prior", "estimate", "--device", "cpu")
    assert trained["memory_weight"] > 0 and trained["splits"]["test"]["accuracy"] > 0.8
    assert_close_figures(found["splits"], expected["splits"])


def test_a_failed_capture_stops_the_run_and_names_the_way_out(data, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("operation failed due to a previous error during capture")

    with PretendDevice(), monkeypatch.context() as patch, pytest.raises(InputError, match="--no-compile"):
        patch.setattr(torch.cuda, "graph", fail)
        tiny.train(data, tmp_path / "run", *CUDA)


def test_a_batch_that_is_left_on_the_host_is_caught(data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: SimpleNamespace(to=lambda *_, **__: tensor))
    with PretendDevice(), pytest.raises(DeviceFault, match="host and on the device"):
        tiny.train(data, tmp_path / "run", *CUDA)


def test_a_kernel_that_is_given_a_host_buffer_is_caught(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape, dtype=None: torch.empty(*shape, dtype=dtype))
    with PretendDevice(interpreted=True), pytest.raises(DeviceFault, match="is given a tensor on the host"):
        fk.supcon_loss(torch.ones(2, 2, device="cuda", requires_grad=True), torch.arange(2, device="cuda"))


class HostZerosInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient + torch.zeros(gradient.shape)


def in_a_graph(work):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        work()


def in_a_thread(work):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


def under_autocast(work):
    with torch.autocast("cuda", torch.bfloat16):
        work()


FAULTS = {
    "sum": lambda x: x + torch.ones(2),
    "index": lambda x: torch.ones(2)[x.long()],
    "numpy": lambda x: x.detach().numpy(),
    "pinning": lambda x: x.pin_memory(),
    "generator": lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
    "backward": lambda x: HostZerosInBackward.apply(x).sum().backward(),
    "thread": lambda x: in_a_thread(lambda: x + torch.ones(2)),
    "wait in a graph": lambda x: in_a_graph(lambda: x.sum().item()),
    "copy in a graph": lambda x: in_a_graph(lambda: torch.ones(2).to(x.device)),
    "recurrent layer": lambda x: under_autocast(lambda: torch.nn.LSTM(2, 2).to(x.device)(x)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    with PretendDevice():
        x = torch.ones(2, 2, device="cuda", requires_grad=True)
        with pytest.raises(DeviceFault):
            FAULTS[name](x)
