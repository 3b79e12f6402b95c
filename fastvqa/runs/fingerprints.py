"""Reads what a run has seen, and makes up from its data what the stored fingerprints cannot tell."""

from fastvqa.data.dataset import VQADataset
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs.config import RunConfig
from fastvqa.runs.folder import RunFolder


def training_fingerprints(folder: RunFolder, at_hand: VQADataset) -> TrainingFingerprints | None:
    """Return all that shaped the run in `folder`, or None if that can no longer be known."""
    seen = folder.read_fingerprints(at_hand)
    if seen is None:
        return None
    record = folder.read_config()
    if seen.trained.has_other_key() and (data := record.data.find(at_hand)):
        # The names of its own data can be hashed again. Those of its sources cannot, and stay in doubt.
        source = seen if record.settings.init_from else None
        seen = seen._replace(trained=TrainingFingerprints.of(record.train_and_val(data)[0], data, source).trained)
    return seen if seen.knows_val else _with_its_vals(seen, record, at_hand)


def _with_its_vals(seen: TrainingFingerprints, record: RunConfig, at_hand: VQADataset) -> TrainingFingerprints:
    """Add the run's own val and the one that last calibrated it, as their names divided them."""
    vals = dict.fromkeys([(record.data, "val"), (record.calibration_data, record.calibration_split)])
    for source, split in vals:
        if data := source.find(at_hand):
            is_own_val = source.fingerprint == record.data.fingerprint and split == "val"
            val = record.train_and_val(data)[1] if is_own_val else data.split(split)
            store = data.store if record.encoder else None
            seen = seen.with_val(val, selection_mask(val), store, data.grouping.near)
    return seen
