"""The linear layer and Adamax, against torch's own."""

import pytest
import torch

import fastvqa_kernels as fk


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with fk.backend(request.param):
        yield request.param


def test_adamax(backend):
    ours = [torch.randn(70_001), torch.randn(3, 5)]
    theirs = [tensor.clone().requires_grad_() for tensor in ours]
    moments = [[torch.zeros_like(tensor) for tensor in ours] for _ in range(2)]
    optimiser = torch.optim.Adamax(theirs, lr=0.01)
    for step in range(1, 5):
        gradients, size = [torch.randn_like(tensor) for tensor in ours], torch.tensor(0.01 / (1 - 0.9**step))
        fk.adamax_step_(
            ours, [g * torch.nan for g in gradients], *moments, factor=torch.tensor(torch.nan), step_size=size
        )
        fk.adamax_step_(ours, gradients, *moments, factor=torch.tensor(0.5), step_size=size)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = gradient / 2
        optimiser.step()
    torch.testing.assert_close(ours, theirs)
