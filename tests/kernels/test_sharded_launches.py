"""What one process of a sharded head would launch on a GPU, and how that compiles."""

import pytest
import torch

from .head_traces import SHARDED_FORMS, sharded_trace
from .launcher import launch_on

pytest.importorskip("triton")


@pytest.mark.parametrize("name", SHARDED_FORMS)
def test_one_pass_each_way_and_nothing_on_the_host(name):
    trace = sharded_trace(name)
    assert [launch.kernel for launch in trace.launches] == ["unlabelled_kernel", "merge_kernel", "unlabelled_kernel"]
    # A class that is cut takes three products with its few sub-centres, whose alignment does not matter.
    assert not trace.host and len(trace.unaligned) == (3 if name == "sub-centres" else 0), trace
    assert len(trace.operations) <= 430


@pytest.mark.slow
def test_every_form_launches_without_spills():
    traces = [*map(sharded_trace, SHARDED_FORMS), sharded_trace("rmlvqa", torch.float32)]
    builds = launch_on(90, [launch for trace in traces for launch in trace.launches])
    assert len(builds) == 2 * len(traces) + 1 and [build for build in builds if build.spilled] == []
    assert [set(loop) for build in builds[:3] for loop in build.loops if 16 in loop], "the logits' loads are wide"
