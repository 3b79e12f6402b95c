"""A small eager call on a CPU goes round our Python, with the usual route's results and errors."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core.registration import Operator

from . import oracle
from .contracts import sliced, transposed

LABEL = torch.tensor([0, 8, -100, 3, 3])
TARGET = torch.stack([LABEL, LABEL.flip(0)], 1)
SCORE = torch.linspace(0.1, 1, 10).view(5, 2)
WEIGHTS = torch.linspace(0.5, 2, 9)
MIXED = torch.zeros(5, 9).scatter(1, TARGET.clamp(min=0), SCORE * (TARGET >= 0))  # one row has no class
LINEAR = [(5, 4), (9, 4), (9,)]
LOW_RANK = [(5, 4), (4, 3), (3, 9), (9,)]
CALLS = {
    "linear": (lambda x, w, b: fk.linear_cross_entropy(x, w, LABEL, bias=b), LINEAR),
    "options": (
        lambda x, w, b: fk.linear_cross_entropy(
            x, w, LABEL.abs(), bias=b, class_weight=WEIGHTS, label_smoothing=0.1, ignore_index=100
        ),
        LINEAR,
    ),
    "soft": (
        lambda x, w: fk.linear_cross_entropy(x, w, TARGET, SCORE, class_weight=WEIGHTS, reduction="none"),
        LINEAR[:2],
    ),
    "binary": (lambda x, w, b: fk.linear_binary_cross_entropy(x, w, LABEL, bias=b, pos_weight=WEIGHTS), LINEAR),
    "lowrank": (lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, TARGET, bias=b, reduction="sum"), LOW_RANK),
    "mixup": (lambda x, w: fk.linear_cross_entropy(x, w, MIXED, class_weight=WEIGHTS, ignore_index=0), LINEAR[:2]),
    "smoothed": (lambda z, u, v: fk.lowrank_cross_entropy(z, u, v, MIXED, label_smoothing=0.1), LOW_RANK[:3]),
    "dense": (lambda x, w: fk.linear_binary_cross_entropy(x, w, MIXED, pos_weight=WEIGHTS), LINEAR[:2]),
    "softmax": (fk.lowrank_softmax, LOW_RANK),
    "ensemble": (fk.lowrank_ensemble_softmax, [(2, *shape) for shape in LOW_RANK]),
}
each_call = pytest.mark.parametrize("name", CALLS)


def case(name, dtype=torch.float32):
    function, shapes = CALLS[name]
    return function, [torch.randn(shape).to(dtype) for shape in shapes]


def on_reference(function):
    return fk.backend("reference")(function)


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_it_is_right_and_runs_no_operator(monkeypatch, name, dtype, autocast):
    function, inputs = case(name, dtype)
    expected = oracle.results(on_reference(function), inputs)
    monkeypatch.delattr(Operator, "__call__")
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(oracle.results(function, inputs), expected)
        torch.testing.assert_close(function(*inputs), expected[0])


@each_call
def test_other_layouts_and_frozen_inputs(name):
    function, inputs = case(name)
    expected = oracle.results(on_reference(function), inputs)
    for place, tensor in enumerate(inputs):

        def of_one(tensor, place=place):
            return function(*inputs[:place], tensor, *inputs[place + 1 :])

        for laid_out in (tensor, transposed(tensor), sliced(tensor)):
            torch.testing.assert_close(oracle.results(of_one, [laid_out]), [expected[0], expected[1 + place]])


@each_call
def test_second_derivatives_and_batched_gradients(name):
    function, inputs = case(name)

    def gradient_norm(*leaves):
        gradients = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    def jacobian():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        basis = torch.eye(out.numel()).view(-1, *out.shape)
        return torch.func.vmap(lambda row: torch.autograd.grad(out, leaves, row))(basis)

    for find in (lambda: oracle.results(gradient_norm, inputs), jacobian):
        torch.testing.assert_close(find(), on_reference(find)(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("mixup", "smoothed", "dense")])
def test_gradient_errors_sees_it(name):
    function, inputs = case(name)
    out = function(*(tensor.requires_grad_() for tensor in inputs))
    with fk.gradient_errors() as errors:
        out.square().sum().backward()
    assert len(errors) == len(inputs) and max(errors.values()) < 1e-4


@each_call
def test_an_input_that_changes_before_the_backward_pass_is_noticed(name):
    function, inputs = case(name)
    out = function(inputs[0].requires_grad_(), *inputs[1:])
    inputs[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_call
def test_a_bad_argument_gets_the_usual_error(name):
    function, inputs = case(name)
    for place, tensor in enumerate(inputs):
        for spoilt in (tensor[None, None], tensor[..., 1:2].contiguous(), tensor.long(), tensor.to("meta")):
            arguments = *inputs[:place], spoilt, *inputs[place + 1 :]
            with pytest.raises((ValueError, TypeError)) as usual, fk.backend("cpu"):
                function(*arguments)
            with pytest.raises(usual.type) as found:
                function(*arguments)
            assert str(found.value) == str(usual.value)


def test_bad_labels_and_options():
    x, weight = torch.randn(5, 4), torch.randn(9, 4)
    with pytest.raises(RuntimeError, match="target 9 is out of range"):
        fk.linear_cross_entropy(x, weight, LABEL.abs().clamp(max=9))
    for options in ({"reduction": "max"}, {"label_smoothing": 2.0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            fk.linear_cross_entropy(x, weight, LABEL, **options)
    assert fk.linear_cross_entropy(x, weight, torch.full((5,), -100)) == 0


def test_predictions(monkeypatch):
    inputs = [tensor.requires_grad_() for tensor in case("softmax")[1]]
    expected = on_reference(fk.lowrank_predict)(*inputs, k=3)
    monkeypatch.delattr(Operator, "__call__")
    found = fk.lowrank_predict(*inputs, k=3)
    torch.testing.assert_close(found, expected)
    assert not found[0].requires_grad


@pytest.mark.parametrize("function", [fk.linear_cross_entropy, fk.linear_binary_cross_entropy])
@pytest.mark.parametrize("classes", [3, 77])
def test_dense_probabilities_with_a_masked_class_and_a_nan(monkeypatch, function, classes):
    p = torch.rand(6, classes).softmax(1).index_fill(1, torch.tensor(1), 0)
    bias = torch.randn(classes).index_fill(0, torch.tensor(1), -torch.inf)
    inputs = [torch.randn(6, 4) * 5, torch.randn(classes, 4), bias]

    def losses(x, weight, bias):
        return function(x, weight, p, bias=bias, reduction="none")

    expected = [result.float() for result in oracle.results(losses, [tensor.double() for tensor in inputs])]
    monkeypatch.delattr("fastvqa_kernels.cross_entropy.probabilities.loss")
    torch.testing.assert_close(oracle.results(losses, inputs), expected, rtol=1e-4, atol=1e-4)
    inputs[0][2, 0] = torch.nan
    assert losses(*inputs).isnan().tolist() == [row == 2 for row in range(6)]
