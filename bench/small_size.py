"""The `small` preset's model and training data at VQA-Med's size. The features are synthetic."""

from pathlib import Path

import numpy as np
import torch

from fastvqa.data.question import Question
from fastvqa.data.question_types import with_types
from fastvqa.data.questions import Questions
from fastvqa.data.regions import Regions
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.engine.batches import input_dtype
from fastvqa.engine.plugins import resolve
from fastvqa.engine.sampler import BatchSampler
from fastvqa.ingest.splits import read_questions
from fastvqa.methods.model import VQAModel
from fastvqa.models import Spec
from fastvqa.runs.inference import collator_for

from .paper_size import synthetic_texts

QUESTIONS = 12_792
PER_IMAGE = 4
CLASSES = 1549
REGIONS = 9
WIDTH = 1536
VQA_MED = Path(__file__).parents[2] / "shared/data/vqa-med-2019/traindf.csv"


def questions() -> tuple[str, Questions]:
    """Return the name of a source and its questions: VQA-Med's if they are there, or else synthetic ones."""
    if VQA_MED.exists():
        return "VQA-Med", read_questions([VQA_MED]).questions
    texts = enumerate(synthetic_texts()[:QUESTIONS])
    return "synthetic", Questions.of(
        [Question(row, str(row // PER_IMAGE), text, (str(row % CLASSES),), "") for row, text in texts]
    )


def build(asked: Questions, device: torch.device, dtype: torch.dtype) -> tuple[VQAModel, BatchSampler]:
    """Return a model of the `small` preset, and a sampler over the questions `asked` with random features."""
    settings = resolve({"preset": "small"}, len(asked))
    random = np.random.default_rng(0)
    keys = sorted({question.image for question in asked})
    images = [Regions(key, random.standard_normal((REGIONS, WIDTH), np.float32).astype(np.float16)) for key in keys]
    splits, openings = with_types({"train": asked})
    asked = splits["train"]
    vocabulary = Vocabulary.build(asked, openings, 1)
    model = VQAModel(Spec(settings, vocabulary.words, WIDTH), vocabulary.counts(asked)).to(device)
    store = FeatureStore.in_memory(images, "synthetic features")
    return model, BatchSampler(collator_for(model, vocabulary, asked, store, input_dtype(model, dtype)), settings)
