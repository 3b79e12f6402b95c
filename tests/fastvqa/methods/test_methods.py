import math

import pytest
import torch

import fastvqa_kernels as fk
from bench.plain import Plain, per_question
from fastvqa.data.batch import Batch
from fastvqa.engine.optimiser import Optimiser
from fastvqa.engine.plugins import resolve, used_settings
from fastvqa.methods import METHODS
from fastvqa.methods.adavqa import answer_prior
from fastvqa.methods.model import VQAModel
from fastvqa.methods.supcon import printed_supcon
from fastvqa.models import Spec
from tests.support import golden, stepping

STEADY = {f"{part}_dropout": 0.0 for part in ("attention", "classifier", "feature", "question")} | {"noise_std": 0.0}
END = torch.tensor(1.0)


def build(**given):
    steady = {name: value for name, value in STEADY.items() if name in used_settings(given)}
    settings = resolve({"width": 24, "word_width": 8} | steady | given, 0)
    counts = torch.randint(4, (4, 11), generator=torch.Generator().manual_seed(0)).float()
    return VQAModel(Spec(settings, list("abcdefgh"), 10), counts)


def batch_of(rows=12, images=5):
    words = torch.randint(1, 4, (rows, 6)) * (torch.arange(6) < torch.randint(1, 7, (rows, 1)))
    counts = torch.randint(1, 8, (images,))
    regions = torch.randn(images, 7, 10) * (torch.arange(7) < counts[:, None])[..., None]
    target, score = torch.rand(rows, 11).topk(2).indices, torch.rand(rows, 2)
    target[::3, 1], score[::3, 1] = -100, 0
    image, group = torch.randint(images, (rows,)), torch.randint(4, (rows,))
    return Batch(words, image, regions, torch.zeros(images, 7, 4), counts, group, target, score)


@pytest.mark.parametrize(
    ("backend", "dtype", "error"), [("reference", torch.float64, 1e-6), ("cpu", torch.float32, 2e-4)]
)
def test_rmlvqa_matches_its_authors_code(backend, dtype, error):
    for case in golden("rmlvqa_losses")["cases"]:
        given = {name: torch.tensor(value, dtype=dtype) for name, value in case.items() if not isinstance(value, str)}
        x, bias_logits = given["x"].requires_grad_(), given["bias_head_logits"].requires_grad_()
        settings = resolve({name: case[name] for name in ("scale", "tau", "beta")} | {"noise_std": 0}, 0)
        method = METHODS["rmlvqa"](x.shape[1], given["prior"], settings).to(dtype)
        method.margin, weight = 1 - given["prior"], method.heads["cosine"].direction
        method.possible, weight.data = method.margin != 1, given["weight"]
        method.hidden.forward = lambda _, logits=bias_logits: logits  # which an identity head passes on
        method.heads["bias"] = torch.nn.Linear(len(weight), len(weight), bias=False, dtype=dtype)
        torch.nn.init.eye_(method.heads["bias"].weight)
        target = given["target"].long()
        batch = Batch(*[None] * 5, given["group"].long(), target, given["score"] * (target >= 0))
        with fk.backend(backend):
            _, instance_margin = method.bias_losses(x, batch)
            loss, term = method.margin_losses(x, instance_margin, batch, END).mean(), method.batch_term(x, batch)
            names = ["margin_loss_grad_x", "margin_loss_grad_weight", "margin_loss_grad_bias_head_logits"]
            gradients = torch.autograd.grad(loss, [x, weight, bias_logits], materialize_grads=True)
            found = dict(zip(names, gradients, strict=True))
            found |= {"margin_loss": loss, "supcon_loss": term, "supcon_loss_grad_x": torch.autograd.grad(term, x)[0]}
            found["bias_head_loss"] = method.losses(x, batch, END).mean() - loss
            found["inference_score"] = method.log_scores(method.logits(method.head_inputs(x))).exp()
        torch.testing.assert_close(found, {name: given[name] for name in found}, atol=error, rtol=error)


