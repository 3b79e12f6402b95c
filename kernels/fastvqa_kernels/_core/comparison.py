"""Holds each fused operator's gradients to its reference's, on the very inputs that a backward pass gives it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Gradients = Mapping[str, Tensor | None]  # by the name of the input; one that is left out gets none
Reference = Callable[[dict[str, Any], Sequence[Tensor | None]], Gradients]  # of the inputs and the results' gradients

_ROUNDINGS = 4  # so many roundings of the inputs may move a gradient before anything counts as an error
_FLOAT32 = torch.finfo(torch.float32).eps
_ROUNDS_AS = {"tf32": torch.float16, "bf16": torch.bfloat16}  # by torch's setting for products in float32
records: list[dict[str, float]] = []  # not thread-local, since a GPU's backward pass has a thread of its own


@contextmanager
def gradient_errors() -> Iterator[dict[str, float]]:
    """Compares every eager backward pass of a fused operator with plain PyTorch in float32.

    Yields the largest relative error of each gradient, under a name such as "supcon: x". What rounding the inputs
    would explain is not counted. So a sound gradient has an error near 0 even where its terms cancel, and a missing
    one has 1.
    """
    records.append({})
    try:
        yield records[-1]
    finally:
        records.pop()


@torch.no_grad()
def compare(
    operator: str,
    gradients: Gradients,
    reference: Reference,
    inputs: dict[str, Any],
    grad_results: Sequence[Tensor | None],
    exact: Sequence[str] = (),  # inputs that the operator reads in float32, whatever their dtype and its products'
) -> None:
    epsilon = _epsilon([value for name, value in inputs.items() if name not in exact])
    generator = torch.Generator().manual_seed(0)

    def widened(value: Any, _: float = 0) -> Any:
        return value.detach().to(torch.promote_types(value.dtype, torch.float32)) if _is_float(value) else value

    def rounded(value: Any, step: float) -> Any:
        if not _is_float(value):
            return value
        noise = torch.empty(value.shape).uniform_(-step / 2, step / 2, generator=generator)
        return widened(value) * (1 + noise.to(value.device))

    def expected_for(change: Callable[[Any, float], Any]) -> dict[str, Tensor]:
        changed = {name: change(value, _FLOAT32 if name in exact else epsilon) for name, value in inputs.items()}
        results = reference(changed, [change(gradient, epsilon) for gradient in grad_results])
        return {name: gradient for name, gradient in results.items() if gradient is not None}

    expected, moved = expected_for(widened), None
    for name, wanted in expected.items():
        found = gradients.get(name)
        found = torch.zeros_like(wanted) if found is None else found
        distance, size = (found - wanted).norm(), wanted.norm()
        if distance > min(1000 * epsilon, 0.02) * size:  # only then is a second pass worth its time
            moved = moved or expected_for(rounded)
            underflow = (wanted.to(found.dtype) - wanted).norm()
            distance = (distance - _ROUNDINGS * ((moved[name] - wanted).norm() + underflow)).clamp_min(0)
        error = 0.0 if distance == 0 else (distance / size).nan_to_num(torch.inf, torch.inf).item()
        key = f"{operator}: {name}"
        records[-1][key] = max(error, records[-1].get(key, 0.0))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _epsilon(inputs: Sequence[Any]) -> float:
    """That of the coarsest format in which the operator computes."""
    dtypes = [value.dtype for value in inputs if _is_float(value)]
    dtypes += [value for value in inputs if isinstance(value, torch.dtype)]
    on_gpu = any(value.is_cuda for value in inputs if isinstance(value, Tensor))
    library = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    dtypes.append(_ROUNDS_AS.get(library.matmul.fp32_precision, torch.float32))
    return max(torch.finfo(dtype).eps for dtype in dtypes)
