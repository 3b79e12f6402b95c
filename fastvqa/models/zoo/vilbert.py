"""ViLBERT (Lu et al. 2019), as MMF has it: a stream of words and one of regions that attend to each other in turn."""

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec, region_mask
from fastvqa.models.layers import attend, bert_hidden_layer
from fastvqa.models.zoo.published import PublishedBackbone, published
from fastvqa.models.zoo.tokenizers import Tokenizer, WordPieces
from fastvqa.utils.errors import InputError

_TEXT_HEADS, _IMAGE_HEADS, _POSITIONS, _REGION_WIDTH = 12, 8, 512, 2048
_DROPOUT, _EPSILON = 0.1, 1e-12


class _Layer(nn.Module):
    """A post-norm transformer layer in which x attends to a context, which may be x itself."""

    def __init__(self, width: int, context: int, attention: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(_DROPOUT)
        self.query, self.out = nn.Linear(width, attention), nn.Linear(attention, width)
        self.key, self.value = nn.Linear(context, attention), nn.Linear(context, attention)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        dropout = _DROPOUT if self.training else 0.0
        attended = attend(self.query(x), self.key(context), self.value(context), mask, self.heads, dropout)
        x = self.norm1(x + self.dropout(self.out(attended)))
        return self.norm2(x + self.dropout(self.down(nn.functional.gelu(self.up(x)))))


class _Streams(nn.Module):
    def __init__(self, tokens: int, region_width: int, width: int, layers: int) -> None:
        super().__init__()
        text = 3 * width // 4
        self.words, self.positions, self.segments = (nn.Embedding(rows, text) for rows in (tokens, _POSITIONS, 2))
        self.regions, self.boxes = nn.Linear(region_width, width), nn.Linear(5, width)
        self.text_norm, self.image_norm = nn.LayerNorm(text, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.dropout = nn.Dropout(_DROPOUT)
        self.text = nn.ModuleList(_Layer(text, text, text, 4 * text, _TEXT_HEADS) for _ in range(2 * layers))
        self.image = nn.ModuleList(_Layer(width, width, width, width, _IMAGE_HEADS) for _ in range(layers))
        self.text_cross = nn.ModuleList(_Layer(text, width, width, 4 * text, _IMAGE_HEADS) for _ in range(layers))
        self.image_cross = nn.ModuleList(_Layer(width, text, width, width, _IMAGE_HEADS) for _ in range(layers))
        self.text_pooler, self.image_pooler = nn.Linear(text, width), nn.Linear(width, width)

    def forward(self, batch: Batch, regions: Tensor) -> Tensor:
        is_word, is_region = batch.words > 0, region_mask(batch)[batch.image]
        text = self.words((batch.words - 1).clamp_min(0)) + self.segments.weight[0]
        text = self.dropout(self.text_norm(text + self.positions.weight[: text.shape[1]]))
        area = (batch.boxes[..., 2:] - batch.boxes[..., :2]).prod(-1, keepdim=True)
        image = self.image_norm(self.regions(regions) + self.boxes(torch.cat([batch.boxes, area], -1)))
        image = self.dropout(image.index_select(0, batch.image))

        layers = len(self.image)
        for k in range(layers):
            text = self.text[k](text, text, is_word)
        for k in range(layers):
            text, image = self.text_cross[k](text, image, is_region), self.image_cross[k](image, text, is_word)
            text, image = self.text[layers + k](text, text, is_word), self.image[k](image, image, is_region)
        return self.text_pooler(text[:, 0]).relu() * self.image_pooler(image[:, 0]).relu()


class ViLBERT(PublishedBackbone):
    defaults = {"max_words": {"paper": 128}, "width": published(1024), "layers": published(6)}
    needs_images = reads_boxes = True
    unread = r"q_dense|position_ids"
    renames = (
        (r"^(model|bert)\.classifier\.0\.dense", "head.1"),
        (r"^(model|bert)\.classifier\.0\.LayerNorm", "head.3"),
        (r"^(model|bert)\.(?!bert\.)", "other."),  # the answers' layer, and the heads of pre-training
        (r"^(model|bert)\.bert\.", "model."),
        (r"\.embeddings\.(word|position)_embeddings", r".\1s"),
        (r"\.embeddings\.token_type_embeddings", ".segments"),
        (r"\.embeddings\.LayerNorm", ".text_norm"),
        (r"v_embeddings\.image_embeddings", "regions"),
        (r"v_embeddings\.image_location_embeddings", "boxes"),
        (r"v_embeddings\.LayerNorm", "image_norm"),
        (r"t_pooler\.dense", "text_pooler"),
        (r"v_pooler\.dense", "image_pooler"),
        (r"encoder\.layer", "text"),
        (r"encoder\.v_layer", "image"),
        # In a co-attention layer, 1 marks what reads the image's stream and 2 what reads the text's.
        (r"encoder\.c_layer\.(\d+)\.(?=biattention\.(query1|key2|value2)|biOutput\.\w+1|v_)", r"image_cross.\1."),
        (r"encoder\.c_layer", "text_cross"),
        (r"(biattention|attention\.self)\.(query|key|value)\d?", r"\2"),
        (r"(biOutput|attention\.output)\.dense\d?", "out"),
        (r"(biOutput|attention\.output)\.LayerNorm\d?", "norm1"),
        (r"([tv]_)?intermediate\.dense", "up"),
        (r"([tv]_)?output\.dense", "down"),
        (r"([tv]_)?output\.LayerNorm", "norm2"),
    )

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.width = width = spec.settings.width
        if width % 16:
            raise InputError(f"vilbert needs a --width that is a multiple of 16, got {width}")
        region_width = _REGION_WIDTH if spec.settings.weights else spec.region_width
        self.adapt = nn.Identity() if region_width == spec.region_width else nn.Linear(spec.region_width, region_width)
        self.model = _Streams(self.tokenizer.size, region_width, width, spec.settings.layers)
        self.head = bert_hidden_layer(width, width, _DROPOUT)
        self.initialise()

    def load_tokenizer(self) -> Tokenizer:
        return WordPieces(self.spec.saved or self.spec.settings.tokenizer or "google-bert/bert-base-uncased")

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.model(batch, self.adapt(batch.regions)))
