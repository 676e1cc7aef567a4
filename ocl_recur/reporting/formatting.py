"""Format-independent tables and statistics, which are rendered as terminal text, HTML, CSV or LaTeX."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ocl_recur.metrics.encoding import is_missing

MISSING_VALUE_TEXT = "–"
MAX_DISPLAY_LENGTH = 60  # characters
FRACTION_FORMAT = "z.3f"  # accuracies
LOSS_FORMAT = "z.4f"
GENERAL_FORMAT = "z#.4g"  # errors in the units of the target
COUNT_FORMAT = ",.0f"
INTEGER_FORMAT_RANGE = (999.95, 1e9)  # magnitudes that are formatted as integers instead of with an exponent


@dataclass
class Statistic:
    """A numeric value with an optional confidence interval.

    >>> print(Statistic(0.75, (0.7, 0.8)), Statistic(None), Statistic(1200, format_spec=COUNT_FORMAT, is_censored=True))
    0.750 [0.700, 0.800] – ≥ 1,200
    """

    value: float | None
    confidence_interval: Sequence[float | None] | None = None
    format_spec: str = FRACTION_FORMAT
    is_censored: bool = False
    """Whether the value is only a lower bound."""

    def __post_init__(self) -> None:
        self.value = None if is_missing(self.value) else self.value
        self.confidence_interval = (
            None
            if self.confidence_interval is None or is_missing(self.confidence_interval[0])
            else self.confidence_interval
        )

    @property
    def value_text(self) -> str:
        return MISSING_VALUE_TEXT if self.value is None else "≥ " * self.is_censored + self._format_number(self.value)

    @property
    def interval_text(self) -> str:
        return (
            ""
            if self.confidence_interval is None
            else f"[{', '.join(map(self._format_number, self.confidence_interval))}]"
        )

    def _format_number(self, value: Any) -> str:
        is_in_integer_range = INTEGER_FORMAT_RANGE[0] <= abs(value) < INTEGER_FORMAT_RANGE[1]
        use_integer_format = self.format_spec == GENERAL_FORMAT and is_in_integer_range
        return format(value, COUNT_FORMAT if use_integer_format else self.format_spec)

    def __str__(self) -> str:
        return f"{self.value_text} {self.interval_text}".strip()


def create_count_statistic(value: float | None) -> Statistic:
    return Statistic(value, format_spec=COUNT_FORMAT)


@dataclass
class ResultTable:
    title: str
    header: list[str]
    rows: Sequence[Sequence[str | Statistic]]
    note: str = ""
    is_heatmap: bool = False
    """Whether the table is a matrix whose cells the report shades by value."""

    @property
    def numeric_column_mask(self) -> list[bool]:
        """For each column, whether it contains a `Statistic`."""
        return [any(isinstance(row[i], Statistic) for row in self.rows) for i in range(len(self.header))]


def format_display_text(value: Any, max_length: int = MAX_DISPLAY_LENGTH) -> str:
    """Return `value` as one line of at most `max_length` characters that is safe in a terminal and in SVG."""
    text = str(value)
    if len(text) > max_length:  # keep both ends, where long names tend to differ
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return "".join(" " if unicodedata.category(character) in ("Cc", "Cs", "Cn") else character for character in text)
