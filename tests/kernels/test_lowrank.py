import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import fastvqa_kernels as fk

from . import oracle
from .heads import heads, logits

SIZES = st.tuples(
    st.sampled_from([0, 1, 2, 5, 11]), st.integers(1, 20), st.sampled_from([1, 5, 16, 33, 130]), st.integers(1, 140)
)


@pytest.mark.also_on("library")
@given(SIZES, st.integers(0, 2))
@example((101, 4, 3, 70), 2)
@example((3, 4, 1, 1103), 0)
def test_softmax_matches_float64(backend, dtype, size, members):
    torch.manual_seed(sum(size))
    if members:
        ours, plain = fk.lowrank_ensemble_softmax, lambda *h: logits(*h).softmax(-1).mean(0)
    else:
        ours, plain = fk.lowrank_softmax, lambda *h: logits(*h).softmax(-1)
    oracle.assert_as_exact_as_torch(ours, plain, heads([members] if members else [], *size, dtype))


@pytest.mark.also_on("tiles", backend=["cpu"])
@pytest.mark.also_on("library")
@given(SIZES, st.sampled_from([0.0, 0.1]), st.sampled_from(["none", "mean"]))
@example((101, 4, 40, 70), 0.1, "none")
@example((3, 4, 1, 1103), 0.0, "mean")
def test_loss_matches_float64(backend, dtype, size, smoothing, reduction):
    torch.manual_seed(sum(size))
    target, score = oracle.labels(size[0], size[3])
    options = {"label_smoothing": smoothing, "reduction": reduction}
    oracle.assert_as_exact_as_torch(
        lambda z, u, v, b, s: fk.lowrank_cross_entropy(z, u, v, target, s, bias=b, **options),
        lambda z, u, v, b, s: oracle.cross_entropy(logits(z, u, v, b), target, s, smoothing, reduction),
        [*heads([], *size, dtype), score],
    )


@pytest.mark.also_on("library")
@given(SIZES, st.sampled_from([[], [2]]), st.sampled_from([1, 3, 20]))
@example((17, 4, 3, 65), [2], 3)
def test_predict_gives_the_likeliest_classes(backend, size, members, k):
    torch.manual_seed(sum(size))
    inputs, k = heads(members, *size), min(k, size[3])
    full = logits(*inputs).softmax(-1)
    full = full.mean(0) if members else full
    probability, index = fk.lowrank_predict(*(tensor.requires_grad_() for tensor in inputs), k=k)
    torch.testing.assert_close(probability, full.topk(k).values)
    torch.testing.assert_close(probability, full.gather(1, index))
    assert not probability.requires_grad and all(len(set(row)) == k for row in index.tolist())


def test_predict_keeps_nan_to_its_row_and_its_classes_in_range(backend):
    z, u, v, bias = heads([], 16, 4, 2, 67)
    z[3, 0] = torch.nan
    probability, index = fk.lowrank_predict(z, u, v, bias, k=5)
    assert probability.isnan().all(1).tolist() == [row == 3 for row in range(16)]
    assert index.min() >= 0 and index.max() < 67


def test_members_of_lower_rank_are_padded_with_zeros(backend):
    a, b = heads([], 16, 6, 5, 9), heads([], 16, 6, 2, 9)
    padded = b[0], F.pad(b[1], (0, 3)), F.pad(b[2], (0, 0, 0, 3)), b[3]
    mean = fk.lowrank_ensemble_softmax(*map(torch.stack, zip(a, padded, strict=True)))
    torch.testing.assert_close(mean, (fk.lowrank_softmax(*a) + fk.lowrank_softmax(*b)) / 2)


def test_the_factors_are_the_best_of_their_rank(dtype):
    weight = torch.randn(9, 6).to(dtype)
    u, v = fk.lowrank_factor(weight, 4)
    assert (u.shape, v.shape, u.dtype) == ((6, 4), (4, 9), dtype)
    dropped = torch.linalg.svdvals(weight.float())[4:].norm()
    assert (u.float() @ v.float() - weight.T).norm().item() == pytest.approx(dropped.item(), rel=0.01)


@pytest.mark.parametrize("bias", [True, False])
def test_a_full_rank_head_replaces_its_layer(backend, bias):
    layer, z, target = torch.nn.Linear(6, 9, bias=bias), torch.randn(17, 6), torch.randint(9, (17,))
    head = fk.LowRankHead.from_linear(layer, 6)
    torch.testing.assert_close(head(z[None]), layer(z[None]))
    torch.testing.assert_close(head.softmax(z), layer(z).softmax(1))
    torch.testing.assert_close(head.cross_entropy(z, target), F.cross_entropy(layer(z), target))
    assert head.predict(z)[1][:, 0].equal(layer(z).argmax(1))
    fk.LowRankHead(6, 9, 6, bias=bias).load_state_dict(head.state_dict())


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("rank", lambda z, u, v, b: fk.lowrank_factor(u, 0)),
        ("rank", lambda z, u, v, b: fk.lowrank_factor(u, 3)),
        ("rank", lambda z, u, v, b: fk.LowRankHead(4, 5, 5)),
        ("u", lambda z, u, v, b: fk.lowrank_softmax(z, u.T, v)),
        ("v", lambda z, u, v, b: fk.lowrank_softmax(z, u, v.T)),
        ("z", lambda z, u, v, b: fk.lowrank_ensemble_softmax(z, u, v)),
        ("bias", lambda z, u, v, b: fk.lowrank_softmax(z, u, v, b[1:])),
        ("k", lambda z, u, v, b: fk.lowrank_predict(z, u, v, k=6)),
        ("target", lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, torch.arange(2))),
    ],
)
def test_a_wrong_argument_is_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call(*heads([], 3, 4, 2, 5))


