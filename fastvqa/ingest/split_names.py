"""The names of splits, as people write them in cells and in the names of files."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

from fastvqa.utils.errors import InputError

T = TypeVar("T")
_WORD = r"(train|val|dev|eval|test[-_ ]?dev|test)(?:ing|idation|idate|id|uation)?(?:[-_ ]?(?:set|split|data|df))?"
_USUAL = {"dev": "val", "testdev": "test_dev"}


def _usual(word: str) -> str:
    word = re.sub("[-_ ]", "", word)
    return _USUAL.get(word, word)


@lru_cache(maxsize=1 << 10)
def normalise_split_name(text: str) -> str:
    """`Train.`, `training set` and `ｔｒａｉｎ` are all `train`. Other names keep their letters and digits."""
    name = "_".join(re.findall(r"[\w-]+", unicodedata.normalize("NFKC", text).casefold())).strip("_-")
    match = re.fullmatch(_WORD, name)
    return _usual(match[1]) if match else name


def standard_split(text: str) -> str | None:
    name = normalise_split_name(text)
    return name if name in ("train", "val", "eval", "test", "test_dev") else None


def split_in_file_name(file_name: str) -> str | None:
    """The split that a file's name plainly gives: `valdf.csv` has one, `trainval.csv` and `train_test.csv` none."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", file_name)).casefold()
    names = {_usual(word) for word in re.findall(rf"(?<![a-z]){_WORD}(?![a-z])", spaced)}
    if len(names) > 1:
        names.discard("eval")  # as in vqa_eval_test.json
    return names.pop() if len(names) == 1 else None


def check_split_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise InputError(f"a split's name must be up to 40 letters from a to z, digits, - and _, got {name[:60]!r}")


def in_split_order(splits: Mapping[str, T]) -> dict[str, T]:
    return {name: splits[name] for name in sorted(splits, key=lambda name: (name != "train", name != "val", name))}
