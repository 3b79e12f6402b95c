"""The first-batch check: before training, does the chosen step do to this model what plain PyTorch does?

The whole step is compared: its loss, its gradient and its update. That shows faults of a CUDA graph, a compiler, a
library or the optimiser. But there a small term's gradient hides in the rounding of the others, and clipping hides a
common factor. So each fused operator is also compared with its reference, on the inputs that it gets in this step.
Evaluation runs other code than training does, and is compared too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastvqa.data.feature_readers import Indices
from fastvqa.engine.device import allows_low_precision_matmul, plain_pytorch, uses_cudnn
from fastvqa.engine.optimiser import FusedStepOptimiser
from fastvqa.engine.step import Step
from fastvqa.engine.trial_steps import StepResult, operator_errors, real_step, reference_step, relative_error
from fastvqa.methods.model import VQAModel
from fastvqa.utils.distributed import all_gather_objects, any_rank
from fastvqa.utils.errors import InputError

# The largest relative errors that pass. Rounding flips some ReLUs, which the whole gradient feels more than the loss.
_FLOAT32_LIMITS = {"loss": 1e-4, "gradient": 1e-2, "operators": 1e-2, "update": 1e-2}
_LOW_PRECISION_LIMITS = {"loss": 3e-2, "gradient": 0.3, "operators": 0.1, "update": 1e-2}
_GRADIENT_FLOOR = 0.02  # a tensor's error is relative to at least this fraction of the whole gradient's norm
_LOSS_SCALES = (65536.0, 4096.0, 256.0, 16.0, 1.0, 1 / 16)  # float16 takes the first that does not overflow
_FEW_QUESTIONS = 16  # for a backbone that may be too large for a whole batch in float32
_MAX_FAULTS_NAMED = 3


class UnusableStep(Exception):
    """The step cannot be built, or does not give plain PyTorch's results."""


class _Errors(NamedTuple):
    """Relative errors against plain PyTorch."""

    of_step: dict[str, float]  # of the loss, the gradient, the update and the evaluation
    by_operator: dict[str, float]


def check_step(step: Step, indices: Indices) -> dict[str, float]:
    """Compare the step with plain PyTorch on this batch. The weights stay as they were.

    The optimiser must not have taken a step yet: the trial update is undone by setting its moments back to 0.

    Returns:
        The relative errors of the loss, the gradient, the update, the evaluation and the worst of the operators.

    Raises:
        UnusableStep: In every process, if an error is NaN or past its limit in any.
        InputError: If the loss is not finite even in plain PyTorch.
    """
    errors = _measure(step, indices)
    limits = _limits(step)
    faults = []
    for name, error in errors.by_operator.items():
        if error > limits["operators"]:  # a NaN has been recorded as infinity
            faults.append(f"{error:.1e} in the gradient of {name}")
    for name, error in errors.of_step.items():
        if not error <= limits[name]:  # so that NaN fails
            faults.append(f"{error:.1e} in the {name}")

    for process_faults in all_gather_objects(faults):
        if process_faults:
            named = " and ".join(process_faults[:_MAX_FAULTS_NAMED])
            raise UnusableStep(f"on the first batch it differs from plain PyTorch by {named}")
    return errors.of_step | {"operators": max(errors.by_operator.values(), default=0.0)}


def _limits(step: Step) -> dict[str, float]:
    """Return the largest error that each comparison may have, in this step's precision."""
    # TF32 rounds as float16 does, and cuDNN takes it by default.
    uses_tf32 = allows_low_precision_matmul(step.device) or uses_cudnn(step.model, step.device)
    float32_limits = _LOW_PRECISION_LIMITS if uses_tf32 else _FLOAT32_LIMITS
    training_limits = float32_limits if step.dtype == torch.float32 else _LOW_PRECISION_LIMITS
    return training_limits | {"evaluation": float32_limits["loss"]}  # evaluation is always in float32


