"""What the head losses would launch on a GPU, forward plus backward, and how those launches compile."""

import pytest
import torch
from torch.utils._pytree import tree_map

import fastvqa_kernels as fk

from .dry_run import Pointer, dry_run
from .launcher import launch_on

pytest.importorskip("triton")
LOSSES = ["linear", "linear, every option", "binary", "arcface", "arcface, learned scale", "rmlvqa"]


def trace_of(name, rows, classes):
    def leaf(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    x, weight, bias, margin, scale = leaf(rows, 64), leaf(classes, 64), leaf(classes), leaf(rows, 10), torch.ones(())
    label, target, score = torch.zeros(rows).long(), torch.zeros(rows, 10).long(), torch.ones(rows, 10)
    table, blend, scale = torch.ones(3, classes), torch.zeros((), dtype=torch.bfloat16), scale.requires_grad_()
    calls = {
        "linear": lambda: fk.linear_cross_entropy(x, weight, label),
        "linear, every option": lambda: fk.linear_cross_entropy(
            x.view(2, -1, 64), weight, label.view(2, -1), bias=bias, class_weight=table[0], ignore_index=1,
            label_smoothing=0.1, softcap=30.0, z_loss=1e-4,
        ),
        "binary": lambda: fk.linear_binary_cross_entropy(x, weight, target, score, bias=bias),
        "arcface": lambda: fk.angular_margin_cross_entropy(x, weight, label, target_margin=0.5),
        "arcface, learned scale": lambda: fk.angular_margin_cross_entropy(
            x, weight, label, target_margin=0.5, scale=scale
        ),
        "rmlvqa": lambda: fk.angular_margin_cross_entropy(
            x, weight, target, score, class_margin=table, group=label, target_margin=margin, blend=blend,
            noise_std=0.1, reduction="none",
        ),
    }  # fmt: skip
    grad_output = torch.ones(rows if name == "rmlvqa" else ())
    with dry_run() as trace:
        torch.autograd.grad(calls[name](), [x, weight, bias, margin, scale], grad_output, allow_unused=True)
    return trace


@pytest.mark.parametrize("name", LOSSES)
def test_at_most_ten_operations_and_nothing_on_the_host(name):
    trace = trace_of(name, 34, 3129)
    assert len(trace.operations) <= 10 and not trace.host and not trace.unaligned, trace


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("classes", [2274, 131], ids=["by class", "by row"])
def test_the_products_of_chunks_are_aligned(name, classes, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.chunked.CHUNK_BYTES", 1)
    trace = trace_of(name, 150, classes)
    assert sum(launch.kernel.endswith(("loss_kernel", "unlabelled_kernel")) for launch in trace.launches) >= 3
    # The bias's gradient multiplies by a vector of ones, which needs no tensor cores.
    assert [label for label in trace.unaligned if not label.startswith("mm [1, ")] == []


@pytest.mark.parametrize("name", LOSSES)
def test_a_new_size_changes_no_compile_time_constant(name):
    def constants(trace):
        forget_sizes = lambda value: value.dtype if isinstance(value, Pointer) else value  # noqa: E731
        options = [launch.options for launch in trace.launches]
        options = tree_map(forget_sizes, options, is_leaf=lambda value: isinstance(value, Pointer))
        return [{key: value for key, value in each.items() if key.isupper()} for each in options]

    assert constants(trace_of(name, 34, 3129)) == constants(trace_of(name, 62, 2274))


@pytest.mark.slow
def test_logits_are_loaded_16_bytes_at_a_time_without_spills():
    traces = [trace_of(name, 34, classes) for name in LOSSES for classes in (3129, 12_345)]
    launches = [launch for trace in traces for launch in trace.launches]
    builds = launch_on(90, launches)
    assert not any(launch.restore()[0].configs for launch in launches), "an autotuned kernel"
    assert [build for build in builds if build.spilled] == []
    # Narrow loads remain for the labels and for vectors with one entry for each class, whose length is odd.
    row_kernels = [build for build in builds if build.kernel.endswith("loss_kernel")]
    assert len({build.kernel for build in row_kernels}) == 3 and all(16 in build.loads for build in row_kernels)
    plain = launch_on(90, trace_of("linear", 34, 12_345).launches[:1])[0]
    assert sum(set(loop) == {16} for loop in plain.loops) == 2, "both passes over a long row"
