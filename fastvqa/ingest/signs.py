"""Keeps the signs that change an answer, such as those of -5, 1/2, <3 and B+, from being dropped as punctuation.

Each is replaced by a look-alike that VQA's normalisation leaves alone. A fraction becomes one word, and a currency or
a degree a word of its own.
"""

import regex

from fastvqa.ingest.latex import without_latex

_MINUS = "\N{MINUS SIGN}"
_PLUS = "\N{FULLWIDTH PLUS SIGN}"
_SLASH = "\N{FRACTION SLASH}"
_DASHES = "[-\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{EN DASH}]"
_ALPHANUMERIC = r"[\p{Latin}\p{Greek}\p{Cyrillic}\d]"  # `\w` would also take in scripts that have no spaces
_START = rf"(?<!{_ALPHANUMERIC})"
_AFTER_A_TERM = rf"""{_ALPHANUMERIC}|[)\]%°-]|\d["']|\d[a-z]? """  # a dash here joins, as in COVID-19 or 2x -7
_NUMBERED_NAME = r"[a-z]{1,9}\d{1,9}"  # such as HER2
_SHORT_NAME = rf"{_START}(?:[a-z]{{1,2}}|{_NUMBERED_NAME})"  # such as B, Rh or HER2
_NUMBER_AHEAD = r"(?=[√π∞]|\.?\p{N})"

# Each pattern looks back only a bounded way, so that a reply of one repeated character takes linear time.
_MINUS_BEFORE_CURRENCY = rf"(?<!{_AFTER_A_TERM})(?:{_DASHES}|{_MINUS})(\p{{Sc}}){_NUMBER_AHEAD}"  # as in -$5
_TEST_NAME = rf"{_START}(?:{_NUMBERED_NAME}(?: is)?|(?-i:[A-Z]{{2,5}}))"  # of a medical test, such as HER2 or HIV
_NOT_A_TEST_RESULT = rf"(?<!{_TEST_NAME}[- ])"  # "HER2 negative 3 cm mass" has no minus
_SPELT_NUMBER = r"(?:one|two|three|four|five|six|seven|eight|nine|ten)\b"
# As in "minus 5", "negative 5" and their Chinese, but not the subtraction "10 minus 3".
_MINUS_IN_WORDS = rf"(?<!\d )\bminus (?=\d|{_SPELT_NUMBER})|(?:\b{_NOT_A_TEST_RESULT}negative |负 ?|零 *下 ?)(?=\d)"
_MINUS_BEFORE_NUMBER = rf"(?<!{_AFTER_A_TERM}){_DASHES}{_NUMBER_AHEAD}"
_MINUS_BEFORE_VARIABLE = rf"(?<== ?){_DASHES}(?=[a-z])"  # as in y = -x
_SLASH_OF_FRACTION = r"(?<=(?<![\d/])\d{1,9}|π) ?/ ?(?=\d++(?!/))"  # but not in a date of three numbers
_GAP_IN_MIXED_NUMBER = rf"(?<={_START}\d{{1,3}})(?: {{1,2}}|-)(?=\d{{1,3}}{_SLASH}\d)"  # as in 2 1/2
_PLUS_IN_SUM = rf"(?<=\d[a-z]|{_START}(?:[a-z]|\d{{1,9}}))(?:\+| \+ )(?=\d)"  # as in 2x + 3 or x+3
_PLUS_IN_UNEVEN_SUM = rf"(?<={_START}\d{{1,9}})(?:\+ | \+)(?=\d)"  # as in 2+ 3, but not "B+ 2 times"
_PLUS_AFTER_NAME = rf"(?<={_SHORT_NAME}) ?\+(?! ?\d)"  # as in CD4+T or B +
_PLUS_ENDING_WORD = rf"(?<={_ALPHANUMERIC}\+?)\+(?!{_ALPHANUMERIC})"  # as in Gram+ or 5+
_PLUS_ENDING_CLAUSE = rf"(?<={_ALPHANUMERIC}) \+(?=[.,;:!?)\n]|$)"  # as in HIV +
# A dash after yes or no only starts an explanation, and that of "T- and B-cells" stands for a word.
_MINUS_ENDING_WORD = rf"(?<={_ALPHANUMERIC})(?<!\b(?:yes|no))-(?!{_ALPHANUMERIC}|-| (?:and|or) \w+-\w)"
_BEFORE_BOUND = rf" *(?={_MINUS}?\.?\d)"  # the spaces between < or > and a number
_NOT_ARROW_OR_TAG = r"(?<![-=]|<[/a-z][^<>\n]{0,200})"  # the > of -> or of <b> is no sign
_CURRENCY_OR_DEGREE = r" ?([\p{Sc}°]) ?"

_REPLACEMENTS = {
    regex.compile(pattern, regex.IGNORECASE): replacement
    for pattern, replacement in (
        (_MINUS_BEFORE_CURRENCY, rf"\1{_MINUS}"),
        (_MINUS_IN_WORDS, f" {_MINUS}"),
        (f"{_MINUS_BEFORE_NUMBER}|{_MINUS_BEFORE_VARIABLE}", f" {_MINUS}"),
        (_SLASH_OF_FRACTION, _SLASH),
        (_GAP_IN_MIXED_NUMBER, "\N{INVISIBLE PLUS}"),
        (f"{_PLUS_IN_SUM}|{_PLUS_IN_UNEVEN_SUM}", f" {_PLUS} "),
        (f"{_PLUS_AFTER_NAME}|{_PLUS_ENDING_WORD}|{_PLUS_ENDING_CLAUSE}", f"{_PLUS} "),
        (_MINUS_ENDING_WORD, _MINUS),
        (f"(?:<=|≤){_BEFORE_BOUND}", " ≤"),
        (f"(?:>=|≥){_BEFORE_BOUND}", " ≥"),
        (f"<{_BEFORE_BOUND}", " \N{FULLWIDTH LESS-THAN SIGN}"),
        (f"{_NOT_ARROW_OR_TAG}>{_BEFORE_BOUND}", " \N{FULLWIDTH GREATER-THAN SIGN}"),
        (_CURRENCY_OR_DEGREE, r" \1 "),
    )
}
_MAY_HOLD_A_SIGN = regex.compile(rf"{_DASHES}|[/{_SLASH}+<>≤≥°负零\p{{Sc}}]|minus|negative", regex.IGNORECASE)
_DOUBTFUL_DASH = regex.compile(rf"(?<={_ALPHANUMERIC})(?<!{_SHORT_NAME})-(?= )", regex.IGNORECASE)


def protect_signs(text: str) -> str:
    """Return a text in which VQA's normalisation cannot turn -5 into 5, 1/2 into 1 2, or B+ into B.

    Apply it only once: the result of a second pass may differ.
    """
    text = without_latex(text)
    if not _MAY_HOLD_A_SIGN.search(text):
        return text
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return text.strip()


def dash_readings(reply: str) -> set[str]:
    """Return a reply as it stands, and also without the dashes that may be either a sign or a pause.

    Only the reference can tell the sign of "Gram- bacteria" from the pause of "an MRI- T2, to be exact".
    """
    if "- " not in reply:
        return {reply}
    return {reply, _DOUBTFUL_DASH.sub("", reply)}
