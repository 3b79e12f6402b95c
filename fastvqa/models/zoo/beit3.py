"""BEiT-3 (Wang et al. 2023): one transformer over an image's patches and a question's tokens.

Its layers are "multiway". Patches and tokens attend to each other in one sequence, but each modality has its own copy
of every weight, which is called an expert. In shapes, a batch has B questions of T tokens, and an image has P places:
a class token and its patches.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec
from fastvqa.models.options import zoo_options
from fastvqa.models.positions import interpolate_positions
from fastvqa.models.zoo.published import PublishedBackbone, published_size
from fastvqa.models.zoo.tokenizers import SentencePieces, Tokenizer
from fastvqa.models.zoo.transformer import head_count, multi_head_attention
from fastvqa.utils.errors import InputError

_PATCH_SIDE = 16  # pixels
_TEXT_POSITIONS = 1024
_MAX_DROP_PATH = 0.1  # the rate of stochastic depth in the last layer; it rises evenly from 0 in the first
_FIRST_POSITION = 2  # both position embeddings leave their first two rows unused
_FIRST_PATCH_POSITION = _FIRST_POSITION + 1  # after that of the class token
_IMAGE_POSITIONS = "model.image_positions.weight"


class _Expert(nn.Module):
    """One modality's weights in a pre-norm transformer layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.norm1 = nn.LayerNorm(width)
        self.attention_norm = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.hidden_norm = nn.LayerNorm(4 * width)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the values of this modality's places."""
        x = self.norm1(x)
        return self.query(x), self.key(x), self.value(x)

    def forward(self, x: Tensor, attended: Tensor, branch_scales: Tensor) -> Tensor:
        """Add the attention's result to x, and then the MLP's. `branch_scales` [2, B, 1, 1] multiplies each."""
        x = x + branch_scales[0] * self.out(self.attention_norm(attended))
        hidden = nn.functional.gelu(self.up(self.norm2(x)))
        return x + branch_scales[1] * self.down(self.hidden_norm(hidden))


class _MultiwayLayer(nn.Module):
    """A transformer layer with one attention over both modalities, and an expert for each."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.heads = head_count(width)
        self.drop_path = nn.Dropout(drop_path)
        self.image = _Expert(width)
        self.text = _Expert(width)

    def forward(self, image: Tensor, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Update the image [B, P, width] and the text [B, T, width]. `mask` [B, P + T] is false at padding."""
        projections = zip(self.image.project(image), self.text.project(text), strict=True)
        query, key, value = (torch.cat(image_and_text, 1) for image_and_text in projections)
        attended = multi_head_attention(query, key, value, mask, self.heads)
        image_attended, text_attended = attended.split([image.shape[1], text.shape[1]], 1)
        # Stochastic depth: each of the two residual branches is dropped for whole questions, in both modalities.
        branch_scales = self.drop_path(text.new_ones(2, len(text), 1, 1))
        return self.image(image, image_attended, branch_scales), self.text(text, text_attended, branch_scales)


