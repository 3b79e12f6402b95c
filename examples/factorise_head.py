"""Factorises the last layer of a pretrained image classifier.

python factorise_head.py [MODEL] [IMAGE ...]

With no image files, it compares the heads on synthetic images.
"""

import os
import sys

import torch
from PIL import Image
from transformers import AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # from here it needs no torchvision

import fastvqa_kernels as fk

os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or transformers asks the hub to convert .bin weights
name, *files = sys.argv[1:] or ["microsoft/resnet-50"]
model = AutoModelForImageClassification.from_pretrained(name).eval().requires_grad_(False)
torch.manual_seed(0)
if files:
    images = [Image.open(file).convert("RGB") for file in files]
else:
    images = [Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()) for _ in range(16)]
inputs = AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")

layer_name, dense = [
    (layer_name, layer) for layer_name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
][-1]
before = model(**inputs).logits.argmax(1)
full = min(dense.weight.shape)
print(f"{layer_name} has {dense.weight.numel():,} weights; {len(images)} {'' if files else 'synthetic '}images")
for rank in (max(1, full // 8), max(1, full // 2), full):
    head = fk.LowRankHead.from_linear(dense, rank)
    model.set_submodule(layer_name, head)
    same = (model(**inputs).logits.argmax(1) == before).float().mean()
    print(f"rank {rank}: {head.u.numel() + head.v.numel():,} weights, agreement with the dense layer: {same:.3f}")
