"""Before training: does the step that will train do to this model what plain PyTorch does?

Two things are compared. The whole step shows faults of a graph, a compiler, a library or the optimiser. But there a
small term's gradient hides in the rounding of the others, and clipping hides a common factor. So each fused operator
is also held to its reference, on the inputs that it gets in this step.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.feature_readers import Indices
from fastvqa.engine.device import allows_low_precision_matmul, plain_pytorch, uses_cudnn
from fastvqa.engine.optimiser import FusedStepOptimiser, Optimiser
from fastvqa.engine.step import Step
from fastvqa.methods.model import VQAModel
from fastvqa.utils.distributed import all_gather_objects, any_rank, sum_over_processes
from fastvqa.utils.errors import InputError

# The largest relative errors. Rounding flips some ReLUs, which the whole gradient feels more than the loss.
_FULL = {"loss": 1e-4, "gradient": 1e-2, "operators": 1e-2, "update": 1e-2}
_MIXED = {"loss": 3e-2, "gradient": 0.3, "operators": 0.1, "update": 1e-2}
_FLOOR = 0.02  # of the whole gradient's norm: a tensor's error is relative to at least this
_LOSS_SCALES = (65536.0, 4096.0, 256.0, 16.0, 1.0, 1 / 16)  # float16 takes the first that does not overflow
_FEW_ROWS = 16  # for a backbone that may be too large for a whole batch in float32


class UnusableStep(Exception):
    """The step does not give plain PyTorch's results."""


class _Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]  # clipped, and on the CPU, since a large model may fill its GPU


class _TorchGradients(Optimiser):
    """Stands in for an optimiser. It clips with torch's own function, leaves a `result`, and changes no weight."""

    def __init__(self, optimiser: Optimiser) -> None:
        self.weights, self.clip, self.progress = optimiser.weights, optimiser.settings.clip, optimiser.progress
        self.counters = {"scale": torch.ones_like(optimiser.progress)}

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.parameter.grad = torch.zeros_like(weight.parameter)

    def update(self, loss: Tensor) -> None:
        gradients: list[Any] = [weight.parameter.grad for weight in self.weights.values()]
        for gradient in gradients:
            sum_over_processes(gradient)
        for group in {weight.clip_group for weight in self.weights.values() if self.clip} - {None}:
            nn.utils.clip_grad_norm_([w.parameter for w in self.weights.values() if w.clip_group == group], self.clip)
        self.result = _Result(loss.mean().cpu(), [gradient.cpu() for gradient in gradients])
        for weight in self.weights.values():
            weight.parameter.grad = None


