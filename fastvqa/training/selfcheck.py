"""Before training: does the step that will train do to this model what plain PyTorch does?

Two things are compared. The whole step shows faults of a graph, a compiler, a library or the optimiser. But there a
small term's gradient hides in the rounding of the others, and clipping hides a common factor. So each fused operator
is also held to its reference, on the inputs that it gets in this step.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.sources import Indices
from fastvqa.methods.ensemble import VQAModel
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.step import EagerStep
from fastvqa.training.tuned_optimiser import TunedOptimiser
from fastvqa.utils.distributed import anyone, collect, sum_gradients
from fastvqa.utils.errors import InputError

# The largest relative errors. Rounding flips some ReLUs, which the whole gradient feels more than the loss.
_FULL = {"loss": 1e-4, "gradient": 1e-2, "operators": 1e-2, "update": 1e-2}
_MIXED = {"loss": 3e-2, "gradient": 0.3, "operators": 0.1, "update": 1e-2}
_FLOOR = 0.02  # of the whole gradient's norm: a tensor's error is relative to at least this
_LOSS_SCALES = (65536.0, 4096.0, 256.0, 16.0, 1.0, 1 / 16)  # float16 takes the first that does not overflow
_FEW_ROWS = 16  # for a backbone that may be too large for a whole batch in float32


class Disagreement(Exception):
    """The step does not give plain PyTorch's results."""


