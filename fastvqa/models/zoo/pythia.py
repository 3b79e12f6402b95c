"""Pythia (Jiang et al. 2018): UpDn with attention over the question's words as well as over the image's regions."""

import torch
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.layers import WeightNormLinear
from fastvqa.models.options import ATTENTION_DROPOUT, WORD_OPTIONS, zoo_options
from fastvqa.models.words import WordVectors, recurrent_states

_GLIMPSES = 2  # attention maps over the words, each of which gives one weighted mean


class Pythia(Backbone):
    """The Pythia network, whose LSTM has `--width` units."""

    options = WORD_OPTIONS | {"attention_dropout": ATTENTION_DROPOUT} | zoo_options("classifier", "joint_width")
    defaults = {"classifier": {"paper": "linear"}, "attention_dropout": {"paper": 0.0}}
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width = spec.settings.width
        joint_width = spec.settings.joint_width or width
        self.width = joint_width
        self.question_width = _GLIMPSES * width
        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, width, batch_first=True)
        self.glimpses = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, _GLIMPSES))
        self.key = WeightNormLinear(spec.region_width, joint_width)
        self.from_image = WeightNormLinear(spec.region_width, joint_width)
        self.query = WeightNormLinear(self.question_width, joint_width)
        self.from_question = WeightNormLinear(self.question_width, joint_width)
        self.attention = WeightNormLinear(joint_width, 1, bias=False)
        self.head = nn.Sequential()
        if spec.settings.classifier == "linear":
            # The published classifier adds the logits of two hidden layers, 5,000 and 300 wide.
            # That equals one linear layer on the two side by side, so they are built as one, in the same proportion.
            self.width = joint_width + joint_width * 300 // 5000
            self.head.extend([WeightNormLinear(joint_width, self.width), nn.ReLU()])

    def forward(self, batch: Batch) -> Encoding:
        """Encode the question, attend to the image's regions, and multiply the two."""
        question = self._encode_question(batch.words)
        # A region's score is w·(k ⊙ q) = k·(q ⊙ w), so the score's weight w goes into the query.
        query = self.query(question).relu() * self.attention.weight
        dropout = self.spec.settings.attention_dropout if self.training else 0.0
        keys = self.key(batch.regions)
        attended = fk.region_attention(keys, batch.regions, query, batch.counts, batch.image, dropout=dropout)
        joint = self.from_question(question).relu() * self.from_image(attended).relu()
        return Encoding(self.head(joint), question)

    def _encode_question(self, words: Tensor) -> Tensor:
        """Return the glimpses' weighted means of the LSTM's states side by side, as [B, question_width]."""
        states = recurrent_states(self.lstm, self.embedding(words))  # padding comes last, so it changes no word
        is_padding = (words == 0)[..., None]
        weights = self.glimpses(states).masked_fill(is_padding, -torch.inf).softmax(1)  # [B, T, glimpses]
        return (weights.transpose(1, 2) @ states).flatten(1)
