import socket

import numpy as np
import pytest
import torch
from PIL import Image

from fastvqa import Predictor
from fastvqa.vision.encoder import Encoder
from tests.support import painted, tiny
from tests.support.tasks import prepared


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.write_source(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def data(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "tiny"
    tiny.prepare(source, "--features", source / "features", "--out", out)
    return out


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """A finished run that has learnt its task. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "run"
    tiny.train(data, out, "--method", "rmlvqa", "--epochs", 20, "--lr", 0.02, "--width", 32)
    return out


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A small ViT with random weights."""
    import transformers

    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)  # `seeded` comes after this fixture, whose weights would depend on the test before
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=16, **sizes)).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pictures(source, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.RandomState(0)
    for path in (source / "features").iterdir():
        Image.fromarray(random.randint(256, size=(20, 30, 3), dtype=np.uint8)).save(folder / f"{path.stem}.png")
    return folder


@pytest.fixture(scope="session")
def picture_data(source, pictures, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "pictures"
    tiny.prepare(source, "--images", pictures, "--encoder", encoder, "--out", out)
    return out


@pytest.fixture(scope="session")
def picture_run(picture_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "pictures"
    tiny.train(picture_data, out, "--method", "baseline")
    return out


@pytest.fixture(scope="module")
def predictor(picture_run):
    return Predictor(picture_run, "cpu")


@pytest.fixture
def encoded(monkeypatch):
    """The number of pictures in each call of an encoder that has any."""
    sizes = []

    def counted(method):
        def call(self, images, *arguments):
            sizes.extend([len(images)] if images else [])
            return method(self, images, *arguments)

        return call

    for name in ("__call__", "encode_files"):
        monkeypatch.setattr(Encoder, name, counted(getattr(Encoder, name)))
    return sizes


@pytest.fixture(scope="session")
def painted_source(tmp_path_factory):
    return painted.write_source(tmp_path_factory.mktemp("painted"))


@pytest.fixture(scope="session")
def painted_data(painted_source, encoder, tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "painted"
    flags = "--encoder", encoder, "--precision", "fp32", "--no-near-copies"
    tiny.prepare(painted_source, "--images", painted_source / "images", *flags, "--out", out)
    return out


@pytest.fixture(scope="session")
def painted_run(painted_data, tmp_path_factory):
    """A finished run that reads pictures and can promise a risk. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "painted"
    tiny.train(painted_data, out, "--epochs", 10, "--lr", 0.02, "--width", 32)
    return out


@pytest.fixture(autouse=True)
def own_output_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FASTVQA_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session", autouse=True)
def own_patient_key(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
        yield


@pytest.fixture
def no_network(monkeypatch):
    """On a GPU, transformers would look on the hub for kernels to download and run."""

    def refuse(*arguments, **options):
        pytest.fail(f"a command reached for the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture
def transformers_looks_for_a_gpu_afresh():
    from transformers.utils import import_utils

    import_utils.is_torch_cuda_available.cache_clear()
    yield
    import_utils.is_torch_cuda_available.cache_clear()


@pytest.fixture(scope="session")
def rare_answers(tmp_path_factory):
    """120 answers with two training pictures each."""
    random, features, splits = np.random.RandomState(0), {}, {}
    looks = random.randn(120, 1, 32)
    for split, each in {"train": 2, "val": 3, "test": 2}.items():
        for number in range(120 * each):
            features[f"{split}{number}"] = looks[number % 120] + 0.7 * random.randn(1, 32)
            splits.setdefault(split, []).append(("What is it?", f"thing {number % 120}", f"{split}{number}"))
    return prepared(tmp_path_factory.mktemp("rare"), splits, features)
