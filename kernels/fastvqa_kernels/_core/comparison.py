"""Compares each fused operator's gradients with its reference's, on the inputs of a real backward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Gradients by the name of their input. An input that is left out gets none.
Gradients = Mapping[str, Tensor | None]
# Plain PyTorch's gradients, as a function of the inputs by name and of the results' gradients.
Reference = Callable[[dict[str, Any], Sequence[Tensor | None]], Gradients]

_ALLOWED_ROUNDINGS = 4  # so many roundings of the inputs may move a gradient before anything counts as an error
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps
# For each of torch's settings for float32 products, the dtype that rounds as coarsely.
_ROUNDS_LIKE = {"tf32": torch.float16, "bf16": torch.bfloat16}

# The errors of each `gradient_errors` block that is open, innermost last. The list is not thread-local, since a GPU's
# backward pass has a thread of its own.
records: list[dict[str, float]] = []


@contextmanager
def gradient_errors() -> Iterator[dict[str, float]]:
    """Compare every eager backward pass of a fused operator, inside a `with` block, with plain PyTorch in float32.

    What rounding the inputs would explain is not counted. So a correct gradient has an error near 0 even where its
    terms cancel, and a missing one has an error of 1.

    Yields:
        A dictionary that fills as backward passes run. It has the largest relative error of each gradient, under the
        names of its operator and its input, such as "supcon: x".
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
    exact: Sequence[str] = (),
) -> None:
    """Record the errors of one backward pass in the innermost `gradient_errors` block.

    Args:
        operator: The operator's name.
        gradients: What its fused backward pass gave.
        reference: Computes the same gradients in plain PyTorch.
        inputs: The operator's inputs, by name.
        grad_results: The gradients of its results.
        exact: The inputs that it reads in float32, whatever their own dtype and that of its products.
    """
    epsilon = _coarsest_epsilon([value for name, value in inputs.items() if name not in exact])
    expected = reference(
        {name: _widened(value) for name, value in inputs.items()}, [_widened(gradient) for gradient in grad_results]
    )
    after_rounding: Gradients = {}
    for name, wanted in expected.items():
        if wanted is None:
            continue
        found = gradients.get(name)
        if found is None:
            found = torch.zeros_like(wanted)
        distance = (found - wanted).norm()
        size = wanted.norm()
        if distance > min(1000 * epsilon, 0.02) * size:  # only then is a second pass worth its time
            if not after_rounding:
                after_rounding = _on_rounded_inputs(reference, inputs, grad_results, epsilon, exact)
            moved = after_rounding[name]
            assert moved is not None
            underflow = (wanted.to(found.dtype) - wanted).norm()
            explained = _ALLOWED_ROUNDINGS * ((moved - wanted).norm() + underflow)
            distance = (distance - explained).clamp_min(0)
        _record(f"{operator}: {name}", distance, size)


def _record(key: str, distance: Tensor, size: Tensor) -> None:
    """Keep the relative error distance / size if it is this key's largest. NaN counts as infinite."""
    error = 0.0
    if distance != 0:
        error = (distance / size).nan_to_num(nan=torch.inf, posinf=torch.inf).item()
    errors = records[-1]
    errors[key] = max(error, errors.get(key, 0.0))


def _on_rounded_inputs(
    reference: Reference,
    inputs: dict[str, Any],
    grad_results: Sequence[Tensor | None],
    epsilon: float,
    exact: Sequence[str],
) -> Gradients:
    """Return the reference's gradients after moving each input at random, by as much as rounding it could."""
    generator = torch.Generator().manual_seed(0)

    def rounded(value: Any, step: float) -> Any:
        if not _is_float_tensor(value):
            return value
        noise = torch.empty(value.shape).uniform_(-step / 2, step / 2, generator=generator)
        return _widened(value) * (1 + noise.to(value.device))

    steps = dict.fromkeys(inputs, epsilon) | dict.fromkeys(exact, _FLOAT32_EPSILON)
    rounded_inputs = {name: rounded(value, steps[name]) for name, value in inputs.items()}
    return reference(rounded_inputs, [rounded(gradient, epsilon) for gradient in grad_results])


def _is_float_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _widened(value: Any) -> Any:
    """Return a floating-point tensor detached and in at least float32, and anything else as it is."""
    if not _is_float_tensor(value):
        return value
    return value.detach().to(torch.promote_types(value.dtype, torch.float32))


def _coarsest_epsilon(inputs: Sequence[Any]) -> float:
    """Return the machine epsilon of the coarsest format in which an operator with these inputs computes."""
    dtypes = [value.dtype for value in inputs if _is_float_tensor(value)]
    dtypes += [value for value in inputs if isinstance(value, torch.dtype)]
    on_gpu = any(value.is_cuda for value in inputs if isinstance(value, Tensor))
    library = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    dtypes.append(_ROUNDS_LIKE.get(library.matmul.fp32_precision, torch.float32))
    return max(torch.finfo(dtype).eps for dtype in dtypes)
