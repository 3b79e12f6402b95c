"""What the low-rank operators launch on a GPU, and what that compiles to."""

import pytest
import torch

import fastvqa_kernels as fk

from .dry_run import dry_run
from .launcher import launch_on

pytest.importorskip("triton")


def heads(members, rows, rank, classes, dtype=torch.bfloat16):
    shapes = (rows, 64), (64, rank), (rank, classes), (classes,)
    return [torch.zeros(*members, *shape, dtype=dtype, requires_grad=not members) for shape in shapes]


def loss_trace(rows=512, rank=64, classes=3129, labels=1, autocast=False, **options):
    z, u, v, bias = heads([], rows, rank, classes, torch.float32 if autocast else torch.bfloat16)
    target, score = torch.zeros(rows, labels, dtype=torch.int64), torch.ones(rows, labels) if labels > 1 else None
    with dry_run() as trace:
        with torch.autocast("cpu", enabled=autocast):
            loss = fk.lowrank_cross_entropy(z, u, v, target, score, bias=bias, **options)
        loss.backward()
    return trace


def ensemble_trace(function, rank=64, classes=3129):
    inputs = heads([3], 128, rank, classes)
    with dry_run() as trace:
        function(*inputs)
    return trace


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 9),
        ({"classes": 50_257, "labels": 10, "label_smoothing": 0.1}, 9),
        ({"autocast": True}, 13),  # z and u are cast, and their gradients back
        ({"rank": 256}, 14),  # the library's route
    ],
    ids=str,
)
def test_the_loss_takes_few_operations(options, most):
    trace = loss_trace(**options)
    assert len(trace.operations) <= most and not trace.host and not trace.unaligned, trace


@pytest.mark.parametrize("rank", [64, 256])
def test_the_ensemble_takes_few_operations(rank):
    trace = ensemble_trace(fk.lowrank_ensemble_softmax, rank)
    assert len(trace.operations) == 4 and not trace.host and not trace.unaligned, trace


def test_a_t4_multiplies_in_the_library():
    z, u, v, bias = heads([], 32, 64, 3129, torch.float16)
    with dry_run(capability=75) as trace:
        fk.lowrank_cross_entropy(z, u, v, torch.zeros(32).long(), bias=bias).backward()
        fk.lowrank_predict(z, u, v, bias)
    kernels = [launch.kernel.removesuffix("_kernel") for launch in trace.launches]
    assert kernels == ["softmax_loss", "mean", "scale_rows", "pack", "mean_softmax"] and not trace.unaligned


def test_an_aligned_head_is_read_in_place():
    head, z = fk.LowRankHead(64, 3129, 64).align().bfloat16(), torch.zeros(8, 64, dtype=torch.bfloat16)
    with dry_run() as trace:
        head.softmax(z)
    assert [launch.kernel for launch in trace.launches] == ["statistics_kernel", "answers_kernel"]
    assert len(trace.operations) == 3


def test_nothing_is_autotuned():
    launches = loss_trace().launches + ensemble_trace(fk.lowrank_predict).launches
    assert not any(launch.restore()[0].configs for launch in launches)


@pytest.mark.slow
def test_hopper_gets_wgmma_and_wide_loads_at_odd_class_counts():
    traces = [
        loss_trace(),
        loss_trace(rank=128, classes=50_257, labels=10, label_smoothing=0.1),
        ensemble_trace(fk.lowrank_ensemble_softmax),
        ensemble_trace(fk.lowrank_predict, rank=128, classes=50_257),
        ensemble_trace(fk.lowrank_ensemble_softmax, rank=256),
    ]
    builds = launch_on(90, [launch for trace in traces for launch in trace.launches])
    assert [build for build in builds if build.spilled] == []
    products = [build for build in builds if build.product]
    assert {build.kernel for build in products} == {"statistics_kernel", "answers_kernel", "gradient_kernel"}
    assert all(build.wgmma for build in products)
    # Labels, scores and statistics come 4 or 8 bytes at a time. No half-precision operand comes 2 at a time.
    for build in [*products, *(build for build in builds if build.kernel == "mean_softmax_kernel")]:
        assert any(16 in loop for loop in build.loops) and not any(2 in loop for loop in build.loops), build
