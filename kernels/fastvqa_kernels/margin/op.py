"""The angular-margin operators."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import as_index, check_shape, dense, wants_gradient
from .._core.backends import choose, implementation
from .._core.labels import as_labels, as_target, check_options, reduced
from .._core.memory import empty
from .._core.noise import draw_seed
from .._core.products import product_dtype
from .._core.registration import Gradients, Saved, differentiate, operator
from ..cross_entropy.op import check_head, head_loss
from ..cross_entropy.rows import KINDS, LossArgs
from . import reference


@operator(lambda x, grad_output, dtype, backend: x.new_empty(x.shape, dtype=dtype))
def _unit_rows(x: Tensor, grad_output: Tensor | None, dtype: torch.dtype, backend: str) -> Tensor:
    """x's rows at length 1, or with `grad_output` the gradient of x."""
    out = empty(x, x.shape, dtype)
    implementation("margin", backend).unit_rows(x.contiguous(), dense(grad_output), out)
    return out


def _rows_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    return {"x": _unit_rows(saved.x, grad_output, saved.x.dtype, saved.backend)}


differentiate(_unit_rows, _rows_backward, lambda x, *_: reference.unit_rows(x.float()))


@operator(lambda cosine, *_: cosine.new_empty(cosine.shape))
def _margin_logits(
    cosine: Tensor, margin: Tensor, target: Tensor | None, kind: int, scale: float, backend: str
) -> Tensor:
    out = empty(cosine, cosine.shape)
    inputs = cosine.contiguous(), margin.contiguous(), target
    implementation("margin", backend).margin_logits(*inputs, None, out, None, kind, scale)
    return out


