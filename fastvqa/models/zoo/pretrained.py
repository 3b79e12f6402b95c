"""Backbones from transformers: LXMERT, VisualBERT, ViLT, and any text encoder under MCAN."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.models.base import Backbone, Encoding, Spec, pad_rows, region_mask
from fastvqa.models.layers import CLASSIFIER, LAYERS, TRANSFORMER_DEFAULTS, bert_hidden_layer, mean_over_words
from fastvqa.models.zoo.lora import LORA_OPTIONS, freeze_or_adapt
from fastvqa.models.zoo.mcan import CoAttention
from fastvqa.models.zoo.output_cache import Tower, model_digest, serve_outputs
from fastvqa.settings import Setting
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError

_AT_ONCE = 10_000  # questions tokenised
CACHE_OUTPUTS = Setting(True, "with --freeze, compute each output once and keep it on disk")
VISION_TOWER = Setting(True, "whether BLIP, SigLIP or SmolVLM sees the pictures itself", retired=True)


class Pretrained(Backbone):
    options = LORA_OPTIONS | {"width": None, "cache_outputs": CACHE_OUTPUTS}  # the model has its own width
    defaults = TRANSFORMER_DEFAULTS
    model_class = "AutoModel"  # of transformers

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        settings = spec.settings
        self.origin = spec.saved or settings.backbone
        self.config = hub.load_config(self.origin)
        self.tokenizer = self.load_tokenizer()
        if spec.saved:  # the run holds every weight, so it opens without the hub
            self.model = self.part_of(hub.random_model(self.model_class, self.config)).train()
        else:
            self.model = hub.load_model(self.model_class, self.origin, self.part_of, self.unused).train()
        freeze_or_adapt(self.model, settings.freeze, settings.lora)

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

    def towers(self) -> list[Tower]:
        """The parts of the forward pass that take a batch as it comes, and hold no weights but the pretrained ones."""
        return []

    @property
    def is_cached(self) -> bool:
        settings = self.spec.settings
        return settings.freeze and not settings.lora and bool(self.towers()) and settings.cache_outputs

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return self.is_cached

    def outputs(self, batch: Batch) -> Tensor:
        """The towers' outputs side by side, [B, D]."""
        if self.is_cached:
            return batch.regions[:, 0].index_select(0, batch.image)
        return self._run_towers(batch)

    def _run_towers(self, batch: Batch) -> Tensor:
        return torch.cat([tower.run(batch) for tower in self.towers()], 1)

    @cached_property
    def _digest(self) -> str:
        kind = f"{type(self).__name__} {getattr(self.spec.settings, 'pooling', '')}"
        return model_digest(kind, self.frozen_digest(), self.config.to_dict())

    def precompute(self, collator: Collator, lasting: bool) -> Collator:
        if not self.is_cached:
            return collator
        self.model.eval()
        return serve_outputs(self.towers(), collator, self._digest if lasting else None)

    def precomputed(self, batch: Batch) -> Batch:
        if not self.is_cached:
            return batch
        outputs = self._run_towers(batch)[:, None]
        rows = torch.arange(outputs.shape[0])
        return batch._replace(image=rows, regions=outputs, counts=torch.ones_like(rows))

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for name, parameter in self.model.named_parameters() if "lora_" not in name)

    def token_tables(self) -> list[nn.Embedding]:
        size = getattr(self.config.get_text_config(), "vocab_size", None)  # which a model of characters lacks
        tables = (module for module in self.model.modules() if isinstance(module, nn.Embedding))
        return [table for table in tables if table.num_embeddings == size]

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """The tokenizer's ids plus one, since not every model pads with 0."""
        text_config = getattr(self.config, "text_config", self.config)
        limit = min(self.spec.settings.max_words, getattr(text_config, "max_position_embeddings", 512))
        starts = range(0, len(texts), _AT_ONCE)
        chunks = (self.token_ids(list(texts[start : start + _AT_ONCE]), max(limit, 3)) for start in starts)
        return pad_rows([[number + 1 for number in ids] or [1] for chunk in chunks for ids in chunk])

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        return self.tokenizer(texts, truncation=True, max_length=limit)["input_ids"]

    def text(self, batch: Batch) -> dict[str, Tensor]:
        real = batch.words > 0
        ids = torch.where(real, batch.words - 1, self.tokenizer.pad_token_id or 0)
        return {"input_ids": ids, "attention_mask": real.long()}

    def save(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class _OnRegions(Pretrained):
    """A model that reads the prepared regions, through `adapt`."""

    options = {"classifier": CLASSIFIER}
    defaults = {"classifier": {"paper": "linear"}}
    needs_images = True
    adapt: nn.Module
    head: nn.Module

    def adapter(self, wanted: int) -> nn.Module:
        """A new layer that takes features of another width than the model was trained on."""
        return nn.Identity() if self.spec.region_width == wanted else nn.Linear(self.spec.region_width, wanted)

    def published_head(self, factor: int, dropout: float) -> nn.Module:
        """The hidden layer of the publishers' classifier, if the settings ask for it. It sets the backbone's width."""
        self.width = width = self.config.hidden_size
        if self.spec.settings.classifier != "linear":
            return nn.Identity()
        self.width = factor * width
        return bert_hidden_layer(width, self.width, dropout)

    def towers(self) -> list[Tower]:
        return [Tower(self.pooled)] if isinstance(self.adapt, nn.Identity) else []

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.outputs(batch) if self.is_cached else self.pooled(batch))

    def pooled(self, batch: Batch) -> Tensor:
        raise NotImplementedError


