"""Pretrained models that see the pictures themselves: BLIP, SigLIP, and SmolVLM with the rest of Idefics3's kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.models.base import Backbone, Encoding, Spec
from fastvqa.models.layers import WeightNormLinear, film
from fastvqa.models.standardise import Standardise, sample_batches
from fastvqa.models.zoo.output_cache import Tower
from fastvqa.models.zoo.pretrained import VISION_TOWER, Pretrained
from fastvqa.settings import Setting
from fastvqa.utils import hub

_SAMPLED_CACHED, _SAMPLED_COMPUTED = 4096, 256  # questions from which the outputs' mean and deviation are taken
_DROPOUT = 0.3


class VisionLanguage(Pretrained):
    """The towers' outputs are standardised, and new layers of `--width` follow."""

    options = {"width": Backbone.options["width"], "vision_tower": VISION_TOWER}
    defaults = {"width": {"paper": 1024, "small": 256}}
    reads_pixels = True
    processor_class = "AutoImageProcessor"
    standardise: Standardise

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = spec.settings.width
        self.processor = hub.load(self.processor_class, self.origin)
        self.dropout = nn.Dropout(_DROPOUT)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor(list(images), return_tensors="pt")["pixel_values"]

    @torch.no_grad()
    def fit_inputs(self, collator: Collator) -> None:
        self.model.eval()
        batches = sample_batches(collator, _SAMPLED_CACHED if self.is_cached else _SAMPLED_COMPUTED)
        self.standardise.fit(map(self.outputs, batches))
        self.model.train()

    def features(self, batch: Batch) -> Tensor:
        return self.dropout(self.standardise(self.outputs(batch)))

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.processor.save_pretrained(folder)


def _tokens_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    """MultiheadAttention transposes its input. Unless that is contiguous, it reads a frozen weight once a token."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class Siglip(VisionLanguage):
    """The question and the picture are encoded apart, and meet only in the new layers."""

    options = {"lower_case": Setting(True, "whether the question is put in lower case", retired=True)}

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.model.vision_model.head.register_forward_pre_hook(_tokens_first)
        self.question_width = self.config.text_config.projection_size
        image_width = 2 * self.config.vision_config.hidden_size
        self.standardise = Standardise(self.question_width + image_width)
        self.gate, self.from_question = (WeightNormLinear(self.question_width, self.width) for _ in range(2))
        self.from_image = WeightNormLinear(image_width, self.width)

    def part_of(self, model: Any) -> Any:
        return nn.ModuleDict({"text_model": model.text_model, "vision_model": model.vision_model})

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        """SigLIP 2 was trained on lower case too, but its tokenizer leaves that to the caller."""
        return super().token_ids([text.lower() for text in texts] if self.spec.settings.lower_case else texts, limit)

    def towers(self) -> list[Tower]:
        return [Tower(self.text_vector, reads_image=False), Tower(self.image_vector, reads_words=False)]

    def text_vector(self, batch: Batch) -> Tensor:
        """SigLIP was trained on text padded to its full length, with no mask, and it pools the last position."""
        ids, length = self.text(batch)["input_ids"], self.config.text_config.max_position_embeddings
        padded = nn.functional.pad(ids, (0, length - ids.shape[1]), value=self.tokenizer.pad_token_id)
        return self.model.text_model(input_ids=padded).pooler_output

    def image_vector(self, batch: Batch) -> Tensor:
        output = self.model.vision_model(pixel_values=batch.regions)
        return torch.cat([output.pooler_output, output.last_hidden_state.mean(1)], 1).index_select(0, batch.image)

    def forward(self, batch: Batch) -> Encoding:
        question, image = self.features(batch).tensor_split([self.question_width], 1)
        return Encoding(film(self.from_image(image), self.gate(question), self.from_question(question)), question)


class Generative(VisionLanguage):
    """Gives the last hidden state at the position from which the model would write its answer's first token."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.standardise = Standardise(self.config.text_config.hidden_size)
        self.from_state = WeightNormLinear(self.config.text_config.hidden_size, self.width)

    def towers(self) -> list[Tower]:
        return [Tower(self.answer_state)]

    def answer_state(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return self.from_state(self.features(batch))


class Blip(Generative):
    model_class = "BlipForQuestionAnswering"

    def part_of(self, model: Any) -> Any:
        return nn.ModuleDict(
            {"vision_model": model.vision_model, "text_encoder": model.text_encoder, "decoder": model.text_decoder.bert}
        )

    def answer_state(self, batch: Batch) -> Tensor:
        text = self.text(batch)
        patches = self.model.vision_model(pixel_values=batch.regions).last_hidden_state
        question = self.model.text_encoder(**text, encoder_hidden_states=patches.index_select(0, batch.image))
        start = torch.full_like(batch.words[:, :1], self.config.text_config.bos_token_id)
        # The decoder ignores its mask over the question, so each length goes through alone, without padding.
        lengths, states = text["attention_mask"].sum(1), []
        for length in lengths.unique().tolist():
            words = question.last_hidden_state[lengths == length, :length]
            states.append(self.model.decoder(start[: len(words)], encoder_hidden_states=words).last_hidden_state[:, 0])
        return torch.cat(states)[lengths.argsort(stable=True).argsort()]


class Idefics3(Generative):
    """The question stands in the model's own chat prompt, after the picture, which is given whole and not in tiles."""

    processor_class = "AutoProcessor"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.processor.image_processor.do_image_splitting = False
        mark = "\0"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": mark}]}
        before, after = self.processor.apply_chat_template([turn], add_generation_prompt=True).split(mark)
        self.opening = self.processor(text=before, images=[Image.new("RGB", (64, 64))])["input_ids"][0]
        self.closing = self.tokenizer(after, add_special_tokens=False)["input_ids"]

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return self.processor.image_processor([[image] for image in images], return_tensors="pt")["pixel_values"][:, 0]

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        # A question that holds "<image>" is still text.
        as_text = {"add_special_tokens": False, "split_special_tokens": True, "truncation": True}
        rows = self.tokenizer(texts, max_length=max(limit - len(self.closing), 1), **as_text)["input_ids"]
        return [(ids + self.closing)[:limit] for ids in rows]

    def answer_state(self, batch: Batch) -> Tensor:
        model, question = self.model, self.text(batch)["input_ids"]
        ids = torch.cat([question.new_tensor(self.opening).expand(question.shape[0], -1), question], 1)
        patches = model.connector(model.vision_model(pixel_values=batch.regions).last_hidden_state)
        tokens = model.text_model.get_input_embeddings()(ids)
        slots = [place for place, token in enumerate(self.opening) if token == self.config.image_token_id]
        tokens = tokens.index_copy(1, ids.new_tensor(slots), patches.index_select(0, batch.image).to(tokens.dtype))
        # Attention is causal and the padding comes last, so it needs no mask.
        states = model.text_model(inputs_embeds=tokens, use_cache=False).last_hidden_state
        last = len(self.opening) + (batch.words > 0).sum(1) - 1
        return states[torch.arange(last.shape[0], device=last.device), last]
