"""The benchmarks reach into the engine, and so must follow it. Nothing here is timed."""

import pytest

from bench import test_step as benchmarks


@pytest.mark.slow
def test_the_step_and_the_evaluation_can_be_raced(monkeypatch):
    monkeypatch.setattr(benchmarks, "BATCH", 8)
    monkeypatch.setattr(benchmarks.build, "__defaults__", (8,))
    results = {}

    def race(name, size, ours, rivals, **_):
        results[name] = ours(), rivals["eager"]()

    benchmarks.test_training_step(race, "rmlvqa", "shuffled")  # which asserts that the weights were updated
    benchmarks.test_evaluation(race)
    ours, eager = results["rmlvqa evaluation"]
    assert ours.shape == eager.shape
