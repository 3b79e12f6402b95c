"""Turns the value of an Excel cell into the text that the sheet shows.

Excel stores "50%" as the number 0.5 with the format `0%`, and "007" as 7 with the format `000`. The user means the
text, and openpyxl returns only the value and the format. Unlike Excel, this module never rounds a value, and it always
writes a date as 2026-03-01.
"""

import datetime
import re
from typing import Any

# What may stand before or after the digits of a number format: "quoted text", a \escaped character, padding such as
# _) or *-, a [colour] or [$currency], or any character that is not a placeholder for a digit.
_LITERALS = r"""(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\_*\[])*+"""
_NUMBER_FORMAT = re.compile(
    rf"(?P<prefix>{_LITERALS})"
    r"(?P<whole>[#,]*0*(?:,0+)?)"  # each 0 is a digit that is always shown, and a comma groups the thousands
    r"(?:\.(?P<decimals>0*)#*)?"
    r"(?P<exponent>E\+00)?"
    rf"(?P<suffix>{_LITERALS})"
)
_QUOTED_OR_ESCAPED = re.compile(r'"[^"]*"|\\.')
# The three groups are the parts that are shown: quoted text, an escaped character, and a currency symbol.
_MARKUP = re.compile(r""""([^"]*)"|\\(.)|[_*].|\[\$([^-\]]*)[^\]]*\]|\[[^\]]*\]""")


def cell_text(cell: Any) -> str:
    """Return the text of an openpyxl cell. An empty cell, or an error such as #N/A, gives the empty text."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    number_format = cell.number_format or ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return _number_text(value, number_format)
    if isinstance(value, datetime.datetime):
        return _date_text(value, number_format.lower())
    if isinstance(value, datetime.time | datetime.timedelta):
        return _time_text(value, number_format.lower())
    return unescape(str(value))


def _date_text(value: datetime.datetime, number_format: str) -> str:
    """Return the date, followed by the time unless that is midnight. The format is in lower case."""
    if value.time() == datetime.time():
        return str(value.date())
    if "h" not in number_format:  # the sheet hides the time
        number_format = "hh"
    return f"{value.date()} {_time_text(value.time(), number_format)}"


def _time_text(value: datetime.time | datetime.timedelta, number_format: str) -> str:
    """Return a time or a duration, as in 10:30, 09:05:07, 1:30 PM or 26:00. The format is in lower case."""
    if isinstance(value, datetime.time):
        value = datetime.timedelta(hours=value.hour, minutes=value.minute, seconds=value.second)
    total_minutes = round(value.total_seconds()) // 60
    seconds = value.seconds % 60
    if "h" not in number_format:
        minute_digits = 2 if "mm" in number_format else 1
        return f"{total_minutes:0{minute_digits}}:{seconds:02}"

    hours, minutes = divmod(total_minutes, 60)
    half_of_day = ""
    if "am/pm" in number_format:
        half_of_day = " AM" if hours < 12 else " PM"
        hours = (hours - 1) % 12 + 1
    hour_digits = 2 if "hh" in number_format else 1
    text = f"{hours:0{hour_digits}}:{minutes:02}"
    if "s" in number_format or seconds:
        text += f":{seconds:02}"
    return text + half_of_day


def _number_text(value: float, number_format: str) -> str:
    """Return a number as in 007, 1.50, 50%, $1,250.50 or 3 cm. Under an unknown format it is written plainly."""
    sections = number_format.split(";")  # a second section is for negative numbers
    uses_negative_section = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[1] if uses_negative_section else sections[0])
    if not match or not match["whole"]:
        if isinstance(value, int):
            return str(value)
        return f"{value:.15g}"  # Excel keeps 15 significant digits

    magnitude = abs(value)
    if "%" in _QUOTED_OR_ESCAPED.sub("", match["suffix"]):
        magnitude *= 100
    prefix = _shown_text(match["prefix"])
    suffix = _shown_text(match["suffix"])
    text = prefix + _digits(magnitude, match) + suffix
    # A section that marks negative numbers by colour alone would lose the sign.
    shows_sign = uses_negative_section and re.search("[-−(]", prefix + suffix)
    if value < 0 and not shows_sign:
        return "-" + text
    return text


def _digits(magnitude: float, number_format: re.Match[str]) -> str:
    """Return the digits of a number that is not negative: those that the format asks for, or more if it would round."""
    magnitude = float(f"{magnitude:.15g}")
    grouping = "," if "," in number_format["whole"] else ""
    notation = "E" if number_format["exponent"] else "f"
    decimals = len(number_format["decimals"] or "")
    width = number_format["whole"].count("0")
    if decimals:
        width += len(".") + decimals
    digits = f"{magnitude:0{width}{grouping}.{decimals}{notation}}"
    if float(digits.replace(",", "")) != magnitude:
        return f"{magnitude:{grouping}.15g}"
    return digits


def _shown_text(literals: str) -> str:
    """Return the text that part of a format shows, without its quotes, padding and colours."""
    return _MARKUP.sub(r"\1\2\3", literals)
