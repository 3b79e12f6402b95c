"""Clipping, the schedule, loss scaling and the skipping of bad steps. All of it stays on the device."""

import torch
from torch import Tensor

from fastvqa.methods.ensemble import Member, VQAModel
from fastvqa.settings import Settings
from fastvqa.training.update_rules import Groups, build_rule

_FIRST_SCALE, _GROW_AFTER = 2.0**16, 2000


def _groups(member: Member, settings: Settings) -> Groups:
    pretrained = set(member.backbone.pretrained_parameters())
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for parameter in member.parameters():
        if parameter.requires_grad:
            lr = settings.pretrained_lr if parameter in pretrained else settings.lr
            groups.setdefault((lr, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    return [{"params": chosen, "lr": lr, "weight_decay": decay} for (lr, decay), chosen in groups.items()]


class Optimiser:
    def __init__(self, model: VQAModel, steps: int, loss_scaling: bool) -> None:
        self.settings, self.steps, self.loss_scaling = model.settings, steps, loss_scaling
        groups = [_groups(member, model.settings) for member in model.members]
        self.parameters = [[p for group in own for p in group["params"]] for own in groups]
        self.rules = [build_rule(model.settings.optimiser, own) for own in groups]
        device = model.counts.device
        names = ("step", "updates", "streak", "longest_streak", "bad_losses", "clean", "held")
        self.counters = {name: torch.zeros((), dtype=torch.int64, device=device) for name in names}
        self.counters["scale"] = torch.tensor(_FIRST_SCALE if loss_scaling else 1.0, device=device)
        self.counters["loss_sum"] = torch.zeros((), dtype=torch.float64, device=device)

    @property
    def progress(self) -> Tensor:
        return self.counters["step"] / self.steps

    def _lr_scale(self) -> Tensor:
        step, warmup = self.counters["step"], round(self.settings.warmup * self.steps)
        lr_scale = ((step + 1) / max(warmup, 1)).clamp_max(1)
        if self.settings.schedule == "linear":
            lr_scale = lr_scale.minimum((self.steps - step) / max(self.steps - warmup, 1))
        return lr_scale

    @torch.no_grad()
    def update(self, loss: Tensor) -> None:
        """Applies the gradients, unless they or `loss` are not finite or the optimiser is `held`."""
        c = self.counters
        gradients = [[p.grad for p in own if p.grad is not None] for own in self.parameters]
        norms = torch.stack([torch.nn.utils.get_total_norm(own) for own in gradients]) / c["scale"]
        good = norms.isfinite().all() & loss.isfinite() & (c["held"] == 0)
        clipped = (self.settings.clip / (norms + 1e-6)).clamp_max(1) if self.settings.clip else torch.ones_like(norms)
        lr_scale = self._lr_scale()
        for rule, grad_scale in zip(self.rules, torch.where(good, clipped / c["scale"], torch.nan), strict=True):
            rule.update(grad_scale, lr_scale, c["updates"])
        c["step"].add_(1)
        c["updates"].add_(good)
        c["loss_sum"].add_(torch.where(good, loss, 0))
        c["bad_losses"].add_(1).mul_(~loss.isfinite())
        c["streak"].add_(1).mul_(~good)
        c["longest_streak"].clamp_min_(c["streak"])
        if self.loss_scaling:
            grow = c["clean"].add_(1).mul_(good) % _GROW_AFTER == 0
            c["scale"].mul_(torch.where(good, torch.where(grow, 2.0, 1.0), 0.5)).clamp_(2.0**-8, 2.0**24)

    def state(self) -> dict[str, Tensor]:
        rules = {f"rule{i}.{name}": value for i, rule in enumerate(self.rules) for name, value in rule.state().items()}
        return self.counters | rules

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, counter in self.counters.items():
            counter.copy_(state[name])
        for index, rule in enumerate(self.rules):
            prefix = f"rule{index}."
            own = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
            rule.restore(own, int(state["updates"]))
