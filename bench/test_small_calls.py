"""Every operator beside eager PyTorch on a CPU, from a batch of 1 upward, where the Python around a call counts.

To add an operator, write a function from a size to a `Call`, and give it a line in `SWEEPS`.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk

from . import baselines, measure
from .conftest import SMALL_CALLS, save

pytestmark = pytest.mark.skipif(measure.DEVICE != "cpu", reason="the sweep is for a CPU")


class Call(NamedTuple):
    """Two ways to make one call."""

    ours: measure.Job
    eager: measure.Job
    leaves: tuple[Tensor, ...] = ()  # with any, both passes are timed too
    agree: bool = True  # whether both give the same result, which is then checked


def leaf(*shape, scale=1.0):
    """Return a random tensor that needs a gradient."""
    return (torch.randn(shape) * scale).requires_grad_()


def same_arguments(ours, eager, *arguments, agree=True):
    """Return the `Call` of two functions that take the same arguments."""
    leaves = tuple(value for value in arguments if isinstance(value, Tensor) and value.requires_grad)
    return Call(partial(ours, *arguments), partial(eager, *arguments), leaves, agree)


def chi2_loss(rows, entries):
    return same_arguments(fk.chi2_dro_loss, baselines.chi2_loss, leaf(rows, entries), 2.0)


def chi2_weights(rows, entries):
    return same_arguments(fk.chi2_dro_weights, baselines.chi2_weights, leaf(rows, entries), 2.0)


def chi2_project(rows, entries):
    return same_arguments(fk.chi2_project, partial(baselines.chi2_weights, most_gain=1.0), leaf(rows, entries), 2.0)


def kl_loss(rows, entries):
    return same_arguments(fk.kl_dro_loss, baselines.kl_loss, leaf(rows, entries), 2.0)


def cosines(rows, classes):
    return torch.empty(rows, classes).uniform_(-0.8, 0.8).requires_grad_()


def margin_logits(rows, classes):
    margin = torch.rand(rows, classes)
    return same_arguments(fk.angular_margin_logits, baselines.margin_logits, cosines(rows, classes), margin)


def arcface_logits(rows, classes):
    def ours(cosine, target):
        return fk.angular_margin_logits(cosine, 0.5, scale=64.0, target=target)

    return same_arguments(ours, baselines.arcface_logits, cosines(rows, classes), torch.randint(classes, (rows,)))


def cosface_logits(rows, classes):
    def ours(cosine, target):
        return fk.angular_margin_logits(cosine, 0.35, scale=64.0, target=target, kind="cos")

    return same_arguments(ours, baselines.cosface_logits, cosines(rows, classes), torch.randint(classes, (rows,)))


def class_margin_logits(rows, classes):
    ours = partial(fk.angular_margin_logits, kind="cos")
    return same_arguments(ours, baselines.class_margin_logits, cosines(rows, classes), torch.rand(classes))


def unit_rows(rows, width):
    return same_arguments(fk.unit_rows, F.normalize, leaf(rows, width))


def dropout(rows, width):
    return same_arguments(fk.dropout, F.dropout, leaf(rows, width), 0.5, agree=False)


def supcon(rows, width):
    # With one row no labels differ, where the baseline gives −inf.
    return same_arguments(
        fk.supcon_loss, baselines.supcon_loss, leaf(rows, width), torch.arange(rows) % 10, agree=rows > 1
    )


def layer(width, outputs):
    """Return a linear layer's random weight and bias."""
    return leaf(outputs, width, scale=width**-0.5), leaf(outputs)


def linear(rows, width, outputs):
    return same_arguments(fk.linear, F.linear, leaf(rows, width), *layer(width, outputs))


def linear_loss(rows, width, classes):
    inputs = leaf(rows, width), layer(width, classes)[0], torch.randint(classes, (rows,))
    return same_arguments(fk.linear_cross_entropy, baselines.linear_loss, *inputs)


def mixup_loss(rows, width, classes):
    inputs = leaf(rows, width), layer(width, classes)[0], torch.rand(rows, classes).softmax(1)
    return same_arguments(fk.linear_cross_entropy, baselines.linear_loss, *inputs)


def binary_loss(rows, width, classes):
    inputs = leaf(rows, width), layer(width, classes)[0], torch.randint(classes, (rows, 3)), torch.rand(rows, 3)
    return same_arguments(fk.linear_binary_cross_entropy, baselines.dense_binary_loss, *inputs)


def arcface_loss(rows, width, classes):
    ours = partial(fk.angular_margin_cross_entropy, target_margin=0.5, scale=64.0)
    inputs = leaf(rows, width), layer(width, classes)[0], torch.randint(classes, (rows,))
    return same_arguments(ours, baselines.arcface, *inputs)


