"""Upgrades what earlier releases stored in a run folder to today's format, in memory.

All knowledge of earlier run formats is here, and that of prepared data is in `fastvqa.ingest.migrations`. No function
writes a file. The `upgrade_` functions take what was stored, in any format, and return it as today's release would
have stored it. The others let a run that an earlier release began be continued and calibrated correctly.

Terms: the training fingerprints are hashes of what a run was trained on, by which the leakage check finds overlap. Val
is divided into a selection split, which may choose things, and a risk-calibration split, which tests the thresholds.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastvqa.data.dataset import SplitRule, VQADataset
from fastvqa.data.hashes import hash_texts
from fastvqa.data.overlap import split_checksum
from fastvqa.data.questions import Questions
from fastvqa.data.secret_key import key_id, keyed_hashes
from fastvqa.data.synthetic import NAME as SYNTHETIC
from fastvqa.engine.plugins import known_settings, used_settings
from fastvqa.ingest.migrations import upgrade_encoder
from fastvqa.ingest.prepared import open_data
from fastvqa.methods.glen_settings import ENSEMBLE
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.leakage.spanning_tree import components, spanning_tree
from fastvqa.reliability.leakage.tight_groups import tight_links
from fastvqa.reliability.phrases import phrase_set
from fastvqa.reliability.val_split import selection_mask
from fastvqa.runs.config import RunConfig
from fastvqa.settings import Settings, checked_values
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_metadata
from fastvqa.utils.weights import under
from fastvqa.vision.dicom import GROUP_PREFIX

Stored = dict[str, Any]  # a JSON object

# How runs behaved before these built-in settings existed, where that is not their default under the `paper` preset.
_EARLIER_SETTINGS = {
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


def upgrade_manifest(stored: Stored, model_file: Path) -> Stored:
    """Upgrade the contents of run.json, all but the settings, which are for `upgrade_settings`.

    Args:
        stored: The parsed file.
        model_file: The run's model, which need not exist. Formats 1 and 2 kept part of the run config in it.
    """
    manifest = dict(stored)
    if stored["format"] < 4:
        manifest["has_unchecked_words"] = True
    if "joins_clusters" in manifest:  # format 3 had this flag in place of the split rule
        joins_near_copies = manifest.pop("joins_clusters")
        manifest["split_rule"] = SplitRule.NEAR_COPIES if joins_near_copies else SplitRule.AS_STORED
    if stored["format"] < 3:
        manifest = _upgrade_manifest_before_format_3(manifest, model_file)
    return manifest


def _upgrade_manifest_before_format_3(stored: Stored, model_file: Path) -> Stored:
    """Gather the flat `data_*` keys into one object, and add the keys that format 3 introduced."""
    manifest = dict(stored)
    data = {key: manifest.pop(f"data_{key}") for key in ("name", "path", "fingerprint")}
    if not data["path"]:
        data["fingerprint"] = SYNTHETIC
    manifest |= {
        "encoder": upgrade_encoder(stored["encoder"]),
        "split_rule": SplitRule.AS_STORED,
        "data": data,
        "calibration_data": data,
        "source_recipe": None,
        "frozen_digest": None,
    }

    # If the run was calibrated again after training, the model's metadata says on which data and split.
    fit_results = read_metadata(model_file)["fitted"] if model_file.exists() else {}
    recalibration = fit_results.get("recalibration")
    if recalibration:
        split = recalibration.pop("split")
        calibration_data = data | recalibration
        if recalibration["path"] != data["path"]:
            calibration_data["fingerprint"] = _recover_fingerprint(recalibration["path"], split, fit_results["val"])
        manifest |= {"calibration_split": split, "calibration_data": calibration_data}
    return manifest


def _recover_fingerprint(path: str | None, split: str, checksum: int) -> str:
    """Return the fingerprint of the data at `path` if its `split` still has that checksum, and otherwise ""."""
    try:
        data = open_data(Path(path) if path else None)
        is_unchanged = split_checksum(data.split(split)) == checksum
    except InputError:
        return ""
    return data.fingerprint if is_unchanged else ""


def upgrade_settings(stored: Mapping[str, Any], backbone_folder: Path) -> Settings:
    """Check a run's stored settings, and give each one that it lacks the value from before that setting existed.

    `backbone_folder` is where the run saved its backbone's own files, which may say what kind of backbone it is.
    """
    used = ENSEMBLE | used_settings(_EARLIER_SETTINGS | dict(stored), backbone_folder)
    built_in = known_settings({})
    earlier_values = {}
    for name, setting in used.items():
        # A user's class may declare a setting of its own under a built-in name, and the table does not apply to that.
        if name in _EARLIER_SETTINGS and setting is built_in[name]:
            earlier_values[name] = _EARLIER_SETTINGS[name]
        elif setting.earlier is not None:
            earlier_values[name] = setting.earlier
        else:
            earlier_values[name] = setting.default
    stored_values = checked_values(stored, known_settings(stored) | used)
    return Settings(**(earlier_values | stored_values))


def upgrade_model_metadata(stored: Stored) -> Stored:
    """Upgrade the JSON metadata of model.safetensors."""
    fit_results = dict(stored["fitted"])
    fit_results.pop("recalibration", None)  # `upgrade_manifest` moves it into the run config
    if "frontier" in fit_results:
        # Format 1 tested no risk thresholds, and chose GLEN's rank on all of val.
        del fit_results["frontier"]
        fit_results["risk"] = None
        ranks_tried = len(fit_results["trials"])
        if ranks_tried > 2:  # two are no choice: a rank that the user fixed was tried beside the full rank
            fit_results["rank_chosen_on"] = (fit_results["val"], ranks_tried)

    correctness = stored.get("correctness")
    if correctness:
        correctness = {"corrections": [], "discount": 1.0} | correctness
    return stored | {"fitted": fit_results, "correctness": correctness}


def upgrade_model_tensors(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Upgrade the tensors of model.safetensors.

    Before format 5, the out-of-distribution detector measured only the image and the wording. Its thresholds of risk
    were tested under that rule, so it keeps it: nothing negates, and the other distances have no limit.
    """
    if "familiarity.limits" not in stored or "familiarity.negations" in stored:
        return stored
    no_limits = torch.tensor([[-torch.inf] * 2, [torch.inf] * 2])
    added = {"negations": phrase_set(()), "val_phrases": phrase_set(())}
    for name in ("limits", "training_limits"):
        added[name] = torch.cat([stored[f"familiarity.{name}"], no_limits], 1)
    return stored | under("familiarity", added)


