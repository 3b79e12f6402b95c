"""Opens prepared data of any format."""

import hashlib
import json
from pathlib import Path

from fastvqa.data.folder import FORMAT, MANIFEST, VQADataset, read_folder
from fastvqa.data.synthetic import NAME, synthetic_data
from fastvqa.runs import migrations
from fastvqa.utils.files import read_manifest, reading


def open_data(path: Path | None) -> VQADataset:
    """Without a path, the synthetic task."""
    if path is None or (str(path) == NAME and not path.exists()):
        return synthetic_data()
    stored = read_manifest(path / MANIFEST, "prepared data (see `python -m fastvqa.prepare`)", FORMAT)
    fingerprint = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    with reading(path / MANIFEST):
        return read_folder(path, migrations.data_manifest(stored), fingerprint)
