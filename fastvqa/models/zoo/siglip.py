"""SigLIP (Zhai et al. 2023) and SigLIP 2, from transformers: a text encoder and an image encoder that run apart."""

from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Encoding, Spec
from fastvqa.models.layers import WeightNormLinear, film
from fastvqa.models.options import zoo_options
from fastvqa.models.standardise import Standardise
from fastvqa.models.zoo.output_cache import Tower
from fastvqa.models.zoo.vision_language import VisionLanguage


def _store_tokens_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """Return the pooling head's input [B, T, D] with the same values, but laid out in memory as [T, B, D].

    `nn.MultiheadAttention` transposes its input in that way. Unless the result is contiguous, it reads a frozen weight
    once for each token, which is slow.
    """
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class Siglip(VisionLanguage):
    """Encodes the question and the image separately. They meet in new layers, where the one modulates the other."""

    options = zoo_options("lower_case")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.model.vision_model.head.register_forward_pre_hook(_store_tokens_first)
        self.question_width = self.config.text_config.projection_size
        image_width = 2 * self.config.vision_config.hidden_size  # `image_vector` joins two vectors
        self.standardise = Standardise(self.question_width + image_width)
        self.gate = WeightNormLinear(self.question_width, self.width)
        self.from_question = WeightNormLinear(self.question_width, self.width)
        self.from_image = WeightNormLinear(image_width, self.width)

    def used_part(self, model: Any) -> Any:
        """Keep the two encoders, without the scale and the bias of the contrastive loss."""
        return nn.ModuleDict({"text_model": model.text_model, "vision_model": model.vision_model})

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        """Tokenise the texts in lower case. SigLIP 2 was trained on that, but its tokenizer does not see to it."""
        if self.spec.settings.lower_case:
            texts = [text.lower() for text in texts]
        return super().token_ids(texts, limit)

    def towers(self) -> list[Tower]:
        """Return the two encoders, so that a frozen model runs once for each wording and once for each image."""
        return [Tower(self.text_vector, reads_image=False), Tower(self.image_vector, reads_words=False)]

    def text_vector(self, batch: Batch) -> Tensor:
        """Return the text encoder's output [B, question_width].

        SigLIP pools the last position, and was trained on text that is padded to its full length, with no mask.
        """
        ids = self.text_inputs(batch)["input_ids"]
        full_length = self.config.text_config.max_position_embeddings
        padded = nn.functional.pad(ids, (0, full_length - ids.shape[1]), value=self.tokenizer.pad_token_id)
        return self.model.text_model(input_ids=padded).pooler_output

    def image_vector(self, batch: Batch) -> Tensor:
        """Return, for each question, the image encoder's pooled output beside the mean of its patches."""
        output = self.model.vision_model(pixel_values=batch.regions)
        vectors = torch.cat([output.pooler_output, output.last_hidden_state.mean(1)], 1)
        return vectors.index_select(0, batch.image)

    def forward(self, batch: Batch) -> Encoding:
        """Scale and shift the image's vector by the question's (FiLM)."""
        question, image = self.standardised_outputs(batch).tensor_split([self.question_width], 1)
        joint = film(self.from_image(image), scale=self.gate(question), shift=self.from_question(question))
        return Encoding(joint, question)
