"""Decides which column of a user's file holds what.

A role is what a column is used for. For each role, the first of its usual names that the file has wins, in any case and
with any spacing. `--column ROLE=NAME` chooses another column, and `--column ROLE=` none. All records of a file must use
the same column for a role.

- `question` is required.
- `answer` is one answer or a list. Columns `answer1`, `answer2`, ... are read as one list if all others have a role.
- `image` is a name, the image itself as bytes or base64, or the id of a row that holds it.
- `id` defaults to the row's number from 0. Ids keep their type, and a table's are numbers if all of them can be.
- `split`: columns such as `subset` and `mode` count only if they hold a name such as `train`.
- `group` names related images, such as one patient's. Empty cells, `none` and `n/a` name no group. A column called
  `group` more often holds the arms of a trial, and so needs `--column group=group`.
- `question_type` defaults to the question's opening words, where they start at least 0.5% and 20 of the training
  questions. `answer_type` serves only to break down the accuracy.
- `consensus` is the one answer that counts towards the vocabulary.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from fastvqa.ingest.reading import Fields, format_list
from fastvqa.utils.errors import InputError

# Columns that the readers add, for what a file says through its structure and not in a field.
KEY = "(key)"  # the key that a record is stored under, as in {"17": {"question": ...}}
VALUE = "(value)"  # a bare value under such a key, as in {"17": "red"}
PARENT = "(parent)"  # the image that a list of questions is stored under
SECTION = "(section)"  # the split that a list of questions is stored under, or the title of its sheet

# The usual column names of each role, the likeliest first.
_ID_NAMES = "question_id qid qa_id q_id ques_id (key) id index"
# A file name goes before an image id, since an id may not be the name of a file.
_IMAGE_NAMES = """image_name image image_path image_file image_filename image_file_name img_name img_path img_file img
    file_name filename picture photo images image_id img_id (parent)"""
QUESTION_NAMES = {
    "id": _ID_NAMES,
    "image": _IMAGE_NAMES,
    "question": "question question_str question_text questions sent query text",
    "answer": "answers answer direct_answers all_answers valid_answers multiple_choice_answer label correct_choice_idx",
    "choices": "choices options",
    "wrong_choices": "",  # the choices other than the answer, as in Visual7W
    "consensus": "multiple_choice_answer",
    "question_type": "question_type",
    "answer_type": "answer_type",
    "group": "patient patient_id subject_id video_id study_id group_id",
    "split": "split (section) subset set partition mode phrase_type",
}
# Unlike `answer`, these names are never used for a model's answers.
REFERENCE_NAMES = "references ground_truth ground_truths gt_answer gt_answers gt gold_answer true_answer correct_answer"
# Where OpenAI's chat completion has its reply: in a line of a batch's output, under `response`, or at the top.
_COMPLETIONS = ("response.body.choices.0", "response.choices.0", "choices.0")
_COMPLETION_REPLIES = " ".join(f"{completion}.message.content" for completion in _COMPLETIONS)
_COMPLETION_LOGPROBS = " ".join(f"{completion}.logprobs.content" for completion in _COMPLETIONS)
# Unlike `answer` or `output`, these names are never used for the reference answers.
UNAMBIGUOUS_PREDICTION_NAMES = (
    f"prediction pred predicted_answer pred_answer filtered_resps predictions {_COMPLETION_REPLIES}"
)
PREDICTION_NAMES = {
    # A batch's output has an `id` of its own beside `custom_id`. lmms-eval keeps each question's record under `doc`.
    "id": f"question_id custom_id {_ID_NAMES.removeprefix('question_id')} doc.question_id doc.id",
    "image": f"{_IMAGE_NAMES} doc.image_id",
    "question": "question question_str question_text doc.question",
    "prediction": f"{UNAMBIGUOUS_PREDICTION_NAMES} model_answer response output direct_answer answer text (value)",
    "confidence": "confidence probability prob",
    "logprob": f"""logprob logprobs log_prob log_probs log_probability token_logprobs logprobs.content
        logprobs.token_logprobs {_COMPLETION_LOGPROBS}""",
    "abstained": "abstained",
    "score": "",  # the user's own grade. A column of that name is as often a confidence, so it must be asked for.
}
COLUMN_ROLES = list(QUESTION_NAMES | PREDICTION_NAMES)

# For each role that a file has, the columns that could take it, the likeliest first. Only the first is read, except
# in the `ROLES_OF_SEVERAL_COLUMNS`. "more_answers" has the columns after the first, if each reference has its own.
Columns = dict[str, list[str]]
ROLES_OF_SEVERAL_COLUMNS = ("choices", "wrong_choices", "more_answers")


@lru_cache(maxsize=1 << 12)
def column_name(name: str) -> str:
    """Return a column's name in snake case: `Question ID`, `question-id` and `questionId` all give `question_id`."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip()
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\s_-]+", "_", name).lower()


def _column_key(name: object) -> str:
    """Return the form in which column names are compared, such as `questionid`."""
    return column_name(str(name)).replace("_", "")


def value_of(role: str, record: Fields, columns: Columns) -> Any:
    """Return a record's value for `role`, or None if it has none."""
    if role not in columns:
        return None
    return record.get(columns[role][0])


def image_table_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the id column and the file name column of a table like COCO's `images`, or None for any other table."""
    present = {_column_key(name): name for name in names}
    id_column = present.get("imageid") or present.get("imgid") or present.get("id")
    if id_column and "filename" in present:
        return id_column, present["filename"]
    return None


