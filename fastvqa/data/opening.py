"""Finds the data that a command is to use."""

from pathlib import Path

from fastvqa.data.folder import VQADataset, open_folder
from fastvqa.data.synthetic import NAME, synthetic_data
from fastvqa.utils.errors import InputError


def open_data(path: Path | None, trained_on: str | None = None) -> VQADataset:
    """The folder that the user names, else the one that the run was trained on, else the synthetic task."""
    if path is None and trained_on:
        path = Path(trained_on)
        if not path.is_dir():
            raise InputError(f"the run's data is no longer at {path}; give its new place with --data")
    return synthetic_data() if path is None or (str(path) == NAME and not path.exists()) else open_folder(path)
