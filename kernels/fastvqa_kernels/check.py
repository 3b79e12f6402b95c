"""`python -m fastvqa_kernels.check`: compares every usable back end with `reference`, on this hardware."""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import fastvqa_kernels as fk

from ._core import native
from ._core.backends import NAMES, why_unavailable
from .cross_entropy.rows import LossArgs
from .cross_entropy.split import split_loss
from .hashed_dropout.op import hashed

TOLERANCE = 1e-4
BFLOAT16_TOLERANCE = 0.05
Case = tuple[Callable[..., Tensor], list[Tensor]]


def cases(name: str, device: str) -> dict[str, Case]:
    """Each operator that this back end serves, as a function of its differentiable inputs."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def integers(high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=generator).to(device)

    found: dict[str, Case] = {
        "chi2_dro_weights": (lambda x: fk.chi2_dro_weights(x, 2.0), [random(3, 700)]),
        "chi2_dro_loss": (lambda x: fk.chi2_dro_loss(x, 2.0), [random(3, 700)]),
        "chi2_project": (lambda x: fk.chi2_project(x, 2.0), [random(3, 700)]),
    }
    if name == "cuda":
        return found
    x, weight, target, score = random(19, 40), random(131, 40) / 6, integers(131, 19, 2), random(19, 2).abs()
    table, group, words = random(3, 131).sigmoid(), integers(3, 19), integers(4, 9, 3)
    heads = [random(3, 19, 40), random(3, 40, 7) / 6, random(3, 7, 131), random(3, 131)]

    def margin_loss(x: Tensor, weight: Tensor, margin: Tensor) -> Tensor:
        return fk.angular_margin_cross_entropy(
            x, weight, target, score, class_margin=table, group=group, target_margin=margin, blend=0.1,
            noise_std=0.1, seed=1,
        )  # fmt: skip

    found |= {
        "angular_margin_logits": (fk.angular_margin_logits, [random(19, 131).tanh() * 0.9, table[0]]),
        "angular_margin_cross_entropy": (margin_loss, [x, weight, score.tanh()]),
        "linear_cross_entropy": (
            lambda x, w, b: fk.linear_cross_entropy(x, w, target, score, bias=b),
            [x, weight, table[0]],
        ),
        "linear_binary_cross_entropy": (
            lambda x, w, b: fk.linear_binary_cross_entropy(x, w, target, score, bias=b),
            [x, weight, table[0]],
        ),
        "lowrank_softmax": (fk.lowrank_softmax, [tensor[0] for tensor in heads]),
        "lowrank_ensemble_softmax": (fk.lowrank_ensemble_softmax, heads),
        "lowrank_predict": (lambda *h: fk.lowrank_predict(*h, k=3)[0], heads),
        "lowrank_cross_entropy": (
            lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, target, score, bias=b),
            [tensor[0] for tensor in heads],
        ),
    }
    possible = table > 0.3

    def bias_head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        losses, margins = fk.bias_head_loss(
            x, weight, target[:5], score[:5], bias=bias, possible=possible, group=group[:5], temperature=0.5
        )
        return losses[:, None] * margins

    count, gru = integers(5, 3) + 1, [random(4, 6), random(60, 6) / 2, random(60, 20) / 4, random(60), random(60)]
    found |= {
        "bias_head_loss": (bias_head, [random(5, 40), weight, table[0]]),
        "supcon_loss": (lambda x: fk.supcon_loss(x, group), [x]),
        "prefix_gru": (lambda *p: fk.prefix_gru(words, *p), gru),
        "region_attention": (
            lambda k, v, q: fk.region_attention(k, v, q, count, group[:4], dropout=0.2, seed=1),
            [random(3, 5, 40) / 6, random(3, 5, 9), random(4, 40)],
        ),
    }
    if name == "cpu":
        values, scale, shift = random(3, 5, 70).half(), random(70), random(70)
        found["projected_attention"] = (
            lambda w, b, query, gain: fk.projected_attention(
                values, w, b, query, gain, count, group[:4], scale=scale, shift=shift, dropout=0.2, seed=1
            ),
            [random(40, 70) / 20, random(40), random(4, 40), random(40) / 3],
        )
        found["dropout"] = (lambda x: hashed(x, 0.3, group[0]), [x])
        found["linear, many zeros"] = (
            lambda x, w: fk.linear((x - 1).relu(), w),
            [random(256, 256), random(300, 256)],
        )
    return found


def frozen_cases() -> dict[str, Case]:
    """The operators that have no gradient, and a kernel only for a CPU."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 19, 96, generator=generator)
    weight = torch.randn(40, 96, generator=generator)

    def layer(x: Tensor, dtype: torch.dtype) -> Tensor:
        return fk.FrozenLinear(weight, dtype=dtype, activation="gelu")(x.detach(), torch.zeros(2, 19, 40))

    return {
        "FrozenLinear": (lambda x: layer(x, x.dtype), [x]),
        "FrozenLinear, int8": (lambda x: layer(x, torch.int8), [x]),
        "self_attention": (lambda x: fk.self_attention(x.detach(), 2), [x]),
    }


