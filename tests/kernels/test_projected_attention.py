"""projected_attention against a loop over the questions."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk
from fastvqa_kernels._core import native, noise, products
from fastvqa_kernels.attention import cpu, projected

from . import oracle
from .contracts import Recorder, sliced

SEED = 9 + (5 << 32)


def example(rows=5, images=3, regions=6, hidden=10, width=70):
    """The values, the differentiable inputs, and the indices."""
    layer = [torch.randn(hidden, width) / width**0.5, torch.randn(hidden)]
    inputs = [*layer, torch.randn(rows, hidden), torch.randn(hidden) / hidden**0.5]
    count = torch.randint(regions, (images,)) + 1
    count[:1] = regions
    return torch.randn(images, regions, width), inputs, (count, torch.randint(max(images, 1), (rows,)))


def plain(x, weight, bias, query, gain, count, image, dropout=0.0):
    keys, bits = (
        F.linear(x, weight, bias)[image],
        noise.random_bits(torch.tensor(SEED), len(image) * x.shape[1], len(gain)),
    )
    kept = bits[0].view(keys.shape) >= dropout * 2**32
    logits = (keys.relu() * query.relu()[:, None] * gain * kept / (1 - dropout)).sum(2)
    return torch.stack([logits[b, : count[u]].softmax(0) @ x[u, : count[u]] for b, u in enumerate(image)])


@pytest.mark.parametrize(
    ("sizes", "dropout"),
    [((1, 1, 1, 1, 1), 0.0), ((7, 2, 9, 19, 33), 0.0), ((2, 5, 40, 5, 3), 0.75), ((3, 2, 2, 530, 1051), 0.2)],
    ids=str,
)
@pytest.mark.parametrize("shared_from", [0, 99], ids=["one product", "by image"])
def test_any_size(backend, sizes, dropout, shared_from, monkeypatch):
    monkeypatch.setattr(cpu, "SHARED_FROM", shared_from)
    monkeypatch.setattr(cpu, "REGIONS_AT_ONCE", 80)
    values, inputs, indices = example(*sizes)
    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.projected_attention(values, *tensors, *indices, dropout=dropout, seed=SEED),
        lambda *tensors: plain(values.to(tensors[0].dtype), *tensors, *indices, dropout),
        inputs,
    )


def test_stored_values_are_standardised_before_they_are_rounded(backend, dtype):
    values, inputs, indices = example()
    values, scale, shift = sliced((values + 30).to(dtype)), torch.rand(70) + 0.5, torch.randn(70)
    shift -= 30 * scale

    def expected(*tensors):
        return plain(torch.addcmul(shift, values, scale.to(tensors[0].dtype)), *tensors, *indices)

    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.projected_attention(values, *tensors, *indices, scale=scale, shift=shift), expected, inputs
    )


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_every_float16_is_read_exactly(backend):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(1, 1, -1)
    one = torch.ones(1, dtype=torch.int64)
    found = fk.region_attention(torch.ones(1, 1, 1), values, torch.ones(1, 1), one, 0 * one)
    torch.testing.assert_close(found, values[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize(("rows", "width"), [(5, 7), (5, 64), (5, 1101), (9, 64)])
def test_products_in_bfloat16(backend, rows, width, monkeypatch):
    if native.simd_level() == "avx512" and not fk.cpu_has_bf16():
        pytest.skip("only the narrower instruction sets spell the product out")
    monkeypatch.setattr(products, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(projected, "cpu_has_amx", lambda: False)
    values, inputs, indices = example(rows, width=width)
    values, inputs = values.bfloat16(), [tensor.bfloat16() for tensor in inputs]
    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.projected_attention(values, *tensors, *indices),
        lambda *tensors: plain(values.to(tensors[0].dtype), *tensors, *indices),
        inputs,
    )


def test_values_that_ask_for_a_gradient_get_one(backend):
    values, inputs, indices = example()
    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.projected_attention(*tensors, *indices),
        lambda *tensors: plain(*tensors, *indices),
        [values, *inputs],
    )


def test_a_gain_of_zero_still_gets_its_gradient(backend):
    values, inputs, indices = example()
    inputs[3][::2] = 0
    oracle.assert_as_exact_as_torch(
        lambda *tensors: fk.projected_attention(values, *tensors, *indices),
        lambda *tensors: plain(values.to(tensors[0].dtype), *tensors, *indices),
        inputs,
    )


@pytest.mark.parametrize("place", ["value", "query"])
def test_nan_stays_with_its_question(backend, place):
    values, inputs, (count, _) = example(rows=3)
    expected = fk.projected_attention(values, *inputs, count, torch.arange(3))
    (values[:, 0] if place == "value" else inputs[2])[1, 0] = expected[1] = torch.nan
    found = fk.projected_attention(values, *inputs, count, torch.arange(3))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("images", [0, 2])
def test_no_questions(backend, images):
    values, inputs, indices = example(rows=0, images=images)
    out, *gradients = oracle.results(lambda *tensors: fk.projected_attention(values, *tensors, *indices), inputs)
    assert out.shape == (0, 70) and not any(gradient.any() for gradient in gradients)


def test_bad_arguments():
    values, inputs, (count, image) = example()
    with pytest.raises(ValueError, match="scale and shift"):
        fk.projected_attention(values, *inputs, count, image, scale=torch.ones(70))
    with pytest.raises(ValueError, match=r"weight must have shape \[H, 69\]"):
        fk.projected_attention(values[..., 1:], *inputs, count, image)
    with pytest.raises(RuntimeError, match="image 3 is out of range"):
        fk.projected_attention(values, *inputs, count, torch.full_like(image, 3))


def test_gradient_errors_find_a_small_fault_beside_half_precision_values(monkeypatch):
    values, inputs, indices = example()
    options, sound = {"scale": torch.ones(70), "shift": torch.full((70,), -300.0)}, cpu.project_backward

    def error():
        with fk.gradient_errors() as errors:
            oracle.results(lambda *t: fk.projected_attention((values + 300).half(), *t, *indices, **options), inputs)
        return errors["project_and_attend: weight"]

    assert error() < 1e-4
    monkeypatch.setattr(cpu, "project_backward", lambda *arguments: tuple(1.03 * g for g in sound(*arguments)))
    assert error() == pytest.approx(0.03, abs=1e-3)


def test_gradient_errors_allow_for_rounding_where_all_regions_are_alike():
    """The true gradients are 0. In some draws only a change in the values' last bit moves the reference's."""
    for _ in range(20):
        values, inputs, indices = example(rows=12, images=9, regions=7, hidden=24, width=10)
        alike = values[:, :1].half().expand(values.shape)
        with fk.gradient_errors() as errors:
            oracle.results(lambda *t, v=alike, i=indices: fk.projected_attention(v, *t, *i), inputs)
        assert max(errors.values()) < 0.02


@pytest.mark.slow
def test_opcheck():
    values, inputs, indices = example()
    with Recorder() as recorder:
        oracle.results(lambda *tensors: fk.projected_attention(values, *tensors, *indices, dropout=0.2), inputs)
    assert len(recorder.calls) == 2
    for op, arguments in recorder.calls:
        arguments = tuple(a.detach() if isinstance(a, torch.Tensor) else a for a in arguments)
        torch.library.opcheck(op, arguments, test_utils=["test_schema", "test_faketensor"])
