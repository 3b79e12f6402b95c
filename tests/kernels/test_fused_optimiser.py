"""The fused optimiser against autograd's weight normalisation, clip_grad_norm_ and torch.optim, in float64."""

import copy
import io

import pytest
import torch

import fastvqa_kernels as fk

SHAPES = [(7,), (50, 90), (3, 5), (1, 1), (2048,), (4, 3)]
NORMALISED, CLIP_GROUPS = [False, True, True, False, False, True], [0, 0, 5, 5, None, None]
SCHEDULE = [0.5, 1.0, 0.25]


def new_weights():
    return [
        fk.Weight(torch.randn(shape), 0.01 * (1 + i), 0.1 * (i % 2), torch.rand(()) + 1 if gain else None, group)
        for i, (shape, gain, group) in enumerate(zip(SHAPES, NORMALISED, CLIP_GROUPS, strict=True))
    ]


def tensors_of(weight):
    return [weight.parameter] if weight.gain is None else [weight.parameter, weight.gain]


def effective(weight):
    return weight.parameter if weight.gain is None else weight.gain * weight.parameter / weight.parameter.norm()


def random_gradients(optimiser):
    return [torch.randn_like(weight) for weight in optimiser.working]


def snapshot(optimiser):
    moments = [tensor for parameter, pair in optimiser.moments.items() for tensor in (parameter, *pair)]
    return [tensor.detach().clone() for tensor in (*optimiser.working, *moments)]


