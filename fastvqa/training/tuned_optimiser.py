"""The optimiser of the tuned step, which gives the model working weights that are already normalised and cast."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.methods.ensemble import VQAModel
from fastvqa.models.layers import WeightNormLinear
from fastvqa.training.optimiser import Optimiser
from fastvqa.utils.distributed import sum_over_processes, world_size

MOMENT_NAMES = {"adamax": ("mean", "peak"), "adamw": ("exp_avg", "exp_avg_sq")}  # as a checkpoint has them


class TunedOptimiser(Optimiser):
    """Its state is the plain optimiser's, so either resumes from the other's checkpoint."""

    def __init__(self, model: VQAModel, steps: int, dtype: torch.dtype) -> None:
        super().__init__(model, steps, loss_scaling=dtype == torch.float16)
        self.weights = self._describe(model)
        self.fused = fk.FusedOptimiser(
            self.weights,
            self.schedule,
            rule=self.settings.optimiser,
            dtype=dtype,
            clip=self.settings.clip,
            loss_scaling=self.loss_scaling,
        )
        self.counters = self.fused.counters

        stand_ins: dict[Tensor, Tensor | None] = {w.gain: None for w in self.weights if w.gain is not None}
        stand_ins |= {w.parameter: working for w, working in zip(self.weights, self.fused.working, strict=True)}
        self._places = [
            (module, name, parameter, stand_ins[parameter])
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in stand_ins
        ]
        self._sums_parts = self.settings.accumulate > 1 or world_size() > 1
        self._gradient, self._collected = torch.empty(0), False

    def _describe(self, model: VQAModel) -> list[fk.Weight]:
        layers = [module for module in model.modules() if isinstance(module, WeightNormLinear)]
        trained = [layer for layer in layers if layer.direction.requires_grad and layer.gain.requires_grad]
        gain_of: dict[Tensor, nn.Parameter] = {layer.direction: layer.gain for layer in trained}
        gains = set(gain_of.values())
        return [
            fk.Weight(p, group["lr"], group["weight_decay"], gain_of.get(p), None if p in self.unclipped else member)
            for member, groups in enumerate(self.groups)
            for group in groups
            for p in group["params"]
            if p not in gains
        ]

    @property
    def progress(self) -> Tensor:
        return self.fused.progress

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
        gradient = self.fused.flatten([torch.zeros_like(w) if w.grad is None else w.grad for w in working])
        for weight in working:
            weight.grad = None
        if self._collected:
            self._gradient.add_(gradient)
        else:  # a sum in half precision would depend on how the batch is cut
            self._gradient = gradient.to(torch.float32, copy=True) if self._sums_parts else gradient
        self._collected = True

    def update(self, loss: Tensor) -> None:
        sum_over_processes(self._gradient)
        self.fused.step(self._gradient, loss)

    def refresh(self) -> None:
        self.fused.refresh()

    def _moments(self) -> dict[str, Tensor]:
        return {
            f"rule{member}.{index}.{name}": moment
            for member, parameters in enumerate(self.parameters)
            for index, parameter in enumerate(parameters)
            for name, moment in zip(MOMENT_NAMES[self.settings.optimiser], self.fused.moments[parameter], strict=True)
        }

    def state(self) -> dict[str, Tensor]:
        moments = self._moments()
        counted = [name.replace("exp_avg", "step") for name in moments if name.endswith("exp_avg")]  # by torch's AdamW
        return self.counters | moments | {name: self.counters["updates"].float() for name in counted}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in (self.counters | self._moments()).items():
            tensor.copy_(state[name])
        self.refresh()
