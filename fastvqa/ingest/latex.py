"""Rewrites the LaTeX in which models give numbers as the plain text in which references do."""

import regex

_TEXT = regex.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_BRACKET = regex.compile(r"\\[()[\]]")
_OPERAND = r"\{([^{}]{1,30})\}"
_SINGLE_TERM = r"\{(-?[\w.√]{1,30})\}"
_REPLACEMENTS = {
    regex.compile(pattern): replacement
    for pattern, replacement in (
        (r"(?<![A-Za-z\d])\$([^$\n]{0,200}[^$\s])\$(?!\d)", r" \1 "),  # a formula, but not "$5 and $10"
        (r"\^\{?\\circ\}?", "°"),
        (r"\\pi\b", "π"),
        (rf"\^{_OPERAND}", r"^\1"),
        (rf"\\sqrt{_OPERAND}", r"√\1"),
        (r"\bsqrt\(([^()]{1,30})\)", r"√\1"),  # the plain spelling, so that the two agree
        (rf"(-?)\\[dt]?frac{_SINGLE_TERM}{_SINGLE_TERM}", r" \1\2/\3 "),  # last, as it may hold the others
    )
}
_MAY_HOLD_LATEX = regex.compile(r"[$\\{]|sqrt")


def without_wrappers(text: str) -> str:
    r"""Return a text with \(x\), \text{x} and \mathbf{x} as x."""
    return _TEXT.sub(r"\1", _BRACKET.sub("", text))


def without_latex(text: str) -> str:
    r"""Return a text with $x$ as x, \sqrt{2} as √2, and so on for degrees, pi, powers and fractions."""
    if not _MAY_HOLD_LATEX.search(text):
        return text
    text = without_wrappers(text)
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return text
