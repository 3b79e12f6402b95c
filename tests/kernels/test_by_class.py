"""The GPU's routes that spread a row's classes: chunks of classes, spans of a long row, and a narrow head's tiles."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import fastvqa_kernels as fk
from fastvqa_kernels._core.backends import triton_uses_tensor_cores
from fastvqa_kernels.cross_entropy import by_class, chunked, head
from fastvqa_kernels.cross_entropy.rows import LossArgs

from . import oracle
from .conftest import forced
from .contracts import Recorder, sliced, transposed

triton_spans = pytest.importorskip("fastvqa_kernels.cross_entropy.triton_spans")
ROWS, WIDTH, CLASSES = 7, 5, 41
HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])


@pytest.fixture(params=["triton"])
def take(request, monkeypatch):
    """take(route) sends small heads that way. The test fails if none went there."""
    joins, join = [], triton_spans.join

    def noted_join(*arguments):
        joins.append(arguments[0].shape[0])
        return join(*arguments)

    def choose(route):
        monkeypatch.setattr(triton_spans, "join", noted_join)
        monkeypatch.setattr("fastvqa_kernels.margin.triton_tiles.join", noted_join)
        monkeypatch.setattr(triton_spans, "BLOCK", 16)
        if route == "chunks":
            monkeypatch.setattr(chunked, "CHUNK_BYTES", 1)
            monkeypatch.setattr(chunked, "MIN_CHUNK_CLASSES", 1)
        elif route == "spans":
            monkeypatch.setattr("fastvqa_kernels.cross_entropy.triton.MIN_SHARED_CLASSES", 1)
        elif not triton_uses_tensor_cores(torch.empty(0).device):
            joins.append(0)
            pytest.skip("this GPU leaves the products to the library")
        else:
            monkeypatch.setattr(by_class, "MIN_TILED_CLASSES", 1)
            monkeypatch.setattr("fastvqa_kernels.margin.triton_tiles.PROGRAMS", 4)
        return joins

    for _ in forced(request.param):
        yield choose
    assert joins


def on_reference(function):
    def call(*inputs):
        with fk.backend("reference"):
            return function(*inputs)

    return call


def new_head(dtype=torch.float32, rows=ROWS, width=WIDTH, classes=CLASSES):
    return [torch.randn(rows, width).to(dtype), (torch.randn(classes, width) / width**0.5).to(dtype)]


def arcface(x, weight, target, reduction="mean", scale=16.0):
    return fk.angular_margin_cross_entropy(x, weight, target, target_margin=0.5, scale=scale, reduction=reduction)


def plain_arcface(x, weight, target, reduction="mean", scale=16.0):
    cosine = F.linear(F.normalize(x), F.normalize(weight))
    cosine = cosine.to(torch.promote_types(x.dtype, torch.float32))
    labelled = target[:, None] == torch.arange(len(weight))
    shifted = oracle.shift(cosine * labelled, cosine.new_full((), 0.5), scale, "arc")
    return F.cross_entropy(torch.where(labelled, shifted, scale * cosine), target, reduction=reduction)


def losses_of(route):
    """Ours and PyTorch's, as functions of x, the weight and the labels."""
    if route == "tiles":
        return arcface, plain_arcface
    return fk.linear_cross_entropy, lambda x, w, t: F.cross_entropy(F.linear(x, w), t)


def every_option(name, reduction):
    """A loss, and its inputs after x and the weight."""
    target, score = oracle.labels(ROWS, CLASSES)
    target[0] = -100
    target[1] = CLASSES - 1
    weights, table, group = torch.rand(CLASSES) + 0.1, torch.rand(2, CLASSES) / 3, torch.randint(2, (ROWS,))

    def linear(x, weight, bias):
        return fk.linear_cross_entropy(
            x, weight, target[:, 0].clamp(min=0), bias=bias, class_weight=weights, ignore_index=0, label_smoothing=0.2,
            softcap=1.5, z_loss=0.03, reduction=reduction,
        )  # fmt: skip

    def soft(x, weight, bias, score):
        return fk.linear_cross_entropy(x, weight, target, score, bias=bias, label_smoothing=0.1, reduction=reduction)

    def binary(x, weight, bias, score):
        return fk.linear_binary_cross_entropy(x, weight, target, score, bias=bias, reduction=reduction)

    def margin(x, weight, score, target_margin, scale, **options):
        return fk.angular_margin_cross_entropy(
            x, weight, target, score, class_margin=table, group=group, target_margin=target_margin, blend=0.5,
            noise_std=0.1, seed=3, scale=scale, reduction=reduction, **options,
        )  # fmt: skip

    of_margin = [score, torch.rand(ROWS, 3), torch.tensor(4.0)]
    return {
        "linear": (linear, [torch.randn(CLASSES)]),
        "soft": (soft, [torch.randn(CLASSES), score]),
        "binary": (binary, [torch.randn(CLASSES), score]),
        "arc": (margin, of_margin),
        "sub-centres": (partial(margin, kind="cos", sub_centers=3), of_margin),
    }[name]


