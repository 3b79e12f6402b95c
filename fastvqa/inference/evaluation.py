"""A trained model's metrics on the splits of a data set."""

from collections.abc import Sequence
from typing import Any

from fastvqa import metrics
from fastvqa.confidence.split import fingerprint
from fastvqa.data.folder import VQADataset
from fastvqa.data.images import is_deep
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.inference.trained import TrainedModel
from fastvqa.metrics import Outcomes
from fastvqa.run_folder import Record
from fastvqa.utils.errors import InputError


def store_for(trained: TrainedModel, data: VQADataset) -> FeatureStore | None:
    """The data's images, if they were made as those of training were. A question-only model needs none."""
    ours, theirs = trained.record.encoder, data.encoder
    backbone = trained.model.members[0].backbone
    if ours is None:
        return None
    if theirs and data.store and ours["kind"] == theirs["kind"] and ours.get("white") != theirs.get("white"):
        _refuse_deep_pictures(data.store, data.name)
    if backbone.reads_pixels:
        return data.store
    if theirs is None or data.store is None:
        raise InputError(f"the model needs features from {ours['name']}, and {data.name} has no images")
    mark = "sha256" if "sha256" in ours else "name"  # a model is known by its weights, wherever they lie
    if ours[mark] != theirs.get(mark):
        other = "other weights of " if ours["name"] == theirs["name"] else ""
        raise InputError(
            f"the model needs features from {ours['name']}, and {data.name} has them from {other}{theirs['name']}"
            + ("; `prepare --encoder RUN` encodes pictures as a run needs them" if "sha256" in ours else "")
        )
    if data.store.width != trained.record.region_width:
        raise InputError(
            f"the model needs features of width {trained.record.region_width}, and {data.name} has {data.store.width}"
        )
    if backbone.reads_boxes and data.fingerprint != trained.record.data_fingerprint:
        check_boxes(trained.record.settings.backbone, data)
    return data.store


def check_boxes(backbone: str, data: VQADataset) -> None:
    if data.store and not data.store.has_boxes():
        raise InputError(
            f"{backbone} needs the regions' boxes, and the features of {data.name} have none; "
            "prepare features that come with boxes, or use --images"
        )


def _refuse_deep_pictures(store: FeatureStore, name: str) -> None:
    if deep := next((entry.key for entry in store.entries if entry.path and is_deep(entry.path)), None):
        raise InputError(
            f"{name} has pictures of more than 8 bits, such as {deep}, which were scaled otherwise than the model's "
            "training pictures; `prepare --encoder RUN` reads them as the run did"
        )


def _holds_out(record: Record, data: VQADataset) -> bool:
    return data.fingerprint == record.data_fingerprint and "val" not in data.sizes


def named_split(record: Record, data: VQADataset, name: str) -> list[Question]:
    """If the run held its val out of this data's train, those two names mean what they meant in training."""
    if name in ("train", "val") and _holds_out(record, data):
        return data.train_and_val(record.settings.holdout)[name == "val"]
    return data.split(name)


def scored_splits(record: Record, data: VQADataset, names: Sequence[str] = ()) -> dict[str, list[Question]]:
    """The named splits or, by default, all that have answers except train, with val first."""
    others = ["val"] * ("val" in data.answered or _holds_out(record, data))
    others += [name for name in data.answered if name not in ("train", "val")]
    splits = {name: named_split(record, data, name) for name in names or others or data.answered}
    if not splits:
        raise InputError(f"no split of {data.name} has answers; `python -m fastvqa.predict` answers such questions")
    for name, questions in splits.items():
        if not questions[0].answers:
            raise InputError(f"the {name} split of {data.name} has no answers to score against")
    return splits


def answer_splits(
    trained: TrainedModel, splits: dict[str, list[Question]], store: FeatureStore | None, prior: str = "train"
) -> dict[str, Outcomes]:
    return {name: trained.predict(split, store, prior=prior).outcomes(split) for name, split in splits.items()}


def run_metrics(
    trained: TrainedModel,
    data: VQADataset,
    outcomes: dict[str, Outcomes],
    prior: str = "train",
    bins: int = metrics.BINS,
    risk: float | None = None,
) -> dict[str, Any]:
    """The object of metrics.json. Given a `risk`, it shows that promise in place of the usual ones."""
    settings, fitted = trained.record.settings, trained.fitted
    # Every threshold was chosen on uncorrected answers.
    phi, bound = (fitted.thresholds, fitted.risk) if prior == "train" else (None, None)
    result: dict[str, Any] = {"method": settings.method, "backbone": settings.backbone, "seed": settings.seed}
    if settings.is_ensemble:
        result |= {"member": settings.member, "members": settings.members, "rank": fitted.rank}
    splits = {
        name: metrics.summarise(split, bins, phi, bound.thresholds(risk) if bound else None)
        | {"fitted": fingerprint(split.questions) == fitted.val}
        for name, split in outcomes.items()
    }
    return (
        result
        | fitted.training
        | {
            "data": data.name,
            "synthetic": data.path is None,
            "calibration": settings.calibration,
            "prior": prior,
            "transductive": prior == "estimate",
            "risk": bound.summary(risk) if bound else None,
            "splits": splits,
        }
    )
