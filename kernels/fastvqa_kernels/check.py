"""`python -m fastvqa_kernels.check`: compares every usable back end with plain PyTorch, on this hardware.

A case is one operator with small random inputs. Its result and its gradients are compared with those of the
"reference" back end in float32.
"""

import argparse
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import fastvqa_kernels as fk

from ._core import native
from ._core.backends import NAMES, why_unavailable
from .cross_entropy.rows import LossArgs
from .cross_entropy.split import split_loss
from .hashed_dropout.op import hashed

TOLERANCE = 1e-4  # the largest relative error that passes in float32
BFLOAT16_TOLERANCE = 0.05
# Sizes that are no multiple of a vector's length, so that the kernels' masks are checked too.
ROWS = 19
WIDTH = 40
CLASSES = 131
GROUPS = 3


class Case(NamedTuple):
    """A call of one operator, as a function of its differentiable inputs."""

    function: Callable[..., Tensor]
    inputs: list[Tensor]


class _Random:
    """Draws the same tensors in every run and on every device, without touching torch's global generator."""

    def __init__(self, device: str) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator).to(self.device)


class _Head(NamedTuple):
    """A last layer and a batch for it, which several cases share."""

    x: Tensor  # [ROWS, WIDTH]
    weight: Tensor  # [CLASSES, WIDTH]
    target: Tensor  # [ROWS, 2]
    score: Tensor  # [ROWS, 2]
    table: Tensor  # [GROUPS, CLASSES], from 0 to 1. It serves as margins, and its first row as a bias.
    group: Tensor  # [ROWS]


def cases(backend: str, device: str) -> dict[str, Case]:
    """Return a case for each differentiable operator that this back end serves, by the operator's name."""
    random = _Random(device)
    found = {
        "chi2_dro_weights": Case(lambda x: fk.chi2_dro_weights(x, 2.0), [random.normal(3, 700)]),
        "chi2_dro_loss": Case(lambda x: fk.chi2_dro_loss(x, 2.0), [random.normal(3, 700)]),
        "chi2_project": Case(lambda x: fk.chi2_project(x, 2.0), [random.normal(3, 700)]),
    }
    if backend == "cuda":
        return found
    head = _Head(
        x=random.normal(ROWS, WIDTH),
        weight=random.normal(CLASSES, WIDTH) / 6,
        target=random.integers(ROWS, 2, below=CLASSES),
        score=random.normal(ROWS, 2).abs(),
        table=random.normal(GROUPS, CLASSES).sigmoid(),
        group=random.integers(ROWS, below=GROUPS),
    )
    words = random.integers(9, 3, below=4)
    found |= _head_cases(random, head)
    region_counts = random.integers(3, below=5) + 1
    found |= _training_step_cases(random, head, words, region_counts)
    if backend == "cpu":
        found |= _cpu_only_cases(random, head, region_counts)
    return found


def _head_cases(random: _Random, head: _Head) -> dict[str, Case]:
    """Return the cases of the margin, linear and low-rank heads."""
    members = 3
    rank = 7
    ensemble = [
        random.normal(members, ROWS, WIDTH),  # z
        random.normal(members, WIDTH, rank) / 6,  # u
        random.normal(members, rank, CLASSES),  # v
        random.normal(members, CLASSES),  # the bias
    ]
    one_member = [tensor[0] for tensor in ensemble]
    cosine = random.normal(ROWS, CLASSES).tanh() * 0.9
    labels = (head.target, head.score)
    layer = [head.x, head.weight, head.table[0]]

    def margin_loss(x: Tensor, weight: Tensor, target_margin: Tensor) -> Tensor:
        return fk.angular_margin_cross_entropy(
            x,
            weight,
            *labels,
            class_margin=head.table,
            group=head.group,
            target_margin=target_margin,
            blend=0.1,
            noise_std=0.1,
            seed=1,
        )

    return {
        "angular_margin_logits": Case(fk.angular_margin_logits, [cosine, head.table[0]]),
        "angular_margin_cross_entropy": Case(margin_loss, [head.x, head.weight, head.score.tanh()]),
        "linear_cross_entropy": Case(lambda x, w, b: fk.linear_cross_entropy(x, w, *labels, bias=b), layer),
        "linear_binary_cross_entropy": Case(
            lambda x, w, b: fk.linear_binary_cross_entropy(x, w, *labels, bias=b), list(layer)
        ),
        "lowrank_softmax": Case(fk.lowrank_softmax, one_member),
        "lowrank_ensemble_softmax": Case(fk.lowrank_ensemble_softmax, ensemble),
        "lowrank_predict": Case(lambda *heads: fk.lowrank_predict(*heads, k=3)[0], ensemble),
        "lowrank_cross_entropy": Case(
            lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, *labels, bias=b), [tensor[0] for tensor in ensemble]
        ),
    }


