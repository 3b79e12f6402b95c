"""From JPEG files to features with SigLIP base, beside transformers and, where installed, OpenVINO and ONNX Runtime.

Each rival takes the model's place in our own `Encoder`, so all decode and pool alike. The weights are random.
"""

import copy
import importlib.util
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fastvqa_kernels as fk
from fastvqa.engine.device import DTYPES, choose_precision
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.encoder_choice import choose_encoder

from .measure import DEVICE

PICTURES = 256 if DEVICE == "cuda" else 8
SIZES = {}  # of SiglipVisionConfig, whose defaults are the base model's
device = torch.device(DEVICE)


def installed(*packages):
    """Return whether all the packages can be imported."""
    return all(importlib.util.find_spec(package) for package in packages)


class Outputs(torch.nn.Module):
    """A vision model that returns a plain tuple, for the ONNX exporter."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        output = self.model(pixel_values=pixels)
        return output.last_hidden_state, output.pooler_output


class Runtime:
    """Another runtime's model, which takes and gives NumPy arrays."""

    cpu_batch_size = PICTURES

    def __init__(self, run):
        self.run = run

    def __call__(self, pixels):
        return tuple(map(torch.from_numpy, self.run(pixels.numpy())))


def runtimes(model, side, path):
    """Export the model to `path`, and load it in each installed runtime. OpenVINO uses bfloat16 where it is native."""
    if DEVICE != "cpu" or not installed("onnxscript") or not (installed("openvino") or installed("onnxruntime")):
        return {}
    torch.onnx.export(Outputs(model).eval(), (torch.zeros(PICTURES, 3, side, side),), path, verbose=False)
    found, threads = {}, torch.get_num_threads()
    if installed("openvino"):
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
        found["OpenVINO"] = Runtime(lambda pixels: compiled(pixels).to_tuple())
    if installed("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        found["ONNX Runtime"] = Runtime(lambda pixels: session.run(None, {"pixels": pixels}))
    return found


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """Return each rival's encoder by name, all with the same random weights."""
    folder, config = tmp_path_factory.mktemp("siglip"), transformers.SiglipVisionConfig(**SIZES)
    torch.manual_seed(0)
    transformers.SiglipVisionModel(config).save_pretrained(folder)
    side = config.image_size
    transformers.SiglipImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    record = replace(choose_encoder(str(folder), device).config, fused=None, precision=choose_precision("auto", device))
    encoders = {"eager": Encoder(record, device)}
    for who, model in runtimes(encoders["eager"].model.model, side, folder / "model.onnx").items():
        encoders[who] = copy.copy(encoders["eager"])
        encoders[who].model = model
    return encoders


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Write synthetic JPEG files, and return their paths."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.RandomState(0)
    for number in range(PICTURES):
        small = Image.fromarray(random.randint(256, size=(60, 80, 3), dtype=np.uint8))
        small.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")  # COCO's usual size
    return sorted(folder.iterdir())


def flops(config):
    """Return the floating-point operations of the transformer's layers on one image."""
    tokens, width = (config.image_size // config.patch_size) ** 2, config.hidden_size
    return 2 * config.num_hidden_layers * tokens * width * (4 * width + 2 * config.intermediate_size + 2 * tokens)


@pytest.mark.parametrize("precision", ["auto"] if DEVICE == "cuda" else ["fp32", "bf16", "int8"])
def test_encoding(race, rivals, pictures, precision):
    if precision == "bf16" and DEVICE == "cpu" and not fk.cpu_has_bf16():
        pytest.skip("this processor has no bfloat16")
    plain, keys = rivals["eager"], [path.name for path in pictures]
    ours = choose_encoder(plain.config.name, device, precision=precision, images=pictures)
    assert ours.config.fused

    def job(encoder):
        return lambda: np.stack([image.features for image in encoder(pictures, keys)])

    jobs, expected = {who: job(encoder) for who, encoder in rivals.items()}, job(ours)()
    for who, rival in jobs.items():
        assert np.linalg.norm(rival() - expected) < 0.07 * np.linalg.norm(expected), who
    size = f"{PICTURES} JPEG files" + ", int8" * (precision == "int8")
    dtype = DTYPES.get(ours.config.precision, torch.float32)  # int8's limit is float32's, which it may pass
    race(
        "encoding with SigLIP base",
        size,
        job(ours),
        jobs,
        flops=PICTURES * flops(plain.model.model.config),
        dtype=dtype,
    )
