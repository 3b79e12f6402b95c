"""Rewrites the LaTeX in which models give numbers as the plain text in which references do."""

import regex

_OPERAND = r"\{([^{}]{1,30})\}"
_REPLACEMENTS = {
    regex.compile(pattern): replacement
    for pattern, replacement in (
        (r"\$([^$\n]{0,200}[^$\s])\$(?!\d)", r" \1 "),  # a formula, but not the two prices of "$5 and $10"
        (r"\^\{?\\circ\}?", "°"),
        (r"\\pi\b", "π"),
        (rf"\^{_OPERAND}", r"^\1"),
        (rf"\\sqrt{_OPERAND}", r"√\1"),
        (rf"(-?)\\[dt]?frac{_OPERAND}{_OPERAND}", " \\1\\2\N{FRACTION SLASH}\\3 "),  # last, as it may hold the others
    )
}


def without_latex(text: str) -> str:
    r"""Return a text with $x$ as x, \sqrt{2} as √2, and so on for degrees, pi, powers and fractions."""
    if "$" not in text and "\\" not in text and "{" not in text:
        return text
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return text
