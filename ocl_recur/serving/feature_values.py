"""Conversion of feature values by the rules for files, so that `run` and `live` give a model equal inputs."""

import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.core.text_parsing import ISO_DATE_PATTERN, parse_value
from ocl_recur.experiments.progress import print_status
from ocl_recur.streams.files.cell_parsing import DATE_PATTERN, normalize_date, normalize_time
from ocl_recur.streams.files.column import DAY_FIRST, MICROSECOND_CONVERTERS, MONTH_FIRST
from ocl_recur.streams.files.table import normalize_column_name

MAX_DATE_LENGTH = 100  # characters; longer text is not matched, which bounds the time of the pattern
_match_date, _match_iso_date = re.compile(DATE_PATTERN).match, re.compile(ISO_DATE_PATTERN).match
_match_numeric_day_and_month = re.compile(r"\D*\d\d?[-/.]\d").match


class FeatureValueConverter:
    """Trims and Unicode-normalizes text, and parses dates. `saved_columns` has the formats of the model's files."""

    def __init__(self, model: Any, saved_columns: dict[str, Any]) -> None:
        formats = saved_columns.get("options", {}).get("earlier", {}).get("forms", {})
        self.formats = {name: formats.get(normalize_column_name(str(name))) for name in model.feature_names}
        self.date_format: str | None = saved_columns.get("date_format")
        self.text_features = {*model.text_features, *(model.categorical or ())}
        self.has_reported_ambiguity = False

    def convert_record(self, record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        return {key: self._convert_value(prefix + key, value) for key, value in record.items()}

    def _convert_value(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return self.convert_record(value, f"{name}.")
        if isinstance(value, str):
            text = unicodedata.normalize("NFC", value.replace("\N{NO-BREAK SPACE}", " ").strip())
            return text if name in self.text_features or len(text) > MAX_DATE_LENGTH else self._parse_date(name, text)
        to_microseconds = MICROSECOND_CONVERTERS.get(self.formats.get(name))
        if to_microseconds and isinstance(value, int | float) and value == value:
            return np.datetime64(int(to_microseconds(value)), "us")
        return value

    def _parse_date(self, name: Hashable, text: str) -> Any:
        """Return `text` as a timestamp if it is a date whose order of day and month is known, or else unchanged."""
        if self.date_format:
            with suppress(ValueError):
                return datetime.strptime(text, self.date_format)
        if (_match_iso_date(text) and parse_value(text) is not text) or not (match := _match_date(text)):
            return text
        order = self.formats.get(name)
        if order not in (DAY_FIRST, MONTH_FIRST) and _match_numeric_day_and_month(match["day"]):
            if not self.has_reported_ambiguity:
                print_status(
                    f"{name!r:.80} is read as text: {text!r} may have the day or the month first. Send ISO dates."
                )
            self.has_reported_ambiguity = True
            return text
        with suppress(ValueError):
            if day := normalize_date(match["day"], order == DAY_FIRST):
                return pd.Timestamp(normalize_time(f"{match['clock'] or '0:00'}|{match['offset'] or ''}", day))
        return text
