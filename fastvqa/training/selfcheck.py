"""Before training: do the fused kernels give this model the loss and gradient that plain PyTorch gives it?"""

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.methods.ensemble import VQAModel
from fastvqa.utils.device import autocast, reseed
from fastvqa.utils.distributed import anyone
from fastvqa.utils.errors import InputError

# Relative errors of the loss and of the whole gradient. Rounding flips some ReLUs, which the gradient feels more.
_FULL, _MIXED = (1e-4, 5e-3), (3e-2, 0.3)
_LOSS_SCALE = 256.0  # keeps float16 gradients from vanishing


def _loss_and_gradient(model: VQAModel, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    device = model.counts.device
    reseed(0, device)
    batch = batch._replace(regions=batch.regions.float()) if dtype == torch.float32 else batch
    with autocast(device, dtype):
        loss = model(batch, torch.ones((), device=device)).sum()
    trained = [p for p in model.parameters() if p.requires_grad]
    return loss.detach(), list(torch.autograd.grad(loss * _LOSS_SCALE, trained, materialize_grads=True))


def check_first_batch(model: VQAModel, batch: Batch, dtype: torch.dtype) -> tuple[float, float]:
    """Returns the relative errors of the loss and the gradient in float32."""
    model.eval()
    for member in model.members:
        member.method.training = True  # margin noise is the same on every back end, and dropout is not
    norm, errors = torch.nn.utils.get_total_norm, {}
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's recurrent layers have no gradient in eval mode
        with fk.backend("reference"):
            wanted_loss, wanted = _loss_and_gradient(model, batch, torch.float32)
        for trial in dict.fromkeys([torch.float32, dtype]):
            loss, gradient = _loss_and_gradient(model, batch, trial)
            apart = norm([found - right for found, right in zip(gradient, wanted, strict=True)])
            errors[trial] = (
                ((loss - wanted_loss).abs() / wanted_loss.abs().clamp_min(1)).item(),
                (apart / norm(wanted).clamp_min(1e-3 * _LOSS_SCALE)).item(),
            )
            overflowed = trial == torch.float16 and not apart.isfinite()  # which loss scaling will deal with
            exact = trial == torch.float32 and torch.get_float32_matmul_precision() == "highest"  # not TF32
            limits = _FULL if exact else _MIXED
            agree = all(error <= limit for error, limit in zip(errors[trial], limits, strict=True))
            if anyone(not wanted_loss.isfinite())[0]:
                raise InputError("the first batch's loss is not finite, even in plain float32 PyTorch")
            if anyone(not (agree or overflowed))[0]:
                remedy = "FASTVQA_BACKEND=reference" if trial == torch.float32 else "--precision fp32"
                raise InputError(
                    f"on the first batch, the {fk.backend_for(model.counts)} back end in {trial} differs from plain "
                    f"PyTorch by {errors[trial][0]:.1e} in the loss and {errors[trial][1]:.1e} in the gradient. "
                    f"Please report this; {remedy} avoids it"
                )
    model.train()
    return errors[torch.float32]
