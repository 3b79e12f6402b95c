"""What the transformer backbones share: their training defaults, multi-head attention and BERT's classifier layer."""

from torch import Tensor, nn

_HEAD_WIDTH = 64

TRANSFORMER_DEFAULTS = {
    "optimiser": "adamw",
    "lr": {"paper": 1e-4, "small": 1e-3},
    "warmup": 0.1,
    "schedule": "linear",
    "clip": 1.0,
    "epochs": 10,
    "batch_size": 64,
    "max_words": {"paper": 32},
    "width": {"paper": 512},
}


def head_count(width: int) -> int:
    """Return the number of attention heads of width 64, or 1 if 64 does not divide the width."""
    return width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, heads: int, dropout: float = 0.0
) -> Tensor:
    """Compute scaled dot-product attention on inputs that are already projected.

    Args:
        query: [B, S, width].
        key: [B, T, width].
        value: [B, T, width].
        mask: [B, T], true at the keys that may be attended to.
        heads: The number of heads into which the width is split.
        dropout: The probability of dropping an attention weight.

    Returns:
        [B, S, width], with the heads side by side.
    """

    def split_heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (heads, -1)).transpose(1, 2)

    attended = nn.functional.scaled_dot_product_attention(
        split_heads(query), split_heads(key), split_heads(value), attn_mask=mask[:, None, None], dropout_p=dropout
    )
    return attended.transpose(1, 2).flatten(2)


def bert_hidden_layer(width: int, hidden: int, dropout: float) -> nn.Sequential:
    """Return the hidden layer that the published BERT-like models put before the layer that scores the answers."""
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(width, hidden), nn.GELU(), nn.LayerNorm(hidden, eps=1e-12))
