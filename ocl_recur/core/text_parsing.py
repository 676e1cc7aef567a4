"""Parsing of single text values, from file cells or Python strings.

The patterns are valid for both `re` and RE2, which Arrow uses. Formats that must be inferred from an entire column,
such as a decimal comma or the order of day and month, are handled in `streams.files`.
"""

import re
from contextlib import suppress
from datetime import datetime, time

MISSING_MARKERS = frozenset({"", "?", "NaN", "nan", "NaT", "NULL", "null", "N/A", "n/a", "#N/A", "<NA>", "\\N"})
"""Strings that denote a missing value in any column. `NA`, `None` and `-` are excluded: they are often categories."""
NUMERIC_MISSING_MARKERS = MISSING_MARKERS | {
    spelling
    for marker in (
        *("na", "n.a.", "n.a", "n/a", "n/d", "n.d.", "k.a.", "nan", "-nan", "null", "(null)", "none", "nil", "missing"),
        *("unknown", "undefined", "(blank)", ".", "..", "...", "-", "--", "---", "–", "—", "#na", "#n/a n/a", "#nv"),
        *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    )
    for spelling in (marker, marker.upper(), marker.title())
}
"""Strings that denote a missing value in a column of numbers, dates, times of day or booleans."""

NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
TIME_OF_DAY_PATTERN = r"(?i)^(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?(?:([ap])\.?m\.?)?$"
ISO_DATE_PATTERN = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
UNIX_SECONDS_RANGE = (1e8, 1e10)  # years 1973 to 2286; the unit of numbers outside this range is unknown

_match_number, _match_time_of_day, _match_iso_date = (
    re.compile(pattern, re.ASCII).match for pattern in (NUMBER_PATTERN, TIME_OF_DAY_PATTERN, ISO_DATE_PATTERN)
)


def parse_value(text: str) -> str | float | datetime | time | None:
    """Parse `text` as missing (None), a float, a datetime or a time of day. Return any other text unchanged.

    A string of only digits is not converted, because without its column it cannot be distinguished from a postcode.

    >>> [parse_value(text) for text in ("12.5", "1e-3", "10115", "NA", "n/a", "08:30")]
    [12.5, 0.001, '10115', 'NA', None, datetime.time(8, 30)]
    >>> parse_value("2024-01-31T08:00+01:00").isoformat()
    '2024-01-31T08:00:00+01:00'
    """
    if (stripped := text.strip()) in MISSING_MARKERS:
        return None
    if _match_number(stripped) and ("." in stripped or "e-" in stripped.lower()):  # `12e3` may be an id
        return float(stripped)
    if _match_iso_date(stripped):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(stripped)
    return parse_time_of_day(stripped) or text


def parse_time_of_day(text: str) -> time | None:
    """Parse text such as `08:30`, `8:30:15.25` or `8:30 pm` as a time. Return None for any other text."""
    if not (match := _match_time_of_day(text)):
        return None
    hour, minute, second, fraction, meridiem = match.groups("0")
    hour_of_day = int(hour) if meridiem == "0" else int(hour) % 12 + 12 * (meridiem in "pP")
    if int(hour) > 23 or max(int(minute), int(second)) > 59:
        return None
    return time(hour_of_day, int(minute), int(second), int(fraction[:6].ljust(6, "0")))
