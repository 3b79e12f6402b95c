"""The fused encoder: a vision transformer for inference, built on fastvqa's fused operators.

It runs the published checkpoints of SigLIP, CLIP, DINOv2 and ViT. Each `fk.FrozenLinear` computes
`residual + activation(linear(norm(x)))` in one call, where all but the linear layer are optional.

The constructors must keep the order in which they read tensors, because the stored hash of the weights depends on it.
In shapes, N is the number of images, P of an image's patches, and D is the model's width.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastvqa_kernels as fk
from fastvqa.models.positions import interpolate_positions
from fastvqa.vision.vit_checkpoint import Architecture, Checkpoint


class VisionTransformer:
    """A frozen vision transformer, which turns normalised pixels into patch vectors and a summary vector.

    Args:
        path: The file of weights.
        architecture: What the shapes of those weights do not say.
        side: That of the square input images, in pixels. It may differ from the one that the model was trained on.
        dtype: That of the matrix products in the transformer blocks. Nothing else is computed in less than float32.
        device: Where it runs.

    Attributes:
        sha256: The hash of the weights that were read.
        cpu_batch_size: How many images to give it at once on a CPU.
    """

    def __init__(
        self, path: Path, architecture: Architecture, side: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        checkpoint = Checkpoint(path, architecture, device)
        names = checkpoint.names

        # The convolution over patches that do not overlap is a linear layer on each flattened patch.
        weight, bias = checkpoint.weight_and_bias(names["patches"])  # [D, 3, patch_size, patch_size]
        self.patch_size = weight.shape[-1]
        self.patch_embedding = fk.FrozenLinear(weight.flatten(1), bias)

        positions = checkpoint.tensor(names["positions"]).flatten(0, -2)  # [tokens, D]
        if "class_token" in names:
            self.class_tokens = checkpoint.tensor(names["class_token"]).view(1, -1) + positions[0]  # [1, D]
            positions = positions[1:]
        else:
            self.class_tokens = positions[:0]  # [0, D]
        patches_per_side = side // self.patch_size
        if len(positions) != patches_per_side**2:
            positions = interpolate_positions(positions, patches_per_side, patches_per_side).contiguous()
        self.positions = positions  # [P, D]

        self.first_norm = _optional_norm(checkpoint, "first_norm")
        self.last_norm = _optional_norm(checkpoint, "last_norm")
        self.blocks = [_Block(checkpoint, layer, architecture, dtype) for layer in range(architecture.layers)]
        self.pooling_head = _PoolingHead(checkpoint, architecture) if "head" in names else None
        self.sha256 = checkpoint.digest.hexdigest()
        # On these processors fastvqa's own kernels run, and give each thread one image. Elsewhere a library does the
        # products. Its rounding may depend on the batch, which an image's features must not, so it gets one at a time.
        self.cpu_batch_size = torch.get_num_threads() if fk.cpu_prefers_int8() else 1

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode normalised pixels [N, 3, side, side].

        Returns:
            The patches [N, P, D], row by row, and the summary [N, D] of each whole image.
        """
        size = self.patch_size
        patch_pixels = pixels.unfold(2, size, size).unfold(3, size, size)  # [N, 3, rows, columns, size, size]
        patch_pixels = patch_pixels.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)  # [N, P, 3 · size · size]
        x = self.patch_embedding(patch_pixels) + self.positions
        x = torch.cat([self.class_tokens.expand(x.shape[0], -1, -1), x], 1)
        x = self.first_norm(x)
        for block in self.blocks:
            x = block(x)
        x = self.last_norm(x)
        patches = x[:, len(self.class_tokens) :]
        if self.pooling_head:
            return patches, self.pooling_head(x)
        return patches, x[:, 0]


def _optional_norm(checkpoint: Checkpoint, part: str) -> nn.Module:
    """Read a layer norm that only some families have. The others get a module that does nothing."""
    if part not in checkpoint.names:
        return nn.Identity()
    return checkpoint.layer_norm(checkpoint.names[part])


