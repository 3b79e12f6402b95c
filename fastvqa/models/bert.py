"""BERT for inference, built on fastvqa's fused operators. It runs sentence models such as MiniLM without transformers.

In shapes, N is the number of texts, T of the tokens that each of them has, and D is the model's width.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.utils.weights import within

_TABLES = ("word_embeddings", "position_embeddings", "token_type_embeddings")
_LAYERS_OF_BLOCK = (
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)


def is_plain_bert(config: Mapping[str, Any]) -> bool:
    """Return whether `Bert` can run the model that this config.json describes."""
    has_absolute_positions = config.get("position_embedding_type", "absolute") == "absolute"
    is_bert = config.get("model_type") == "bert" and not config.get("is_decoder")
    return is_bert and has_absolute_positions and config.get("hidden_act") == "gelu"


def tensor_names(config: Mapping[str, Any]) -> list[str]:
    """Return the names of the tensors that `Bert` reads, which are those that transformers gives them."""
    layers = ["embeddings.LayerNorm"]
    for index in range(config["num_hidden_layers"]):
        layers += [f"encoder.layer.{index}.{layer}" for layer in _LAYERS_OF_BLOCK]
    names = [f"embeddings.{table}.weight" for table in _TABLES]
    return names + [f"{layer}.{part}" for layer in layers for part in ("weight", "bias")]


class Bert:
    """A frozen BERT on the CPU, which computes in float32 whatever the dtype of its `tensors`."""

    def __init__(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        self.words = tensors["embeddings.word_embeddings.weight"]
        first_segment = tensors["embeddings.token_type_embeddings.weight"][0].float()
        self.positions = tensors["embeddings.position_embeddings.weight"].float() + first_segment
        self.norm = _Norm(tensors, "embeddings.LayerNorm", config["layer_norm_eps"])
        layers = range(config["num_hidden_layers"])
        self.blocks = [_Block(config, within(f"encoder.layer.{index}", tensors)) for index in layers]

    def __call__(self, ids: Tensor) -> Tensor:
        """Return the mean [N, D] of the last states of the tokens `ids` [N, T], none of which may be padding."""
        x = self.norm(self.words[ids].float() + self.positions[: ids.shape[1]])
        for block in self.blocks:
            x = block(x)
        return x.mean(1)


def _weight_and_bias(tensors: dict[str, Tensor], layer: str) -> tuple[Tensor, Tensor]:
    return tensors[f"{layer}.weight"].float(), tensors[f"{layer}.bias"].float()


class _Norm:
    """A layer norm. BERT's come after the residual sum, and so cannot be fused into the linear layer that follows."""

    def __init__(self, tensors: dict[str, Tensor], layer: str, eps: float) -> None:
        self.weight, self.bias = _weight_and_bias(tensors, layer)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class _Block:
    """One post-norm transformer block: self-attention and then an MLP, each with a residual connection."""

    def __init__(self, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
        self.heads = config["num_attention_heads"]
        projections = [_weight_and_bias(tensors, f"attention.self.{part}") for part in ("query", "key", "value")]
        weights, biases = zip(*projections, strict=True)
        self.qkv = fk.FrozenLinear(torch.cat(weights), torch.cat(biases))
        self.out = fk.FrozenLinear(*_weight_and_bias(tensors, "attention.output.dense"))
        self.attention_norm = _Norm(tensors, "attention.output.LayerNorm", config["layer_norm_eps"])
        self.up = fk.FrozenLinear(*_weight_and_bias(tensors, "intermediate.dense"), activation="gelu")
        self.down = fk.FrozenLinear(*_weight_and_bias(tensors, "output.dense"))
        self.mlp_norm = _Norm(tensors, "output.LayerNorm", config["layer_norm_eps"])

    def __call__(self, x: Tensor) -> Tensor:
        attended = fk.self_attention(self.qkv(x), self.heads)
        x = self.attention_norm(self.out(attended, residual=x))
        return self.mlp_norm(self.down(self.up(x), residual=x))
