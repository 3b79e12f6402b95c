"""Parses a list that Python or NumPy printed into a text cell.

pandas and Hugging Face write a column of lists to CSV in this way, as `['a', 'b']`, `['a' 'b']` or
`array(['a', 'b'], dtype=object)`. No library reads all of these back. NumPy cannot parse its own output, and
`ast.literal_eval` would silently read `['a' 'b']` as `['ab']`. The text is only parsed, and never run.
"""

import ast
import io
import re
import tokenize
import warnings
from itertools import pairwise
from typing import Any

_PARSE_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, tokenize.TokenError)
# The last character of an item, a space, and the first character of another. The letters are those of True, False,
# None, nan, inf and np.
_ITEMS_WITHOUT_COMMA = re.compile(r"""['"\d.})enf]\s+['"\d{nNTF-]""")
_PLAIN_TEXT = r"'[^'\\\x00-\x1f\ud800-\udfff]*'"  # a text that is printed as it is, with no escape
_LIST_OF_PLAIN_TEXTS = re.compile(rf"\[{_PLAIN_TEXT}(?:(?:, | |\n ){_PLAIN_TEXT})*\]")
_NO_COMMA_AFTER = "[({,:=.-"
_NO_COMMA_BEFORE = "])},:=.("


def parse_printed_list(text: str) -> Any:
    """Return the value that was printed as `text`, or None if it cannot be parsed.

    A number with a fraction is returned as its text, so that 1.50 does not become 1.5. NaN is returned as None.
    """
    if _LIST_OF_PLAIN_TEXTS.fullmatch(text):  # the usual case, kept quick
        return text.split("'")[1::2]
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
            source = _insert_commas(text)
            return _value_of_node(ast.parse(source, mode="eval").body, source)
    except _PARSE_ERRORS:
        return None


def _insert_commas(text: str) -> str:
    """Return `text` with the commas that NumPy leaves out between items."""
    if not _ITEMS_WITHOUT_COMMA.search(text):
        return text
    all_tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    tokens = [token.string for token in all_tokens if token.string.strip()]
    pieces = []
    for previous, token in pairwise(["[", *tokens]):
        if previous not in _NO_COMMA_AFTER and token not in _NO_COMMA_BEFORE:
            pieces.append(",")
        pieces.append(token)
    return "".join(pieces)


def _value_of_node(node: ast.expr, source: str) -> Any:
    """Return the value of a literal, where `array(x)` and `np.str_(x)` stand for `x`."""
    match node:
        case ast.List(items):
            return [_value_of_node(item, source) for item in items]
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [wrapped]):
            return _value_of_node(wrapped, source)
        case ast.Name("nan"):
            return None
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return "-inf"
        case ast.Constant(float()):
            return str(ast.get_source_segment(source, node)).removesuffix(".")  # NumPy prints 2.0 as "2."
    return ast.literal_eval(node)
