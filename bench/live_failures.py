"""A pytest plugin that prints each failure at once. pytest itself waits for the end, which a time limit may cut off."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    """Print the traceback and the captured stderr of a test or a collection that failed."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}", flush=True)


pytest_collectreport = pytest_runtest_logreport