@contextmanager
def plain_pytorch() -> Iterator[None]:
    """Neither our kernels nor cuDNN's."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with fk.backend("reference"):
            yield
    finally:
        torch.backends.cudnn.enabled = before


class _Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]  # clipped

    @property
    def is_finite(self) -> bool:
        return bool((self.loss + nn.utils.get_total_norm(self.gradients)).isfinite())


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


def _late_in_training(optimiser: Optimiser, loss_scale: float) -> None:
    """Terms that start half way, such as RMLVQA's instance margin, must be checked too."""
    optimiser.counters["step"].fill_(3 * optimiser.steps // 4)
    optimiser.counters["scale"].fill_(loss_scale)
    optimiser.refresh()


@contextmanager
def _restoring(tensors: Iterable[Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in saved:
            tensor.detach().copy_(value)


def _gradients(step: EagerStep, indices: Indices, dtype: torch.dtype, compiled: bool, loss_scale: float) -> _Result:
    optimiser = _GradientsOnly(step.model, step.optimiser.steps, loss_scaling=False)
    _late_in_training(optimiser, loss_scale)
    with _restoring(step.model.buffers()):
        EagerStep(step.model, optimiser, step.batches, dtype, compiled)(indices, 0)
    return optimiser.result


def _relative(difference: Tensor, size: Tensor) -> float:
    return 0.0 if difference == 0 else (difference / size).item()


def _distance(first: Iterable[Tensor], second: Iterable[Tensor]) -> Tensor:
    return torch.stack([(a.detach().float() - b.detach()).norm() for a, b in zip(first, second, strict=True)])


def _take_tuned_step(
    step: EagerStep, optimiser: TunedOptimiser, indices: Indices, loss_scale: float
) -> tuple[_Result, float]:
    """One real step, which is then undone. Its gradient shows in the first moment.

    The second result is how far its update is from the plain optimiser's on that gradient.
    """
    parameters = optimiser.all_parameters
    with _restoring([*parameters, *step.model.buffers(), *optimiser.state().values()]):
        _late_in_training(optimiser, loss_scale)
        step(indices, 0)
        gradients = [optimiser.fused.moments[parameter][0] / (1 - 0.9) for parameter in parameters]
        loss = optimiser.counters["loss_sum"].where(optimiser.counters["updates"] == 1, torch.nan)
        updated = [parameter.detach().clone() for parameter in parameters]
        cast = [w.parameter if w.gain is None else w.parameter * w.gain / w.parameter.norm() for w in optimiser.weights]
        cast_error = _relative(_distance(optimiser.fused.working, cast).norm(), nn.utils.get_total_norm(cast))
    optimiser.refresh()

    plain, moved = Optimiser(step.model, optimiser.steps, loss_scaling=False), _distance(updated, parameters).norm()
    with _restoring(parameters), plain_pytorch():
        _late_in_training(plain, 1.0)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        plain.apply(loss)
        rounding = 1e-4 * nn.utils.get_total_norm(updated)
        update_error = _relative(_distance(updated, parameters).norm(), moved + rounding)
    plain.zero_grad()
    return _Result(loss, gradients), max(update_error, cast_error)


def _operator_errors(step: EagerStep, indices: Indices, loss_scale: float) -> dict[str, float]:
    """From an eager pass with the step's own weights, shapes and precision, which so takes the same kernels."""
    eager = EagerStep(step.model, step.optimiser, step.batches, step.dtype)
    with eager.leaving_no_trace(), fk.gradient_errors() as errors:
        _late_in_training(step.optimiser, loss_scale)
        eager(indices, 0)
    return errors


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
    # cuDNN's recurrent layers have a gradient only in training mode.
    recurrent = {layer: layer.dropout for layer in model.modules() if isinstance(layer, nn.RNNBase)}
    for layer in recurrent:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        model.train()
        for layer, dropout in recurrent.items():
            layer.dropout = dropout


@torch.no_grad()
def _evaluation_error(step: EagerStep, indices: Indices) -> float:
    """Evaluation runs the kernels in float32, and so is other code than a step in half precision."""
    model, batch = step.model, step.batches.collator.batch(indices[:_FEW_ROWS])
    with _without_dropout(model):
        features = model.encode(batch)
        with plain_pytorch():
            expected = model.encode(batch)
    return _relative(_distance(features, expected).norm(), nn.utils.get_total_norm(expected))


def _float32_limits(model: VQAModel) -> dict[str, float]:
    """TF32 rounds as float16 does. cuDNN takes it by default."""
    has_cudnn_layers = any(isinstance(layer, nn.RNNBase | nn.Conv1d | nn.Conv2d) for layer in model.modules())
    uses_tf32 = torch.get_float32_matmul_precision() != "highest" or (model.counts.is_cuda and has_cudnn_layers)
    return _MIXED if uses_tf32 else _FULL


def _errors(step: EagerStep, indices: Indices) -> tuple[dict[str, float], dict[str, float]]:
    """Those of the whole step, and those of each operator. Every process takes the same way through here."""
    optimiser, errors = step.optimiser, {}
    is_tuned = isinstance(optimiser, TunedOptimiser)
    indices = indices if is_tuned else indices[:_FEW_ROWS]
    with _same_dropout(step, indices) if is_tuned else _without_dropout(step.model), plain_pytorch():
        expected = _gradients(step, indices, torch.float32, compiled=False, loss_scale=1.0)
    if anyone(not expected.loss.isfinite())[0]:
        raise InputError("the first batch's loss is not finite, even in plain float32 PyTorch")

    with nullcontext() if is_tuned else _without_dropout(step.model):
        for loss_scale in _LOSS_SCALES if step.dtype == torch.float16 else [1.0]:
            if isinstance(optimiser, TunedOptimiser):
                result, errors["update"] = _take_tuned_step(step, optimiser, indices, loss_scale)
            else:  # its update is torch's own
                result = _gradients(step, indices, step.dtype, step.compiled, loss_scale)
            if not anyone(not result.is_finite)[0]:
                break
        by_operator = _operator_errors(step, indices, loss_scale)

    # Each tensor is held to its own size, or a fault in one layer would hide behind the others.
    sizes = torch.stack([gradient.norm() for gradient in expected.gradients])
    floor = _FLOOR * sizes.norm().clamp_min(1e-3)
    errors["gradient"] = (_distance(result.gradients, expected.gradients) / sizes.clamp_min(floor)).max().item()
    errors["loss"] = _relative((result.loss - expected.loss).abs(), expected.loss.abs().clamp_min(1))
    errors["evaluation"] = _evaluation_error(step, indices)
    return errors, by_operator


def check_step(step: EagerStep, indices: Indices) -> dict[str, float]:
    """Returns the relative errors, or raises `Disagreement` in every process. It leaves no trace in the run."""
    errors, by_operator = _errors(step, indices)
    float32 = _float32_limits(step.model)
    limits = (float32 if step.dtype == torch.float32 else _MIXED) | {"evaluation": float32["loss"]}
    wrong = [
        f"{error:.1e} in the gradient of {name}" for name, error in by_operator.items() if error > limits["operators"]
    ]
    wrong += [f"{error:.1e} in the {name}" for name, error in errors.items() if not error <= limits[name]]
    if wrong := next(filter(None, collect(wrong)), []):
        raise Disagreement(f"on the first batch it differs from plain PyTorch by {' and '.join(wrong[:3])}")
    return errors | {"operators": max(by_operator.values(), default=0.0)}
