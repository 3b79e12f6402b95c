"""The whole step of each preset, beside plain PyTorch: forward, backward, clipping and the update.

Our step also gathers its batch from resident features. The rivals are handed theirs ready-made.

The features are synthetic. The questions are VQA v2's, or VQA-Med's for the `small` preset, which has 9 × 1,536
features and AdamW. Where those files are absent, synthetic questions stand in, and the row's size says so. The plain
model pads every question to 14 words. Grouped batches and evaluation have five questions to an image, and gain by
projecting each image once. A processor without bfloat16 runs all contenders in float32.

Our time depends on how many activations are zero. On one AVX2 core, a product of 512 × 1,024 × 1,024 takes 0.25, 0.50
and 0.74 of MKL's time if 10%, 30% and 50% of one operand is not zero.
"""

from functools import cache
from itertools import count

import pytest
import torch

from fastvqa.engine.device import DTYPES, autocast, choose_precision
from fastvqa.engine.step_choice import fastest_step
from fastvqa.utils.streams import capture_graphs

from . import paper_size, small_size
from .measure import DEVICE
from .plain import Plain, per_question

BATCH = 512
STEPS_PER_EPOCH = 64 if DEVICE == "cuda" else 1  # a GPU's epoch has a start, whose cost its steps share
device = torch.device(DEVICE)
dtype = DTYPES[choose_precision("auto", device)]


def build(method, batches, rows=BATCH):
    """Return a model at the papers' size, its sampler, and the size as the results describe it."""
    origin, texts = paper_size.question_texts()
    given = {"method": method, "batches": batches, "batch_size": rows}
    model, sampler = paper_size.build(texts, rows * STEPS_PER_EPOCH, device, dtype, **given)
    return model, sampler, f"B={rows}, {origin} questions"


def forward_flops(model, batch):
    """Return the FLOPs of a forward pass's dense products: those of the attention's keys, and all others.

    Each distinct image and each distinct question prefix counts once.
    """
    prefixes = {tuple(row[:end]) for row in batch.words.tolist() for end in range(1, len(row) + 1) if row[end - 1]}
    member = model.members[0]
    cell = member.backbone.question.cell
    key = member.backbone.key.direction
    dense = sum(p.numel() for name, p in member.named_parameters() if name.endswith("direction")) - key.numel()
    keys = batch.regions.shape[:2].numel() * key.numel()
    rest = len(batch.words) * dense
    rest += len(prefixes) * cell.weight_hh.numel() + len(batch.words.unique()) * cell.weight_ih.numel()
    return 2 * len(model.members) * keys, 2 * len(model.members) * rest


def in_a_graph(job):
    """Return `job` as a CUDA graph. Its first call captures it, so that a failure costs only its own figure."""
    captured = cache(lambda: capture_graphs([job], lambda: None)[0])
    return lambda: captured()()


def plain_steps(model, batch):
    """Return plain PyTorch's training steps by name: eager and compiled, and on a GPU each in a CUDA graph too."""

    def step_of(plain):
        def job():
            with autocast(device, dtype):
                loss = plain.loss(batch)
            plain.update(loss)

        return job

    rivals = {"eager": step_of(Plain(model)), "compiled": step_of(Plain(model, compiled=True))}
    if DEVICE == "cuda":
        for name in list(rivals):
            plain = Plain(model, compiled=name == "compiled", capturable=True)
            rivals[f"{name} in a graph"] = in_a_graph(step_of(plain))
    return rivals


@pytest.mark.parametrize(("method", "batches"), [("rmlvqa", "shuffled"), ("rmlvqa", "grouped"), ("glen", "shuffled")])
def test_training_step(race, method, batches):
    # On a CPU, three plain members at the full batch would take a third of the suite's ten minutes.
    model, sampler, size = build(method, batches, BATCH // 2 if method == "glen" and DEVICE == "cpu" else BATCH)
    race_step(race, f"{method} step, {batches}", size, model, sampler)


def test_small_preset_step(race):
    origin, asked = small_size.questions()
    model, sampler = small_size.build(asked, device, dtype)
    race_step(race, "rmlvqa step, small preset", f"B={sampler.batch_size}, {origin} questions", model, sampler)


def race_step(race, name, size, model, sampler):
    """Time our fastest step beside the plain ones, as in the second half of training."""
    epoch = sampler.epoch(0)
    numbers = count()
    batch = sampler.collator.batch(epoch[0], dtype)
    rivals = plain_steps(model, per_question(batch))
    step = fastest_step(model, sampler, dtype, compiled=None)
    step.optimiser.counters["step"].fill_(sampler.steps // 2 + 1)  # the instance margin is on
    step.optimiser.fused.refresh()
    step.warm_up(epoch[0])

    def ours():
        number = next(numbers)
        if number % len(epoch) == 0:
            step.batches.queue(epoch)
        step(epoch[number % len(epoch)], number)

    keys, rest = forward_flops(model, batch)
    race(name, size, ours, rivals, flops=2 * keys + 3 * rest, dtype=dtype)
    assert step.optimiser.counters["updates"] > 0


def test_evaluation(race):
    model, sampler, size = build("rmlvqa", "grouped")
    batch = sampler.collator.batch(sampler.epoch(0)[0])
    padded = per_question(batch)
    eager = Plain(model)
    compiled = Plain(model, compiled=True)

    @torch.no_grad()
    def ours():
        return model.log_probabilities(model.eval().encode(batch))

    rivals = {"eager": lambda: eager.probabilities(padded), "compiled": lambda: compiled.probabilities(padded)}
    race("rmlvqa evaluation", size, ours, rivals, flops=sum(forward_flops(model, batch)))
