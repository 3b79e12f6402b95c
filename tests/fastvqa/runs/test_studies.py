"""The papers' studies from finished runs, and GLEN's own ECE."""

import pytest

from fastvqa import InputError, api, evaluate
from fastvqa.data.question import Question
from fastvqa.reliability import metrics
from tests.support import tiny


def test_another_alpha_gives_what_training_with_it_gives(data, tmp_path, capsys):
    tiny.train(data, tmp_path / "half", "--keep", "last")
    expected = tiny.train(data, tmp_path / "zero", "--keep", "last", "--alpha", 0)["splits"]
    before = tiny.snapshot(tmp_path / "half")
    results = tiny.printed_json(evaluate, capsys, tmp_path / "half", "--alpha", 1, 0)
    one, zero = (results[f"{tmp_path / 'half'} --alpha {alpha}"]["splits"] for alpha in (1, 0))
    assert zero == expected != one and tiny.snapshot(tmp_path / "half") == before


def test_a_subset_of_members_gives_what_training_only_those_gives(data, tmp_path):
    flags = "--method", "glen", "--keep", "last", "--rank", 3, "--calibration", "temperature", *tiny.NO_DROPOUT
    whole = tiny.train(data, tmp_path / "three", *flags, "--radii", 0.01, 0.1, 1)
    expected = tiny.train(data, tmp_path / "two", *flags, "--radii", 0.01, 0.1)
    results = api.evaluate(tmp_path / "three", subset="all", split="test")
    subsets = "1", "2", "3", "1 2", "1 3", "2 3", "1 2 3"
    assert [row.label for row in results.rows] == [f"glen, subset {subset}" for subset in subsets]
    confidences = [row.metrics["mean_confidence"].mean for row in results.rows]
    assert len(set(confidences)) == 7
    assert confidences[3] == pytest.approx(expected["splits"]["test"]["mean_confidence"], abs=1e-5)
    assert confidences[6] == pytest.approx(whole["splits"]["test"]["mean_confidence"], abs=1e-5)
    for options, message in (
        ({"subset": "1,4"}, "from 1 to 3"),
        ({"subset": [(2, 2)]}, "different members"),
        ({"alpha": 0.5}, "only to a run of rmlvqa"),
    ):
        with pytest.raises(InputError, match=message):
            api.evaluate(tmp_path / "three", **options)


def test_a_variant_that_does_not_apply_is_refused(run):
    with pytest.raises(InputError, match="only to an ensemble"):
        api.evaluate(run, subset="1")
    with pytest.raises(InputError, match="--alpha must be a number from 0 to 1"):
        api.evaluate(run, alpha=2)


def test_glen_s_ece_counts_only_the_consensus_answer_as_correct():
    tied = Question(0, "", "How many?", ("2",) * 5 + ("3",) * 5, consensus="two", official=True)
    summary = metrics.summarise(metrics.Outcomes.of([tied, tied], ["2", "3"], [0.9, 0.9]))
    assert (summary["ece"], summary["ece_consensus"]) == pytest.approx((0.1, 0.4))
    assert "ece_consensus" not in metrics.summarise(metrics.Outcomes.of([tied._replace(consensus=None)], ["2"], [0.9]))