@pytest.mark.parametrize("route", ["chunks", "spans"])
@pytest.mark.parametrize("name", ["linear", "soft", "binary", "arc", "sub-centres"])
@pytest.mark.parametrize(("dtype", "reduction"), [(torch.float32, "none"), (torch.float16, "mean")], ids=str)
def test_every_option_matches_float64(take, route, name, dtype, reduction):
    spans = take(route)
    loss, more = every_option(name, reduction)
    inputs = new_head(dtype, classes=CLASSES * (3 if name == "sub-centres" else 1))
    oracle.assert_as_exact_as_torch(loss, on_reference(loss), inputs + more)
    assert spans == [3]


@pytest.mark.parametrize("route", ["chunks", "spans"])
def test_the_binary_loss_weighs_its_positives(take, route):
    take(route)
    target, score = oracle.labels(ROWS, CLASSES)
    pos_weight = 5 * torch.rand(CLASSES)

    def ours(x, weight, score):
        return head.head_loss(x, weight, LossArgs(target, score, "sum", "triton", "binary", class_weight=pos_weight))

    def theirs(x, weight, score):
        aim = x.new_zeros(ROWS, CLASSES).scatter_add(1, target.clamp(min=0), score * (target >= 0))
        return F.binary_cross_entropy_with_logits(x @ weight.T, aim, pos_weight=pos_weight, reduction="sum")

    oracle.assert_as_exact_as_torch(ours, theirs, [*new_head(), score])


@HALVES
@pytest.mark.parametrize(("rows", "width", "classes"), [(1, 2, 1), (5, 24, 331), (67, 16, 130), (2, 128, 70)])
def test_tiles_match_float64(take, half, rows, width, classes):
    take("tiles")
    target = torch.randint(classes, (rows,))
    target[1::4] = -100

    def loss(x, weight, score, margin, scale):
        options = {"kind": "cos", "reduction": "mean"} if rows == 67 else {"reduction": "none"}
        return fk.angular_margin_cross_entropy(x, weight, target, score, target_margin=margin, scale=scale, **options)

    inputs = [*new_head(half, rows, width, classes), torch.rand(rows), torch.rand(rows), torch.tensor(4.0)]
    oracle.assert_as_exact_as_torch(loss, on_reference(loss), inputs)


def errors(function, inputs, upstream, exact):
    """Each gradient's relative error under this upstream gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    gradients = torch.autograd.grad(function(*leaves).float() * upstream, leaves)
    return [
        float((found / upstream - truth).norm() / truth.norm())
        for found, truth in zip(map(torch.Tensor.double, gradients), exact, strict=True)
    ]


def exact_gradients(function, inputs):
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*leaves), leaves)


@HALVES
@pytest.mark.parametrize("route", ["chunks", "tiles"])
@pytest.mark.slow
def test_many_chunks_are_no_less_exact_than_torch(take, monkeypatch, route, half):
    take(route)
    monkeypatch.setattr(triton_spans, "BLOCK", 64)
    inputs, target = new_head(half, 12, 10, 320), torch.randint(320, (12,))
    ours, theirs = (lambda x, w, loss=loss: loss(x, w, target) for loss in losses_of(route))
    exact = exact_gradients(theirs, inputs)
    found, allowed = errors(ours, inputs, 1.0, exact), errors(theirs, inputs, 1.0, exact)
    assert all(error <= limit for error, limit in zip(found, allowed, strict=True)), (found, allowed)


@HALVES
@pytest.mark.parametrize("distance", [0.03, 0.3])
def test_tiles_keep_the_angle_of_rows_close_to_their_class(take, half, distance):
    """Plain PyTorch's cosine rounds to 1 here, so the measure is the route with one buffer."""
    weight, target = torch.randn(CLASSES, 32), torch.arange(ROWS)
    inputs = [(weight[target] + distance * torch.randn(ROWS, 32)).to(half), weight.to(half)]
    ours, theirs = (partial(loss, target=target, scale=4.0) for loss in losses_of("tiles"))
    exact = exact_gradients(theirs, inputs)
    allowed = errors(ours, inputs, 1.0, exact)
    take("tiles")
    found = errors(ours, inputs, 1.0, exact)
    assert all(error <= limit for error, limit in zip(found, allowed, strict=True)), (found, allowed)


