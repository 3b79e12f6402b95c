"""The commands on a GPU, beside the same on the CPU. The GPU is real where there is one, and pretend elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastvqa import Predictor, calibrate, evaluate, predict
from fastvqa.ingest.prepared import open_data
from fastvqa.vision.encoder import Encoder
from tests.support import tiny
from tests.support.backbones import save_backbone, shallow
from tests.support.vision_language import save_model

pytest.importorskip("triton")
from tests.support.pretend_device import PretendDevice, assert_close_figures, real_or_pretend_gpu

pytestmark = pytest.mark.usefixtures("no_network", "transformers_looks_for_a_gpu_afresh")
CPU = "--device", "cpu"
CUDA = "--device", "cuda"


@pytest.fixture(autouse=True)
def no_kernel_is_rejected(monkeypatch):
    """Or plain PyTorch would give the right answers, and hide that the kernels do not."""
    monkeypatch.setattr("fastvqa.engine.kernel_check.warn", pytest.fail)


@pytest.fixture
def prepare(source, pictures, encoder, tmp_path):
    """Prepares the images with these flags, and returns the encoder's record and the features."""

    def run(name, *flags):
        tiny.prepare(source, "--images", pictures, "--encoder", encoder, "--out", tmp_path / name, *flags)
        return open_data(tmp_path / name).encoder, np.fromfile(tmp_path / name / "features.f16", np.float16)

    return run


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_images_are_prepared_in_half_precision_as_on_the_cpu(prepare, tmp_path, precision):
    flags = "--precision", precision, *CUDA
    with real_or_pretend_gpu():
        record, found = prepare("device", *flags)
        assert prepare("again", *flags, "--features", tmp_path / "device")[0] == record
    assert record.fused and record.precision in ("bf16", "fp16")
    np.testing.assert_allclose(found, prepare("host", "--precision", "fp32", *CPU)[1], atol=0.05)


def encoded(record, device, pictures):
    paths = sorted(pictures.iterdir())[:3]
    return np.stack([image.features for image in Encoder(record, torch.device(device))(paths, list("abc"))])


def test_a_record_in_int8_is_encoded_in_half_precision(prepare, pictures):
    record, _ = prepare("host", "--precision", "int8", *CPU)
    with real_or_pretend_gpu():
        half = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        found = encoded(record, "cuda:0", pictures)
        np.testing.assert_array_equal(found, encoded(replace(record, precision=half), "cuda:0", pictures))
    assert record.precision == "int8"
    np.testing.assert_allclose(found, encoded(record, "cpu", pictures), atol=0.1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
@pytest.mark.parametrize(("recorded", "native"), [("int8", "fp16"), ("bf16", "fp32")])
def test_a_t4_emulates_no_precision(prepare, pictures, recorded, native):
    record, _ = prepare("host", "--precision", recorded, *CPU)
    with PretendDevice(capability=(7, 5)):
        found = encoded(record, "cuda:0", pictures)
        np.testing.assert_array_equal(found, encoded(replace(record, precision=native), "cuda:0", pictures))


@pytest.mark.parametrize(("name", "flags"), [("bert", ""), ("vilt", "--lora 2"), ("siglip", "--freeze")])
def test_a_pretrained_backbone_trains_and_answers(picture_data, pictures, tmp_path, name, flags):
    def probabilities(device):
        return dict(Predictor(tmp_path / "r", device).ask("Which shape?", pictures / "test0.png").top)

    folder = (save_model if name == "siglip" else save_backbone)(name, tmp_path / "model")
    with real_or_pretend_gpu():
        metrics = tiny.train(picture_data, tmp_path / "r", *shallow(folder), *flags.split(), "--epochs", 1, *CUDA)
        found = probabilities("cuda")
    assert metrics["backend"] == "triton" and metrics["steps"] and not metrics["skipped_steps"]
    assert found == pytest.approx(probabilities("cpu"), abs=0.02)  # the encoders' precisions differ


@pytest.mark.parametrize("method", ["rmlvqa", "glen --members 2 --rank 2"])
def test_a_run_is_evaluated_asked_and_calibrated_as_on_the_cpu(prepare, pictures, tmp_path, capsys, method):
    run = tmp_path / "run"
    prepare("data", "--precision", "fp32", *CPU)
    tiny.train(tmp_path / "data", run, "--method", *method.split())

    def results(device):
        out, flags = tmp_path / device, (run, "--device", device)
        question = "--question", "Which shape?", "--image", pictures / "test0.png", "--attention", out / "looked.png"
        predict.main([*map(str, flags), "--split", "test", "--out", str(out / "answers.json")])
        return [
            (out / "answers.json").read_text(),
            tiny.printed_json(predict, capsys, *flags, *question),
            tiny.printed_json(evaluate, capsys, *flags, "--prior", "uniform")["splits"],
            tiny.printed_json(calibrate, capsys, *flags, "--out", out / "calibrated")["splits"],
        ]

    with real_or_pretend_gpu():
        found = results("cuda")
    assert_close_figures(found, results("cpu"))
