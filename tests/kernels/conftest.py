"""A test that takes `backend` runs once per back end, on CUDA tensors where there is a GPU."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core.backends import why_unavailable

GPU = torch.cuda.is_available()


def forced(name):
    device = "cuda" if GPU and name in ("triton", "cuda") else "cpu"
    if name != "cpu" and (reason := why_unavailable(name, device)):  # a missing C++ library fails the tests
        pytest.skip(f"{name}: {reason}")
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.use_deterministic_algorithms(device == "cpu")  # fills fresh buffers with NaN, to expose unwritten output
    torch.set_default_device(device if device == "cuda" else None)
    with fk.backend(name):
        yield name
    torch.set_default_device(None)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def not_whole(monkeypatch):
    """Keeps small heads on a CPU from the route that runs whole in C++, so that they take a large head's."""
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.cpu_whole.suits", lambda *_: False)
    monkeypatch.setattr("fastvqa_kernels.lowrank.cpu_whole.suits", lambda *_: False)
    monkeypatch.setattr("fastvqa_kernels._core.shortcut._function", lambda _: None)


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    yield from forced(request.param)


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    yield from forced(request.param)


@pytest.fixture(params=["reference", "cpu", "triton", "cuda"])
def chi2_backend(request):
    yield from forced(request.param)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def dtype(request):
    return request.param


def pytest_collection_modifyitems(items):
    for item in items:  # NumPy, which runs the interpreter, warns about lanes that the kernels mask
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))
