"""Any text encoder from transformers, such as BERT, in the place of MCAN's LSTM."""

from typing import Any

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.options import zoo_options
from fastvqa.models.words import mean_over_words
from fastvqa.models.zoo.mcan import CoAttention
from fastvqa.models.zoo.pretrained import Pretrained


class TextWithMCAN(Pretrained):
    """A pretrained text encoder, whose token states new co-attention layers fuse with the image's regions."""

    # `--width` is that of the new layers. They read the state of every token, so there is no one vector to cache.
    options = {"width": Backbone.options["width"], **zoo_options("layers", "vision_tower"), "cache_outputs": None}
    needs_images = True
    unused = ("pooler",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.question_width = self.model.config.hidden_size
        self.fusion = CoAttention(spec, text_width=self.question_width)
        self.width = self.fusion.width

    def used_part(self, model: Any) -> Any:
        """Return the text encoder of a model that has more than that, such as CLIP or T5."""
        if hasattr(model, "text_model"):
            return model.text_model
        if model.config.is_encoder_decoder:
            return model.get_encoder()
        return model

    def forward(self, batch: Batch) -> Encoding:
        """Return the fused vector, and the mean of the token states as the question's own encoding."""
        states = self.model(**self.text_inputs(batch)).last_hidden_state
        return Encoding(self.fusion(states, batch), mean_over_words(states, batch.words))
