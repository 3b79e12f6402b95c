"""The last stage of a run: scoring its saved model, and writing the report and metrics.json."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from fastvqa.data.dataset import VQADataset
from fastvqa.data.overlap import Overlap
from fastvqa.data.question import Question
from fastvqa.reliability.leakage.fingerprints import TrainingFingerprints
from fastvqa.reliability.metrics import Outcomes
from fastvqa.reliability.multiple_choice import choice_counts
from fastvqa.report.comparison import ScoredRun
from fastvqa.report.images import PageImage, thumbnail_uri
from fastvqa.report.pages import Mistake, SplitDetails, write_report
from fastvqa.runs.attention import attention_map
from fastvqa.runs.evaluator import Evaluator
from fastvqa.runs.fingerprints import training_fingerprints
from fastvqa.runs.folder import RunFolder
from fastvqa.runs.trained import TrainedModel
from fastvqa.utils.distributed import run_on_rank0
from fastvqa.utils.errors import InputError
from fastvqa.utils.files import write_json

_MISTAKES = 15
_LARGE = 30_000_000  # parameters


def finish_run(folder: RunFolder, data: VQADataset, device: torch.device) -> None:
    """The metrics come from the saved model, so they are the ones that `fastvqa.evaluate` gives."""
    run = Evaluator(TrainedModel.load(folder, device), data)
    outcomes = run.outcomes()

    def write() -> None:
        seen = training_fingerprints(folder, data)
        metrics = run.metrics(outcomes, seen)
        scored = ScoredRun(
            folder.path, run.trained.config.training_setup(), metrics, outcomes, run.trained.fitted.history
        )
        write_run_report(folder.report, run, scored, seen)
        write_json(folder.metrics, scored.metrics)

    run_on_rank0(write)


def write_run_report(
    path: Path, run: Evaluator, scored: ScoredRun, seen: TrainingFingerprints | None, embed: bool = False
) -> None:
    """The page links to the pictures, which may be patients', unless it is to `embed` small copies."""
    details = {name: _details(run, split, seen, embed) for name, split in scored.outcomes.items()}
    write_report(path, scored, details, run.trained.fitted.trials)


def _details(run: Evaluator, outcomes: Outcomes, seen: TrainingFingerprints | None, embed: bool) -> SplitDetails:
    questions, vocabulary, counts = outcomes.questions, run.trained.vocabulary, run.trained.model.counts.cpu()
    commonest = counts.argmax(1).where(counts.sum(1) > 0, counts.sum(0).argmax())
    groups, choices = vocabulary.type_indices(questions), vocabulary.choices(questions)
    columns = commonest[groups]
    if choices.shape[1]:  # then the guess is the commonest choice
        offered = torch.where(choices >= 0, counts[groups[:, None], choices.clamp_min(0)], 0)
        columns = torch.where(choice_counts(choices) > 0, len(vocabulary.answers) + offered.argmax(1), columns)
    guesses = vocabulary.answers_to(questions, columns)

    assert outcomes.confidence is not None
    wrong, mistakes = np.flatnonzero(outcomes.score == 0), []
    for row in wrong[np.argsort(-outcomes.confidence[wrong], kind="stable")[:_MISTAKES]]:
        question = questions[row]
        references = " · ".join(answer for answer, _ in Counter(question.answers).most_common(3))
        picture = _picture(run, question, embed)
        mistakes.append(Mistake(question, outcomes.answers[row], references, outcomes.confidence[row], picture))
    overlap = seen and Overlap.of(seen.trained.identify(questions, run.store), seen.trained.identities)
    return SplitDetails(Outcomes.of(questions, guesses, None), mistakes, overlap)


def _picture(run: Evaluator, question: Question, embed: bool) -> PageImage | None:
    """None for imported features, and for a picture whose file has gone or changed since it was prepared."""
    store, model = run.store, run.trained.model
    if store is None or not (entry := store.entries[store.rows[question.image]]).path:
        return None
    try:
        picture = store.load_image(store.rows[question.image])
    except InputError:
        return None
    if entry.size and tuple(entry.size) != picture.size:
        return None
    # Occlusion runs the model many times for each question, which for a large one could outlast its training.
    is_small = sum(parameter.numel() for parameter in model.parameters()) < _LARGE
    is_quick = model.backbone.has_attention or (is_small and not model.backbone.reads_pixels)
    address = thumbnail_uri(picture) if embed else Path(entry.path).as_uri()
    return PageImage(address, attention_map(run.trained, question, store) if is_quick else None)
