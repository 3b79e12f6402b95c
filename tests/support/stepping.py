"""A model and its sampler on synthetic questions in memory, for tests that take steps themselves."""

import numpy as np
import torch

import fastvqa_kernels as fk
from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import feature_reader
from fastvqa.data.question import Question
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.plugins import resolve
from fastvqa.engine.sampler import BatchSampler
from fastvqa.engine.step_choice import fastest_step
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from tests.kernels.dry_run import dry_run

SMALL = {"preset": "paper", "width": 24, "word_width": 8, "batch_size": 12, "epochs": 2, "min_answer_count": 1}


def build(resident=True, steady=False, dtype=torch.float32, questions=29, **given):
    """With `steady` there is no dropout and no noise. The last batch of an epoch is short."""
    random, device = np.random.RandomState(0), torch.device("cpu")
    images = [Regions(str(image), random.randn(random.randint(1, 8), 10)) for image in range(9)]
    asked = Questions.of(
        [
            Question(
                number,
                str(random.randint(9)),
                " ".join(random.choice(list("abcde"), random.randint(1, 5))),
                tuple(random.choice(list("pqrstuv"), random.randint(1, 3))),
                f"type {random.randint(3)}",
            )
            for number in range(questions)
        ]
    )
    settings = resolve(SMALL | given, 0)
    if steady:
        settings = settings.replace(**{name: 0.0 for name in vars(settings) if name.endswith(("dropout", "noise_std"))})
    store, vocabulary = FeatureStore.in_memory(images, "test"), Vocabulary.build(asked, [], 1)
    model = VQAModel(Spec(settings, vocabulary.words, 10), vocabulary.counts(asked))
    reader = feature_reader(store, None, device, store.rows if resident else (), dtype)
    collator = Collator(asked, vocabulary, model.backbone.tokenise_questions, store, reader, device)
    return model, BatchSampler(collator, settings)


def train(step, epochs=1):
    """Each step's loss."""
    sampler, totals = step.batches.sampler, [0.0]
    for epoch in range(epochs):
        batches = sampler.epoch(epoch)
        step.batches.queue(batches)
        for indices in batches:
            step(indices, len(totals) - 1)
            totals.append(step.optimiser.counters["loss_sum"].item())
    return np.diff(totals)


def traced_step(model, sampler, dtype, capability=90):
    """What the second of an epoch's steps does on a GPU, which is what a graph holds."""
    first, second, *_ = batches = sampler.epoch(0)
    with dry_run(capability):
        step = fastest_step(model, sampler, dtype, compiled=None)
        step.batches.queue(batches)
        step(first, 0)
    with dry_run(capability) as trace:
        step(second, 1)
    return trace


@torch.no_grad()
def traced_evaluation(model, sampler, sizes, ranks=(), capability=90):
    """What a GPU does to answer batches of these sizes, and then the last one with heads of each of these ranks."""
    model.eval()
    heads = model.heads()
    with dry_run(capability) as trace:
        for size in sizes:
            features = model.encode(sampler.collator.batch(np.arange(size)))
            model.log_probabilities(features)
        for rank in ranks:
            model.install([fk.LowRankHead(*head.weight.shape[::-1], rank) for head in heads])
            model.log_probabilities(features)
    model.install(heads)
    model.train()
    return trace
