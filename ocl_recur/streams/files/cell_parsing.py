"""Vectorized parsers of numbers, dates and times in Arrow string arrays. A cell that does not parse becomes null."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta, timezone
from functools import cache
from itertools import product
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from babel.dates import get_month_names

from ocl_recur.core.text_parsing import NUMBER_PATTERN, parse_time_of_day

TIMESTAMP_TYPE = pa.timestamp("us")
TIME_OF_DAY_TYPE = pa.time64("us")
UNIT_PATTERN = (
    r"[A-Z]{0,2}\p{Sc}|%|kr\.?|S?Fr\.|Rs\.?|zł|Kč|Ft|руб\.?|元|円|"
    "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|TRY|BRL|MXN|ZAR|KRW|SGD|HKD"
)
# No month name means different months in two of these locales.
MONTH_NAME_LOCALES = ("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "no", "pl", "tr", "ru", "uk", "cs", "fi")
LETTER_PATTERN = r"[^\x00-@\[-`{-~]"  # an ASCII letter or any non-ASCII character: RE2 compiles `\pL` slowly
_WEEKDAY_PATTERN, _DAY_PATTERN = rf"(?:{LETTER_PATTERN}{{2,}}\.?,? )??", r"\d\d?(?:st|nd|rd|th|er|\.)?"
_MONTH_PATTERN = rf"(?:de )?{LETTER_PATTERN}{{3,}}\.?(?: de)?"
# A time of day has one separator throughout, which tells the `-15` of `08-30-15` from an offset.
_CLOCK_PATTERN = "|".join(rf"\d\d?{mark}\d\d(?:{mark}\d\d(?:[.,]\d+)?)?" for mark in (":", "[.]", "-", "_", "h?"))
DATE_PATTERN = (
    rf"^{_WEEKDAY_PATTERN}(?P<day>\d{{4}}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d{{4}}-(?:0\d|1[0-2])"
    rf"|(?:{_DAY_PATTERN}[-/ ]?{_MONTH_PATTERN},?[-/ ]?|{_MONTH_PATTERN}[- ]{_DAY_PATTERN},?[- ])\d\d(?:\d\d)?"
    rf"|\d{{4}}-{_MONTH_PATTERN}-\d\d?|{_MONTH_PATTERN}[- ]\d{{4}})"
    rf"(?: г\.)?(?:(?:[-T:_]|,? +(?:at )?)(?P<clock>(?:{_CLOCK_PATTERN}|\d\d?) ?(?i:[ap]\.?m\.?)?) ?(?:GMT|UTC?|Z)?"
    r"(?:(?P<offset>[-+](?:\d{4}|\d\d?(?::\d\d)?))(?: ?[(\[].*| [A-Z]{2,5})?)?)?$"
)


def try_cast(cells: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    """Return `cells` cast to `dtype`, or None if any cell fails. This is the fast path for clean columns."""
    try:
        cells[:1].cast(dtype)  # fail early: a failing cast of many cells is slow
        return cells.cast(dtype)
    except pa.ArrowInvalid:
        return None


def extract_number_parts(cells: pa.Array, decimal: str) -> pa.StructArray:
    """Split each cell into the struct fields `before`, `digits` and `after`, given the decimal separator `decimal`.

    `digits` may contain thousands separators. `before` and `after` hold any sign, parenthesis and unit.
    """
    thousands = "," if decimal == "." else "."
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{separator}]\d{{3}})+" for separator in (thousands, " ", "'’"))
    indian_grouped = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    integer = rf"(?:{grouped}|{indian_grouped}|\d+)"
    digits = rf"(?:{integer}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?|(?i:inf|infinity)"
    before, after = rf"[-+−–(]? ?(?:{UNIT_PATTERN})? ?[-+−(]? *", rf"\)? ?(?:{UNIT_PATTERN})?[-)]?"
    pattern = rf"^(?P<before>{before})(?P<digits>{digits})(?P<after>{after})$"
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.utf8_normalize(cells, "NFKC")  # converts full-width digits and narrow spaces
    cells = pc.replace_substring_regex(cells, r"^(\p{Sc}) *-$", r"\10")  # accounting formats write 0 as `$ -`
    return pc.extract_regex(cells, pattern)


def normalize_numbers(cells: pa.Array, decimal: str) -> pa.Array:
    """Rewrite formatted numbers as plain strings such as `-1234.5`. `5%` becomes `5e-2`.

    The result is text, not floats, so that large integers stay exact.
    """
    plain = cells if decimal == "." else pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    if try_cast(plain, pa.float64()) is not None:
        return plain
    before, digits, after = extract_number_parts(cells, decimal).flatten()
    affixes = pc.binary_join_element_wise(before, after, "")
    digits = pc.replace_substring(pc.replace_substring_regex(digits, f"[{'.,'.strip(decimal)} '’]", ""), ",", ".")
    sign = pc.if_else(pc.match_substring_regex(affixes, "[-−–(]"), "-", "")
    plain = pc.binary_join_element_wise(sign, digits, pc.if_else(pc.match_substring(affixes, "%"), "e-2", ""), "")
    return pc.if_else(pc.match_substring_regex(plain, NUMBER_PATTERN), plain, None)


def normalize_mixed_numbers(cells: pa.Array) -> pa.Array:
    """Apply `normalize_numbers` with a decimal comma to the cells that are not plain numbers already."""
    return pc.if_else(pc.match_substring_regex(cells, NUMBER_PATTERN), cells, normalize_numbers(cells, ","))


def parse_dates(cells: pa.Array, day_first: bool) -> pa.Array:
    """Parse dates with an optional time of day to UTC timestamps. A time without an offset is assumed to be UTC."""
    has_colons = pc.all(pc.match_substring(cells, ":")).as_py()  # Arrow would read `08-05` as an hour and an offset
    for dtype in (TIMESTAMP_TYPE, pa.timestamp("us", "UTC"))[: 2 if has_colons else 1]:
        if (iso_timestamps := try_cast(cells, dtype)) is not None:
            return iso_timestamps.cast(TIMESTAMP_TYPE)
    days, clocks, offsets = _split_dates(cells)
    # Separately, the dates and the times of day have few enough distinct values for a non-vectorized parser.
    dates = parse_formatted_dates(days, "%Y-%m-%d", lambda text: normalize_date(text, day_first))
    times = parse_formatted_dates(pc.binary_join_element_wise(clocks, offsets, "|"), "mixed", normalize_time)
    return pc.add(dates, times.cast(pa.int64()).cast(pa.duration("us")))


def parse_time_zones(cells: pa.Array) -> list[timezone]:
    """Return the UTC offset of each date in `cells`, which is 0 where there is none."""
    midnights = parse_formatted_dates(_split_dates(cells)[2], "mixed", lambda offset: f"1970-01-01 00:00{offset}")
    return [timezone(timedelta(microseconds=-utc)) for utc in midnights.cast(pa.int64()).fill_null(0).tolist()]


def has_nonzero_offset(cells: pa.Array) -> bool:
    candidates = cells.filter(pc.match_substring_regex(cells, r"[ T:_].*[-+][0:]*[1-9]"))  # far faster than splitting
    return bool(pc.match_substring_regex(_split_dates(candidates)[2], "[1-9]").true_count)


def _split_dates(cells: pa.Array) -> list[pa.Array]:
    """Return the day, the time of day and the UTC offset of each cell, as text."""
    # C's `asctime` format has the year after the time of day.
    cells = pc.replace_substring_regex(cells, r"^(\w+ \w+) +(\d+) (\d+:.*) (\d{4})$", r"\1 \2 \4 \3")
    return pc.extract_regex(cells, DATE_PATTERN).flatten()


def parse_compact_dates(cells: pa.Array) -> pa.Array:
    """Parse dates such as `20240131`, from 1900 to 2099."""
    return parse_formatted_dates(pc.if_else(pc.match_substring_regex(cells, r"^(19|20)\d{6}$"), cells, None), "%Y%m%d")


def parse_times_of_day(cells: pa.Array) -> pa.Array:
    encoded = cells.dictionary_encode()
    return pa.array(map(parse_time_of_day, encoded.dictionary.tolist()), TIME_OF_DAY_TYPE).take(encoded.indices)


def parse_booleans(cells: pa.Array) -> pa.Array:
    return pc.index_in(pc.ascii_lower(cells), pa.array(["false", "true"])).cast(pa.bool_())


def parse_formatted_dates(cells: pa.Array, date_format: str, normalize: Callable[[str], str] = str) -> pa.Array:
    """Parse each distinct cell, after `normalize`, to a UTC timestamp. `date_format` is as in `pandas.to_datetime`."""
    encoded = cells.dictionary_encode()
    texts = list(map(normalize, encoded.dictionary.tolist()))
    times = pd.to_datetime(texts, format=date_format, utc=True, errors="coerce")
    return pa.array(times).cast(TIMESTAMP_TYPE, safe=False).take(encoded.indices)


def normalize_time(text: str, day: str = "1970-01-01") -> str:
    """Return `CLOCK|OFFSET` as that time on `day`, with colons."""
    clock, offset = text.split("|")
    if match := re.match(r"(\d\d?)[-._h]?(\d\d)[-._]?(\d\d)?(.*)", clock):
        clock = "{}:{}:{}{}".format(*match.groups("00"))
    return f"{day} {clock}{offset}"


def normalize_date(text: str, day_first: bool) -> str:
    """Return the date `text` as `YYYY-MM-DD`, or an empty string if its month is invalid."""
    parts = re.findall(r"\d+|[^\W\d_年月日]{3,}", text)
    digits = [part for part in parts if part.isdigit()]
    if words := [part.lower() for part in parts if not part.isdigit()]:
        digits.insert(1, _load_month_numbers().get(words[0], ""))
    elif len(digits[0]) < 4 and not day_first:
        digits[:2] = digits[1::-1]
    year, month, day = [*digits, "1"][:3] if len(digits[0]) == 4 else digits[::-1]
    century = "" if len(year) == 4 else "19" if int(year) >= 69 else "20"  # the pivot year of `strptime`
    return f"{century}{year}-{month:0>2}-{day:0>2}" if 1 <= int(month or 0) <= 12 else ""


@cache
def _load_month_numbers() -> dict[str, str]:
    """Return the month number, as a string, for each lowercase full or abbreviated month name."""
    forms: Iterable[Any] = product(("wide", "abbreviated"), ("format", "stand-alone"), MONTH_NAME_LOCALES)
    names = (item for form in forms for item in get_month_names(*form).items())
    return {"mrz": "3"} | {name.lower().rstrip("."): str(month) for month, name in names}
