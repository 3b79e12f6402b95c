"""Which column of a file holds what."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from fastvqa.ingest.reading import Fields, format_list
from fastvqa.utils.errors import InputError

# What a file says by its shape and not in a column: the key of a record, the picture or the split that it lies under.
KEY, VALUE, PARENT, SECTION = "(key)", "(value)", "(parent)", "(section)"

# The usual names of each role, the likeliest first. A file's name goes before an id, which may not be one.
_ID = "question_id qid qa_id q_id ques_id (key) id index"
_IMAGE = """image_name image image_path image_file image_filename image_file_name img_name img_path img_file img
    file_name filename picture photo images image_id img_id (parent)"""
QUESTION_NAMES = {
    "id": _ID,
    "image": _IMAGE,
    "question": "question question_str question_text questions sent query text",
    "answer": "answers answer direct_answers all_answers valid_answers multiple_choice_answer label correct_choice_idx",
    "choices": "choices options",
    "consensus": "multiple_choice_answer",
    "question_type": "question_type",
    "answer_type": "answer_type",
    "group": "patient patient_id subject_id video_id study_id group_id",
    "split": "split (section) subset set partition mode phrase_type",
}
PLAIN_PREDICTIONS = "prediction pred predicted_answer pred_answer filtered_resps"  # these never hold the references
PREDICTION_NAMES = {
    "id": f"{_ID} doc.question_id doc.id",  # lmms-eval keeps each question's record under `doc`
    "image": _IMAGE,
    "question": "question question_str question_text doc.question",
    "prediction": f"{PLAIN_PREDICTIONS} model_answer response output direct_answer answer text (value)",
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
    return record.get(columns[role][0]) if role in columns else None


def image_table_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Those of the id and of the file's name, in a table like COCO's `images`."""
    present = {_column_key(name): name for name in names}
    identifier = present.get("imageid") or present.get("imgid") or present.get("id")
    return (identifier, present["filename"]) if identifier and "filename" in present else None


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
            missing = [name for name in names if _column_key(name) not in ("", *map(_column_key, columns))]
            if missing and (role == "choices" or missing == list(names)):
                raise InputError(
                    f"--column {role}={missing[0]}: no file has that column; they have {format_list(columns)}"
                )

    def _find(self, names: tuple[str, ...]) -> Columns:
        present: dict[str, list[str]] = {}  # with each of its spellings
        for name in names:
            present.setdefault(_column_key(name), []).append(name)
        columns = {
            role: [name for key in map(_column_key, self._chosen.get(role, ())) for name in present.get(key, ())]
            or [name for key in usual for name in present.get(key, ())]
            for role, usual in self._usual.items()
        }
        if "choices" in columns and "choices" not in self._chosen:
            # A-OKVQA's choices are for a task of their own, beside that of its direct answers.
            is_open = not present.keys().isdisjoint(("directanswers", "difficultdirectanswer"))
            is_open &= not self.is_chosen("answer", "correct_choice_idx")
            columns["choices"] = [] if is_open else columns["choices"][:1] or _choice_columns(present)
        return {role: candidates for role, candidates in columns.items() if candidates}


def _choice_columns(present: dict[str, list[str]]) -> list[str]:
    """A, B, C as in VLMEvalKit, `Choice A` as in PMC-VQA, or `option1`, `option2`."""
    labels = (ascii_lowercase, range(26), range(1, 27))
    series = (map(f"{word}{{}}".format, label) for word in ("choice", "option") for label in labels)
    runs = (list(takewhile(present.__contains__, keys)) for keys in (*series, ascii_lowercase))
    return next(([present[key][0] for key in run] for run in runs if len(run) > 1), [])
