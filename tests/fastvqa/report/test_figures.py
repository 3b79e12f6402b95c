"""The sentences that open a report."""

import pytest

from fastvqa.report.figures import describe
from fastvqa.report.findings import verdict


@pytest.mark.parametrize(
    ("needed", "needs_better_model", "reason"),
    [
        (1200, False, "val needs about 1,200 questions"),
        (None, True, "the model errs too often"),
        (None, False, "val has too few independent images to tell"),
    ],
)
def test_the_verdict_says_why_no_risk_is_guaranteed(needed, needs_better_model, reason):
    strictest = {"threshold": None, "questions_needed": 90_000, "needs_better_model": False}
    loosest = {"threshold": None, "questions_needed": needed, "needs_better_model": needs_better_model}
    metrics = {
        "splits": {"val": {"fitted": True, "questions": 30, "accuracy": 0.5}},
        "risk": {"lowest": 1, "promises": {"0.1": strictest, "0.5": loosest}},
    }
    assert verdict(metrics)[2] == f"No error rate of 50% or less can be guaranteed: {reason}."


def test_a_run_is_described_by_its_method_data_calibration_and_prior():
    metrics = {"method": "rmlvqa", "data": "small", "calibration": "none", "prior": "train"}
    assert describe(metrics) == "Method: RMLVQA. Data: small. Calibration: none."
    ensemble = metrics | {"method": "glen", "member": "my:Own", "members": 3, "rank": 8, "prior": "uniform"}
    assert (
        describe(ensemble)
        == "Method: GLEN (3 × my:Own, rank 8). Data: small. Calibration: none. Answer prior: uniform."
    )
