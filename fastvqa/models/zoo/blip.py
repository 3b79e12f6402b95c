"""BLIP (Li et al. 2022) for question answering, from transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.zoo.vision_language import Generative


class Blip(Generative):
    """An image encoder, a question encoder that attends to the patches, and a decoder that attends to the question."""

    model_class = "BlipForQuestionAnswering"

    def used_part(self, model: Any) -> Any:
        """Keep the two encoders and the decoder, without the decoder's layer that predicts tokens."""
        return nn.ModuleDict(
            {"vision_model": model.vision_model, "text_encoder": model.text_encoder, "decoder": model.text_decoder.bert}
        )

    def answer_state(self, batch: Batch) -> Tensor:
        """Return the decoder's last hidden state [B, D] at the token that starts an answer."""
        text = self.text_inputs(batch)
        patches = self.model.vision_model(pixel_values=batch.regions).last_hidden_state
        encoded = self.model.text_encoder(**text, encoder_hidden_states=patches.index_select(0, batch.image))
        start_tokens = torch.full_like(batch.words[:, :1], self.config.text_config.bos_token_id)

        # The decoder ignores its mask over the question, so the questions of each length go through it unpadded.
        lengths = text["attention_mask"].sum(1)
        states = []
        for length in lengths.unique().tolist():
            questions = encoded.last_hidden_state[lengths == length, :length]
            decoded = self.model.decoder(start_tokens[: len(questions)], encoder_hidden_states=questions)
            states.append(decoded.last_hidden_state[:, 0])
        sorted_by_length = torch.cat(states)
        batch_order = lengths.argsort(stable=True).argsort()  # the inverse of that sorting
        return sorted_by_length[batch_order]
