"""The bias head's losses and instance margins."""

import torch
from torch import Tensor

from .._core.arguments import as_index, as_number, check_constant, check_shape
from .._core.backends import backend_module, choose_backend
from .._core.labels import flat_labels
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import BiasHeadArgs

_WORKSPACE = ("workspace_0", "workspace_1", "workspace_2")


def _fake_outputs(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, ...]:
    workspace = backend_module("bias_head", args.backend).new_workspace(x, args)
    return args.score.new_empty(x.shape[0]), args.score.new_empty(args.target.shape), *workspace


@operator(_fake_outputs)
def _bias_head(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x has the products' dtype."""
    losses, margins, workspace = backend_module("bias_head", args.backend).forward(x.contiguous(), args)
    return losses, margins, *workspace


def _fake_gradients(x: Tensor, *rest: BiasHeadArgs) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias = rest[-1].weight, rest[-1].bias
    d_bias = x.new_empty(weight.shape[0], dtype=torch.float32 if bias is None else bias.dtype)
    return x.new_empty(x.shape), x.new_empty(weight.shape), d_bias


@operator(_fake_gradients)
def _bias_head_backward(
    x: Tensor, grad_losses: Tensor | None, grad_margins: Tensor | None, first: Tensor, second: Tensor, third: Tensor,
    args: BiasHeadArgs,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    backward = backend_module("bias_head", args.backend).backward
    return backward(grad_losses, grad_margins, x.contiguous(), args, (first, second, third))


def _backward(saved: Saved, grad_losses: Tensor | None, grad_margins: Tensor | None) -> Gradients:
    workspace = [getattr(saved, name) for name in _WORKSPACE]
    d_x, d_weight, d_bias = _bias_head_backward(saved.x, grad_losses, grad_margins, *workspace, saved.args)
    return {"x": d_x, "weight": d_weight.type_as(saved.args.weight), "bias": d_bias}


register_derivatives(_bias_head, _backward, reference.losses_and_margins, outputs=("_", "_", *_WORKSPACE), results=2)


def bias_head_loss(
    x: Tensor,  # [B, M]
    weight: Tensor,  # [C, M]
    target: Tensor,  # [B] or [B, K]
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,  # [C]
    possible: Tensor,  # [G, C], boolean
    group: Tensor,  # [B]
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy of the logits x·weightᵀ + bias, [B], and an instance margin for each label.

    The margin is 1 − softmax(logits / temperature) at the label, where a class that is not possible in the row's group
    has the logit −1000. It is shaped like `target`, and is 0 where there is no label.
    """
    check_shape("x", x, "B", "M")
    check_shape("weight", weight, "C", x.shape[1])
    check_shape("bias", bias, weight.shape[0])
    check_constant("score", score)
    if possible.dtype != torch.bool:
        raise TypeError(f"possible must be a boolean tensor, got {possible.dtype}")
    if possible.shape[1:] != weight.shape[:1] or not possible.numel():
        raise ValueError(f"possible must have shape [G, {weight.shape[0]}], not empty, got {list(possible.shape)}")
    group, temperature = as_index("group", group), as_number("temperature", temperature)
    if group.shape != x.shape[:1]:
        raise ValueError(f"group must have shape [{x.shape[0]}], got {list(group.shape)}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    labels, score = flat_labels(x.shape[:1], weight.shape[0], target, score)
    backend = choose_backend(x, weight, bias, labels, score, possible, group)
    if score is None:
        score = torch.ones_like(labels, dtype=torch.float32)
    elif backend != "reference":
        score = score.float()
    args = BiasHeadArgs(weight, bias, labels, score, possible, group, temperature, backend)
    if backend == "reference":
        losses, margins = reference.losses_and_margins(x, args)
    else:
        losses, margins = _bias_head(x.to(dtype=product_dtype(x, weight)), args)[:2]
    return losses, margins if target.dim() == 2 else margins[:, 0]
