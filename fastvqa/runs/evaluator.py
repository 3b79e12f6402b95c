"""The evaluator: a trained model paired with a data set, on whose splits it can be calibrated and scored.

Several methods take the run's training fingerprints, which are hashes of all that it was trained on, or None if those
are lost. The leakage check uses them to find the questions that overlap training.

A split is recognised later by a checksum: either of its images' names, or of their content, which survives renaming.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fastvqa.data.dataset import VQADataset
from fastvqa.data.folds import SMALL_VAL_GROUPS
from fastvqa.data.overlap import split_checksum
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.correctness_model import CurveEvidence
from fastvqa.reliability.leakage.check import LeakageCheck
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.metrics import Outcomes
from fastvqa.runs import migrations
from fastvqa.runs.compatibility import compatible_store
from fastvqa.runs.fitted_on_train import build_ood_detector, build_retrieval_head
from fastvqa.runs.out_of_fold import OutOfFold
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError


class Evaluator:
    """A trained model and a data set that has been checked to suit it.

    Args:
        trained: The model.
        data: Prepared data, or its folder. By default, the data on which the run was last calibrated.

    Attributes:
        store: The data's images, or None if the model sees none.
        is_training_data: Whether the model was trained on this data.
        val_is_held_out: Whether this is training data without a val split, so that val is a held-out part of train.
    """

    def __init__(self, trained: TrainedModel, data: VQADataset | Path | None = None) -> None:
        if data is None:
            data = trained.config.calibration_data.open()
        elif not isinstance(data, VQADataset):
            data = open_data(data)
        self.trained = trained
        self.data = data
        self.store = compatible_store(trained, data)
        self.is_training_data = data.fingerprint == trained.config.data.fingerprint
        self.val_is_held_out = self.is_training_data and "val" not in data.sizes

    @cached_property
    def _training_splits(self) -> dict[str, Questions]:
        """Train and val as training divided them. It is only for the training data."""
        train, val = self.trained.config.train_and_val(self.data)
        return {"train": train, "val": val}

    def split(self, name: str) -> Questions:
        """Return a split's questions. The training data's train is without those that training held out."""
        if (name == "train" and self.is_training_data) or (name == "val" and self.val_is_held_out):
            return self._training_splits[name]
        return self.data.split(name)

    def labelled_split(self, name: str) -> Questions:
        """Return a split's questions, or raise `InputError` if they have no answers."""
        questions = self.split(name)
        if not questions.is_labelled:
            raise InputError(f"the {name} split of {self.data.name} has no answers to score against")
        return questions

    def _splits_to_score(self) -> list[str]:
        """Return the names of the labelled splits, val first. Train is scored only if there is no other."""
        labelled = self.data.answered
        names = [name for name in labelled if name not in ("train", "val")]
        if "val" in labelled or self.val_is_held_out:
            names.insert(0, "val")
        return names or labelled

    def _leakage_check(self, fingerprints: TrainingFingerprints | None) -> LeakageCheck:
        holds_all_training_data = self.is_training_data and not self.trained.config.settings.init_from
        return LeakageCheck(self.data, self.store, fingerprints, holds_all_training_data)

    def fit_ood_detector(self) -> None:
        """Give the model an out-of-distribution detector. The data must be its training data."""
        trained = self.trained
        train = self.data.grouping.apply(self.split("train"))
        with trained.checked_kernels(train, self.store):
            trained.scorer.familiarity = build_ood_detector(trained.model, trained.vocabulary, train, self.store)

    def fit_retrieval_head(self) -> None:
        """Give the model a retrieval head, if it sees images and its settings ask for one.

        The data must be its training data. `fit` then chooses the head's weight, or drops it.
        """
        trained = self.trained
        if self.store and trained.config.settings.memory:
            train = self.split("train")
            with trained.checked_kernels(train, self.store):
                trained.model.memory = build_retrieval_head(trained.model, trained.vocabulary, train, self.store)

    def fit(
        self,
        split: str,
        fingerprints: TrainingFingerprints | None,
        factorise: bool = False,
        scratch: Path | None = None,
        out_of_fold: OutOfFold | None = None,
    ) -> TrainingFingerprints | None:
        """Calibrate the model on those questions of a split that pass the leakage check.

        Args:
            split: The name of a labelled split, which serves as val.
            fingerprints: The run's training fingerprints.
            factorise: Whether also to choose a rank, and factorise the model's last layers.
            scratch: The folder for a temporary file of val's features.
            out_of_fold: The run's cross-validation. If val is small, its answers fit the confidence.

        Returns:
            The fingerprints with this val added, for the run to store.
        """
        if self.is_training_data and split == "train":
            raise InputError("the model was trained on that split, so it cannot show how often it is right")
        questions = self.labelled_split(split)
        is_training_val = self.is_training_data and split == "val"
        # Training may have added held-out questions to the stored val. They calibrate, but are not scored as val.
        offered = self._training_splits["val"] if is_training_val else questions
        check = self._leakage_check(fingerprints)
        val = check.for_calibration(offered)

        fitted = self.trained.fitted
        fitted.val = split_checksum(questions, self.store)
        if fitted.rank_chosen_on:
            name_checksum = split_checksum(questions)
            fitted.rank_chosen_on = migrations.upgrade_rank_choice(fitted.rank_chosen_on, name_checksum, fitted.val)
        fitted.related = self._count_overlap_by_split(check)
        evidence = self._use_folds(out_of_fold, is_val_small=val.independent_count < SMALL_VAL_GROUPS)
        notes = [*val.notes(fits_confidence=evidence is None), *self.data.grouping.notes()]
        if evidence:
            notes.append("The confidence was fitted on the out-of-fold answers. Any risk guarantee rests on val alone.")
        added = len(offered) - len(questions)
        if added:
            notes.append(f"Train overlaps most of val, so {added:,} of its questions were held out to calibrate.")
        fitted.notes = notes

        context = ValContext(
            train=self.data.grouping.apply(self.split("train")) if self.is_training_data else None,
            is_held_out=is_training_val and self.val_is_held_out,
            may_be_shifted=not is_training_val,
            overlapping_groups=val.overlapping_groups,
            out_of_fold=evidence,
        )
        self.trained.fit(val.questions, self.store, context, factorise=factorise, scratch=scratch)
        return check.fingerprints_after(val)

    def _use_folds(self, out_of_fold: OutOfFold | None, is_val_small: bool) -> CurveEvidence | None:
        """Record the figures of any cross-validation, and return its answers if they are to fit the confidence."""
        fitted = self.trained.fitted
        fitted.cross_validation = None
        if out_of_fold is None:
            return None
        fits_confidence = is_val_small and out_of_fold.can_fit_confidence
        if fits_confidence:
            out_of_fold.refit_confidence()
        fitted.cross_validation = out_of_fold.summary() | {"fits_confidence": fits_confidence}
        return out_of_fold.evidence if fits_confidence else None

    def _count_overlap_by_split(self, check: LeakageCheck) -> dict[str, int]:
        """Count the questions that overlap training in each scored split, keyed by the split's checksum of names."""
        counts = {}
        for name in self._splits_to_score():
            questions = self.split(name)
            count = check.count_overlapping(questions)
            if count is not None:
                counts[str(split_checksum(questions))] = count
        return counts

    def outcomes(
        self, names: Sequence[str] = (), prior: str = "train", mixture: Sequence[str] | None = None
    ) -> dict[str, Outcomes]:
        """Answer the questions of some splits, and return each split's scored answers under its name.

        Args:
            names: Labelled splits. By default all but train, with val first.
            prior: The distribution of answers to assume, as for `TrainedModel.predict`.
            mixture: Two more splits, which are also scored as a mixture: 90% of the first and 10% of the second.
        """
        wanted = list(names or self._splits_to_score())
        if mixture:
            wanted += mixture
        splits = {name: self.labelled_split(name) for name in wanted}
        if not splits:
            raise InputError(
                f"no split of {self.data.name} has answers; `python -m fastvqa.predict` answers such questions"
            )
        outcomes = {name: self.trained.outcomes(questions, self.store, prior) for name, questions in splits.items()}
        if mixture:
            major, minor = mixture
            outcomes[f"90% {major} + 10% {minor}"] = metrics.mixture(outcomes[major], outcomes[minor])
        return outcomes

    def metrics(
        self,
        outcomes: dict[str, Outcomes],
        fingerprints: TrainingFingerprints | None,
        prior: str = "train",
        bins: int = metrics.BINS,
        risk: float | None = None,
    ) -> dict[str, Any]:
        """Summarise scored answers as the contents of metrics.json.

        Args:
            outcomes: What the method `outcomes` returned.
            fingerprints: The run's training fingerprints.
            prior: The prior under which those answers were given.
            bins: The number of bins for the calibration error.
            risk: The one risk for which to show the guarantee. None shows the usual few.
        """
        settings = self.trained.config.settings
        fitted = self.trained.fitted
        cost_thresholds = None
        bound = None
        if prior == "train":  # every threshold was chosen without prior correction, and holds only without it
            cost_thresholds = fitted.thresholds
            bound = fitted.risk
        risk_thresholds = bound.thresholds(risk) if bound else None
        splits = {}
        for name, split in outcomes.items():
            grouped = replace(split, questions=self.data.grouping.apply(split.questions))
            figures = metrics.summarise(grouped, bins, cost_thresholds, risk_thresholds)
            if self.store and split.shuffled_score is None:  # one image cannot be shuffled; None would mean no images
                figures.pop("accuracy_shuffled_pictures", None)
            splits[name] = figures | self._leakage_summary(split.questions, fingerprints)

        summary = {"method": settings.method, "backbone": settings.backbone, "seed": settings.seed}
        if settings.is_ensemble:
            summary |= {"member": settings.member, "members": settings.members, "rank": fitted.rank}
        if fitted.cross_validation and self.is_training_data and prior == "train":
            summary["cross_validation"] = fitted.cross_validation
        retrieval_head = self.trained.model.memory
        return {
            **summary,
            **fitted.training,
            "data": self.data.name,
            "synthetic": self.data.path is None,
            "memory_weight": retrieval_head.weight.item() if retrieval_head else 0,
            "calibration": settings.calibration,
            "calibration_notes": list(fitted.notes),
            "prior": prior,
            "transductive": prior == "estimate",
            "risk": bound.summary(risk) if bound else None,
            "splits": splits,
        }

    def _leakage_summary(self, questions: Questions, fingerprints: TrainingFingerprints | None) -> dict[str, Any]:
        """Return the metrics that say whether a split calibrated the model, and how much of it overlaps training."""
        fitted = self.trained.fitted
        name_checksum = split_checksum(questions)
        # A run may know its val by either checksum. Without images, the two are the same.
        is_calibration_split = fitted.val == name_checksum
        if self.store and not is_calibration_split:
            is_calibration_split = fitted.val == split_checksum(questions, self.store)

        overlapping = None
        if self.data.fingerprint == self.trained.config.calibration_data.fingerprint:
            overlapping = fitted.related.get(str(name_checksum))  # as `fit` counted them
        if overlapping is None:
            overlapping = self._leakage_check(fingerprints).count_overlapping(questions)

        summary = {"fitted": is_calibration_split, "related_to_training": overlapping}
        if fingerprints and fingerprints.trained.cannot_compare_names(questions, self.store):
            summary["groups_unchecked"] = True
        return summary
