"""What is stored of a vision model's outputs, on small random models."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

from fastvqa import InputError
from fastvqa.data.encoder import Encoder
from fastvqa.run import migrations
from fastvqa.utils import hub

CPU = torch.device("cpu")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
PATCHES = SIZES | {"image_size": 48, "patch_size": 8}
CONFIGS = {
    "vit": lambda: tf.ViTConfig(**PATCHES),
    "siglip": lambda: tf.SiglipConfig(vision_config=PATCHES, text_config=SIZES | {"vocab_size": 4}),
    "resnet": lambda: tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
}
PICTURES = [Image.fromarray(a) for a in np.random.RandomState(0).randint(256, size=(19, 30, 60, 3), dtype=np.uint8)]
KEYS = [str(number) for number in range(len(PICTURES))]


def save(name, folder):
    torch.manual_seed(0)
    model = tf.AutoModel.from_config(CONFIGS[name]()).eval()
    model.save_pretrained(folder)
    processor = tf.ViTImageProcessor(size={"height": 48, "width": 48}, resample=Image.Resampling.BICUBIC)
    processor.save_pretrained(folder)
    with torch.no_grad():
        return getattr(model, "vision_model", model)(**processor(PICTURES, return_tensors="pt"))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_region_is_its_patches_mean_and_then_the_summary(name, tmp_path):
    output = save(name, tmp_path)
    hidden = output.last_hidden_state
    patches = hidden.permute(0, 2, 3, 1) if name == "resnet" else hidden[:, -36:].unflatten(1, (6, 6))
    summary = {"vit": hidden[:, 0], "siglip": output.pooler_output, "resnet": torch.empty(19, 0)}[name]
    images = list(Encoder(str(tmp_path), CPU, precision="fp32")(PICTURES, KEYS))
    assert [image.key for image in images] == KEYS and images[0].boxes[2].tolist() == [40, 0, 60, 10]
    top_right = torch.cat([patches[:, :2, 4:].mean((1, 2)), summary], 1)
    np.testing.assert_allclose([image.features[2] for image in images], top_right, atol=1e-5)
    whole = list(Encoder(str(tmp_path), CPU, grid=0, precision="fp32")(PICTURES, KEYS))
    np.testing.assert_allclose([image.features for image in whole], patches.flatten(1, 2), atol=1e-5)
    half = list(Encoder(str(tmp_path), CPU, precision="bf16")(PICTURES, KEYS))
    np.testing.assert_allclose([image.features[2] for image in half], top_right, atol=0.05)


def test_a_stored_run_keeps_its_grid(tmp_path):
    save("vit", tmp_path)
    weights = tf.AutoModel.from_pretrained(tmp_path).state_dict()
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for name, t in weights.items() if "pooler" not in name))
    released = {"kind": "model", "name": str(tmp_path), "sha256": digest.hexdigest()}
    records = [
        migrations.encoder(released),
        *(Encoder(str(tmp_path), CPU, grid).identity() for grid in (2, 3)),
    ]
    assert len({record["sha256"] for record in records}) == 3
    for record, shape in zip(records, [(36, 8), (4, 16), (9, 16)], strict=True):
        encoder = Encoder.matching(record, CPU)
        assert encoder.identity() == record and next(encoder(PICTURES[:1], KEYS)).features.shape == shape


def test_weights_that_do_not_load_are_named(tmp_path):
    save("vit", tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items() if "pooler" not in name}
    save_file(weights, path)
    Encoder(str(tmp_path), CPU)  # the pooler is never used
    del weights["layernorm.bias"]
    save_file(weights | {"layernorm.weight": torch.ones(3)}, path)
    with pytest.raises(InputError, match=r"layernorm\.weight, layernorm\.bias$"):
        Encoder(str(tmp_path), CPU)


def test_a_model_brings_no_kernels_from_the_hub(encoder, tmp_path, monkeypatch):
    def get_kernel(*arguments, **_):
        fetched.append(arguments)
        raise FileNotFoundError

    fetched = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", get_kernel, raising=False)
    assert not Encoder(str(encoder), CPU).model.use_kernels

    folder = shutil.copytree(encoder, tmp_path / "asks")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "kernels-community/any"}))
    Encoder(str(folder), CPU)
    hub.random_model("ViTModel", hub.load_config(folder))
    assert not fetched

    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(InputError, match="code for a quantised model"):
        Encoder(str(folder), CPU)
