"""Tiny image encoders with random weights, saved with their processors."""

import numpy as np
import torch
import transformers as tf
from PIL import Image

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
PATCHES = SIZES | {"image_size": 48, "patch_size": 8}
TOWERS = {"vision_config": PATCHES, "text_config": SIZES | {"vocab_size": 4}}
CONFIGS = {
    "vit": lambda: tf.ViTConfig(**PATCHES, qkv_bias=False),
    "siglip": lambda: tf.SiglipConfig(**TOWERS),
    "clip": lambda: tf.CLIPConfig(**TOWERS),
    "dinov2": lambda: tf.Dinov2Config(**PATCHES | {"image_size": 80}),  # whose positions are stretched
    "blip": lambda: tf.BlipConfig(**TOWERS),  # whose tower transformers cannot open by itself
    "swiglu": lambda: tf.Dinov2Config(**PATCHES, use_swiglu_ffn=True),
    "resnet": lambda: tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
    "mae": lambda: tf.ViTMAEConfig(**PATCHES),
}
TUNED = ["vit", "siglip", "clip", "dinov2"]
PICTURES = [Image.fromarray(a) for a in np.random.RandomState(0).randint(256, size=(19, 30, 60, 3), dtype=np.uint8)]
SQUARE = {"size": {"height": 48, "width": 48}}


def save(name, folder, processor=None):
    """Returns transformers' own output for PICTURES."""
    torch.manual_seed(0)
    model = tf.AutoModel.from_config(CONFIGS[name]()).eval().requires_grad_(False)
    for parameter in model.parameters():  # so that no bias is 0, and no norm or scale is 1
        parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    processor = processor or tf.ViTImageProcessor(**SQUARE, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4])
    processor.save_pretrained(folder)
    return getattr(model, "vision_model", model)(**processor(PICTURES, return_tensors="pt"))
