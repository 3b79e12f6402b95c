"""Finds a run's training fingerprints: hashes of the questions, images and groups that shaped it.

The leakage check holds new questions against them. They cover the runs that it started from with `--init-from`, its
sources. What the stored fingerprints cannot tell is computed again from the run's data, if that can still be found.
"""

from collections.abc import Sequence
from pathlib import Path

from fastvqa.data.dataset import VQADataset
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.runs import migrations
from fastvqa.runs.config import RunConfig
from fastvqa.runs.folder import RunFolder
from fastvqa.utils.console import warn
from fastvqa.utils.errors import InputError


def training_fingerprints(folder: RunFolder, at_hand: VQADataset) -> TrainingFingerprints | None:
    """Return the fingerprints of the run in `folder`, or None if it has stored none and its data is gone.

    `at_hand` is any data that the caller has open. It is used if it turns out to be the run's, which may have moved.
    """
    folder.refuse_if_exported()
    fingerprints = _read_or_rebuild(folder, at_hand)
    if fingerprints is None:
        return None
    config = folder.read_config()
    if fingerprints.trained.has_other_key():
        fingerprints = _rehash_names(fingerprints, config, at_hand)
    return migrations.add_missing_vals(fingerprints, config, at_hand)


def warn_of_unknown_source(source: RunFolder) -> None:
    """Tell the user that the leakage check cannot cover what the run of `--init-from` was trained on."""
    warn(f"{source.path} or its training data is gone, so nothing checks that val is new to its weights")


def _read_or_rebuild(
    folder: RunFolder, at_hand: VQADataset, visited: Sequence[Path] = ()
) -> TrainingFingerprints | None:
    """Read the stored fingerprints or, if there are none, compute them from the data of the run and of its sources.

    `visited` are the runs that led here. A run that was moved to its source's place names itself as its source.
    """
    if folder.fingerprints.exists():
        return folder.read_fingerprints()
    try:
        config = folder.read_config()
    except InputError:
        return None
    data = config.data.find(at_hand)
    if data is None:
        return None

    inherited = None
    if config.settings.init_from:
        source = folder.source(config.settings.init_from, config.settings.seed)
        visited = [*visited, folder.path.resolve()]
        if source.path.resolve() not in visited:
            inherited = _read_or_rebuild(source, at_hand, visited)
            if inherited is None:
                warn_of_unknown_source(source)
    train, _ = config.train_and_val(data)
    return TrainingFingerprints.of(train, data, inherited)


def _rehash_names(fingerprints: TrainingFingerprints, config: RunConfig, at_hand: VQADataset) -> TrainingFingerprints:
    """Hash the names in the run's training data again, since they were stored under another secret key than ours.

    Those of its sources cannot be hashed again. They are kept, and the leakage check says that it cannot compare them.
    """
    data = config.data.find(at_hand)
    if data is None:
        return fingerprints
    inherited = fingerprints if config.settings.init_from else None
    train, _ = config.train_and_val(data)
    return fingerprints._replace(trained=TrainingFingerprints.of(train, data, inherited).trained)
