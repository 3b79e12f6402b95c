"""The benchmarks reach into the engine, and so must follow it. Nothing here is timed."""

from dataclasses import replace

import pytest
import torch

from bench import encoding_loop, test_encoder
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


eager = test_encoder.eager
peers = test_encoder.peers
pictures = test_encoder.pictures


@pytest.fixture(scope="module", autouse=True)
def small_encoder():
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
        patch.setattr(test_encoder, "SIZES", sizes | {"image_size": 48})
        yield


@pytest.mark.slow
def test_the_encoder_can_be_raced(eager, peers, pictures):
    def race(name, size, ours, rivals, **_):
        shapes.append(ours().shape)

    shapes = []
    test_encoder.test_encoding(race, eager, peers, pictures, "fp32")
    assert shapes == [(test_encoder.PICTURES, 9, 32)]


@pytest.mark.slow
def test_the_int8_race_gives_each_contender_an_error(eager, pictures, tmp_path, monkeypatch):
    def race(name, size, ours, rivals, errors, **_):
        assert errors.keys() == {"fastvqa", *rivals}
        found.extend(errors.values())

    found = []
    monkeypatch.setattr(test_encoder, "INT8_IMAGES", 4)
    ours = test_encoder.choose_encoder(eager.config.name, torch.device("cpu"), precision="int8")
    reference = test_encoder.Encoder(replace(eager.config, precision="fp32"), torch.device("cpu"))
    test_encoder.test_int8_encoder(race, (ours, reference), pictures, tmp_path, "ONNX Runtime")
    assert len(found) == 4 and all(0 < error < 0.1 for error in found)


@pytest.mark.slow
def test_the_encoding_loop_can_be_timed(capsys, monkeypatch):
    monkeypatch.setattr(encoding_loop, "ROUNDS", 1)
    encoding_loop.print_rates(20)
    assert capsys.readouterr().out.count("images a second") == 4


@pytest.mark.slow
def test_the_encoder_can_be_raced_on_a_gpu_without_a_network(eager, pictures, monkeypatch, no_network):
    pytest.importorskip("triton")
    from tests.support.pretend_device import real_or_pretend_gpu

    def race(name, size, ours, jobs, dtype, **_):
        raced.append((ours().shape, jobs["eager"]().shape, dtype.itemsize))

    raced, device = [], torch.device("cuda", 0)
    monkeypatch.setattr(test_encoder, "device", device)
    with real_or_pretend_gpu():
        on_gpu = test_encoder.Encoder(eager.config, device)
        test_encoder.test_encoding(race, on_gpu, {}, pictures, "auto")
    assert raced == [((test_encoder.PICTURES, 9, 32), (test_encoder.PICTURES, 9, 32), 2)]