class _Block:
    """One pre-norm transformer block: self-attention and then an MLP, each with a residual connection."""

    def __init__(self, checkpoint: Checkpoint, layer: int, architecture: Architecture, dtype: torch.dtype) -> None:
        names = {part: name.format(layer) for part, name in checkpoint.names.items()}

        def read_linear(part: str) -> tuple[Tensor, Tensor]:
            """Read a layer's weight and bias, with any LayerScale that follows it multiplied in."""
            weight, bias = checkpoint.weight_and_bias(names[part])
            if f"{part}_scale" not in names:
                return weight, bias
            scale = checkpoint.tensor(names[f"{part}_scale"])
            return weight * scale[:, None], bias * scale

        self.heads = architecture.heads
        weights, biases = zip(read_linear("query"), read_linear("key"), read_linear("value"), strict=True)
        attention_norm = checkpoint.layer_norm(names["norm1"])
        self.qkv = fk.FrozenLinear(torch.cat(weights), torch.cat(biases), dtype=dtype, norm=attention_norm)
        self.out = fk.FrozenLinear(*read_linear("out"), dtype=dtype)

        weight, bias = read_linear("up")
        mlp_norm = checkpoint.layer_norm(names["norm2"])
        self.up = fk.FrozenLinear(weight, bias, dtype=dtype, norm=mlp_norm, activation=architecture.activation)
        self.down = fk.FrozenLinear(*read_linear("down"), dtype=dtype)

    def __call__(self, x: Tensor) -> Tensor:
        attended = fk.self_attention(self.qkv(x), self.heads)
        x = self.out(attended, residual=x)
        return self.down(self.up(x), residual=x)


class _PoolingHead:
    """SigLIP's summary of an image: attention from one learnt query to the patches, and then an MLP.

    The query is a constant, so no keys and no values need be computed for the patches. The query is multiplied into the
    key projection beforehand, and the value projection is applied after the patches have been averaged. The keys' bias
    adds the same to every score, so the softmax ignores it.
    """

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        name = checkpoint.names["head"]
        by_head = (3, architecture.heads, -1)  # query, key and value, each split into heads of width W
        # In float64, so that the library's order of summing, which may depend on the batch's size, changes no result.
        weight = checkpoint.tensor(f"{name}.attention.in_proj_weight").double()
        bias = checkpoint.tensor(f"{name}.attention.in_proj_bias").double()
        probe = checkpoint.tensor(f"{name}.probe").flatten().double()  # [D] the query before its projection
        query_weight, key_weight, value_weight = weight.unflatten(0, by_head)  # [heads, W, D] each
        query_bias, _, self.value_bias = bias.unflatten(0, by_head)  # [heads, W] each
        self.value_weight = value_weight.clone()  # a view would keep the other two weights in memory
        query = query_weight @ probe + query_bias  # [heads, W]
        self.score_weight = torch.einsum("hw,hwd->hd", query, key_weight) / math.sqrt(query.shape[1])  # [heads, D]

        self.out = fk.FrozenLinear(*checkpoint.weight_and_bias(f"{name}.attention.out_proj"))
        norm = checkpoint.layer_norm(f"{name}.layernorm")
        up_weight, up_bias = checkpoint.weight_and_bias(f"{name}.mlp.fc1")
        self.up = fk.FrozenLinear(up_weight, up_bias, norm=norm, activation=architecture.activation)
        self.down = fk.FrozenLinear(*checkpoint.weight_and_bias(f"{name}.mlp.fc2"))

    def __call__(self, patches: Tensor) -> Tensor:
        """Return the summary [N, D] of patches [N, P, D]."""
        patches = patches.double()
        attention = F.linear(patches, self.score_weight).mT.softmax(2)  # [N, heads, P]
        averaged = attention @ patches  # [N, heads, D]
        values = (averaged.transpose(0, 1) @ self.value_weight.mT).transpose(0, 1) + self.value_bias  # [N, heads, W]
        x = self.out(values.flatten(1).float())
        return self.down(self.up(x), residual=x)