def tiled_cases() -> dict[str, Case]:
    """The tiles, in which a CPU works on heads far larger than a check can afford."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(19, 40, generator=generator)
    weight = torch.randn(1000, 40, generator=generator) / 6

    def loss(x: Tensor, weight: Tensor) -> Tensor:
        return split_loss(x, weight, LossArgs(torch.arange(19)[:, None], None, "mean", fk.backend_for(x)))

    return {"linear_cross_entropy, tiles": (loss, [x, weight])}


def _results(function: Callable[..., Tensor], inputs: list[Tensor], name: str) -> list[Tensor]:
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with fk.backend(name):
        out = function(*leaves)
    if not out.requires_grad:
        return [out]
    grad_output = torch.arange(out.numel(), device=out.device).cos().view(out.shape)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output)]


def error(function: Callable[..., Tensor], inputs: list[Tensor], name: str) -> float:
    """The largest relative error among the result and its gradients, against the reference in float32."""
    found = _results(function, inputs, name)
    expected = _results(function, [tensor.float() for tensor in inputs], "reference")
    errors = [(ours - exact).norm() / exact.norm() for ours, exact in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def _passes(label: str, case: Case, name: str, dtype: torch.dtype) -> bool:
    """Run one case on a back end, with its inputs in this dtype, and print the outcome."""
    function, inputs = case
    try:
        found = error(function, [tensor.to(dtype) for tensor in inputs], name)
        passed = found <= (TOLERANCE if dtype == torch.float32 else BFLOAT16_TOLERANCE)
        detail = f"relative error {found:.1e}"
    except Exception as fault:  # one broken kernel must not hide the others
        passed = False
        detail = f"{type(fault).__name__}: {fault}"
    print(f"  {label:34}{str(dtype).removeprefix('torch.'):10}{'ok' if passed else 'MISMATCH':10}{detail}")
    return passed


def _backend_passes(name: str, device: str) -> bool:
    """Run all of a back end's cases in float32, and in bfloat16 too where the device takes that."""
    found = cases(name, device)
    if name == "cpu":
        found |= frozen_cases() | tiled_cases()
    dtypes = [torch.float32]
    if name == "cpu" or (device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)):
        dtypes.append(torch.bfloat16)
    outcomes = [_passes(label, case, name, dtype) for dtype in dtypes for label, case in found.items()]
    if name == "cpu" and all(outcomes):
        print(f"  instruction set {native.cpu.simd_level()}, of {native.cpu.simd_levels()}")
        print(f"  int8 by {native.byte_instruction() or 'plain instructions'}")
    return all(outcomes)


def main(arguments: list[str] | None = None) -> int:
    """Return 1 if a back end is wrong, or if one that is named, or is this machine's default, cannot run."""
    parser = argparse.ArgumentParser(prog="python -m fastvqa_kernels.check", description=__doc__)
    parser.add_argument("--backend", choices=NAMES[1:], help="check only this one, which must be usable")
    only = parser.parse_args(arguments).backend
    has_gpu = torch.cuda.is_available()
    defaults = ["cpu", "triton"] if has_gpu else ["cpu"]
    required = [only] if only else defaults
    failed = []
    print("reference: plain PyTorch, always usable")
    for name in [only] if only else NAMES[1:]:
        device = "cuda" if name != "cpu" and has_gpu else "cpu"
        reason = why_unavailable(name, device)
        print(f"{name}: not usable here: {reason}" if reason else f"{name}: on {device}")
        is_sound = name not in required if reason else _backend_passes(name, device)
        if not is_sound:
            failed.append(name)
    if failed:
        print(f"FAILED: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
