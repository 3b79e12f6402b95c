"""The base classes of BLIP, SigLIP and Idefics3: pretrained models that read the images' pixels themselves.

A tower is a part of the pretrained model that gives one vector for each question, and whose outputs can be cached.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.models.base import Backbone, Spec
from fastvqa.models.layers import WeightNormLinear
from fastvqa.models.options import zoo_options
from fastvqa.models.standardise import Standardise, sample_batches
from fastvqa.models.zoo.output_cache import Tower
from fastvqa.models.zoo.pretrained import Pretrained
from fastvqa.utils import hub

# The number of questions from which the outputs' mean and deviation are measured. Without a cache, each is costly.
_CACHED_SAMPLE = 4096
_UNCACHED_SAMPLE = 256
_DROPOUT = 0.3


class VisionLanguage(Pretrained):
    """Standardises the towers' outputs. A subclass builds `standardise`, and the new layers of `--width` after it."""

    options = {"width": Backbone.options["width"]} | zoo_options("vision_tower")
    defaults = {"width": {"paper": 1024, "small": 256}}
    reads_pixels = True
    processor_class = "AutoImageProcessor"  # the class in transformers that loads the model's preprocessing
    standardise: Standardise

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = spec.settings.width
        self.processor = hub.load(self.processor_class, self.origin)
        self.dropout = nn.Dropout(_DROPOUT)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Return the images [U, 3, H, W] as the model's own processor prepares them."""
        return self.processor(list(images), return_tensors="pt")["pixel_values"]

    @torch.no_grad()
    def fit_inputs(self, collator: Collator) -> None:
        """Measure the mean and the deviation of the towers' outputs on a sample of the training questions."""
        self.model.eval()
        sample_size = _CACHED_SAMPLE if self.is_cached else _UNCACHED_SAMPLE
        self.standardise.fit(self.tower_outputs(batch) for batch in sample_batches(collator, sample_size))
        self.model.train()

    def standardised_outputs(self, batch: Batch) -> Tensor:
        """Return the input of the new layers: the towers' outputs, standardised and with dropout."""
        return self.dropout(self.standardise(self.tower_outputs(batch)))

    def save(self, folder: Path) -> None:
        """Write the configuration, the tokenizer and the processor."""
        super().save(folder)
        self.processor.save_pretrained(folder)


class Generative(VisionLanguage):
    """A model that was trained to write its answers, used as an encoder. A subclass defines `answer_state`."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        state_width = self.config.text_config.hidden_size
        self.standardise = Standardise(state_width)
        self.from_state = WeightNormLinear(state_width, self.width)

    def towers(self) -> list[Tower]:
        """Return the whole pretrained model as one tower."""
        return [Tower(self.answer_state)]

    def answer_state(self, batch: Batch) -> Tensor:
        """Return the last hidden state [B, D] from which the model would predict its answer's first token."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        """Project the standardised `answer_state` to [B, width]."""
        return self.from_state(self.standardised_outputs(batch))
