"""A run's optimiser: it gives each parameter its learning rate, and takes its gradient to `fk.FusedOptimiser`.

That operator unscales, clips and applies a gradient, or skips one that is not finite, all on the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.methods.model import VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.settings import Settings
from fastvqa.utils.distributed import sum_over_processes, world_size
from fastvqa.utils.errors import InputError


def lr_scales(settings: Settings, steps: int) -> Tensor:
    """Return [steps]: the factor by which each step multiplies the learning rates, with warm-up and decay."""
    step = torch.arange(steps)
    warmup_steps = round(settings.warmup * steps)
    warmed_up = ((step + 1) / max(warmup_steps, 1)).clamp_max(1)  # rises to 1 during warm-up
    remaining = ((steps - step) / max(steps - warmup_steps, 1)).clamp_max(1)  # falls from 1 after it
    scales = settings.warmup_from + (1 - settings.warmup_from) * warmed_up
    if settings.schedule == "linear":
        return scales * remaining
    if settings.schedule == "cosine":
        return scales * (1 - torch.cos(torch.pi * remaining)) / 2
    for fraction in settings.decay_at:  # which is empty under the constant schedule
        scales[round(fraction * steps) :] *= settings.decay_by
    return scales


def _named_weights(model: VQAModel) -> dict[str, fk.Weight]:
    """Return each trained parameter with how to train it, under the name that its moments have in a checkpoint.

    That name is `rule{member}.{number}`. The numbers count through the parameters in groups of equal learning rate and
    decay, so that order is part of the stored format.
    """
    settings = model.settings
    named = {}
    for member_index, member in enumerate(model.members):
        pretrained = set(member.backbone.pretrained_parameters())
        unclipped = set(member.method.unclipped_parameters())
        groups: dict[tuple[float, float], list[fk.Weight]] = {}
        for parameter in member.parameters():
            if not parameter.requires_grad:
                continue
            lr = settings.pretrained_lr if parameter in pretrained else settings.lr
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            clip_group = None if parameter in unclipped else member_index  # each member is clipped on its own
            groups.setdefault((lr, decay), []).append(fk.Weight(parameter, lr, decay, clip_group=clip_group))
        in_order = [weight for group in groups.values() for weight in group]
        for number, weight in enumerate(in_order):
            named[f"rule{member_index}.{number}"] = weight
    return named


class Optimiser:
    """The eager step's optimiser. A step calls `zero_grad`, then `collect` after each backward pass, then `update`.

    The model computes with its own weights, whose gradients add up directly in the optimiser's flat buffer. A parameter
    that a step does not use has the gradient 0.

    Args:
        model: What is trained. Its settings give the rule, the learning rates and the schedule.
        steps: The number of steps in the whole run.
        dtype: The precision of the forward pass. float16 turns loss scaling on.

    Attributes:
        fused: The `fk.FusedOptimiser` that does the work.
        counters: 0-d tensors on the device, such as `step`, `updates`, the loss `scale` and `loss_sum`.
        progress: A 0-d tensor with the fraction of the steps that is done.
        moments: The two running averages of each parameter.
    """

    def __init__(self, model: VQAModel, steps: int, dtype: torch.dtype) -> None:
        self.settings = model.settings
        self.steps = steps
        self.weights = _named_weights(model)
        self.schedule = lr_scales(model.settings, steps)
        self.betas = (0.9, model.settings.adam_beta2)
        self.fused = self._build_fused(model, dtype)
        self.counters = self.fused.counters
        self.progress = self.fused.progress
        self.moments = self.fused.moments

    def _build_fused(self, model: VQAModel, dtype: torch.dtype) -> fk.FusedOptimiser:
        return fk.FusedOptimiser(
            list(self.weights.values()),
            self.schedule,
            rule=self.settings.optimiser,
            betas=self.betas,
            clip=self.settings.clip,
            loss_scaling=dtype == torch.float16,
        )

    @contextmanager
    def working_weights(self) -> Iterator[None]:
        """Have the model hold the weights that a step computes with. Here those are its own."""
        yield

    def zero_grad(self) -> None:
        """Start a step: clear the flat gradient, and make each parameter's `grad` a view of it."""
        self._flat_gradient = self.fused.gradient.zero_()
        for weight, gradient in zip(self.weights.values(), self.fused.gradients, strict=True):
            weight.parameter.grad = gradient

    def collect(self) -> None:
        """Take the gradients of a backward pass. Here autograd has already added them to the flat gradient."""

    def update(self, loss: Tensor) -> None:
        """End a step: sum the gradient over the processes, and apply it. `loss` is each member's, unscaled."""
        sum_over_processes(self._flat_gradient)
        self.fused.step(self._flat_gradient, loss)

    def first_gradient(self, parameter: Tensor) -> Tensor:
        """Return the gradient, unscaled and clipped, that the first update applied. There must have been only one."""
        return self.fused.moments[parameter][0] / (1 - self.fused.betas[0])

    def state(self) -> dict[str, Tensor]:
        """Return the counters and the moments themselves, under their names in a checkpoint."""
        moment_names = ("mean", "peak") if self.settings.optimiser == "adamax" else ("exp_avg", "exp_avg_sq")
        state = dict(self.counters)
        for weight_name, weight in self.weights.items():
            for moment_name, moment in zip(moment_names, self.moments[weight.parameter], strict=True):
                state[f"{weight_name}.{moment_name}"] = moment
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Copy in what `state` returned earlier. Restore the model's weights first."""
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.fused.refresh()


class _Swap(NamedTuple):
    """A module's parameter, and what takes its place during the fused step's forward pass."""

    module: nn.Module
    name: str
    parameter: nn.Parameter
    working: Tensor | None  # None for the gain of a weight-normalised layer, which its working weight includes


