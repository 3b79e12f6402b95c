"""UpDn: bottom-up and top-down attention (Anderson et al. 2018)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import ATTENTION_DROPOUT, WORD_OPTIONS, Dropout, QuestionGRU, WeightNormLinear, WordBag, film
from fastvqa.models.standardise import Standardise, sample_batches
from fastvqa.settings import DefaultContext, Setting
from fastvqa.utils.streams import on_parallel_streams

_SAMPLED = 4096  # questions whose pictures give the features' mean and deviation
_SAMPLES_SEEN = 150_000  # in a run of the small preset, within its limits on the epochs
_LARGE_BATCH_FROM = 1500  # training questions; fewer would leave too few steps
_FEW_QUESTIONS = 5000  # with fewer, FiLM learns each picture's answers whatever is asked, and the GRU each wording
_WORD_SCALE = 0.3  # of random word vectors beside a bag; small enough that training outweighs where they started


def _with_few_questions(value: Any) -> Callable[[DefaultContext], Any]:
    return lambda context: {"small": value} if context.training_questions < _FEW_QUESTIONS else None


def _epochs(context: DefaultContext) -> dict[str, int]:
    return {"small": min(max(round(_SAMPLES_SEEN / max(context.training_questions, 1)), 10), 30)}


class UpDn(Backbone):
    options = WORD_OPTIONS | {
        "attention_dropout": ATTENTION_DROPOUT,
        "gru_width": Setting(0, "width of the GRU, if less than --width; 0 for no less", small=128),
        "attention_width": Setting(0, "width of the attention, if less than --width; 0 for no less", small=64),
        "standardise": Setting(False, "give each channel of the features mean 0 and variance 1", small=True),
        "word_bag": Setting(False, "add a bag of the question's words to the GRU's state"),
        "question_dropout": Setting(0.0, "dropout on the question's encoding", high=0.99),
        "feature_dropout": Setting(0.0, "dropout on the attended features", high=0.99, small=0.3),
        "joint": Setting(
            "product",
            "the paper's product of question and image; film, where the question scales and shifts the image; or "
            "gated, which is film with a scale that starts near 0 instead of 1",
            choices=("product", "film", "gated"),
            small="film",
        ),
    }
    # Chosen on val; docs/results.md has the trials.
    defaults = {
        "width": {"small": 512},
        "classifier": {"small": "shallow"},
        "bias_classifier": {"small": "shallow"},
        "classifier_dropout": {"small": 0.3},
        "optimiser": {"small": "adamw"},
        "weight_decay": {"small": 0.1},
        "warmup": {"small": 0.1},
        "schedule": {"small": "linear"},
        "joint": _with_few_questions("gated"),
        "word_bag": _with_few_questions(True),
        "question_dropout": _with_few_questions(0.3),
        "batch_size": lambda context: {"small": 128} if context.training_questions >= _LARGE_BATCH_FROM else None,
        "epochs": _epochs,
    }
    has_attention = True
    capturable = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        settings = spec.settings
        self.width = width = settings.width
        self.question_width = min(settings.gru_width or width, width)
        attention_width = min(settings.attention_width or width, width)
        self.dropout = settings.attention_dropout
        self.question = QuestionGRU(spec, self.question_width)
        self.bag = WordBag(self.vocabulary_size, self.question_width, _WORD_SCALE) if settings.word_bag else None
        if settings.word_bag and not settings.word_vectors:
            self.question.embedding.weight.data *= _WORD_SCALE
        self.question_dropout = Dropout(settings.question_dropout)
        self.from_question = WeightNormLinear(self.question_width, width)
        self.sees = spec.region_width > 0
        if self.sees:
            self.standardise = Standardise(spec.region_width) if settings.standardise else nn.Identity()
            self.key = WeightNormLinear(spec.region_width, attention_width)
            self.query = WeightNormLinear(self.question_width, attention_width)
            self.attention = WeightNormLinear(attention_width, 1, bias=False)  # a bias would cancel in the softmax
            self.feature_dropout = Dropout(settings.feature_dropout)
            self.from_image = WeightNormLinear(spec.region_width, width)
            self.gate = WeightNormLinear(self.question_width, width) if settings.joint != "product" else None

    def fit_inputs(self, collator: Collator) -> None:
        if self.sees and isinstance(self.standardise, Standardise):
            self.standardise.fit(batch.regions[region_mask(batch)] for batch in sample_batches(collator, _SAMPLED))

    def forward(self, batch: Batch) -> Encoding:
        if not self.sees:
            question = self._encode(batch.words)
            return Encoding(self.from_question(question).relu(), question)
        question, attended = self._look_fused(batch) if fk.backend_for(batch.regions) == "cpu" else self._look(batch)
        x, image = self.from_question(question), self.from_image(self.feature_dropout(attended))
        if self.gate is None:
            return Encoding(x.relu() * image.relu(), question)
        if self.spec.settings.joint == "gated":
            return Encoding(torch.addcmul(x, image, self.gate(question)).relu(), question)
        return Encoding(film(image, self.gate(question), x), question)

    def question_key(self, encoding: Encoding) -> Tensor:
        """The gate keeps of a question only what it wants from the picture."""
        question = super().question_key(encoding)
        return question if self.gate is None else self.gate(question)

    def region_weights(self, batch: Batch) -> Tensor:
        keys = self.key(self.standardise(batch.regions))
        count = keys.shape[1]
        # A kernel is built for each width of the values, so theirs is rounded up.
        one_hot = torch.eye(count, -(-count // 128) * 128, dtype=keys.dtype, device=keys.device)
        return self._attend(keys, one_hot.expand(len(keys), -1, -1), self._encode(batch.words), batch)[:, :count]

    def _encode(self, words: Tensor) -> Tensor:
        state = self.question(words)
        return self.question_dropout(state + self.bag(words) if self.bag else state)

    def _look(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The question's encoding, and the features that it attends to."""
        # The GRU is a chain of small launches, which leaves a GPU room for the keys. They are made once for each image.
        regions = self.standardise(batch.regions)
        question, keys = on_parallel_streams(partial(self._encode, batch.words), partial(self.key, regions))
        return question, self._attend(keys, regions, question, batch)

    def _look_fused(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The same on a CPU, where the question comes first and says which keys are needed."""
        question = self._encode(batch.words)
        return question, fk.projected_attention(
            batch.regions,
            self.key.weight,
            self.key.bias,
            self.query(question),
            self.attention.weight.view(-1),
            batch.counts,
            batch.image,
            scale=getattr(self.standardise, "scale", None),
            shift=getattr(self.standardise, "shift", None),
            dropout=self.dropout if self.training else 0.0,
        )

    def _attend(self, keys: Tensor, values: Tensor, question: Tensor, batch: Batch) -> Tensor:
        # w·(k ⊙ q) = k·(q ⊙ w), so the [B, K, width] product is never built.
        query = self.query(question).relu() * self.attention.weight
        dropout = self.dropout if self.training else 0.0
        return fk.region_attention(keys, values, query, batch.counts, batch.image, dropout=dropout)