class _Encoder(nn.Module):
    """The embeddings and the layers, for a vocabulary of `tokens` and images of `side` × `side` patches."""

    def __init__(self, tokens: int, side: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(tokens, width)
        self.text_positions = nn.Embedding(_TEXT_POSITIONS, width)
        self.patches = nn.Conv2d(3, width, _PATCH_SIDE, stride=_PATCH_SIDE)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.image_positions = nn.Embedding(_FIRST_PATCH_POSITION + side * side, width)
        drop_rates = np.linspace(0, _MAX_DROP_PATH, layers).tolist()
        self.layers = nn.ModuleList(_MultiwayLayer(width, rate) for rate in drop_rates)

    def forward(self, batch: Batch) -> Tensor:
        """Return the final state [B, width] of the image's class token. `batch.regions` holds the pixels."""
        patches = self.patches(batch.regions).flatten(2).transpose(1, 2)
        image = torch.cat([self.class_token.expand(len(patches), -1, -1), patches], 1)
        image = image + self.image_positions.weight[_FIRST_POSITION:]
        image = image.index_select(0, batch.image)  # a copy for each of the image's questions

        ids = (batch.words - 1).clamp_min(0)  # `tokenise` added 1 to make room for padding
        text = self.words(ids)
        text = text + self.text_positions.weight[_FIRST_POSITION : _FIRST_POSITION + text.shape[1]]

        mask = nn.functional.pad(batch.words > 0, (image.shape[1], 0), value=True)
        for layer in self.layers:
            image, text = layer(image, text, mask)
        return image[:, 0]


class BEiT3(PublishedBackbone):
    """BEiT-3 with its pooler and its classifier's hidden layer. `--weights` takes a checkpoint from unilm."""

    options = zoo_options("image_size")
    defaults = {
        "max_words": {"paper": 64},
        "width": published_size(768),
        "layers": published_size(12),
        "image_size": published_size(480),
    }
    model: _Encoder
    reads_pixels = True
    has_fixed_pixels = True
    ignored_keys = r"mask_token|encoder\.layer_norm"
    # Substitutions that map unilm's keys to ours, applied in this order. Its expert A is the image's, and B the text's.
    renames = (
        (r"^head\.0", "head.up"),
        (r"^head\.1", "head.hidden_norm"),
        (r"^pooler\.", "head."),
        (r"^beit3\.", "model."),
        (r"\.A\.", ".image."),
        (r"\.B\.", ".text."),
        (r"text_embed", "words"),
        (r"vision_embed\.proj", "patches"),
        (r"vision_embed\.cls_token", "class_token"),
        (r"encoder\.embed_positions\.(image|text)", r"\1_positions"),
        (r"encoder\.layers\.(\d+)\.(?:self_attn\.)?(\w+)\.(image|text)", r"layers.\1.\3.\2"),
        (r"q_proj", "query"),
        (r"k_proj", "key"),
        (r"v_proj", "value"),
        (r"out_proj", "out"),
        (r"self_attn_layer_norm", "norm1"),
        (r"inner_attn_ln", "attention_norm"),
        (r"final_layer_norm", "norm2"),
        (r"ffn\.fc1", "up"),
        (r"ffn\.ffn_layernorm", "hidden_norm"),
        (r"ffn\.fc2", "down"),
    )

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        width = spec.settings.width
        self.image_size = spec.settings.image_size
        if self.image_size % _PATCH_SIDE:
            raise InputError(f"beit3 needs an --image-size that is a multiple of {_PATCH_SIDE}, got {self.image_size}")
        self.width = 2 * width
        self.model = _Encoder(self.tokenizer.size, self.image_size // _PATCH_SIDE, width, spec.settings.layers)
        self.head = nn.Sequential(
            OrderedDict(
                norm=nn.LayerNorm(width),
                dense=nn.Linear(width, width),
                tanh=nn.Tanh(),
                up=nn.Linear(width, self.width),
                hidden_norm=nn.LayerNorm(self.width),
                gelu=nn.GELU(),
            )
        )
        self.initialise()

    def reset_parameters(self) -> None:
        """Initialise as BERT does, but with larger embeddings.

        At BERT's deviation of 0.02, a patch's own values would drown its position.
        """
        super().reset_parameters()
        nn.init.normal_(self.model.image_positions.weight)
        for table in (self.model.words, self.model.text_positions):
            nn.init.normal_(table.weight, std=table.embedding_dim**-0.5)

    def load_tokenizer(self) -> Tokenizer:
        """Return a saved run's own tokenizer, or else that of `--tokenizer`, or else the one beside `--weights`."""
        settings = self.spec.settings
        if self.spec.saved:
            return SentencePieces(self.spec.saved / SentencePieces.FILE)
        if settings.tokenizer:
            return SentencePieces(Path(settings.tokenizer))
        return SentencePieces(Path(settings.weights).with_name(SentencePieces.FILE))

    def resize_tensors(self, tensors: dict[str, Tensor]) -> None:
        """Also interpolate the patches' position embeddings, if the checkpoint is for images of another size.

        An embedding that is missing or malformed is left alone, so that loading reports it.
        """
        super().resize_tensors(tensors)
        table = tensors.get(_IMAGE_POSITIONS)
        if table is None or table.ndim != 2 or len(table) <= _FIRST_PATCH_POSITION:
            return
        patch_positions = table[_FIRST_PATCH_POSITION:]
        old_side = math.isqrt(len(patch_positions))
        side = self.image_size // _PATCH_SIDE
        if old_side != side and old_side**2 == len(patch_positions):
            resized = interpolate_positions(patch_positions.float(), side, side)
            tensors[_IMAGE_POSITIONS] = torch.cat([table[:_FIRST_PATCH_POSITION], resized])

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        """Resize the images to squares of `--image-size`, and return [U, 3, side, side] with values from −1 to 1."""
        size = (self.image_size, self.image_size)
        squares = [np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for image in images]
        return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 127.5 - 1

    def forward(self, batch: Batch) -> Tensor:
        """Encode each question with its image, as [B, 2 · `--width`]."""
        return self.head(self.model(batch))
