"""Adamax, AdamW and apex's optimisers, behind one call that scales the gradients and may skip the step."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.settings import Settings
from fastvqa.utils.errors import InputError

Groups = list[dict[str, Any]]  # as torch.optim takes them, each with params, lr and weight_decay


class Rule(Protocol):
    def update(self, grad_scale: Tensor, lr_scale: Tensor, updates: Tensor) -> None:
        """Gradients count `grad_scale` times, or not at all if it is NaN; `lr_scale` scales the learning rates."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: dict[str, Tensor], updates: int) -> None: ...


class Adamax:
    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self.moments = [[(torch.zeros_like(p), torch.zeros_like(p)) for p in group["params"]] for group in groups]

    def update(self, grad_scale: Tensor, lr_scale: Tensor, updates: Tensor) -> None:
        for group, moments in zip(self.groups, self.moments, strict=True):
            used = [(p, p.grad, *pair) for p, pair in zip(group["params"], moments, strict=True) if p.grad is not None]
            if used:
                step_size = group["lr"] * lr_scale / (1 - 0.9 ** (updates + 1))
                fk.adamax_step_(*zip(*used, strict=True), factor=grad_scale, step_size=step_size)

    def state(self) -> dict[str, Tensor]:
        pairs = enumerate(pair for moments in self.moments for pair in moments)
        return {f"{i}.{name}": value for i, pair in pairs for name, value in zip(("mean", "peak"), pair, strict=True)}

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        for name, value in self.state().items():
            value.copy_(state[name])


class _TorchRule:
    def __init__(self, optimiser: torch.optim.Optimizer) -> None:
        self.optimiser = optimiser
        self.rates = [group["lr"] for group in optimiser.param_groups]

    def state(self) -> dict[str, Tensor]:
        saved = self.optimiser.state_dict()["state"]
        return {f"{index}.{name}": value for index, entry in saved.items() for name, value in entry.items()}

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        nested: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            index, name = key.split(".")
            nested.setdefault(int(index), {})[name] = value
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": nested})


class AdamW(_TorchRule):
    def __init__(self, groups: Groups, betas: tuple[float, float]) -> None:
        super().__init__(torch.optim.AdamW(groups, betas=betas, fused=True))

    def update(self, grad_scale: Tensor, lr_scale: Tensor, updates: Tensor) -> None:
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * lr_scale
        # The fused kernel takes these two from GradScaler, and so it needs no pass of its own to clip.
        vars(self.optimiser).update(grad_scale=1 / grad_scale, found_inf=grad_scale.isnan().float())
        self.optimiser.step()


class Apex(_TorchRule):
    """These cannot skip a step on the device, so each step waits for the gradient's norm."""

    def __init__(self, groups: Groups, betas: tuple[float, float], name: str) -> None:
        try:
            from apex.optimizers import FusedAdam, FusedLAMB

            # The gradients arrive clipped, and LAMB would otherwise clip them again at 1.
            lamb = partial(FusedLAMB, max_grad_norm=1e30)
            super().__init__((FusedAdam if name == "apex-adam" else lamb)(groups, betas=betas))
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"--optimiser {name} needs a GPU and NVIDIA's apex, built with its CUDA extensions from "
                f"https://github.com/NVIDIA/apex; the `apex` on PyPI is another project ({error})"
            ) from error

    def update(self, grad_scale: Tensor, lr_scale: Tensor, updates: Tensor) -> None:
        if grad_scale.isnan():
            return
        for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
            group["lr"] = rate * lr_scale.item()
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(grad_scale)
        self.optimiser.step()

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        super().restore(state, updates)
        for group in self.optimiser.param_groups:
            group["step"] = updates


def build_rule(settings: Settings, groups: Groups) -> Rule:
    if settings.optimiser == "adamax":
        return Adamax(groups)
    betas = 0.9, settings.adam_beta2
    return AdamW(groups, betas) if settings.optimiser == "adamw" else Apex(groups, betas, settings.optimiser)
