"""Recognises the names of splits, as people write them in cells and in file names.

The standard splits are train, val, eval, test and test_dev. `dev` is another spelling of val. `eval` stays a name of
its own here, because it means val in some data sets and test in others.
"""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

from fastvqa.utils.errors import InputError

T = TypeVar("T")
_STANDARD_SPLITS = ("train", "val", "eval", "test", "test_dev")
_SPLIT_WORD = (
    r"(train|val|dev|eval|test[-_ ]?dev|test)"  # the stem
    r"(?:ing|idation|idate|id|uation)?"  # as in training, validation, valid and evaluation
    r"(?:[-_ ]?(?:set|split|data|df))?"  # as in trainset and val_df
)
_SPLIT_OF_STEM = {"dev": "val", "testdev": "test_dev"}


def _split_of_stem(stem: str) -> str:
    """Return the standard split for a stem that `_SPLIT_WORD` matched."""
    stem = re.sub("[-_ ]", "", stem)
    return _SPLIT_OF_STEM.get(stem, stem)


@lru_cache(maxsize=1 << 10)
def normalise_split_name(text: str) -> str:
    """Return the name of the split that a user's text stands for.

    `Train.`, `training set` and `ｔｒａｉｎ` all become `train`. Any other name keeps its words, in lower case and
    joined by underscores.
    """
    words = re.findall(r"[\w-]+", unicodedata.normalize("NFKC", text).casefold())
    name = "_".join(words).strip("_-")
    if match := re.fullmatch(_SPLIT_WORD, name):
        return _split_of_stem(match[1])
    return name


def standard_split(text: str) -> str | None:
    """Return the standard split that the whole of `text` names, or None if it names none."""
    name = normalise_split_name(text)
    return name if name in _STANDARD_SPLITS else None


def split_in_file_name(file_name: str) -> str | None:
    """Return the one standard split that a file's name mentions, or None.

    `valdf.csv` gives val. `trainval.csv` and `train_test.csv` give None.
    """
    name = unicodedata.normalize("NFKC", file_name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()  # vqaTrain has two words
    stems = re.findall(rf"(?<![a-z]){_SPLIT_WORD}(?![a-z])", name)
    splits = {_split_of_stem(stem) for stem in stems}
    if len(splits) > 1:
        splits.discard("eval")  # in vqa_eval_test.json it is an ordinary word
    return splits.pop() if len(splits) == 1 else None


def check_split_name(name: str, where: str) -> None:
    """Refuse a split's name that could not safely be part of a file name. `where` is the row or flag that gave it."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise InputError(
            f"{where}: a split's name must be up to 40 letters from a to z, digits, - and _, got {name[:60]!r}"
        )


def in_split_order(splits: Mapping[str, T]) -> dict[str, T]:
    """Return `splits` with train first, then val, then the others in alphabetical order."""
    leading = [name for name in ("train", "val") if name in splits]
    others = sorted(name for name in splits if name not in leading)
    return {name: splits[name] for name in leading + others}
