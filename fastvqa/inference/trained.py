"""A finished model with its calibration: fitting it, saving it, loading it, and asking it questions."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.confidence import fitting
from fastvqa.confidence import prior as priors
from fastvqa.confidence.calibration import Calibration, Correctness
from fastvqa.confidence.correctness import CorrectnessModel
from fastvqa.confidence.encoded import encode, knows_a_word
from fastvqa.confidence.risk import DELTA, Promise, RiskBound
from fastvqa.confidence.split import fingerprint
from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.question import Question
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.inference.predictions import Predictions
from fastvqa.methods.ensemble import VQAModel
from fastvqa.methods.running import encoded_batches, one_pass_collator, over_questions
from fastvqa.metrics import Thresholds
from fastvqa.models import Spec
from fastvqa.run_folder import Record, RunFolder
from fastvqa.utils.device import reseed
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, under


@dataclass
class FitResults:
    """What training and val decided, apart from tensors. The fields are keys of the stored format."""

    training: dict[str, Any]  # back end, precision, steps and seconds
    history: list[dict[str, Any]]
    val: int = 0  # `fingerprint` of the questions on which the calibration was fitted
    rank: int | None = None
    trials: Sequence[Sequence[float]] = ()  # rank, accuracy and ECE
    thresholds: Thresholds = field(default_factory=dict)  # for Φ, by cost
    risk: RiskBound | None = None  # None in a run of format 1, whose thresholds were never tested
    # The `fingerprint` of a val all of which chose the rank, as in format 1, and among how many ranks.
    rank_chosen_on: Sequence[int] | None = None
    recalibration: dict[str, Any] | None = None  # the name, path and split of the data that `calibrate` was given

    @classmethod
    def read(cls, notes: dict[str, Any], record: Record) -> "FitResults":
        if "frontier" not in notes:
            return replace(cls(**notes), risk=RiskBound(**notes["risk"]))
        results = cls(**{name: value for name, value in notes.items() if name != "frontier"})  # format 1
        if results.rank and not (record.settings.rank or record.settings.rank_ratio):
            results.rank_chosen_on = results.val, len(results.trials)
        return results


def _vocabulary_checksum(vocabulary: Vocabulary) -> int:
    return zlib.crc32("\n".join([*vocabulary.words, *vocabulary.answers, *vocabulary.types]).encode())


def _head_tensors(model: VQAModel) -> dict[str, Tensor]:
    return {name: t for name, t in under("model", named_tensors(model)).items() if ".method.heads." in name}


@dataclass
class TrainedModel:
    record: Record
    vocabulary: Vocabulary
    model: VQAModel
    calibration: Calibration
    prior: Tensor  # [types + 1, C]: the one that the model acts on
    fitted: FitResults
    folder: Path | None = None  # from which it was loaded
    dense_heads: dict[str, Tensor] = field(default_factory=dict)  # those that `fit` factorised, for `save` to keep

    @classmethod
    def fit(
        cls,
        model: VQAModel,
        record: Record,
        vocabulary: Vocabulary,
        results: FitResults,
        val: Sequence[Question],
        store: FeatureStore | None,
        *,
        factorise: bool = False,
        train: Sequence[Question] = (),
        held_out: bool = False,  # whether `val` was held out from among `train`
        may_be_shifted: bool = False,  # whether `val` is any other than the run's own
        scratch: Path | None = None,
    ) -> "TrainedModel":
        """Completes `results` on `val`."""
        reseed(model.settings.seed, model.counts.device)
        results = replace(results, val=fingerprint(val))
        is_dense = not isinstance(model.heads()[0], fk.LowRankHead)
        dense_heads = _head_tensors(model) if factorise and is_dense else {}
        with ExitStack() as stack:
            encoded = stack.enter_context(encode(model, vocabulary, val, store, scratch))
            if factorise:
                is_fixed = model.settings.rank or model.settings.rank_ratio
                questions = fitting.probe_questions(train) if store and not is_fixed else []
                probes = (
                    stack.enter_context(encode(model, vocabulary, questions, store, scratch)) if questions else None
                )
                results.rank, results.trials = fitting.choose_rank(encoded, probes)
            calibration, prior, outcomes = fitting.calibrate(encoded, train if held_out else (), may_be_shifted)
        # If the testing pictures helped to choose among several ranks, the bound must hold for all of them at once.
        seen_val, ranks = results.rank_chosen_on or (None, 1)
        delta = DELTA / ranks if seen_val == results.val else DELTA
        results.thresholds, results.risk = fitting.choose_thresholds(
            outcomes, calibration.fitting_share, calibration.can_overfit, delta
        )
        return cls(record, vocabulary, model, calibration, prior, results, dense_heads=dense_heads)

    def _tensors(self) -> dict[str, Tensor]:
        parts = under("model", named_tensors(self.model)) | under("calibration", named_tensors(self.calibration))
        return parts | {"prior": self.prior}

    def save(self, folder: RunFolder) -> None:
        self.model.members[0].backbone.save(folder.backbone)
        if self.dense_heads:
            write_tensors(folder.heads, self.dense_heads, None)
        correctness = self.calibration.correctness
        notes = {
            "fitted": asdict(self.fitted),
            "correctness": correctness and asdict(correctness),
            "vocabulary": _vocabulary_checksum(self.vocabulary),
        }
        write_tensors(folder.model, self._tensors(), notes)

    @classmethod
    def load(cls, folder: RunFolder, device: torch.device, *named: str | None, dense: bool = False) -> "TrainedModel":
        """`named` must repeat the import paths of the user's own classes: a folder alone never runs code.

        With `dense`, factorised heads are loaded as they were trained, if the folder kept them, to be fitted afresh.
        """
        record = folder.read_record(*named)
        if not folder.model.exists() and not folder.metrics.exists():
            raise InputError(
                f"{folder.path} is not finished; `python -m fastvqa.train --resume --out {folder.path}` goes on"
            )
        vocabulary = folder.read_vocabulary()
        tensors, notes = read_tensors(folder.model)
        with reading(folder.vocabulary):
            if notes["vocabulary"] != _vocabulary_checksum(vocabulary):
                raise InputError(f"{folder.vocabulary} is damaged: it is not the one that the model was trained with")
        with reading(folder.model):
            fitted, counts = FitResults.read(notes["fitted"], record), tensors["model.counts"]
        if dense and folder.heads.exists():
            tensors = {name: t for name, t in tensors.items() if ".method.heads." not in name}
            tensors |= read_tensors(folder.heads)[0]
            fitted.rank, fitted.trials = None, ()
        with torch.random.fork_rng(devices=[]):
            model = VQAModel(Spec(record.settings, vocabulary.words, record.region_width, folder.backbone), counts)
            if fitted.rank:
                shapes = [(head.weight.shape, head.bias is not None) for head in model.heads()]
                model.install([fk.LowRankHead(m, c, min(fitted.rank, m, c), bias=bias) for (c, m), bias in shapes])
            calibration = Calibration.for_model(model)
        trained = cls(record, vocabulary, model, calibration, torch.empty_like(counts), fitted, folder.path)
        copy_into(trained._tensors(), tensors, folder.model)
        if stored := notes.get("correctness"):
            calibration.correctness = Correctness(**stored | {"model": CorrectnessModel(**stored["model"])})
        model.to(device).eval()
        calibration.to(device)
        trained.prior = trained.prior.to(device)
        return trained

    @property
    def device(self) -> torch.device:
        return self.prior.device

    @property
    def data_path(self) -> str | None:
        """The data on which it was last calibrated and scored; None for the synthetic task."""
        return self.fitted.recalibration["path"] if self.fitted.recalibration else self.record.data_path

    def promise(self, risk: float, prior: str = "train") -> Promise:
        if prior != "train":
            raise InputError(
                f"--risk cannot go with --prior {prior}: the thresholds were tested on uncorrected answers. "
                "For a promise under another prior, give labelled questions from it to `python -m fastvqa.calibrate`"
            )
        if self.fitted.risk is None:
            raise InputError(
                f"{self.folder} is from fastvqa 0.1.0, whose thresholds did not keep their risk. "
                f"`python -m fastvqa.calibrate {self.folder} --out NEW_RUN` tests new ones, without training"
            )
        return self.fitted.risk.promise(risk)

    def predict(
        self,
        questions: Sequence[Question],
        store: FeatureStore | None,
        *,
        prior: str = "train",
        top: int = 1,
        risk: float | None = None,
    ) -> Predictions:
        """The `top` best answers to each question about the images of `store`."""
        promise = None if risk is None else self.promise(risk, prior)
        collator, calibration = one_pass_collator(self.model, self.vocabulary, questions, store), self.calibration
        shift = None if prior == "train" else priors.log_ratio(self._new_prior(prior, collator), self.prior)

        def compute(batch: Batch, features: list[Tensor]) -> list[Tensor]:
            outputs = self.model.outputs(features)
            calibrated = calibration.rescale(outputs.log_p)
            log_p = calibrated if shift is None else (calibrated + shift[batch.group]).log_softmax(-1)
            best, raw = log_p.topk(min(top, log_p.shape[1])), outputs.log_p.max(1)
            largest = (values.double().exp() for values in (best.values, calibrated.amax(1), raw.values))
            return [best.indices, raw.indices, calibration.evidence(outputs, log_p).double(), *largest]

        columns = (column.numpy() for column in over_questions(self.model, collator, compute))
        classes, raw_classes, evidence, softmax, uncorrected, raw_confidence = columns
        if (broken := np.flatnonzero(~np.isfinite(softmax[:, 0]) | np.isnan(evidence).any(1))).size:
            raise InputError(f"the model's output for question {questions[broken[0]].id} is not finite")
        known = knows_a_word(self.model, self.vocabulary, questions)
        confidence = calibration.confidence(evidence, raw_classes, known)
        if shift is not None and calibration.correctness:
            confidence = priors.carry_confidence(confidence, uncorrected, softmax[:, 0])
        return Predictions(
            labels=self.vocabulary.answers,
            classes=classes,
            probabilities=calibration.probabilities(softmax, confidence),
            confidence=confidence,
            known=known,
            risk_score=calibration.risk_score(confidence, raw_confidence, known),
            uncalibrated_classes=raw_classes,
            uncalibrated_confidence=raw_confidence.clip(max=1),
            promise=promise,
        )

    @torch.no_grad()
    def _new_prior(self, prior: str, collator: Collator) -> Tensor:
        if prior not in priors.PRIORS:
            raise InputError(f"--prior must be one of {', '.join(priors.PRIORS)}, got {prior!r}")
        if prior == "uniform":
            return priors.uniform_prior(self.prior)
        seen = (self.prior > 0).cpu()
        pieces: list[list[Tensor]] = [[torch.empty(0, int(columns.sum()))] for columns in seen]
        for _, batch, features in encoded_batches(self.model, collator, shared=False):
            probability = self.calibration.rescale(self.model.log_probabilities(features)).exp().cpu()
            group = batch.group.cpu()
            for index in group.unique().tolist():
                pieces[index].append(probability[group == index][:, seen[index]])
        return priors.estimate_prior([torch.cat(parts) for parts in pieces], self.prior.cpu()).to(self.device)
