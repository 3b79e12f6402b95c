"""The whole step at the papers' size, beside plain PyTorch: forward, backward, clipping and Adamax."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from fastvqa.data.batch import Batch
from fastvqa.data.question import words_of
from fastvqa.ingest.splits import read_questions
from fastvqa.methods.ensemble import VQAModel
from fastvqa.models import Spec
from fastvqa.plugins import resolve
from fastvqa.training.optimiser import Optimiser
from fastvqa.training.sampler import MicroBatch
from fastvqa.training.step import Step
from fastvqa.utils.device import DTYPES, autocast, choose_precision

from .measure import DEVICE
from .plain import Plain, per_question

BATCH, REGIONS, WIDTH, CLASSES, TYPES, PER_IMAGE = 512, 36, 2048, 2274, 65, 5
SAMPLE = Path(__file__).parents[2] / "shared/data/vqa-v2-sample/vqa_questions_train.gzip"
device = torch.device(DEVICE)
dtype = DTYPES[choose_precision("auto", device)]


@cache
def questions():
    """Real ones if the sample is at hand. Otherwise synthetic ones, as long on average, from a Zipf law."""
    random = np.random.RandomState(0)
    if SAMPLE.exists():
        return "VQA v2", random.permutation([question.text for question in read_questions([SAMPLE])]).tolist()
    lengths = 3 + random.poisson(3.2, 48_000)
    return "synthetic", [" ".join(f"w{word % 8000}" for word in random.zipf(1.3, length)) for length in lengths]


def build(method, grouped, rows=BATCH):
    origin, texts = questions()
    words = sorted({word for text in texts for word in words_of(text)})
    counts = (torch.rand(TYPES, CLASSES) < 0.005) * 1000.0
    model = VQAModel(Spec(resolve({"method": method, "preset": "paper"}, 0), words, WIDTH), counts).to(device)
    image = torch.arange(rows) // (PER_IMAGE if grouped else 1)
    images = int(image[-1]) + 1
    batch = Batch(
        model.members[0].backbone.tokenise(texts[:rows]),
        image,
        torch.randn(images, REGIONS, WIDTH).relu(),
        torch.zeros(images, REGIONS, 4),
        torch.full((images,), REGIONS),
        torch.randint(TYPES, (rows,)),
        torch.rand(rows, CLASSES).topk(3).indices,
        torch.rand(rows, 3),
    )
    return model, Batch(*(tensor.to(device) for tensor in batch)), f"B={rows}, {origin} questions"


def forward_flops(model, batch):
    """Of the products that no design can avoid: each distinct image and each distinct question prefix once."""
    prefixes = {tuple(row[:end]) for row in batch.words.tolist() for end in range(1, len(row) + 1) if row[end - 1]}
    member = model.members[0]
    cell, key = member.backbone.question.cell, member.backbone.key.direction
    dense = sum(p.numel() for name, p in member.named_parameters() if name.endswith("direction")) - key.numel()
    keys = batch.regions.shape[0] * REGIONS * key.numel()
    rest = len(batch.words) * dense
    rest += len(prefixes) * cell.weight_hh.numel() + len(batch.words.unique()) * cell.weight_ih.numel()
    return 2 * len(model.members) * keys, 2 * len(model.members) * rest


@pytest.mark.parametrize(("method", "batches"), [("rmlvqa", "shuffled"), ("rmlvqa", "grouped"), ("glen", "shuffled")])
def test_training_step(race, method, batches):
    # On a CPU, three plain members at the full batch would take a third of the suite's ten minutes.
    rows = BATCH // 2 if method == "glen" and DEVICE == "cpu" else BATCH
    model, batch, size = build(method, batches == "grouped", rows)
    batch = batch._replace(regions=batch.regions.to(dtype))
    padded = per_question(batch)

    def rival(plain):
        def job():
            with autocast(device, dtype):
                loss = plain.loss(padded)
            plain.update(loss)

        return job

    rivals = {"eager": rival(Plain(model)), "compiled": rival(Plain(model, compiled=True))}
    optimiser = Optimiser(model, 1_000_000, loss_scaling=dtype == torch.float16)
    optimiser.counters["step"].fill_(500_000)  # the instance margin is on
    step, parts = Step(model, optimiser, dtype, compiled=DEVICE == "cuda"), [MicroBatch(batch, 1.0)]
    step.warm_up(parts)
    keys, rest = forward_flops(model, batch)
    race(f"{method} step, {batches}", size, lambda: step(parts), rivals, flops=2 * keys + 3 * rest, dtype=dtype)
    assert optimiser.counters["updates"] > 0


def test_evaluation(race):
    model, batch, size = build("rmlvqa", grouped=True)
    padded, eager, compiled = per_question(batch), Plain(model), Plain(model, compiled=True)

    @torch.no_grad()
    def ours():
        return model.log_probabilities(model.eval().encode(batch))

    rivals = {"eager": lambda: eager.probabilities(padded), "compiled": lambda: compiled.probabilities(padded)}
    race("rmlvqa evaluation", size, ours, rivals, flops=sum(forward_flops(model, batch)))
