"""Scores another system's answers. Every question counts, unless the system abstained on it."""

from pathlib import Path
from typing import NamedTuple

from fastvqa.data.answers import score_answer
from fastvqa.data.question import Question
from fastvqa.ingest.choices import detect_notation, resolve_choice
from fastvqa.ingest.options import ReadOptions
from fastvqa.ingest.prediction_files import read_prediction_file
from fastvqa.ingest.reading import format_count
from fastvqa.utils.errors import InputError


class MatchedPredictions(NamedTuple):
    questions: list[Question]  # those that are scored, in the annotations' order
    answers: list[str]  # empty where there is no prediction
    confidences: list[float] | None
    notes: list[str]  # what the user should be told
    counts: dict[str, int]  # of the questions that are `missing` or `abstained`, where there are any


def read_predictions(path: Path, annotations: Path, options: ReadOptions | None = None) -> MatchedPredictions:
    options = options or ReadOptions()
    questions, by_id, abstained, notes = read_prediction_file(path, annotations, options)
    if not (kept := [q for q in questions if q.id in by_id or not (options.partial or q.id in abstained)]):
        raise InputError(f"{path} has no predictions" + (": it abstains on every question" if abstained else ""))
    answers, confidences = (list(column) for column in zip(*(by_id.get(q.id, ("", 0.0)) for q in kept), strict=True))
    has_confidence = any(confidence is not None for _, confidence in by_id.values())
    if has_confidence and None in confidences:
        raise InputError(f"{path}: id {kept[confidences.index(None)].id} has no confidence, though others have one")
    if chosen := [(answer, q.choices) for q, answer in zip(kept, answers, strict=True) if answer and q.choices]:
        notation = options.choice_predictions or detect_notation(chosen, path, "--choice-predictions")
        answers = [
            resolve_choice(answer, q.choices, notation) or answer for q, answer in zip(kept, answers, strict=True)
        ]
        others = sum(not resolve_choice(*pair, notation) for pair in chosen)
        notes.append(f"choices: the predictions name them as {notation}; {others:,} do not, and are matched as text")
    if abstained:
        notes.append(f"{path.name} abstains on {format_count(len(abstained), 'question')}, which the figures leave out")
    if missing := len(questions) - len(by_id) - len(abstained):
        fate = "are left out" if options.partial else "count as wrong; --partial leaves them out"
        notes.append(f"{path.name} has no answer to {missing:,} of the {len(questions):,} questions, which {fate}")
    if not kept[0].official and not options.matching:
        notes += _gain_under_vqa(kept, answers)
    counts = {name: count for name, count in (("missing", missing), ("abstained", len(abstained))) if count}
    return MatchedPredictions(kept, answers, confidences if has_confidence else None, notes, counts)


def _gain_under_vqa(questions: list[Question], answers: list[str]) -> list[str]:
    pairs = zip(questions, answers, strict=True)
    gained = sum(score_answer(answer, q._replace(official=True))[0] > score_answer(answer, q)[0] for q, answer in pairs)
    note = f"{format_count(gained, 'prediction')} would score higher under --matching vqa"
    return [f"{note}, which also ignores punctuation, articles and the spelling of numbers"] if gained else []
