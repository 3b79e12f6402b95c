"""The KL counterpart of the χ² loss. Its weights have a closed form, so it is plain PyTorch on every back end."""

import torch
from torch import Tensor

from .._core.arguments import assert_all
from .arguments import check_per_row, checked_rows


def kl_dro_loss(
    losses: Tensor, temperature: float | Tensor, *, mask: Tensor | None = None, dim: int | None = None
) -> Tensor:
    """Compute w·losses for w = softmax(losses / temperature). The gradient flows through w as well.

    Args:
        losses: The samples' losses, [..., N].
        temperature: A positive number, or one for each row, [...]. A low one gives the largest loss, and a high one
            the mean.
        mask: True at the samples that count, [..., N] or [N].
        dim: The axis of the samples. None means the last, and then a column such as [B, 1] is refused.

    Returns:
        Each row's weighted loss, [...], in at least float32.

    Raises:
        ValueError: If a shape or a dtype is wrong, or a number given as the temperature is not above 0.
    """
    losses, mask = checked_rows("losses", losses, mask, dim)
    if losses.dtype.itemsize < 4:
        losses = losses.float()
    if isinstance(temperature, Tensor):
        check_per_row("temperature", temperature, losses)
        temperature = temperature.to(losses).unsqueeze(-1)
        assert_all(temperature > 0, "temperature must be above 0")
    elif not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")

    if mask is None:
        logits = losses / temperature
    else:
        losses = torch.where(mask, losses, 0)
        logits = torch.where(mask, losses / temperature, torch.finfo(losses.dtype).min)  # −inf makes an empty row NaN
    return (logits.softmax(-1) * losses).sum(-1)
