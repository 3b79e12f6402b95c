import math

import pytest
import torch

import fastvqa_kernels as fk


def test_the_value_and_the_gradient_through_the_weights():
    losses = torch.tensor([0.0, 2 * math.log(3)], requires_grad=True)  # weights of 1/4 and 3/4 at temperature 2
    loss = fk.kl_dro_loss(losses, 2.0)
    loss.backward()
    assert loss.item() == pytest.approx(1.6479184)
    assert losses.grad.tolist() == pytest.approx([0.0440102, 0.9559898], abs=1e-6)  # w·(1 + (losses − loss) / 2)


def test_each_row_has_its_own_temperature_from_the_largest_loss_to_the_mean(dtype):
    losses = torch.tensor([1.0, 2, 6], dtype=dtype).expand(3, 3)
    loss = fk.kl_dro_loss(losses, torch.tensor([1e-6, 8, math.inf]))
    assert loss.dtype == torch.float32
    assert loss.tolist() == pytest.approx([6, fk.kl_dro_loss(losses[1], 8).item(), 3])


def test_masked_entries_do_not_count():
    losses = torch.tensor([[0.0, torch.nan, 1], [1, 2, torch.inf]], requires_grad=True)
    kept = torch.tensor([0.0, 1], requires_grad=True)
    loss = fk.kl_dro_loss(losses, 0.5, mask=torch.tensor([[True, False, True], [False] * 3]))
    expected = fk.kl_dro_loss(kept, 0.5)
    (loss.sum() + expected).backward()
    assert loss.tolist() == pytest.approx([expected.item(), 0])
    assert losses.grad.flatten().tolist() == pytest.approx([kept.grad[0].item(), 0, kept.grad[1].item(), 0, 0, 0])


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_fault_stays_in_its_row(fault):
    assert fk.kl_dro_loss(torch.tensor([[1, fault], [1, 2]]), 1.0).isnan().tolist() == [True, False]


def test_every_derivative_is_right():
    mask = torch.tensor([True, False, True, True])
    inputs = [tensor.double().requires_grad_() for tensor in (torch.rand(2, 4), torch.tensor([0.5, 3]))]

    def loss(losses, temperature):
        return fk.kl_dro_loss(losses, temperature, mask=mask)

    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, inputs)
    torch.testing.assert_close(torch.compile(loss, fullgraph=True, backend="aot_eager")(*inputs), loss(*inputs))


def test_wrong_arguments_are_named():
    losses = torch.rand(2, 5)
    for temperature in (0, -1.0, math.nan, torch.ones(3)):
        with pytest.raises(ValueError, match=r"^temperature must"):
            fk.kl_dro_loss(losses, temperature)
    with pytest.raises(RuntimeError, match="temperature must be above 0"):
        fk.kl_dro_loss(losses, torch.tensor([1.0, 0.0]))
    with pytest.raises(ValueError, match=r"^mask must"):
        fk.kl_dro_loss(losses, 1.0, mask=torch.ones(5))
