"""region_attention against a loop over the questions, and what it launches."""

import pytest
import torch

import fastvqa_kernels as fk
from fastvqa_kernels._core import noise

from . import oracle
from .dry_run import dry_run


def example(rows=5, images=3, regions=6, hidden=10, width=7, dtype=torch.float32):
    keys, values = torch.randn(images, regions, hidden), torch.randn(images, regions, width)
    inputs = [tensor.to(dtype) for tensor in (keys, values, torch.randn(rows, hidden) / hidden**0.5)]
    return inputs, torch.randint(regions, (images,)) + 1, torch.randint(images, (rows,))


def assert_matches_a_loop(inputs, count, image, dropout):
    (_, regions, hidden), seed = inputs[0].shape, 9 + (5 << 32)
    bits, _ = noise.random_bits(torch.tensor(seed), len(image) * regions, hidden)
    kept = bits.view(-1, regions, hidden) >= dropout * 2**32

    def plain(keys, values, query):
        logits = (keys[image].relu() * query[:, None] * kept / (1 - dropout)).sum(2)
        return torch.stack([logits[b, : count[u]].softmax(0) @ values[u, : count[u]] for b, u in enumerate(image)])

    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.region_attention(*tensors, count, image, dropout=dropout, seed=seed), plain, inputs
    )


@pytest.mark.parametrize(
    ("sizes", "dropout"),
    [((1, 1, 1, 1, 1), 0.0), ((7, 2, 9, 19, 33), 0.0), ((2, 5, 5, 40, 3), 0.75), ((3, 2, 2, 1030, 2051), 0.2)],
    ids=str,
)
def test_any_size(backend, sizes, dropout):
    assert_matches_a_loop(*example(*sizes), dropout)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(backend, half):
    assert_matches_a_loop(*example(dtype=half), 0.4)


def test_dropout_follows_torchs_generator_alike_on_every_back_end(fused):
    inputs, count, image = example()

    def draw(seed):
        torch.manual_seed(seed)
        return fk.region_attention(*inputs, count, image, dropout=0.3)

    with fk.backend("reference"):
        expected = draw(1)
    torch.testing.assert_close(draw(1), expected)
    assert not torch.allclose(draw(2), expected)


def test_padding_adds_nothing_where_all_logits_are_far_below_zero(backend):
    keys, values, query = torch.ones(1, 5, 2), torch.arange(5.0).view(1, 5, 1), torch.full((1, 2), -1e4)
    assert fk.region_attention(keys, values, query, torch.tensor([3]), torch.tensor([0])).item() == pytest.approx(1)


def test_nan_stays_with_its_image(backend):
    (keys, values, query), count, _ = example(rows=3)
    image = torch.arange(3, dtype=torch.int32)
    expected = fk.region_attention(keys, values, query, count, image)
    keys[1, 0, 0] = expected[1] = torch.nan
    torch.testing.assert_close(fk.region_attention(keys, values, query, count, image), expected, equal_nan=True)


@pytest.mark.parametrize("images", [0, 2])
def test_no_questions(backend, images):
    inputs = [torch.randn(images, 3, 4), torch.randn(images, 3, 5), torch.randn(0, 4)]
    count, image = torch.full((images,), 3), torch.zeros(0, dtype=torch.int64)
    out, *gradients = oracle.results(lambda *tensors: fk.region_attention(*tensors, count, image), inputs)
    assert out.shape == (0, 5) and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("name", "value"), [("image", -1), ("image", 2**40), ("count", 0), ("count", 2**40)])
def test_an_index_out_of_range_is_refused(backend, name, value):
    inputs, count, image = example()
    {"count": count, "image": image}[name][image[0]] = value
    with oracle.raises_on_host(f"{name}.* is out of range"):
        fk.region_attention(*inputs, count, image)


def test_bad_arguments():
    inputs, count, image = example()
    with pytest.raises(ValueError, match=r"image must have shape \[5\]"):
        fk.region_attention(*inputs, count, image[1:])
    with pytest.raises(ValueError, match="dropout"):
        fk.region_attention(*inputs, count, image, dropout=1.0)


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_questions_about_one_image_may_lie_several_scans_apart(fused, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.attention.triton.QUESTIONS_PER_SCAN", 2)
    inputs, count, _ = example(rows=7, regions=2)
    assert_matches_a_loop(inputs, count.fill_(2), torch.tensor([0, 1, 1, 0, 0, 2, 1]), 0.0)


def test_launches():
    (keys, values, query), count, image = example(dtype=torch.bfloat16)
    leaves, grad_output = [keys.requires_grad_(), query.requires_grad_()], torch.ones(5, 7, dtype=torch.bfloat16)
    with dry_run() as trace, torch.autocast("cpu", torch.bfloat16):
        torch.autograd.grad(fk.region_attention(keys, values, query, count, image, dropout=0.2), leaves, grad_output)
    assert len(trace.operations) <= 4 and not trace.host, trace
