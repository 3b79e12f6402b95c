"""Steps that are taken only to be measured, and leave the model and the optimiser as they were.

The first-batch check in `first_batch.py` compares them. All are taken as if late in training, so that terms which start
half way, such as RMLVQA's instance margin, are covered too.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamax import adamax
from torch.optim.adamw import adamw

import fastvqa_kernels as fk
from fastvqa.data.feature_readers import Indices
from fastvqa.engine.device import plain_pytorch
from fastvqa.engine.optimiser import FusedStepOptimiser, Optimiser
from fastvqa.engine.step import Step
from fastvqa.utils.distributed import sum_over_processes

# An update's error is relative to its own norm plus this fraction of the weights' norm, since subtracting the old
# weights from the new ones leaves their rounding.
_UPDATE_SLACK = 1e-4


class StepResult(NamedTuple):
    """What a step computed. It is kept on the CPU, since a large model may fill its GPU."""

    loss: Tensor  # 0-d: the mean over the members
    gradients: list[Tensor]  # of each trained parameter, after clipping


def relative_error(found: Iterable[Tensor], expected: Iterable[Tensor], slack: Tensor | float = 0.0) -> float:
    """Return ‖found − expected‖ / (‖expected‖ + slack), with all tensors taken as one vector."""
    norms = []
    for ours, right in zip(found, expected, strict=True):
        norms.append(((ours.float() - right).norm().item(), right.norm().item()))
    distance, size = torch.tensor(norms).norm(dim=0)
    if distance == 0:
        return 0.0
    return (distance / (size + slack)).item()


def reference_step(step: Step, indices: Indices) -> StepResult:
    """Return the loss and the gradients that plain float32 PyTorch gives for this step's model, on these questions."""
    recorder = _GradientRecorder(step.optimiser)
    with _late_in_training(step), plain_pytorch():
        Step(step.model, recorder, step.batches, torch.float32)(indices, 0)
    return recorder.result


def real_step(step: Step, indices: Indices, loss_scale: float) -> tuple[StepResult, float]:
    """Take the step exactly as training will, and undo it. The optimiser's moments must still be 0.

    Returns:
        Its result, whose loss is NaN if the optimiser skipped the update, and the relative error of that update.
    """
    optimiser = step.optimiser
    weights = list(optimiser.weights.values())
    before = [weight.parameter.detach().to("cpu", copy=True) for weight in weights]
    with _late_in_training(step, loss_scale):
        try:
            optimiser.counters["held"].zero_()  # this one update is applied
            step(indices, 0)
            was_applied = optimiser.counters["updates"] == 1
            loss = optimiser.counters["loss_sum"].where(was_applied, torch.nan).cpu()
            gradients = [optimiser.first_gradient(weight.parameter).cpu() for weight in weights]
            update_error = _update_error(optimiser, before, gradients)
        finally:
            for weight, old_value in zip(weights, before, strict=True):
                weight.parameter.detach().copy_(old_value)
                for moment in optimiser.moments[weight.parameter]:
                    moment.zero_()
    return StepResult(loss, gradients), update_error


def operator_errors(step: Step, indices: Indices, loss_scale: float) -> dict[str, float]:
    """Return the relative error of each fused operator's gradients against its reference, on this step's inputs.

    The pass has no graph and no compiler. It has the step's weights, shapes and precision, and so the same kernels.
    """
    with _late_in_training(step, loss_scale), fk.gradient_errors() as errors:
        Step(step.model, step.optimiser, step.batches, step.dtype)(indices, 0)
    return errors


class _GradientRecorder(Optimiser):
    """Stands in for an optimiser. It clips with torch's own function, keeps a `result`, and changes no weight."""

    result: StepResult

    def __init__(self, optimiser: Optimiser) -> None:
        self.weights = optimiser.weights
        self.settings = optimiser.settings
        self.progress = optimiser.progress
        self.counters = {"scale": torch.ones_like(optimiser.progress)}

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.parameter.grad = torch.zeros_like(weight.parameter)

    def update(self, loss: Tensor) -> None:
        weights = self.weights.values()
        gradients: list[Any] = [weight.parameter.grad for weight in weights]
        for gradient in gradients:
            sum_over_processes(gradient)
        if self.settings.clip:
            for group in {weight.clip_group for weight in weights} - {None}:
                parameters = [weight.parameter for weight in weights if weight.clip_group == group]
                nn.utils.clip_grad_norm_(parameters, self.settings.clip)
        self.result = StepResult(loss.mean().cpu(), [gradient.cpu() for gradient in gradients])
        for weight in weights:
            weight.parameter.grad = None


def _late_step_number(optimiser: Optimiser) -> int:
    return 3 * optimiser.steps // 4


@contextmanager
def _late_in_training(step: Step, loss_scale: float = 1.0) -> Iterator[None]:
    """Set the optimiser three quarters of the way through training, with its updates held back."""
    optimiser = step.optimiser
    with step.without_updates():
        optimiser.counters["step"].fill_(_late_step_number(optimiser))
        optimiser.counters["scale"].fill_(loss_scale)
        optimiser.fused.refresh()
        yield


def _update_error(optimiser: Optimiser, before: list[Tensor], gradients: list[Tensor]) -> float:
    """Return the larger of two errors of the update that has just been applied to the weights `before`.

    One is against torch.optim's update on the same gradients. The other is that of the working weights, which the fused
    step computes with, against the updated weights that they are copies of.
    """
    weights = list(optimiser.weights.values())
    errors = [0.0]
    if optimiser.settings.optimiser != "apex-lamb":  # torch has no LAMB
        found = (weight.parameter.detach().cpu() - old for weight, old in zip(weights, before, strict=True))
        expected = map(partial(_torch_update, optimiser), weights, before, gradients)
        errors.append(relative_error(found, expected, slack=_UPDATE_SLACK * nn.utils.get_total_norm(before)))
    if isinstance(optimiser, FusedStepOptimiser):
        originals, working = zip(*optimiser.working_pairs, strict=True)
        errors.append(relative_error(working, map(_normalised, originals)))
    return float(np.max(errors))  # which, unlike Python's `max`, never hides a NaN


def _normalised(weight: fk.Weight) -> Tensor:
    """Return the weight that the model computes with: its parameter, under weight normalisation if it has a gain."""
    if weight.gain is None:
        return weight.parameter
    return weight.parameter * (weight.gain / weight.parameter.norm())


@torch.no_grad()
def _torch_update(optimiser: Optimiser, weight: fk.Weight, before: Tensor, gradient: Tensor) -> Tensor:
    """Return what torch.optim adds to this weight in its first update."""
    lr = weight.lr * optimiser.schedule[_late_step_number(optimiser)].item()
    parameter = before.clone()
    # These are the functions behind torch.optim's classes, whose constructors would import the compiler for a second.
    first_moment = torch.zeros_like(parameter)
    second_moment = torch.zeros_like(parameter)
    state = ([parameter], [gradient], [first_moment], [second_moment])
    steps = [torch.tensor(0.0)]
    beta1, beta2 = optimiser.betas
    options: dict[str, Any] = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": 1e-8, "maximize": False}
    if optimiser.settings.optimiser == "adamax":
        adamax(*state, steps, weight_decay=0, **options)
    else:
        adamw(*state, [], steps, amsgrad=False, weight_decay=weight.weight_decay, **options)
    return parameter - before