@pytest.mark.parametrize(
    ("rule", "clip", "betas"),
    [("adamax", 0.25, (0.9, 0.999)), ("adamw", 20.0, (0.8, 0.98)), ("adamw", 0.0, (0.0, 0.5))],
)
def test_it_steps_as_torch_does(backend, dtype, rule, clip, betas, monkeypatch):
    monkeypatch.setattr("fastvqa_kernels.adamax.reference._BLOCKS_AT_ONCE", 3)
    weights = new_weights()
    twins = [
        w._replace(parameter=w.parameter.double().requires_grad_(), gain=w.gain and w.gain.double().requires_grad_())
        for w in weights
    ]
    ours = fk.FusedOptimiser(
        weights, torch.tensor(SCHEDULE), rule=rule, betas=betas, dtype=dtype, clip=clip, loss_scaling=True
    )
    ours.counters["scale"].fill_(64)
    groups = [
        {"params": [tensor], "lr": w.lr, "weight_decay": w.weight_decay * (rule == "adamw" and tensor is w.parameter)}
        for w in twins
        for tensor in tensors_of(w)
    ]
    theirs = (torch.optim.Adamax if rule == "adamax" else torch.optim.AdamW)(groups, betas=betas)
    schedule = torch.optim.lr_scheduler.LambdaLR(theirs, lambda step: SCHEDULE[min(step, 2)])
    for _ in range(4):
        gradients = random_gradients(ours)
        ours.step(ours.flatten([64 * gradient for gradient in gradients]), torch.tensor([1.0, 2.0]))
        theirs.zero_grad()
        sum((effective(w) * gradient).sum() for w, gradient in zip(twins, gradients, strict=True)).backward()
        for group in (0, 5) if clip else ():
            torch.nn.utils.clip_grad_norm_([t for w in twins if w.clip_group == group for t in tensors_of(w)], clip)
        theirs.step()
        schedule.step()
    for weight, twin, working in zip(weights, twins, ours.working, strict=True):
        for tensor, expected in zip(tensors_of(weight), tensors_of(twin), strict=True):
            torch.testing.assert_close(tensor, expected.float(), rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(ours.moments[tensor][0], theirs.state[expected]["exp_avg"].float())
        precision = torch.finfo(dtype)
        assert working.dtype == dtype
        error = max(0.51 * precision.eps, 1e-6)
        torch.testing.assert_close(working.float(), effective(weight), rtol=error, atol=precision.tiny * precision.eps)
    assert ours.counters["loss_sum"] == 6 and ours.counters["updates"] == 4 and ours.progress == pytest.approx(4 / 3)


@pytest.mark.parametrize("fault", ["nan", "inf", "loss", "held"])
def test_a_bad_step_changes_only_the_counters(backend, fault):
    optimiser = fk.FusedOptimiser(new_weights(), torch.ones(4), dtype=torch.float16, loss_scaling=True)
    optimiser.step(optimiser.flatten(random_gradients(optimiser)), torch.tensor(3.0))
    before, gradients = snapshot(optimiser), random_gradients(optimiser)
    gradients[4][9] = float(fault) if fault in ("nan", "inf") else 0
    optimiser.counters["held"].fill_(fault == "held")
    for _ in range(2):
        optimiser.step(optimiser.flatten(gradients), torch.tensor(torch.inf if fault == "loss" else 1.0))
    torch.testing.assert_close(snapshot(optimiser), before, rtol=0, atol=0)
    assert {name: counter.item() for name, counter in optimiser.counters.items()} == {
        "step": 3, "updates": 1, "streak": 2, "longest_streak": 2, "bad_losses": 2 * (fault == "loss"), "clean": 0,
        "held": fault == "held", "scale": 2**14, "loss_sum": 3,
    }  # fmt: skip


def test_the_loss_scale_grows_after_2000_clean_steps(backend):
    optimiser, scales = fk.FusedOptimiser(new_weights(), torch.ones(4), loss_scaling=True), []
    optimiser.counters["clean"].fill_(1998)
    for _ in range(3):
        optimiser.step(optimiser.flatten(random_gradients(optimiser)), torch.tensor(1.0))
        scales.append(optimiser.counters["scale"].item())
    assert scales == [2**16, 2**17, 2**17]


def test_a_refresh_gives_the_bits_that_a_step_left(backend, dtype):
    optimiser = fk.FusedOptimiser(new_weights(), torch.ones(3), dtype=dtype)
    optimiser.step(optimiser.flatten(random_gradients(optimiser)).float(), torch.tensor(1.0))
    before, progress = snapshot(optimiser), optimiser.progress.item()
    optimiser.working[1].detach().zero_()
    optimiser.refresh()
    torch.testing.assert_close(snapshot(optimiser), before, rtol=0, atol=0)
    assert optimiser.progress.item() == progress


@pytest.mark.parametrize("rule", ["adamax", "adamw"])
def test_a_saved_state_resumes_a_run_to_the_bit(backend, dtype, rule):
    def made_of(weights):
        return fk.FusedOptimiser(weights, torch.linspace(1, 0.1, 5), rule=rule, dtype=dtype, clip=1, loss_scaling=True)

    first = made_of(new_weights())
    for loss in (1.0, torch.inf, 2.0):  # the skipped step halves the scale
        first.step(random_gradients(first), torch.tensor(loss))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    resumed = made_of([weight._replace(lr=1.0, weight_decay=0.5) for weight in new_weights()])
    resumed.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    torch.testing.assert_close(snapshot(resumed), snapshot(first), rtol=0, atol=0)

    gradients = random_gradients(first)
    for optimiser in (first, resumed):
        optimiser.step(gradients, torch.tensor(3.0))
    torch.testing.assert_close(snapshot(resumed), snapshot(first), rtol=0, atol=0)
    torch.testing.assert_close((resumed.counters, resumed.progress), (first.counters, first.progress), rtol=0, atol=0)


def test_the_state_has_torchs_layout():
    optimiser = fk.FusedOptimiser(new_weights()[:2], torch.ones(1), rule="adamw")
    saved = optimiser.state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[0], [1, 2]]
    assert [group["lr"] for group in saved["param_groups"]] == pytest.approx([0.01, 0.02])
    assert [saved["state"][index]["exp_avg_sq"].shape for index in range(3)] == [(7,), (50, 90), ()]


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    def state_of(weights, **options):
        return fk.FusedOptimiser(weights, torch.ones(1), **options).state_dict()

    optimiser = fk.FusedOptimiser(new_weights(), torch.ones(1))
    before = copy.deepcopy(optimiser.state_dict())
    broadcast = [*new_weights()[:-1], fk.Weight(torch.ones(1, 3), 0.1, gain=torch.ones(()))]
    for state, message in [
        (state_of(new_weights()[:-1]), "grouping"),
        (state_of(broadcast), "parameter 7"),
        (state_of(new_weights(), rule="adamw"), "exp_avg_sq"),
        (state_of(new_weights(), loss_scaling=True), "loss_scaling"),
        (torch.optim.Adamax([torch.ones(1)]).state_dict(), "not a FusedOptimiser's"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimiser.load_state_dict(state)
    torch.testing.assert_close(optimiser.state_dict(), before, rtol=0, atol=0)


def test_gradients_can_add_up_in_the_flat_buffer(backend):
    optimiser = fk.FusedOptimiser(new_weights(), torch.ones(1))
    gradients = random_gradients(optimiser)
    for weight, place, gradient in zip(optimiser.working, optimiser.gradients, gradients, strict=True):
        weight.grad = place
        (weight * gradient).sum().backward()
    assert torch.equal(optimiser.gradient.clone(), optimiser.flatten(gradients))


def test_bad_arguments_are_named():
    weights = new_weights()
    with pytest.raises(ValueError, match="each must be given once"):
        fk.FusedOptimiser(weights * 2, torch.ones(1))
    with pytest.raises(TypeError, match="must be float32"):
        fk.FusedOptimiser([fk.Weight(torch.ones(2).half(), 0.1)], torch.ones(1))
    optimiser = fk.FusedOptimiser(weights, torch.ones(1))
    with pytest.raises(ValueError, match="one gradient for each working weight"):
        optimiser.flatten(random_gradients(optimiser)[::-1])
    with pytest.raises(ValueError, match="what flatten gave"):
        optimiser.step(torch.ones(5), torch.ones(()))


def test_adamax_step_takes_any_strides(backend):
    ours = [torch.randn(2100), torch.randn(3, 5).T]
    theirs = [tensor.clone().requires_grad_() for tensor in ours]
    moments = [[torch.zeros_like(tensor) for tensor in ours] for _ in range(2)]
    optimiser = torch.optim.Adamax(theirs, lr=0.01)
    for step in range(1, 4):
        gradients, size = [torch.randn_like(tensor) for tensor in ours], torch.tensor(0.01 / (1 - 0.9**step))
        for factor in (torch.nan, 0.5):
            fk.adamax_step_(ours, gradients, *moments, factor=torch.tensor(factor), step_size=size)
        for parameter, gradient in zip(theirs, gradients, strict=True):
            parameter.grad = gradient / 2
        optimiser.step()
    torch.testing.assert_close(ours, theirs)


def test_gradients_need_not_be_flattened(backend, dtype):
    found = []
    for is_flattened in (True, False):
        torch.manual_seed(0)
        optimiser = fk.FusedOptimiser(new_weights(), torch.ones(3), dtype=dtype, clip=0.25)
        gradients = [gradient.t().contiguous().t() for gradient in random_gradients(optimiser)]
        optimiser.step(optimiser.flatten(gradients) if is_flattened else gradients, torch.tensor(1.0))
        found.append(snapshot(optimiser))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    with pytest.raises(ValueError, match="one gradient for each"):
        optimiser.step(gradients[::-1], torch.tensor(1.0))
