"""What only a GPU can show. The other operator tests also move to CUDA tensors when there is one."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels import check
from tests.support import python

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CASES = [(backend, name) for backend in ("triton", "cuda") for name in check.cases(backend, "cpu")]


def value_and_gradients(function, inputs):
    out = function(*inputs)
    return [out, *(torch.autograd.grad(out.square().sum(), inputs) if out.requires_grad else [])]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_graph_capture_on_a_side_stream(backend, name):
    """A capture fails on any host synchronisation, and misses any launch on another stream."""
    function, inputs = check.cases(backend, "cuda")[name]
    inputs, graph, stream = [tensor.requires_grad_() for tensor in inputs], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with fk.backend(backend):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value_and_gradients(function, inputs)
        with torch.cuda.graph(graph, stream=stream):
            found = value_and_gradients(function, inputs)
        inputs[0].detach().mul_(0.5)
        graph.replay()
        torch.testing.assert_close(found, value_and_gradients(function, inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("backend", "name"), CASES)
def test_another_device_than_the_current_one(backend, name):
    assert check.error(*check.cases(backend, "cuda:1")[name], backend) <= check.TOLERANCE
    assert torch.cuda.current_device() == 0


def test_tf32_follows_torchs_setting():
    z, u, v = torch.eye(64, device="cuda"), torch.eye(64, device="cuda"), 4 * torch.randn(64, 500, device="cuda")
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (fk.lowrank_softmax(z, u, v) - v.double().softmax(1)).abs().max()
    assert errors["highest"] < 1e-5 < errors["high"]


def test_a_label_out_of_range_trips_a_device_assert():
    program = """
import torch, fastvqa_kernels as fk
x = torch.ones(1, 4, device="cuda")
fk.linear_cross_entropy(x, x, torch.tensor([1], device="cuda")).item()
"""
    assert "device-side assert" in python("-c", program, check=False).stderr


def test_offsets_past_32_bits():
    cosine = torch.zeros(2**15 + 1, 2**16, dtype=torch.bfloat16, device="cuda")
    cosine[-1, -1] = 0.5
    assert fk.angular_margin_logits(cosine, 0.25, scale=1.0, kind="cos")[-1, -2:].tolist() == [-0.25, 0.25]