class FusedStepOptimiser(Optimiser):
    """The fused step's optimiser, under which the model computes with working weights.

    Those are copies of its weights that each update leaves already weight-normalised and in the run's precision.

    Attributes:
        working_pairs: Each weight, beside its working copy.
    """

    def _build_fused(self, model: VQAModel, dtype: torch.dtype) -> fk.FusedOptimiser:
        # A weight-normalised layer's direction and gain become one weight.
        gain_of: dict[Tensor, nn.Parameter] = {}
        for layer in model.modules():
            if isinstance(layer, WeightNormLinear) and layer.direction.requires_grad and layer.gain.requires_grad:
                gain_of[layer.direction] = layer.gain
        gains = set(gain_of.values())
        others = [weight for weight in self.weights.values() if weight.parameter not in gains]
        weights = [weight._replace(gain=gain_of.get(weight.parameter)) for weight in others]

        fused = fk.FusedOptimiser(
            weights,
            self.schedule,
            rule=self.settings.optimiser,
            betas=self.betas,
            dtype=dtype,
            clip=self.settings.clip,
            loss_scaling=dtype == torch.float16,
        )
        self.working_pairs = list(zip(weights, fused.working, strict=True))

        working_of: dict[Tensor, Tensor | None] = dict.fromkeys(gains)
        working_of |= {weight.parameter: working for weight, working in self.working_pairs}
        self._swaps = []
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if parameter in working_of:
                    self._swaps.append(_Swap(module, name, parameter, working_of[parameter]))
        return fused

    @contextmanager
    def working_weights(self) -> Iterator[None]:
        """Put the working weights in the place of the model's own."""
        for swap in self._swaps:
            setattr(swap.module, swap.name, swap.working)
        try:
            yield
        finally:
            for swap in self._swaps:
                setattr(swap.module, swap.name, swap.parameter)

    def zero_grad(self) -> None:
        """Start a step. Nothing is cleared, since the first `collect` replaces the last step's gradient."""
        self._has_collected = False

    def collect(self) -> None:
        """Take the gradients that a backward pass has left on the working weights."""
        working = self.fused.working
        if all(weight.grad is None for weight in working):
            return
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in working]
        for weight in working:
            weight.grad = None
        if not self._sums_gradients:
            self._gradients = gradients
        elif self._has_collected:
            self._flat_gradient.add_(self.fused.flatten(gradients))
        else:  # in float32, since a sum in half precision would depend on how the batch is split
            self._flat_gradient = self.fused.flatten(gradients).to(torch.float32, copy=True)
        self._has_collected = True

    def update(self, loss: Tensor) -> None:
        """End a step: apply the gradient. `loss` is each member's, unscaled."""
        if self._sums_gradients:
            super().update(loss)
        else:
            self.fused.step(self._gradients, loss)
            self._gradients = []

    @property
    def _sums_gradients(self) -> bool:
        """Whether a step's gradient is a sum, over micro-batches or over processes."""
        return self.settings.accumulate > 1 or world_size() > 1


class ApexOptimiser(Optimiser):
    """The eager step's optimiser, with the update itself left to NVIDIA's apex.

    `fk.FusedOptimiser` still unscales, clips and decides whether to skip. It runs with no momentum and no learning
    rate, so its first moment is the clipped gradient, which apex then applies. apex cannot skip a step on the device,
    so each step waits for that decision.
    """

    def __init__(self, model: VQAModel, steps: int, dtype: torch.dtype) -> None:
        super().__init__(model, steps, dtype)
        self.moments = {}  # apex's, which a checkpoint holds in the place of the fused optimiser's
        for parameter in self.fused.moments:
            mean = torch.zeros_like(parameter)
            mean_square = torch.zeros_like(parameter)
            self.moments[parameter] = (mean, mean_square)
            self.apex.state[parameter] = {"exp_avg": mean, "exp_avg_sq": mean_square}

    def _build_fused(self, model: VQAModel, dtype: torch.dtype) -> fk.FusedOptimiser:
        weights = list(self.weights.values())
        groups = [{"params": [w.parameter], "lr": w.lr, "weight_decay": w.weight_decay} for w in weights]
        try:
            from apex.optimizers import FusedAdam, FusedLAMB

            if self.settings.optimiser == "apex-adam":
                self.apex = FusedAdam(groups, betas=self.betas)
            else:  # LAMB would otherwise clip again, at 1
                self.apex = FusedLAMB(groups, betas=self.betas, max_grad_norm=1e30)
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"--optimiser {self.settings.optimiser} needs a GPU and NVIDIA's apex, built with its CUDA extensions "
                f"from https://github.com/NVIDIA/apex; the `apex` on PyPI is another project ({error})"
            ) from error
        return fk.FusedOptimiser(
            [weight._replace(lr=0.0) for weight in weights],
            self.schedule,
            betas=(0.0, 0.0),
            clip=self.settings.clip,
            loss_scaling=dtype == torch.float16,
        )

    def update(self, loss: Tensor) -> None:
        """End a step: clip the gradient and, unless the step is skipped, have apex apply it."""
        step = int(self.counters["step"])
        updates_before = int(self.counters["updates"])
        super().update(loss)
        if self.counters["updates"] == updates_before:
            return
        lr_scale = self.schedule[min(step, self.steps - 1)].item()
        for weight, group in zip(self.weights.values(), self.apex.param_groups, strict=True):
            weight.parameter.grad = self.fused.moments[weight.parameter][0]
            group.update(lr=weight.lr * lr_scale, step=updates_before)
        self.apex.step()
