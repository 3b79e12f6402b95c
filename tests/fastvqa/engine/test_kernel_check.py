"""A finished model on a pretend GPU: a kernel's fault must reach no answer, and sound kernels must stay in use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fastvqa_kernels as fk
from fastvqa import Predictor, calibrate, evaluate
from fastvqa.engine import kernel_check
from fastvqa.engine.device import plain_pytorch
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.files import read_tensors
from fastvqa_kernels.gru.op import _prefix_gru
from fastvqa_kernels.lowrank.cpu_whole import whole_softmax
from tests.support import tiny

pytest.importorskip("triton")
from tests.support.pretend_device import PretendDevice, assert_close_figures

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
GLEN = "--method", "glen", "--members", 2, "--rank", 2, "--epochs", 6, "--lr", 0.02
REJECTED = "the triton back end is not used"
FEATURES = np.random.RandomState(0).randn(3, 8)


def cannot_build(result):
    raise RuntimeError("Failed to find C compiler")


FAULTS = {
    "features": (_prefix_gru, lambda result: (1.2 * result[0], *result[1:])),
    "probabilities": (whole_softmax, lambda result: (1.2 * result.log()).softmax(1)),
    "inf": (whole_softmax, lambda result: result * torch.nan),
    "C compiler": (_prefix_gru, cannot_build),
}


def plant(patch, operator, spoil):
    """Spoils the operator's results on the device alone."""
    right = operator.function

    def wrong(first, *others):
        result = right(first, *others)
        return spoil(result) if first.is_cuda else result

    patch.setattr(operator, "function", wrong)


@pytest.fixture(scope="module")
def glen_run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "glen"
    tiny.train(data, out, *GLEN)
    return out


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_reaches_no_answer(glen_run, capsys, monkeypatch, cause):
    def results(device):
        predictor = Predictor(glen_run, device)
        weights = predictor.attention("Which shape?", features=FEATURES, boxes=np.eye(3, 4)).weights
        with ThreadPoolExecutor(1) as another_thread:
            answer = another_thread.submit(predictor.ask, "Which shape?", features=FEATURES).result()
        printed = capsys.readouterr().err
        splits = tiny.printed_json(evaluate, capsys, glen_run, "--prior", "estimate", "--device", device)["splits"]
        return [weights.tolist(), [probability for _, probability in answer.top], splits], printed

    plant(monkeypatch, *FAULTS[cause])
    with PretendDevice():
        found, printed = results("cuda")
    assert_close_figures(found, results("cpu")[0])
    assert printed.count(REJECTED) == 1 and cause in printed


def test_a_fault_of_the_low_rank_kernels_reaches_no_calibration(data, glen_run, tmp_path, capsys, monkeypatch):
    def fitted(device):
        out = tmp_path / device
        calibrate.main([str(glen_run), "--rank", "3", "--out", str(out), "--device", device])
        tensors, notes = read_tensors(out / "model.safetensors")
        calibration = {name: tensor.flatten().tolist() for name, tensor in tensors.items() if "calibration" in name}
        assert calibration
        return [calibration, notes["fitted"]["trials"]]

    plant(monkeypatch, *FAULTS["probabilities"])
    with PretendDevice():
        found = fitted("cuda")
    assert_close_figures(found, fitted("cpu"))


def test_a_fault_reaches_no_memory(glen_run, monkeypatch):
    plant(monkeypatch, _prefix_gru, lambda result: (result[0] * torch.nan, *result[1:]))
    with PretendDevice():
        run = Evaluator(TrainedModel.load(RunFolder(glen_run), torch.device("cuda:0")), None)
        run.fit_retrieval_head()
    assert run.trained.model.memory is not None  # keys that are not finite would leave none


def test_a_forced_back_end_that_fails_raises(glen_run, monkeypatch):
    plant(monkeypatch, *FAULTS["features"])
    with PretendDevice(), fk.backend("triton"), pytest.raises(fk.BackendError, match="features differ"):
        Predictor(glen_run, "cuda").ask("Which shape?", features=FEATURES)


def test_sound_kernels_are_used_and_compared_once_for_each_size(glen_run, monkeypatch, capsys):
    compared, launched = [], []
    find_fault = kernel_check.find_fault
    monkeypatch.setattr(kernel_check, "find_fault", lambda m, batch: compared.append(batch) or find_fault(m, batch))
    plant(monkeypatch, whole_softmax, lambda result: launched.append(len(result)) or result)
    with PretendDevice():
        predictor = Predictor(glen_run, "cuda")
        for count in (1, 1, 4, 7):
            predictor.ask_many(["Which shape?"] * count, features=FEATURES)
    Predictor(glen_run, "cpu").ask("Which shape?", features=FEATURES)
    assert [len(batch.words) for batch in compared] == [1, 4] and launched == [1, 1, 1, 4, 4, 7]
    assert REJECTED not in capsys.readouterr().err


def test_cudnn_stays_off_until_the_last_thread_leaves_plain_pytorch():
    has_entered, may_leave = threading.Event(), threading.Event()

    def stay():
        with plain_pytorch():
            has_entered.set()
            may_leave.wait(30)
            return torch.backends.cudnn.enabled

    with ThreadPoolExecutor(1) as thread:
        with plain_pytorch():
            staying = thread.submit(stay)
            has_entered.wait(30)
        may_leave.set()
        assert staying.result() is False
    assert torch.backends.cudnn.enabled
