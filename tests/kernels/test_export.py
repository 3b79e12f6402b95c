"""torch.export of the heads: one program for all batch sizes, which can be trained however it was exported."""

import pytest
import torch

import fastvqa_kernels as fk

pytestmark = pytest.mark.slow
HEADS = {
    "lowrank": (lambda classes: fk.LowRankHead(64, classes, 32), lambda head, x, y: head.cross_entropy(x, y)),
    "softmax": (lambda classes: fk.LowRankHead(64, classes, 32), lambda head, x, y: head.softmax(x) + head(x)),
    "arcface": (lambda classes: fk.AngularMarginLoss(64, classes), lambda head, x, y: head(x, y, reduction="none")),
    "linear": (
        lambda classes: torch.nn.Linear(64, classes),
        lambda head, x, y: fk.linear_cross_entropy(x, head.weight, y, bias=head.bias),
    ),
}


class Model(torch.nn.Module):
    def __init__(self, name, classes):
        super().__init__()
        self.head, self.call = HEADS[name][0](classes), HEADS[name][1]

    def forward(self, x, target):
        return self.call(self.head, x, target)


def batch(rows):
    return torch.randn(rows, 64), torch.randint(50, (rows,))


def assert_trains_alike(exported, model, rows):
    def results(module):
        out = module(x, target)
        return out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])

    x, target = batch(rows)
    x.requires_grad_()
    for found, expected in zip(results(exported), results(model), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("classes", [50, 40_000])
def test_a_batch_of_any_size(name, classes):
    model, rows = Model(name, classes), torch.export.Dim("rows", min=2, max=4096)
    exported = torch.export.export(model, batch(8), dynamic_shapes=[{0: rows}] * 2).module()
    for size in (2, 200):
        assert_trains_alike(exported, model, size)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize(("rows", "classes"), [(8, 50), (280, 40_000)])
def test_backward_after_an_export_without_gradients(name, rows, classes):
    model = Model(name, classes)
    with torch.no_grad():
        exported = torch.export.export(model, batch(rows)).module()
    assert_trains_alike(exported, model, rows)
