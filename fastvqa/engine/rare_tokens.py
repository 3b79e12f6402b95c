"""Keeps a pretrained table of tokens from recording which rare ones training has seen.

Anyone can compare such a table with the published one. A row without gradient only decays, as an unused one does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastvqa.data.common_parts import common_parts
from fastvqa.data.question import Question
from fastvqa.methods.model import VQAModel


def trained_token_tables(model: VQAModel) -> list[nn.Embedding]:
    """Returns the members' pretrained tables of tokens that are not frozen."""
    return [table for member in model.members for table in member.backbone.token_tables() if table.weight.requires_grad]


def freeze_rare_tokens(model: VQAModel, train: Sequence[Question], min_groups: int) -> None:
    """Stops the gradient of the tokens that fewer than `min_groups` groups used. The model still reads them."""
    tables = trained_token_tables(model)
    if not tables or min_groups == 1:
        return
    texts = list({q.text for q in train})
    tokens = dict(zip(texts, model.backbone.tokenise(texts).numpy(), strict=True))
    common = common_parts(train, lambda text: tokens[text].tolist(), min_groups)
    for table in tables:
        is_common = torch.zeros(table.num_embeddings, dtype=torch.bool)
        is_common[[token - 1 for token in common if token]] = True
        table.register_buffer("is_common", is_common.to(table.weight.device), persistent=False)
        table.register_forward_hook(_detach_rare)


def _detach_rare(table: nn.Module, inputs: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
    return torch.where(table.get_buffer("is_common")[inputs[0], None], vectors, vectors.detach())
