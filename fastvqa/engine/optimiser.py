"""The run's optimiser. `fk.FusedOptimiser` unscales, clips, skips and updates, all on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.methods.model import VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.settings import Settings
from fastvqa.utils.distributed import sum_over_processes, world_size
from fastvqa.utils.errors import InputError


def lr_scales(settings: Settings, steps: int) -> Tensor:
    """[steps]: what each step multiplies the learning rates by."""
    step, warmup = torch.arange(steps), round(settings.warmup * steps)
    lr_scale = ((step + 1) / max(warmup, 1)).clamp_max(1)
    remaining = ((steps - step) / max(steps - warmup, 1)).clamp_max(1)
    lr_scale = settings.warmup_from + (1 - settings.warmup_from) * lr_scale
    if settings.schedule == "linear":
        return lr_scale * remaining
    if settings.schedule == "cosine":
        return lr_scale * (1 - torch.cos(torch.pi * remaining)) / 2
    for share in settings.decay_at:
        lr_scale[round(share * steps) :] *= settings.decay_by
    return lr_scale


def _weights(model: VQAModel) -> dict[str, fk.Weight]:
    """Each trained parameter, under the name that its moments have in a checkpoint."""
    settings, named = model.settings, dict[str, fk.Weight]()
    for index, member in enumerate(model.members):
        pretrained, unclipped = set(member.backbone.pretrained_parameters()), set(member.method.unclipped_parameters())
        groups: dict[tuple[float, float], list[fk.Weight]] = {}
        for p in member.parameters():
            if p.requires_grad:
                lr = settings.pretrained_lr if p in pretrained else settings.lr
                decay = settings.weight_decay * (p.ndim > 1)
                weight = fk.Weight(p, lr, decay, clip_group=None if p in unclipped else index)
                groups.setdefault((lr, decay), []).append(weight)
        in_order = (weight for group in groups.values() for weight in group)
        named |= {f"rule{index}.{number}": weight for number, weight in enumerate(in_order)}
    return named


class Optimiser:
    """A step calls `zero_grad`, then `collect` after each backward pass, and then `update`.

    The model computes with its own weights, whose gradients add up straight in the optimiser's buffer. A parameter that
    a step does not use has the gradient 0.
    """

    def __init__(self, model: VQAModel, steps: int, dtype: torch.dtype) -> None:
        self.settings, self.steps, self.weights = model.settings, steps, _weights(model)
        self.schedule, self.betas = lr_scales(model.settings, steps), (0.9, model.settings.adam_beta2)
        options = {"clip": self.settings.clip, "loss_scaling": dtype == torch.float16}
        self.fused = self._fused(model, dtype, options)
        self.counters, self.progress, self.moments = self.fused.counters, self.fused.progress, self.fused.moments

    def _fused(self, model: VQAModel, dtype: torch.dtype, options: dict[str, Any]) -> fk.FusedOptimiser:
        weights = list(self.weights.values())
        return fk.FusedOptimiser(weights, self.schedule, rule=self.settings.optimiser, betas=self.betas, **options)

    @contextmanager
    def working_weights(self) -> Iterator[None]:
        """Within it, the model holds the weights that a step computes with."""
        yield

    def zero_grad(self) -> None:
        self._gradient = self.fused.gradient.zero_()
        for weight, gradient in zip(self.weights.values(), self.fused.gradients, strict=True):
            weight.parameter.grad = gradient

    def collect(self) -> None:
        """Takes the gradients of a backward pass."""

    def update(self, loss: Tensor) -> None:
        sum_over_processes(self._gradient)
        self.fused.step(self._gradient, loss)

    def first_gradient(self, parameter: Tensor) -> Tensor:
        """After exactly one update: the gradient that it applied, unscaled and clipped."""
        return self.fused.moments[parameter][0] / (1 - self.fused.betas[0])

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, under the names that torch.optim gives them."""
        names = ("mean", "peak") if self.settings.optimiser == "adamax" else ("exp_avg", "exp_avg_sq")
        return self.counters | {
            f"{key}.{name}": moment
            for key, weight in self.weights.items()
            for name, moment in zip(names, self.moments[weight.parameter], strict=True)
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.fused.refresh()


class FusedStepOptimiser(Optimiser):
    """The model computes with working weights, which are already normalised and in the run's precision."""

    def _fused(self, model: VQAModel, dtype: torch.dtype, options: dict[str, Any]) -> fk.FusedOptimiser:
        layers = [module for module in model.modules() if isinstance(module, WeightNormLinear)]
        trained = [layer for layer in layers if layer.direction.requires_grad and layer.gain.requires_grad]
        gain_of: dict[Tensor, nn.Parameter] = {layer.direction: layer.gain for layer in trained}
        stand_ins: dict[Tensor, Tensor | None] = dict.fromkeys(gain_of.values())
        weights = [
            w._replace(gain=gain_of.get(w.parameter)) for w in self.weights.values() if w.parameter not in stand_ins
        ]
        rule = self.settings.optimiser
        fused = fk.FusedOptimiser(weights, self.schedule, rule=rule, betas=self.betas, dtype=dtype, **options)
        stand_ins |= {weight.parameter: working for weight, working in zip(weights, fused.working, strict=True)}
        self.working_pairs = list(zip(weights, fused.working, strict=True))
        self._places = [
            (module, name, parameter, stand_ins[parameter])
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in stand_ins
        ]
        return fused

    @contextmanager
    def working_weights(self) -> Iterator[None]:
        for module, name, _, stand_in in self._places:
            setattr(module, name, stand_in)
        try:
            yield
        finally:
            for module, name, parameter, _ in self._places:
                setattr(module, name, parameter)

    def zero_grad(self) -> None:
        self._collected = False

    def collect(self) -> None:
        working = self.fused.working
        if all(weight.grad is None for weight in working):
            return
        self._gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in working]
        for weight in working:
            weight.grad = None
        if self._is_summed:  # in float32, since a sum in half precision depends on the cut
            gradient = self.fused.flatten(self._gradients)
            self._gradient = self._gradient.add_(gradient) if self._collected else gradient.to(torch.float32, copy=True)
            self._gradients = []
        self._collected = True

    @property
    def _is_summed(self) -> bool:
        return self.settings.accumulate > 1 or world_size() > 1

    def update(self, loss: Tensor) -> None:
        if self._is_summed:
            return super().update(loss)
        self.fused.step(self._gradients, loss)
        self._gradients = []


