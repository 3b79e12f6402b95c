"""Decides when two answers are the same, and scores an answer against the reference answers of a question.

Two spellings are one answer if they have the same canonical answer. There are two ways to make that: the official
normalisation of the VQA challenge (`normalise`), for data in its formats, and a light one for all other data (`fold`).
The official rules are reproduced exactly, quirks included, so that accuracies can be compared with published ones.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from fastvqa.data.question import Question

# With this many references, a question counts as answered by a crowd, and an answer is worth more the more annotators
# gave it. With fewer, one annotator's word is all there is, and any match counts in full.
MIN_CROWD_SIZE = 4

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_COMMA_BETWEEN_DIGITS = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")  # but not a decimal point
_MAX_FULL_STOPS = 32  # the official scorer removes no more than these
_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_ARTICLES = {"a", "an", "the"}
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# Straightens the curly quotes that word processors put in, and deletes invisible characters.
_TYPOGRAPHY = str.maketrans("‘’“”", "''\"\"", "\0\u200b\ufeff")


def _official_replacements() -> dict[str, str]:
    """Return the words that the official scorer replaces: numbers, and contractions that have lost one apostrophe."""
    replacements = {}
    for contraction in _CONTRACTIONS.split():
        for position, character in enumerate(contraction):
            if character == "'":
                replacements[contraction[:position] + contraction[position + 1 :]] = contraction
    for value, word in enumerate(_NUMBER_WORDS):
        replacements[word] = str(value)
    replacements["none"] = "0"
    replacements["somebody'd"] = "somebodyd"  # the official table has this one the wrong way round
    return replacements


_REPLACEMENTS = _official_replacements()


def _clean_whitespace(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalise(answer: str) -> str:
    """Apply the VQA challenge's normalisation of punctuation, case, number words, articles and contractions."""
    original = _clean_whitespace(answer)
    has_thousands_comma = _COMMA_BETWEEN_DIGITS.search(original)
    text = original
    for mark in _PUNCTUATION:
        if mark in original:
            is_beside_space = f"{mark} " in original or f" {mark}" in original
            replacement = "" if is_beside_space or has_thousands_comma else " "
            text = text.replace(mark, replacement)
    text = _FULL_STOP.sub("", text, count=_MAX_FULL_STOPS)
    words = [word for word in text.lower().split() if word not in _ARTICLES]
    return " ".join(_REPLACEMENTS.get(word, word) for word in words)


def normalise_textvqa(answer: str) -> str:
    """Apply TextVQA's normalisation: drop commas and question marks, make `'s` a word, and then `normalise`."""
    return normalise(answer.lower().replace(",", "").replace("?", "").replace("'s", " 's"))


@lru_cache(maxsize=1 << 18)
def fold(answer: str) -> str:
    """Remove differences of letter case, spacing and curly quotes, and no others.

    Unlike `normalise`, this keeps `B+` and `B-` apart, and `None` and `0`.
    """
    single_spaced = " ".join(answer.translate(_TYPOGRAPHY).split())
    return unicodedata.normalize("NFC", single_spaced.casefold())


def _fold_without_outer_punctuation(answer: str) -> str:
    """Fold an answer, and strip the punctuation around it unless that is all it has."""
    folded = fold(answer)
    return folded.strip(f"{_PUNCTUATION}. ") or folded


def canonical_answer(answer: str, official: bool) -> str:
    """Return the form that all spellings of an answer share: by `normalise` if `official`, and otherwise by `fold`."""
    return normalise(answer) if official else fold(answer)


def soft_targets(references: Sequence[str], official: bool, alternatives: bool = False) -> dict[str, float]:
    """Return the training target, from 0 to 1, of each canonical answer among the references, the most frequent first.

    Args:
        references: A question's reference answers, one for each annotator.
        official: Whether the VQA challenge's normalisation applies.
        alternatives: Whether each reference is right in full, however many there are.
    """
    counts = Counter(canonical_answer(answer, official) for answer in references).most_common()
    if alternatives or len(references) < MIN_CROWD_SIZE:
        return {answer: 1.0 for answer, _ in counts}
    # With ten annotators, this is the VQA accuracy that the answer would get.
    return {answer: min(1.0, 0.3 * count) for answer, count in counts}


def vqa_accuracy(
    prediction: str, references: Sequence[str], official: bool, alternatives: bool = False, textvqa: bool = False
) -> tuple[float, bool]:
    """Score one prediction. An empty prediction is always wrong.

    Args:
        prediction: The predicted answer.
        references: The question's reference answers, one for each annotator.
        official: Whether the VQA challenge's normalisation applies.
        alternatives: Whether each reference is right in full, however many there are.
        textvqa: Whether TextVQA's normalisation applies instead.

    Returns:
        The VQA accuracy, from 0 to 1, and whether the prediction is (one of) the most frequent of the references.
    """
    if not prediction.strip():
        return 0.0, False
    is_crowd = len(references) >= MIN_CROWD_SIZE and not alternatives
    canonical = _normalisation(prediction, references, official=official, textvqa=textvqa, is_crowd=is_crowd)
    answers = list(map(canonical, references))
    matches = answers.count(canonical(prediction))
    if matches == 0:
        return 0.0, False
    total = len(answers)
    # The test for half of the references only saves counting them.
    is_most_frequent = alternatives or 2 * matches >= total or matches == max(Counter(answers).values())
    if not is_crowd:
        return 1.0, is_most_frequent
    # Each annotator is left out in turn, and three matches among the others make an answer wholly right.
    score_without_a_match = min(1, (matches - 1) / 3)
    score_without_another = min(1, matches / 3)
    accuracy = (matches * score_without_a_match + (total - matches) * score_without_another) / total
    return accuracy, is_most_frequent


def _normalisation(
    prediction: str, references: Sequence[str], official: bool, textvqa: bool, is_crowd: bool
) -> Callable[[str], str]:
    """Return the function by which `vqa_accuracy` makes the prediction and the references comparable."""
    canonical: Callable[[str], str]
    if textvqa:
        canonical = normalise_textvqa
    elif not official:
        canonical = fold
    elif is_crowd and len({_clean_whitespace(answer) for answer in references}) == 1:
        canonical = _clean_whitespace  # the official scorer asks for the exact string when all annotators agree
    else:
        canonical = normalise
    if not is_crowd and not canonical(prediction):
        # The option "A" is dropped as an article, and would then equal "the", "?" and all else that leaves nothing.
        return _fold_without_outer_punctuation
    return canonical


def score_answer(prediction: str, question: Question) -> tuple[float, bool]:
    """Return the `vqa_accuracy` of a prediction, by the question's own references and rules."""
    return vqa_accuracy(prediction, question.answers, question.official, question.alternatives, question.textvqa)


def is_consensus(prediction: str, question: Question) -> bool:
    """Return whether a prediction is VQA's `multiple_choice_answer`, which is one answer even where annotators tie."""
    if question.consensus is None:
        return False
    return canonical_answer(prediction, question.official) == canonical_answer(question.consensus, question.official)
