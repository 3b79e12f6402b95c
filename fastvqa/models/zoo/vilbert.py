"""ViLBERT (Lu et al. 2019), as the MMF library has it: a stream of words and a stream of regions.

The words first go through BERT layers alone. Then the two streams alternate between attending to each other and
attending to themselves. In shapes, a batch has B questions of T tokens about U images, each with up to K regions.
"""

import torch
from torch import Tensor, nn

from fastvqa.data.batch import Batch
from fastvqa.models.base import Spec, region_mask
from fastvqa.models.zoo.published import PublishedBackbone, published_size
from fastvqa.models.zoo.tokenizers import Tokenizer, WordPieces
from fastvqa.models.zoo.transformer import bert_hidden_layer, multi_head_attention
from fastvqa.utils.errors import InputError

_TEXT_HEADS = 12
_IMAGE_HEADS = 8  # also of the attention between the streams
_WIDTH_MULTIPLE = 16  # so that both numbers of heads divide their stream's width
_MAX_TOKENS = 512
_CHECKPOINT_REGION_WIDTH = 2048
_DROPOUT = 0.1
_EPSILON = 1e-12  # of the layer norms


class _Layer(nn.Module):
    """A post-norm transformer layer in which x attends to a context, which may be x itself.

    Its arguments are the widths of x, of the context, of the attention and of the MLP, and the number of heads.
    """

    def __init__(self, width: int, *, context: int, attention: int, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(_DROPOUT)
        self.query = nn.Linear(width, attention)
        self.out = nn.Linear(attention, width)
        self.key = nn.Linear(context, attention)
        self.value = nn.Linear(context, attention)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.norm1 = nn.LayerNorm(width, _EPSILON)
        self.norm2 = nn.LayerNorm(width, _EPSILON)

    def forward(self, x: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """Update x. `mask` is true at the places of the context that are not padding."""
        dropout = _DROPOUT if self.training else 0.0
        attended = multi_head_attention(
            self.query(x), self.key(context), self.value(context), mask, heads=self.heads, dropout=dropout
        )
        x = self.norm1(x + self.dropout(self.out(attended)))
        hidden = nn.functional.gelu(self.up(x))
        return self.norm2(x + self.dropout(self.down(hidden)))


class _Streams(nn.Module):
    """The two streams. The image's has `width` and `layers`. The text's is 3/4 as wide and twice as deep."""

    def __init__(self, tokens: int, region_width: int, width: int, layers: int) -> None:
        super().__init__()
        text_width = 3 * width // 4
        self.words = nn.Embedding(tokens, text_width)
        self.positions = nn.Embedding(_MAX_TOKENS, text_width)
        self.segments = nn.Embedding(2, text_width)
        self.regions = nn.Linear(region_width, width)
        self.boxes = nn.Linear(5, width)  # a box's four edges and its area
        self.text_norm = nn.LayerNorm(text_width, _EPSILON)
        self.image_norm = nn.LayerNorm(width, _EPSILON)
        self.dropout = nn.Dropout(_DROPOUT)

        # `text` and `image` attend within their stream. `text_cross` and `image_cross` attend to the other one.
        self.text = nn.ModuleList(
            _Layer(text_width, context=text_width, attention=text_width, hidden=4 * text_width, heads=_TEXT_HEADS)
            for _ in range(2 * layers)
        )
        self.image = nn.ModuleList(
            _Layer(width, context=width, attention=width, hidden=width, heads=_IMAGE_HEADS) for _ in range(layers)
        )
        self.text_cross = nn.ModuleList(
            _Layer(text_width, context=width, attention=width, hidden=4 * text_width, heads=_IMAGE_HEADS)
            for _ in range(layers)
        )
        self.image_cross = nn.ModuleList(
            _Layer(width, context=text_width, attention=width, hidden=width, heads=_IMAGE_HEADS) for _ in range(layers)
        )
        self.text_pooler = nn.Linear(text_width, width)
        self.image_pooler = nn.Linear(width, width)

    def forward(self, batch: Batch, regions: Tensor) -> Tensor:
        """Return the product [B, width] of the streams' pooled first places. `regions` replaces `batch.regions`."""
        is_word = batch.words > 0
        is_region = region_mask(batch)[batch.image]
        text = self._embed_text(batch.words)
        image = self._embed_image(batch, regions)

        layers = len(self.image)
        for k in range(layers):
            text = self.text[k](text, text, is_word)
        for k in range(layers):
            crossed_text = self.text_cross[k](text, image, is_region)
            crossed_image = self.image_cross[k](image, text, is_word)
            text = self.text[layers + k](crossed_text, crossed_text, is_word)
            image = self.image[k](crossed_image, crossed_image, is_region)
        return self.text_pooler(text[:, 0]).relu() * self.image_pooler(image[:, 0]).relu()

    def _embed_text(self, words: Tensor) -> Tensor:
        ids = (words - 1).clamp_min(0)  # `tokenise` added 1 to make room for padding
        text = self.words(ids) + self.segments.weight[0]
        text = text + self.positions.weight[: text.shape[1]]
        return self.dropout(self.text_norm(text))

    def _embed_image(self, batch: Batch, regions: Tensor) -> Tensor:
        """Embed each distinct image once, and copy it for each of its questions, as [B, K, width]."""
        area = (batch.boxes[..., 2:] - batch.boxes[..., :2]).prod(-1, keepdim=True)
        image = self.image_norm(self.regions(regions) + self.boxes(torch.cat([batch.boxes, area], -1)))
        return self.dropout(image.index_select(0, batch.image))


class ViLBERT(PublishedBackbone):
    """ViLBERT with its classifier's hidden layer. `--weights` takes a checkpoint from MMF."""

    defaults = {"max_words": {"paper": 128}, "width": published_size(1024), "layers": published_size(6)}
    needs_images = True
    reads_boxes = True
    ignored_keys = r"q_dense|position_ids"
    # Substitutions that map MMF's keys to ours, applied in this order.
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
        width = spec.settings.width
        if width % _WIDTH_MULTIPLE:
            raise InputError(f"vilbert needs a --width that is a multiple of {_WIDTH_MULTIPLE}, got {width}")
        self.width = width
        region_width = _CHECKPOINT_REGION_WIDTH if spec.settings.weights else spec.region_width
        # A new layer brings features of another width to the one that the checkpoint was trained on.
        self.adapt = nn.Identity() if region_width == spec.region_width else nn.Linear(spec.region_width, region_width)
        self.model = _Streams(self.tokenizer.size, region_width, width, spec.settings.layers)
        self.head = bert_hidden_layer(width, width, _DROPOUT)
        self.initialise()

    def load_tokenizer(self) -> Tokenizer:
        """Return a saved run's own tokenizer, or else that of `--tokenizer`, or else BERT's."""
        return WordPieces(self.spec.saved or self.spec.settings.tokenizer or "google-bert/bert-base-uncased")

    def forward(self, batch: Batch) -> Tensor:
        """Encode each question with its image's regions, as [B, width]."""
        return self.head(self.model(batch, self.adapt(batch.regions)))
