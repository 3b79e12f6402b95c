"""Chooses the fastest step that this hardware is shown to compute rightly."""

import torch

import fastvqa_kernels as fk
from fastvqa.methods.ensemble import VQAModel
from fastvqa.settings import ADAM_BETA2
from fastvqa.training.batches import choose_batches
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.sampler import BatchSampler
from fastvqa.training.selfcheck import Disagreement, check_step
from fastvqa.training.step import CapturedStep, EagerStep
from fastvqa.training.tuned_optimiser import MOMENT_NAMES, TunedOptimiser
from fastvqa.utils.console import log
from fastvqa.utils.distributed import rank, world_size
from fastvqa.utils.errors import InputError, one_line


def plain_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool) -> EagerStep:
    """The model's own weights under autocast, and an optimiser made of torch's calls."""
    optimiser = Optimiser(model, sampler.steps, loss_scaling=dtype == torch.float16)
    return EagerStep(model, optimiser, choose_batches(sampler, dtype, static=compiled), dtype, compiled)


def _is_tuned(model: VQAModel) -> bool:
    fusable = model.settings.optimiser in MOMENT_NAMES and model.settings.adam_beta2 == ADAM_BETA2
    return model.members[0].backbone.capturable and fusable


def _is_captured(model: VQAModel, compiled: bool | None) -> bool:
    return _is_tuned(model) and model.counts.is_cuda and compiled is not False


def fastest_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> EagerStep:
    """`compiled` adds torch.compile if true, and also forgoes the CUDA graph if false."""
    if not _is_tuned(model):
        return plain_step(model, sampler, dtype, bool(compiled))
    batches = choose_batches(sampler, dtype, static=bool(compiled) or fk.backend_for(model.counts) == "triton")
    kind = CapturedStep if _is_captured(model, compiled) else EagerStep
    return kind(model, TunedOptimiser(model, sampler.steps, dtype), batches, dtype, bool(compiled))


def choose_step(
    model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None
) -> tuple[EagerStep, str]:
    """A step that is warmed up and checked, and the back end under which the rest of the run must go."""
    backend, first = fk.backend_for(model.counts), sampler.epoch(0)[0]
    if backend == "reference":
        step = plain_step(model, sampler, dtype, bool(compiled))
        step.warm_up(first)
        return step, backend

    is_eager = not (compiled or _is_captured(model, compiled))
    for attempt in [compiled] if is_eager else [compiled, False]:
        try:
            return _checked_step(model, sampler, dtype, attempt), backend
        except Disagreement as error:
            cause = str(error)
        if attempt is not False and not is_eager:
            log(f"the {'compiled' if compiled else 'captured'} step is not used, since {cause}. Trying it eagerly")
    if fk.forced_backend():
        raise fk.BackendError(f"the step on the forced {backend} back end is unusable: {cause}")
    log(f"the step on the {backend} back end is not used, since {cause}. Training on the slower plain step instead")
    return plain_step(model, sampler, dtype, compiled=False), "reference"


def _checked_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> EagerStep:
    """Raises `Disagreement` in every process if the step is unusable in any."""
    first = sampler.epoch(0)[0]
    try:
        step = fastest_step(model, sampler, dtype, compiled)
        step.warm_up(first)
        errors = check_step(step, first)
    except (Disagreement, InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # compilers, drivers and libraries each raise their own
        if world_size() > 1:  # the others may be waiting in a collective, where nothing can reach them
            raise InputError(
                f"process {rank()} cannot build the step ({one_line(error)}). "
                "Try --no-compile, or FASTVQA_BACKEND=reference for plain PyTorch"
            ) from error
        raise Disagreement(f"it cannot be built here: {one_line(error)}") from error
    log("first batch against plain PyTorch: " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    return step


def describe(step: EagerStep) -> str:
    if isinstance(step, CapturedStep):
        return "captured"
    return "tuned" if isinstance(step.optimiser, TunedOptimiser) else "plain"
