"""LXMERT (Tan and Bansal 2019) and VisualBERT (Li et al. 2019): transformers models that read region features."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec, region_mask
from fastvqa.models.options import zoo_options
from fastvqa.models.zoo.output_cache import Tower
from fastvqa.models.zoo.pretrained import Pretrained
from fastvqa.models.zoo.transformer import bert_hidden_layer
from fastvqa.utils import hub


class _RegionTransformer(Pretrained):
    """A pretrained model between two new layers. A subclass's constructor calls `add_new_layers`.

    Attributes:
        adapt: Projects the data's features to the width on which the model was trained, if that differs.
        head: Under `--classifier linear`, the hidden layer of the published classifier. Otherwise the identity.
    """

    options = zoo_options("classifier")
    defaults = {"classifier": {"paper": "linear"}}
    needs_images = True
    adapt: nn.Module
    head: nn.Module

    def add_new_layers(self, feature_width: int, head_factor: int, head_dropout: float) -> None:
        """Build `adapt` and `head`, and set the backbone's width.

        Args:
            feature_width: The width of the features on which the model was trained.
            head_factor: The width of the published hidden layer, as a multiple of the model's.
            head_dropout: The dropout before that layer.
        """
        if self.spec.region_width == feature_width:
            self.adapt = nn.Identity()
        else:
            self.adapt = nn.Linear(self.spec.region_width, feature_width)

        model_width = self.config.hidden_size
        if self.spec.settings.classifier == "linear":
            self.width = head_factor * model_width
            self.head = bert_hidden_layer(model_width, self.width, head_dropout)
        else:
            self.width = model_width
            self.head = nn.Identity()

    def towers(self) -> list[Tower]:
        """Offer the model's output for caching, unless a layer that trains comes before the model."""
        if isinstance(self.adapt, nn.Identity):
            return [Tower(self.pooled)]
        return []

    def forward(self, batch: Batch) -> Tensor:
        """Encode each question with its image's regions, as [B, width]."""
        pooled = self.tower_outputs(batch) if self.is_cached else self.pooled(batch)
        return self.head(pooled)

    def pooled(self, batch: Batch) -> Tensor:
        """Run the pretrained model, and return its one vector for each question."""
        raise NotImplementedError


class Lxmert(_RegionTransformer):
    """LXMERT, which also reads the regions' boxes."""

    reads_boxes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.add_new_layers(self.config.visual_feat_dim, head_factor=2, head_dropout=0.0)

    def pooled(self, batch: Batch) -> Tensor:
        """Return the output of the model's pooler."""
        output = self.model(
            **self.text_inputs(batch),
            visual_feats=self.adapt(batch.regions).index_select(0, batch.image),
            visual_pos=batch.boxes[batch.image],
            visual_attention_mask=region_mask(batch)[batch.image].float(),
        )
        return output.pooled_output


class VisualBert(_RegionTransformer):
    """VisualBERT, which reads the question's tokens and the regions as one sequence."""

    options = zoo_options("pooling")

    def __init__(self, spec: Spec) -> None:
        # Set first, since loading the model checks which weights may be missing.
        self.unused = [] if spec.settings.pooling == "pooler" else ["pooler"]
        super().__init__(spec)
        self.add_new_layers(self.config.visual_embedding_dim, head_factor=1, head_dropout=0.1)

    def load_tokenizer(self) -> Any:
        """Return the model's own tokenizer, or BERT's for the published checkpoints, which come without one."""
        is_published = str(self.origin).startswith("uclanlp/visualbert") and not Path(self.origin).is_dir()
        if is_published:
            return hub.load("AutoTokenizer", "google-bert/bert-base-uncased")
        return super().load_tokenizer()

    def pooled(self, batch: Batch) -> Tensor:
        """Return the state at the question's last word, or the pooler's output in a stored run that used that."""
        mask = region_mask(batch)[batch.image].long()
        output = self.model(
            **self.text_inputs(batch),
            visual_embeds=self.adapt(batch.regions).index_select(0, batch.image),
            visual_attention_mask=mask,
            visual_token_type_ids=torch.ones_like(mask),
        )
        if self.spec.settings.pooling == "pooler":
            return output.pooler_output
        last_word = (batch.words > 0).sum(1) - 2  # the place before [SEP]
        questions = torch.arange(last_word.shape[0], device=last_word.device)
        return output.last_hidden_state[questions, last_word]