AS_SMALL = {"joint": "film", "standardise": True, "bias_classifier": "shallow", "optimiser": "adamw", "gru_width": 8}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "given",
    [
        {"method": "baseline"},
        {"method": "rmlvqa"},
        {"method": "glen"},
        {"method": "glen", "member": "rmlvqa"},
        {"method": "rmlvqa"} | AS_SMALL,
    ],
    ids=str,
)
def test_the_step_is_that_of_plain_pytorch(given, backend):
    given = given | {"preset": "paper"} | ({"beta_from": 0.0} if "rmlvqa" in given.values() else {})
    model, batch = build(**given), batch_of()
    plain, optimiser = Plain(model), Optimiser(model, 10, False)
    pairs = [pair for member in plain.members for pair in member.pairs]
    assert len(pairs) == len(list(model.parameters()))
    with fk.backend(backend):
        ours, theirs = model(batch, END), plain.loss(per_question(batch))
        torch.testing.assert_close(ours, theirs)
        found = [
            torch.autograd.grad(loss.sum(), side)
            for loss, side in zip((theirs, ours), zip(*pairs, strict=True), strict=True)
        ]
        torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)
        for _ in range(3):
            optimiser.zero_grad()
            loss = model(batch, END)
            loss.sum().backward()
            optimiser.update(loss.detach())
            plain.update(plain.loss(per_question(batch)))
        torch.testing.assert_close(model(batch, END), plain.loss(per_question(batch)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("given", [{"method": name} for name in (*METHODS, "glen")] + [{"supcon": "printed"}], ids=str)
def test_unlabelled_rows_change_nothing(given):
    model, batch = build(**given), batch_of()
    short = batch._replace(
        **{name: getattr(batch, name)[:8] for name in ("words", "image", "group", "target", "score")}
    )
    batch.target[8:], batch.score[8:] = -100, 0
    torch.testing.assert_close(model(batch, END), model(short, END))


@pytest.mark.parametrize(
    "change",
    [
        {"noise_std": 0.1},
        {"bias_head": False},
        {"beta": 1.0},
        {"margin_gradient": False},
        {"supcon": "none"},
        {"supcon": "printed"},
        {"tau": 0.5},
        {"scale": 8.0},
    ],
    ids=str,
)
def test_each_ablation_changes_the_gradient(change):
    batch = batch_of()
    found = [
        torch.autograd.grad(m(batch, END).sum(), m.members[0].backbone.key.direction)[0]
        for m in (build(), build(**change))
    ]
    assert not torch.allclose(*found, rtol=1e-4, atol=1e-7)


def test_the_instance_margin_starts_half_way():
    batch, early = batch_of(), torch.tensor(0.49)
    assert build()(batch, early).item() == pytest.approx(build(beta=1.0)(batch, END).item())
    assert build()(batch, torch.tensor(0.5)) == build()(batch, END) != build()(batch, early)


@pytest.mark.parametrize("inference", ["code", "printed"])
@pytest.mark.parametrize(("alpha", "head"), [(0.0, "bias"), (1.0, "cosine")])
def test_alpha_chooses_the_head(alpha, head, inference):
    logits = {"cosine": torch.randn(9, 11).tanh(), "bias": torch.randn(9, 11)}
    log_p = build(alpha=alpha, inference=inference).members[0].method.combine(logits)
    assert torch.equal(log_p.argmax(1), logits[head].argmax(1))


@pytest.mark.parametrize("form", [fk.supcon_loss, printed_supcon])
@pytest.mark.parametrize("labels", [[3], [2, 2, 2], [0, 1, 2], [-100, -100]], ids=str)
def test_supcon_stays_finite(form, labels):
    x = torch.randn(len(labels), 4, requires_grad=True)
    loss = form(x, torch.tensor(labels))
    assert loss.isfinite() and torch.autograd.grad(loss, x)[0].isfinite().all()
    assert loss == 0 or len(set(labels)) > 1


def test_printed_supcon_by_hand():
    x = torch.tensor([[1.0, 0], [1, 0], [0, 1], [-1, 0]])
    assert printed_supcon(x, torch.tensor([0, 0, 1, 2])).item() == pytest.approx(math.log(1 + math.exp(-1)) - 1)


def test_focal_and_adavqa_by_hand():
    batch, x = batch_of(), torch.randn(12, 24)
    target = batch.target.clamp_min(0)
    focal = build(method="focal").members[0].method
    p = focal.combine(focal.logits(focal.head_inputs(x))).exp().gather(1, target)
    torch.testing.assert_close(focal.losses(x, batch, END), -(batch.score * (1 - p) ** 2 * p.log()).sum(1))
    ada = build(method="adavqa").members[0].method
    cosine = torch.cosine_similarity(x[:, None], ada.heads["cosine"].direction, dim=2)
    log_p = (32 * (cosine - ada.margin[batch.group])).log_softmax(1).gather(1, target)
    torch.testing.assert_close(ada.losses(x, batch, END), -(batch.score * log_p).sum(1))


def test_the_prior_drops_rare_answers_and_flat_types():
    counts = torch.zeros(3, 40)
    counts[0, :3], counts[1] = torch.tensor([3e6, 1e6, 49]), 1e4
    prior = answer_prior(counts)
    assert prior[0, :3].tolist() == [0.75, 0.25, 0] and prior[1:].sum() == 0
    assert answer_prior(torch.tensor([[3.0, 1]])).tolist() == [[0.75, 0.25]]


@pytest.mark.parametrize("weighting", [{"radii": [0.1, 1.0]}, {"kl_temperatures": [1.0, 2.0]}], ids=["chi2", "kl"])
def test_members_train_on_a_batch_of_one_question(weighting):
    model, _ = stepping.build(method="glen", **weighting)
    losses = torch.tensor([[1.0], [3.0]], requires_grad=True)
    weighed = model.reduce_losses(losses, torch.tensor([True]))
    assert weighed.tolist() == [1, 3]
    assert torch.autograd.grad(weighed.sum(), losses)[0].tolist() == [[1], [1]]


def test_kl_weights_by_hand():
    losses = torch.tensor([[0.0, 2 * math.log(3), 0]], requires_grad=True)
    model, _ = stepping.build(method="glen", kl_temperatures=[2.0])
    model.settings.kl_gradient = False  # as in a run of format 1
    weighed = model.reduce_losses(losses, torch.tensor([True, True, False]))
    assert torch.autograd.grad(weighed, losses)[0].tolist() == [pytest.approx([0.25, 0.75, 0])]
