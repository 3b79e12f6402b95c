"""The `Question`, into which every format of question file is read, and the rules for its text and its words."""

import re
import sys
import unicodedata
from typing import Final, NamedTuple

import regex

MAX_QUESTION_LENGTH = 2000  # characters
MAX_ANSWER_LENGTH = 1000  # characters
MAX_ANSWERS = 100  # of one question
NORMAL_FORM: Final = "NFC"  # of Unicode, in which all text is held

# Scripts that are written without spaces between words.
UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_CHARACTER_CLASSES = {
    "unspaced": UNSPACED_SCRIPTS,
    "combining_mark": r"\p{M}",
    "letter": r"\w",  # which includes digits and combining marks
    "spaced_letter": rf"[\w--{UNSPACED_SCRIPTS}]",
    "symbol": r"\p{S}",
}
# A word is one character of an unspaced script with its marks, the ending 's, a run of other letters, or one symbol.
_WORD_RULE = "{unspaced}{combining_mark}*|'s(?!{letter})|{spaced_letter}+|{symbol}"
_WORD = regex.compile(_WORD_RULE.format(**_CHARACTER_CLASSES), regex.VERSION1)
_ASCII_WORD = re.compile(r"\w+|'s\b|[$+<=>^`|~]", re.ASCII)  # the same rule for ASCII text, and several times faster
_SURROGATE = re.compile("[\ud800-\udfff]")


class Question(NamedTuple):
    """One question about one image, with its reference answers.

    Prepared data stores the fields under these names and, up to format 4, in this order.

    Attributes:
        id: Its identifier in the user's file.
        image: The key of its image in the feature store. It is empty if the file names no image.
        text: The question itself.
        answers: The reference answers, one for each annotator. It is empty in a split that has no answers.
        type: The question type, such as "how many".
        answer_type: The kind of answer, such as "yes/no" or "number", by which results are broken down.
        consensus: The one answer that VQA calls `multiple_choice_answer`, if the file gives it.
        official: Whether answers are compared after the VQA challenge's normalisation.
        named_image: The image's name as the question's own file wrote it, when `image` is a key of the store.
        alternatives: Whether each of `answers` is right in full, however many there are.
        cluster: The name of its group: the related questions that a split keeps together. fastvqa sets it when it
            merges groups, and until then the group is named by `image`. Read it as `Questions.group_names`.
        group: Its subject: the patient, study or video that the user's `group` column or a DICOM file names. Questions
            about one subject are merged into one group, and so are those about copies of one image.
        choices: The answers to choose from, if it is a multiple-choice question.
        textvqa: Whether the normalisation is TextVQA's variant of the official one.
    """

    id: int | str
    image: str
    text: str
    answers: tuple[str, ...] = ()
    type: str = ""
    answer_type: str = ""
    consensus: str | None = None
    official: bool = False
    named_image: str = ""
    alternatives: bool = False
    cluster: str = ""
    group: str = ""
    choices: tuple[str, ...] = ()
    textvqa: bool = False


def normalise_text(text: str) -> str:
    """Return a user's text without surrounding space, and with one encoding for characters that have several."""
    text = text.strip()  # this gives a plain str, whatever the subclass
    return text if text.isascii() else unicodedata.normalize(NORMAL_FORM, text)


def has_half_character(text: str) -> bool:
    """Return whether a text holds a lone surrogate, and so is not valid Unicode."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def words_of(text: str) -> list[str]:
    """Split a text in any script into lower-case words, and drop its punctuation."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(text.casefold().replace("’", "'"))


def gaps_of(text: str) -> list[str]:
    """Return what `words_of` drops before each word of a text, and after the last."""
    return _WORD.split(text.casefold().replace("’", "'"))


def plain_word_pattern() -> str:
    """Return the pattern of `words_of` for the standard library's `re`, with each class spelt out as ranges."""
    all_characters = "".join(map(chr, range(sys.maxunicode + 1)))

    def as_ranges(character_class: str) -> str:
        runs = regex.findall(f"{character_class}+", all_characters, regex.VERSION1)
        ranges = "".join(f"{re.escape(run[0])}-{re.escape(run[-1])}" for run in runs)
        return f"[{ranges}]"

    return _WORD_RULE.format(**{name: as_ranges(pattern) for name, pattern in _CHARACTER_CLASSES.items()})
