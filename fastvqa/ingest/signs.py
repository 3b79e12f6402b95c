"""Keeps the signs that change an answer, such as those of -5, 1/2 and B+, from being dropped as punctuation.

Each is replaced by a look-alike that VQA's normalisation leaves alone.
"""

import regex

_MINUS = "\N{MINUS SIGN}"
_ALPHANUMERIC = r"[\p{Latin}\p{Greek}\p{Cyrillic}\d]"  # `\w` would also take in scripts that have no spaces
_START = rf"(?<!{_ALPHANUMERIC})"
_AFTER_A_TERM = rf"""{_ALPHANUMERIC}|[)\]%°-]|\d["']|\d[a-z]? """  # a dash here joins, as in COVID-19 or 5 -7
# Patterns and their replacements, in the order in which they apply. Each looks back only a few characters, so
# that a reply of one repeated character takes linear time.
_RULES = {
    r"(-?)\\[dt]?frac\{(\d+)\}\{(\d+)\}": r" \1\2/\3 ",
    r"\b(?:minus|negative) (?=\d)": _MINUS,
    rf"(?<!{_AFTER_A_TERM})[-–](?=[\p{{Sc}}√]?\.?\p{{N}})": f" {_MINUS}",
    r"(?<=(?<![\d/])\d{1,9}) ?/ ?(?=\d++(?!/))": "\N{FRACTION SLASH}",  # but not in a date of three numbers
    # A type or a grade, such as AB+, HER2+ or 5+; but not a sum, nor Ctrl+C.
    rf"(?<={_START}(?:[a-z]{{1,2}}|[a-z]{{0,9}}\d{{1,9}})\+?) ?\+(?! ?\d)": "\N{FULLWIDTH PLUS SIGN} ",
    # The same with a minus; but not X-ray, nor "T- and B-cells".
    rf"(?<={_START}(?:[a-z]|ab|rh|[a-z]{{1,9}}\d{{1,9}}))-(?!{_ALPHANUMERIC}|-| (?:and|or) )": _MINUS,
}
_COMPILED = {regex.compile(pattern, regex.IGNORECASE): replacement for pattern, replacement in _RULES.items()}
_MAY_HOLD_A_SIGN = regex.compile(r"[-–/+\\]|minus|negative", regex.IGNORECASE)


def protect_signs(text: str) -> str:
    """Return a text in which VQA's normalisation cannot turn -5 into 5, 1/2 into 1 2, or B+ into B."""
    if not _MAY_HOLD_A_SIGN.search(text):
        return text
    for pattern, replacement in _COMPILED.items():
        text = pattern.sub(replacement, text)
    return text.strip()
