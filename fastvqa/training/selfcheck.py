"""Before training: does the step that will train do to this model what plain PyTorch does?"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.sources import Indices
from fastvqa.methods.ensemble import VQAModel
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.step import EagerStep
from fastvqa.training.tuned_optimiser import TunedOptimiser
from fastvqa.utils.distributed import anyone, sum_gradients
from fastvqa.utils.errors import InputError

# Relative errors. Rounding flips some ReLUs, which the gradient feels more than the loss.
_FULL, _MIXED = {"loss": 1e-4, "gradient": 1e-2}, {"loss": 3e-2, "gradient": 0.3}
_UPDATE = 1e-2
_LOSS_SCALE = 256.0  # keeps float16 gradients from vanishing
_FEW_ROWS = 16  # for a backbone that may be too large for a whole batch in float32


class Disagreement(Exception):
    """The step and plain PyTorch gave different results."""


class _Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]  # clipped


class _GradientsOnly(Optimiser):
    """Leaves the clipped gradients in `result`, and the weights as they are."""

    result: _Result

    def update(self, loss: Tensor) -> None:
        parameters = self.all_parameters
        sum_gradients(parameters)
        for parameter in parameters:
            gradient = parameter.grad
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient / self.counters["scale"]
        for member in self.parameters if self.settings.clip else ():
            nn.utils.clip_grad_norm_([p for p in member if p not in self.unclipped], self.settings.clip)
        self.result = _Result(loss.mean(), [p.grad for p in parameters if p.grad is not None])
        self.zero_grad()


def _late_in_training(optimiser: Optimiser) -> None:
    """Terms that start half way, such as RMLVQA's instance margin, must be checked too."""
    optimiser.counters["step"].fill_(3 * optimiser.steps // 4)
    optimiser.counters["scale"].fill_(_LOSS_SCALE)
    optimiser.refresh()


@contextmanager
def _restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in saved:
            tensor.detach().copy_(value)


def _gradients(step: EagerStep, indices: Indices, dtype: torch.dtype, compiled: bool) -> _Result:
    optimiser = _GradientsOnly(step.model, step.optimiser.steps, loss_scaling=False)
    _late_in_training(optimiser)
    with _restoring(step.model.buffers()):
        EagerStep(step.model, optimiser, step.batches, dtype, compiled)(indices, 0)
    return optimiser.result


def _relative(difference: Tensor, size: Tensor) -> float:
    return 0.0 if difference == 0 else (difference / size).item()


def _distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    return torch.stack([(a.detach().float() - b.detach()).norm() for a, b in zip(first, second, strict=True)])


def _take_tuned_step(step: EagerStep, optimiser: TunedOptimiser, indices: Indices) -> tuple[_Result | None, float]:
    """One real step, which is then undone. Its gradient shows in the first moment, and there is none if it overflowed.

    The second result is how far its update is from the plain optimiser's on that gradient.
    """
    parameters = optimiser.all_parameters
    with _restoring([*parameters, *step.model.buffers(), *optimiser.state().values()]):
        _late_in_training(optimiser)
        step(indices, 0)
        gradients = [optimiser.fused.moments[parameter][0] / (1 - 0.9) for parameter in parameters]
        loss, skipped = optimiser.counters["loss_sum"].clone(), not optimiser.counters["updates"]
        taken = optimiser.counters["updates"] + optimiser.counters["streak"] == 1
        updated = [parameter.detach().clone() for parameter in parameters]
        cast = [w.parameter if w.gain is None else w.parameter * w.gain / w.parameter.norm() for w in optimiser.weights]
        cast_error = _relative(_distance(optimiser.fused.working, cast).norm(), nn.utils.get_total_norm(cast))
    optimiser.refresh()
    if not taken:
        raise Disagreement("on the first batch it did not reach the optimiser")
    if skipped:
        return None, 0.0

    plain, moved = Optimiser(step.model, optimiser.steps, loss_scaling=False), _distance(updated, parameters).norm()
    with _restoring(parameters), fk.backend("reference"):
        _late_in_training(plain)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient * _LOSS_SCALE
        plain.apply(loss)
        rounding = 1e-4 * nn.utils.get_total_norm(updated)
        update_error = _relative(_distance(updated, parameters).norm(), moved + rounding)
    plain.zero_grad()
    return _Result(loss, gradients), max(update_error, cast_error)


@contextmanager
def _same_dropout(step: EagerStep, indices: Indices) -> Iterator[None]:
    """A GPU's dropout mask depends on the dtype, so here each nn.Dropout draws in the one that the step gives it."""
    dtypes: dict[nn.Module, torch.dtype] = {}
    layers = [module for module in step.model.modules() if isinstance(module, nn.Dropout)]
    with ExitStack() as hooks:
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda layer, x: x[0].to(dtypes.setdefault(layer, x[0].dtype)))
            hooks.enter_context(hook)
        step.batches.advance(indices)
        with step.computing(), _restoring(step.model.buffers()), torch.no_grad():
            step.model.sample_losses(step.batches.part(0), step.optimiser.progress)
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda layer, x, output: output.float()))
        yield


