"""One Predictor under several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastvqa import Predictor
from tests.support import painted, tiny
from tests.support.backbones import save_backbone, shallow


@pytest.mark.parametrize("backbone", ["updn", *(pytest.param(n, marks=pytest.mark.slow) for n in ("bert", "vilt"))])
def test_threads_get_the_answers_that_one_would(backbone, painted_run, painted_data, painted_source, tmp_path):
    """There are more pictures than the Predictor remembers, and each is asked about twice."""
    run = painted_run
    if backbone != "updn":
        tiny.train(
            painted_data, run := tmp_path / "r", *shallow(save_backbone(backbone, tmp_path / "m")), "--epochs", 1
        )
    jobs = [(text, path) for path in sorted(painted_source.glob("images/val*"))[:50] for text in painted.QUESTIONS]
    alone, shared, interval = Predictor(run, "cpu"), Predictor(run, "cpu"), sys.getswitchinterval()
    wanted = [alone.ask(*job) for job in jobs]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda job: shared.ask(*job), jobs)) == wanted
    finally:
        sys.setswitchinterval(interval)
    assert len({answer.confidence for answer in wanted}) > 50
