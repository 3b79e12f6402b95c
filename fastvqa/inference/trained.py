"""A finished model with its calibration: saving it, loading it, and running it over questions."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import fastvqa_kernels as fk
from fastvqa.confidence import prior as priors
from fastvqa.confidence.calibration import Calibration
from fastvqa.data.batch import Batch
from fastvqa.data.collator import Collator
from fastvqa.data.question import Question
from fastvqa.data.sources import FeatureReader, feature_reader
from fastvqa.data.store import FeatureStore
from fastvqa.data.vocabulary import Vocabulary
from fastvqa.methods.ensemble import VQAModel
from fastvqa.models import Spec
from fastvqa.run_folder import Record, RunFolder
from fastvqa.utils.distributed import collect, rank, world_size
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import read_tensors, reading, write_tensors
from fastvqa.utils.weights import copy_into, named_tensors, under


@dataclass
class FitResults:
    """What training and val decided, apart from tensors."""

    training: dict[str, Any]  # back end, precision, steps and seconds
    history: list[dict[str, Any]]
    val: int  # `fingerprint` of the questions on which all of this was fitted
    rank: int | None
    trials: Sequence[Sequence[float]]  # rank, accuracy and ECE
    frontier: Sequence[Sequence[float]]  # risk, threshold and coverage
    thresholds: dict[str, float | None]  # for Φ, by cost


def fingerprint(questions: Sequence[Question]) -> int:
    return zlib.crc32("\n".join(sorted(f"{q.image} {q.text}" for q in questions)).encode())


def _vocabulary_checksum(vocabulary: Vocabulary) -> int:
    return zlib.crc32("\n".join([*vocabulary.words, *vocabulary.answers, *vocabulary.types]).encode())


@torch.no_grad()
def encoded(model: VQAModel, collator: Collator, shared: bool) -> Iterator[tuple[Tensor, Batch, list[Tensor]]]:
    """Rows, their batch and each member's features, in float32. If `shared`, processes take turns at the batches."""
    model.eval()
    batches = collator.by_image(-(-model.settings.batch_size // model.settings.accumulate))
    for rows in batches[rank() :: world_size()] if shared else batches:
        batch = collator.batch(rows)
        yield torch.from_numpy(rows), batch, model.encode(batch)


@torch.no_grad()
def over_questions(
    model: VQAModel, collator: Collator, compute: Callable[[Batch, list[Tensor]], Sequence[Tensor]], shared: bool = True
) -> list[Tensor]:
    """The tensors that `compute` gives for each batch, joined in the order of the questions, on the CPU."""
    own = [(rows, *(t.cpu() for t in compute(batch, x))) for rows, batch, x in encoded(model, collator, shared)]
    pieces = [piece for part in collect(own) for piece in part] if shared else own
    rows, *results = (torch.cat(column) for column in zip(*pieces, strict=True))
    return [result[rows.argsort()] for result in results]


@dataclass
class TrainedModel:
    record: Record
    vocabulary: Vocabulary
    model: VQAModel
    calibration: Calibration
    prior: Tensor  # [types + 1, C]: the one that the model acts on
    fitted: FitResults

    def _tensors(self) -> dict[str, Tensor]:
        parts = under("model", named_tensors(self.model)) | under("calibration", named_tensors(self.calibration))
        return parts | {"prior": self.prior}

    def save(self, folder: RunFolder) -> None:
        self.model.members[0].backbone.save(folder.backbone)
        notes = {"fitted": asdict(self.fitted), "vocabulary": _vocabulary_checksum(self.vocabulary)}
        write_tensors(folder.model, self._tensors(), notes)

    @classmethod
    def load(cls, folder: RunFolder, device: torch.device, *named: str | None) -> "TrainedModel":
        """`named` must repeat the import paths of the user's own classes: a folder alone never runs code."""
        record = folder.read_record(*named)
        settings = record.settings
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
            fitted, counts = FitResults(**notes["fitted"]), tensors["model.counts"]
        with torch.random.fork_rng(devices=[]):
            model = VQAModel(Spec(settings, vocabulary.words, record.region_width, folder.backbone), counts)
            if fitted.rank:
                shapes = [(head.weight.shape, head.bias is not None) for head in model.heads()]
                model.install([fk.LowRankHead(m, c, min(fitted.rank, m, c), bias=bias) for (c, m), bias in shapes])
            trained = cls(record, vocabulary, model, calibration_for(model), torch.empty_like(counts), fitted)
        copy_into(trained._tensors(), tensors, folder.model)
        model.to(device).eval()
        trained.calibration.to(device)
        trained.prior = trained.prior.to(device)
        return trained

    @property
    def device(self) -> torch.device:
        return self.prior.device

    def source(self, store: FeatureStore | None) -> FeatureReader:
        backbone = self.model.members[0].backbone
        return feature_reader(store, backbone.pixels if backbone.reads_pixels else None, self.device)

    def collator(self, questions: Sequence[Question], store: FeatureStore | None, source: FeatureReader) -> Collator:
        return Collator(questions, self.vocabulary, self.model.members[0].backbone.tokenise, store, source, self.device)

    def _log_probabilities(self, features: list[Tensor]) -> Tensor:
        return self.calibration.rescale(self.model.log_probabilities(features))

    def predict(self, collator: Collator, prior: str = "train", k: int = 1) -> list[Tensor]:
        """The `k` best classes [N, k], their probabilities, and the confidence [N] in the best."""
        shift = None
        if prior != "train":
            new = priors.uniform_prior(self.prior) if prior == "uniform" else self._estimate(collator)
            shift = priors.log_ratio(new, self.prior)

        def compute(batch: Batch, features: list[Tensor]) -> list[Tensor]:
            log_p = self._log_probabilities(features)
            if shift is not None:
                log_p = (log_p + shift[batch.group]).log_softmax(-1)
            best = log_p.topk(min(k, log_p.shape[1]))
            return [best.indices, best.values.exp(), self.calibration.confidence(log_p, torch.cat(features, 1))]

        classes, probability, confidence = over_questions(self.model, collator, compute)
        if not confidence.isfinite().all():
            question = collator.questions[int(confidence.isfinite().int().argmin())]
            raise InputError(f"the model's output for question {question.id} is not finite")
        return [classes, probability, confidence]

    @torch.no_grad()
    def _estimate(self, collator: Collator) -> Tensor:
        known = (self.prior > 0).cpu()
        pieces: list[list[Tensor]] = [[torch.empty(0, int(columns.sum()))] for columns in known]
        for rows, _, features in encoded(self.model, collator, shared=False):
            probability, group = self._log_probabilities(features).exp().cpu(), collator.group[rows]
            for index in np.unique(group):
                pieces[index].append(probability[group == index][:, known[index]])
        return priors.estimate_prior([torch.cat(own) for own in pieces], self.prior.cpu()).to(self.device)


def calibration_for(model: VQAModel) -> Calibration:
    width = sum(member.backbone.width for member in model.members)
    return Calibration(model.settings.calibration, model.counts.shape[1], width).to(model.counts.device)
