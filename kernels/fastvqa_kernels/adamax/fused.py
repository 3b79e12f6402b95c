"""An optimiser that owns the weights which the model computes with."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.backends import backend_module, choose_backend
from .state import BLOCK, COUNTERS, FIRST_SCALE, State


class Weight(NamedTuple):
    """One parameter, and how to train it."""

    parameter: Tensor
    lr: float
    weight_decay: float = 0.0  # for AdamW
    gain: Tensor | None = None  # 0-d. With it, the working weight is gain · parameter / ‖parameter‖.
    clip_group: int | None = 0  # each group's gradient is clipped by its own norm, and None's is not


class FusedOptimiser:
    """Weight normalisation, unscaling, clipping, Adamax or AdamW, skipping and the cast, all on the device.

    The model computes with `working`, and `step` takes their gradients. The parameters keep their shapes and stay
    current, but move into one buffer. After writing to them or to the counters, call `refresh`.
    `gradients` are each working weight's place in the flat `gradient`: as `.grad`, they spare the copy of `flatten`.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        schedule: Tensor,  # [steps]: multiplies the learning rates; past its end, the last entry holds
        *,
        rule: str = "adamax",
        betas: tuple[float, float] = (0.9, 0.999),
        dtype: torch.dtype = torch.float32,  # of the working weights
        clip: float = 0.0,
        loss_scaling: bool = False,
    ) -> None:
        _check(weights, schedule, rule, betas, dtype, clip)
        self.betas = float(betas[0]), float(betas[1])
        self._weights = list(weights)
        self.backend = choose_backend(*(weight.parameter for weight in weights))
        self._order = sorted(range(len(weights)), key=lambda index: weights[index].gain is None)
        in_order = [weights[index] for index in self._order]
        self._state = state = _allocate(in_order, schedule, dtype, float(clip), rule, self.betas, loss_scaling)
        self.counters = dict(zip(COUNTERS, state.counters, strict=True))
        self.counters |= {"scale": state.scale, "loss_sum": state.loss_sum}
        self.progress = state.progress
        self.moments: dict[Tensor, tuple[Tensor, Tensor]] = {}  # of each parameter and gain

        self.gradient = torch.zeros_like(state.master, dtype=dtype).view(-1)
        working, gradients, zeros = {}, {}, state.working.new_zeros(BLOCK)
        self._padding = [zeros[: -weight.parameter.numel() % BLOCK] for weight in in_order]
        for index, (weight, block) in enumerate(zip(in_order, state.first_block.tolist(), strict=False)):
            computed_with = state.working if block < len(state.working) else state.master
            master, mean, second, view, gradients[weight.parameter] = (
                buffer[block:].view(-1)[: weight.parameter.numel()].view_as(weight.parameter)
                for buffer in (state.master, state.mean, state.second, computed_with, self.gradient.view(-1, BLOCK))
            )
            self._adopt(weight.parameter, master, mean, second)
            if weight.gain is not None:
                self._adopt(weight.gain, *(row[index].view_as(weight.gain) for row in state.gains))
            working[weight.parameter] = nn.Parameter(view)
        self.working = [working[weight.parameter] for weight in weights]
        self.gradients = [gradients[weight.parameter] for weight in weights]
        self._shapes = [weight.shape for weight in self.working]
        self.refresh()

    def _adopt(self, parameter: Tensor, master: Tensor, mean: Tensor, second: Tensor) -> None:
        parameter.data = master.copy_(parameter.detach())
        self.moments[parameter] = mean, second

    def flatten(self, gradients: Sequence[Tensor]) -> Tensor:
        """The gradients of `working` as one tensor, which lasts until the next call. Such tensors may be summed."""
        pieces = []
        for gradient, padding in zip(self._in_order(gradients), self._padding, strict=True):
            pieces += [gradient.reshape(-1), padding]
        return torch.cat(pieces, out=self.gradient)

    def _in_order(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        if [gradient.shape for gradient in gradients] != self._shapes:
            raise ValueError("there must be one gradient for each working weight, in its shape")
        return [gradients[index] for index in self._order]

    @torch.no_grad()
    def step(self, gradient: Tensor | Sequence[Tensor], loss: Tensor) -> None:
        """Applies a gradient of `counters["scale"]` times the loss, unless either is not finite.

        It is what `flatten` gives, or what that takes, which spares a CPU the copy.
        The mean of `loss` is added to `counters["loss_sum"]`. While `counters["held"]` is not 0, steps are skipped.
        """
        state = self._state
        if not isinstance(gradient, Tensor):
            if self.backend == "cpu":
                return backend_module("adamax", "cpu").step(state, self._in_order(gradient), loss.float())
            gradient = self.flatten(gradient)
        if gradient.shape != self.gradient.shape or gradient.dtype not in (self.gradient.dtype, torch.float32):
            raise ValueError("gradient must be what flatten gave, or a sum of those in float32")
        if gradient.device != state.master.device or loss.device != state.master.device:
            raise ValueError(f"gradient and loss must be on {state.master.device}")
        gradient, loss = gradient.contiguous().view(-1, BLOCK), loss.float().reshape(-1).contiguous()
        backend_module("adamax", self.backend).step(state, gradient, loss)

    @torch.no_grad()
    def refresh(self) -> None:
        """Makes `working` and `progress` follow from the parameters and the counters, exactly as a step leaves them."""
        state = self._state
        state.progress.copy_(self.counters["step"].double() / len(state.schedule))
        state.factors.zero_()
        backend_module("adamax", self.backend).apply_factors(state, self.gradient.view(-1, BLOCK))

    def state_dict(self) -> dict[str, Any]:
        """Return all that an exact resumption needs. As in torch, its tensors are the live ones and not copies.

        "state" numbers the parameters, each gain after its weight, and "param_groups" has a group for each `Weight`.
        Beside its moments each parameter has its own value, as "master", since the working weights follow from that.
        """
        second = "exp_avg_sq" if self._state.adamw else "exp_inf"
        options = dict(zip(self._order, self._state.options.T.tolist(), strict=True))
        state: dict[int, dict[str, Tensor]] = {}
        groups = []
        for index, weight in enumerate(self._weights):
            first = len(state)
            for tensor in (weight.parameter, weight.gain):
                if tensor is not None:
                    moments = self.moments[tensor]
                    state[len(state)] = {"master": tensor.detach(), "exp_avg": moments[0], second: moments[1]}
            lr, weight_decay = options[index][:2]
            groups.append({"params": list(range(first, len(state))), "lr": lr, "weight_decay": weight_decay})
        return {
            "state": state,
            "param_groups": groups,
            "counters": dict(self.counters),
            "loss_scaling": self._state.loss_scaling,
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` gave, from any device, and refresh the working weights.

        The schedule, the betas, the clipping and the dtype stay as this optimiser was made.
        """
        own = self.state_dict()
        _check_fits(state_dict, own)
        for index, tensors in own["state"].items():
            for name, tensor in tensors.items():
                tensor.copy_(state_dict["state"][index][name])
        for name, counter in self.counters.items():
            counter.copy_(state_dict["counters"][name])
        groups = [state_dict["param_groups"][index] for index in self._order]
        self._state.options[:2] = torch.tensor([[group[name] for group in groups] for name in ("lr", "weight_decay")])
        self.refresh()


def _layout(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Describe, part by part, what two optimisers must have in common to share a state."""
    layout = {
        "loss_scaling": state_dict["loss_scaling"],
        "the list of counters": sorted(state_dict["counters"]),
        "the grouping of parameters and gains": [group["params"] for group in state_dict["param_groups"]],
    }
    for index, tensors in state_dict["state"].items():
        layout[f"the state of parameter {index}"] = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return layout


def _check_fits(loaded: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse another kind of optimiser's state, before any of it is copied."""
    if missing := own.keys() - loaded.keys():
        raise ValueError(f"state_dict is not a FusedOptimiser's: it lacks {', '.join(sorted(missing))}")
    found = _layout(loaded)
    for part, expected in _layout(own).items():
        if found.get(part) != expected:
            raise ValueError(f"state_dict does not fit: {part} is {found.get(part)} there, and {expected} here")


def _check(
    weights: Sequence[Weight], schedule: Tensor, rule: str, betas: tuple[float, float], dtype: torch.dtype, clip: float
) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers of at least 0 and below 1, got {betas}")
    if rule not in ("adamax", "adamw"):
        raise ValueError(f"rule must be 'adamax' or 'adamw', got {rule!r}")
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    if schedule.dim() != 1 or not len(schedule):
        raise ValueError(f"schedule must have shape [steps], got {list(schedule.shape)}")
    if not clip >= 0:
        raise ValueError(f"clip must be at least 0, got {clip}")
    gains = [weight.gain for weight in weights if weight.gain is not None]
    tensors = [weight.parameter for weight in weights] + gains
    if not tensors or len(set(tensors)) < len(tensors):
        raise ValueError("there must be at least one parameter, and each must be given once")
    if any(tensor.dtype != torch.float32 or not tensor.numel() for tensor in tensors):
        raise TypeError("parameters must be float32 and not empty")
    if any(gain.numel() != 1 for gain in gains):
        raise ValueError("a gain must be one number")


def _allocate(
    weights: Sequence[Weight],
    schedule: Tensor,
    dtype: torch.dtype,
    clip: float,
    rule: str,
    betas: tuple[float, float],
    loss_scaling: bool,
) -> State:
    adamw = rule == "adamw"
    sizes = [-(-weight.parameter.numel() // BLOCK) for weight in weights]
    blocks, normalised = sum(sizes), sum(size for size, w in zip(sizes, weights, strict=True) if w.gain is not None)
    groups = list(dict.fromkeys(weight.clip_group for weight in weights if weight.clip_group is not None))
    options = [
        (w.lr, w.weight_decay * adamw, w.gain is not None, -1 if w.clip_group is None else groups.index(w.clip_group))
        for w in weights
    ]
    with torch.device(weights[0].parameter.device) as device:
        return State(
            master=torch.zeros(blocks, BLOCK),
            mean=torch.zeros(blocks, BLOCK),
            second=torch.zeros(blocks, BLOCK),
            working=torch.zeros(normalised if dtype == torch.float32 else blocks, BLOCK, dtype=dtype),
            normalised_blocks=normalised,
            owner=torch.tensor([index for index, size in enumerate(sizes) for _ in range(size)]),
            first_block=torch.tensor([0, *accumulate(sizes)]),
            block_sums=torch.zeros(3, blocks),
            gains=torch.zeros(3, len(weights)),
            options=torch.tensor(options, dtype=torch.float32).T.contiguous(),
            sums=torch.zeros(3, len(weights)),
            factors=torch.zeros(6, len(weights)),
            counters=torch.zeros(len(COUNTERS), dtype=torch.int64),
            scale=torch.tensor(FIRST_SCALE if loss_scaling else 1.0),
            loss_sum=torch.zeros((), dtype=torch.float64),
            progress=torch.zeros(()),
            schedule=schedule.to(device, torch.float32).contiguous(),
            clip_groups=len(groups),
            clip=clip,
            adamw=adamw,
            betas=betas,
            loss_scaling=loss_scaling,
        )