@contextmanager
def _late_in_training(step: Step, loss_scale: float = 1.0) -> Iterator[None]:
    """Holds updates back. Terms that start half way, such as RMLVQA's instance margin, must be checked too."""
    with step.without_updates():
        step.optimiser.counters["step"].fill_(3 * step.optimiser.steps // 4)
        step.optimiser.counters["scale"].fill_(loss_scale)
        step.optimiser.fused.refresh()
        yield


def _relative(found: Iterable[Tensor], expected: Iterable[Tensor], slack: Tensor | float = 0.0) -> float:
    norms = [((a.float() - b).norm().item(), b.norm().item()) for a, b in zip(found, expected, strict=True)]
    distance, size = torch.tensor(norms).norm(dim=0)
    return 0.0 if distance == 0 else (distance / (size + slack)).item()


def _expected(step: Step, indices: Indices) -> _Result:
    oracle = _TorchGradients(step.optimiser)
    with _late_in_training(step), plain_pytorch():
        Step(step.model, oracle, step.batches, torch.float32)(indices, 0)
    return oracle.result


@torch.no_grad()
def _torch_update(optimiser: Optimiser, weight: fk.Weight, before: Tensor, gradient: Tensor) -> Tensor:
    """What torch.optim adds to this weight in its first step."""
    parameter, lr = before.clone(), weight.lr * optimiser.schedule[3 * optimiser.steps // 4].item()
    parameter.grad = gradient
    if optimiser.settings.optimiser == "adamax":
        torch.optim.Adamax([parameter], lr, optimiser.betas).step()
    else:
        torch.optim.AdamW([parameter], lr, optimiser.betas, weight_decay=weight.weight_decay).step()
    return parameter - before


def _real_step(step: Step, indices: Indices, loss_scale: float) -> tuple[_Result, float]:
    """Takes one step and undoes it. The second result is how far its update is from torch's on the same gradient."""
    optimiser, weights = step.optimiser, list(step.optimiser.weights.values())
    before, errors = [weight.parameter.detach().to("cpu", copy=True) for weight in weights], [0.0]
    with _late_in_training(step, loss_scale):
        try:
            optimiser.counters["held"].zero_()
            step(indices, 0)
            loss = optimiser.counters["loss_sum"].where(optimiser.counters["updates"] == 1, torch.nan).cpu()
            gradients = [optimiser.first_gradient(weight.parameter).cpu() for weight in weights]
            if optimiser.settings.optimiser != "apex-lamb":  # which torch lacks
                moved = (w.parameter.detach().cpu() - start for w, start in zip(weights, before, strict=True))
                expected = map(partial(_torch_update, optimiser), weights, before, gradients)
                errors.append(_relative(moved, expected, slack=1e-4 * nn.utils.get_total_norm(before)))
            if isinstance(optimiser, FusedStepOptimiser):
                owners, working = zip(*optimiser.working_pairs, strict=True)
                wanted = (w.parameter * (1 if w.gain is None else w.gain / w.parameter.norm()) for w in owners)
                errors.append(_relative(working, wanted))
        finally:
            for weight, start in zip(weights, before, strict=True):
                weight.parameter.detach().copy_(start)
                for moment in optimiser.moments[weight.parameter]:
                    moment.zero_()
    return _Result(loss, gradients), float(np.max(errors))


def _operator_errors(step: Step, indices: Indices, loss_scale: float) -> dict[str, float]:
    """From an eager pass with the step's own weights, shapes and precision, which so takes the same kernels."""
    with _late_in_training(step, loss_scale), fk.gradient_errors() as errors:
        Step(step.model, step.optimiser, step.batches, step.dtype)(indices, 0)
    return errors


@contextmanager
def _same_dropout(step: Step, indices: Indices) -> Iterator[None]:
    """A GPU's dropout mask depends on the dtype, so here each nn.Dropout draws in the one that the step gives it."""
    dtypes: dict[nn.Module, torch.dtype] = {}
    layers = [module for module in step.model.modules() if isinstance(module, nn.Dropout)]
    with ExitStack() as hooks:
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda layer, x: x[0].to(dtypes.setdefault(layer, x[0].dtype)))
            hooks.enter_context(hook)
        step.batches.advance(indices)
        with step.without_updates(), step.forward_context():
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
def _evaluation_error(step: Step, indices: Indices) -> float:
    """Evaluation runs the kernels in float32, and so is other code than a step in half precision."""
    model, batch = step.model, step.batches.collator.batch(indices[:_FEW_ROWS])
    with _without_dropout(model):
        features = model.encode(batch)
        with plain_pytorch():
            expected = model.encode(batch)
    return _relative(features, expected)


def _float32_limits(model: VQAModel) -> dict[str, float]:
    """TF32 rounds as float16 does. cuDNN takes it by default."""
    uses_tf32 = allows_low_precision_matmul(model.device) or uses_cudnn(model, model.device)
    return _MIXED if uses_tf32 else _FULL


def _errors(step: Step, indices: Indices) -> tuple[dict[str, float], dict[str, float]]:
    """Those of the whole step, and those of each operator. Every process takes the same way through here."""
    is_tuned = isinstance(step.optimiser, FusedStepOptimiser)
    indices = indices if is_tuned else indices[:_FEW_ROWS]
    with _same_dropout(step, indices) if is_tuned else _without_dropout(step.model):
        expected = _expected(step, indices)
    if any_rank(not expected.loss.isfinite())[0]:
        raise InputError("the first batch's loss is not finite, even in plain float32 PyTorch")

    with nullcontext() if is_tuned else _without_dropout(step.model):
        for loss_scale in _LOSS_SCALES if step.dtype == torch.float16 else [1.0]:
            result, update_error = _real_step(step, indices, loss_scale)
            if not any_rank(not result.loss.isfinite())[0]:
                break
        by_operator = _operator_errors(step, indices, loss_scale)

    # Each tensor is held to its own size, or a fault in one layer would hide behind the others.
    floor = _FLOOR * nn.utils.get_total_norm(expected.gradients).clamp_min(1e-3)
    pairs = zip(result.gradients, expected.gradients, strict=True)
    errors = {
        "loss": ((result.loss - expected.loss).abs() / expected.loss.abs().clamp_min(1)).item(),
        "gradient": torch.stack([(a - b).norm() / b.norm().clamp_min(floor) for a, b in pairs]).max().item(),
        "update": update_error,
        "evaluation": _evaluation_error(step, indices),
    }
    return errors, by_operator


def check_step(step: Step, indices: Indices) -> dict[str, float]:
    """Returns the relative errors, or raises `UnusableStep` in every process. It leaves no trace in the run."""
    errors, by_operator = _errors(step, indices)
    float32 = _float32_limits(step.model)
    limits = (float32 if step.dtype == torch.float32 else _MIXED) | {"evaluation": float32["loss"]}
    wrong = [
        f"{error:.1e} in the gradient of {name}" for name, error in by_operator.items() if error > limits["operators"]
    ]
    wrong += [f"{error:.1e} in the {name}" for name, error in errors.items() if not error <= limits[name]]
    if wrong := next(filter(None, all_gather_objects(wrong)), []):
        raise UnusableStep(f"on the first batch it differs from plain PyTorch by {' and '.join(wrong[:3])}")
    return errors | {"operators": max(by_operator.values(), default=0.0)}
