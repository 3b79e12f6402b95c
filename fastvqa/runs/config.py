"""The run config: how a run was trained, and on what. It is stored as run.json, so its fields are stored keys."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fastvqa.data.dataset import SplitRule, VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.report.comparison import TrainingSetup
from fastvqa.settings import Settings, flag
from fastvqa.utils.errors import InputError

PATH_PLACEHOLDER = "(local)"  # an exported model has this in place of each path on its maker's machine


@dataclass(frozen=True)
class DataSource:
    """A reference to prepared data, by which a run finds it again and notices if it has changed."""

    name: str
    path: str | None  # None for the synthetic task, and empty in an exported model
    fingerprint: str  # a hash of the data's manifest, which holds the hashes of its other files

    @classmethod
    def of(cls, data: VQADataset) -> Self:
        """Return a reference to `data`."""
        return cls(data.name, data.path, data.fingerprint)

    def open(self) -> VQADataset:
        """Open the data. Raise `InputError` if it is gone, or if other data has taken its place."""
        if self.path == "":
            raise InputError("an exported model does not know where its data is; name prepared data with --data")
        if self.path and not Path(self.path).is_dir():
            raise InputError(f"the run's data is no longer at {self.path}; give its new place with --data")
        data = open_data(Path(self.path) if self.path else None)
        if data.fingerprint != self.fingerprint:
            raise InputError(f"the data in {self.path} has changed since the run used it; name the data with --data")
        return data

    def find(self, at_hand: VQADataset) -> VQADataset | None:
        """Return `at_hand` if it is this data. Otherwise open this data, or return None if that fails."""
        if at_hand.fingerprint == self.fingerprint:
            return at_hand
        try:
            return self.open()
        except InputError:
            return None


@dataclass(frozen=True)
class RunConfig:
    """All that is needed to build a run's model again, and to divide its data as training did.

    Attributes:
        settings: The value of every setting.
        given: The settings that the user chose, as opposed to defaults.
        encoder: The config of whatever made the image features. None for a model that sees no images.
        region_width: The width of one image region's features, or 0 without images.
        data: The data on which the run was trained.
        calibration_data: The data on which it was last calibrated and scored.
        calibration_split: The split of that data on which it was calibrated.
        earlier_epochs: The run's length before each time that it was given more epochs.
        source_recipe: The `recipe` of the run that `--init-from` named. Empty without one, and None if unknown.
        frozen_digest: A hash of the pretrained weights that the run loads by name and does not train. Empty without
            any, and None if unknown.
        shares_frozen: Whether an ensemble's members have one frozen backbone between them.
        has_unchecked_words: Whether the vocabulary may hold words that occur in too few groups of images, and so
            might identify someone, although the user never allowed that.
        split_rule: The `SplitRule` by which the data is divided into train and val.
        is_exported: Whether this is an exported model, which only answers and lacks what further training needs.
    """

    settings: Settings
    given: dict[str, Any]
    encoder: EncoderConfig | None
    region_width: int
    data: DataSource
    calibration_data: DataSource
    calibration_split: str = "val"
    earlier_epochs: Sequence[int] = ()
    source_recipe: str | None = ""
    frozen_digest: str | None = ""
    shares_frozen: bool = True
    has_unchecked_words: bool = False
    split_rule: int = SplitRule.TIGHT_GROUPS.value
    is_exported: bool = False

    def train_and_val(self, data: VQADataset) -> tuple[Questions, Questions]:
        """Return the questions of `data` that this run trains on, and those that it calibrates on."""
        return data.train_and_val(self.settings.holdout, self.split_rule)

    @property
    def recipe(self) -> str:
        """A hash of how the run was made, which is the same for two runs that differ only in their seed."""
        settings = vars(self.settings) | {"seed": 0}
        data = [self.data.fingerprint, self.calibration_data.fingerprint]
        provenance = [self.calibration_split, self.earlier_epochs, self.source_recipe, self.frozen_digest]
        return hashlib.sha256(json.dumps([settings, data, provenance], sort_keys=True).encode()).hexdigest()

    def training_setup(self) -> TrainingSetup:
        """Return what a comparison of runs needs to know of this one. It covers all that `recipe` hashes."""
        provenance = {
            "calibration_data": self.calibration_data.fingerprint,
            "calibration_split": self.calibration_split,
            "earlier_epochs": tuple(self.earlier_epochs),
            "source_recipe": self.source_recipe,
            "frozen_digest": self.frozen_digest,
        }
        return TrainingSetup(self.settings, tuple(self.given), self.data.name, self.data.fingerprint, provenance)

    def with_choices(self, choices: Mapping[str, Any]) -> Self:
        """Return a copy with these settings changed, and recorded as the user's choices."""
        return replace(self, settings=self.settings.replace(**choices), given=self.given | dict(choices))

    def resumed(self, choices: Mapping[str, Any], data: VQADataset, folder: Path) -> Self:
        """Return the config with which the run in `folder` continues, given the user's `choices` and `data` now.

        Raises:
            InputError: For any change but the two that a run can take: more epochs, and a new place for the same data.
        """
        changes = self._forbidden_changes(choices, data)
        if changes:
            raise InputError(f"{folder} cannot be resumed: {'; '.join(changes)}")
        config = replace(self, data=DataSource.of(data), calibration_data=DataSource.of(data))
        if choices.get("epochs", 0) <= self.settings.epochs:
            return config
        config = replace(config, earlier_epochs=[*self.earlier_epochs, self.settings.epochs])
        return config.with_choices({"epochs": choices["epochs"]})

    def _forbidden_changes(self, choices: Mapping[str, Any], data: VQADataset) -> list[str]:
        """Describe each difference from this config that keeps the run from being resumed."""
        changes = []
        for name, value in choices.items():
            is_unchanged = value == getattr(self.settings, name, None)
            is_more_epochs = name == "epochs" and value > self.settings.epochs
            if not (is_unchanged or is_more_epochs):
                old_value = getattr(self.settings, name, "not a setting of this run")
                changes.append(f"{flag(name)} was {old_value} and is now {value}")
        if data.fingerprint != self.data.fingerprint:
            old_place = self.data.path or self.data.name
            new_place = data.path or data.name
            if old_place == new_place:
                changes.append(f"the data in {new_place} has changed")
            else:
                changes.append(f"--data was {old_place} and is now {new_place}")
        return changes