@pytest.mark.also_on("library")
@pytest.mark.parametrize(("rows", "rank"), [(47, 16), (149, 16), (40, 130), (80, 130)])
def test_every_route_of_a_wide_ensemble_on_the_cpu(rows, rank):
    """On the library's route, one product and one for each member."""
    torch.manual_seed(rows)
    inputs = heads([3], rows, 8, rank, 5000)
    oracle.assert_as_exact_as_torch(fk.lowrank_ensemble_softmax, lambda *h: logits(*h).softmax(-1).mean(0), inputs)


@pytest.mark.parametrize("rows", [3, 97, 600])  # as dot products, in one block of rows, and in several
def test_every_route_of_a_wide_loss_on_the_cpu(rows):
    (target, score), inputs = oracle.labels(rows, 2100), heads([], rows, 8, 17, 2100)

    def ours(z, u, v, bias):
        return fk.lowrank_cross_entropy(z, u, v, target, score, bias=bias, label_smoothing=0.1, reduction="sum")

    oracle.assert_as_exact_as_torch(
        ours, lambda *h: oracle.cross_entropy(logits(*h), target, score, 0.1, "sum"), inputs
    )
    torch.testing.assert_close(ours(*inputs), oracle.results(ours, inputs)[0])  # with no gradient wanted


@pytest.mark.parametrize("fused", ["triton"], indirect=True)
def test_a_program_that_takes_many_tiles(fused, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.lowrank.triton_tiles.MAX_SPANS", 2)
    (target, score), inputs = oracle.labels(70, 300), heads([], 70, 4, 8, 300)
    inputs[3][:64] = -torch.inf  # a span's whole first tile
    target = torch.where((target >= 0) & (target < 64), 299, target)
    oracle.assert_as_exact_as_torch(
        lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, target, score, bias=b),
        lambda z, u, v, b: oracle.cross_entropy(logits(z, u, v, b).clamp(min=-1e4), target, score),
        inputs,
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_loss_takes_leading_axes(backend, reduction):
    (z, u, v, bias), target = heads([], 12, 4, 3, 9), torch.randint(9, (3, 3))
    z, target[1, 1] = z.view(3, 4, 4)[:, :-1], -100
    oracle.assert_as_exact_as_torch(
        lambda z, u, v, b: fk.lowrank_cross_entropy(z, u, v, target, bias=b, reduction=reduction),
        lambda *h: F.cross_entropy(logits(*h).mT, target, reduction=reduction),
        [z, u, v, bias],
    )
    soft = fk.lowrank_cross_entropy(z, u, v, target[..., None].expand(3, 3, 2), torch.full((3, 3, 2), 0.5))
    torch.testing.assert_close(soft, fk.lowrank_cross_entropy(z, u, v, target))


def test_scores_alone_get_their_gradient(backend):
    (target, score), inputs = oracle.labels(5, 9), heads([], 5, 4, 3, 9)
    oracle.assert_as_exact_as_torch(
        lambda s: fk.lowrank_cross_entropy(*inputs[:3], target, s, bias=inputs[3]),
        lambda s: oracle.cross_entropy(logits(*inputs), target, s),
        [score],
    )


@pytest.mark.also_on("tiles", backend=["cpu"], rank=[5])
@pytest.mark.parametrize("rank", [5, 8])
def test_an_aligned_head_trains_and_loads_like_any_other(backend, rank):
    z, target, plain = torch.randn(9, 8), torch.randint(67, (9,)), fk.LowRankHead(8, 67, rank)
    aligned = fk.LowRankHead(8, 67, rank).align()
    torch.nn.init.normal_(plain.bias)
    aligned.load_state_dict(plain.state_dict())
    for head in (plain, aligned):
        head.cross_entropy(z, target, label_smoothing=0.1).backward()
        torch.optim.SGD(head.parameters(), lr=1.0, fused=True).step()
    assert aligned.v.T.is_contiguous()
    torch.testing.assert_close(aligned.state_dict(), plain.state_dict())
    torch.testing.assert_close(aligned.softmax(z), plain(z).softmax(1))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_small_loss_without_a_bias_has_second_derivatives(reduction):
    target, inputs = torch.tensor([0, 8, -100]), heads([], 3, 4, 2, 9)[:3]

    def gradient_norm(loss):
        def call(*leaves):
            gradients = torch.autograd.grad(loss(*leaves).square().sum(), leaves, create_graph=True)
            return sum(gradient.square().sum() for gradient in gradients)

        return call

    oracle.assert_as_exact_as_torch(
        gradient_norm(lambda *h: fk.lowrank_cross_entropy(*h, target, reduction=reduction)),
        gradient_norm(lambda z, u, v: F.cross_entropy(z @ u @ v, target, reduction=reduction)),
        inputs,
    )