class Roles:
    """Assigns roles to the columns of a file.

    Args:
        usual: For each role, its usual column names with spaces between them: `QUESTION_NAMES` or `PREDICTION_NAMES`.
        chosen: For some roles, the column names that the user gave with --column. An empty name turns the role off.

    Attributes:
        for_predictions: Whether the file is read for another system's predictions, and not for questions.
        answer_role: The role of what answers a question in such a file: "prediction" or "answer".
    """

    def __init__(self, usual: Mapping[str, str], chosen: Mapping[str, Sequence[str]]) -> None:
        self.for_predictions = "prediction" in usual
        self.answer_role = "prediction" if self.for_predictions else "answer"
        self._chosen = {role: names for role, names in chosen.items() if role in usual}
        taken = {_column_key(name) for names in self._chosen.values() for name in names}
        self._dotted_names = [name for names in usual.values() for name in names.split() if "." in name]
        self._usual_keys: dict[str, list[str]] = {}
        for role, names in usual.items():
            is_turned_off = "" in self._chosen_keys(role)
            if not is_turned_off:
                self._usual_keys[role] = [key for key in map(_column_key, names.split()) if key not in taken]
        # Every object of a JSON file is looked up, and nearly all of them have the same keys.
        self._cached_columns = lru_cache(maxsize=1 << 10)(self._find_columns)

    def columns(self, names: Iterable[str]) -> Columns:
        """Return, for each role, those of the column `names` that could take it. Do not change the result."""
        return self._cached_columns(tuple(names))

    def is_chosen(self, role: str, name: str) -> bool:
        """Return whether the user gave `--column role=name`."""
        return _column_key(name) in self._chosen_keys(role)

    def names_of_inner_values(self) -> list[str]:
        """Return the names that may lead into a record's objects and lists: the usual dotted ones, and the user's."""
        return [*self._dotted_names, *(name for names in self._chosen.values() for name in names)]

    def check_chosen(self, columns: Collection[str]) -> None:
        """Refuse a --column that names none of `columns`, since a usual name would silently take its place.

        A role may be given several names for the sake of several files, and then one of them is enough. The
        choices need every column that was named.
        """
        present = {"", *map(_column_key, columns)}
        for role, names in self._chosen.items():
            missing = [name for name in names if _column_key(name) not in present]
            if role == "answer":  # a name with commas may list several columns
                missing = [name for name in missing if not present.issuperset(map(_column_key, name.split(",")))]
            if missing and (role in ROLES_OF_SEVERAL_COLUMNS or len(missing) == len(names)):
                raise InputError(
                    f"--column {role}={missing[0]}: no file has that column; they have {format_list(columns)}"
                )

    def _chosen_keys(self, role: str) -> list[str]:
        return [_column_key(name) for name in self._chosen.get(role, ())]

    def _find_columns(self, names: tuple[str, ...]) -> Columns:
        """Do the work of `columns`, without the cache."""
        spellings: dict[str, list[str]] = {}  # by column key
        for name in names:
            spellings.setdefault(_column_key(name), []).append(name)

        def present(keys: Iterable[str]) -> list[str]:
            return [name for key in keys for name in spellings.get(key, ())]

        columns = {role: present(self._chosen_keys(role)) or present(keys) for role, keys in self._usual_keys.items()}
        if "choices" in columns and "choices" not in self._chosen:
            columns["choices"] = self._default_choice_columns(columns["choices"], spellings)
        if "answer" in columns and (several := self._column_for_each_answer(columns, spellings)):
            columns["answer"] = several[:1]
            columns["more_answers"] = several[1:]
        return {role: candidates for role, candidates in columns.items() if candidates}

    def _column_for_each_answer(self, columns: Columns, spellings: dict[str, list[str]]) -> list[str]:
        """Return the columns of `--column answer=a,b,c`, or a series such as `answer1`, `answer2`, or none.

        A series is taken only if every other column has a role. One more might say which of them is right.
        """
        for key in self._chosen_keys("answer"):
            if key not in spellings and all(part in spellings for part in key.split(",")):
                return [spellings[part][0] for part in key.split(",")]
        if columns["answer"]:
            return []
        series = _first_series(["answer"], spellings)
        known = {"", *series, *(name for candidates in columns.values() for name in candidates)}
        return series if all(names[0] in known for names in spellings.values()) else []

    def _default_choice_columns(self, list_columns: list[str], spellings: dict[str, list[str]]) -> list[str]:
        """Return the one column that lists the choices, or else a column for each choice, or none."""
        # A-OKVQA has two tasks. Its choices do not belong with its direct answers, which are the default.
        has_direct_answers = "directanswers" in spellings or "difficultdirectanswer" in spellings
        if has_direct_answers and not self.is_chosen("answer", "correct_choice_idx"):
            return []
        return list_columns[:1] or _first_series(["choice", "option", ""], spellings)


def _first_series(words: list[str], spellings: dict[str, list[str]]) -> list[str]:
    """Return a series of columns such as `Choice A`, `Choice B` or `option1`, `option2`. The word "" gives A, B."""
    all_series = []
    for word in words:
        numberings = (range(26), range(1, 27)) if word else ()
        for labels in (ascii_lowercase, *numberings):
            all_series.append([f"{word}{label}" for label in labels])
    for series in all_series:
        keys = list(takewhile(spellings.__contains__, series))
        if len(keys) > 1:
            return [spellings[key][0] for key in keys]
    return []
