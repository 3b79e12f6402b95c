"""Turns what any release stored into today's format, in memory. No other module asks which format it was.

The questions and the index of images need nothing: what they lack has a default that says what it meant.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.dataset import SplitRule, VQADataset
from fastvqa.data.hashes import hash_texts
from fastvqa.data.overlap import split_checksum
from fastvqa.data.secret_key import key_id, keyed_hashes
from fastvqa.data.synthetic import NAME
from fastvqa.engine.plugins import known_settings, used_settings
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.methods.glen_settings import ENSEMBLE
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.leakage.spanning_tree import components
from fastvqa.reliability.leakage.tight_groups import tight_links
from fastvqa.settings import Settings, checked_values
from fastvqa.utils.console import log
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_metadata
from fastvqa.vision.dicom import GROUP_PREFIX

if TYPE_CHECKING:
    from fastvqa.runs.folder import RunFolder

Stored = dict[str, Any]

# How runs behaved before these built-in settings existed, where that is not their default under `paper`.
_EARLIER = {
    "cache_outputs": False,
    "clip_cosine_head": True,
    "fusion": False,
    "hashed_dropout": False,
    "joint_width": 0,
    "keep_aspect": False,
    "kl_gradient": False,
    "lower_case": False,
    "memory": False,
    "min_word_groups": 1,
    "pooling": "pooler",
    "vision_tower": False,
}


def run_manifest(stored: Stored, model: Path, open_data: Callable[[Path | None], VQADataset]) -> Stored:
    if stored["format"] < 4:
        stored = stored | {"has_unchecked_words": True}
    if "joins_clusters" in stored:
        rule = SplitRule.NEAR_COPIES if stored["joins_clusters"] else SplitRule.AS_STORED
        stored = {name: value for name, value in stored.items() if name != "joins_clusters"} | {"split_rule": rule}
    if stored["format"] >= 3:
        return stored
    manifest: Stored = stored | {"encoder": upgrade_encoder(stored["encoder"]), "split_rule": SplitRule.AS_STORED}
    data = {key: manifest.pop(f"data_{key}") for key in ("name", "path", "fingerprint")}
    data["fingerprint"] = data["fingerprint"] if data["path"] else NAME
    manifest |= {"data": data, "calibration_data": data, "source_recipe": None, "frozen_digest": None}
    fitted = read_metadata(model)["fitted"] if model.exists() else {}
    if other := fitted.get("recalibration"):  # whose data was known only by the checksum of that split
        manifest |= {"calibration_split": other.pop("split"), "calibration_data": data | other}
        if other["path"] != data["path"]:
            manifest["calibration_data"]["fingerprint"] = ""
            with suppress(InputError):
                found = open_data(other["path"] and Path(other["path"]))
                if split_checksum(found.split(manifest["calibration_split"])) == fitted["val"]:
                    manifest["calibration_data"]["fingerprint"] = found.fingerprint
    return manifest


def upgrade_settings(stored: Mapping[str, Any], saved: Path) -> Settings:
    """One that the run lacks gets the value from before that setting existed."""
    used, built_in = ENSEMBLE | used_settings(_EARLIER | dict(stored), saved), known_settings({})
    values = {name: setting.default if setting.earlier is None else setting.earlier for name, setting in used.items()}
    values |= {name: value for name, value in _EARLIER.items() if used.get(name) is built_in[name]}
    return Settings(**values | checked_values(stored, known_settings(stored) | used))


def model_notes(stored: Stored) -> Stored:
    fitted = {name: value for name, value in stored["fitted"].items() if name not in ("frontier", "recalibration")}
    if "frontier" in stored["fitted"]:  # format 1 tested no thresholds, and chose the rank on all of val
        fitted["risk"] = None
        if len(fitted["trials"]) > 2:  # a fixed rank was tried beside the full one alone
            fitted["rank_chosen_on"] = fitted["val"], len(fitted["trials"])
    correctness = stored.get("correctness") and {"corrections": [], "discount": 1.0} | stored["correctness"]
    return stored | {"fitted": fitted, "correctness": correctness}


def seen_tensors(stored: dict[str, Tensor], has_images: bool) -> dict[str, Tensor]:
    """Format 3 hashed names under no key, kept nothing of val, and did not say which pictures were of one group."""
    if "keys" in stored:
        return stored
    arrays = {name: stored[name].numpy() for name in ("pictures", "groups", "questions")}
    names = ["groups"] * bool(len(arrays["groups"]))
    if not has_images and len(arrays["pictures"]):
        names += ["pictures", "questions"]
    changed = {name: np.sort(keyed_hashes(arrays[name])) for name in names}
    if "groups" in changed:  # DICOM's patients cannot be told from a column's groups, and so are keyed a second time
        dicom_mark = np.intersect1d(hash_texts([GROUP_PREFIX]), arrays["groups"])
        changed["groups"] = np.union1d(changed["groups"], dicom_mark)
    if names:
        changed["keys"] = key_id()
    if "points" in stored:
        changed["point_groups"] = _point_groups(stored["points"])
    return (
        TrainingFingerprints().tensors() | stored | {name: torch.from_numpy(array) for name, array in changed.items()}
    )


def _point_groups(points: Tensor) -> np.ndarray:
    """With no answers at hand, every tight set is a subject unless it holds most of the pictures."""
    groups = components(len(points), tight_links(points, [{}] * len(points)))
    is_majority = np.bincount(groups)[groups] > len(points) / 2
    return np.where(is_majority, len(points) + np.arange(len(points)), groups)


def seen(folder: "RunFolder", at_hand: VQADataset, descendants: Sequence[Path] = ()) -> TrainingFingerprints | None:
    """Earlier runs did not store what they were trained on, so it comes from their data, where that can be found."""
    if folder.seen.exists():
        return folder.read_fingerprints(at_hand)
    try:
        record = folder.read_config()
    except InputError:
        return None
    if (data := record.data.find(at_hand)) is None:
        return None
    settings = record.settings
    source, line = folder.source(settings.init_from, settings.seed), [*descendants, folder.path.resolve()]
    inherited = None
    if settings.init_from and source.path.resolve() not in line and not (inherited := seen(source, at_hand, line)):
        log(f"{source.path} or its training data is gone, so nothing checks that val is new to its weights")
    return TrainingFingerprints.of(record.train_and_val(data)[0], data, inherited)


def upgrade_optimiser_state(stored: dict[str, Tensor], wanted: Iterable[str]) -> dict[str, Tensor]:
    """torch's AdamW, which once trained some backbones, kept no moments for a parameter that had no gradient."""
    return {name: torch.zeros(()) for name in wanted if "exp_avg" in name} | stored
