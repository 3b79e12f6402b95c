"""Idefics3 and SmolVLM, from transformers: chat models in which an image's patches take the place of tokens."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec
from fastvqa.models.zoo.vision_language import Generative

_QUESTION_PLACEHOLDER = "\0"  # which no chat template holds


class Idefics3(Generative):
    """Puts each question into the model's own chat prompt, after its image, which is given whole and not in tiles.

    Attributes:
        prompt_prefix: The prompt's token ids before the question, among which are placeholders for the patches.
            They are added when the model runs.
        prompt_suffix: Its ids after the question, up to the start of the reply. They are part of `Batch.words`.
    """

    processor_class = "AutoProcessor"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.processor.image_processor.do_image_splitting = False
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION_PLACEHOLDER}]}
        prompt = self.processor.apply_chat_template([turn], add_generation_prompt=True)
        before, after = prompt.split(_QUESTION_PLACEHOLDER)
        any_image = Image.new("RGB", (64, 64))  # without tiles, every image has the same number of placeholders
        self.prompt_prefix = self.processor(text=before, images=[any_image])["input_ids"][0]
        self.prompt_suffix = self.tokenizer(after, add_special_tokens=False)["input_ids"]

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Return the images [U, 3, H, W] as the model's own processor prepares them."""
        one_for_each_prompt = [[image] for image in images]
        return self.processor.image_processor(one_for_each_prompt, return_tensors="pt")["pixel_values"][:, 0]

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        """Return each question's ids followed by `prompt_suffix`, at most `limit` in all."""
        tokenised = self.tokenizer(
            texts,
            add_special_tokens=False,
            split_special_tokens=True,  # so that "<image>" in a question stays text
            truncation=True,
            max_length=max(limit - len(self.prompt_suffix), 1),
        )
        return [(ids + self.prompt_suffix)[:limit] for ids in tokenised["input_ids"]]

    def answer_state(self, batch: Batch) -> Tensor:
        """Return the language model's last hidden state [B, D] at the end of each prompt."""
        model = self.model
        question_ids = self.text_inputs(batch)["input_ids"]
        prefix_ids = question_ids.new_tensor(self.prompt_prefix).expand(question_ids.shape[0], -1)
        ids = torch.cat([prefix_ids, question_ids], 1)

        patches = model.connector(model.vision_model(pixel_values=batch.regions).last_hidden_state)
        embeddings = model.text_model.get_input_embeddings()(ids)
        placeholders = [place for place, token in enumerate(self.prompt_prefix) if token == self.config.image_token_id]
        patches = patches.index_select(0, batch.image).to(embeddings.dtype)
        embeddings = embeddings.index_copy(1, ids.new_tensor(placeholders), patches)

        # Attention is causal and the padding comes last, so it needs no mask.
        states = model.text_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        last_token = len(self.prompt_prefix) + (batch.words > 0).sum(1) - 1
        questions = torch.arange(last_token.shape[0], device=last_token.device)
        return states[questions, last_token]
