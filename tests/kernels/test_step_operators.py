"""The GRU, the attention, the linear layer and Adamax, against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import fastvqa_kernels as fk
from fastvqa_kernels._core import noise
from fastvqa_kernels.attention import op as attention

from . import oracle


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with fk.backend(request.param):
        yield request.param


@given(st.integers(1, 40), st.integers(1, 6), st.integers(2, 9), st.integers(1, 40))
@example(300, 5, 7, 200)
def test_gru(backend, rows, length, vocabulary, hidden):
    torch.manual_seed(rows)
    words, gru = torch.randint(vocabulary, (rows, length)), torch.nn.GRU(5, hidden, batch_first=True)
    lengths, names = ((words == 0).cumsum(1) == 0).sum(1), [name for name, _ in gru.named_parameters()]

    def plain(embedding, *parameters):
        module = torch.nn.GRU(5, hidden, batch_first=True, dtype=embedding.dtype)
        states, _ = torch.func.functional_call(module, dict(zip(names, parameters, strict=True)), embedding[words])
        return F.pad(states, (0, 0, 1, 0))[torch.arange(rows), lengths]

    inputs = [torch.randn(vocabulary, 5), *gru.parameters()]
    oracle.assert_as_exact_as_torch(lambda *p: fk.prefix_gru(words, *p), plain, inputs)


def test_gru_refuses_an_unknown_word():
    with pytest.raises(RuntimeError, match="word 4 is out of range"):
        fk.prefix_gru(torch.tensor([[4]]), torch.randn(4, 2), *torch.nn.GRUCell(2, 3).parameters())


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.0, 0.4]))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(backend, dtype, monkeypatch, rows, regions, hidden, dropout):
    torch.manual_seed(rows)
    dropout = dropout if backend == "cpu" else 0.0  # `reference` draws its mask from torch's generator
    image, count, values = (
        torch.randint(3, (rows,)),
        torch.randint(regions, (3,)) + 1,
        torch.randn(3, regions, 19).to(dtype),
    )
    monkeypatch.setattr(attention, "draw_seed", lambda _: torch.tensor(9))
    kept = noise.random_bits(torch.tensor(9), rows * regions, hidden)[0].view(rows, regions, hidden) >= dropout * 2**32

    def plain(keys, query):
        logits = (keys[image].relu() * query[:, None] * kept / (1 - dropout)).sum(2)
        weights = [logits[b, : count[u]].softmax(0) @ values[u, : count[u]].to(keys.dtype) for b, u in enumerate(image)]
        return torch.stack(weights)

    oracle.assert_as_exact_as_torch(
        lambda keys, query: fk.region_attention(keys, values, query, count, image, dropout=dropout),
        plain,
        [torch.randn(3, regions, hidden).to(dtype), (torch.randn(rows, hidden) / 3).to(dtype)],
    )


def test_linear():
    inputs = [torch.randn(3, 50, 300), torch.randn(250, 300), torch.randn(250)]
    oracle.assert_as_exact_as_torch(fk.linear, F.linear, inputs)


def test_adamax(backend):
    ours = [torch.randn(70_001), torch.randn(3, 5)]
    theirs = [tensor.clone().requires_grad_() for tensor in ours]
    moments = [[torch.zeros_like(tensor) for tensor in ours] for _ in range(2)]
    optimiser = torch.optim.Adamax(theirs, lr=0.01)
    for step in range(1, 5):
        gradients, size = [torch.randn_like(tensor) for tensor in ours], torch.tensor(0.01 / (1 - 0.9**step))
        fk.adamax_step_(
            ours, [g * torch.nan for g in gradients], *moments, factor=torch.tensor(torch.nan), step_size=size
        )
        fk.adamax_step_(ours, gradients, *moments, factor=torch.tensor(0.5), step_size=size)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = gradient / 2
        optimiser.step()
    torch.testing.assert_close(ours, theirs)
