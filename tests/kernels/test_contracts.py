"""What every operator promises: strides, ownership, autocast, torch.compile, and the awkward inputs."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastvqa_kernels as fk
from fastvqa_kernels import check

from . import oracle
from .contracts import Recorder, sliced, transposed
from .heads import HEAD_LOSSES

OPERATORS = [name for name in check.cases("triton", "cpu") if name != "lowrank_predict"]
LOSSES = {
    "linear": lambda x, w, t, bias=None, **k: fk.linear_cross_entropy(x, w, t, bias=bias, **k),
    "lowrank": lambda x, w, t, bias=None, **k: fk.lowrank_cross_entropy(x, torch.eye(4), w.T, t, bias=bias, **k),
    "margin": lambda x, w, t, **k: fk.angular_margin_cross_entropy(x, w, t, target_margin=0.5, scale=4.0, **k),
}


def case(name):
    device = torch.empty(0).device
    with torch.device("cpu"):
        return check.cases("triton", device.type)[name]


@pytest.mark.also_on("tiles", name=HEAD_LOSSES)
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("layout", [transposed, sliced, lambda t: t[:1].expand(t.shape)], ids=["T", "slice", "expand"])
def test_strides_and_ownership(fused, name, layout):
    function, inputs = case(name)
    inputs = [layout(tensor).detach().requires_grad_() for tensor in inputs]
    copies = [tensor.detach().contiguous().clone().requires_grad_() for tensor in inputs]
    out, expected = function(*inputs), function(*copies)
    grad_output = layout(torch.randn(out.shape)) if out.dim() else torch.tensor(1024.0)
    kept, value = grad_output.contiguous().clone(), out.detach().clone()
    gradients = torch.autograd.grad(expected, copies, kept.clone())
    for _ in range(2):  # the second pass reads the saved tensors again
        for found, wanted in zip(
            torch.autograd.grad(out, inputs, grad_output, retain_graph=True), gradients, strict=True
        ):
            assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5 * kept.norm()
    torch.testing.assert_close(out, expected)
    assert all(a.equal(b) for a, b in zip([*inputs, grad_output, out], [*copies, kept, value], strict=True))


def test_strided_labels_and_margins(fused):
    (target, score), table, group = oracle.labels(5, 9), torch.rand(2, 9), torch.randint(2, (5,))
    x, weight = torch.randn(5, 4), torch.randn(9, 4)

    def loss(layout):
        return fk.angular_margin_cross_entropy(
            x,
            weight,
            layout(target),
            layout(score),
            class_margin=layout(table),
            group=layout(group),
            target_margin=layout(score),
        )

    assert loss(sliced) == loss(transposed) == loss(lambda tensor: tensor)


@pytest.mark.also_on("tiles", name=HEAD_LOSSES[:2])
@pytest.mark.parametrize("name", [*OPERATORS, "lowrank_predict"])
@pytest.mark.slow
def test_opcheck(fused, name):
    function, inputs = case(name)
    with Recorder() as forward:
        out = function(*(tensor.requires_grad_() for tensor in inputs))
    with Recorder() as backward:
        out.requires_grad and out.sum().backward()
    assert forward.calls
    checks = ["test_schema", "test_faketensor"]
    for op, arguments in forward.calls + backward.calls:
        differentiable = out.requires_grad and all(arguments is not other for _, other in backward.calls)
        arguments = [
            a.detach().requires_grad_(differentiable and a.requires_grad) if isinstance(a, torch.Tensor) else a
            for a in arguments
        ]
        more = ["test_autograd_registration", "test_aot_dispatch_dynamic"] if differentiable else []
        if name == "prefix_gru":  # that test would compare its buffers' unused rows; test_gru.py compiles it instead
            more = more[:1]
        torch.library.opcheck(op, tuple(arguments), test_utils=checks + more)


@pytest.mark.also_on("tiles", backend=["cpu"], name=HEAD_LOSSES[:2])
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow
def test_compiles_whole(backend, name):
    function, inputs = case(name)
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if inputs[0].is_cuda else "aot_eager")
    torch.testing.assert_close(oracle.results(compiled, inputs), oracle.results(function, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [False, True])
def test_inductor_runs_every_operator(chunked, monkeypatch):
    if chunked:
        monkeypatch.setattr("fastvqa_kernels.cross_entropy.chunked.chunk_rows", lambda *_, **__: 7)
    cases = [(f, [t.requires_grad_() for t in inputs]) for f, inputs in check.cases("cpu", "cpu").values()]
    cases = cases[4:6] if chunked else cases
    leaves = list({id(tensor): tensor for _, inputs in cases for tensor in inputs}.values())

    def total():
        return sum(function(*inputs).square().sum() for function, inputs in cases)

    found, expected = (torch.autograd.grad(f(), leaves) for f in (torch.compile(total, fullgraph=True), total))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "route"), [(40, "whole_loss"), (90, "unlabelled")])
def test_a_large_head_compiles_for_any_batch(rows, route):
    def loss(x, weight):
        return fk.angular_margin_cross_entropy(x, weight, torch.arange(len(x)), target_margin=0.5)

    compiled, weight = torch.compile(loss, fullgraph=True, dynamic=True), torch.randn(150_000, 8)
    for x in (torch.randn(rows, 8), torch.randn(rows + 11, 8)):
        with Recorder() as recorder:
            expected = oracle.results(loss, [x, weight])
        assert [op.name() for op, _ in recorder.calls] == [f"fastvqa::{route}", f"fastvqa::{route}_backward"]
        torch.testing.assert_close(oracle.results(compiled, [x, weight]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck_in_chunks(reduction, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.chunked.CHUNK_BYTES", 1)
    x, v, bias = (torch.randn(shape, requires_grad=True) for shape in [(7, 3), (3, 5), (5,)])
    with Recorder() as recorder:
        fk.linear_cross_entropy(x, v.T, torch.arange(7) % 5, bias=bias, reduction=reduction).sum().backward()
    assert [("early" if reduction == "mean" else "recompute") in arguments for _, arguments in recorder.calls] == [
        True
    ] * 2
    for op, arguments in recorder.calls:
        arguments = tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])


def test_seed_blend_and_nothing_else_changes_without_recompiling(fused):
    graphs, inputs = [], (torch.randn(4, 8), torch.randn(9, 8), torch.arange(4))

    def loss(seed, blend):
        return fk.angular_margin_cross_entropy(*inputs, target_margin=0.5, blend=blend, noise_std=0.1, seed=seed)

    compiled = torch.compile(loss, fullgraph=True, backend=lambda graph, _: (graphs.append(graph), graph)[1])
    for seed, blend in [(1, 0.0), (2, 0.5)]:
        assert compiled(torch.tensor(seed), torch.tensor(blend)) == loss(seed, blend)
    assert len(graphs) == 1
    with fk.backend("reference"):
        compiled(torch.tensor(1), torch.tensor(0.0))
    assert ["fastvqa" in graph.code for graph in graphs] == [True, False]


@pytest.mark.also_on("bf16-tiles", name=HEAD_LOSSES, half=[torch.bfloat16])
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast(backend, name, half):
    function, inputs = case(name)
    inputs[0] = inputs[0].to(half)
    found = oracle.results(torch.autocast(inputs[0].device.type, half)(function), inputs)
    assert found[0].dtype == (half if name in ("angular_margin_logits", "prefix_gru") else torch.float32)
    for a, b in zip(found, oracle.results(function, [tensor.float() for tensor in inputs]), strict=True):
        assert (a - b).norm() <= 12 * torch.finfo(half).eps * b.norm()


@pytest.fixture(params=LOSSES)
def loss(request):
    return LOSSES[request.param]


@pytest.mark.also_on("library", "tiles")
@pytest.mark.parametrize("compiled", [False, True])
def test_no_labels(backend, loss, compiled):
    target = torch.full((16,), -100)
    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    found = oracle.results(lambda x, w: function(x, w, target), [torch.randn(16, 4), torch.randn(5, 4)])
    assert all((tensor == 0).all() for tensor in found)


@pytest.mark.also_on("library", "tiles")
@pytest.mark.parametrize("label", [-1, 5, 2**33])
def test_bad_labels(backend, loss, label):
    x, weight, target = torch.randn(16, 4), torch.randn(5, 4), torch.randint(5, (16,))
    assert loss(x, weight, target.int()) == loss(x, weight, target)
    with pytest.raises(TypeError, match="target"):
        loss(x, weight, target.float())
    target[9] = label
    with oracle.raises_on_host("target.* out of range"):
        loss(x, weight, target)
    with oracle.raises_on_host("target.* out of range"):
        fk.angular_margin_logits(torch.rand(16, 5), 0.5, target=target)


@pytest.mark.also_on("library", "tiles")
def test_nan_stays_in_its_row(backend, loss):
    x, weight, target = torch.randn(16, 4), torch.randn(21, 4), torch.randint(21, (16,))
    expected = oracle.results(lambda x: loss(x, weight, target, reduction="none"), [x])
    x[3, 0] = expected[0][3] = expected[1][3] = torch.nan
    found = oracle.results(lambda x: loss(x, weight, target, reduction="none"), [x])
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.also_on("wider-tiles", name=["linear"])
@pytest.mark.parametrize("name", ["linear", "lowrank"])
def test_padding_lanes_and_masked_classes(backend, name):
    x, weight, target = torch.randn(16, 4), torch.zeros(2051, 4), torch.full((16,), 2050)
    bias = torch.full((2051,), -1e4).masked_fill(torch.arange(2051) < 2048, -torch.inf)
    value, *gradients = oracle.results(lambda x, w, b: LOSSES[name](x, w, target, b), [x, weight, bias])
    assert value.item() == pytest.approx(1.0986123)
    assert all(gradient.isfinite().all() for gradient in gradients) and (gradients[2][:2048] == 0).all()


@pytest.mark.parametrize("rank", [2, 200])
def test_softmax_padding_lanes_and_masked_classes(backend, rank):
    bias = torch.full((1091,), -1e4).masked_fill(torch.arange(1091) < 1088, -torch.inf)
    p = fk.lowrank_softmax(torch.randn(16, 4), torch.zeros(4, rank), torch.randn(rank, 1091), bias)
    assert (p[:, :1088] == 0).all()
    torch.testing.assert_close(p[:, 1088:], torch.full((16, 3), 1 / 3))


@pytest.mark.also_on("wider-tiles")
def test_margin_padding_lanes(backend):
    x, weight = torch.ones(1, 2), -torch.ones(3, 2)
    assert fk.angular_margin_cross_entropy(x, weight, torch.tensor([0]), scale=500.0).item() == pytest.approx(
        1.0986, abs=1e-3
    )
