"""SigLIP, CLIP, DINOv2 and ViT for inference, on the fused operators. It reads their checkpoints by itself."""

import hashlib
import math
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.positions import interpolate_positions
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import reading
from fastvqa.utils.weights import read_checkpoint

# What each family's checkpoint calls our parts. A part that has no name, the family lacks.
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
_NAMES = {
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
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


class Architecture(NamedTuple):
    """What the shapes of a model's weights do not say."""

    family: str
    layers: int
    heads: int
    activation: str
    eps: float

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None for a model of another kind."""
        if config.model_type not in _NAMES or config.hidden_act not in _ACTIVATIONS:
            return None
        if getattr(config, "use_swiglu_ffn", False) or not getattr(config, "vision_use_head", True):
            return None
        sizes = config.num_hidden_layers, config.num_attention_heads
        return cls(config.model_type, *sizes, _ACTIVATIONS[config.hidden_act], config.layer_norm_eps)


class MissingWeightError(InputError):
    pass


class _Checkpoint:
    """Reads one tensor at a time, and hashes all that it reads."""

    def __init__(self, path: Path, architecture: Architecture, device: torch.device) -> None:
        self.names, self.eps, self.device = _NAMES[architecture.family], architecture.eps, device
        self.path = path
        if path.suffix == ".safetensors":
            with reading(path):
                file = safe_open(path, "pt", backend="pread")
            self._keys, self._read = set(file.keys()), file.get_tensor
        else:
            tensors = read_checkpoint(path)
            self._keys, self._read = set(tensors), tensors.__getitem__
        first = f"{self.names['patches']}.weight"
        self._prefix = min((key.removesuffix(first) for key in self._keys if key.endswith(first)), default="")
        self.digest = hashlib.sha256()

    def tensor(self, name: str) -> Tensor:
        if self._prefix + name not in self._keys:
            raise MissingWeightError(f"{self.path} has no tensor {self._prefix}{name}")
        tensor = self._read(self._prefix + name).float().contiguous()
        self.digest.update(tensor.numpy().data)
        return tensor.to(self.device)

    def linear(self, name: str) -> tuple[Tensor, Tensor]:
        weight = self.tensor(f"{name}.weight")
        has_bias = f"{self._prefix}{name}.bias" in self._keys
        return weight, self.tensor(f"{name}.bias") if has_bias else weight.new_zeros(len(weight))

    def norm(self, name: str) -> nn.LayerNorm:
        weight, bias = self.linear(name)
        norm = nn.LayerNorm(len(weight), self.eps)
        norm.weight, norm.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
        return norm


class _Block:
    def __init__(self, file: _Checkpoint, layer: int, architecture: Architecture, dtype: torch.dtype) -> None:
        names = {part: name.format(layer) for part, name in file.names.items()}

        def scaled(part: str) -> tuple[Tensor, Tensor]:
            weight, bias = file.linear(names[part])
            if f"{part}_scale" not in names:
                return weight, bias
            scale = file.tensor(names[f"{part}_scale"])
            return weight * scale[:, None], bias * scale

        weights, biases = zip(*(file.linear(names[part]) for part in ("query", "key", "value")), strict=True)
        self.heads = architecture.heads
        self.qkv = fk.FrozenLinear(torch.cat(weights), torch.cat(biases), dtype=dtype, norm=file.norm(names["norm1"]))
        self.out = fk.FrozenLinear(*scaled("out"), dtype=dtype)
        self.up = fk.FrozenLinear(
            *file.linear(names["up"]), dtype=dtype, norm=file.norm(names["norm2"]), activation=architecture.activation
        )
        self.down = fk.FrozenLinear(*scaled("down"), dtype=dtype)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.out(fk.self_attention(self.qkv(x), self.heads), residual=x)
        return self.down(self.up(x), residual=x)


class _PoolingHead:
    """SigLIP's summary. Its one query is a constant, so neither keys nor values need be made for each patch."""

    def __init__(self, file: _Checkpoint, architecture: Architecture) -> None:
        name, heads = file.names["head"], architecture.heads
        # In float64, so that the library's order of summing, which may follow the batch's size, changes no result.
        weight, bias = (file.tensor(f"{name}.attention.in_proj_{part}").double() for part in ("weight", "bias"))
        to_query, to_key, to_value = weight.unflatten(0, (3, heads, -1))
        query_bias, _, self.value_bias = bias.unflatten(0, (3, heads, -1))
        self.to_value = to_value.clone()
        query = to_query @ file.tensor(f"{name}.probe").flatten().double() + query_bias  # [heads, width]
        self.to_score = torch.einsum("hw,hwm->hm", query, to_key) / math.sqrt(query.shape[1])
        self.out = fk.FrozenLinear(*file.linear(f"{name}.attention.out_proj"))
        norm, activation = file.norm(f"{name}.layernorm"), architecture.activation
        self.up = fk.FrozenLinear(*file.linear(f"{name}.mlp.fc1"), norm=norm, activation=activation)
        self.down = fk.FrozenLinear(*file.linear(f"{name}.mlp.fc2"))

    def __call__(self, patches: Tensor) -> Tensor:
        wide = patches.double()
        pooled = F.linear(wide, self.to_score).mT.softmax(2) @ wide  # [N, heads, M]
        values = (pooled.transpose(0, 1) @ self.to_value.mT).transpose(0, 1) + self.value_bias
        x = self.out(values.flatten(1).float())
        return self.down(self.up(x), residual=x)


class VisionTransformer:
    """The blocks' products are in `dtype`, and all the rest is in float32."""

    def __init__(
        self, path: Path, architecture: Architecture, side: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        file = _Checkpoint(path, architecture, device)
        names = file.names
        weight, bias = file.linear(names["patches"])
        self.patch, self.embed = weight.shape[-1], fk.FrozenLinear(weight.flatten(1), bias)
        positions = file.tensor(names["positions"]).flatten(0, -2)
        self.first_tokens = positions[:0]
        if "class_token" in names:
            self.first_tokens, positions = file.tensor(names["class_token"]).view(1, -1) + positions[0], positions[1:]
        self.positions = _stretched(positions, side // self.patch)
        self.first_norm, self.last_norm = (
            file.norm(names[part]) if part in names else nn.Identity() for part in ("first_norm", "last_norm")
        )
        self.blocks = [_Block(file, layer, architecture, dtype) for layer in range(architecture.layers)]
        self.head = _PoolingHead(file, architecture) if "head" in names else None
        self.sha256 = file.digest.hexdigest()
        # Our kernels give each thread a picture. A library's rounding may depend on the batch, so it gets one alone.
        self.cpu_batch_size = torch.get_num_threads() if fk.cpu_prefers_int8() else 1

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The patches [N, P, M] in reading order, and the summary [N, M]."""
        squares = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = self.embed(squares.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)) + self.positions
        x = self.first_norm(torch.cat([self.first_tokens.expand(x.shape[0], -1, -1), x], 1))
        for block in self.blocks:
            x = block(x)
        x = self.last_norm(x)
        return x[:, len(self.first_tokens) :], self.head(x) if self.head else x[:, 0]


def _stretched(positions: Tensor, side: int) -> Tensor:
    """A square of position vectors, for a picture of another size than they were trained on."""
    if len(positions) == side**2:
        return positions
    return interpolate_positions(positions, side, side).contiguous()
