"""bias_head_loss against its dense formulas, and what it launches."""

import pytest
import torch
import torch.nn.functional as F

import fastvqa_kernels as fk

from . import oracle
from .dry_run import dry_run


def example(rows=6, width=5, classes=19, dtype=torch.float32):
    inputs = [torch.randn(rows, width), torch.randn(classes, width) / width, torch.randn(classes)]
    target, score = oracle.labels(rows, classes)
    possible = torch.rand(3, classes) < 0.7
    possible[0] = False  # a question type with no usual answer
    labels = {"target": target, "score": score, "possible": possible, "group": torch.randint(3, (rows,))}
    return [tensor.to(dtype) for tensor in inputs], labels


def ours(labels, part=slice(None)):
    def both(x, weight, bias=None):
        losses, margins = fk.bias_head_loss(x, weight, bias=bias, temperature=0.5, **labels)
        return torch.cat([losses[:, None], margins][part], 1)

    return both


def plain(labels, part=slice(None)):
    target, score, possible, group = labels.values()

    def both(x, weight, bias=None):
        logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
        tempered = (logits.masked_fill(~possible[group], -1000) / 0.5).softmax(1)
        margins = (1 - tempered.gather(1, target.clamp_min(0))) * (target >= 0)
        return torch.cat([oracle.cross_entropy(logits, target, score, reduction="none")[:, None], margins][part], 1)

    return both


@pytest.mark.parametrize("sizes", [(0, 3, 4), (1, 1, 1), (5, 300, 31), (4, 3, 32)], ids=str)
def test_any_size(backend, sizes):
    inputs, labels = example(*sizes)
    oracle.assert_as_exact_as_torch(ours(labels), plain(labels), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(258, 2, 3), (2, 2, 1031)], ids=str)
def test_several_tiles(fused, sizes):
    inputs, labels = example(*sizes)
    oracle.assert_as_exact_as_torch(ours(labels), plain(labels), inputs)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights(backend, half):
    inputs, labels = example(dtype=half)
    oracle.assert_as_exact_as_torch(ours(labels), plain(labels), inputs)


@pytest.mark.parametrize("part", [slice(0, 1), slice(1, 2)], ids=["losses", "margins"])
def test_one_result_alone_and_no_bias(backend, part):
    inputs, labels = example()
    oracle.assert_as_exact_as_torch(ours(labels, part), plain(labels, part), inputs[:2])


def test_hard_labels_masked_classes_and_padding_lanes(backend):
    bias = torch.full((35,), -1e4).masked_fill(torch.arange(35) < 32, -torch.inf).requires_grad_()
    x, weight, target, group = torch.ones(2, 4), torch.zeros(35, 4), torch.tensor([34, -100]), torch.zeros(2).int()
    losses, margins = fk.bias_head_loss(x, weight, target.int(), bias=bias, possible=weight.T == 0, group=group)
    assert losses.tolist() == pytest.approx([1.0986123, 0]) and margins.tolist() == pytest.approx([2 / 3, 0])
    (gradient,) = torch.autograd.grad((losses + margins).sum(), bias)
    assert gradient.tolist() == pytest.approx([0] * 32 + [4 / 9, 4 / 9, -8 / 9], abs=1e-6)


def test_nan_stays_in_its_row(backend):
    (x, *parameters), labels = example()
    labels["target"][2], labels["group"][2], labels["possible"][1] = 1, 1, True
    expected = oracle.results(lambda x: ours(labels)(x, *parameters), [x])
    x[2, 0] = expected[0][2] = expected[1][2] = torch.nan
    torch.testing.assert_close(oracle.results(lambda x: ours(labels)(x, *parameters), [x]), expected, equal_nan=True)


@pytest.mark.parametrize(("name", "value"), [("target", -1), ("target", 19), ("group", -1), ("group", 2**33)])
def test_an_index_out_of_range_is_refused(backend, name, value):
    inputs, labels = example()
    labels[name][-1] = value
    with oracle.raises_on_host(f"{name}.* is out of range"):
        ours(labels)(*inputs)


def test_launches():
    inputs, labels = example(32, 64, 101, torch.bfloat16)
    x, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    grad_outputs = torch.ones(()).expand(32), torch.ones(32, 3)
    with dry_run() as trace, torch.autocast("cpu", torch.bfloat16):
        torch.autograd.grad(fk.bias_head_loss(x, weight, bias=bias, **labels), inputs, grad_outputs)
    assert len(trace.operations) <= 6 and not trace.host and not trace.unaligned, trace
