"""Second derivatives, forward mode and torch.func, through every fused operator."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fastvqa_kernels as fk
from fastvqa_kernels import check
from fastvqa_kernels._core.registration import operator, register_derivatives

from .heads import HEAD_LOSSES

CASES = {name: case for name, case in check.cases("cpu", "cpu").items() if name != "lowrank_predict"}
each_operator = pytest.mark.parametrize("name", CASES)


def scalar(name):
    """The operator as a function to one number. It is linear in the result, so grad_output is a constant."""
    function, inputs = CASES[name]

    def total(*leaves):
        out = function(*leaves)
        return (out * torch.arange(1, out.numel() + 1).cos().view(out.shape)).sum()

    return total, [tensor.detach().clone().requires_grad_() for tensor in inputs]


def assert_near(ours, expected):
    for a, b in zip(ours, expected, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm() + 1e-5


def penalty_gradients(total, leaves):
    value = total(*leaves)
    gradients = torch.autograd.grad(value, leaves, create_graph=True)
    return torch.autograd.grad(value + sum(gradient.square().sum() for gradient in gradients), leaves)


@pytest.mark.also_on("tiles", name=HEAD_LOSSES)
@each_operator
def test_a_gradient_penalty_is_right(name):
    total, leaves = scalar(name)
    with fk.backend("reference"):
        expected = penalty_gradients(total, leaves)
    assert_near(penalty_gradients(total, leaves), expected)


@each_operator
def test_forward_mode_agrees_with_the_fused_gradient(name):
    total, leaves = scalar(name)
    gradients = torch.autograd.grad(total(*leaves), leaves)
    expected = sum(gradient.square().sum() for gradient in gradients)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(total(*map(forward_ad.make_dual, leaves, gradients))).tangent
    assert_near([tangent, torch.func.jvp(total, tuple(leaves), gradients)[1]], [expected, expected])


@each_operator
def test_func_grad_and_vmap_of_it(name):
    total, (first, *rest) = scalar(name)
    batch = torch.stack([first, first * 0.5])
    expected = [torch.autograd.grad(total(sample, *rest), sample)[0] for sample in batch]
    assert_near([torch.func.grad(total)(first, *rest)], expected[:1])
    assert_near(torch.func.vmap(torch.func.grad(lambda sample: total(sample, *rest)))(batch), expected)


@each_operator
def test_batched_gradients_as_in_a_vectorised_jacobian(name):
    total, leaves = scalar(name)
    value = total(*leaves)
    batched = torch.autograd.grad(value, leaves, torch.tensor([1.0, -2.0]), is_grads_batched=True, retain_graph=True)
    assert_near(batched, [torch.stack([gradient, -2 * gradient]) for gradient in torch.autograd.grad(value, leaves)])


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients(compiled):
    x, weight, target = torch.randn(5, 4), torch.randn(7, 4, requires_grad=True), torch.tensor([0, 6, -100, 2, 2])

    def loss(weight, x, target):
        return fk.linear_cross_entropy(x[None], weight, target[None])

    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    per_sample = torch.compile(per_sample, fullgraph=True, backend="aot_eager") if compiled else per_sample
    expected = [torch.autograd.grad(loss(weight, *sample), weight)[0] for sample in zip(x, target, strict=True)]
    assert_near(per_sample(weight.detach(), x, target), expected)
    with pytest.raises(RuntimeError, match=r"out of (range|bounds)"):
        per_sample(weight.detach(), x, target.abs())


def test_a_hessian_is_torchs():
    x, weight, target = torch.randn(3, 4), torch.randn(5, 4), torch.tensor([0, -100, 4])
    expected = torch.autograd.functional.hessian(lambda x: F.cross_entropy(x @ weight.T, target), x)

    def loss(x):
        return fk.linear_cross_entropy(x, weight, target)

    assert_near([torch.autograd.functional.hessian(loss, x), torch.func.hessian(loss)(x)], [expected] * 2)
    # A compiled graph has no second derivative, and torch says so.
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalty_gradients(torch.compile(loss, fullgraph=True, backend="aot_eager"), [x.requires_grad_()])


def test_an_input_computed_from_another_is_counted_once():
    def total(margin):
        return fk.angular_margin_logits(margin.tanh(), margin, scale=1.0).sum()

    leaves = [torch.rand(3, 4, requires_grad=True)]
    with fk.backend("reference"):
        expected = penalty_gradients(total, leaves)
    assert_near(penalty_gradients(total, leaves), expected)


def test_an_operator_without_a_reference_raises():
    @operator(torch.empty_like)
    def _test_square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    register_derivatives(_test_square, lambda saved, grad_output: {"x": 2 * saved.x * grad_output})
    x = torch.tensor(3.0, requires_grad=True)
    assert torch.autograd.grad(_test_square(x), x)[0] == 6
    with pytest.raises(NotImplementedError, match="twice"):
        torch.autograd.grad(_test_square(x), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(_test_square, (x,), (x,))
