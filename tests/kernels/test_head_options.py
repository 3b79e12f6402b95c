"""The head losses' options against F.cross_entropy and pytorch-metric-learning in float64, whole and in chunks."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fastvqa_kernels as fk
from fastvqa_kernels.cross_entropy import chunked

from . import oracle

LEADING = st.lists(st.integers(1, 3), max_size=2).map(tuple)
REDUCTIONS = st.sampled_from(["none", "sum", "mean"])


def assert_matches(ours, theirs, inputs, in_chunks=False):
    """The reference agrees in float64, and a fused back end is as exact as torch is in float32."""
    if fk.backend_for(inputs[0]) == "reference":
        inputs = [tensor.double() for tensor in inputs]
        torch.testing.assert_close(oracle.results(ours, inputs), oracle.results(theirs, inputs), rtol=1e-9, atol=1e-10)
    else:
        with mock.patch.object(chunked, "CHUNK_BYTES", 1 if in_chunks else chunked.CHUNK_BYTES):
            oracle.assert_as_exact_as_torch(ours, theirs, inputs)


def head(leading, classes, width=3):
    return [torch.randn(*leading, width), torch.randn(classes, width), torch.randn(classes)]


@pytest.mark.also_on("library", "tiles")
@given(
    LEADING, st.integers(1, 40), st.booleans(), st.sampled_from([-100, 0, 255]), st.sampled_from([0.0, 0.2]),
    st.sampled_from([None, 1.5, 1e4]), st.sampled_from([0.0, 0.03]), REDUCTIONS, st.booleans(),
)  # fmt: skip
@example((2, 3), 7, True, 0, 0.2, 1.5, 0.03, "mean", True)
@example((2, 3), 7, True, 255, 0.2, 1.5, 0.03, "none", True)
@example((2,), 8201, True, 0, 0.2, 1.5, 0.03, "mean", False)
def test_options_mean_what_they_mean_in_torch(
    backend, leading, classes, weighted, ignore_index, smoothing, softcap, z_loss, reduction, in_chunks
):
    torch.manual_seed(classes)
    target = torch.randint(classes, leading).masked_fill(torch.rand(leading) < 0.3, ignore_index)
    class_weight, labelled = torch.rand(classes) + 0.1 if weighted else None, target != ignore_index
    options = {"ignore_index": ignore_index, "label_smoothing": smoothing}

    def ours(x, weight, bias):
        module = fk.LinearCrossEntropyLoss(
            class_weight=class_weight, softcap=softcap, z_loss=z_loss, reduction=reduction, **options
        )
        return module(x, weight, target, bias=bias)

    def theirs(x, weight, bias):
        logits, weights = F.linear(x, weight, bias), class_weight.to(x.dtype) if weighted else None
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        loss = F.cross_entropy(logits.view(-1, classes), target.view(-1), weights, reduction=reduction, **options)
        extra = z_loss * logits.logsumexp(-1).square() * labelled
        if reduction != "mean":
            return loss.view(leading) + extra if reduction == "none" else loss + extra.sum()
        if not labelled.any():
            return extra.sum()  # 0, where torch gives NaN
        return loss + extra.sum() / (weights[target[labelled]].sum() if weighted else labelled.sum())

    assert_matches(ours, theirs, head(leading, classes), in_chunks)


def dense(target, score, classes):
    return (F.one_hot(target.clamp(min=0), classes) * (score * (target >= 0))[..., None]).sum(-2)


@pytest.mark.also_on("tiles")
def test_soft_labels_with_class_weights_are_torchs_probabilities(backend):
    target, class_weight = torch.randint(5, (2, 3, 4)), torch.rand(5)
    assert_matches(
        lambda x, w, b, s: fk.linear_cross_entropy(x, w, target, s, bias=b, class_weight=class_weight),
        lambda x, w, b, s: F.cross_entropy(F.linear(x, w, b).mT, dense(target, s, 5).mT, class_weight.to(x.dtype)),
        [*head((2, 3), 5), torch.rand(2, 3, 4)],
    )


def test_another_ignore_index_makes_minus_100_an_error(backend):
    with oracle.raises_on_host("target.* out of range"):
        fk.linear_cross_entropy(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([-100]), ignore_index=0)


@pytest.mark.also_on("library", "tiles")
@given(LEADING, st.integers(1, 40), st.integers(0, 4), st.sampled_from([1, 30]), REDUCTIONS, st.booleans())
@example((2, 3), 7, 3, 1, "none", True)
@example((2, 3), 7, 3, 1, "mean", True)
@example((2,), 4101, 10, 1, "mean", False)
def test_binary_cross_entropy_is_torchs(backend, leading, classes, count, spread, reduction, in_chunks):
    torch.manual_seed(classes)
    target, score = (tensor.view(*leading, count) for tensor in oracle.labels(math.prod(leading), classes, count))

    def ours(x, weight, bias, score):
        return fk.linear_binary_cross_entropy(x, weight, target, score, bias=bias * spread, reduction=reduction)

    def theirs(x, weight, bias, score):
        logits, aim = F.linear(x, weight, bias * spread), dense(target, score, classes) if count else 0
        loss = F.binary_cross_entropy_with_logits(logits, aim + torch.zeros_like(logits), reduction="none").sum(-1)
        return {"none": loss, "sum": loss.sum(), "mean": loss.mean()}[reduction]

    assert_matches(ours, theirs, [*head(leading, classes), score], in_chunks)


@pytest.mark.also_on("tiles")
def test_binary_cross_entropy_keeps_small_losses_and_masked_classes(backend):
    bias = torch.tensor([80.0, -20, -20, -torch.inf])

    def loss(x):
        return fk.linear_binary_cross_entropy(x, torch.ones(4, 1), torch.tensor([0]), bias=bias)

    value, gradient = oracle.results(loss, [torch.zeros(1, 1)])
    assert [value.item(), gradient.item() / -1.25] == pytest.approx([2 * math.exp(-20)] * 2, rel=1e-4)


@pytest.mark.also_on("tiles")
@given(LEADING, st.integers(2, 20), st.sampled_from([("arc", 1), ("arc", 3), ("cos", 1)]), REDUCTIONS, st.booleans())
@example((2, 3), 5, ("arc", 3), "none", True)
@example((2, 3), 5, ("cos", 1), "mean", True)
@example((2,), 4101, ("arc", 2), "mean", False)
@example((2,), 8201, ("arc", 1), "mean", False)
def test_margin_module_is_pytorch_metric_learnings(backend, leading, classes, form, reduction, in_chunks):
    losses = pytest.importorskip("pytorch_metric_learning.losses")
    torch.manual_seed(classes)
    (kind, centers), target = form, torch.randint(classes, leading)
    module = fk.AngularMarginLoss(
        5, classes, margin=0.4, scale=torch.nn.Parameter(torch.ones(())), kind=kind, sub_centers=centers
    )
    if kind == "cos":
        rival = losses.CosFaceLoss(classes, 5, margin=0.4)
    else:
        rival = losses.SubCenterArcFaceLoss(
            num_classes=classes, embedding_size=5, margin=math.degrees(0.4), sub_centers=centers
        )
    del rival.W

    def ours(x, weight, scale):
        parameters = {"weight": weight, "scale": scale}
        return torch.func.functional_call(module, parameters, (x, target), {"reduction": reduction})

    def theirs(x, weight, scale):
        rival.W, rival.scale, rows, labels = weight.T, scale, x.view(-1, 5), target.view(-1)
        loss = rival.compute_loss(rows, labels, None, rows, labels)["loss"]["losses"].view(leading)
        return {"none": loss, "sum": loss.sum(), "mean": loss.mean()}[reduction]

    x = torch.randn(*leading, 5)
    assert_matches(ours, theirs, [x, module.weight, torch.tensor(6.0)], in_chunks)
    rival.W, rival.scale = module.weight.T, 1
    torch.testing.assert_close(module.logits(x), rival.get_logits(x.view(-1, 5)).view(*leading, classes))


@pytest.mark.also_on("library", "tiles")
def test_sub_centers_with_every_other_margin_option(backend):
    (target, score), table, group = oracle.labels(6, 9), torch.rand(2, 9) / 3, torch.randint(2, (6,))

    def ours(x, weight, margin, scale):
        return fk.angular_margin_cross_entropy(
            x.view(2, 3, 8), weight, target.view(2, 3, 3), score.view(2, 3, 3), class_margin=table,
            group=group.view(2, 3), target_margin=margin.view(2, 3, 3), blend=0.25, noise_std=0.1, seed=4, scale=scale,
            sub_centers=2,
        )  # fmt: skip

    def theirs(x, weight, margin, scale):
        with mock.patch.object(F, "normalize", lambda rows: rows):  # the oracle's product then returns these cosines
            cosine = (fk.unit_rows(x) @ fk.unit_rows(weight).T).view(6, 9, 2).amax(2)
            inputs = cosine, torch.eye(9, dtype=x.dtype), target, score, table, group, margin
            return oracle.margin_loss(*inputs, 0.25, 0.1, 4, scale, "arc", "mean")

    assert_matches(ours, theirs, [torch.randn(6, 8), torch.randn(18, 8), torch.rand(6, 3), torch.tensor(4.0)])


def test_margin_logits_learn_their_scale_and_take_leading_axes(backend):
    target = torch.randint(5, (2, 3))
    assert_matches(
        lambda c, s: fk.angular_margin_logits(c, 0.25, scale=s, target=target),
        lambda c, s: torch.where(F.one_hot(target, 5) > 0, oracle.shift(c, c.new_tensor(0.25), s, "arc"), s * c),
        [torch.rand(2, 3, 5) - 0.5, torch.tensor(4.0)],
    )


@pytest.mark.also_on("tiles")
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_leaves_the_other_gradient_as_it_was(fused, frozen):
    inputs, target = [torch.randn(3, 4), torch.randn(5, 4)], torch.arange(3)
    both = oracle.results(lambda x, w: fk.angular_margin_cross_entropy(x, w, target, target_margin=0.5), inputs)
    leaf = inputs[1 - frozen].requires_grad_()
    loss = fk.angular_margin_cross_entropy(*inputs, target, target_margin=0.5)
    torch.testing.assert_close(torch.autograd.grad(loss, leaf, torch.tensor(-1.25))[0], both[2 - frozen])


def test_the_module_learns_its_margin(backend):
    module = fk.AngularMarginLoss(4, 5, margin=torch.nn.Parameter(torch.tensor(0.3)), scale=1.0, kind="cos")
    losses = module(torch.randn(3, 4), torch.arange(3), reduction="none")
    losses.sum().backward()
    torch.testing.assert_close(module.margin.grad, (1 - (-losses).exp()).sum())


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_a_language_model_with_tied_weights(wrap):
    module = fk.LinearCrossEntropyLoss(ignore_index=0)

    def ours(embedding, words):
        return module(embedding[words].tanh()[:, :-1], embedding, words[:, 1:])

    def theirs(embedding, words):
        return F.cross_entropy(F.linear(embedding[words].tanh()[:, :-1], embedding).mT, words[:, 1:], ignore_index=0)

    if wrap == "compile":
        wrapped = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        wrapped = partial(checkpoint, ours, use_reentrant=False)
    for shape in [(2, 5), (3, 7)]:
        words, inputs = torch.randint(11, shape), [torch.randn(11, 4)]
        torch.testing.assert_close(*(oracle.results(partial(f, words=words), inputs) for f in (wrapped, theirs)))


@pytest.mark.also_on("tiles")
def test_degrees_are_refused(backend):
    x, weight, target = torch.randn(2, 4), torch.randn(3, 4), torch.tensor([0, 1])
    for call in (lambda: fk.AngularMarginLoss(4, 3, margin=28.6), lambda: fk.angular_margin_logits(x, 28.6)):
        with pytest.raises(ValueError, match=r"radians.*0\.4992"):
            call()
    for name, margin in [("class_margin", [0.1, 0.1, 28.6]), ("target_margin", [0.1, 28.6])]:
        with oracle.raises_on_host("radians"):
            fk.angular_margin_cross_entropy(x, weight, target, **{name: torch.tensor(margin)})
    with oracle.raises_on_host("radians"):
        fk.angular_margin_logits(x.tanh(), torch.tensor(28.6))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, torch.tensor(0.1, requires_grad=True)) for name in ("label_smoothing", "softcap", "z_loss")],
        ("class_weight", torch.ones(3, requires_grad=True)),
        ("class_weight", torch.ones(4)),
        ("softcap", 0.0),
        ("z_loss", -1.0),
        ("target", torch.zeros(6, dtype=torch.long)),
    ],
)
def test_a_wrong_or_learned_option_is_named(name, value):
    arguments = {"target": torch.zeros(2, 3, dtype=torch.long), name: value}
    with pytest.raises(ValueError, match=name):
        fk.linear_cross_entropy(torch.randn(2, 3, 4), torch.randn(3, 4), **arguments)
