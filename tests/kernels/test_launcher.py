"""Launching, tuning and compiling ahead, on Triton's real launcher. It must catch each planted fault."""

import os
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core import backends

from .dry_run import dry_run
from .launcher import launch_on, run_compiled

triton = pytest.importorskip("triton")
tl = triton.language

from fastvqa_kernels._core.triton_launch import config, kernel  # noqa: E402


@kernel(aligned=["length"])
def total_kernel(x: tl.tensor, out: tl.tensor, length: int, factor: float, BLOCK: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(x + i, i < length, other=0.0)
    tl.store(out, factor * tl.sum(total, 0))


@kernel()
def square_kernel(x: tl.tensor, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    product = tl.dot(tl.load(x + at), tl.trans(tl.load(x + SIDE * DEPTH + at)))
    tl.store(x + tl.arange(0, SIDE), tl.sum(product, 1))


CONFIGS = [config(4, 1, BLOCK=1024), config(4, 1, BLOCK=2048)]
tuned_total = total_kernel.tuned(CONFIGS, key=["length"])


def in_a_process_with_the_stub(function, folder, **variables):
    program = f"from {__name__} import *; from tests.kernels.stub_driver import install"
    run_compiled("-c", f"{program}; {function.__name__}(install(86, {str(folder)!r}))", **variables)


@pytest.mark.slow
def test_each_config_is_built_with_the_real_alignment():
    x = torch.ones(4097)
    with dry_run() as trace:
        for view in (x[:-1], x[1:], x[:-1]):
            tuned_total[(1,)](view, x, len(view) - view.storage_offset() * 16, 1.0)
    builds = launch_on(80, trace.launches)
    assert [build.loops for build in builds] == [[{16: 2}], [{16: 4}], [{4: 8}], [{4: 16}]]
    assert [bool(build.narrow_loops) for build in builds] == [False, False, True, True]


def planted_faults(driver):
    x = torch.ones(16)
    total_kernel[1, 65535](x, x, 2**31 - 16, 0.1, 1024)
    with pytest.raises(TypeError):
        total_kernel[(1,)](x, x, 16, None, 1024)
    with pytest.raises((AssertionError, OverflowError), match=r"gets -2147483648 for length|greater than maximum"):
        replace(total_kernel, narrow={})[(1,)](x, x, 2**31, 1.0, 1024)
    with pytest.raises(RuntimeError, match="grid is too large"):
        total_kernel[1, 65536](x, x, 16, 1.0, 1024)
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        square_kernel[(1,)](x.half(), 32, 2048)


@pytest.mark.slow
def test_the_launcher_catches_planted_faults(tmp_path):
    in_a_process_with_the_stub(planted_faults, tmp_path)


def start_without_a_compiler(driver):
    assert backends.why_unavailable("triton", "cuda") is None
    backends.why_unavailable.cache_clear()
    # As at first use in a slim container: Triton's own driver, with nothing built and no compiler to be found.
    triton.knobs.cache.dir += "-empty"
    os.environ.pop("CC", None)
    os.environ["PATH"] = ""
    if hasattr(triton.runtime.build, "_find_compiler"):  # which Triton 3.6 lacks
        triton.runtime.build._find_compiler.cache_clear()
    triton.runtime.driver.set_active(None)
    with (
        mock.patch.object(type(driver).__base__, "is_active", return_value=True),
        pytest.warns(UserWarning, match="reference back end, not on triton.*Failed to find C compiler"),
    ):
        assert backends._decide("", "cuda", False) == "reference"
    with pytest.raises(fk.BackendError, match="C compiler"):
        backends._decide("triton", "cuda", False)


@pytest.mark.slow
def test_without_a_c_compiler_a_gpu_gets_the_reference(tmp_path):
    in_a_process_with_the_stub(start_without_a_compiler, tmp_path)


def quick_start(driver):
    def note_thread(**_):
        threads.append(threading.current_thread())

    def run():
        tuned_total[(1,)](x, x, 16, 1.0)
        fk.supcon_loss(x.view(4, 4).requires_grad_(), torch.arange(4)).backward()

    threads, x = [], torch.ones(16)
    triton.knobs.compilation.listener = note_thread
    with mock.patch.object(backends, "why_unavailable", lambda *_: None), fk.backend("triton"):
        fk.compile_ahead(run)
        assert len(threads) == 6 and threading.current_thread() not in threads and driver.trials == 0
        run()
    assert len(threads) == 6 and driver.trials == 2

    total_kernel.tuned(CONFIGS, key=["length"])[(1,)](x, x, 16, 1.0)  # as in a later process
    assert driver.trials == 2


@pytest.mark.slow
def test_both_passes_compile_ahead_in_other_threads_and_tuning_is_kept_on_disk(tmp_path):
    in_a_process_with_the_stub(quick_start, tmp_path, TRITON_CACHE_DIR=str(tmp_path / "cache"))


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_compiling_ahead_runs_no_kernel_and_gives_zeros(fused):
    x, results = torch.tensor([1.0, 3.0]), []
    fk.compile_ahead(lambda: results.append(fk.chi2_dro_weights(x, 0.0)))
    assert results[0].tolist() == [0, 0] and fk.chi2_dro_weights(x, 0.0).tolist() == [0.5, 0.5]


def test_an_axis_past_32_bits_is_refused():
    with pytest.raises(ValueError, match="length is 2,147,483,648"):
        total_kernel[(1,)](None, None, 2**31, 1.0, 1024)
    with pytest.raises(ValueError, match="length is 2,147,483,648"):
        total_kernel[(1,)](None, None, length=2**31, factor=1.0, BLOCK=1024)


@pytest.mark.slow
def test_counts_of_elements_and_strides_past_32_bits_reach_the_kernels():
    from fastvqa_kernels.adamax.triton import adamax
    from fastvqa_kernels.cross_entropy.rows import Needs
    from fastvqa_kernels.cross_entropy.triton import scale_rows
    from fastvqa_kernels.margin.triton import margin_logits

    one, huge = torch.ones(1, 1), torch.ones(1, 1).expand(2**15 + 1, 2**16)
    with dry_run() as trace:
        margin_logits(huge, one, None, None, huge, None, "cos", 1.0)
        adamax(huge, huge, huge, huge, one, one, 0.9, 0.999, 1e-8)
        scale_rows(one[0], None, one.as_strided((1, 1), (2**31, 1)), None, one, Needs(False, True, False, False))
    assert len(launch_on(90, trace.launches)) == 3
