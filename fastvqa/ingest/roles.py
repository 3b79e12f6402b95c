"""Which column of a file holds what."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from fastvqa.ingest.reading import Fields, listed
from fastvqa.utils.errors import InputError

# What a file says by its shape and not in a column: the key of a record, the picture or the split that it lies under.
KEY, PARENT, SECTION = "(key)", "(parent)", "(section)"

# The usual names of each role, the likeliest first. A file's name goes before an id, which may not be one.
_ID = "question_id qid qa_id q_id ques_id (key) id"
_IMAGE = """image_name image image_path image_file image_filename image_file_name img_name img_path img_file img
    file_name filename picture photo images image_id img_id (parent)"""
QUESTION_NAMES = {
    "id": _ID,
    "image": _IMAGE,
    "question": "question question_str question_text questions sent query text",
    "answer": "answers answer direct_answers all_answers valid_answers multiple_choice_answer label",
    "consensus": "multiple_choice_answer",
    "question_type": "question_type",
    "answer_type": "answer_type",
    "group": "patient patient_id subject_id video_id study_id group_id",
    "split": "split (section) subset set partition mode phrase_type",
}
PREDICTION_NAMES = {
    "id": _ID,
    "image": _IMAGE,
    # Beside a prediction, a column named `answer` holds the reference.
    "prediction": "prediction pred predicted_answer pred_answer model_answer response output direct_answer answer text",
    "confidence": "confidence probability prob",
    "logprob": "logprob logprobs log_prob log_probs log_probability token_logprobs",
    "abstained": "abstained",
}
COLUMN_ROLES = list(QUESTION_NAMES | PREDICTION_NAMES)

Columns = dict[str, list[str]]  # for each role that a record has, the columns that could take it, the likeliest first


@lru_cache(maxsize=1 << 12)
def column_name(name: str) -> str:
    """`Question ID`, `question-id` and `questionId` are all `question_id`."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip()
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()


def _column_key(name: object) -> str:
    return column_name(str(name)).replace("_", "")


def value_of(role: str, record: Fields, columns: Columns) -> Any:
    return record[columns[role][0]] if role in columns else None


class Roles:
    """One table of names, under the user's `--column` choices."""

    def __init__(self, usual: Mapping[str, str], chosen: Mapping[str, Sequence[str]]) -> None:
        self._chosen = {role: names for role, names in chosen.items() if role in usual}
        taken = {_column_key(name) for names in self._chosen.values() for name in names}
        self._usual = {
            role: [name for name in map(_column_key, names.split()) if name not in taken]
            for role, names in usual.items()
            if all(map(_column_key, self._chosen.get(role, ())))  # ROLE= gives the role to no column
        }
        self.answer = "answer" if "answer" in usual else "prediction"  # the role of what answers a question
        self._columns = lru_cache(maxsize=1 << 10)(self._find)

    def columns(self, names: Iterable[str]) -> Columns:
        return self._columns(tuple(names))

    def is_chosen(self, role: str, name: str) -> bool:
        return _column_key(name) in map(_column_key, self._chosen.get(role, ()))

    def check_chosen(self, columns: Collection[str]) -> None:
        """A `--column` that no file has is a slip, and the usual names must not stand in for it."""
        for role, names in self._chosen.items():
            if any(map(_column_key, names)) and not any(self.is_chosen(role, column) for column in columns):
                raise InputError(f"--column {role}={names[0]}: no file has that column; they have {listed(columns)}")

    def _find(self, names: tuple[str, ...]) -> Columns:
        present = {_column_key(name): name for name in names}
        columns = {
            role: [present[name] for name in map(_column_key, self._chosen.get(role, ())) if name in present]
            or [present[name] for name in usual if name in present]
            for role, usual in self._usual.items()
        }
        return {role: candidates for role, candidates in columns.items() if candidates}
