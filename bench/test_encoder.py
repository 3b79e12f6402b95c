"""From JPEG files to features with SigLIP base, beside transformers and, where installed, OpenVINO and ONNX Runtime.

Each rival takes the model's place in our own `Encoder`, so all decode and pool alike. In floating point, the weights
are random and the images synthetic. In int8 both are real, since each contender's error stands beside its time.

In int8, ONNX Runtime quantises dynamically, with a scale for each tensor, channel or block of 128 weights. Its static
quantisation, fused attention and larger batches were no faster. OpenVINO is either calibrated by NNCF on 16 other
images, or has only its weights in int8. A peer whose packages are missing is skipped; `INT8_PEERS` lists them. The
saved results are of ONNX Runtime 1.32 and OpenVINO 2026.5.
"""

import copy
import importlib.util
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fastvqa_kernels as fk
from fastvqa.engine.device import DTYPES, choose_precision
from fastvqa.utils.errors import InputError
from fastvqa.vision.encoder import Encoder
from fastvqa.vision.encoder_choice import DEFAULT_ENCODER, choose_encoder
from fastvqa.vision.threads import map_ahead, single_core_workers

from . import encoder_peers
from .measure import DEVICE

PICTURES = 256 if DEVICE == "cuda" else 8
SIZES = {}  # of SiglipVisionConfig, whose defaults are the base model's
REAL_IMAGES = Path(__file__).parents[2] / "shared/data/vqa-rad/images"
INT8_IMAGES = 16  # that are timed; as many others calibrate a peer
INT8_SECONDS = 12  # of a race, since the contenders are close
INT8_PEERS = {  # the packages that each needs, and what makes its models
    "ONNX Runtime": (["onnxscript", "onnxruntime"], encoder_peers.onnx_runtime_in_int8),
    "OpenVINO": (["onnxscript", "openvino", "nncf"], encoder_peers.openvino_in_int8),
}
device = torch.device(DEVICE)


def installed(*packages):
    """Return whether all the packages can be imported."""
    return all(importlib.util.find_spec(package) for package in packages)


def pixels_of(encoder, files):
    """Return the files as bytes [N, side, side, 3]."""
    return torch.from_numpy(np.stack([encoder.decode(file)[0] for file in files]))


def job_of(encoder, files):
    """Return a job that encodes the files as `prepare` does."""
    by_key = {file.name: file for file in files}
    return lambda: np.stack([image.features for image in encoder.encode_files(by_key, {})])


def job_of_peer(encoder, peer, files):
    """Return a job that encodes the files with a peer in the place of the model, each core a batch at a time."""
    encoder = copy.copy(encoder)
    encoder.model = peer
    batches = [files[start : start + peer.batch_size] for start in range(0, len(files), peer.batch_size)]

    def encode(batch):
        return encoder.features(pixels_of(encoder, batch)).numpy()

    return lambda: np.concatenate(list(map_ahead(single_core_workers(), encode, batches, len(batches))))


def relative_error(found, expected):
    """Return the length of the difference, as a fraction of the expected features' length."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    """Return an encoder with random weights, which runs through transformers."""
    folder = tmp_path_factory.mktemp("siglip")
    config = transformers.SiglipVisionConfig(**SIZES)
    torch.manual_seed(0)
    transformers.SiglipVisionModel(config).save_pretrained(folder)
    side = config.image_size
    transformers.SiglipImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    chosen = choose_encoder(str(folder), device).config
    return Encoder(replace(chosen, fused=None, precision=choose_precision("auto", device)), device)


@pytest.fixture(scope="module")
def peers(eager, tmp_path_factory):
    """Return the same model in floating point in each installed runtime, by name."""
    if DEVICE != "cpu" or not installed("onnxscript"):
        return {}
    folder = tmp_path_factory.mktemp("onnx")
    found = {}
    if installed("openvino"):
        batch_size = encoder_peers.OPENVINO_BATCH_SIZE
        path = encoder_peers.export(eager.model.model, folder, batch_size)
        found["OpenVINO"] = encoder_peers.in_openvino(path, batch_size)
    if installed("onnxruntime"):
        found["ONNX Runtime"] = encoder_peers.in_onnx_runtime(encoder_peers.export(eager.model.model, folder))
    return found


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Write synthetic JPEG files, and return their paths."""
    folder = tmp_path_factory.mktemp("pictures")
    random = np.random.RandomState(0)
    for number in range(PICTURES):
        small = Image.fromarray(random.randint(256, size=(60, 80, 3), dtype=np.uint8))
        small.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")  # COCO's usual size
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def real_images():
    """Return the files of VQA-RAD's images."""
    if DEVICE != "cpu":
        pytest.skip("int8 is for CPUs")
    if not REAL_IMAGES.is_dir():
        pytest.skip(f"VQA-RAD's images are not in {REAL_IMAGES}")
    return sorted(REAL_IMAGES.iterdir())


@pytest.fixture(scope="module")
def pretrained(real_images):
    """Return the default encoder in int8, and the same through transformers in float32."""
    try:
        ours = choose_encoder(DEFAULT_ENCODER, device, precision="int8", images=real_images)
    except InputError as error:
        pytest.skip(str(error))
    return ours, Encoder(replace(ours.config, fused=None, precision="fp32"), device)


def flops(config):
    """Return the floating-point operations of the transformer's layers on one image."""
    tokens = (config.image_size // config.patch_size) ** 2
    width = config.hidden_size
    return 2 * config.num_hidden_layers * tokens * width * (4 * width + 2 * config.intermediate_size + 2 * tokens)


@pytest.mark.parametrize("precision", ["auto"] if DEVICE == "cuda" else ["fp32", "bf16"])
def test_encoding(race, eager, peers, pictures, precision):
    if precision == "bf16" and not fk.cpu_has_bf16():
        pytest.skip("this processor has no bfloat16")
    ours = choose_encoder(eager.config.name, device, precision=precision, images=pictures)
    assert ours.config.fused
    rivals = {"eager": job_of(eager, pictures)}
    rivals |= {who: job_of_peer(eager, peer, pictures) for who, peer in peers.items()}
    expected = job_of(ours, pictures)()
    for who, rival in rivals.items():
        assert relative_error(rival(), expected) < 0.07, who
    race(
        "encoding with SigLIP base",
        f"{PICTURES} JPEG files",
        job_of(ours, pictures),
        rivals,
        flops=PICTURES * flops(eager.model.model.config),
        dtype=DTYPES[ours.config.precision],
    )


@pytest.mark.parametrize("peer_name", INT8_PEERS)
def test_int8_encoder(race, pretrained, real_images, tmp_path, peer_name):
    packages, make_peers = INT8_PEERS[peer_name]
    for package in packages:
        pytest.importorskip(package)
    ours, reference = pretrained
    files = real_images[:INT8_IMAGES]
    calibration = ours.preprocessing.normalised(pixels_of(ours, real_images[INT8_IMAGES : 2 * INT8_IMAGES]))
    settings = make_peers(reference.model.model, tmp_path, calibration)
    rivals = {f"{peer_name} {setting}": job_of_peer(ours, peer, files) for setting, peer in settings.items()}

    expected = job_of(reference, files)()
    jobs = {"fastvqa": job_of(ours, files), **rivals}
    race(
        f"encoding in int8, beside {peer_name}",
        f"{len(files)} JPEG files",
        jobs["fastvqa"],
        rivals,
        flops=len(files) * flops(reference.model.model.config),  # against float32's rate, which int8 may pass
        errors={who: relative_error(job(), expected) for who, job in jobs.items()},
        seconds=INT8_SECONDS,
    )
