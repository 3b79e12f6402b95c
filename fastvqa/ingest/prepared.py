"""Opens a folder that `prepare` wrote, in this release or any earlier one."""

import hashlib
import json
from pathlib import Path

from fastvqa.data.dataset import VQADataset
from fastvqa.data.folder import FORMAT, MANIFEST, read_folder
from fastvqa.data.synthetic import NAME, synthetic_data
from fastvqa.ingest.migrations import read_index, split_reader, upgrade_data_manifest
from fastvqa.reliability.leakage.grouping import find_groups
from fastvqa.utils.files import read_manifest, reading
from fastvqa.vision.images import image_loader


def open_data(path: Path | None) -> VQADataset:
    """Open the prepared data in the folder `path`.

    Args:
        path: The folder. None opens the built-in synthetic task, and so does that task's name unless it is also the
            name of a file or folder.

    Raises:
        InputError: If `path` is not prepared data, is damaged, or was written by a later release.
    """
    if path is None or (str(path) == NAME and not path.exists()):
        return synthetic_data()
    stored = read_manifest(path / MANIFEST, "prepared data (see `python -m fastvqa.prepare`)", FORMAT)
    # Runs know their data by this hash. It is taken before the upgrade, so that it is the same in every release.
    fingerprint = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    with reading(path / MANIFEST):
        manifest = upgrade_data_manifest(stored)
        return read_folder(path, manifest, fingerprint, image_loader, find_groups, split_reader(stored), read_index)
