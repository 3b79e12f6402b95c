"""Keeps the signs that change an answer, such as those of -5, 1/2 and B+, from being dropped as punctuation.

Each is replaced by a look-alike that VQA's normalisation leaves alone.
"""

import regex

_MINUS = "\N{MINUS SIGN}"
_ALPHANUMERIC = r"[\p{Latin}\p{Greek}\p{Cyrillic}\d]"  # `\w` would also take in scripts that have no spaces
_START = rf"(?<!{_ALPHANUMERIC})"
_AFTER_A_TERM = rf"""{_ALPHANUMERIC}|[)\]%°-]|\d["']|\d[a-z]? """  # a dash here joins, as in COVID-19 or 5 -7

# Each pattern looks back only a few characters, so that a reply of one repeated character takes linear time.
_LATEX_FRACTION = r"(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}"
_MINUS_IN_WORDS = r"\b(?:minus|negative) (?=\d)"
_MINUS_BEFORE_NUMBER = rf"(?<!{_AFTER_A_TERM})[-–](?=[\p{{Sc}}√]?\.?\p{{N}})"
_SLASH_OF_FRACTION = r"(?<=(?<![\d/])\d{1,9}) ?/ ?(?=\d++(?!/))"  # but not in a date of three numbers
# As in AB+, HER2+ or 5+; but not in a sum, nor in Ctrl+C.
_PLUS_AFTER_GRADE = rf"(?<={_START}(?:[a-z]{{1,2}}|[a-z]{{0,9}}\d{{1,9}})\+?) ?\+(?! ?\d)"
# As in AB- or HER2-; but not in X-ray, nor in "T- and B-cells".
_MINUS_AFTER_GRADE = rf"(?<={_START}(?:[a-z]|ab|rh|[a-z]{{1,9}}\d{{1,9}}))-(?!{_ALPHANUMERIC}|-| (?:and|or) )"

_REPLACEMENTS = {
    regex.compile(pattern, regex.IGNORECASE): replacement
    for pattern, replacement in (
        (_LATEX_FRACTION, r" \1\2/\3 "),  # first, since later patterns protect the minus and the slash that it writes
        (_MINUS_IN_WORDS, _MINUS),
        (_MINUS_BEFORE_NUMBER, f" {_MINUS}"),
        (_SLASH_OF_FRACTION, "\N{FRACTION SLASH}"),
        (_PLUS_AFTER_GRADE, "\N{FULLWIDTH PLUS SIGN} "),
        (_MINUS_AFTER_GRADE, _MINUS),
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
