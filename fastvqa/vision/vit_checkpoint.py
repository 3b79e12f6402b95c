"""Reads the published checkpoints of SigLIP, CLIP, DINOv2 and ViT for `fastvqa.vision.vit`, without transformers.

The four families have nearly the same architecture, and mostly differ in what they call its parts.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn

from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading
from fastvqa.utils.weights import read_checkpoint

# From each part of the model to its name in a family's checkpoint, where {} stands for the layer's number. A family
# lacks the parts that are not listed for it. "out" is the attention's output projection, "up" and "down" are the MLP's
# two layers, a "_scale" is DINOv2's LayerScale after that layer, and "head" is SigLIP's pooling head.
_CLIP = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding.weight",
    "norm1": "encoder.layers.{}.layer_norm1",
    "query": "encoder.layers.{}.self_attn.q_proj",
    "key": "encoder.layers.{}.self_attn.k_proj",
    "value": "encoder.layers.{}.self_attn.v_proj",
    "out": "encoder.layers.{}.self_attn.out_proj",
    "norm2": "encoder.layers.{}.layer_norm2",
    "up": "encoder.layers.{}.mlp.fc1",
    "down": "encoder.layers.{}.mlp.fc2",
}
_VIT = {
    "patches": "embeddings.patch_embeddings.projection",
    "positions": "embeddings.position_embeddings",
    "class_token": "embeddings.cls_token",
    "norm1": "encoder.layer.{}.layernorm_before",
    "query": "encoder.layer.{}.attention.attention.query",
    "key": "encoder.layer.{}.attention.attention.key",
    "value": "encoder.layer.{}.attention.attention.value",
    "out": "encoder.layer.{}.attention.output.dense",
    "norm2": "encoder.layer.{}.layernorm_after",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "last_norm": "layernorm",
}
_WEIGHT_NAMES = {
    "siglip_vision_model": _CLIP | {"last_norm": "post_layernorm", "head": "head"},
    "clip_vision_model": _CLIP | {"class_token": "embeddings.class_embedding", "first_norm": "pre_layrnorm"},
    "vit": _VIT,
    "dinov2": _VIT
    | {
        "norm1": "encoder.layer.{}.norm1",
        "out_scale": "encoder.layer.{}.layer_scale1.lambda1",
        "norm2": "encoder.layer.{}.norm2",
        "up": "encoder.layer.{}.mlp.fc1",
        "down": "encoder.layer.{}.mlp.fc2",
        "down_scale": "encoder.layer.{}.layer_scale2.lambda1",
    },
}
# From the names that transformers gives activation functions to those of `fk.FrozenLinear`.
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


class Architecture(NamedTuple):
    """What the shapes of a model's weights do not say. `FusedModel.architecture` stores the fields by these names."""

    family: str  # the `model_type` of transformers
    layers: int
    heads: int  # of attention
    activation: str  # of the MLP, as `fk.FrozenLinear` names it
    eps: float  # of the layer norms

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """Return the architecture of a transformers config, or None if the fused encoder cannot run that model."""
        if config.model_type not in _WEIGHT_NAMES or config.hidden_act not in _ACTIVATIONS:
            return None
        has_gated_mlp = getattr(config, "use_swiglu_ffn", False)  # as the largest DINOv2 has
        is_siglip_without_head = not getattr(config, "vision_use_head", True)
        if has_gated_mlp or is_siglip_without_head:
            return None
        return cls(
            family=config.model_type,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            activation=_ACTIVATIONS[config.hidden_act],
            eps=config.layer_norm_eps,
        )


class MissingWeightError(InputError):
    """A checkpoint has no tensor of the name that its family's publisher uses."""


class Checkpoint:
    """Reads a model's weights one tensor at a time, in float32, and hashes all that it reads.

    The hash depends on the order of reading. Runs store it, so a model must always read its tensors in the same order.

    Attributes:
        names: The name in this checkpoint of each part that the model's family has.
        digest: The running SHA-256 of the tensors read so far.
    """

    def __init__(self, path: Path, architecture: Architecture, device: torch.device) -> None:
        self.names = _WEIGHT_NAMES[architecture.family]
        self.digest = hashlib.sha256()
        self._path = path
        self._eps = architecture.eps
        self._device = device
        if path.suffix == ".safetensors":
            with reading(path):
                file = safe_open(path, "pt", backend="pread")
            self._keys = set(file.keys())
            self._read = file.get_tensor
        else:
            tensors = read_checkpoint(path)
            self._keys = set(tensors)
            self._read = tensors.__getitem__
        # In the checkpoint of a larger model, all the names have a prefix, such as "vision_model.".
        patch_weight = f"{self.names['patches']}.weight"
        prefixes = [key.removesuffix(patch_weight) for key in self._keys if key.endswith(patch_weight)]
        self._prefix = min(prefixes, default="")

    def tensor(self, name: str) -> Tensor:
        """Read one tensor onto the device.

        Raises:
            MissingWeightError: If the checkpoint does not have it.
        """
        key = self._prefix + name
        if key not in self._keys:
            raise MissingWeightError(f"{self._path} has no tensor {key}")
        tensor = self._read(key).float().contiguous()
        self.digest.update(tensor.numpy().data)
        return tensor.to(self._device)

    def weight_and_bias(self, layer: str) -> tuple[Tensor, Tensor]:
        """Read the weight and the bias of the layer of this name. A layer without a bias gets zeros."""
        weight = self.tensor(f"{layer}.weight")
        if f"{self._prefix}{layer}.bias" not in self._keys:
            return weight, weight.new_zeros(len(weight))
        return weight, self.tensor(f"{layer}.bias")

    def layer_norm(self, layer: str) -> nn.LayerNorm:
        """Read the layer norm of this name, as a frozen module."""
        weight, bias = self.weight_and_bias(layer)
        norm = nn.LayerNorm(len(weight), self._eps)
        norm.weight = nn.Parameter(weight, requires_grad=False)
        norm.bias = nn.Parameter(bias, requires_grad=False)
        return norm