def low_rank_head(members, rows, width, classes):
    """Return z, u, v and the bias of low-rank heads. `members` is their leading shape: [] for one."""
    rank = min(width // 4, 64)
    u = leaf(*members, width, rank, scale=width**-0.5)
    return leaf(*members, rows, width), u, leaf(*members, rank, classes, scale=rank**-0.5), leaf(*members, classes)


def low_rank_loss(rows, width, classes):
    def ours(z, u, v, bias, target):
        return fk.lowrank_cross_entropy(z, u, v, target, bias=bias)

    inputs = *low_rank_head([], rows, width, classes), torch.randint(classes, (rows,))
    return same_arguments(ours, baselines.lowrank_loss, *inputs)


def low_rank_softmax(*size):
    return same_arguments(fk.lowrank_softmax, baselines.lowrank_softmax, *low_rank_head([], *size))


def ensemble_softmax(*size):
    return same_arguments(fk.lowrank_ensemble_softmax, baselines.ensemble_softmax, *low_rank_head([3], *size))


def low_rank_predict(*size):
    heads = [tensor.detach() for tensor in low_rank_head([3], *size)]
    return same_arguments(fk.lowrank_predict, baselines.lowrank_predict, *heads, agree=False)


def bias_head(rows, width, classes):
    def ours(x, weight, bias, target, score, possible, group):
        return fk.bias_head_loss(x, weight, target, score, bias=bias, possible=possible, group=group, temperature=0.2)

    labels = torch.randint(classes, (rows, 3)), torch.rand(rows, 3)
    groups = torch.rand(65, classes) < 0.7, torch.randint(65, (rows,))
    return same_arguments(ours, baselines.bias_head_loss, leaf(rows, width), *layer(width, classes), *labels, *groups)


def gru(rows, length, width):
    words = torch.randint(1, 100, (rows, length))  # no padding and few shared openings, which we would gain by
    embedding = leaf(100, width)
    module = nn.GRU(width, width, batch_first=True)
    leaves = (embedding, *module.parameters())
    return Call(partial(fk.prefix_gru, words, *leaves), partial(baselines.last_state, words, embedding, module), leaves)


def region_attention(rows, regions, width):
    inputs = leaf(rows, regions, width), torch.randn(rows, regions, width), leaf(rows, width, scale=width**-0.5)
    ours = partial(fk.region_attention, image=torch.arange(rows))
    return same_arguments(ours, baselines.region_attention, *inputs, torch.full((rows,), regions))


def projected_attention(rows, regions, width):
    inputs = torch.randn(rows, regions, width), *layer(width, width), leaf(rows, width), leaf(width, scale=width**-0.5)
    ours = partial(fk.projected_attention, image=torch.arange(rows))
    return same_arguments(ours, baselines.projected_attention, *inputs, torch.full((rows,), regions))


def frozen_linear(rows, width, outputs):
    x = torch.randn(rows, width)
    module = nn.Linear(width, outputs).requires_grad_(False)
    return same_arguments(fk.FrozenLinear(module.weight, module.bias), module, x)


def frozen_block(rows, width, outputs):
    x = torch.randn(rows, width)
    modules = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs), nn.GELU()).requires_grad_(False)
    ours = fk.FrozenLinear(modules[1].weight, modules[1].bias, norm=modules[0], activation="gelu")
    return same_arguments(ours, modules, x)


