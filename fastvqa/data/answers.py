"""When two answers are the same, and what an answer is worth."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from fastvqa.data.question import Question

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_DIGIT_COMMA = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
_CONTRACTED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# The official scorer puts back one lost apostrophe. It has "somebody'd" the wrong way round, and so must we.
_SPELLING = {
    **{word[:at] + word[at + 1 :]: word for word in _CONTRACTED.split() for at, c in enumerate(word) if c == "'"},
    **{word: str(value) for value, word in enumerate(_NUMBERS)},
    "none": "0",
    "somebody'd": "somebodyd",
}
# What word processors put in, and what cannot be seen.
_TYPOGRAPHY = str.maketrans("‘’“”", "''\"\"", "\0\u200b\ufeff")
# With fewer references than this, one annotator's word is all there is, and any match counts in full.
MIN_CROWD_SIZE = 4


def _tidy(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalise(answer: str) -> str:
    """The VQA challenge's normalisation of punctuation, case, number words, articles and contractions."""
    original = text = _tidy(answer)
    thousands = _DIGIT_COMMA.search(original)
    for mark in _MARKS:
        if mark in original:
            beside_space = f"{mark} " in original or f" {mark}" in original
            text = text.replace(mark, "" if beside_space or thousands else " ")
    text = _FULL_STOP.sub("", text, count=32)  # the official scorer stops there too
    return " ".join(_SPELLING.get(word, word) for word in text.lower().split() if word not in _ARTICLES)


def normalise_textvqa(answer: str) -> str:
    """TextVQA's scorer first drops commas and question marks, and sets 's apart."""
    return normalise(answer.lower().replace(",", "").replace("?", "").replace("'s", " 's"))


@lru_cache(maxsize=1 << 18)
def fold(answer: str) -> str:
    """Ignores letter case, spacing and curly quotes alone, so that `B+` and `B-`, or `None` and `0`, stay apart."""
    return unicodedata.normalize("NFC", " ".join(answer.translate(_TYPOGRAPHY).split()).casefold())


def _bare(answer: str) -> str:
    return fold(answer).strip(f"{_MARKS}. ") or fold(answer)


def canonical_answer(answer: str, official: bool) -> str:
    """What two spellings of one answer have in common."""
    return normalise(answer) if official else fold(answer)


def soft_targets(references: Sequence[str], official: bool, alternatives: bool = False) -> dict[str, float]:
    """The training score of each distinct reference by its identity, the most frequent first."""
    counts = Counter(canonical_answer(answer, official) for answer in references)
    few = alternatives or len(references) < MIN_CROWD_SIZE
    return {answer: 1.0 if few else min(1.0, 0.3 * count) for answer, count in counts.most_common()}


def vqa_accuracy(
    prediction: str, references: Sequence[str], official: bool, alternatives: bool = False, textvqa: bool = False
) -> tuple[float, bool]:
    """The VQA accuracy of one prediction, and whether it is a most frequent reference. An empty one is wrong."""
    is_crowd = len(references) >= MIN_CROWD_SIZE and not alternatives
    same: Callable[[str], str] = normalise_textvqa if textvqa else normalise if official else fold
    if official and is_crowd and not textvqa and len({_tidy(answer) for answer in references}) == 1:
        same = _tidy  # the official scorer asks for the exact string when all annotators agree
    if not is_crowd and not same(prediction):  # the option A is an article, but it is neither `the` nor `?`
        same = _bare
    identities = list(map(same, references))
    total, matches = len(identities), identities.count(same(prediction)) if prediction.strip() else 0
    if matches == 0:
        return 0.0, False
    most_frequent = alternatives or 2 * matches >= total or matches == max(Counter(identities).values())
    if not is_crowd:
        return 1.0, most_frequent
    # Each annotator is left out in turn, and three of the others make an answer wholly right.
    accuracy = matches * min(1, (matches - 1) / 3) + (total - matches) * min(1, matches / 3)
    return accuracy / total, most_frequent


def score_answer(prediction: str, question: Question) -> tuple[float, bool]:
    """`vqa_accuracy` under the question's own rule."""
    return vqa_accuracy(prediction, question.answers, question.official, question.alternatives, question.textvqa)


def is_consensus(prediction: str, question: Question) -> bool:
    """Whether it is VQA's `multiple_choice_answer`, which is one answer even where annotators tie."""
    same: Callable[[str], str] = normalise if question.official else fold
    return question.consensus is not None and same(prediction) == same(question.consensus)