def _training_step_cases(random: _Random, head: _Head, words: Tensor, region_counts: Tensor) -> dict[str, Case]:
    """Return the cases of the other operators in a VQA model's training step."""
    gru_parameters = [
        random.normal(4, 6),  # the embedding
        random.normal(60, 6) / 2,  # weight_ih
        random.normal(60, 20) / 4,  # weight_hh
        random.normal(60),  # bias_ih
        random.normal(60),  # bias_hh
    ]
    possible = head.table > 0.3
    image = head.group[:4]  # of each of four questions

    def bias_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        losses, margins = fk.bias_head_loss(
            x,
            weight,
            head.target[:5],
            head.score[:5],
            bias=bias,
            possible=possible,
            group=head.group[:5],
            temperature=0.5,
        )
        return losses[:, None] * margins  # so that both results are checked

    def attention(keys: Tensor, values: Tensor, query: Tensor) -> Tensor:
        return fk.region_attention(keys, values, query, region_counts, image, dropout=0.2, seed=1)

    return {
        "bias_head_loss": Case(bias_head, [random.normal(5, WIDTH), head.weight, head.table[0]]),
        "supcon_loss": Case(lambda x: fk.supcon_loss(x, head.group), [head.x]),
        "prefix_gru": Case(lambda *parameters: fk.prefix_gru(words, *parameters), gru_parameters),
        "region_attention": Case(
            attention, [random.normal(3, 5, WIDTH) / 6, random.normal(3, 5, 9), random.normal(4, WIDTH)]
        ),
    }


def _cpu_only_cases(random: _Random, head: _Head, region_counts: Tensor) -> dict[str, Case]:
    """Return the cases of the differentiable operators that have a kernel only for a CPU."""
    values = random.normal(3, 5, 70).half()
    scale = random.normal(70)
    shift = random.normal(70)
    image = head.group[:4]
    seed = head.group[0]

    def attention(weight: Tensor, bias: Tensor, query: Tensor, gain: Tensor) -> Tensor:
        return fk.projected_attention(
            values, weight, bias, query, gain, region_counts, image, scale=scale, shift=shift, dropout=0.2, seed=1
        )

    return {
        "projected_attention": Case(
            attention,
            [random.normal(WIDTH, 70) / 20, random.normal(WIDTH), random.normal(4, WIDTH), random.normal(WIDTH) / 3],
        ),
        "dropout": Case(lambda x: hashed(x, 0.3, seed), [head.x]),
        "linear, many zeros": Case(
            lambda x, w: fk.linear((x - 1).relu(), w), [random.normal(256, 256), random.normal(300, 256)]
        ),
    }


def frozen_cases() -> dict[str, Case]:
    """Return the cases of the operators whose only kernel is for a CPU, and computes no gradient."""
    random = _Random("cpu")
    x = random.normal(2, ROWS, 96)
    weight = random.normal(WIDTH, 96)
    logits = random.normal(ROWS, CLASSES)
    classes = random.integers(ROWS, below=CLASSES)

    def mixture(first: Tensor, second: Tensor) -> Tensor:
        return fk.mixed_log_softmax(first.detach(), second.detach(), 0.3, second_temperature=0.2, temperature=0.1)

    def layer(x: Tensor, dtype: torch.dtype) -> Tensor:
        residual = torch.zeros(2, ROWS, WIDTH)
        return fk.FrozenLinear(weight, dtype=dtype, activation="gelu")(x.detach(), residual)

    return {
        "FrozenLinear": Case(lambda x: layer(x, x.dtype), [x]),
        "FrozenLinear, int8": Case(lambda x: layer(x, torch.int8), [x]),
        "self_attention": Case(lambda x: fk.self_attention(x.detach(), 2), [x]),
        "row_max": Case(lambda x: fk.row_max(x.detach())[0], [logits]),
        "log_odds": Case(lambda x: fk.log_odds(x.detach(), classes, 0.5), [logits]),
        "softmax_moments": Case(lambda x: torch.stack(fk.softmax_moments(x.detach(), 0.5)), [logits]),
        "mixed_log_softmax": Case(mixture, [logits, random.normal(ROWS, CLASSES)]),
    }


