"""Passes over logits [B, C] at inference, each of which reads a row once and keeps it in the cache.

The C++ kernels serve eager calls on a CPU that want no gradient. Every other call runs the reference, which autograd
differentiates and a compiler or an exporter sees whole. Half-precision logits are widened to float32.
"""

import torch
from torch import Tensor

from .._core.arguments import as_index, check_shape, wants_gradient
from .._core.backends import fused_on_cpu
from .._core.memory import empty
from .._core.native import cpu
from .._core.registration import is_traced
from . import reference


def row_max(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Find each row's best class, as `logits.max(1)` does.

    Args:
        logits: [B, C].

    Returns:
        Each row's largest logit [B], and the first class that has it [B]. NaN counts as the largest.

    Raises:
        ValueError: If the logits have the wrong shape or no class.
    """
    logits = _checked_logits("logits", logits)
    if not _is_fused(logits):
        return reference.row_max(logits)
    values = empty(logits, logits.shape[0])
    classes = empty(logits, logits.shape[0], torch.int64)
    cpu.row_max.default(logits.contiguous(), values, classes)
    return values, classes


def log_odds(logits: Tensor, classes: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
    """Compute the log-odds of one class in each row against all the others, under softmax(logits / temperature).

    The result stays accurate where the class's probability would round to 1.

    Args:
        logits: [B, C]. A class with −inf is left out.
        classes: [B], each from 0 to C − 1.
        temperature: A positive number or 0-d tensor.

    Returns:
        [B], which is +inf for a row with no other class.

    Raises:
        ValueError: If the logits have the wrong shape or no class, `classes` has the wrong shape, or the temperature is
            not positive.
    """
    logits = _checked_logits("logits", logits)
    classes = as_index("classes", classes)
    if classes.shape != logits.shape[:1]:
        raise ValueError(f"classes must have shape [{logits.shape[0]}], got {list(classes.shape)}")
    _check_temperature("temperature", temperature)
    if not _is_fused(logits, temperature):
        return reference.log_odds(logits, classes, temperature)
    best_other, log_total, _, _ = _statistics(logits, temperature, without=classes)
    has_no_other = best_other == -torch.inf
    margin = logits.gather(1, classes[:, None])[:, 0] - best_other.masked_fill(has_no_other, 0)
    return margin / temperature - log_total


def softmax_moments(logits: Tensor, temperature: float | Tensor = 1.0) -> tuple[Tensor, Tensor]:
    """Compute the mean and the variance of each row's logits under softmax(logits / temperature).

    They give the first two derivatives of the cross-entropy with respect to 1 / temperature.

    Args:
        logits: [B, C]. A class with −inf is left out.
        temperature: A positive number or 0-d tensor.

    Returns:
        The mean [B], less the row's largest logit so that it keeps its precision, and the variance [B].

    Raises:
        ValueError: If the logits have the wrong shape or no class, or the temperature is not positive.
    """
    logits = _checked_logits("logits", logits)
    _check_temperature("temperature", temperature)
    if not _is_fused(logits, temperature):
        return reference.softmax_moments(logits, temperature)
    _, _, mean, variance = _statistics(logits, temperature, without=None)
    return mean, variance


def mixed_log_softmax(
    first: Tensor,
    second: Tensor,
    weight: float | Tensor,
    *,
    second_temperature: float | Tensor = 1.0,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Mix the probabilities of two heads as RMLVQA does, and return log-probabilities.

    With `unit` as `unit_rows`, the mixture is
    weight · softmax(unit(first)) + (1 − weight) · softmax(unit(second) / second_temperature).

    Args:
        first: One head's logits, [B, C].
        second: The other's, [B, C].
        weight: The first head's share, from 0 to 1. Like the temperatures, it is a number or a 0-d tensor.
        second_temperature: Divides the second head's unit rows.
        temperature: Divides the log of the mixture.

    Returns:
        log softmax(log(mixture) / temperature), [B, C].

    Raises:
        ValueError: If the logits have the wrong shape or no class, the weight is not from 0 to 1, or a temperature is
            not positive.
    """
    first = _checked_logits("first", first)
    second = _checked_logits("second", second)
    check_shape("second", second, *first.shape)
    if isinstance(weight, Tensor):
        check_shape("weight", weight)
    elif not 0 <= weight <= 1:
        raise ValueError(f"weight must be from 0 to 1, got {weight}")
    _check_temperature("second_temperature", second_temperature)
    _check_temperature("temperature", temperature)
    options = (weight, second_temperature, temperature)
    if not (_is_fused(first, *options) and _is_fused(second)):
        return reference.mixed_log_softmax(first, second, *options)
    out = empty(first, first.shape)
    cpu.mixed_log_softmax.default(first.contiguous(), second.contiguous(), *map(float, options), out)
    return out


def _checked_logits(name: str, logits: Tensor) -> Tensor:
    """Return logits [B, C] in at least float32, and refuse any other shape."""
    check_shape(name, logits, "B", "C")
    if logits.shape[1] == 0:
        raise ValueError(f"{name} must have at least one class")
    if logits.dtype in (torch.float32, torch.float64):
        return logits
    return logits.float()


def _check_temperature(name: str, temperature: float | Tensor) -> None:
    """Refuse all but a positive number or a 0-d tensor, whose value is not read since that would wait for a GPU."""
    if isinstance(temperature, Tensor):
        check_shape(name, temperature)
    elif not temperature > 0:
        raise ValueError(f"{name} must be positive, got {temperature}")


def _is_fused(logits: Tensor, *options: float | Tensor) -> bool:
    """Return whether a C++ kernel serves a call on these logits."""
    if is_traced(logits) or not fused_on_cpu(logits):
        return False
    return not wants_gradient(logits, *[option for option in options if isinstance(option, Tensor)])


def _statistics(logits: Tensor, temperature: float | Tensor, without: Tensor | None) -> tuple[Tensor, ...]:
    """Return four statistics [B] of the rows, each of which lacks its class in `without`.

    They are the largest logit, log Σ exp((logit − largest) / temperature), and the two of `softmax_moments`.
    """
    out = empty(logits, (4, logits.shape[0]))
    cpu.softmax_statistics.default(logits.contiguous(), float(temperature), without, out)
    return out.unbind()
