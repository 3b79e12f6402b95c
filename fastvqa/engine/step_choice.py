"""Chooses the fastest training step that agrees with plain PyTorch on this hardware.

There are three kinds of step, from the fastest to the slowest:

- The CUDA-graph step replays the fused step from a CUDA graph.
- The fused step computes with copies of the weights that the optimiser has already normalised and cast. It needs a
  `capturable` backbone, which uses every parameter and never waits for the device.
- The eager step computes with the model's own weights under autocast.

Throughout, `compiled` is the user's choice: True adds torch.compile, False turns the CUDA graph off, and None does
neither.
"""

import torch

import fastvqa_kernels as fk
from fastvqa.engine.batches import choose_batches, input_dtype
from fastvqa.engine.first_batch import UnusableStep, check_step
from fastvqa.engine.optimiser import ApexOptimiser, FusedStepOptimiser, Optimiser
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step import CUDAGraphStep, Step
from fastvqa.methods.model import VQAModel
from fastvqa.utils.console import debug, log, warn
from fastvqa.utils.distributed import rank, world_size
from fastvqa.utils.errors import InputError, one_line

# From the value of `step` in metrics.json to the name that messages use.
STEP_NAMES = {"captured": "CUDA-graph", "tuned": "fused", "plain": "eager"}


def choose_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> tuple[Step, str]:
    """Build steps from the fastest down, until one passes the first-batch check. The last resort is plain PyTorch.

    Returns:
        The step, warmed up, and the name of the operators' back end that the rest of the run must use.

    Raises:
        fk.BackendError: If the user has forced a back end, and no step passes on it.
    """
    backend = fk.backend_for(model.counts)
    if backend == "reference":  # which is plain PyTorch, and so needs no check
        step = eager_step(model, sampler, dtype, bool(compiled))
        step.warm_up(sampler.epoch(0)[0])
        return step, backend

    if compiled or _uses_cuda_graph(model, compiled):
        try:
            return _checked_step(model, sampler, dtype, compiled), backend
        except UnusableStep as cause:
            kind = "compiled" if compiled else "CUDA-graph"
            warn(f"the {kind} step is not used, since {cause}. Trying it with no compiler and no CUDA graph")

    try:
        return _checked_step(model, sampler, dtype, compiled=False), backend
    except UnusableStep as cause:
        if fk.forced_backend():
            raise fk.BackendError(f"the step on the forced {backend} back end is unusable: {cause}") from None
        warn(f"the step on the {backend} back end is not used, since {cause}. Training on slower plain PyTorch instead")

    with fk.backend("reference"):
        return eager_step(model, sampler, dtype, compiled=False), "reference"


def fastest_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> Step:
    """Build the fastest kind of step that this model and device allow, without checking it."""
    if not _allows_fused_step(model):
        return eager_step(model, sampler, dtype, bool(compiled))
    needs_static_shapes = bool(compiled) or fk.backend_for(model.counts) == "triton"
    batches = choose_batches(sampler, input_dtype(model, dtype), needs_static_shapes)
    optimiser = FusedStepOptimiser(model, sampler.steps, dtype)
    step_class = CUDAGraphStep if _uses_cuda_graph(model, compiled) else Step
    return step_class(model, optimiser, batches, dtype, bool(compiled))


def eager_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool) -> Step:
    """Build the step that computes with the model's own weights under autocast."""
    optimiser_class = ApexOptimiser if _uses_apex(model) else Optimiser
    optimiser = optimiser_class(model, sampler.steps, dtype)
    batches = choose_batches(sampler, input_dtype(model, dtype), static=compiled)
    return Step(model, optimiser, batches, dtype, compiled)


def step_kind(step: Step) -> str:
    """Return the kind of a step as metrics.json spells it, which is a key of `STEP_NAMES`."""
    if isinstance(step, CUDAGraphStep):
        return "captured"
    if isinstance(step.optimiser, FusedStepOptimiser):
        return "tuned"
    return "plain"


def _uses_apex(model: VQAModel) -> bool:
    return model.settings.optimiser.startswith("apex")


def _allows_fused_step(model: VQAModel) -> bool:
    return model.backbone.capturable and not _uses_apex(model)


def _uses_cuda_graph(model: VQAModel, compiled: bool | None) -> bool:
    return _allows_fused_step(model) and model.device.type == "cuda" and compiled is not False


def _checked_step(model: VQAModel, sampler: BatchSampler, dtype: torch.dtype, compiled: bool | None) -> Step:
    """Build, warm up and check the fastest step. Raise `UnusableStep` in every process if it is unusable in any."""
    first_batch = sampler.epoch(0)[0]
    try:
        step = fastest_step(model, sampler, dtype, compiled)
        step.warm_up(first_batch)
        errors = check_step(step, first_batch)
    except (UnusableStep, InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # compilers, drivers and libraries each raise their own
        if world_size() > 1:  # the others may be waiting in a collective, where nothing can reach them
            raise InputError(
                f"process {rank()} cannot build the step ({one_line(error)}). "
                "Try --no-compile, or FASTVQA_BACKEND=reference for plain PyTorch"
            ) from error
        raise UnusableStep(f"it cannot be built here: {one_line(error)}") from error
    log("checked: on the first batch, the fast kernels agree with plain PyTorch")
    debug("errors against plain PyTorch: " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items()))
    return step