def tiled_cases() -> dict[str, Case]:
    """Return a case for a CPU's route for very large heads. It calls that route directly, on a small head."""
    random = _Random("cpu")
    x = random.normal(ROWS, WIDTH)
    weight = random.normal(1000, WIDTH) / 6

    def loss(x: Tensor, weight: Tensor) -> Tensor:
        args = LossArgs(target=torch.arange(ROWS)[:, None], score=None, reduction="mean", backend=fk.backend_for(x))
        return split_loss(x, weight, args)

    return {"linear_cross_entropy, tiles": Case(loss, [x, weight])}


def _results(function: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> list[Tensor]:
    """Return the function's result on this back end, followed by its inputs' gradients if it has any."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with fk.backend(backend):
        out = function(*leaves)
    if not out.requires_grad:
        return [out]
    grad_output = torch.arange(out.numel(), device=out.device).cos().view(out.shape)  # varied, and not random
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output)]


def error(function: Callable[..., Tensor], inputs: list[Tensor], backend: str) -> float:
    """Return the largest relative error among the result and its gradients, against the reference in float32."""
    found = _results(function, inputs, backend)
    expected = _results(function, [tensor.float() for tensor in inputs], "reference")
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _passes(name: str, case: Case, backend: str, dtype: torch.dtype) -> bool:
    """Run one case on a back end, with its inputs in this dtype. Print the outcome, and return whether it passed."""
    function, inputs = case
    tolerance = TOLERANCE if dtype == torch.float32 else BFLOAT16_TOLERANCE
    try:
        found = error(function, [tensor.to(dtype) for tensor in inputs], backend)
        passed = found <= tolerance
        detail = f"relative error {found:.1e}"
    except Exception as fault:  # one broken kernel must not hide the others
        passed = False
        detail = f"{type(fault).__name__}: {fault}"
    outcome = "ok" if passed else "MISMATCH"
    print(f"  {name:34}{str(dtype).removeprefix('torch.'):10}{outcome:10}{detail}")
    return passed


def _backend_passes(backend: str, device: str) -> bool:
    """Return whether all of a back end's cases pass in float32, and in bfloat16 too where the device takes that."""
    all_cases = cases(backend, device)
    if backend == "cpu":
        all_cases |= frozen_cases() | tiled_cases()
    dtypes = [torch.float32]
    gpu_has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if backend == "cpu" or gpu_has_bf16:
        dtypes.append(torch.bfloat16)
    outcomes = [_passes(name, case, backend, dtype) for dtype in dtypes for name, case in all_cases.items()]
    if backend == "cpu" and all(outcomes):
        print(f"  instruction set {native.cpu.simd_level()}, of {native.cpu.simd_levels()}")
        print(f"  int8 by {native.byte_instruction() or 'plain instructions'}")
    return all(outcomes)


def _check_backend(backend: str, *, has_gpu: bool, is_required: bool) -> bool:
    """Print a back end's section of the report. Return False if it is wrong, or is required and cannot run."""
    device = "cuda" if has_gpu and backend != "cpu" else "cpu"
    reason = why_unavailable(backend, device)
    if reason:
        print(f"{backend}: not usable here: {reason}")
        return not is_required
    print(f"{backend}: on {device}")
    return _backend_passes(backend, device)


def main(arguments: list[str] | None = None) -> int:
    """Run the check. Return 1 if a back end is wrong, or if one that is named or is a default here cannot run."""
    fused = [name for name in NAMES if name != "reference"]
    parser = argparse.ArgumentParser(prog="python -m fastvqa_kernels.check", description=__doc__)
    parser.add_argument("--backend", choices=fused, help="check only this one, which must be usable")
    only = parser.parse_args(arguments).backend
    has_gpu = torch.cuda.is_available()
    if only:
        checked = required = [only]
    else:
        checked = fused
        required = ["cpu", "triton"] if has_gpu else ["cpu"]

    print("reference: plain PyTorch, always usable")
    failed = [name for name in checked if not _check_backend(name, has_gpu=has_gpu, is_required=name in required)]
    if failed:
        print(f"FAILED: {', '.join(failed)}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
