import json
from pathlib import Path

import pytest

from fastvqa.data.encoder_config import EncoderConfig

FORMATS = Path(__file__).parents[2] / "formats"
STORED = ["1/data/data.json", "4/data/data.json", "3/exported/model/run.json", "4/exported/model/run.json"]


@pytest.mark.parametrize("manifest", STORED)
def test_a_stored_config_is_written_back_unchanged(manifest):
    stored = json.loads((FORMATS / manifest).read_text())["encoder"]
    assert EncoderConfig.from_json(stored).to_json() == stored


def test_the_users_word_on_imported_features_is_stored():
    stored = {"kind": "imported", "name": "imported features", "vouched": True}
    config = EncoderConfig.from_json(stored)
    assert config.vouched and config.to_json() == stored
