"""RMLVQA's bias head as an operator: a cross-entropy and the labels' instance margins, from one product.

The forward pass also returns a "workspace" for the backward pass: three tensors that only its back end reads.
"""

import torch
from torch import Tensor

from .._core.arguments import as_index, as_number, check_constant, check_shape
from .._core.backends import backend_module, choose_backend
from .._core.labels import flat_labels
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, operator, register_derivatives
from . import reference
from .arguments import BiasHeadArgs


def _fake_outputs(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, ...]:
    losses = args.score.new_empty(x.shape[0])
    margins = args.score.new_empty(args.target.shape)
    workspace = backend_module("bias_head", args.backend).new_workspace(x, args)
    return losses, margins, *workspace


@operator(_fake_outputs)
def _bias_head(x: Tensor, args: BiasHeadArgs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the losses [B], the margins [B, K] and the workspace. The products run in x's dtype."""
    losses, margins, workspace = backend_module("bias_head", args.backend).forward(x.contiguous(), args)
    return losses, margins, *workspace


def _fake_gradients(x: Tensor, *others: BiasHeadArgs) -> tuple[Tensor, Tensor, Tensor]:
    args = others[-1]
    bias_dtype = torch.float32 if args.bias is None else args.bias.dtype
    d_bias = x.new_empty(args.weight.shape[0], dtype=bias_dtype)
    return x.new_empty(x.shape), x.new_empty(args.weight.shape), d_bias


@operator(_fake_gradients)
def _bias_head_backward(
    x: Tensor,
    grad_losses: Tensor | None,
    grad_margins: Tensor | None,
    workspace_0: Tensor,
    workspace_1: Tensor,
    workspace_2: Tensor,
    args: BiasHeadArgs,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias."""
    workspace = workspace_0, workspace_1, workspace_2
    return backend_module("bias_head", args.backend).backward(
        grad_losses, grad_margins, x.contiguous(), args, workspace
    )


def _backward(saved: Saved, grad_losses: Tensor | None, grad_margins: Tensor | None) -> Gradients:
    workspace = saved.workspace_0, saved.workspace_1, saved.workspace_2
    d_x, d_weight, d_bias = _bias_head_backward(saved.x, grad_losses, grad_margins, *workspace, saved.args)
    return {"x": d_x, "weight": d_weight.type_as(saved.args.weight), "bias": d_bias}


register_derivatives(
    _bias_head,
    _backward,
    reference.losses_and_margins,
    outputs=("_", "_", "workspace_0", "workspace_1", "workspace_2"),
    results=2,
)


def bias_head_loss(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    score: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    possible: Tensor,
    group: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Compute each row's cross-entropy of the logits x·weightᵀ + bias, and RMLVQA's instance margin for each label.

    A label's margin is 1 − softmax(logits / temperature) at its class. In that softmax, a class that is not possible
    in the row's group has the logit −1000.

    Args:
        x: The features, [B, M].
        weight: The classes' weights, [C, M].
        target: One label for each row, [B], or K of them, [B, K]. −100 means no label.
        score: What each label counts for, shaped like `target`. It defaults to 1, and gets no gradient.
        bias: The classes' biases, [C].
        possible: Which classes are possible in each of G groups, a boolean [G, C].
        group: Each row's group, [B]. In RMLVQA it is the question type.
        temperature: Divides the logits in the margin's softmax. It must be above 0.

    Returns:
        The losses [B], and the margins, which are shaped like `target` and are 0 where there is no label. Both are
        differentiable.

    Raises:
        TypeError: If a tensor has the wrong kind of dtype.
        ValueError: If a shape is wrong, the temperature is not above 0, or `score` requires a gradient.
    """
    check_shape("x", x, "B", "M")
    check_shape("weight", weight, "C", x.shape[1])
    classes = weight.shape[0]
    check_shape("bias", bias, classes)
    check_constant("score", score)
    if possible.dtype != torch.bool:
        raise TypeError(f"possible must be a boolean tensor, got {possible.dtype}")
    if possible.shape[1:] != (classes,) or not possible.numel():
        raise ValueError(f"possible must have shape [G, {classes}], not empty, got {list(possible.shape)}")
    group = as_index("group", group)
    if group.shape != x.shape[:1]:
        raise ValueError(f"group must have shape [{x.shape[0]}], got {list(group.shape)}")
    temperature = as_number("temperature", temperature)
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")

    labels, score = flat_labels(x.shape[:1], classes, target, score)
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
    if target.dim() == 1:
        margins = margins[:, 0]
    return losses, margins