def _new_gradients(cosine: Tensor, need_margin: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(cosine, cosine.shape), empty(cosine, cosine.shape if need_margin else 0, torch.float32)


@operator(_new_gradients)
def _margin_logits_backward(
    cosine: Tensor, need_margin: bool, grad_output: Tensor, margin: Tensor, target: Tensor | None, kind: int,
    scale: float, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    d_cosine, d_margin = _new_gradients(cosine, need_margin)
    grad_output = grad_output[:1] if grad_output.stride(0) == 0 else grad_output
    inputs = cosine.contiguous(), margin.contiguous(), target, grad_output.contiguous()
    implementation("margin", backend).margin_logits(*inputs, d_cosine, d_margin if need_margin else None, kind, scale)
    return d_cosine, d_margin


def _logits_backward(saved: Saved, grad_output: Tensor) -> Gradients:
    margin, need_margin = saved.margin, "margin" in saved.needs
    d_cosine, d_margin = _margin_logits_backward(
        saved.cosine, need_margin, grad_output, margin, saved.target, saved.kind, saved.scale, saved.backend
    )
    return {"cosine": d_cosine, "margin": d_margin.sum_to_size(margin.shape) if need_margin else None}


differentiate(
    _margin_logits,
    _logits_backward,
    lambda cosine, margin, target, kind, scale, _: reference.margin_logits(cosine, margin, target, scale, kind),
)


def _kind(kind: str) -> int:
    if kind not in ("arc", "cos"):
        raise ValueError(f"kind must be 'arc' or 'cos', got {kind!r}")
    return KINDS[kind]


def _tensor(value: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device) if value.dim() == 0 else value
    return torch.full((), value, dtype=dtype, device=device)


def _constant(name: str, value: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor) and wants_gradient(value):
        raise ValueError(f"{name} is a constant and gets no gradient: detach it, or learn margins as target_margin")
    return _tensor(value, device, dtype).to(dtype)


def angular_margin_logits(
    cosine: Tensor,  # [..., C]
    margin: float | Tensor,  # broadcasts to cosine
    *,
    scale: float = 16.0,
    target: Tensor | None = None,  # [B] or [B, K], for a cosine of [B, C]
    kind: str = "arc",
) -> Tensor:
    """s·cos(θ + m) for "arc" and s·(cos θ − m) for "cos", at every class or at the labelled ones."""
    code, shape = _kind(kind), cosine.shape
    check_shape("cosine", cosine, *(shape if target is None else ("B", "C")))
    margin = _tensor(margin, cosine.device, torch.promote_types(cosine.dtype, torch.float32))
    sizes = zip(reversed(margin.shape), reversed(shape), strict=False)
    if margin.dim() > cosine.dim() or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(f"margin must broadcast to cosine's shape {list(shape)}, got {list(margin.shape)}")
    target = None if target is None else as_target(target, shape[0])
    backend = choose(cosine, target)
    if margin.device != cosine.device:
        raise ValueError(f"margin must be on {cosine.device}, got {margin.device}")
    if backend == "reference":
        return reference.margin_logits(cosine, margin, target, scale, code)
    if margin.dtype not in (torch.float16, torch.bfloat16):
        margin = margin.float()
    if cosine.dim() > 2:
        cosine = cosine.flatten(0, -2)
        margin = margin.expand(shape).flatten(0, -2) if margin.dim() > 1 else margin
    logits = _margin_logits(torch.atleast_2d(cosine), torch.atleast_2d(margin), target, code, float(scale), backend)
    return logits if len(shape) == 2 else logits.view(shape)


def angular_margin_cross_entropy(
    x: Tensor,  # [B, M]
    weight: Tensor,  # [C, M]
    target: Tensor,  # [B] or [B, K]
    score: Tensor | None = None,
    *,
    class_margin: float | Tensor = 0.0,  # a number, [C] or [G, C]
    group: Tensor | None = None,  # [B]
    target_margin: float | Tensor | None = None,  # a number, or shaped like target
    blend: float | Tensor = 1.0,
    noise_std: float = 0.0,
    seed: int | Tensor | None = None,
    scale: float = 16.0,
    kind: str = "arc",
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of margin logits on the cosines between x's and weight's rows.

    Every class gets class_margin + N(0, noise_std). At a labelled class that margin m becomes
    (1 − blend)·m + blend·target_margin.
    """
    check_head(x, weight)
    check_options(reduction)
    if not noise_std >= 0:
        raise ValueError(f"noise_std must be at least 0, got {noise_std}")
    device, classes, given_shape = x.device, weight.shape[0], target.shape
    real = torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32
    target, score = as_labels(target, score, x.shape[0])

    table = _constant("class_margin", class_margin, device, real)
    if group is None:
        if table.dim() == 2:
            raise ValueError("a class_margin table [G, C] needs group")
        check_shape("class_margin", table, *[classes][: table.dim()])
        table = table.expand(1, classes)
    else:
        check_shape("class_margin", table, "G", classes)
        group = as_index("group", group)
        if group.shape != x.shape[:1]:
            raise ValueError(f"group must have shape [{x.shape[0]}], got {list(group.shape)}")
    share, key = None, None
    if target_margin is not None:
        target_margin, share = _tensor(target_margin, device, real).to(real), _constant("blend", blend, device, real)
        check_shape("blend", share)
        if target_margin.dim():
            check_shape("target_margin", target_margin, *given_shape)
            target_margin = target_margin.reshape(target.shape)
        target_margin = target_margin.expand(target.shape).contiguous()
    if noise_std > 0:
        key = draw_seed(device) if seed is None else _constant("seed", seed, device, torch.int64).reshape(())
    numbers = _kind(kind), float(scale), float(noise_std)
    rows = LossArgs(target, score.to(real), table.contiguous(), group, target_margin, share, key, *numbers)

    backend = choose(x, weight, target, table, group, target_margin)
    if backend == "reference":
        return reduced(reference.margin_cross_entropy(x, weight, rows), target, reduction)
    dtype = product_dtype(x, weight)
    x, weight = _unit_rows(x, None, dtype, backend), _unit_rows(weight, None, dtype, backend)
    return head_loss(x, weight, rows, reduction, backend)


class AngularMarginLoss(nn.Module):
    """Classic ArcFace, with the margin in radians. Its `weight` [C, M] must be given to the optimiser."""

    def __init__(self, in_features: int, num_classes: int, *, margin: float = 0.5, scale: float = 64.0) -> None:
        super().__init__()
        self.margin, self.scale = margin, scale
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(num_classes, in_features)))

    def forward(self, x: Tensor, target: Tensor, score: Tensor | None = None, *, reduction: str = "mean") -> Tensor:
        return angular_margin_cross_entropy(
            x, self.weight, target, score, target_margin=self.margin, scale=self.scale, reduction=reduction
        )

    def logits(self, x: Tensor) -> Tensor:
        """Scaled cosines without the margin, for prediction."""
        return self.scale * nn.functional.linear(reference.unit_rows(x), reference.unit_rows(self.weight))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}, margin={self.margin}, scale={self.scale}"