def upgrade_rank_choice(
    rank_chosen_on: Sequence[int] | None, name_checksum: int, content_checksum: int
) -> Sequence[int] | None:
    """Make `FitResults.rank_chosen_on` know its val by content, if it is the val that has these two checksums.

    Format 1 knew a val only by a checksum of names. That of its content also finds it after its images are renamed.
    """
    if rank_chosen_on and rank_chosen_on[0] == name_checksum:
        return content_checksum, rank_chosen_on[1]
    return rank_chosen_on


def ranks_compared_on(rank_chosen_on: Sequence[int] | None, val_checksum: int) -> int:
    """Return how many ranks were compared on the risk-calibration split of this val, or 1 if none were.

    Only format 1 let that split help to choose the rank. A risk bound that is tested on it must hold for all of those
    ranks at once.
    """
    if rank_chosen_on and rank_chosen_on[0] == val_checksum:
        return rank_chosen_on[1]
    return 1


def upgrade_fingerprints(stored: dict[str, Tensor], has_images: bool) -> dict[str, Tensor]:
    """Upgrade the tensors of the training fingerprints.

    Format 3 hashed names without the user's secret key, kept nothing of val, and did not say which of its sketched
    images were of one group. Formats 1 and 2 had no fingerprints.
    """
    if "keys" in stored:
        return stored
    upgraded = {}
    groups = stored["groups"].numpy()
    if len(groups):
        # DICOM patients were keyed already, but cannot be told from other groups, and so are keyed a second time.
        # The entry that says that there are such patients must stay recognisable.
        dicom_entry = np.intersect1d(hash_texts([GROUP_PREFIX]), groups)
        upgraded["groups"] = np.union1d(keyed_hashes(groups), dicom_entry)
    if not has_images and len(stored["pictures"]):  # then these two were made from the images' names
        for name in ("pictures", "questions"):
            upgraded[name] = np.sort(keyed_hashes(stored[name].numpy()))
    if upgraded:
        upgraded["keys"] = key_id()
    if "points" in stored:
        upgraded["point_groups"] = _infer_groups(stored["points"])
    empty = TrainingFingerprints().tensors()
    return empty | stored | {name: torch.from_numpy(array) for name, array in upgraded.items()}


