"""The shortcut of a small call gives what the usual route gives, which forcing the `cpu` back end takes."""

import contextlib

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core.registration import Operator

from . import oracle

TARGET = torch.tensor([3, -100, 0])
BY_CLASS = torch.linspace(0, 1, 21)


def dropout(x):
    torch.manual_seed(0)
    return fk.dropout(x, 0.3)


def frozen(x, residual=None):
    torch.manual_seed(0)
    layer = torch.nn.Linear(21, 21)
    with fk.backend("cpu"):
        packed = fk.FrozenLinear(layer.weight, layer.bias, norm=torch.nn.LayerNorm(21), activation="gelu")
    return packed(x, residual)


DIFFERENTIABLE = {
    "chi2": lambda x: fk.chi2_dro_loss(x, 2.0),
    "dropout": dropout,
    "cos by class": lambda x: fk.angular_margin_logits(x, BY_CLASS, kind="cos"),
    "cos at the labels": lambda x: fk.angular_margin_logits(x.reshape(-1, 21), 0.3, target=TARGET, kind="cos"),
}
CALLS = DIFFERENTIABLE | {
    "arc": lambda x: fk.angular_margin_logits(x, 0.5),
    "arc by entry": lambda x: fk.angular_margin_logits(x, x.abs()),
    "frozen": frozen,
    "frozen with a residual": lambda x: frozen(x, 2 * x),
}


def cosines(*shape):
    return torch.empty(shape).uniform_(-1, 1)


def assert_routes_agree(run):
    found = run()
    with fk.backend("cpu"):
        torch.testing.assert_close(found, run(), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3, 21), (1, 3, 1, 21)], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_small_call_meets_no_operator_and_has_the_same_bits(name, shape):
    x = cosines(*shape)

    def run():
        return oracle.results(CALLS[name], [x]) if name in DIFFERENTIABLE else CALLS[name](x)

    assert_routes_agree(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operator, "__call__", lambda *_: pytest.fail("the usual route was taken"))
        run()


@pytest.mark.parametrize("name", CALLS)
def test_other_dtypes_and_strides_take_the_usual_route(name):
    x = cosines(3, 21)
    for other in (x.bfloat16(), x.half(), x.T.contiguous().T, x[:1].expand(3, 21)):
        assert_routes_agree(lambda other=other: CALLS[name](other))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_gradient_can_be_differentiated_and_compared(name):
    x = cosines(3, 21).requires_grad_()
    hooked = []
    x.register_hook(hooked.append)

    def second_derivative():
        (gradient,) = torch.autograd.grad(DIFFERENTIABLE[name](x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    assert_routes_agree(second_derivative)
    assert len(hooked) == 4
    loss = DIFFERENTIABLE[name](x).sum()
    with fk.gradient_errors() as errors:
        loss.backward()
    assert len(errors) == 1 and max(errors.values()) < 1e-5


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("route", [contextlib.nullcontext, lambda: fk.backend("cpu")], ids=["shortcut", "usual"])
def test_the_backward_pass_can_be_batched(name, route):
    x = cosines(3, 21).requires_grad_()
    with route():
        result = DIFFERENTIABLE[name](x)
    upstream = torch.randn(2, *result.shape)

    def backward(grad_output):
        return torch.autograd.grad(result, x, grad_output, retain_graph=True)[0]

    torch.testing.assert_close(torch.vmap(backward)(upstream), torch.stack([backward(one) for one in upstream]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fk.chi2_dro_loss(x, -1.0), ValueError, "radius"),
        (lambda x: fk.chi2_dro_loss(x, torch.nan), ValueError, "radius"),
        (lambda x: fk.chi2_dro_loss(x.view(-1, 1), 1.0), ValueError, "squeeze"),
        (lambda x: fk.chi2_dro_loss(x[0, 0], 1.0), ValueError, "shape"),
        (lambda x: fk.angular_margin_logits(x, BY_CLASS * 30), RuntimeError, "radians"),
        (lambda x: fk.angular_margin_logits(x, BY_CLASS[:3]), ValueError, "broadcast"),
        (lambda x: fk.angular_margin_logits(x, 0.5, target=TARGET + 18), RuntimeError, "out of range"),
        (lambda x: fk.angular_margin_logits(x, 0.5, target=TARGET[:2]), ValueError, "target must have shape"),
        (lambda x: frozen(x[:, :20].contiguous()), ValueError, "x must have shape"),
        (lambda x: frozen(x, x[:2]), ValueError, "residual must have shape"),
        (lambda x: frozen(x, x.clone().requires_grad_()), ValueError, "residual is a constant"),
    ],
)
def test_a_bad_call_gets_the_usual_error(call, error, message):
    with pytest.raises(error, match=message):
        call(cosines(3, 21))


def test_a_margin_that_is_learned_gets_its_gradient():
    margin = BY_CLASS.clone().requires_grad_()
    fk.angular_margin_logits(cosines(3, 21), margin, scale=2.0, kind="cos").sum().backward()
    assert margin.grad.tolist() == [-6] * 21
