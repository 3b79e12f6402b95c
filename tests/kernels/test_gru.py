"""prefix_gru against nn.GRU, and what it launches."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from . import oracle
from .dry_run import dry_run


def parameters(vocabulary, width, hidden, dtype=torch.float32):
    tensors = [torch.randn(vocabulary, width), *torch.nn.GRUCell(width, hidden).parameters()]
    return [tensor.detach().to(dtype) for tensor in tensors]


def lengths(words):
    return ((words == 0).cumsum(1) == 0).sum(1)


def torch_gru(words):
    def last_state(embedding, *weights):
        module = torch.nn.GRU(embedding.shape[1], weights[1].shape[1], batch_first=True, dtype=embedding.dtype)
        named = dict(zip(dict(module.named_parameters()), weights, strict=True))
        states, _ = torch.func.functional_call(module, named, embedding[words])
        return F.pad(states, (0, 0, 1, 0))[torch.arange(len(words)), lengths(words)]

    return last_state


def assert_matches_torch(words, inputs, **options):
    oracle.assert_as_exact_as_torch(lambda *p: fk.prefix_gru(words, *p, **options), torch_gru(words), inputs)


@pytest.mark.parametrize(
    ("rows", "length", "vocabulary", "width", "hidden"),
    [
        (1, 1, 2, 1, 1),
        (7, 4, 9, 5, 19),
        (3, 2, 150, 64, 64),
        pytest.param(270, 3, 5, 3, 2, marks=pytest.mark.slow),
        pytest.param(4, 7, 4, 70, 67, marks=pytest.mark.slow),
    ],
)
def test_any_size(backend, rows, length, vocabulary, width, hidden):
    words = torch.randint(vocabulary, (rows, length))
    words[0] = vocabulary - 1
    assert_matches_torch(words, parameters(vocabulary, width, hidden))


@pytest.mark.parametrize("fused", ["cpu"], indirect=True)
@pytest.mark.parametrize("in_one_call", [0, 10**9])
@pytest.mark.parametrize("library", ["MKL", "oneDNN"])
def test_both_routes_along_a_wide_tree(fused, dtype, in_one_call, library, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.gru.cpu.IN_ONE_CALL", in_one_call)
    monkeypatch.setattr("fastvqa_kernels.gru.cpu.suits_onednn", lambda *_: library == "oneDNN")
    assert_matches_torch(torch.randint(12, (120, 5)), parameters(12, 7, 101, dtype))


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_lengths_on_both_sides_of_a_tile_of_positions(fused):
    words = torch.randint(1, 5, (6, 18)) * (torch.arange(18) < torch.tensor([16, 0, 18, 15, 17, 16])[:, None])
    assert_matches_torch(words, parameters(5, 2, 2))


@pytest.mark.parametrize(("half", "hidden"), [(torch.bfloat16, 64), (torch.float16, 20)], ids=str)
def test_half_precision_weights(backend, half, hidden):
    assert_matches_torch(torch.randint(6, (9, 4)), parameters(6, 10, hidden, half))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_float32_weights(backend, half):
    words, inputs = torch.randint(6, (9, 3)), parameters(6, 10, 64)
    ours = torch.autocast(words.device.type, half)(lambda *p: fk.prefix_gru(words, *p))
    oracle.assert_as_exact_as_torch(ours, torch_gru(words), inputs, half)


def test_capacity(backend):
    words, inputs = torch.randint(5, (40, 4)), parameters(5, 3, 4)
    total = int(lengths(words).sum())
    assert_matches_torch(words, inputs, capacity=total)
    with oracle.raises_on_host("more words than capacity"):
        fk.prefix_gru(words, *inputs, capacity=total - 1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can leave out an assert")
@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_a_bad_batch_stays_in_bounds(fused, monkeypatch):
    """Safety does not rest on the assert: without it, the kernels drop the words that have no room."""
    monkeypatch.setattr("fastvqa_kernels.gru.triton_packing.require", lambda *_: None)
    words, inputs = torch.randint(1, 5, (50, 3)), parameters(5, 3, 4)
    kept = words * (torch.arange(150).view(3, 50).T < 64)
    oracle.assert_as_exact_as_torch(lambda *p: fk.prefix_gru(words, *p, capacity=64), torch_gru(kept), inputs)
    words[0], words[1] = 2**40, -(2**40)
    assert all(result.isfinite().all() for result in oracle.results(lambda *p: fk.prefix_gru(words, *p), inputs))


@pytest.mark.parametrize("word", [-1, 4, 2**32 + 1])
def test_an_unknown_word_is_refused(fused, word):
    with oracle.raises_on_host("word.* is out of range"):
        fk.prefix_gru(torch.tensor([[1, word]]), *parameters(4, 2, 3))


@pytest.mark.parametrize("shape", [(0, 3), (2, 3), (2, 0)], ids=str)
def test_no_words(fused, shape):
    words = torch.zeros(shape, dtype=torch.int32)
    out, *gradients = oracle.results(lambda *p: fk.prefix_gru(words, *p), parameters(4, 2, 3))
    assert out.shape == (shape[0], 3) and not any(tensor.any() for tensor in (out, *gradients))


def test_nan_stays_in_its_row(backend):
    words, inputs = torch.tensor([[1, 2], [3, 1], [2, 0]]), parameters(4, 2, 3)
    expected = fk.prefix_gru(words, *inputs)
    inputs[0][3] = inputs[0][0] = expected[1] = torch.nan
    torch.testing.assert_close(fk.prefix_gru(words, *inputs), expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_every_tile_gives_the_same_result_however_often_it_is_tried(fused, monkeypatch):
    from fastvqa_kernels.gru import triton as gru

    words, inputs = torch.randint(9, (70, 2)), parameters(9, 3, 5, torch.float16)
    expected = oracle.results(lambda *p: fk.prefix_gru(words, *p), inputs)
    for choice in (1, 2):
        for kernel, configs in ((gru.tuned_forward, gru.FORWARD_CONFIGS), (gru.tuned_backward, gru.BACKWARD_CONFIGS)):
            tuner = kernel.function
            monkeypatch.setattr(tuner, "configs", [configs[choice % len(configs)]] * 2)
            monkeypatch.setattr(tuner, "cache", {})
            monkeypatch.setattr(tuner, "cache_results", False)
            monkeypatch.setitem(tuner.__dict__, "do_bench", lambda run, quantiles: (run(), [1.0] * 3)[1])
        torch.testing.assert_close(oracle.results(lambda *p: fk.prefix_gru(words, *p), inputs), expected)


@pytest.mark.slow
def test_it_compiles_with_dynamic_shapes(fused):
    compiled, inputs = (
        torch.compile(fk.prefix_gru, fullgraph=True, dynamic=True, backend="aot_eager"),
        parameters(5, 3, 4),
    )
    for words in (torch.randint(5, (6, 2)), torch.randint(5, (7, 3))):
        results = [oracle.results(partial(f, words, capacity=20), inputs) for f in (compiled, fk.prefix_gru)]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
def test_launches(stored):
    words, grad_output = torch.ones(32, 14, dtype=torch.int64), torch.ones(32, 128, dtype=stored)
    inputs = [tensor.requires_grad_() for tensor in parameters(50, 300, 128, stored)]
    with dry_run() as trace, torch.autocast("cpu", torch.bfloat16):
        torch.autograd.grad(fk.prefix_gru(words, *inputs, capacity=201), inputs, grad_output)
    assert len(trace.operations) <= 37 and not trace.host and not trace.unaligned, trace


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
@pytest.mark.parametrize(("width", "hidden"), [(300, 16), (8, 19), (5, 3), (8, 8)])
def test_a_t4_gets_aligned_products_and_the_same_results(fused, width, hidden, monkeypatch):
    words = torch.randint(9, (7, 4))
    with monkeypatch.context() as patch:
        patch.setattr("fastvqa_kernels._core.backends.capability", lambda device: (7, 5))
        assert_matches_torch(words, parameters(9, width, hidden))
    inputs = [tensor.requires_grad_() for tensor in parameters(9, width, hidden)]
    with dry_run(capability=75) as trace, torch.autocast(words.device.type, torch.float16):
        fk.prefix_gru(words, *inputs).sum().backward()
    assert any(name.startswith("mm") for name in trace.operations)
    assert not trace.launches and not trace.unaligned, trace
