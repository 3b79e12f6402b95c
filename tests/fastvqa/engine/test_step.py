"""The steps against each other and against torch's own optimisers, and the check that chooses among them."""

import numpy as np
import pytest
import torch

import fastvqa_kernels as fk
from fastvqa.engine import step as step_module
from fastvqa.engine.batches import DeviceBatches, HostBatches, choose_batches
from fastvqa.engine.first_batch import check_step
from fastvqa.engine.optimiser import FusedStepOptimiser
from fastvqa.engine.step import CUDAGraphStep, Step
from fastvqa.engine.step_choice import choose_step, eager_step, fastest_step, step_kind
from tests.support import replay
from tests.support.stepping import build, train

FP32 = torch.float32
METHODS = [{"method": name} for name in ("baseline", "focal", "adavqa", "rmlvqa", "glen")]
ABLATIONS = [{"bias_head": False}, {"supcon": "printed"}, {"beta": 1.0}, {"margin_gradient": False}]
JOINED = [{"method": "rmlvqa"}, {"method": "glen", "member": "rmlvqa", "radii": [0.5, 2.0]}]


def tuned(model, sampler, dtype=FP32, kind=Step, static=False):
    return kind(model, FusedStepOptimiser(model, sampler.steps, dtype), choose_batches(sampler, dtype, static), dtype)


def plain(model, sampler, dtype=FP32):
    return eager_step(model, sampler, dtype, compiled=False)


@pytest.mark.parametrize("given", [*METHODS, *ABLATIONS, {"optimiser": "adamw", "warmup": 0.3}], ids=str)
def test_the_tuned_step_follows_the_plain_one_with_dropout_and_noise(given):
    step, backend = choose_step(*build(**given), FP32, None)
    assert (step_kind(step), backend) == ("tuned", "cpu")
    with fk.backend("reference"):
        reference = plain(*build(**given))
        expected = train(reference, 2)
    np.testing.assert_allclose(train(step, 2), expected, rtol=1e-3)
    torch.testing.assert_close(step.optimiser.state(), reference.optimiser.state(), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_passes_the_check_and_follows_float32(dtype):
    step, backend = choose_step(*build(dtype=dtype), dtype, None)
    assert backend == "cpu" and {weight.dtype for weight in step.optimiser.fused.working} == {dtype}
    step.optimiser.counters["scale"].clamp_max_(256)
    np.testing.assert_allclose(train(step, 2), train(tuned(*build()), 2), rtol=0.03)


@pytest.mark.parametrize("given", [{}, {"batches": "grouped", "accumulate": 5}], ids=str)
def test_the_device_builds_the_batches_that_the_host_does(given):
    _, sampler = build(**given)
    device, host = choose_batches(sampler, FP32, static=True), HostBatches(sampler, FP32, static=True)
    assert isinstance(device, DeviceBatches)
    for batches in (sampler.epoch(0), sampler.epoch(1)[1:]):
        device.queue(batches)
        for indices in batches:
            device.advance(indices)
            host.advance(indices)
            for part in range(sampler.parts):
                torch.testing.assert_close(device.part(part), host.part(part), rtol=0, atol=0)
                assert (device.part(part).words > 0).sum() <= device.max_words
            device.finish()


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize(
    "given", [{}, JOINED[1] | {"accumulate": 3}, {"method": "baseline", "accumulate": 2, "warmup": 0.5}], ids=str
)
def test_replaying_a_step_trains_as_running_it_does(monkeypatch, given, resident):
    monkeypatch.setattr(step_module, "capture_graphs", replay.capture)
    eager, captured = (tuned(*build(resident, **given), kind=kind, static=True) for kind in (Step, CUDAGraphStep))
    first = captured.batches.sampler.epoch(0)[0]
    captured.warm_up(first)
    check_step(captured, first)
    monkeypatch.setattr(captured, "_forward", None)
    np.testing.assert_allclose(train(captured, 2), train(eager, 2), rtol=1e-6)
    torch.testing.assert_close(captured.model.state_dict(), eager.model.state_dict())


@pytest.mark.parametrize("make", [tuned, plain])
@pytest.mark.parametrize("given", [*JOINED, {"method": "baseline"}, {"method": "glen", "weighting": "kl"}], ids=str)
def test_accumulating_gives_the_loss_and_gradient_of_one_part(make, given):
    whole, parts = (make(*build(steady=True, accumulate=count, **given)) for count in (1, 5))
    np.testing.assert_allclose(train(parts), train(whole), rtol=1e-5)
    torch.testing.assert_close(parts.optimiser.state(), whole.optimiser.state(), rtol=1e-3, atol=1e-6)


def test_both_passes_over_a_part_draw_the_same_dropout(monkeypatch):
    step, losses = tuned(*build(accumulate=2)), []
    forward = step._sample_losses
    monkeypatch.setattr(step, "_sample_losses", lambda *inputs: losses.append(forward(*inputs)) or losses[-1])
    step(np.tile(step.batches.sampler.rows[:6], 2), 0)
    assert torch.equal(losses[0][0], losses[2][0]) and torch.equal(losses[1][0], losses[3][0])
    assert not torch.equal(losses[0][0], losses[1][0])


@pytest.mark.parametrize("make", [tuned, plain])
def test_adamw_is_torch_s_with_clipping_and_warm_up(make):
    given = {"method": "baseline", "optimiser": "adamw", "warmup": 0.5, "schedule": "linear", "weight_decay": 0.0}
    (ours, sampler), (theirs, _) = (build(steady=True, batch_size=29, epochs=4, **given) for _ in range(2))
    train(make(ours, sampler), 4)
    optimiser = torch.optim.AdamW(theirs.parameters(), weight_decay=0)
    for lr_scale in (0.5, 1, 1, 0.5):
        optimiser.zero_grad()
        theirs(sampler.collator.batch(sampler.rows), torch.ones(())).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.25)
        optimiser.param_groups[0]["lr"] = 2e-3 * lr_scale
        optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("optimiser", ["adamax", "adamw"])
