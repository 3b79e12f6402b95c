"""A model and its training data at the papers' size. The features and the answers are synthetic."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastvqa.data.collator import Collator
from fastvqa.data.feature_readers import ResidentFeatures
from fastvqa.data.image_index import Entry
from fastvqa.data.question import Question, words_of
from fastvqa.data.questions import Questions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.plugins import resolve
from fastvqa.engine.sampler import BatchSampler
from fastvqa.ingest.splits import read_questions
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec

REGIONS = 36
WIDTH = 2048
CLASSES = 2274
TYPES = 65
PER_IMAGE = 5
SAMPLE = Path(__file__).parents[2] / "shared/data/vqa-v2-sample/vqa_questions_train.gzip"


@cache
def synthetic_texts() -> list[str]:
    """Return questions that are as long as VQA v2's on average, with words from a Zipf law."""
    random = np.random.RandomState(0)
    lengths = np.r_[14, 3 + random.poisson(3.2, 47_999)]
    words = np.split(random.zipf(1.3, lengths.sum()) % 8000, lengths.cumsum()[:-1])
    return [" ".join(f"w{word}" for word in question) for question in words]


@cache
def question_texts() -> tuple[str, list[str]]:
    """Return the name of a source and its questions: VQA v2's if the sample is there, or else synthetic ones."""
    if not SAMPLE.exists():
        return "synthetic", synthetic_texts()
    return "VQA v2", np.random.RandomState(0).permutation([q.text for q in read_questions([SAMPLE])[0]]).tolist()


def build(
    texts: list[str], questions: int, device: torch.device, dtype: torch.dtype, **given: Any
) -> tuple[VQAModel, BatchSampler]:
    """Return a model with the settings `given`, and a sampler over the first `questions` of `texts`.

    Under shuffled batches each question has its own image, as nearly all have in a batch of VQA v2.
    """
    settings = resolve({"preset": "paper", "epochs": 1} | given, 0)
    random = np.random.RandomState(0)
    per_image = PER_IMAGE if settings.batches == "grouped" else 1
    answers = [str(answer) for answer in range(CLASSES)]
    types = [str(kind) for kind in range(TYPES)]
    vocabulary = Vocabulary(sorted({word for text in texts for word in words_of(text)}), answers, types, [], False)
    asked = Questions.of(
        [
            Question(row, str(row // per_image), texts[row], tuple(map(str, labels)), types[row % TYPES])
            for row, labels in enumerate(random.randint(CLASSES, size=(questions, 3)))
        ]
    )
    images = np.arange(math.ceil(questions / per_image))
    store = FeatureStore([Entry(str(image), REGIONS, WIDTH, None, None, 0) for image in images])
    stored = torch.float16 if dtype == torch.float32 else dtype  # as training keeps them
    regions = torch.randn(len(images), REGIONS, WIDTH, device=device, dtype=stored).relu_()
    counts = (torch.rand(TYPES + 1, CLASSES) < 0.005) * 1000.0
    model = VQAModel(Spec(settings, vocabulary.words, WIDTH), counts).to(device)
    reader = ResidentFeatures(regions, images, store.counts)
    tokenise = model.backbone.tokenise_questions
    return model, BatchSampler(Collator(asked, vocabulary, tokenise, store, reader, device), settings)
