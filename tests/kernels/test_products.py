"""The routes of a product. Each is forced here, whatever the processor."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk
from fastvqa_kernels._core import memory, products

from . import oracle
from .dry_run import dry_run

AMD, AMD_AVX512, INTEL = ("AMD EPYC", False), ("AMD EPYC", True), ("Intel Xeon", True)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def pretend(monkeypatch, processor):
    """Makes the routing see this processor. Returns a list that gains an entry for each product that oneDNN runs."""
    calls, onednn_linear = [], products.onednn_linear
    monkeypatch.setattr(products, "_processor", lambda: {"cpu_name": processor[0], "avx512_f": processor[1]})
    monkeypatch.setattr(products, "onednn_linear", lambda *inputs: (calls.append(None), onednn_linear(*inputs))[1])
    return calls


@needs_onednn
@pytest.mark.parametrize(
    ("processor", "rows", "columns", "by_onednn"),
    [(AMD, 50, 250, 1), (AMD, 50, 256, 0), (AMD, 5, 250, 0), (AMD_AVX512, 50, 256, 3), (INTEL, 50, 250, 0)],
)
def test_linear_goes_to_the_faster_library(monkeypatch, processor, rows, columns, by_onednn):
    calls = pretend(monkeypatch, processor)
    inputs = [torch.randn(3, rows, 304), torch.randn(columns, 304), torch.randn(columns)]
    oracle.assert_as_exact_as_torch(fk.linear, F.linear, inputs)
    assert len(calls) == by_onednn


@needs_onednn
@pytest.mark.parametrize("chunk_bytes", [10**9, 4000])
def test_the_fused_heads_through_onednn(monkeypatch, not_whole, chunk_bytes):
    calls, (target, score) = pretend(monkeypatch, AMD_AVX512), oracle.labels(150, 37)
    monkeypatch.setattr(products, "PLAIN_BELOW", 1)
    monkeypatch.setattr(products, "ONEDNN_FROM", 1)
    monkeypatch.setattr("fastvqa_kernels.cross_entropy.chunked.CHUNK_BYTES", chunk_bytes)
    oracle.assert_as_exact_as_torch(
        lambda x, w, b: fk.linear_cross_entropy(x, w, target, score, bias=b),
        lambda x, w, b: oracle.cross_entropy(F.linear(x, w, b), target, score),
        [torch.randn(150, 9), torch.randn(37, 9), torch.randn(37)],
    )
    assert len(calls) >= 3
    calls.clear()
    oracle.assert_as_exact_as_torch(
        fk.lowrank_ensemble_softmax,
        lambda z, u, v: (z @ u @ v).softmax(2).mean(0),
        [torch.randn(2, 50, 9), torch.randn(2, 9, 130) / 3, torch.randn(2, 130, 37) / 11],
    )
    assert len(calls) >= 12  # both products of both members, and their gradients


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_linear_with_padded_outputs(fused):
    inputs = [torch.randn(3, 5, 16), torch.randn(131, 16), torch.randn(131)]
    oracle.assert_as_exact_as_torch(fk.linear, F.linear, inputs)
    assert fk.linear(*inputs[:2]).is_contiguous()


def test_linear_meets_the_alignment_of_cublas(dtype):
    def unaligned(linear):
        x, weight, bias = (torch.ones(size, dtype=dtype, requires_grad=True) for size in [(8, 16), (131, 16), 131])
        with dry_run() as trace:
            linear(x, weight, bias).square().sum().backward()
        return len(trace.unaligned)

    assert (unaligned(F.linear), unaligned(fk.linear)) == (3, 0)


def is_advised(tensor):
    """Whether the middle of the tensor lies in a mapping that has asked for huge pages."""
    middle, maps = tensor.data_ptr() + tensor.nbytes // 2, Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", maps, re.S | re.M)
    (flags,) = [flags for begin, end, flags in mappings if int(begin, 16) <= middle < int(end, 16)]
    return "hg" in flags.split()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_product_asks_for_huge_pages(monkeypatch):
    pretend(monkeypatch, INTEL)
    x, weight, bias = (
        torch.randn(1024, 2),
        torch.randn(memory.HUGE_FROM // 2048, 2),
        torch.randn(memory.HUGE_FROM // 2048),
    )
    ours = fk.linear(x, weight, bias)
    assert is_advised(ours)
    assert ours[::97].allclose(F.linear(x[::97], weight, bias), atol=1e-5)


@pytest.mark.parametrize(
    ("system", "level", "bytes_by", "amx", "fused", "prefers_int8"),
    [
        ("linux", "avx2", "", False, "float32 bfloat16 int8", True),
        ("linux", "avx512", "vnni", True, "float32 int8", False),
        ("linux", "sse2", "", False, "", False),
        ("linux", "neon", "sdot", False, "float32 bfloat16 int8", True),
        ("linux", "neon", "", False, "float32 bfloat16", False),
        ("darwin", "neon", "sdot", False, "int8", False),
    ],
)
def test_which_products_are_our_own(monkeypatch, system, level, bytes_by, amx, fused, prefers_int8):
    monkeypatch.setattr(products, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(products, "simd_level", lambda: level)
    monkeypatch.setattr(products, "byte_instruction", lambda: bytes_by)
    monkeypatch.setattr(products, "cpu_has_amx", lambda: amx)
    names = "float32", "bfloat16", "int8"
    assert [name for name in names if products.prefers_own_products(getattr(torch, name))] == fused.split()
    assert fk.cpu_prefers_int8() == prefers_int8