@pytest.mark.parametrize("route", ["chunks", "tiles"])
@pytest.mark.parametrize("upstream", [2.0**-22, 2.0**20])
def test_float16_neither_underflows_nor_overflows(take, route, upstream):
    """The logits' gradient is out of float16's range here, and the weight's is within it."""
    take(route)
    x, weight = new_head()
    target = torch.randint(CLASSES, (ROWS,))
    if route == "tiles":  # a long row has a small gradient
        inputs = [(tensor * upstream**0.5).half() for tensor in (x, weight)]
    elif upstream > 1:
        inputs = [(x / 1024).half(), (weight / 1024).half()]
    else:
        inputs = [(x * 4096).half(), (weight / 4096).half()]
    ours, theirs = (lambda x, w, loss=loss: loss(x, w, target) for loss in losses_of(route))
    exact = exact_gradients(theirs, inputs)
    assert errors(ours, inputs, upstream, exact)[1] < 5e-3
    assert not errors(theirs, inputs, upstream, exact)[1] < 5e-2, "plain float16 fails here"


@pytest.mark.parametrize("route", ["chunks", "spans", "tiles"])
def test_strides_frozen_inputs_and_a_second_backward_pass(take, route):
    take(route)
    x, weight = new_head(torch.bfloat16)
    target, loss = torch.randint(CLASSES, (ROWS,)), losses_of(route)[0]
    expected = oracle.results(lambda x, w: loss(x, w, target), [x, weight])
    for layout in (transposed, sliced):
        leaves = [layout(tensor).detach().requires_grad_() for tensor in (x, weight)]
        out = loss(*leaves, target)
        for _ in range(2):
            gradients = torch.autograd.grad(out, leaves, torch.tensor(-1.25), retain_graph=True)
            torch.testing.assert_close([out, *gradients], expected)
    torch.testing.assert_close(oracle.results(lambda w: loss(x, w, target), [weight])[1], expected[2])
    found = oracle.results(lambda x: loss(x, weight, target), [x])[1]
    torch.testing.assert_close(found, expected[1], rtol=0.02, atol=0.02 * float(found.abs().max()))


@pytest.mark.parametrize("route", ["chunks", "spans", "tiles"])
def test_a_label_out_of_range_raises(take, route):
    take(route)
    x, weight = (tensor.requires_grad_() for tensor in new_head(torch.float16))
    loss = losses_of(route)[0]
    loss(x, weight, torch.arange(ROWS))
    for label in (CLASSES, -1, 2**32):
        with oracle.raises_on_host("target is out of range"):
            loss(x, weight, torch.full((ROWS,), label))


@pytest.mark.parametrize("route", ["chunks", "spans"])
def test_a_whole_span_of_masked_classes_has_probability_zero(take, route):
    take(route)
    target, bias = torch.randint(32, CLASSES, (ROWS,)), torch.zeros(CLASSES)
    bias[:32] = -torch.inf
    oracle.assert_as_exact_as_torch(
        lambda x, w, b: fk.linear_cross_entropy(x, w, target, bias=b),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), target),
        [*new_head(), bias],
    )


@HALVES
def test_tiles_take_autocast_no_labels_zero_vectors_and_the_poles(take, half):
    take("tiles")
    x, weight = new_head()
    x[0], x[1], x[2], weight[3] = weight[0], -weight[1], 0, 0
    with torch.autocast(x.device.type, half):
        found = oracle.results(partial(arcface, target=torch.arange(ROWS), reduction="none"), [x, weight])
        unlabelled = oracle.results(partial(arcface, target=torch.full((ROWS,), -100)), [x, weight])
    expected = on_reference(arcface)(x, weight, torch.arange(ROWS), "none")
    torch.testing.assert_close(found[0], expected, rtol=0.03, atol=0.03)
    assert all(tensor.isfinite().all() for tensor in found) and not any(tensor.any() for tensor in unlabelled)


@pytest.mark.parametrize("route", ["chunks", "tiles"])
@pytest.mark.slow
def test_the_operators_pass_opcheck_compile_and_have_second_derivatives(take, route):
    take(route)
    inputs, target = new_head(torch.bfloat16), torch.randint(CLASSES, (ROWS,))
    loss = partial(losses_of(route)[0], target=target)
    with Recorder() as recorder:
        expected = oracle.results(loss, inputs)
    assert [op.name() for op, _ in recorder.calls] == ["fastvqa::by_class_loss", "fastvqa::by_class_loss_backward"]
    for op, arguments in recorder.calls:
        arguments = tree_map_only(torch.Tensor, torch.detach, arguments)
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(oracle.results(compiled, inputs), expected)

    def slope(function):
        return lambda x, w: torch.autograd.grad(function(x, w), x, create_graph=True)[0]

    oracle.assert_as_exact_as_torch(slope(loss), slope(on_reference(loss)), inputs)