@pytest.mark.parametrize(("first", "second"), [(tuned, plain), (plain, tuned)])
def test_either_optimiser_goes_on_from_the_other_s_state(first, second, optimiser):
    before, after = (make(*build(optimiser=optimiser, method="glen")) for make in (first, second))
    train(before)
    after.model.load_state_dict(before.model.state_dict())
    after.optimiser.restore({name: tensor.clone() for name, tensor in before.optimiser.state().items()})
    np.testing.assert_allclose(train(after), train(before), rtol=1e-4)


@pytest.mark.parametrize("make", [tuned, plain])
@pytest.mark.parametrize("optimiser", ["adamax", "adamw"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(make, optimiser):
    step = make(*build(method="glen", optimiser=optimiser))
    train(step)
    before = {name: tensor.clone() for name, tensor in step.model.state_dict().items()}
    step.batches.collator.source.regions.fill_(torch.inf)
    train(step)
    torch.testing.assert_close(step.model.state_dict(), before, atol=0, rtol=0)
    assert [step.optimiser.counters[name].item() for name in ("step", "updates", "longest_streak")] == [6, 3, 3]


@pytest.mark.parametrize("method", ["rmlvqa", "glen"])
@pytest.mark.slow
def test_the_compiled_step_has_no_break_and_never_recompiles(method):
    step, graphs = fastest_step(*build(method=method, warmup=0.3), FP32, True), []

    def count(graph, _):
        graphs.append(graph)
        return graph

    step._sample_losses, step._batch_loss = (
        torch.compile(function, backend=count, fullgraph=True, dynamic=False)
        for function in (step.model.sample_losses, step.model.batch_loss)
    )
    train(step, 2)  # across the end of warm-up and the start of the instance margin
    assert len(graphs) == 2 and step.optimiser.counters["updates"] == 6
