"""The schema of a model's earlier input files, which makes a later file parse consistently with them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ocl_recur.streams.files.column import COMPACT_DATE, FORMATS_BY_TYPE, MICROSECOND_CONVERTERS, UNAMBIGUOUS_DATE
from ocl_recur.streams.files.table import Table, normalize_column_name


@dataclass
class SavedSchema:
    """The column roles, types and format options of the files that a model was trained on.

    Type inference on a later file alone can differ, for example if all of its category codes are digits.
    """

    features: Sequence[Hashable]
    text_features: Sequence[str]
    """The categorical features."""
    is_regression: bool
    has_text_labels: bool | None
    last_nonempty_features: Sequence[Hashable] = ()
    """The features that had values in the most recent file."""
    always_empty_features: Sequence[Hashable] = ()
    """The features that have never had a value, so that their type is still unknown."""
    label: str | None = None
    concept: str | None = None
    time: str | None = None
    drop: Sequence[str] = ()
    date_format: str | None = None
    weight: str | None = None
    classes: Sequence[str] = ()
    """The text labels, in their canonical spelling."""
    options: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments of `Table` for the next file."""

    def merge_table_options(self, **overrides: Any) -> dict[str, Any]:
        """Return the keyword arguments of `Table` for the next file. Non-empty `overrides` take precedence."""
        overrides = {key: value for key, value in overrides.items() if value not in (None, (), [])}
        return {"date_format": self.date_format} | self.options | overrides

    def match_features(self, table: Table, column_names: Sequence[str]) -> dict[str, Hashable]:
        """Map each of `column_names` that is a feature of the model to the model's name for it.

        This also configures the parsers of those columns in `table` for the saved types and formats, and raises
        `ValueError` if a column has a different type.
        """
        feature_by_column = self._match_feature_names(table.name, column_names)
        saved_formats = self.options.get("earlier", {}).get("forms", {})
        text_features, empty_features = set(self.text_features), set(self.always_empty_features)
        for name, feature in feature_by_column.items():
            column, saved_format = table.columns[name], saved_formats.get(normalize_column_name(name))
            was_text = str(feature) in text_features
            was_date = saved_format in (UNAMBIGUOUS_DATE, *FORMATS_BY_TYPE["dates"])
            column.is_forced_text |= was_text
            if not was_date:
                column.candidate_formats.pop(COMPACT_DATE, None)
            is_text = column.dtype == pa.string() and column.non_missing_count
            if is_text and not was_text and feature not in empty_features:
                if not (column.has_numeric_identifiers and column.candidate_formats):
                    table.validate_columns([name])
                    expected = "dates" if was_date else "numbers"
                    raise ValueError(f"{table.name}: column {name!r} holds text, but the model expects {expected}")
                column.has_numeric_identifiers = False  # the cells are numbers with leading zeros
            is_numeric = column.non_missing_count and column.dtype in (pa.int64(), pa.float64())
            if was_date and is_numeric:
                raise ValueError(f"{table.name}: column {name!r} holds numbers, but the model expects dates")
            if saved_format in column.ambiguous_formats or (saved_format in MICROSECOND_CONVERTERS and is_numeric):
                column.format_hint = saved_format
        return feature_by_column

    def _match_feature_names(self, file_name: str, column_names: Sequence[str]) -> dict[str, Hashable]:
        """Match columns to features by exact name, then by normalized name, and for unnamed features by position."""
        exact_names = set(column_names)
        column_by_normalized_name = {normalize_column_name(name): name for name in column_names}
        feature_by_column = {str(feature): feature for feature in self.features if str(feature) in exact_names}
        for feature in self.features:
            name = column_by_normalized_name.get(normalize_column_name(str(feature)))
            if name and str(feature) not in exact_names:
                feature_by_column.setdefault(name, feature)
        is_unnamed = list(self.features) == list(range(len(self.features)))  # the model was trained on arrays
        if not feature_by_column and is_unnamed and len(column_names) == len(self.features):
            feature_by_column = dict(zip(column_names, self.features, strict=True))
        if not feature_by_column:
            expected = f"its {len(self.features):,} unnamed ones" if is_unnamed else f"such as {self.features[0]!r}"
            raise ValueError(f"{file_name} has none of the model's features, {expected}")
        return feature_by_column
