"""BEiT-3 (Wang et al. 2023): patches and words share one attention, and each has its own weights for all else."""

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
from fastvqa.models.layers import attend, head_count
from fastvqa.models.zoo.published import PublishedBackbone, published
from fastvqa.models.zoo.tokenizers import SentencePieces, Tokenizer
from fastvqa.settings import Setting
from fastvqa.utils.errors import InputError

_PATCH, _TEXT_POSITIONS, _DROP_PATH = 16, 1024, 0.1
_FIRST_POSITION = 2  # both tables of positions leave their first rows unused


class _Expert(nn.Module):
    """One modality's weights in a layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm1, self.attention_norm, self.norm2 = (nn.LayerNorm(width) for _ in range(3))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.hidden_norm = nn.LayerNorm(4 * width)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.norm1(x)
        return self.query(x), self.key(x), self.value(x)

    def forward(self, x: Tensor, attended: Tensor, keep: Tensor) -> Tensor:
        x = x + keep[0] * self.out(self.attention_norm(attended))
        return x + keep[1] * self.down(self.hidden_norm(nn.functional.gelu(self.up(self.norm2(x)))))


class _MultiwayLayer(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.heads, self.drop_path = head_count(width), nn.Dropout(drop_path)
        self.image, self.text = _Expert(width), _Expert(width)

    def forward(self, image: Tensor, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self.image.project(image), self.text.project(text), strict=True)
        query, key, value = (torch.cat(pair, 1) for pair in pairs)
        to_image, to_text = attend(query, key, value, mask, self.heads).split([image.shape[1], text.shape[1]], 1)
        keep = self.drop_path(text.new_ones(2, len(text), 1, 1))  # each residual branch drops whole questions
        return self.image(image, to_image, keep), self.text(text, to_text, keep)


class _Encoder(nn.Module):
    def __init__(self, tokens: int, side: int, width: int, layers: int) -> None:
        super().__init__()
        self.words, self.text_positions = nn.Embedding(tokens, width), nn.Embedding(_TEXT_POSITIONS, width)
        self.patches = nn.Conv2d(3, width, _PATCH, stride=_PATCH)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.image_positions = nn.Embedding(_FIRST_POSITION + 1 + side * side, width)
        self.layers = nn.ModuleList(_MultiwayLayer(width, rate) for rate in np.linspace(0, _DROP_PATH, layers).tolist())

    def forward(self, batch: Batch) -> Tensor:
        patches = self.patches(batch.regions).flatten(2).transpose(1, 2)
        image = torch.cat([self.class_token.expand(len(patches), -1, -1), patches], 1)
        image = (image + self.image_positions.weight[_FIRST_POSITION:]).index_select(0, batch.image)
        text = self.words((batch.words - 1).clamp_min(0))
        text = text + self.text_positions.weight[_FIRST_POSITION : _FIRST_POSITION + text.shape[1]]
        mask = nn.functional.pad(batch.words > 0, (image.shape[1], 0), value=True)
        for layer in self.layers:
            image, text = layer(image, text, mask)
        return image[:, 0]


class BEiT3(PublishedBackbone):
    options = {"image_size": Setting(480, "side of the square to which pictures are resized", _PATCH, 2048, small=64)}
    defaults = {
        "max_words": {"paper": 64},
        "width": published(768),
        "layers": published(12),
        "image_size": published(480),
    }
    model: _Encoder
    reads_pixels = has_fixed_pixels = True
    unread = r"mask_token|encoder\.layer_norm"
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
        width, self.image_size = spec.settings.width, spec.settings.image_size
        if self.image_size % _PATCH:
            raise InputError(f"beit3 needs an --image-size that is a multiple of {_PATCH}, got {self.image_size}")
        self.width = 2 * width
        self.model = _Encoder(self.tokenizer.size, self.image_size // _PATCH, width, spec.settings.layers)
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
        """Positions start large enough to count. At BERT's 0.02, a patch's own values would drown them."""
        super().reset_parameters()
        nn.init.normal_(self.model.image_positions.weight)
        for table in (self.model.words, self.model.text_positions):
            nn.init.normal_(table.weight, std=table.embedding_dim**-0.5)

    def load_tokenizer(self) -> Tokenizer:
        settings = self.spec.settings
        if self.spec.saved:
            return SentencePieces(self.spec.saved / SentencePieces.FILE)
        return SentencePieces(Path(settings.tokenizer or Path(settings.weights).with_name(SentencePieces.FILE)))

    def resize(self, tensors: dict[str, Tensor]) -> None:
        """A checkpoint for pictures of another size has its patches' positions interpolated."""
        super().resize(tensors)
        name, kept, side = "model.image_positions.weight", _FIRST_POSITION + 1, self.image_size // _PATCH
        table = tensors.get(name)
        if table is None or table.ndim != 2 or len(table) <= kept:
            return
        old_side = math.isqrt(len(table) - kept)
        if old_side != side and old_side**2 == len(table) - kept:
            grid = table[kept:].float().T.unflatten(1, (old_side, old_side))
            grid = nn.functional.interpolate(grid[None], (side, side), mode="bicubic")[0]
            tensors[name] = torch.cat([table[:kept], grid.flatten(1).T])

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        squares = [np.asarray(image.resize((self.image_size,) * 2, Image.Resampling.BICUBIC)) for image in images]
        return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 127.5 - 1

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.model(batch))
