"""Chooses the fastest step that this hardware is shown to compute rightly."""

import torch

import fastvqa_kernels as fk
from fastvqa.engine.batches import choose_batches, input_dtype
from fastvqa.engine.first_batch import UnusableStep, check_step
from fastvqa.engine.optimiser import ApexOptimiser, FusedStepOptimiser, Optimiser
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step import CUDAGraphStep, Step
from fastvqa.methods.model import VQAModel
from fastvqa.utils.console import log
from fastvqa.utils.distributed import rank, world_size
from fastvqa.utils.errors import InputError, one_line


def _uses_apex(model: VQAModel) -> bool:
    return model.settings.optimiser.startswith("apex")


def _is_captured(model: VQAModel, compiled: bool | None) -> bool:
    return model.backbone.capturable and not _uses_apex(model) and model.device.type == "cuda" and compiled is not False


def eager_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool) -> Step:
    """The model's own weights under autocast."""
    optimiser = (ApexOptimiser if _uses_apex(model) else Optimiser)(model, sampler.steps, dtype)
    return Step(model, optimiser, choose_batches(sampler, input_dtype(model, dtype), compiled), dtype, compiled)


def fastest_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> Step:
    """`compiled` adds torch.compile if true, and also forgoes the CUDA graph if false."""
    if _uses_apex(model) or not model.backbone.capturable:
        return eager_step(model, sampler, dtype, bool(compiled))
    static = bool(compiled) or fk.backend_for(model.counts) == "triton"
    batches = choose_batches(sampler, input_dtype(model, dtype), static)
    kind = CUDAGraphStep if _is_captured(model, compiled) else Step
    return kind(model, FusedStepOptimiser(model, sampler.steps, dtype), batches, dtype, bool(compiled))


def choose_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> tuple[Step, str]:
    """A step that is warmed up and checked, and the back end under which the rest of the run must go."""
    backend = fk.backend_for(model.counts)
    if backend == "reference":
        step = eager_step(model, sampler, dtype, bool(compiled))
        step.warm_up(sampler.epoch(0)[0])
        return step, backend
    if compiled or _is_captured(model, compiled):
        try:
            return _checked_step(model, sampler, dtype, compiled), backend
        except UnusableStep as cause:
            log(f"the {'compiled' if compiled else 'captured'} step is not used, since {cause}. Trying it eagerly")
    try:
        return _checked_step(model, sampler, dtype, compiled=False), backend
    except UnusableStep as cause:
        if fk.forced_backend():
            raise fk.BackendError(f"the step on the forced {backend} back end is unusable: {cause}") from None
        log(f"the step on the {backend} back end is not used, since {cause}. Training on the slower plain step instead")
    with fk.backend("reference"):
        return eager_step(model, sampler, dtype, compiled=False), "reference"


def _checked_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> Step:
    """Raises `UnusableStep` in every process if the step is unusable in any."""
    first = sampler.epoch(0)[0]
    try:
        step = fastest_step(model, sampler, dtype, compiled)
        step.warm_up(first)
        errors = check_step(step, first)
    except (UnusableStep, InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # compilers, drivers and libraries each raise their own
        if world_size() > 1:  # the others may be waiting in a collective, where nothing can reach them
            raise InputError(
                f"process {rank()} cannot build the step ({one_line(error)}). "
                "Try --no-compile, or FASTVQA_BACKEND=reference for plain PyTorch"
            ) from error
        raise UnusableStep(f"it cannot be built here: {one_line(error)}") from error
    log("first batch against plain PyTorch: " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    return step


def step_kind(step: Step) -> str:
    if isinstance(step, CUDAGraphStep):
        return "captured"
    return "tuned" if isinstance(step.optimiser, FusedStepOptimiser) else "plain"
