"""Training and answering as the papers' authors did."""

import pytest
import torch
import transformers

import fastvqa_kernels as fk
from fastvqa import Predictor
from fastvqa.data.batch import NO_LABEL
from fastvqa.engine.optimiser import FusedStepOptimiser, Optimiser, lr_scales
from fastvqa.engine.plugins import checked_choices, resolve
from fastvqa.engine.step_choice import eager_step, fastest_step
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.models.words import WordVectors, load_word_vectors
from fastvqa.runs import migrations
from tests.support import seeded, stepping, tiny


def test_the_cosine_schedule_is_transformers_own():
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    (rule,) = transformers.get_cosine_schedule_with_warmup(optimiser, 10, 100).lr_lambdas
    scales = lr_scales(resolve({"schedule": "cosine", "warmup": 0.1}, 0), 100)
    assert scales[10:].tolist() == pytest.approx([rule(step) for step in range(10, 100)], abs=1e-6)


def test_a_schedule_in_steps_starts_above_zero_and_falls_where_told():
    choices = {"schedule": "steps", "decay_at": [0.5, 0.8], "decay_by": 0.2, "warmup": 0.2, "warmup_from": 0.2}
    assert lr_scales(resolve(choices, 0), 10).tolist() == pytest.approx([0.6, 1, 1, 1, 1, 0.2, 0.2, 0.2, 0.04, 0.04])


def test_adam_s_beta2_reaches_the_optimiser():
    model, sampler = stepping.build(optimiser="adamw", adam_beta2=0.98)
    optimiser = fastest_step(model, sampler, torch.float32, None).optimiser
    assert type(optimiser) is FusedStepOptimiser and optimiser.fused.betas == (0.9, 0.98)


def test_the_paper_preset_leaves_the_cosine_head_out_of_clipping():
    for preset in ("paper", "small"):
        model, _ = stepping.build(preset=preset)
        expected = {model.members[0].method.heads["cosine"].direction} if preset == "paper" else set()
        weights = Optimiser(model, 1, torch.float32).weights.values()
        assert {weight.parameter for weight in weights if weight.clip_group is None} == expected


def test_words_without_a_vector_start_at_zero(tmp_path):
    (tmp_path / "glove.txt").write_text("cat 1 2\n")
    settings = resolve({"word_vectors": str(tmp_path / "glove.txt"), "word_width": 2}, 0)
    table = WordVectors(Spec(settings, ["cat", "lynx"], 0))
    load_word_vectors(table, tmp_path / "glove.txt", ["cat", "lynx"])
    assert table.weight[2:].tolist() == [[1, 2], [0, 0]]


def test_adavqa_has_its_fusion_layer_under_the_paper_preset():
    widths = [
        stepping.build(method="adavqa", preset=preset)[0].heads()[0].weight.shape[1] for preset in ("paper", "small")
    ]
    assert widths == [48, 24]


def test_stored_runs_go_on_as_they_were_trained(tmp_path):
    def stored(**choices):
        return migrations.upgrade_settings({"preset": "paper"} | choices, tmp_path / "absent")

    assert not stored(method="glen", weighting="kl").kl_gradient and not stored(method="adavqa").fusion
    assert stored(method="rmlvqa").clip_cosine_head
    pythia = stored(method="baseline", backbone="pythia")
    assert (pythia.joint_width, pythia.classifier) == (0, "mlp")


@pytest.mark.parametrize("backbone", ["updn", "movie-mcan"])
def test_the_published_loss_and_its_gradient_are_plain_pytorch_s(backbone):
    """Each head of each member is weighed on its own, and a row that only fills the batch counts for nothing."""
    betas, batch = [0.5, 8.0], seeded.grid_batch(6)
    choices = {"backbone": backbone, "method": "glen", "loss": "bce", "kl_temperatures": betas, "width": 16}
    settings = resolve(choices | ({"grid_size": 4, "layers": 1} if backbone == "movie-mcan" else {}), 0)
    model = VQAModel(Spec(settings, list("abcdefghij"), 6), torch.ones(2, 5)).double().eval()
    batch = batch._replace(
        regions=batch.regions.double(),
        target=torch.tensor([[3, 0], [1, NO_LABEL], [NO_LABEL, NO_LABEL]]),
        score=torch.tensor([[1, 0.3], [0.6, 0], [0, 0]], dtype=torch.float64),
    )
    dense = torch.tensor([[0.3, 0, 0, 1, 0], [0, 0.6, 0, 0, 0]], dtype=torch.float64)
    expected = torch.zeros(2, dtype=torch.float64)
    for index, (member, beta) in enumerate(zip(model.members, betas, strict=True)):
        joint, _, auxiliary = member.encode(batch)
        for method, x in zip([member.method, *member.auxiliary], [joint, *auxiliary], strict=True):
            logits = method.heads["classifier"](method.hidden(x))[:2]
            losses = torch.nn.functional.binary_cross_entropy_with_logits(logits, dense, reduction="none").sum(1)
            expected[index] += ((losses / beta).softmax(0) * losses).sum()
    actual = model(batch, torch.zeros(()))
    gradients = [torch.autograd.grad(loss.sum(), list(model.parameters())) for loss in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), atol=1e-12, rtol=1e-9)


@pytest.mark.parametrize("weights", [{"kl_temperatures": [0.5, 8]}, {"weighting": "none"}], ids=str)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_published_recipe_trains_on_the_tuned_step_as_on_the_plain_one(accumulate, weights):
    choices = {"method": "glen", "loss": "bce", "steady": True} | weights
    tuned = fastest_step(*stepping.build(**choices, accumulate=accumulate), torch.float32, None)
    with fk.backend("reference"):
        expected = stepping.train(eager_step(*stepping.build(**choices), torch.float32, False), 2)
    assert isinstance(tuned.optimiser, FusedStepOptimiser)
    assert stepping.train(tuned, 2) == pytest.approx(expected, rel=1e-4)


def test_the_published_ensemble_has_the_rank_of_its_ratio_and_averages_logits(data, tmp_path):
    flags = "--method", "glen", "--loss", "bce", "--kl-temperatures", 8, 100, "--rank-ratio", 0.7, "--average", "logits"
    assert tiny.train(data, tmp_path / "r", *flags, "--no-memory")["rank"] == int(0.7 * 16 * 5 / (16 + 5)) == 2
    model, features = Predictor(tmp_path / "r", "cpu").trained.model, list(torch.randn(2, 4, 16) * 20)
    first, second = (m.method.logits(m.method.head_inputs(x)) for m, x in zip(model.members, features, strict=True))
    expected = ((first["classifier"] + second["classifier"]) / 2).log_softmax(1)
    torch.testing.assert_close(model.log_probabilities(features), expected)


def test_flags_set_aside_what_they_leave_of_a_config_without_a_use(tmp_path):
    config = tmp_path / "glen.toml"
    config.write_text('method = "glen"\nloss = "bce"\nkl_temperatures = [8, 20]\nrank_ratio = 0.7\n')
    baseline, plain, fixed = (
        resolve(checked_choices(flags, config), 0)
        for flags in ({"method": "baseline"}, {"weighting": "none", "factorise": False}, {"rank": 2})
    )
    assert (baseline.members, baseline.loss, plain.kl_temperatures, plain.rank_ratio) == (1, "bce", (), 0)
    assert (fixed.rank, fixed.rank_ratio, fixed.kl_temperatures) == (2, 0, (8, 20))
