"""What run.json says. The fields are keys of the stored format."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from fastvqa.data.dataset import SplitRule, VQADataset
from fastvqa.data.encoder_config import EncoderConfig
from fastvqa.data.question import Question
from fastvqa.ingest.prepared import open_data
from fastvqa.report.comparison import TrainingSetup
from fastvqa.settings import Settings, flag
from fastvqa.utils.errors import InputError

PATH_PLACEHOLDER = "(local)"  # stands in an exported model in the place of a path


@dataclass(frozen=True)
class DataSource:
    name: str
    path: str | None  # None for the synthetic task, and empty in an exported model
    fingerprint: str

    @classmethod
    def of(cls, data: VQADataset) -> Self:
        return cls(data.name, data.path, data.fingerprint)

    def open(self) -> VQADataset:
        """Refuses other data that has taken its place."""
        if self.path == "":
            raise InputError("an exported model does not know where its data is; name prepared data with --data")
        if self.path and not Path(self.path).is_dir():
            raise InputError(f"the run's data is no longer at {self.path}; give its new place with --data")
        data = open_data(Path(self.path) if self.path else None)
        if data.fingerprint != self.fingerprint:
            raise InputError(f"the data in {self.path} has changed since the run used it; name the data with --data")
        return data

    def find(self, at_hand: VQADataset) -> VQADataset | None:
        """Return this data, which may be the data `at_hand`, or None if it is gone."""
        if at_hand.fingerprint == self.fingerprint:
            return at_hand
        try:
            return self.open()
        except InputError:
            return None


@dataclass(frozen=True)
class RunConfig:
    settings: Settings
    given: dict[str, Any]  # the settings that the user chose
    encoder: EncoderConfig | None
    region_width: int
    data: DataSource  # on which it was trained
    calibration_data: DataSource  # on which it was last calibrated and scored
    calibration_split: str = "val"
    earlier_epochs: Sequence[int] = ()  # the lengths that it had before it was given more
    source_recipe: str | None = ""  # that of the run from whose weights it started; None if that is not known
    frozen_digest: str | None = ""  # of the weights that it loads by name and does not train; likewise
    shares_frozen: bool = True  # whether its members have one frozen backbone between them
    has_unchecked_words: bool = False  # whether it may know words of too few groups without having been told to
    split_rule: int = SplitRule.TIGHT_GROUPS.value  # by which its val was split off
    is_exported: bool = False  # whether it only answers, and has left behind all that training further would take

    def train_and_val(self, data: VQADataset) -> tuple[list[Question], list[Question]]:
        return data.train_and_val(self.settings.holdout, self.split_rule)

    @property
    def recipe(self) -> str:
        """The same for two runs that differ only in their seed."""
        settings, datas = vars(self.settings) | {"seed": 0}, (self.data.fingerprint, self.calibration_data.fingerprint)
        past = self.calibration_split, self.earlier_epochs, self.source_recipe, self.frozen_digest
        return hashlib.sha256(json.dumps([settings, datas, past], sort_keys=True).encode()).hexdigest()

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
        return replace(self, settings=self.settings.replace(**choices), given=self.given | dict(choices))

    def resumed(self, choices: Mapping[str, Any], data: VQADataset, folder: Path) -> Self:
        """More epochs, and a new place for the same data, are the only changes that a run can take."""
        changes = [
            f"{flag(name)} was {getattr(self.settings, name, 'not a setting of this run')} and is now {value}"
            for name, value in choices.items()
            if value != getattr(self.settings, name, None) and not (name == "epochs" and value > self.settings.epochs)
        ]
        if data.fingerprint != self.data.fingerprint:
            before, now = self.data.path or self.data.name, data.path or data.name
            changes.append(
                f"the data in {now} has changed" if before == now else f"--data was {before} and is now {now}"
            )
        if changes:
            raise InputError(f"{folder} cannot be resumed: {'; '.join(changes)}")
        record = replace(self, data=DataSource.of(data), calibration_data=DataSource.of(data))
        if choices.get("epochs", 0) <= self.settings.epochs:
            return record
        record = replace(record, earlier_epochs=[*self.earlier_epochs, self.settings.epochs])
        return record.with_choices({"epochs": choices["epochs"]})