def _infer_groups(points: Tensor) -> np.ndarray:
    """Return a group's number for each sketched image [N, D], from their likeness alone.

    With no answers at hand, every tight set of images is taken for one subject, unless it holds most of the images.
    """
    count = len(points)
    groups = components(count, tight_links(spanning_tree(points), points.shape[1], labels=lambda image: {}))
    is_in_majority = np.bincount(groups)[groups] > count / 2
    group_of_its_own = count + np.arange(count)
    return np.where(is_in_majority, group_of_its_own, groups)


def add_missing_vals(
    fingerprints: TrainingFingerprints, config: RunConfig, at_hand: VQADataset
) -> TrainingFingerprints:
    """Add the run's own val and the one that last calibrated it, if the fingerprints hold no val, as before format 4.

    Each val is divided by its images' names, as it was then. One whose data is neither `at_hand` nor still in its
    place is left out.
    """
    if fingerprints.knows_val:
        return fingerprints
    vals = dict.fromkeys([(config.data, "val"), (config.calibration_data, config.calibration_split)])  # each once
    for source, split in vals:
        data = source.find(at_hand)
        if data is None:
            continue
        if source.fingerprint == config.data.fingerprint and split == "val":
            _, val = config.train_and_val(data)
        else:
            val = data.split(split)
        store = data.store if config.encoder else None
        fingerprints = fingerprints.with_val(val, selection_mask(val), store, data.grouping.near)
    return fingerprints


def val_for_epochs(config: RunConfig, whole_val: Questions, checked_val: Questions) -> Questions:
    """Return the val on which to score a run's epochs, which is `checked_val`: what the leakage check left of it.

    A run that began before there was such a check keeps `whole_val`, so that its new epochs compare with its old ones.
    """
    return whole_val if config.split_rule == SplitRule.AS_STORED else checked_val


def upgrade_optimiser_state(stored: dict[str, Tensor], wanted: Iterable[str]) -> dict[str, Tensor]:
    """Add zeros for the moments among the `wanted` names that a checkpoint lacks.

    torch's AdamW, which once trained some backbones, kept no moments for a parameter that had no gradient.
    """
    zero_moments = {name: torch.zeros(()) for name in wanted if "exp_avg" in name}
    return zero_moments | stored


def may_be_unmarked_extension(manifest: Stored, other_names: Collection[str]) -> bool:
    """Return whether a run in `more-epochs` looks as formats 1 to 3 left the folder for more epochs, with no marker.

    Args:
        manifest: That run's run.json, as stored.
        other_names: What its folder holds besides a run's own files. fastvqa put nothing else there but hidden files
            and drafts, whereas a user's finished run that was given more epochs holds its earlier model.
    """
    was_given_more_epochs = bool(manifest.get("earlier_epochs"))
    holds_nothing_else = all(name.startswith(".") or name.endswith(".partial") for name in other_names)
    return manifest["format"] < 4 and was_given_more_epochs and holds_nothing_else
