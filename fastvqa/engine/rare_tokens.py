"""Keeps a pretrained embedding table from recording which rare tokens were in the training questions.

Anyone can compare a fine-tuned table with the published one, and see which rows have moved. That could give away a
patient's name. So rare tokens get no gradient, and their rows only decay, as those of unused tokens do. A token is rare
if too few groups used it, where a group is a set of related images, such as one patient's.
"""

import torch
from torch import Tensor, nn

from fastvqa.data.columns import ListColumn
from fastvqa.data.common_parts import common_parts
from fastvqa.data.questions import Questions
from fastvqa.methods.model import VQAModel


def trained_token_tables(model: VQAModel) -> list[nn.Embedding]:
    """Return the pretrained embedding tables of the model's backbones, but for those that are frozen."""
    tables = [table for member in model.members for table in member.backbone.token_tables()]
    return [table for table in tables if table.weight.requires_grad]


def freeze_rare_tokens(model: VQAModel, train: Questions, min_groups: int) -> None:
    """Stop the gradient of the tokens that fewer than `min_groups` groups used. The model still reads them."""
    tables = trained_token_tables(model)
    if not tables or min_groups == 1:
        return
    tokens_by_text = ListColumn.of(model.backbone.tokenise(train.text.distinct()).tolist())
    common = common_parts(train, train.text, tokens_by_text, min_groups)
    common_rows = [token - 1 for token in common if token]  # `tokenise` adds 1 to each row, since 0 pads
    for table in tables:
        is_common = torch.zeros(table.num_embeddings, dtype=torch.bool)
        is_common[common_rows] = True
        table.register_buffer("is_common", is_common.to(table.weight.device), persistent=False)
        table.register_forward_hook(_detach_rare)


def _detach_rare(table: nn.Module, inputs: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
    """Return an embedding's output, with the vectors of rare tokens detached. This is a forward hook."""
    is_common = table.get_buffer("is_common")[inputs[0], None]
    return torch.where(is_common, vectors, vectors.detach())
