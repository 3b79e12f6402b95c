"""Clipping, the schedule, loss scaling and the skipping of bad steps, in plain PyTorch and all on the device."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from fastvqa.methods.ensemble import Member, VQAModel
from fastvqa.settings import Settings
from fastvqa.training.update_rules import Groups, Rule, build_rule
from fastvqa.utils.distributed import sum_gradients
from fastvqa.utils.weights import under, within

_FIRST_SCALE, _GROW_AFTER = 2.0**16, 2000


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


def _groups(member: Member, settings: Settings) -> Groups:
    pretrained = set(member.backbone.pretrained_parameters())
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in member.parameters():
        if parameter.requires_grad:
            lr = settings.pretrained_lr if parameter in pretrained else settings.lr
            groups.setdefault((lr, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    return [{"params": chosen, "lr": lr, "weight_decay": decay} for (lr, decay), chosen in groups.items()]


class Optimiser:
    """A step calls `zero_grad`, then `collect` after each backward pass, and then `update`."""

    def __init__(self, model: VQAModel, steps: int, loss_scaling: bool) -> None:
        self.settings, self.steps, self.loss_scaling = model.settings, steps, loss_scaling
        self.groups = [_groups(member, model.settings) for member in model.members]
        self.parameters = [[p for group in groups for p in group["params"]] for groups in self.groups]
        self.all_parameters = [p for of_member in self.parameters for p in of_member]
        self.unclipped = {p for member in model.members for p in member.method.unclipped_parameters()}
        device = model.counts.device
        self.schedule = lr_scales(model.settings, steps).to(device)
        names = ("step", "updates", "streak", "longest_streak", "bad_losses", "clean", "held")
        self.counters = {name: torch.zeros((), dtype=torch.int64, device=device) for name in names}
        self.counters["scale"] = torch.tensor(_FIRST_SCALE if loss_scaling else 1.0, device=device)
        self.counters["loss_sum"] = torch.zeros((), dtype=torch.float64, device=device)

    @cached_property
    def rules(self) -> list[Rule]:
        return [build_rule(self.settings, groups) for groups in self.groups]

    @property
    def progress(self) -> Tensor:
        return self.counters["step"] / self.steps

    def working_weights(self) -> AbstractContextManager[None]:
        """Within it, the model holds the weights that a step computes with."""
        return nullcontext()

    def zero_grad(self) -> None:
        for parameter in self.all_parameters:
            parameter.grad = None

    def collect(self) -> None:
        """Takes the gradients of a backward pass. Here autograd has already added them up."""

    def update(self, loss: Tensor) -> None:
        sum_gradients(self.all_parameters)
        self.apply(loss)

    @torch.no_grad()
    def apply(self, loss: Tensor) -> None:
        """Applies the gradients, unless they or the members' `loss` are not finite or the optimiser is `held`."""
        counters, loss, clip = self.counters, loss.mean(), self.settings.clip
        norms = [self._norm([p for p in parameters if p not in self.unclipped]) for parameters in self.parameters]
        norm = torch.stack(norms) / counters["scale"]
        good = (norm.sum() + self._norm(list(self.unclipped)) + loss).isfinite() & (counters["held"] == 0)
        clipping = (clip / (norm + 1e-6)).clamp_max(1) if clip else torch.ones_like(norm)
        lr_scale = self.schedule.take(counters["step"].clamp_max(self.steps - 1))
        for rule, parameters, clipped in zip(self.rules, self.parameters, clipping, strict=True):
            for parameter in self.unclipped.intersection(parameters):
                if parameter.grad is not None:
                    parameter.grad.div_(clipped)  # the rule scales all of a member's gradients alike
            rule.update(torch.where(good, clipped / counters["scale"], torch.nan), lr_scale, counters["updates"])
        self._count(good, loss)

    def _norm(self, parameters: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])

    def _count(self, good: Tensor, loss: Tensor) -> None:
        counters = self.counters
        counters["step"].add_(1)
        counters["updates"].add_(good)
        counters["loss_sum"].add_(torch.where(good, loss, 0))
        counters["bad_losses"].add_(1).mul_(~loss.isfinite())
        counters["streak"].add_(1).mul_(~good)
        counters["longest_streak"].clamp_min_(counters["streak"])
        if self.loss_scaling:
            grow = counters["clean"].add_(1).mul_(good) % _GROW_AFTER == 0
            counters["scale"].mul_(torch.where(good, torch.where(grow, 2.0, 1.0), 0.5)).clamp_(2.0**-8, 2.0**24)

    def refresh(self) -> None:
        """To be called after the model's weights or the counters were written from outside."""

    def state(self) -> dict[str, Tensor]:
        state = dict(self.counters)
        for index, rule in enumerate(self.rules):
            state |= under(f"rule{index}", rule.state())
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, counter in self.counters.items():
            counter.copy_(state[name])
        for index, rule in enumerate(self.rules):
            rule.restore(within(f"rule{index}", state), int(state["updates"]))
