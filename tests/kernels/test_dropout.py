"""Dropout on a CPU."""

import pytest
import torch

import fastvqa_kernels as fk

from . import oracle
from .dry_run import dry_run

on_a_cpu = pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)


def seeded(seed, p=0.3, function=fk.dropout):
    def drop(x):
        torch.manual_seed(seed)
        return function(x, p)

    return drop


@on_a_cpu
def test_it_drops_its_share_independently_and_scales_the_rest(backend):
    out, other = (seeded(seed)(torch.ones(4, 100, 501)) for seed in (1, 2))
    assert out.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    for a, b in ((out, other), (out[:, 1:], out[:, :-1]), (out[..., 1:], out[..., :-1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(0.09, abs=0.004)


@on_a_cpu
@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 3, 37)], ids=str)
def test_back_ends_dtypes_and_the_gradient_share_one_mask(backend, dtype, shape):
    with fk.backend("reference"):
        kept = seeded(1)(torch.ones(shape)) != 0
    oracle.assert_as_exact_as_torch(seeded(1), lambda x: x * kept / 0.7, [torch.randn(shape).to(dtype)])


def test_the_edges_are_torchs():
    x = torch.ones(3, 4)
    assert fk.dropout(x, 0.0).equal(x) and fk.dropout(x, 0.5, training=False).equal(x)
    assert not fk.dropout(x, 1.0).any() and fk.dropout(x[:0], 0.5).shape == (0, 4)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fk.dropout(x, 1.5)


def test_a_gpu_keeps_its_one_launch():
    x = torch.ones(3, 4)
    with dry_run() as trace:
        fk.dropout(x, 0.5)
    assert len(trace.operations) == 1


@pytest.mark.slow
def test_it_compiles_whole():
    compiled, x = torch.compile(fk.dropout, fullgraph=True, backend="aot_eager"), torch.randn(5, 9)
    torch.testing.assert_close(oracle.results(seeded(1, function=compiled), [x]), oracle.results(seeded(1), [x]))
