"""Keeps the signs that change an answer, such as those of -5, 1/2 and B+, from being dropped as punctuation.

Each is replaced by a look-alike that VQA's normalisation leaves alone.
"""

import regex

_MINUS = "\N{MINUS SIGN}"
_PLUS = "\N{FULLWIDTH PLUS SIGN}"
_ALPHANUMERIC = r"[\p{Latin}\p{Greek}\p{Cyrillic}\d]"  # `\w` would also take in scripts that have no spaces
_START = rf"(?<!{_ALPHANUMERIC})"
_AFTER_A_TERM = rf"""{_ALPHANUMERIC}|[)\]%°-]|\d["']|\d[a-z]? """  # a dash here joins, as in COVID-19 or 5 -7
_SHORT_NAME = rf"{_START}(?:[a-z]{{1,2}}|[a-z]{{1,9}}\d{{1,9}}|(?-i:[A-Z]{{3,4}}))"  # such as Rh, HER2 or HIV
_END_OF_CLAUSE = r"[.,;:!?)\n]|$"

# Each pattern looks back only a few characters, so that a reply of one repeated character takes linear time.
_LATEX_FRACTION = r"(-?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}"
# After "negative", a number must end the text: "HER2 negative 3 cm mass" has no minus.
_MINUS_IN_WORDS = r"\bminus (?=\d)|\bnegative (?=[\d./]{1,20}$)"
_MINUS_BEFORE_NUMBER = rf"(?<!{_AFTER_A_TERM})[-–](?=[\p{{Sc}}√]?\.?\p{{N}})"
_SLASH_OF_FRACTION = r"(?<=(?<![\d/])\d{1,9}) ?/ ?(?=\d++(?!/))"  # but not in a date of three numbers
_PLUS_AFTER_NAME = rf"(?<={_SHORT_NAME}) ?\+(?! ?\d)"  # as in CD4+T or B +
_NOT_IN_A_SUM = rf"(?!(?<={_START}\d{{1,9}}\+) \d)"
_PLUS_ENDING_WORD = rf"(?<={_ALPHANUMERIC}\+?)\+(?!{_ALPHANUMERIC}){_NOT_IN_A_SUM}"  # as in Gram+ or 5+
_DASH = r"(?<!\b(?:yes|no))-"  # after those two, it only starts an explanation
_MINUS_AFTER_NAME = rf"(?<={_SHORT_NAME}){_DASH}(?!{_ALPHANUMERIC}|-| (?:and|or) \w+-\w)"  # not in "T- and B-cells"
_MINUS_ENDING_CLAUSE = rf"(?<={_ALPHANUMERIC}){_DASH}(?={_END_OF_CLAUSE})"

_REPLACEMENTS = {
    regex.compile(pattern, regex.IGNORECASE): replacement
    for pattern, replacement in (
        (_LATEX_FRACTION, r" \1\2/\3 "),  # first, since later patterns protect the minus and the slash that it writes
        (_MINUS_IN_WORDS, _MINUS),
        (_MINUS_BEFORE_NUMBER, f" {_MINUS}"),
        (_SLASH_OF_FRACTION, "\N{FRACTION SLASH}"),
        (f"{_PLUS_AFTER_NAME}|{_PLUS_ENDING_WORD}", f"{_PLUS} "),
        (f"{_MINUS_AFTER_NAME}|{_MINUS_ENDING_CLAUSE}", _MINUS),
    )
}
_MAY_HOLD_A_SIGN = regex.compile(r"[-–/+\\]|minus|negative", regex.IGNORECASE)


def protect_signs(text: str) -> str:
    """Return a text in which VQA's normalisation cannot turn -5 into 5, 1/2 into 1 2, or B+ into B."""
    if not _MAY_HOLD_A_SIGN.search(text):
        return text
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return text.strip()
