"""What only a GPU can show. The other operator tests also move to CUDA tensors when there is one."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels import check
from fastvqa_kernels._core.backends import why_unavailable
from tests.support import python

from . import oracle

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NO_CUDA_LIBRARY = why_unavailable("cuda", "cuda")  # it is built only where there is nvcc
NEEDS = {"triton": [], "cuda": [pytest.mark.skipif(bool(NO_CUDA_LIBRARY), reason=f"cuda: {NO_CUDA_LIBRARY}")]}
CASES = [pytest.param(backend, name, marks=NEEDS[backend]) for backend in NEEDS for name in check.cases(backend, "cpu")]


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


@pytest.mark.parametrize(
    "call",
    [
        "fk.prefix_gru(ones(2, 3).long(), ones(4, 2), *cell.parameters(), capacity=5)",
        "fk.prefix_gru(4 * ones(2, 3).long(), ones(4, 2), *cell.parameters())",
        "fk.region_attention(ones(1, 2, 3), ones(1, 2, 3), ones(1, 3), ones(1).long(), ones(1).long())",
        "fk.bias_head_loss(ones(1, 2), ones(3, 2), ones(1).long(), possible=ones(1, 3) > 0, group=ones(1).long())[0]",
    ],
)
def test_a_bad_batch_trips_a_device_assert_in_the_steps_operators(call):
    program = f"""
import torch, fastvqa_kernels as fk
torch.set_default_device("cuda")
ones, cell = torch.ones, torch.nn.GRUCell(2, 3)
{call}.sum().item()
"""
    assert "device-side assert" in python("-c", program, check=False).stderr


def paper_size_case(name):
    """The interpreter runs one program at a time, so only these can show a race."""
    words = torch.randint(1, 9000, (512, 14)) * (torch.arange(14) < torch.randint(1, 15, (512, 1)))
    count, image, (target, score) = torch.randint(1, 37, (200,)), torch.randint(200, (512,)), oracle.labels(512, 2274)
    classes = {"possible": torch.rand(200, 2274) < 0.9, "group": image}
    return {
        "gru": (
            lambda *p: fk.prefix_gru(words, *p),
            [torch.randn(9000, 300), *torch.nn.GRUCell(300, 1024).parameters()],
        ),
        "attention": (
            lambda *tensors: fk.region_attention(*tensors, count, image, dropout=0.2, seed=1),
            [torch.randn(200, 36, 1024), torch.randn(200, 36, 2048), torch.randn(512, 1024) / 32],
        ),
        "bias head": (
            lambda x, w, b: torch.column_stack(fk.bias_head_loss(x, w, target, score, bias=b, **classes)),
            [torch.randn(512, 2048), torch.randn(2274, 2048) / 45, torch.randn(2274)],
        ),
        "supcon": (lambda x: 1000 * fk.supcon_loss(x, image), [torch.randn(512, 1024)]),
    }[name]


@pytest.mark.parametrize("name", ["gru", "attention", "bias head", "supcon"])
@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_the_steps_operators_are_right_and_repeat_at_the_papers_size(fused, name, dtype):
    function, inputs = paper_size_case(name)
    inputs = [tensor.detach().to(dtype) for tensor in inputs]

    def plain(*tensors):
        with fk.backend("reference"), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            return function(*tensors)

    first = oracle.results(function, inputs)  # with the tuner's trials
    oracle.assert_as_exact_as_torch(function, plain, inputs)
    torch.testing.assert_close(oracle.results(function, inputs), first, rtol=0, atol=0)


def test_attention_offsets_past_32_bits():
    images = 2**15 + 1
    keys = torch.zeros(images, 32, 2048, dtype=torch.bfloat16, device="cuda")
    keys[-1, -1, -1] = 100
    count, image = torch.full((images,), 32, device="cuda"), torch.tensor([images - 1], device="cuda")
    assert fk.region_attention(keys, keys, torch.ones_like(keys[0, :1]), count, image)[0, -1].item() == 100
