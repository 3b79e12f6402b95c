"""The benchmarks reach into the engine, and so must follow it. Nothing here is timed."""

import pytest
import torch

from bench import test_encoder
from bench import test_step as benchmarks


@pytest.mark.slow
def test_the_step_and_the_evaluation_can_be_raced(monkeypatch):
    monkeypatch.setattr(benchmarks, "BATCH", 8)
    monkeypatch.setattr(benchmarks.build, "__defaults__", (8,))
    results = {}

    def race(name, size, ours, rivals, **_):
        results[name] = ours(), rivals["eager"]()

    benchmarks.test_training_step(race, "rmlvqa", "shuffled")  # which asserts that the weights were updated
    benchmarks.test_small_preset_step(race)
    benchmarks.test_evaluation(race)
    ours, eager = results["rmlvqa evaluation"]
    assert ours.shape == eager.shape


rivals, pictures = test_encoder.rivals, test_encoder.pictures


@pytest.fixture(scope="module", autouse=True)
def small_encoder():
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
        patch.setattr(test_encoder, "SIZES", sizes | {"image_size": 48})
        yield


@pytest.mark.slow
def test_the_encoder_can_be_raced(rivals, pictures):
    shapes = []
    test_encoder.test_encoding(lambda _, size, ours, jobs, **__: shapes.append(ours().shape), rivals, pictures, "int8")
    assert shapes == [(test_encoder.PICTURES, 9, 32)]


@pytest.mark.slow
def test_the_encoder_can_be_raced_on_a_gpu_without_a_network(rivals, pictures, monkeypatch, no_network):
    pytest.importorskip("triton")
    from tests.support.pretend_device import real_or_pretend_gpu

    def race(name, size, ours, jobs, dtype, **_):
        raced.append((ours().shape, jobs["eager"]().shape, dtype.itemsize))

    raced, device = [], torch.device("cuda", 0)
    monkeypatch.setattr(test_encoder, "device", device)
    with real_or_pretend_gpu():
        eager = test_encoder.Encoder(rivals["eager"].config, device)
        test_encoder.test_encoding(race, {"eager": eager}, pictures, "auto")
    assert raced == [((test_encoder.PICTURES, 9, 32), (test_encoder.PICTURES, 9, 32), 2)]