@contextmanager
def _without_dropout(model: VQAModel) -> Iterator[None]:
    """Margin noise is the same on every back end, and stays on. Not every library's dropout is."""
    model.eval()
    for member in model.members:
        member.method.training = True
    try:
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN's recurrent layers have no gradient in eval mode
            yield
    finally:
        model.train()


@torch.no_grad()
def _evaluation_error(step: EagerStep, indices: Indices) -> float:
    """Evaluation runs the kernels in float32, and so is other code than a step in half precision."""
    model, batch = step.model, step.batches.collator.batch(indices[:_FEW_ROWS])
    with _without_dropout(model):
        features = model.encode(batch)
        with fk.backend("reference"):
            expected = model.encode(batch)
    return _relative(_distance(features, expected).norm(), nn.utils.get_total_norm(expected))


def check_step(step: EagerStep, indices: Indices) -> dict[str, float]:
    """Returns the relative errors, or raises `Disagreement`. The model and the optimiser end as they were."""
    optimiser, errors = step.optimiser, {}
    if isinstance(optimiser, TunedOptimiser):
        result, errors["update"] = _take_tuned_step(step, optimiser, indices)
        with _same_dropout(step, indices), fk.backend("reference"):
            expected = _gradients(step, indices, torch.float32, compiled=False)
    else:  # its update is torch's own
        with _without_dropout(step.model):
            result = _gradients(step, indices[:_FEW_ROWS], step.dtype, step.compiled)
            with fk.backend("reference"):
                expected = _gradients(step, indices[:_FEW_ROWS], torch.float32, compiled=False)
    if anyone(not expected.loss.isfinite())[0]:
        raise InputError("the first batch's loss is not finite, even in plain float32 PyTorch")

    errors["evaluation"] = _evaluation_error(step, indices)
    if result is not None and nn.utils.get_total_norm(result.gradients).isfinite():
        # Each tensor is held to its own size, or a fault in one layer would hide behind the others.
        sizes = torch.stack([gradient.norm() for gradient in expected.gradients])
        floor = 0.25 * sizes.norm().clamp_min(1e-3)
        errors["gradient"] = (_distance(result.gradients, expected.gradients) / sizes.clamp_min(floor)).max().item()
        errors["loss"] = _relative((result.loss - expected.loss).abs(), expected.loss.abs().clamp_min(1))
    elif step.dtype != torch.float16:  # there, loss scaling deals with an overflow
        errors["gradient"] = float("nan")

    float32 = _FULL if torch.get_float32_matmul_precision() == "highest" else _MIXED  # TF32 rounds as float16 does
    limits = (float32 if step.dtype == torch.float32 else _MIXED) | {"update": _UPDATE, "evaluation": float32["loss"]}
    wrong = [f"{error:.1e} in the {name}" for name, error in errors.items() if not error <= limits[name]]
    if wrong:
        raise Disagreement(f"on the first batch it differs from plain PyTorch by {' and '.join(wrong)}")
    return errors