def self_attention(rows, tokens, width):
    qkv = torch.randn(rows, tokens, 3 * width)
    return same_arguments(fk.self_attention, baselines.self_attention, qkv, max(width // 64, 1))


def with_gradients(tensors, size):
    """Return `tensors` parameters of `size` elements, each with a random gradient."""
    parameters = [leaf(size) for _ in range(tensors)]
    for parameter in parameters:
        parameter.grad = torch.randn(size)
    return parameters


def adamax_step(tensors, size):
    parameters = with_gradients(tensors, size)
    moments = [[torch.zeros(size) for _ in parameters] for _ in range(2)]
    gradients = [parameter.grad for parameter in parameters]
    ours = partial(
        fk.adamax_step_, parameters, gradients, *moments, factor=torch.tensor(1.0), step_size=torch.tensor(1e-3)
    )
    return Call(ours, torch.optim.Adamax(with_gradients(tensors, size), foreach=True).step, agree=False)


def fused_optimiser(rule, tensors, size):
    """Compare with torch's step alone, though ours also takes the gradient's norm."""
    parameters = with_gradients(tensors, size)
    optimiser = fk.FusedOptimiser([fk.Weight(parameter, 1e-3) for parameter in parameters], torch.ones(1), rule=rule)
    ours = partial(optimiser.step, [parameter.grad for parameter in parameters], torch.tensor(1.0))
    rival = partial(torch.optim.Adamax, foreach=True) if rule == "adamax" else partial(torch.optim.AdamW, fused=True)
    return Call(ours, rival(with_gradients(tensors, size)).step, agree=False)


class Sweep(NamedTuple):
    """A function that makes a `Call` from a size, and the sizes to time."""

    make: Callable[..., Call]
    sizes: list[tuple[int, ...]]


ROWS = [(1, 10), (4, 32), (16, 64), (32, 128), (64, 256), (128, 512), (256, 1024)]
HEADS = [(1, 16, 10), (4, 32, 10), (16, 64, 50), (1, 512, 1000), (32, 128, 100), (64, 256, 500), (128, 512, 1000)]
SEQUENCES = [(1, 2, 16), (1, 8, 16), (4, 8, 32), (1, 36, 256), (16, 16, 64), (32, 16, 128), (32, 36, 256)]
TENSORS = [(1, 10), (2, 1000), (8, 100), (32, 100), (8, 10_000), (4, 250_000)]
SWEEPS = {
    "linear_cross_entropy": Sweep(linear_loss, HEADS),
    "linear_cross_entropy, probabilities": Sweep(mixup_loss, HEADS),
    "linear_binary_cross_entropy": Sweep(binary_loss, HEADS),
    "angular_margin_cross_entropy": Sweep(arcface_loss, HEADS),
    "lowrank_cross_entropy": Sweep(low_rank_loss, HEADS),
    "lowrank_softmax": Sweep(low_rank_softmax, HEADS),
    "lowrank_ensemble_softmax": Sweep(ensemble_softmax, HEADS),
    "lowrank_predict": Sweep(low_rank_predict, HEADS),
    "chi2_dro_loss": Sweep(chi2_loss, ROWS),
    "chi2_dro_weights": Sweep(chi2_weights, ROWS),
    "chi2_project": Sweep(chi2_project, ROWS),
    "kl_dro_loss": Sweep(kl_loss, ROWS),
    "angular_margin_logits": Sweep(margin_logits, ROWS),
    "angular_margin_logits, ArcFace": Sweep(arcface_logits, ROWS),
    "angular_margin_logits, CosFace": Sweep(cosface_logits, ROWS),
    "angular_margin_logits, a cosine margin by class": Sweep(class_margin_logits, ROWS),
    "unit_rows": Sweep(unit_rows, ROWS),
    "dropout": Sweep(dropout, ROWS),
    "supcon_loss": Sweep(supcon, ROWS),
    "linear": Sweep(linear, HEADS),
    "bias_head_loss": Sweep(bias_head, HEADS),
    "prefix_gru": Sweep(gru, SEQUENCES),
    "region_attention": Sweep(region_attention, SEQUENCES),
    "projected_attention": Sweep(projected_attention, SEQUENCES),
    "FrozenLinear": Sweep(frozen_linear, HEADS),
    "FrozenLinear, with norm and GELU": Sweep(frozen_block, HEADS),
    "self_attention": Sweep(self_attention, SEQUENCES),
    "adamax_step_": Sweep(adamax_step, TENSORS),
    "FusedOptimiser, Adamax": Sweep(partial(fused_optimiser, "adamax"), TENSORS),
    "FusedOptimiser, AdamW": Sweep(partial(fused_optimiser, "adamw"), TENSORS),
}


def both_passes(forward, leaves):
    """Return a job that runs `forward`, and then the backward pass to `leaves`."""
    results = forward()
    grad_outputs = torch.rand_like(results) if isinstance(results, Tensor) else tuple(map(torch.rand_like, results))
    return lambda: torch.autograd.grad(forward(), leaves, grad_outputs)


def time_call(call):
    """Return our seconds and eager PyTorch's: without gradients, and for both passes if the call has any."""
    with torch.no_grad():
        if call.agree:
            torch.testing.assert_close(call.ours(), call.eager(), rtol=1e-3, atol=1e-3)
        seconds = {"forward": measure.in_turns(call.ours, call.eager)}
    if call.leaves:
        seconds["both passes"] = measure.in_turns(*(both_passes(job, call.leaves) for job in (call.ours, call.eager)))
    return seconds


@pytest.mark.parametrize("name", SWEEPS)
def test_small_calls(benchmark, request, name):
    def sweep():
        for size in SWEEPS[name].sizes:
            for passes, (ours, eager) in time_call(SWEEPS[name].make(*size)).items():
                row = {"name": name, "size": "×".join(map(str, size)), "passes": passes}
                request.config.stash[SMALL_CALLS].append(row | {"fastvqa": ours, "eager": eager})

    benchmark.group = "small calls"
    benchmark.pedantic(sweep, rounds=1)
    save(request.config)
