"""UpDn, the default backbone: bottom-up and top-down attention (Anderson et al. 2018).

A GRU encodes the question, the question attends to its image's regions, and the two are then joined. The `paper`
preset builds the published network. The `small` preset, for small data sets, changes the defaults below. With a
`--text-encoder`, the trained network reads a new wording through a frozen sentence model (`fastvqa.models.readout`).

In shapes, a batch has B questions about U distinct images, each with up to K regions of width D.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.questions import Questions
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import Dropout, WeightNormLinear, film
from fastvqa.models.options import ATTENTION_DROPOUT, WORD_OPTIONS
from fastvqa.models.readout import SentenceReadout
from fastvqa.models.standardise import Standardise, sample_batches
from fastvqa.models.text_encoder import DEFAULT_TEXT_ENCODER, NO_TEXT_ENCODER, TextEncoder, open_text_encoder
from fastvqa.models.words import QuestionGRU, WordBag
from fastvqa.settings import DefaultContext, Setting
from fastvqa.utils.errors import InputError
from fastvqa.utils.streams import on_parallel_streams

_STANDARDISING_SAMPLE = 4096  # questions whose images give the features' mean and deviation
# The deviation of random word vectors under --word-bag: small enough that training outweighs where they started.
_WORD_SCALE = 0.3
_VALUE_WIDTH_STEP = 128  # an attention kernel is built for each width of the values, so new widths are rounded up

# The `small` preset trains on about this many questions in all, within limits on the epochs.
_SMALL_TOTAL_SAMPLES = 150_000
_SMALL_MIN_EPOCHS = 10
_SMALL_MAX_EPOCHS = 30
_LARGE_BATCH_FROM = 1500  # training questions; with fewer, a large batch would leave too few steps
# With fewer training questions, FiLM memorises each image's answers whatever is asked, and the GRU each wording.
_FEW_QUESTIONS = 5000


def _with_few_questions(value: Any) -> Callable[[DefaultContext], Any]:
    """Return a default that applies only under the `small` preset, and only to few training questions."""

    def default(context: DefaultContext) -> dict[str, Any] | None:
        return {"small": value} if context.training_questions < _FEW_QUESTIONS else None

    return default


def _default_batch_size(context: DefaultContext) -> dict[str, int] | None:
    if context.training_questions >= _LARGE_BATCH_FROM:
        return {"small": 128}
    return None


def _default_epochs(context: DefaultContext) -> dict[str, int]:
    epochs = round(_SMALL_TOTAL_SAMPLES / max(context.training_questions, 1))
    return {"small": min(max(epochs, _SMALL_MIN_EPOCHS), _SMALL_MAX_EPOCHS)}


def _default_text_encoder(context: DefaultContext) -> dict[str, str] | None:
    """Download a text encoder only for those who have downloaded an image encoder, and not for a user's subclass."""
    is_updn_itself = context.choices.get("backbone", "updn") == "updn"
    return {"small": DEFAULT_TEXT_ENCODER} if is_updn_itself and context.has_hub_encoder else None