class Lxmert(_OnRegions):
    reads_boxes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.adapt, self.head = self.adapter(self.config.visual_feat_dim), self.published_head(2, dropout=0.0)

    def pooled(self, batch: Batch) -> Tensor:
        return self.model(
            **self.text(batch),
            visual_feats=self.adapt(batch.regions).index_select(0, batch.image),
            visual_pos=batch.boxes[batch.image],
            visual_attention_mask=region_mask(batch)[batch.image].float(),
        ).pooled_output


class VisualBert(_OnRegions):
    options = {"pooling": Setting("last-word", "what the classifier reads: last-word or pooler", retired=True)}

    def __init__(self, spec: Spec) -> None:
        self.unused = [] if spec.settings.pooling == "pooler" else ["pooler"]
        super().__init__(spec)
        self.adapt, self.head = self.adapter(self.config.visual_embedding_dim), self.published_head(1, dropout=0.1)

    def load_tokenizer(self) -> Any:
        # Its published checkpoints come without a tokenizer, and use BERT's.
        if not Path(self.origin).is_dir() and str(self.origin).startswith("uclanlp/visualbert"):
            return hub.load("AutoTokenizer", "google-bert/bert-base-uncased")
        return super().load_tokenizer()

    def pooled(self, batch: Batch) -> Tensor:
        mask = region_mask(batch)[batch.image].long()
        output = self.model(
            **self.text(batch),
            visual_embeds=self.adapt(batch.regions).index_select(0, batch.image),
            visual_attention_mask=mask,
            visual_token_type_ids=torch.ones_like(mask),
        )
        if self.spec.settings.pooling == "pooler":
            return output.pooler_output
        last = (batch.words > 0).sum(1) - 2  # before [SEP]
        return output.last_hidden_state[torch.arange(last.shape[0], device=last.device), last]


class Vilt(Pretrained):
    options = {"keep_aspect": Setting(True, "whether a picture keeps its shape", retired=True)}
    reads_pixels = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = self.config.hidden_size
        self.processor = hub.load("AutoImageProcessor", self.origin)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """[U, 4, side, side]: each picture in the top left corner, and a fourth channel that marks it."""
        short = self.processor.size["shortest_edge"]
        side = short * 1333 // 800 if self.spec.settings.keep_aspect else self.config.image_size
        canvases = torch.zeros(len(images), 4, side, side)
        for canvas, image in zip(canvases, images, strict=True):
            width = height = side
            if self.spec.settings.keep_aspect:  # the processor's rule, but even a thin strip keeps a row of patches
                scale, step = min(short / min(image.size), side / max(image.size)), self.processor.size_divisor
                width, height = (max(int(length * scale + 0.5) // step, 1) * step for length in image.size)
            resized = image.resize((width, height), Image.Resampling.BICUBIC)
            canvas[:3, :height, :width] = self.processor(resized, do_resize=False, return_tensors="pt").pixel_values[0]
            canvas[3, :height, :width] = 1
        return canvases

    def towers(self) -> list[Tower]:
        return [Tower(self.pooled)]

    def forward(self, batch: Batch) -> Tensor:
        return self.outputs(batch)

    def pooled(self, batch: Batch) -> Tensor:
        # The model's own route shuffles the patches at random, even in evaluation, and embeds repeated images again.
        embeddings, patch = self.model.embeddings, self.config.patch_size
        positions = embeddings.position_embeddings[0]
        first = embeddings.cls_token[0] + positions[:1]
        square = positions[1:].T.unflatten(1, (self.config.image_size // patch, -1))[None]
        covered = batch.regions[:, 3, ::patch, ::patch] > 0
        shapes = torch.stack([covered[:, :, 0].sum(1), covered[:, 0].sum(1)], 1).tolist()
        sequences = []
        for grid, (rows, columns) in zip(embeddings.patch_embeddings(batch.regions[:, :3]), shapes, strict=True):
            stretched = nn.functional.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)[0]
            sequences.append(torch.cat([first, (grid[:, :rows, :columns] + stretched).flatten(1).T]))
        tokens = embeddings.dropout(pad_sequence(sequences, batch_first=True).index_select(0, batch.image))
        mask = pad_sequence([batch.words.new_ones(len(sequence)) for sequence in sequences], batch_first=True)
        return self.model(**self.text(batch), image_embeds=tokens, pixel_mask=mask[batch.image]).pooler_output

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.processor.save_pretrained(folder)


class TextWithMCAN(Pretrained):
    options = {
        "width": Backbone.options["width"],
        "layers": LAYERS,
        "vision_tower": VISION_TOWER,
        "cache_outputs": None,
    }
    needs_images = True
    unused = ("pooler",)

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
