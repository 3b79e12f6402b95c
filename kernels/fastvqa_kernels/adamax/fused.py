"""An optimiser that holds both the float32 parameters and the "working" weights that the model computes with.

state.py describes its buffers, which are divided into blocks.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.backends import backend_module, choose_backend
from .state import BLOCK, COUNTERS, INITIAL_SCALE, LEARNING_RATE, WEIGHT_DECAY, State


class Weight(NamedTuple):
    """One parameter of a `FusedOptimiser`, and how to train it.

    Attributes:
        parameter: A float32 tensor of any shape.
        lr: Its learning rate, which the schedule multiplies.
        weight_decay: Its decoupled weight decay. Only AdamW applies it.
        gain: A 0-d float32 parameter that turns weight normalisation on, and is trained too. The working weight is
            then gain · parameter / ‖parameter‖.
        clip_group: The gradients of each group are clipped by their joint norm. Those with None are not clipped.
    """

    parameter: Tensor
    lr: float
    weight_decay: float = 0.0
    gain: Tensor | None = None
    clip_group: int | None = 0


class FusedOptimiser:
    """Adamax or AdamW, fused with weight normalisation, unscaling, clipping and the cast to the model's dtype.

    A step whose loss or gradient is not finite is skipped, and no step waits for the device.

    The model computes with `working`, and `step` takes the gradients of those. The parameters keep their shapes and
    stay up to date, but move into one buffer. After writing to them or to the counters, call `refresh`.

    Args:
        weights: The parameters, each with its own options.
        schedule: What each step multiplies the learning rates by, [steps]. Past its end, the last entry holds.
        rule: "adamax" or "adamw".
        betas: The decay rates of the two moments, as in torch.
        dtype: The dtype of the working weights: float32, bfloat16 or float16.
        clip: The largest norm of each clip group's gradient, or 0 for no clipping.
        loss_scaling: Whether to keep a dynamic loss scale in `counters["scale"]`, as float16 needs. Otherwise it is 1.

    Attributes:
        working: The working weight of each of `weights`, in its parameter's shape.
        gradient: A flat buffer for the gradients of all working weights.
        gradients: Each working weight's view of `gradient`. Used as its `.grad`, they spare the copy in `flatten`.
        moments: The first and second moment of each parameter and gain.
        counters: 0-d tensors by name, among them "step", "updates" (the steps that were not skipped), "scale",
            "loss_sum" and "held".
        progress: A 0-d tensor: the fraction of the schedule that is done.
        betas: As given.
        backend: The name of the back end that takes the steps.

    Raises:
        TypeError: If a parameter is empty or not float32, or `dtype` is none of the three.
        ValueError: If there is no parameter, one is given twice, or an option is out of range.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        schedule: Tensor,
        *,
        rule: str = "adamax",
        betas: tuple[float, float] = (0.9, 0.999),
        dtype: torch.dtype = torch.float32,
        clip: float = 0.0,
        loss_scaling: bool = False,
    ) -> None:
        _check_options(schedule, rule, betas, dtype, clip)
        _check_weights(weights)
        self.betas = float(betas[0]), float(betas[1])
        self.backend = choose_backend(*(weight.parameter for weight in weights))
        self._weights = list(weights)
        # The indices of the weights in the buffers' order, in which the normalised ones come first.
        self._order = sorted(range(len(weights)), key=lambda index: weights[index].gain is None)
        ordered = [weights[index] for index in self._order]
        state = _allocate(
            ordered,
            schedule,
            dtype=dtype,
            clip=float(clip),
            adamw=rule == "adamw",
            betas=self.betas,
            loss_scaling=loss_scaling,
        )
        self._state = state
        self.counters = dict(zip(COUNTERS, state.counters, strict=True))
        self.counters |= {"scale": state.scale, "loss_sum": state.loss_sum}
        self.progress = state.progress
        self.moments: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.gradient = torch.zeros_like(state.master, dtype=dtype).view(-1)
        zeros = state.working.new_zeros(BLOCK)
        self._padding = [zeros[: -weight.parameter.numel() % BLOCK] for weight in ordered]  # fills each last block

        working = {}
        gradients = {}
        for place, (weight, block) in enumerate(zip(ordered, state.first_block.tolist(), strict=False)):
            self._move_into_buffers(weight, place, block)
            # A float32 parameter that is not normalised is its own working weight.
            buffer = state.working if block < len(state.working) else state.master
            working[weight.parameter] = nn.Parameter(_view_of(buffer, block, weight.parameter))
            gradients[weight.parameter] = _view_of(self.gradient, block, weight.parameter)
        self.working = [working[weight.parameter] for weight in weights]
        self.gradients = [gradients[weight.parameter] for weight in weights]
        self._shapes = [weight.shape for weight in self.working]
        self.refresh()

    def _move_into_buffers(self, weight: Weight, place: int, first_block: int) -> None:
        """Make a parameter and its gain views of the buffers, and record their moments."""
        state = self._state
        parameter = weight.parameter
        parameter.data = _view_of(state.master, first_block, parameter).copy_(parameter.detach())
        first_moment = _view_of(state.first_moment, first_block, parameter)
        second_moment = _view_of(state.second_moment, first_block, parameter)
        self.moments[parameter] = first_moment, second_moment

        gain = weight.gain
        if gain is not None:
            value, first_moment, second_moment = (row[place].view_as(gain) for row in state.gains)
            gain.data = value.copy_(gain.detach())
            self.moments[gain] = first_moment, second_moment

    def flatten(self, gradients: Sequence[Tensor]) -> Tensor:
        """Copy the working weights' gradients into the flat buffer `gradient`.

        Args:
            gradients: One gradient for each of `working`, in its shape.

        Returns:
            The buffer, which the next call overwrites. To accumulate or all-reduce, sum such results in float32.
        """
        parts = []
        for gradient, padding in zip(self._in_buffer_order(gradients), self._padding, strict=True):
            parts += [gradient.reshape(-1), padding]
        return torch.cat(parts, out=self.gradient)

    def _in_buffer_order(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Check the gradients' shapes, and return them in the buffers' order."""
        if [gradient.shape for gradient in gradients] != self._shapes:
            raise ValueError("there must be one gradient for each working weight, in its shape")
        return [gradients[index] for index in self._order]

    @torch.no_grad()
    def step(self, gradient: Tensor | Sequence[Tensor], loss: Tensor) -> None:
        """Update the parameters and the working weights.

        The step is skipped if the gradient or the loss is not finite, and while `counters["held"]` is not 0.

        Args:
            gradient: The gradient of `counters["scale"]` times the loss. It is either flat, as `flatten` returns it,
                or one tensor for each of `working`, which on a CPU spares the copy.
            loss: The unscaled loss, of any shape. Its mean is added to `counters["loss_sum"]`.

        Raises:
            ValueError: If the gradient has the wrong shape, dtype or device.
        """
        state = self._state
        if not isinstance(gradient, Tensor):
            if self.backend == "cpu":
                backend_module("adamax", "cpu").step(state, self._in_buffer_order(gradient), loss.float())
                return
            gradient = self.flatten(gradient)
        if gradient.shape != self.gradient.shape or gradient.dtype not in (self.gradient.dtype, torch.float32):
            raise ValueError("gradient must be what flatten gave, or a sum of those in float32")
        if gradient.device != state.master.device or loss.device != state.master.device:
            raise ValueError(f"gradient and loss must be on {state.master.device}")
        gradient = gradient.contiguous().view(-1, BLOCK)
        loss = loss.float().reshape(-1).contiguous()
        backend_module("adamax", self.backend).step(state, gradient, loss)

    @torch.no_grad()
    def refresh(self) -> None:
        """Recompute `working` and `progress` from the parameters and the counters, exactly as a step leaves them."""
        state = self._state
        state.progress.copy_(self.counters["step"].double() / len(state.schedule))
        state.factors.zero_()  # as for a skipped step, which writes only the working weights
        backend_module("adamax", self.backend).apply_factors(state, self.gradient.view(-1, BLOCK))

    def state_dict(self) -> dict[str, Any]:
        """Return everything that an exact resumption needs. As in torch, its tensors are the live ones, not copies.

        Returns:
            A dictionary with "state", "param_groups", "counters" and "loss_scaling". "state" numbers the parameters,
            each gain after its weight. Beside its moments each has its own value, as "master", since the working
            weights follow from that. "param_groups" has a group for each `Weight`.
        """
        second_key = "exp_avg_sq" if self._state.adamw else "exp_inf"
        options = dict(zip(self._order, self._state.options.T.tolist(), strict=True))
        state: dict[int, dict[str, Tensor]] = {}
        groups = []
        for index, weight in enumerate(self._weights):
            numbers = []
            for tensor in (weight.parameter, weight.gain):
                if tensor is not None:
                    first_moment, second_moment = self.moments[tensor]
                    number = len(state)
                    state[number] = {"master": tensor.detach(), "exp_avg": first_moment, second_key: second_moment}
                    numbers.append(number)
            own = options[index]
            groups.append({"params": numbers, "lr": own[LEARNING_RATE], "weight_decay": own[WEIGHT_DECAY]})
        return {
            "state": state,
            "param_groups": groups,
            "counters": dict(self.counters),
            "loss_scaling": self._state.loss_scaling,
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a state, and refresh the working weights.

        The schedule, the betas, the clipping and the dtype stay as this optimiser was made.

        Args:
            state_dict: What `state_dict` returned, on any device.

        Raises:
            ValueError: If the state has other shapes, another rule or other loss scaling. Nothing is then changed.
        """
        own = self.state_dict()
        _check_compatible(state_dict, own)
        for number, tensors in own["state"].items():
            for name, tensor in tensors.items():
                tensor.copy_(state_dict["state"][number][name])
        for name, counter in self.counters.items():
            counter.copy_(state_dict["counters"][name])
        groups = [state_dict["param_groups"][index] for index in self._order]
        self._state.options[LEARNING_RATE] = torch.tensor([group["lr"] for group in groups])
        self._state.options[WEIGHT_DECAY] = torch.tensor([group["weight_decay"] for group in groups])
        self.refresh()


def _view_of(buffer: Tensor, first_block: int, parameter: Tensor) -> Tensor:
    """Return a parameter's part of a buffer, in the parameter's shape."""
    start = first_block * BLOCK
    return buffer.view(-1)[start : start + parameter.numel()].view_as(parameter)


def _layout(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Describe, part by part, what two optimisers must have in common to share a state."""
    layout = {
        "loss_scaling": state_dict["loss_scaling"],
        "the list of counters": sorted(state_dict["counters"]),
        "the grouping of parameters and gains": [group["params"] for group in state_dict["param_groups"]],
    }
    for number, tensors in state_dict["state"].items():
        layout[f"the state of parameter {number}"] = {name: list(tensor.shape) for name, tensor in tensors.items()}
    return layout


def _check_compatible(loaded: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse another kind of optimiser's state, before any of it is copied."""
    if missing := own.keys() - loaded.keys():
        raise ValueError(f"state_dict is not a FusedOptimiser's: it lacks {', '.join(sorted(missing))}")
    found = _layout(loaded)
    for part, expected in _layout(own).items():
        if found.get(part) != expected:
            raise ValueError(f"state_dict does not fit: {part} is {found.get(part)} there, and {expected} here")


def _check_options(schedule: Tensor, rule: str, betas: tuple[float, float], dtype: torch.dtype, clip: float) -> None:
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


def _check_weights(weights: Sequence[Weight]) -> None:
    if not weights:
        raise ValueError("there must be at least one parameter")
    gains = [weight.gain for weight in weights if weight.gain is not None]
    tensors = [weight.parameter for weight in weights] + gains
    if len(set(tensors)) < len(tensors):
        raise ValueError("a parameter or gain is listed twice: each must be given once")
    if any(tensor.dtype != torch.float32 or not tensor.numel() for tensor in tensors):
        raise TypeError("parameters must be float32 and not empty")
    if any(gain.numel() != 1 for gain in gains):
        raise ValueError("a gain must be one number")


def _option_table(weights: Sequence[Weight], clip_groups: list[int], adamw: bool) -> Tensor:
    """Return `State.options`, [4, N]. It gives each clip group by its place in `clip_groups`."""
    columns = []
    for weight in weights:
        weight_decay = weight.weight_decay if adamw else 0.0
        is_normalised = weight.gain is not None
        clip_group = -1 if weight.clip_group is None else clip_groups.index(weight.clip_group)
        columns.append([weight.lr, weight_decay, is_normalised, clip_group])
    return torch.tensor(columns, dtype=torch.float32).T.contiguous()


def _allocate(
    weights: Sequence[Weight],
    schedule: Tensor,
    *,
    dtype: torch.dtype,
    clip: float,
    adamw: bool,
    betas: tuple[float, float],
    loss_scaling: bool,
) -> State:
    """Make the buffers for these weights, which are in the buffers' order. The parameters are not yet copied in."""
    block_counts = [(weight.parameter.numel() + BLOCK - 1) // BLOCK for weight in weights]
    first_block = [0, *accumulate(block_counts)]
    blocks = first_block[-1]
    normalised_weights = sum(weight.gain is not None for weight in weights)
    normalised_blocks = first_block[normalised_weights]
    working_blocks = normalised_blocks if dtype == torch.float32 else blocks
    owner = []
    for place, count in enumerate(block_counts):
        owner += [place] * count
    clip_groups = list(dict.fromkeys(weight.clip_group for weight in weights if weight.clip_group is not None))

    with torch.device(weights[0].parameter.device) as device:
        return State(
            master=torch.zeros(blocks, BLOCK),
            first_moment=torch.zeros(blocks, BLOCK),
            second_moment=torch.zeros(blocks, BLOCK),
            working=torch.zeros(working_blocks, BLOCK, dtype=dtype),
            normalised_blocks=normalised_blocks,
            owner=torch.tensor(owner),
            first_block=torch.tensor(first_block),
            block_sums=torch.zeros(3, blocks),
            gains=torch.zeros(3, len(weights)),
            options=_option_table(weights, clip_groups, adamw),
            sums=torch.zeros(3, len(weights)),
            factors=torch.zeros(6, len(weights)),
            counters=torch.zeros(len(COUNTERS), dtype=torch.int64),
            scale=torch.tensor(INITIAL_SCALE if loss_scaling else 1.0),
            loss_sum=torch.zeros((), dtype=torch.float64),
            progress=torch.zeros(()),
            schedule=schedule.to(device, torch.float32).contiguous(),
            clip_groups=len(clip_groups),
            clip=clip,
            adamw=adamw,
            betas=betas,
            loss_scaling=loss_scaling,
        )
