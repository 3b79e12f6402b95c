"""Targets as torch takes them: class probabilities, no one-hot integers, `pos_weight`, and a margin for each class."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastvqa_kernels as fk

from . import oracle

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
CALLS = {
    "linear": fk.linear_cross_entropy,
    "binary": fk.linear_binary_cross_entropy,
    "margin": fk.angular_margin_cross_entropy,
    "lowrank": lambda x, w, *labels: fk.lowrank_cross_entropy(x, torch.eye(4), w.T.contiguous(), *labels),
}


def mixup(*leading, classes):
    """Probabilities, and the same as two labels with their scores."""
    target = torch.rand(*leading, classes).topk(2).indices
    score = torch.tensor([0.3, 0.7]).expand(target.shape)
    return torch.zeros(*leading, classes).scatter(-1, target, score), target, score


def assert_one_hot_is_refused(name):
    x, weight, hot = torch.randn(6, 4), torch.randn(10, 4), F.one_hot(torch.arange(6), 10)
    with pytest.raises(TypeError, match=r"one-hot.*target\.float\(\)"):
        CALLS[name](x, weight, hot)
    assert CALLS[name](x, weight, torch.arange(10).expand(6, 10), torch.rand(6, 10)).isfinite()


@pytest.mark.parametrize("name", CALLS)
def test_a_one_hot_integer_target_is_refused(backend, name):
    assert_one_hot_is_refused(name)


@pytest.mark.parametrize("name", CALLS)
def test_a_one_hot_integer_target_is_refused_in_a_small_call(name):
    assert_one_hot_is_refused(name)


def test_the_other_takers_of_labels_refuse_one_hot_too(backend):
    hot = F.one_hot(torch.arange(6), 10)
    with pytest.raises(TypeError, match="one-hot"):
        fk.angular_margin_logits(torch.rand(6, 10), 0.5, target=hot)
    with pytest.raises(TypeError, match="one-hot"):
        fk.AngularMarginLoss(4, 10, sub_centers=2)(torch.randn(6, 4), hot)


@REDUCTIONS
def test_probabilities_are_torchs(backend, dtype, reduction):
    options = {"label_smoothing": 0.1, "reduction": reduction}
    class_weight = torch.rand(9)

    def plain(x, weight, bias, p, class_weight=class_weight):
        logits = F.linear(x, weight, bias).to(p.dtype)
        weights = None if class_weight is None else class_weight.to(p.dtype)
        return F.cross_entropy(logits.mT, p.mT, weights, **options)

    inputs = [*(torch.randn(shape).to(dtype) for shape in [(2, 3, 4), (9, 4), (9,)]), torch.rand(2, 3, 9).softmax(2)]
    oracle.assert_as_exact_as_torch(
        lambda x, w, b, p: fk.linear_cross_entropy(x, w, p, bias=b, class_weight=class_weight, **options), plain, inputs
    )
    oracle.assert_as_exact_as_torch(
        lambda x, w, b, p: fk.lowrank_cross_entropy(x, torch.eye(4, dtype=dtype), w.T, p, bias=b, **options),
        lambda *all: plain(*all, None),
        inputs,
    )


@REDUCTIONS
def test_probabilities_agree_with_the_same_soft_labels(backend, reduction):
    p, target, score = mixup(7, classes=9)
    table, group = torch.rand(2, 9) / 4, torch.randint(2, (7,))
    bias = torch.zeros(9).masked_fill(p.sum(0) == 0, -torch.inf)
    margins = {"class_margin": table, "group": group, "target_margin": 0.4, "blend": 0.5, "noise_std": 0.1, "seed": 1}
    for function, options in [
        (fk.linear_cross_entropy, {"softcap": 3.0, "z_loss": 0.1}),
        (fk.linear_cross_entropy, {"bias": bias}),
        (fk.linear_binary_cross_entropy, {"bias": bias, "pos_weight": torch.rand(9) * 3}),
        (fk.angular_margin_cross_entropy, margins),
    ]:
        inputs = [torch.randn(7, 4), torch.randn(9, 4)]
        dense, sparse = (
            oracle.results(lambda x, w: function(x, w, *labels, reduction=reduction, **options), inputs)  # noqa: B023
            for labels in ([p], [target, score])
        )
        torch.testing.assert_close(dense, sparse, rtol=1e-4, atol=1e-5)


def test_probabilities_with_a_masked_class_or_no_row(backend):
    x, weight, bias = torch.zeros(2, 4), torch.randn(3, 4), torch.tensor([0, 0, -torch.inf])
    p = torch.tensor([[0.5, 0.5, 0]]).expand(2, 3)
    value, *gradients = oracle.results(lambda x, w, b: fk.linear_cross_entropy(x, w, p, bias=b), [x, weight, bias])
    assert value.item() == pytest.approx(0.693147) and all(gradient.isfinite().all() for gradient in gradients)
    assert fk.linear_cross_entropy(x[:0], weight, p[:0]) == 0


def assert_a_masked_class_costs_what_it_does_in_torch(reduction):
    inputs = [torch.randn(3, 4), torch.randn(3, 4), torch.tensor([0.2, -0.1, -torch.inf])]
    everywhere = torch.tensor([[0.5, 0.2, 0.3], [0.1, 0.1, 0.8], [0.25, 0.25, 0.5]])
    in_one_row = torch.tensor([[0.5, 0.2, 0.3], [0.4, 0.6, 0], [1, 0, 0]])
    nowhere = in_one_row * torch.tensor([1, 1, 0])
    unweighted = torch.tensor([2.0, 0.5, 0.0])

    def compare(ours, plain, is_infinite):
        """torch gives NaN for 0 · inf, so its values come from a bias that is merely very low."""
        found = oracle.results(ours, inputs)
        expected = oracle.results(plain, [*inputs[:2], inputs[2].clamp(min=-200)])
        is_infinite = torch.tensor(is_infinite)
        expected[0] = expected[0].masked_fill(is_infinite if reduction == "none" else is_infinite.any(), torch.inf)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    def softmax(p, is_infinite, class_weight=None, label_smoothing=0.0):
        options = {"reduction": reduction, "label_smoothing": label_smoothing}
        compare(
            lambda x, w, b: fk.linear_cross_entropy(x, w, p, bias=b, class_weight=class_weight, **options),
            lambda x, w, b: F.cross_entropy(F.linear(x, w, b), p, class_weight, **options),
            is_infinite,
        )

    def binary(p, is_infinite, pos_weight=None):
        def plain(x, w, b):
            rows = F.binary_cross_entropy_with_logits(F.linear(x, w, b), p, pos_weight=pos_weight, reduction="none")
            return {"none": rows.sum(1), "sum": rows.sum(), "mean": rows.sum(1).mean()}[reduction]

        options = {"pos_weight": pos_weight, "reduction": reduction}
        compare(lambda x, w, b: fk.linear_binary_cross_entropy(x, w, p, bias=b, **options), plain, is_infinite)

    assert F.cross_entropy(F.linear(*inputs), everywhere) == torch.inf
    for loss in (softmax, binary):
        loss(everywhere, [True, True, True])
        loss(in_one_row, [True, False, False])
        loss(nowhere, [False, False, False])
        loss(everywhere, [False, False, False], unweighted)
    softmax(nowhere, [True, True, True], label_smoothing=0.1)
    compare(
        lambda x, w, b: fk.lowrank_cross_entropy(
            x, torch.eye(4), w.T.contiguous(), in_one_row, bias=b, reduction=reduction
        ),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), in_one_row, reduction=reduction),
        [True, False, False],
    )


@REDUCTIONS
def test_probability_on_a_masked_class_is_infinite(backend, reduction):
    assert_a_masked_class_costs_what_it_does_in_torch(reduction)


@REDUCTIONS
def test_probability_on_a_masked_class_is_infinite_in_a_small_call(reduction):
    assert_a_masked_class_costs_what_it_does_in_torch(reduction)


def test_probability_on_a_masked_class_is_infinite_when_compiled_or_differentiated_twice():
    x, weight, p = torch.randn(2, 4), torch.randn(3, 4), torch.tensor([[0.5, 0.2, 0.3]]).repeat(2, 1)
    bias = torch.tensor([0, 0, -torch.inf], requires_grad=True)
    for function in (fk.linear_cross_entropy, torch.compile(fk.linear_cross_entropy, fullgraph=True, backend="eager")):
        loss = function(x, weight, p, bias=bias)
        assert loss == torch.inf
        assert torch.autograd.grad(loss, bias, create_graph=True)[0][2].item() == pytest.approx(-0.3)


@pytest.mark.parametrize("name", CALLS)
def test_probabilities_of_another_shape_or_with_scores_are_refused(backend, name):
    x, weight = torch.randn(6, 4), torch.randn(10, 4)
    with pytest.raises(TypeError, match=r"probabilities of shape \[6, 10\], got torch.float32 \[6, 9\]"):
        CALLS[name](x, weight, torch.rand(6, 9))
    with pytest.raises(ValueError, match="score goes with integer labels"):
        CALLS[name](x, weight, torch.rand(6, 10), torch.rand(6, 10))


@pytest.mark.parametrize("name", CALLS)
def test_probabilities_compile_whole(name):
    inputs = torch.randn(6, 4), torch.randn(10, 4), mixup(6, classes=10)[0]
    compiled = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), CALLS[name](*inputs))


@pytest.mark.also_on("library", "tiles")
@REDUCTIONS
def test_pos_weight_is_torchs(backend, dtype, reduction):
    target, score = oracle.labels(6, 13)
    pos_weight = torch.cat([torch.rand(11) * 5, torch.tensor([0.0, 1.0])])

    def plain(x, weight, bias, score):
        logits = F.linear(x, weight, bias).to(score.dtype)
        aim = torch.zeros_like(logits).scatter_add(1, target.clamp(min=0), score * (target >= 0))
        weights = pos_weight.to(score.dtype)
        losses = F.binary_cross_entropy_with_logits(logits, aim, pos_weight=weights, reduction="none").sum(1)
        return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]

    oracle.assert_as_exact_as_torch(
        lambda x, w, b, s: fk.linear_binary_cross_entropy(
            x, w, target, s, bias=b, pos_weight=pos_weight, reduction=reduction
        ),
        plain,
        [*(torch.randn(shape).to(dtype) for shape in [(6, 4), (13, 4), (13,)]), score],
    )


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_pos_weight_serves_all_classes(shape):
    x = torch.randn(6, 4)
    weight = torch.randn(10, 4)
    p, target, score = mixup(6, classes=10)
    pos_weight = torch.full(shape, 3.0)
    expected = F.binary_cross_entropy_with_logits(x @ weight.T, p, pos_weight=pos_weight) * 10
    for labels in ([p], [target, score]):
        torch.testing.assert_close(fk.linear_binary_cross_entropy(x, weight, *labels, pos_weight=pos_weight), expected)


def test_a_wrong_pos_weight_is_named():
    inputs = torch.randn(6, 4), torch.randn(10, 4), torch.arange(6)
    with pytest.raises(ValueError, match=r"pos_weight must have shape \[10\]"):
        fk.linear_binary_cross_entropy(*inputs, pos_weight=torch.ones(6))
    with pytest.raises(ValueError, match="pos_weight is a constant"):
        fk.linear_binary_cross_entropy(*inputs, pos_weight=torch.ones(10, requires_grad=True))


@pytest.mark.parametrize("rows", [10, 7])  # the first as many as the classes
def test_a_margin_for_each_class_goes_by_class(backend, rows):
    margin = nn.Parameter(torch.linspace(0.05, 0.6, 10))
    head, x = fk.AngularMarginLoss(4, 10, margin=margin), torch.randn(rows, 4)
    p, target, score = mixup(rows, classes=10)
    label = target[:, 0].clone()
    label[0] = -100

    def plain(dense):
        cosine = F.normalize(x) @ F.normalize(head.weight).T
        logits = oracle.shift(cosine, margin * (dense > 0), 64.0, "arc")
        return -(dense * logits.log_softmax(1)).sum() / dense.sum()

    hot = F.one_hot(label.clamp(min=0), 10) * (label >= 0)[:, None]
    for labels, dense in [([label], hot), ([target, score], p), ([p], p)]:
        found, expected = ((loss, *torch.autograd.grad(loss, [margin])) for loss in (head(x, *labels), plain(dense)))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_smoothed_probabilities_give_only_their_labels_a_margin(backend):
    head = fk.AngularMarginLoss(4, 10, margin=0.5)
    x = torch.randn(6, 4)
    p = mixup(6, classes=10)[0]
    smoothed = 0.9 * p + 0.01
    logits = oracle.shift(F.normalize(x) @ F.normalize(head.weight).T, 0.5 * (p > 0), 64.0, "arc")
    torch.testing.assert_close(head(x, smoothed), F.cross_entropy(logits, smoothed), rtol=1e-4, atol=1e-4)


def test_margins_by_class_are_loaded_into_a_module_that_was_made_empty():
    saved = fk.AngularMarginLoss(4, 10, margin=torch.rand(10))
    with torch.device("meta"):
        head = fk.AngularMarginLoss(4, 10, margin=torch.rand(10))
    head.to_empty(device="cpu").load_state_dict(saved.state_dict())
    assert torch.equal(head.margin, saved.margin)


def test_margins_by_class_move_with_the_module_and_are_checked():
    head = fk.AngularMarginLoss(4, 10, margin=torch.rand(10)).double()
    assert head.margin.dtype == torch.float64
    with pytest.raises(RuntimeError, match="out of range"):
        head(torch.randn(1, 4), torch.tensor([10]))
    with pytest.raises(ValueError, match=r"margin must be one value or have shape \[10\]"):
        fk.AngularMarginLoss(4, 10, margin=torch.rand(7))
