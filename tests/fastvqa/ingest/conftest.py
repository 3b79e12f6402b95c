import pytest

from fastvqa import api
from tests.support.published import write
from tests.support.records import GOLD


@pytest.fixture
def score(tmp_path):
    def run(predictions, annotations=GOLD, **options):
        gold = None if annotations is None else write(tmp_path / "a", annotations)
        return api.evaluate(predictions=write(tmp_path / "p", predictions), annotations=gold, **options)

    return run
