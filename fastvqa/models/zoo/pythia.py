"""Pythia (Jiang et al. 2018): UpDn with attention over the question's words as well."""

import torch
from torch import nn

import fastvqa_kernels as fk
from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.layers import (
    ATTENTION_DROPOUT,
    CLASSIFIER,
    WORD_OPTIONS,
    WeightNormLinear,
    WordVectors,
    recurrent_states,
)
from fastvqa.settings import Setting

_GLIMPSES = 2


class Pythia(Backbone):
    options = WORD_OPTIONS | {
        "attention_dropout": ATTENTION_DROPOUT,
        "classifier": CLASSIFIER,
        "joint_width": Setting(5000, "width at which question and image meet; 0 for --width", high=16_384, small=0),
    }
    defaults = {"classifier": {"paper": "linear"}, "attention_dropout": {"paper": 0.0}}
    needs_images = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width = spec.settings.width
        self.width = joint = spec.settings.joint_width or width
        self.question_width = _GLIMPSES * width
        self.embedding = WordVectors(spec)
        self.lstm = nn.LSTM(spec.settings.word_width, width, batch_first=True)
        self.glimpses = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, _GLIMPSES))
        self.key = WeightNormLinear(spec.region_width, joint)
        self.from_image = WeightNormLinear(spec.region_width, joint)
        self.query = WeightNormLinear(self.question_width, joint)
        self.from_question = WeightNormLinear(self.question_width, joint)
        self.attention = WeightNormLinear(joint, 1, bias=False)
        self.head = nn.Sequential()
        if spec.settings.classifier == "linear":
            # The published classifier adds the logits of two hidden layers, 5,000 and 300 wide: here, side by side.
            self.width = joint + joint * 300 // 5000
            self.head.extend([WeightNormLinear(joint, self.width), nn.ReLU()])

    def forward(self, batch: Batch) -> Encoding:
        states = recurrent_states(self.lstm, self.embedding(batch.words))  # padding comes last, so it changes no word
        weights = self.glimpses(states).masked_fill((batch.words == 0)[..., None], -torch.inf).softmax(1)
        question = (weights.transpose(1, 2) @ states).flatten(1)
        query = self.query(question).relu() * self.attention.weight
        dropout = self.spec.settings.attention_dropout if self.training else 0.0
        keys = self.key(batch.regions)
        seen = fk.region_attention(keys, batch.regions, query, batch.counts, batch.image, dropout=dropout)
        return Encoding(self.head(self.from_question(question).relu() * self.from_image(seen).relu()), question)
