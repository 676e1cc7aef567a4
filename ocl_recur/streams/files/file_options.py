"""Options that describe the format of a data file."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ocl_recur.core.validation import check_parameter


@dataclass(frozen=True)
class FileOptions:
    """Format options of a data file. An option that is not specified is inferred from the file."""

    encoding: str | None = None
    """The character encoding of a text file, such as `cp1252`."""
    categorical: Sequence[str] = ()
    """Columns to read verbatim as text, without type inference."""
    date_format: str | None = None
    """A `strptime` format, such as `%d/%m/%Y`."""
    missing: Sequence[str] = ()
    """Additional missing-value markers, such as `NA` or `-999`."""
    decimal: str | None = None
    """The decimal separator: `.` or `,`."""
    header: bool | None = None
    """Whether the first line contains the column names."""
    sheet: str | None = None
    """The name of the sheet of a workbook, or of the member of a zip archive."""
    earlier: Mapping[str, Any] = field(default_factory=dict)
    """The format detected in an earlier file (its `Table.habits`), used where this file is ambiguous."""

    def __post_init__(self) -> None:
        check_parameter("decimal", self.decimal, self.decimal in (None, ".", ","), "'.' or ','")
        if isinstance(self.missing, str):
            object.__setattr__(self, "missing", [self.missing])
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding must be a known codec, such as cp1252; got {self.encoding!r}") from None
