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
from fastvqa.utils.distributed import collect
from fastvqa.utils.errors import InputError


def plain_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool) -> EagerStep:
    """The model's own weights under autocast, and an optimiser made of torch's calls."""
    optimiser = Optimiser(model, sampler.steps, loss_scaling=dtype == torch.float16)
    return EagerStep(model, optimiser, choose_batches(sampler, dtype, static=compiled), dtype, compiled)


def fastest_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> EagerStep:
    """`compiled` adds torch.compile if true, and also forgoes the CUDA graph if false."""
    fusable = model.settings.optimiser in MOMENT_NAMES and model.settings.adam_beta2 == ADAM_BETA2
    if not (model.members[0].backbone.capturable and fusable):
        return plain_step(model, sampler, dtype, bool(compiled))
    batches = choose_batches(sampler, dtype, static=bool(compiled) or fk.backend_for(model.counts) == "triton")
    kind = CapturedStep if model.counts.is_cuda and compiled is not False else EagerStep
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

    cause, errors = "", {}
    try:
        step = fastest_step(model, sampler, dtype, compiled)
        step.warm_up(first)
        errors = check_step(step, first)
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise  # the plain step would fare no better
    except Disagreement as error:
        cause = str(error)
    except Exception as error:  # compilers, drivers and libraries each raise their own
        cause = f"it cannot be built here: {type(error).__name__}: {' '.join(str(error).split())[-500:]}"
    cause = next(filter(None, collect(cause)), "")
    if not cause:
        log("first batch against plain PyTorch: " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
        return step, backend
    if fk.forced_backend():
        raise fk.BackendError(f"the step on the forced {backend} back end is unusable: {cause}")
    log(f"the step on the {backend} back end is not used, since {cause}. Training on the slower plain step instead")
    return plain_step(model, sampler, dtype, compiled=False), "reference"


def describe(step: EagerStep) -> str:
    if isinstance(step, CapturedStep):
        return "captured"
    return "tuned" if isinstance(step.optimiser, TunedOptimiser) else "plain"
