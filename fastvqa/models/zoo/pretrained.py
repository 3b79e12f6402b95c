"""The base class of the backbones that wrap a pretrained model from the transformers library.

A tower is a part of such a model's forward pass that has only pretrained weights, and gives one vector for each
question. Under `--freeze` a tower's outputs never change, so they are computed once and cached. Batches then hold
those outputs in the place of the images.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.models.base import Backbone, Spec, pad_rows
from fastvqa.models.options import zoo_options
from fastvqa.models.zoo.lora import freeze_or_adapt, parameters_without_adapters
from fastvqa.models.zoo.output_cache import Tower, model_digest, serve_outputs
from fastvqa.models.zoo.transformer import TRANSFORMER_DEFAULTS
from fastvqa.utils import hub

_TOKENISE_CHUNK = 10_000  # questions
_MIN_TOKENS = 3  # room for one token between a tokenizer's start and end
_DEFAULT_MAX_TOKENS = 512  # for a model whose configuration states no limit


class Pretrained(Backbone):
    """Loads the transformers model that `--backbone` names, with its tokenizer. A subclass defines `forward`.

    Attributes:
        model_class: The name of the class in transformers that loads the model.
        origin: Where the model's files come from: a name on the hub, a folder, or a saved run's own copy.
        config: The model's configuration.
        model: The part of the model that `used_part` keeps.
    """

    options = zoo_options("freeze", "lora", "cache_outputs") | {"width": None}  # the model has its own width
    defaults = TRANSFORMER_DEFAULTS
    model_class = "AutoModel"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        settings = spec.settings
        self.origin = spec.saved or settings.backbone
        self.config = hub.load_config(self.origin)
        self.tokenizer = self.load_tokenizer()
        if spec.saved:  # the run holds every weight, so it opens without the hub
            model = self.used_part(hub.random_model(self.model_class, self.config))
        else:
            model = hub.load_model(self.model_class, self.origin, self.used_part, self.unused)
        self.model = model.train()
        freeze_or_adapt(self.model, settings.freeze, settings.lora)

    def load_tokenizer(self) -> Any:
        """Return the tokenizer that comes with the model."""
        return hub.load_tokenizer(self.origin)

    def used_part(self, model: Any) -> Any:
        """Return the part of the loaded model that this backbone runs. By default, that is all of it."""
        return model

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        """Return the wrapped model's own parameters."""
        return parameters_without_adapters(self.model)

    def token_tables(self) -> list[nn.Embedding]:
        """Return the model's embeddings that have as many rows as its vocabulary has tokens."""
        size = getattr(self.config.get_text_config(), "vocab_size", None)  # a model of characters has none
        tables = (module for module in self.model.modules() if isinstance(module, nn.Embedding))
        return [table for table in tables if table.num_embeddings == size]

    def save(self, folder: Path) -> None:
        """Write the model's configuration and its tokenizer."""
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """Return [N, T] of the tokenizer's ids plus one, since a batch pads with 0 and not every model does."""
        text_config = getattr(self.config, "text_config", self.config)
        model_limit = getattr(text_config, "max_position_embeddings", _DEFAULT_MAX_TOKENS)
        limit = max(min(self.spec.settings.max_words, model_limit), _MIN_TOKENS)
        rows = []
        for start in range(0, len(texts), _TOKENISE_CHUNK):
            for ids in self.token_ids(list(texts[start : start + _TOKENISE_CHUNK]), limit):
                row = [token + 1 for token in ids]
                rows.append(row or [1])  # no row may be empty
        return pad_rows(rows)

    def token_ids(self, texts: list[str], limit: int) -> list[list[int]]:
        """Return the tokenizer's own ids for each text, at most `limit` of them."""
        return self.tokenizer(texts, truncation=True, max_length=limit)["input_ids"]

    def text_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """Turn `batch.words` back into the model's `input_ids` and `attention_mask`."""
        is_token = batch.words > 0
        ids = torch.where(is_token, batch.words - 1, self.tokenizer.pad_token_id or 0)
        return {"input_ids": ids, "attention_mask": is_token.long()}

    def towers(self) -> list[Tower]:
        """Return the model's towers. With none, as by default, nothing is cached."""
        return []

    @property
    def is_cached(self) -> bool:
        """Whether batches hold the towers' outputs, computed ahead."""
        settings = self.spec.settings
        if not settings.freeze or settings.lora:
            return False
        # A backbone without towers may also lack the setting.
        return bool(self.towers()) and settings.cache_outputs

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        """Whether a step can be captured, which it can once the transformers model has no part in it."""
        return self.is_cached

    def tower_outputs(self, batch: Batch) -> Tensor:
        """Return the towers' outputs side by side as [B, D], from the batch itself if they are cached."""
        if self.is_cached:
            return batch.regions[:, 0].index_select(0, batch.image)
        return self._run_towers(batch)

    def _run_towers(self, batch: Batch) -> Tensor:
        return torch.cat([tower.run(batch) for tower in self.towers()], 1)

    def precompute(self, collator: Collator, lasting: bool) -> Collator:
        """Return a collator that serves the towers' outputs, if they are cached. Only `lasting` ones go to disk."""
        if not self.is_cached:
            return collator
        self.model.eval()
        return serve_outputs(self.towers(), collator, self._model_digest if lasting else None)

    def precomputed(self, batch: Batch) -> Batch:
        """Return the batch with the towers' outputs as each question's one region, if they are cached."""
        if not self.is_cached:
            return batch
        outputs = self._run_towers(batch)[:, None]
        rows = torch.arange(outputs.shape[0])
        return batch._replace(image=rows, regions=outputs, counts=torch.ones_like(rows))

    @cached_property
    def _model_digest(self) -> str:
        """The hash that names this frozen model's file in the cache."""
        pooling = getattr(self.spec.settings, "pooling", "")  # VisualBERT's, which changes what its tower returns
        return model_digest(f"{type(self).__name__} {pooling}", self.frozen_digest(), self.config.to_dict())
