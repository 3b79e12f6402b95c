"""Any vision model of transformers, through its own forward pass."""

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


def load_tower(name: str, revision: str | None) -> Any:
    """The model or, of one that also reads text as CLIP and SigLIP do, its vision tower."""
    return hub.load_model("AutoModel", name, lambda model: getattr(model, "vision_model", model), ["pooler"], revision)


def save_tower(name: str, revision: str | None, folder: Path) -> None:
    """For `load_tower` to read. It holds the tower's weights alone."""
    from transformers import MODEL_MAPPING

    tower = load_tower(name, revision)
    with hub.quiet_transformers():
        if type(tower.config) in MODEL_MAPPING:
            tower.save_pretrained(folder)
        else:  # transformers opens such a tower, as BLIP's is, only as a part of its whole model
            tower.save_pretrained(folder, state_dict=tower.state_dict(prefix="vision_model."))
            hub.load_config(name, revision).save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # which are written as private files
        shutil.copymode(folder / "config.json", weights)


class TransformersModel:
    def __init__(self, name: str, revision: str | None, grid: int, dtype: torch.dtype, device: torch.device) -> None:
        model = load_tower(name, revision)
        if "pixel_values" not in inspect.signature(model.forward).parameters:
            raise InputError(f"--encoder {name} is not a vision model")
        digest = hashlib.sha256(f"grid {grid}".encode() if grid else b"")
        for key, tensor in model.state_dict().items():
            if "pooler" not in key:  # unused, and random when the checkpoint has none
                digest.update(tensor.contiguous().numpy().tobytes())
        self.model, self.sha256 = model.eval().to(device), digest.hexdigest()
        # Half precision that a processor lacks is widened, as the fused operators do.
        is_native = device.type == "cuda" or (dtype == torch.bfloat16 and fk.cpu_has_bf16())
        self.dtype = dtype if is_native else torch.float32
        self.cpu_batch_size = 8 if self.dtype == torch.float32 else 1  # in half precision, rounding follows the batch

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The patches [N, side², D] in reading order, and the summary [N, D] of a model that makes one."""
        with autocast(pixels.device, self.dtype):
            output = self.model(pixel_values=pixels)
        hidden = output.last_hidden_state.float()
        if hidden.ndim == 4:  # a convolutional map [N, D, H, W]
            return hidden.flatten(2).transpose(1, 2), None
        patches = math.isqrt(hidden.shape[1]) ** 2
        if patches < hidden.shape[1]:  # the class token, and any register tokens, come before the patches
            return hidden[:, -patches:], hidden[:, 0]
        return hidden, output.pooler_output.float() if getattr(self.model, "use_head", False) else None  # SigLIP's