def _measure(step: Step, indices: Indices) -> _Errors:
    """Take the trial steps and compare them. Every process must take the same way through here."""
    with ExitStack() as stack:
        if isinstance(step.optimiser, FusedStepOptimiser):
            with _same_dropout(step, indices):
                expected = reference_step(step, indices)
        else:  # the eager step, which also serves large backbones and those with a library's own dropout
            indices = indices[:_FEW_QUESTIONS]
            stack.enter_context(_without_dropout(step.model))
            expected = reference_step(step, indices)
        if not _is_finite_in_every_process(expected.loss):
            raise InputError("the first batch's loss is not finite, even in plain float32 PyTorch")

        loss_scales = _LOSS_SCALES if step.dtype == torch.float16 else (1.0,)
        for loss_scale in loss_scales:
            found, update_error = real_step(step, indices, loss_scale)
            if _is_finite_in_every_process(found.loss):  # `real_step` reports a NaN loss if the gradients overflow
                break
        by_operator = operator_errors(step, indices, loss_scale)

    of_step = {
        "loss": ((found.loss - expected.loss).abs() / expected.loss.abs().clamp_min(1)).item(),
        "gradient": _gradient_error(found, expected),
        "update": update_error,
        "evaluation": _evaluation_error(step, indices),
    }
    return _Errors(of_step, by_operator)


def _is_finite_in_every_process(loss: Tensor) -> bool:
    (any_not_finite,) = any_rank(not loss.isfinite())
    return not any_not_finite


def _gradient_error(found: StepResult, expected: StepResult) -> float:
    """Return the largest error of any one tensor, since in a sum a fault in one layer would hide behind the others."""
    floor = _GRADIENT_FLOOR * nn.utils.get_total_norm(expected.gradients).clamp_min(1e-3)
    pairs = zip(found.gradients, expected.gradients, strict=True)
    errors = [(ours - right).norm() / right.norm().clamp_min(floor) for ours, right in pairs]
    return torch.stack(errors).max().item()


@torch.no_grad()
def _evaluation_error(step: Step, indices: Indices) -> float:
    """Return the error of the backbone's output in evaluation, which runs the kernels in float32."""
    model = step.model
    batch = step.batches.collator.batch(indices[:_FEW_QUESTIONS])
    with _without_dropout(model):
        found = model.encode(batch)
        with plain_pytorch():
            expected = model.encode(batch)
    return relative_error(found, expected)


@contextmanager
def _same_dropout(step: Step, indices: Indices) -> Iterator[None]:
    """Make a float32 pass draw the dropout masks that `step` draws. On a GPU, a mask depends on the dtype.

    One forward pass of the step records the dtype that each nn.Dropout is given. Within the context, each then casts
    its input to that dtype, and its output back to float32.
    """
    dtypes: dict[nn.Module, torch.dtype] = {}

    def to_recorded_dtype(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0].to(dtypes.setdefault(layer, inputs[0].dtype))

    def to_float32(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output.float()

    layers = [module for module in step.model.modules() if isinstance(module, nn.Dropout)]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(to_recorded_dtype))
        step.batches.advance(indices)
        with step.without_updates(), step.forward_context():
            step.model.sample_losses(step.batches.part(0), step.optimiser.progress)
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(to_float32))
        yield


@contextmanager
def _without_dropout(model: VQAModel) -> Iterator[None]:
    """Turn dropout off, since a library's own dropout may draw other masks on another back end.

    The noise that a method adds to its loss's margins is the same on every back end, and so stays on.
    """
    model.eval()
    for member in model.members:
        member.method.training = True  # the method alone, and not its layers
    # cuDNN's recurrent layers have a gradient only in training mode.
    recurrent_dropout = {layer: layer.dropout for layer in model.modules() if isinstance(layer, nn.RNNBase)}
    for layer in recurrent_dropout:
        layer.training = True
        layer.dropout = 0.0
    try:
        yield
    finally:
        model.train()
        for layer, dropout in recurrent_dropout.items():
            layer.dropout = dropout
