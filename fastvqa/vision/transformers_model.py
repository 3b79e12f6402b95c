"""Loads, saves and runs any vision model of the transformers library, through the model's own forward pass.

Some models, such as CLIP and SigLIP, read text as well. Only their half that reads images, the vision tower, is used.
"""

import hashlib
import inspect
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.engine.device import autocast
from fastvqa.utils import hub
from fastvqa.utils.errors import InputError

_UNUSED = "pooler"  # in the names of weights that no feature depends on; they are random if the checkpoint lacks them


def load_tower(name: str, revision: str | None) -> Any:
    """Load a vision model from the Hugging Face Hub or a folder. Of one that also reads text, return the tower."""

    def tower_of(model: Any) -> Any:
        return getattr(model, "vision_model", model)

    return hub.load_model("AutoModel", name, tower_of, [_UNUSED], revision)


def save_tower(name: str, revision: str | None, folder: Path) -> None:
    """Write a model's vision tower, and no other weights, into a folder that `load_tower` can read."""
    from transformers import MODEL_MAPPING

    tower = load_tower(name, revision)
    with hub.quiet_transformers():
        if type(tower.config) in MODEL_MAPPING:
            tower.save_pretrained(folder)
        else:  # transformers can open such a tower, BLIP's for example, only as a part of its whole model
            tower.save_pretrained(folder, state_dict=tower.state_dict(prefix="vision_model."))
            hub.load_config(name, revision).save_pretrained(folder)
    # safetensors writes files that only their owner can read.
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", weights)


class TransformersModel:
    """A vision model of transformers, which turns normalised pixels into patch vectors and a summary vector.

    Args:
        name: The model on the Hugging Face Hub, or its folder.
        revision: Its commit on the Hub, or None.
        grid: The encoder's grid. It only goes into `sha256`, since another grid gives other features.
        dtype: That of its matrix products, under autocast.
        device: Where it runs.

    Attributes:
        model: The module itself.
        sha256: The hash of the grid and the weights, which identifies the features that it makes.
        dtype: The dtype in which it really runs.
        cpu_batch_size: How many images to give it at once on a CPU.
    """

    def __init__(self, name: str, revision: str | None, grid: int, dtype: torch.dtype, device: torch.device) -> None:
        model = load_tower(name, revision)
        if "pixel_values" not in inspect.signature(model.forward).parameters:
            raise InputError(f"--encoder {name} is not a vision model")
        self.sha256 = _hash_of(model, grid)
        self.model = model.eval().to(device)
        # A half precision that the CPU lacks is widened to float32, as the fused operators widen it.
        is_native = device.type == "cuda" or (dtype == torch.bfloat16 and fk.cpu_has_bf16())
        self.dtype = dtype if is_native else torch.float32
        # In half precision the rounding depends on the batch, and an image's features must not.
        self.cpu_batch_size = 8 if self.dtype == torch.float32 else 1

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Encode normalised pixels [N, 3, H, W].

        Returns:
            The patches [N, P, D], row by row, and the summary [N, D] of each whole image, or None if the model makes
            no summary. Both are float32.
        """
        with autocast(pixels.device, self.dtype):
            output = self.model(pixel_values=pixels)
        hidden = output.last_hidden_state.float()
        if hidden.ndim == 4:  # a convolutional network's feature map [N, D, H, W]
            return hidden.flatten(2).transpose(1, 2), None
        token_count = hidden.shape[1]
        patch_count = math.isqrt(token_count) ** 2  # the patches form a square
        if patch_count < token_count:  # a class token, and any register tokens, come before them
            return hidden[:, -patch_count:], hidden[:, 0]
        if getattr(self.model, "use_head", False):  # SigLIP, which has a pooling head and no class token
            return hidden, output.pooler_output.float()
        return hidden, None


def _hash_of(model: Any, grid: int) -> str:
    """Hash the grid and the weights that are used. A grid of 0 adds nothing, so that the oldest runs' hashes hold."""
    digest = hashlib.sha256()
    if grid:
        digest.update(f"grid {grid}".encode())
    for name, tensor in model.state_dict().items():
        if _UNUSED not in name:
            digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()
