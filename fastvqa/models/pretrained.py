"""Backbones from transformers: LXMERT, VisualBERT, ViLT, and any text encoder under MCAN."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Backbone, Encoding, Spec, region_mask
from fastvqa.models.layers import LAYERS, TRANSFORMER_DEFAULTS, mean_over_words
from fastvqa.models.mcan import CoAttention
from fastvqa.settings import Setting
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError

_AT_ONCE = 10_000  # questions tokenised


class Pretrained(Backbone):
    options = {
        "width": None,  # the model has its own
        "freeze": Setting(False, "leave the pretrained weights as they are"),
        "lora": Setting(0, "rank of LoRA adapters on the frozen pretrained model; 0 for none", high=1024),
    }
    defaults = TRANSFORMER_DEFAULTS

    def __init__(self, spec: Spec) -> None:
        import transformers  # not at the top, since every command imports this file and few need the seconds it takes

        super().__init__(spec)
        settings = spec.settings
        self.origin = spec.saved or settings.backbone
        self.config = hub.load("AutoConfig", self.origin)
        self.tokenizer = self.load_tokenizer()
        if spec.saved:  # the run holds every weight, so it opens without the hub
            model = transformers.AutoModel.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        else:
            model = hub.load("AutoModel", self.origin, dtype=torch.float32)
        self.model = self.part_of(model).train()
        self.model.requires_grad_(not (settings.freeze or settings.lora))
        if settings.lora:
            from peft import LoraConfig, inject_adapter_in_model

            layers = [name for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
            inject_adapter_in_model(
                LoraConfig(r=settings.lora, lora_alpha=settings.lora, target_modules=layers), self.model
            )

    def load_tokenizer(self) -> Any:
        tokenizer = hub.load("AutoTokenizer", self.origin)
        # With no vocabulary file, transformers builds a tokenizer to which every word is unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(
                f"{self.origin} has no tokenizer; save the model and its tokenizer into one folder, and name that"
            )
        return tokenizer

    def part_of(self, model: Any) -> Any:
        return model

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for name, parameter in self.model.named_parameters() if "lora_" not in name)

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """The tokenizer's ids plus one, since not every model pads with 0."""
        text_config = getattr(self.config, "text_config", self.config)
        limit = min(self.spec.settings.max_words, getattr(text_config, "max_position_embeddings", 512))
        rows = torch.zeros(len(texts), max(limit, 3), dtype=torch.int64)
        for start in range(0, len(texts), _AT_ONCE):
            found = self.tokenizer(list(texts[start : start + _AT_ONCE]), truncation=True, max_length=rows.shape[1])
            for row, ids in zip(rows.numpy()[start:], found["input_ids"], strict=False):
                row[: max(len(ids), 1)] = [number + 1 for number in ids] or 1
        return rows[:, : int(rows.any(0).sum())].contiguous()

    def text(self, batch: Batch) -> dict[str, Tensor]:
        real = batch.words > 0
        ids = torch.where(real, batch.words - 1, self.tokenizer.pad_token_id or 0)
        return {"input_ids": ids, "attention_mask": real.long()}

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def adapter(self, wanted: int) -> nn.Module:
        """A new layer that takes features of another width than the model was trained on."""
        if not self.spec.region_width:
            raise InputError(f"{self.spec.settings.backbone} needs data with images")
        return nn.Identity() if self.spec.region_width == wanted else nn.Linear(self.spec.region_width, wanted)


class Lxmert(Pretrained):
    reads_boxes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width, self.adapt = self.config.hidden_size, self.adapter(self.config.visual_feat_dim)

    def forward(self, batch: Batch) -> Tensor:
        return self.model(
            **self.text(batch),
            visual_feats=self.adapt(batch.regions).index_select(0, batch.image),
            visual_pos=batch.boxes[batch.image],
            visual_attention_mask=region_mask(batch)[batch.image].float(),
        ).pooled_output


class VisualBert(Pretrained):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width, self.adapt = self.config.hidden_size, self.adapter(self.config.visual_embedding_dim)

    def load_tokenizer(self) -> Any:
        # Its published checkpoints come without a tokenizer, and use BERT's.
        if not Path(self.origin).is_dir() and str(self.origin).startswith("uclanlp/visualbert"):
            return hub.load("AutoTokenizer", "google-bert/bert-base-uncased")
        return super().load_tokenizer()

    def forward(self, batch: Batch) -> Tensor:
        mask = region_mask(batch)[batch.image].long()
        return self.model(
            **self.text(batch),
            visual_embeds=self.adapt(batch.regions).index_select(0, batch.image),
            visual_attention_mask=mask,
            visual_token_type_ids=torch.ones_like(mask),
        ).pooler_output


class Vilt(Pretrained):
    reads_pixels = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = self.config.hidden_size
        self.processor = hub.load("AutoImageProcessor", self.origin)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Squares of the model's own size: every batch then has one shape, and no patch is padding."""
        squares = [image.resize((self.config.image_size,) * 2, Image.Resampling.BICUBIC) for image in images]
        return self.processor(squares, do_resize=False, return_tensors="pt")["pixel_values"]

    def forward(self, batch: Batch) -> Tensor:
        # The model's own route shuffles the patches at random, even in evaluation, and embeds repeated images again.
        embeddings = self.model.embeddings
        patches = embeddings.patch_embeddings(batch.regions).flatten(2).transpose(1, 2)
        tokens = torch.cat([embeddings.cls_token.expand(len(patches), -1, -1), patches], 1)
        tokens = embeddings.dropout((tokens + embeddings.position_embeddings).index_select(0, batch.image))
        mask = batch.words.new_ones(tokens.shape[:2])
        return self.model(**self.text(batch), image_embeds=tokens, pixel_mask=mask).pooler_output

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.processor.save_pretrained(folder)


class TextWithMCAN(Pretrained):
    options = {"width": Backbone.options["width"], "layers": LAYERS}

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.fusion = CoAttention(spec, self.model.config.hidden_size)
        self.width, self.question_width = self.fusion.width, self.model.config.hidden_size

    def part_of(self, model: Any) -> Any:
        if hasattr(model, "text_model"):  # CLIP's text tower
            return model.text_model
        return model.get_encoder() if model.config.is_encoder_decoder else model

    def forward(self, batch: Batch) -> Encoding:
        states = self.model(**self.text(batch)).last_hidden_state
        return Encoding(self.fusion(states, batch), mean_over_words(states, batch.words))


# By transformers' model_type. Any other model that reads text counts as "text".
KINDS: dict[str, type[Backbone]] = {"lxmert": Lxmert, "visual_bert": VisualBert, "vilt": Vilt, "text": TextWithMCAN}


def pretrained_class(origin: str | Path) -> type[Backbone]:
    config = hub.load("AutoConfig", origin)
    if not hasattr(getattr(config, "text_config", config), "vocab_size"):
        raise InputError(f"--backbone {origin} reads no text; a vision model goes to `prepare --encoder`")
    return KINDS.get(config.model_type, KINDS["text"])