class UpDn(Backbone):
    """The UpDn network. On data without images it is only the question's encoder and one hidden layer.

    Attributes:
        text_encoder: The frozen sentence model, or None.
        sentence_readout: What turns its vectors into encodings of the question, or None. It has no part in training.
    """

    options = WORD_OPTIONS | {
        "attention_dropout": ATTENTION_DROPOUT,
        "gru_width": Setting(0, "width of the GRU, if less than --width; 0 for no less", small=128),
        "attention_width": Setting(0, "width of the attention, if less than --width; 0 for no less", small=64),
        "standardise": Setting(False, "give each channel of the features mean 0 and variance 1", small=True),
        "word_bag": Setting(False, "add a bag of the question's words to the GRU's state"),
        "text_encoder": Setting(
            NO_TEXT_ENCODER,
            "a frozen sentence model, by name or folder, that reads wordings which training lacked, or none; under "
            f"small it is {DEFAULT_TEXT_ENCODER} if the images' encoder came from the hub",
        ),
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
    # Chosen on val; docs/benchmarks/accuracy.md has the trials.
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
        "batch_size": _default_batch_size,
        "epochs": _default_epochs,
        "text_encoder": _default_text_encoder,
    }
    has_attention = True
    capturable = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        settings = spec.settings
        width = settings.width
        self.width = width
        self.question_width = min(settings.gru_width or width, width)
        self.attention_dropout = settings.attention_dropout
        self.has_images = spec.region_width > 0

        self.question = QuestionGRU(spec, self.question_width)
        self.bag = WordBag(self.vocabulary_size, self.question_width, _WORD_SCALE) if settings.word_bag else None
        if settings.word_bag and not settings.word_vectors:
            self.question.embedding.weight.data *= _WORD_SCALE
        self.question_dropout = Dropout(settings.question_dropout)
        self.from_question = WeightNormLinear(self.question_width, width)
        self.text_encoder = self._open_text_encoder()
        self.sentence_readout = None
        if self.text_encoder:
            self.sentence_readout = SentenceReadout(spec.words, self.text_encoder.width, self.question_width)
        if not self.has_images:
            return

        attention_width = min(settings.attention_width or width, width)
        self.standardise = Standardise(spec.region_width) if settings.standardise else nn.Identity()
        self.key = WeightNormLinear(spec.region_width, attention_width)
        self.query = WeightNormLinear(self.question_width, attention_width)
        self.attention = WeightNormLinear(attention_width, 1, bias=False)  # a bias would cancel in the softmax
        self.feature_dropout = Dropout(settings.feature_dropout)
        self.from_image = WeightNormLinear(spec.region_width, width)
        # Under --joint film or gated, the scale that the question gives to each unit of the image.
        self.gate = WeightNormLinear(self.question_width, width) if settings.joint != "product" else None

    def _open_text_encoder(self) -> TextEncoder | None:
        settings = self.spec.settings
        if settings.text_encoder.lower() == NO_TEXT_ENCODER:
            return None
        if type(self).tokenise is not Backbone.tokenise:
            raise InputError(f"--text-encoder cannot go with {settings.backbone}, which has a tokenizer of its own")
        return open_text_encoder(settings.text_encoder, self.spec.saved)

    def save(self, folder: Path) -> None:
        """Write any text encoder, so that the run needs no hub."""
        if self.text_encoder:
            self.text_encoder.save(folder)

    def sentence_vectors(self, questions: Questions) -> Tensor | None:
        """Return the text encoder's vectors [N, width], in float32 on the CPU, or None if there is no such encoder."""
        return self.text_encoder(questions) if self.text_encoder else None

    def precompute(self, collator: Collator, lasting: bool) -> Collator:
        """Once the read-out is fitted, give the collator the sentence vectors of the questions whose wording is new."""
        if self.text_encoder is None or self.sentence_readout is None or not self.sentence_readout.is_fitted:
            return collator
        is_new = self.sentence_readout.is_new(torch.from_numpy(collator.words).to(collator.device)).cpu()
        if is_new.any():
            collator.sentences = torch.zeros(len(is_new), self.text_encoder.width)
            collator.sentences[is_new] = self.text_encoder(collator.questions[is_new.numpy()])
        return collator

    def fit_inputs(self, collator: Collator) -> None:
        """Under `--standardise`, measure the features' mean and deviation on a sample of the training images."""
        if self.has_images and isinstance(self.standardise, Standardise):
            batches = sample_batches(collator, _STANDARDISING_SAMPLE)
            self.standardise.fit(batch.regions[region_mask(batch)] for batch in batches)

    def forward(self, batch: Batch) -> Encoding:
        """Encode the question, attend to the image, and join the two as `--joint` says."""
        if not self.has_images:
            question = self._encode_question(batch)
            return Encoding(self.from_question(question).relu(), question)

        if fk.backend_for(batch.regions) == "cpu":
            question, attended = self._encode_and_attend_on_cpu(batch)
        else:
            question, attended = self._encode_and_attend(batch)
        text = self.from_question(question)
        image = self.from_image(self.feature_dropout(attended))
        if self.gate is None:
            joint = text.relu() * image.relu()
        elif self.spec.settings.joint == "gated":
            joint = torch.addcmul(text, image, self.gate(question)).relu()
        else:
            joint = film(image, scale=self.gate(question), shift=text)
        return Encoding(joint, question)

    def question_key(self, encoding: Encoding) -> Tensor:
        """Return the gate's output if there is a gate, since it keeps only what the question asks of the image."""
        question = super().question_key(encoding)
        return question if self.gate is None else self.gate(question)

    def region_weights(self, batch: Batch) -> Tensor:
        """Return each question's attention [B, K] over its image's regions."""
        keys = self.key(self.standardise(batch.regions))
        count = keys.shape[1]
        # The fused operator returns only a weighted sum of values. With one-hot values, that sum is the weights.
        value_width = math.ceil(count / _VALUE_WIDTH_STEP) * _VALUE_WIDTH_STEP
        one_hot = torch.eye(count, value_width, dtype=keys.dtype, device=keys.device).expand(len(keys), -1, -1)
        return self._attend(keys, one_hot, self._encode_question(batch), batch)[:, :count]

    def encode_words(self, words: Tensor) -> Tensor:
        """Return the encoding [B, question_width] that the network itself gives to token ids [B, T]."""
        state = self.question(words)
        if self.bag is not None:
            state = state + self.bag(words)
        return state

    def _encode_question(self, batch: Batch) -> Tensor:
        state = self.encode_words(batch.words)
        if self.sentence_readout is not None and batch.sentence.shape[1]:
            state = self.sentence_readout(state, batch.words, batch.sentence)
        return self.question_dropout(state)

    def _encode_and_attend(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the question's encoding [B, question_width], and the features [B, D] that it attends to."""
        regions = self.standardise(batch.regions)
        # The GRU is a chain of small launches, which leaves a GPU room to compute the keys, once for each image.
        question, keys = on_parallel_streams(partial(self._encode_question, batch), partial(self.key, regions))
        return question, self._attend(keys, regions, question, batch)

    def _encode_and_attend_on_cpu(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the same as `_encode_and_attend`, through an operator that also standardises and computes the keys.

        The question comes first, so the operator can skip the keys' units that the query's ReLU has zeroed.
        """
        question = self._encode_question(batch)
        attended = fk.projected_attention(
            batch.regions,
            self.key.weight,
            self.key.bias,
            self.query(question),
            self.attention.weight.view(-1),
            batch.counts,
            batch.image,
            scale=getattr(self.standardise, "scale", None),
            shift=getattr(self.standardise, "shift", None),
            dropout=self.attention_dropout if self.training else 0.0,
        )
        return question, attended

    def _attend(self, keys: Tensor, values: Tensor, question: Tensor, batch: Batch) -> Tensor:
        """Return each question's weighted sum of its image's `values`. The operator applies the keys' ReLU."""
        # A region's score is w·(k ⊙ q) = k·(q ⊙ w), so the [B, K, width] product is never built.
        query = self.query(question).relu() * self.attention.weight
        dropout = self.attention_dropout if self.training else 0.0
        return fk.region_attention(keys, values, query, batch.counts, batch.image, dropout=dropout)
