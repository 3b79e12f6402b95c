"""A trained run together with a data set, which is checked once to suit it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fastvqa.data.dataset import VQADataset
from fastvqa.data.encoder_config import UNNAMED_FEATURES
from fastvqa.data.overlap import split_checksum
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.ingest.prepared import open_data
from fastvqa.reliability import metrics
from fastvqa.reliability.calibration import ValContext
from fastvqa.reliability.extractor_check import is_from_another_extractor
from fastvqa.reliability.leakage.check import LeakageCheck
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.out_of_distribution import OutOfDistributionDetector
from fastvqa.runs.inference import learn_familiarity, learn_memory
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.errors import InputError
from fastvqa.vision.images import has_high_bit_depth
from fastvqa.vision.preprocessing import differing_fields


class Evaluator:
    def __init__(self, trained: TrainedModel, data: VQADataset | Path | None = None) -> None:
        """By default, the data is that on which the run was last calibrated."""
        self.trained, record = trained, trained.config
        if not isinstance(data, VQADataset):
            data = open_data(data) if data else record.calibration_data.open()
        self.data = data
        self.is_training_data = data.fingerprint == record.data.fingerprint  # on which it was trained
        self.has_no_val = self.is_training_data and "val" not in data.sizes  # but for what training held out
        self.store = self._checked_store()

    def _checked_store(self) -> FeatureStore | None:
        """The data's images, if they were made as those of training were. A question-only model needs none."""
        record, backbone, data = self.trained.config, self.trained.model.backbone, self.data
        ours, theirs = record.encoder, data.encoder
        if ours is None:
            return None
        if theirs is None or data.store is None:
            raise InputError(f"the model needs features from {ours.name}, and {data.name} has no images")
        if ours.kind == theirs.kind and ours.white != theirs.white:
            _refuse_deep_pictures(data.store, data.name)
        if backbone.reads_pixels:
            return data.store
        # A model is known by its weights, wherever they lie.
        is_same_encoder = ours.sha256 == theirs.sha256 if ours.sha256 else ours.name == theirs.name
        if not is_same_encoder:
            other = "other weights of " if ours.name == theirs.name else ""
            raise InputError(
                f"the model needs features from {ours.name}, and {data.name} has them from {other}{theirs.name}"
                + ("; `prepare --encoder RUN` encodes pictures as a run needs them" if ours.sha256 else "")
            )
        if changed := differing_fields(ours.preprocessing, theirs.preprocessing):
            raise InputError(
                f"the pictures of {data.name} and the model's differ in their preprocessing ({', '.join(changed)}); "
                "`prepare --encoder RUN` encodes pictures as a run needs them"
            )
        if data.store.width != record.region_width:
            raise InputError(
                f"the model needs features of width {record.region_width}, and {data.name} has {data.store.width}"
            )
        if backbone.reads_boxes and not self.is_training_data:
            check_boxes(record.settings.backbone, data)
        familiarity = self.trained.scorer.familiarity
        is_known_by_width_alone = ours.name == UNNAMED_FEATURES and not (self.is_training_data or theirs.vouched)
        if is_known_by_width_alone and familiarity:
            _refuse_other_kind(data.store, data.name, familiarity)
        return data.store

    @cached_property
    def _own_splits(self) -> dict[str, list[Question]]:
        """`train` and `val` as they were in training; empty for other data."""
        if not self.is_training_data:
            return {}
        return dict(zip(("train", "val"), self.trained.config.train_and_val(self.data), strict=True))

    def split(self, name: str) -> list[Question]:
        """Return a split's questions. The run's own train is without those that training held out."""
        if (self.is_training_data and name == "train") or (self.has_no_val and name == "val"):
            return self._own_splits[name]
        return self.data.split(name)

    def labelled_split(self, name: str) -> list[Question]:
        if not (questions := self.split(name))[0].answers:
            raise InputError(f"the {name} split of {self.data.name} has no answers to score against")
        return questions

    def fit(
        self, split: str, seen: TrainingFingerprints | None, factorise: bool = False, scratch: Path | None = None
    ) -> TrainingFingerprints | None:
        """Fits the confidence, the thresholds and with `factorise` the rank, on what the weights have not `seen`.

        Returns what the run has then seen.
        """
        if self.is_training_data and split == "train":
            raise InputError("the model was trained on that split, so it cannot show how often it is right")
        trained, questions, data = self.trained, self.labelled_split(split), self.data
        is_own_val = self.is_training_data and split == "val"
        train = data.grouping.apply(self._own_splits.get("train", []))
        screen = self._screen(seen)
        val = screen.for_calibration(self._own_splits["val"] if is_own_val else questions)
        fitted = trained.fitted
        fitted.val = split_checksum(questions, self.store)
        fitted.notes = [*val.notes(), *data.grouping.notes()]
        if is_own_val and not self.has_no_val and (added := len(self._own_splits["val"]) - len(questions)):
            fitted.notes.append(
                f"Train overlaps most of val, so {added:,} of its questions were held out to calibrate."
            )
        if fitted.rank_chosen_on and fitted.rank_chosen_on[0] == split_checksum(questions):
            fitted.rank_chosen_on = fitted.val, fitted.rank_chosen_on[1]
        scored = [self.split(name) for name in self._scored_splits()]
        counts = {str(split_checksum(each)): screen.count_overlapping(each) for each in scored}
        fitted.related = {mark: count for mark, count in counts.items() if count is not None}
        origin = ValContext(
            train,
            is_own_val and self.has_no_val,
            may_be_shifted=not is_own_val,
            overlapping_groups=val.overlapping_groups,
        )
        trained.fit(val.questions, self.store, origin, factorise=factorise, scratch=scratch)
        return screen.fingerprints_after(val)

    def _screen(self, seen: TrainingFingerprints | None) -> LeakageCheck:
        return LeakageCheck(
            self.data, self.store, seen, self.is_training_data and not self.trained.config.settings.init_from
        )

    def _checksums(self, questions: Sequence[Question]) -> set[int]:
        """Of the questions' content, and of their names, by which earlier runs know a split."""
        return {split_checksum(questions, self.store), split_checksum(questions)}

    def _count_related(self, questions: Sequence[Question], seen: TrainingFingerprints | None) -> int | None:
        """Count the questions that overlap training. `fit` has counted those of the data that it was given."""
        is_calibration_data = self.data.fingerprint == self.trained.config.calibration_data.fingerprint
        counted = self.trained.fitted.related.get(str(split_checksum(questions))) if is_calibration_data else None
        return self._screen(seen).count_overlapping(questions) if counted is None else counted

    def fit_ood_detector(self) -> None:
        """The data must be that on which it was trained."""
        trained, train = self.trained, self.data.grouping.apply(self.split("train"))
        with trained.checked_kernels(train, self.store):
            trained.scorer.familiarity = learn_familiarity(trained.model, trained.vocabulary, train, self.store)

    def fit_retrieval_head(self) -> None:
        """The data must be that on which it was trained. `fit` then weighs the memory."""
        trained = self.trained
        if self.store and trained.config.settings.memory:
            train = self.split("train")
            with trained.checked_kernels(train, self.store):
                trained.model.memory = learn_memory(trained.model, trained.vocabulary, train, self.store)

    def _scored_splits(self) -> list[str]:
        answered = self.data.answered
        others = ["val"] * ("val" in answered or self.has_no_val)
        return others + [name for name in answered if name not in ("train", "val")] or answered

    def outcomes(
        self, names: Sequence[str] = (), prior: str = "train", mixture: Sequence[str] | None = None
    ) -> dict[str, Outcomes]:
        """On the named splits or, by default, on all that have answers except train, with val first."""
        data = self.data
        splits = {name: self.labelled_split(name) for name in [*(names or self._scored_splits()), *(mixture or ())]}
        if not splits:
            raise InputError(f"no split of {data.name} has answers; `python -m fastvqa.predict` answers such questions")
        outcomes = {name: self.trained.outcomes(questions, self.store, prior) for name, questions in splits.items()}
        if mixture:
            inside, outside = mixture
            outcomes[f"90% {inside} + 10% {outside}"] = metrics.mixture(outcomes[inside], outcomes[outside])
        return outcomes

    def metrics(
        self,
        outcomes: dict[str, Outcomes],
        seen: TrainingFingerprints | None,
        prior: str = "train",
        bins: int = metrics.BINS,
        risk: float | None = None,
    ) -> dict[str, Any]:
        """The object of metrics.json. Given a `risk`, it shows that promise in place of the usual ones."""
        settings, fitted = self.trained.config.settings, self.trained.fitted
        # Every threshold was chosen on uncorrected answers.
        phi, bound = (fitted.thresholds, fitted.risk) if prior == "train" else (None, None)
        splits = {}
        for name, split in outcomes.items():
            splits[name] = metrics.summarise(split, bins, phi, bound.thresholds(risk) if bound else None)
            splits[name]["fitted"] = fitted.val in self._checksums(split.questions)
            splits[name]["related_to_training"] = self._count_related(split.questions, seen)
            if seen and seen.trained.cannot_compare_names(split.questions, self.store):
                splits[name]["groups_unchecked"] = True
        ensemble = {"member": settings.member, "members": settings.members, "rank": fitted.rank}
        return {
            "method": settings.method,
            "backbone": settings.backbone,
            "seed": settings.seed,
            **(ensemble if settings.is_ensemble else {}),
            **fitted.training,
            "data": self.data.name,
            "synthetic": self.data.path is None,
            "memory_weight": memory.weight.item() if (memory := self.trained.model.memory) else 0,
            "calibration": settings.calibration,
            "calibration_notes": list(fitted.notes),
            "prior": prior,
            "transductive": prior == "estimate",
            "risk": bound.summary(risk) if bound else None,
            "splits": splits,
        }


def check_boxes(backbone: str, data: VQADataset) -> None:
    if data.store and not data.store.has_boxes():
        raise InputError(
            f"{backbone} needs the regions' boxes, and the features of {data.name} have none; "
            "prepare features that come with boxes, or use --images"
        )


def _refuse_other_kind(store: FeatureStore, name: str, familiarity: OutOfDistributionDetector) -> None:
    if is_from_another_extractor(store, familiarity.centre.cpu(), 1 / familiarity.scale.cpu()):
        raise InputError(
            f"the features of {name} have the model's width, but their values show another kind of features; "
            "extract them as the training features were. If they were, and only the images differ, prepare them with "
            f"--features-name '{UNNAMED_FEATURES}'"
        )


def _refuse_deep_pictures(store: FeatureStore, name: str) -> None:
    if deep := next((entry.key for entry in store.entries if entry.path and has_high_bit_depth(entry.path)), None):
        raise InputError(
            f"{name} has pictures of more than 8 bits, such as {deep}, which were scaled otherwise than the model's "
            "training pictures; `prepare --encoder RUN` reads them as the run did"
        )