class ApexOptimiser(Optimiser):
    """The fused optimiser, with no momentum and no learning rate, leaves the clipped gradient for apex to apply.

    apex cannot skip a step on the device, so each step waits for the decision.
    """

    def _fused(self, model: VQAModel, dtype: torch.dtype, options: dict[str, Any]) -> fk.FusedOptimiser:
        weights = list(self.weights.values())
        groups = [{"params": [w.parameter], "lr": w.lr, "weight_decay": w.weight_decay} for w in weights]
        try:
            from apex.optimizers import FusedAdam, FusedLAMB

            if self.settings.optimiser == "apex-adam":
                self.apex = FusedAdam(groups, betas=self.betas)
            else:  # which would otherwise clip again, at 1
                self.apex = FusedLAMB(groups, betas=self.betas, max_grad_norm=1e30)
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"--optimiser {self.settings.optimiser} needs a GPU and NVIDIA's apex, built with its CUDA extensions "
                f"from https://github.com/NVIDIA/apex; the `apex` on PyPI is another project ({error})"
            ) from error
        return fk.FusedOptimiser([w._replace(lr=0.0) for w in weights], self.schedule, betas=(0.0, 0.0), **options)

    def __init__(self, model: VQAModel, steps: int, dtype: torch.dtype) -> None:
        super().__init__(model, steps, dtype)
        self.moments = {p: (torch.zeros_like(p), torch.zeros_like(p)) for p in self.fused.moments}
        self.apex.state.update(
            {p: {"exp_avg": mean, "exp_avg_sq": square} for p, (mean, square) in self.moments.items()}
        )

    def update(self, loss: Tensor) -> None:
        step, updates = int(self.counters["step"]), int(self.counters["updates"])
        super().update(loss)
        if self.counters["updates"] > updates:
            for weight, group in zip(self.weights.values(), self.apex.param_groups, strict=True):
                weight.parameter.grad = self.fused.moments[weight.parameter][0]
                group.update(lr=weight.lr * self.schedule[min(step, self.steps - 1)].item(), step=updates)
            self.apex.step()
