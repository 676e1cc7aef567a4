"""A data file as a `Stream`, with its columns assigned to the roles of feature, label, concept, time and weight."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocl_recur.core.text_parsing import UNIX_SECONDS_RANGE
from ocl_recur.streams.chunks import Chunk
from ocl_recur.streams.files.cell_parsing import TIME_OF_DAY_TYPE, TIMESTAMP_TYPE
from ocl_recur.streams.files.column import DATE_NAME_PATTERN, SERIAL_DATE, SERIAL_DAY_RANGE, UNIX_TIMESTAMP
from ocl_recur.streams.files.label_summary import MAX_ASSUMED_CLASSES, LabelSummary, summarize_labels
from ocl_recur.streams.files.reader import ARFF_WEIGHT_COLUMN
from ocl_recur.streams.files.saved_schema import SavedSchema
from ocl_recur.streams.files.table import Table, match_column_name, normalize_column_name

MIN_UNSPACED_SENTENCE_CHARS = 8  # non-ASCII text of this length counts as a sentence, for scripts without spaces
EXPORT_TRAILING_COLUMNS = ["y", "concept"]  # the last two columns of an exported scenario


class FileStream:
    """The rows of a data file, in chunks.

    Every column that has no other role and is not in `drop` is a feature.

    Parameters
    ----------
    path
        The path of the file, or `-` for standard input.
    label
        The column to predict. By default it is the last one. If the last two columns are named `y` and `concept`, they
        are the label and the concept.
    concept
        The column of true concepts, used only for scoring.
    time
        The column of timestamps or numeric times, by which the rows are sorted. Equal times keep the file's order.
    drop
        The columns to ignore.
    task
        `"classification"` or `"regression"`. By default it is inferred from the labels.
    encoding, categorical, date_format
        As in `FileOptions`.
    precedent
        The `SavedSchema` of a model's earlier files. It supplies the defaults of the other parameters.
    weight
        The column of sample weights.
    time_is_feature
        Whether a `time` column of dates or Unix seconds is also a feature.
    no_label
        Whether to read every row as unlabelled, as for a file that has no label column.
    **options
        `missing`, `decimal`, `header` and `sheet`, as in `FileOptions`.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "days.csv"
    >>> _ = path.write_text("heat,sky,rain\\n21.5,clear,no\\n14,grey,yes\\n")
    >>> stream = FileStream(path)
    >>> stream.features, stream.label, stream.regression
    (['heat', 'sky'], 'rain', False)
    """

    table: Table
    features: list[str]
    label: str | None
    concept_column: str | None
    time_column: str | None
    weight_column: str | None
    _may_have_serial_dates = False

    def __init__(
        self,
        path: str | Path,
        label: str | None = None,
        concept: str | None = None,
        time: str | None = None,
        drop: Sequence[str] = (),
        task: str | None = None,
        encoding: str | None = None,
        categorical: Sequence[str] = (),
        date_format: str | None = None,
        precedent: SavedSchema | None = None,
        weight: str | None = None,
        time_is_feature: bool = True,
        no_label: bool = False,
        **options: Any,
    ) -> None:
        if no_label and label is not None:
            raise ValueError(f"label must not be given together with no_label; got {label!r}")
        self._saved_schema, self._has_label = precedent, not no_label
        options |= {"encoding": encoding, "categorical": categorical, "date_format": date_format}
        if precedent is not None:
            label, options = None if no_label else label or precedent.label, precedent.merge_table_options(**options)
            task = task or ("regression" if precedent.is_regression else "classification")

        def configure_columns(table: Table, is_partial_scan: bool = True) -> None:
            """Assign the column roles and check the label. This runs after the first batch, and again at the end."""
            self.table = table
            self._assign_column_roles(label, concept, time, weight, drop)
            for name in categorical:
                table.find(name)
            if self.label is None:
                self.label_summary = LabelSummary(())
                return
            column = table.columns[self.label]
            column.is_forced_text |= bool(label and precedent and precedent.has_text_labels)
            if is_partial_scan and (column.find_error() or column.marker_counts):
                return  # later rows can still change the label's type
            self.label_summary = summarize_labels(table, self.label, precedent.classes if precedent else ())
            # A regression target can be distinct in every row, so it is not checked.
            if task != "regression" and (task or not self.label_summary.has_fractions):
                message_prefix = self._label_error_prefix + ("" if label else " (the last column; see --label)")
                self.label_summary.check_not_identifier(message_prefix, allow_regression=task is None)

        configure_columns(Table(path, on_first_batch=configure_columns, **options), is_partial_scan=False)
        self.name = Path(self.table.name).name
        self.rows = self.table.row_count
        summary, is_categorical = self.label_summary, self.label in self.table.categorical_columns
        self.regression = task == "regression" if task else summary.is_regression_target and not is_categorical
        self._is_task_inferred = not (task or is_categorical) and summary.is_numeric and summary.is_integral
        if time_is_feature or precedent is not None:
            self._add_time_feature()
        matches = precedent.match_features(self.table, self.features) if precedent and precedent.features else {}
        self._aliases = {name: matches.get(name, name) for name in self.features}  # the model's names
        if self.concept_column is not None and not self.table.columns[self.concept_column].non_missing_count:
            self.concept_column = None  # the export of a stream with unknown concepts has an empty concept column
        self._validate_columns()
        if self.time_column is not None:
            self.table.sort_rows(self.time_column)

    @property
    def assumed(self) -> list[str]:
        """One sentence for each inference about the file's format, and for each kind of skipped row or column."""
        sentences, index_column = self.table.describe_assumptions(self.used_columns), self.table.index_column
        if index_column and index_column not in {*self.used_columns, *self._dropped_columns}:
            sentences.append("The first column is a row index, and is skipped.")
        if self._may_have_serial_dates:
            sentences.append(f"The times are read as numbers. If they are {SERIAL_DATE}, name the column 'date'.")
        if self._is_task_inferred and (self.regression or len(self.label_summary.value_counts) > MAX_ASSUMED_CLASSES):
            label_type = "regression targets" if self.regression else "classes"
            sentences.append(f"The integer labels are read as {label_type} (--task).")
        return sentences

    @property
    def schema_fields(self) -> dict[str, Any]:
        """The fields of `SavedSchema` that cannot be recovered from a model, under their keys in a checkpoint.

        The keys `"latest"` and `"empty"` hold `last_nonempty_features` and `always_empty_features`.
        """
        value_counts = {alias: self.table.columns[name].non_missing_count for name, alias in self._aliases.items()}
        saved = self._saved_schema or SavedSchema([], [], self.regression, None)
        unseen_features = [*saved.always_empty_features, *(name for name in value_counts if name not in saved.features)]
        options = self.table.options
        has_text_labels = self.label is None or self.table.columns[self.label].dtype == pa.string()
        explicit_options = {key: getattr(options, key) for key in ("categorical", "missing", "decimal")}
        classes = list(dict.fromkeys([*saved.classes, *self.label_summary.value_counts])) if has_text_labels else []
        return {
            "latest": [name for name, count in value_counts.items() if count],
            "empty": [name for name in unseen_features if not value_counts.get(name)],
            "label": self.label or saved.label,
            "concept": self.concept_column or saved.concept,
            "time": self.time_column or saved.time,
            "drop": sorted({*saved.drop, *self._dropped_columns}),
            "date_format": options.date_format,
            "weight": saved.weight if self.weight_column in (None, ARFF_WEIGHT_COLUMN) else self.weight_column,
            "classes": classes,
            "options": explicit_options | {"earlier": self.table.habits},
        }

    @property
    def used_columns(self) -> list[str]:
        """The columns that have a role, in the order time, weight, features, label, concept."""
        names = (self.time_column, self.weight_column, *self.features, self.label, self.concept_column)
        return [name for name in dict.fromkeys(names) if name and name != ARFF_WEIGHT_COLUMN]

    @property
    def categorical(self) -> list[Hashable]:
        """The text features. Pass them as a model's `categorical=`, or it may parse a code such as `1.10` as 1.1."""
        return [alias for name, alias in self._aliases.items() if self.table.columns[name].dtype == pa.string()]

    def is_free_text(self, feature: Hashable) -> bool:
        """Return whether `feature`, one of `categorical`, contains mostly sentences rather than names or codes."""
        name = next(name for name, alias in self._aliases.items() if alias == feature)
        cells = self.table.columns[name].unique_values
        sentence_count = sum(
            cell.count(" ") >= 2 or (len(cell) >= MIN_UNSPACED_SENTENCE_CHARS and not cell.isascii()) for cell in cells
        )
        return name not in self.table.categorical_columns and 2 * sentence_count >= len(cells) > 0

    def iter_batches(self) -> Iterator[pa.RecordBatch]:
        """Yield batches of `used_columns`, with the label cast for the task."""
        for batch in self.table.batches(self.used_columns):
            index = batch.schema.get_field_index(self.label or "")
            yield batch.set_column(index, self.label, self._cast_labels(batch)) if self.label else batch

    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows in chunks, in the order of `time` if it is given. Every call yields the same rows."""
        names = self.used_columns + [ARFF_WEIGHT_COLUMN] * (self.weight_column == ARFF_WEIGHT_COLUMN)
        roles = self.concept_column, self.time_column, self.weight_column
        for batch, X in self.table.iter_frames(names, self._aliases):
            concept, time, weight = (to_numpy_array(batch[name]) if name else None for name in roles)
            weight = None if weight is None else np.nan_to_num(weight.astype(float), nan=1)
            yield Chunk(X, to_numpy_array(self._cast_labels(batch)), concept, time=time, weight=weight)

    def _cast_labels(self, batch: pa.RecordBatch) -> pa.Array:
        if self.label is None:
            return pa.nulls(len(batch), pa.float64() if self.regression else None)
        if pa.types.is_floating((y := batch[self.label]).type):
            y = pc.if_else(pc.is_finite(y), y, None)
        if self.regression:
            return y.cast(pa.float64(), safe=False)
        is_integral = self.label_summary.is_numeric and self.label_summary.is_integral
        return y.cast(pa.int64()) if is_integral else y  # 1.0 and 1 are the same class

    @property
    def _label_error_prefix(self) -> str:
        return f"{self.table.name}: the label {self.label!r}"

    def _compute_column_range(self, column_name: str) -> tuple[float, float]:
        """Return the minimum and the maximum of a column, or NaN for both if it is empty or not numeric."""
        dtype = self.table.columns[column_name].dtype
        batches = self.table.batches([column_name]) if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) else ()
        extrema = [value for batch in batches for value in pc.min_max(batch[0]).as_py().values() if value is not None]
        return min(extrema, default=np.nan), max(extrema, default=np.nan)

    def _add_time_feature(self) -> None:
        """Add the time column to `features` if it holds dates, which includes Unix seconds and serial dates.

        A saved model uses the column only if it did so before, so that its stored concepts keep the same inputs.
        """
        if self.time_column is None or not self._is_model_feature(self.time_column, default=True):
            return
        column, (minimum, maximum) = self.table.columns[self.time_column], self._compute_column_range(self.time_column)
        if UNIX_SECONDS_RANGE[0] <= minimum <= maximum <= UNIX_SECONDS_RANGE[1] and self._saved_schema is None:
            column.format_hint = UNIX_TIMESTAMP
        if SERIAL_DAY_RANGE[0] <= minimum <= maximum < SERIAL_DAY_RANGE[1] and self._saved_schema is None:
            if DATE_NAME_PATTERN.search(self.time_column):
                column.format_hint = SERIAL_DATE
            else:  # the values could equally be step numbers, or seconds since midnight
                self._may_have_serial_dates = True
        if column.dtype == TIMESTAMP_TYPE or self._is_model_feature(self.time_column):
            features = {self.time_column, *self.features}
            self.features = [name for name in self.table.names if name in features]

    def _is_model_feature(self, column_name: str, default: bool = False) -> bool:
        """Return whether the saved schema has the feature `column_name`, or `default` if no features are saved."""
        if not (self._saved_schema and self._saved_schema.features):
            return default
        key = normalize_column_name(column_name)
        return any(normalize_column_name(str(feature)) == key for feature in self._saved_schema.features)

    def _validate_columns(self) -> None:
        """Raise `ValueError` if a column cannot be parsed, or has values that its role does not allow."""
        table, label_prefix = self.table, self._label_error_prefix
        if self.label and not self.label_summary.labelled_row_count and self._saved_schema is None:
            raise ValueError(f"{label_prefix} has no values; pass --no-label to find concepts without labels")
        if self.regression and not self.label_summary.is_numeric:
            raise ValueError(f"{label_prefix} does not hold numbers, which regression requires")
        was_text = self._saved_schema and self._saved_schema.has_text_labels
        is_text = self.label is not None and table.columns[self.label].dtype == pa.string()
        if self.label_summary.labelled_row_count and was_text not in (None, is_text):
            raise ValueError(f"{label_prefix} is {'not ' * (not is_text)}text, unlike the model's labels; see --label")
        if not self.features:
            label_note = f", only the label {self.label!r}" if self.label else ""
            raise ValueError(f"{table.name} has no column to use as a feature{label_note}")
        table.validate_columns(self.used_columns)
        if self.weight_column is not None:
            minimum, maximum = self._compute_column_range(self.weight_column)
            if not 0 <= minimum <= maximum < np.inf:
                raise ValueError(f"{table.name}: the weights in {self.weight_column!r} must be finite and at least 0")
        if self.time_column is not None:
            column, time_prefix = table.columns[self.time_column], f"{table.name}: the time column {self.time_column!r}"
            if column.dtype in (pa.string(), pa.bool_(), TIME_OF_DAY_TYPE):
                raise ValueError(f"{time_prefix} holds neither dates nor numbers")
            if empty_count := self.rows - column.non_missing_count:
                raise ValueError(f"{time_prefix} is empty in {empty_count:,} of its rows")

    def _assign_column_roles(
        self, label: str | None, concept: str | None, time: str | None, weight: str | None, drop: Sequence[str]
    ) -> None:
        """Set `label`, `features` and the other roles from the arguments, then the saved schema, then the defaults."""
        table, saved = self.table, self._saved_schema
        label, self.concept_column, self.time_column, self.weight_column = (
            None if name is None else table.find(name) for name in (label, concept, time, weight)
        )
        self._dropped_columns = dropped = {table.find(name) for name in drop}
        ignored_names = []
        if saved is not None:
            explicit_names = {label, self.concept_column, self.time_column, self.weight_column, *dropped}
            candidates = [name for name in table.names if name not in explicit_names]
            self.concept_column = self.concept_column or match_column_name(saved.concept or "", candidates)
            self.time_column = self.time_column or match_column_name(saved.time or "", candidates)
            self.weight_column = self.weight_column or match_column_name(saved.weight or "", candidates)
            dropped |= {match for name in saved.drop if (match := match_column_name(name, candidates))}
            if not self._has_label and (saved_label := match_column_name(saved.label or "", candidates)):
                ignored_names.append(saved_label)
        if ARFF_WEIGHT_COLUMN in table.columns and table.columns[ARFF_WEIGHT_COLUMN].non_missing_count:
            self.weight_column = self.weight_column or ARFF_WEIGHT_COLUMN
        assigned = list(filter(None, (label, self.concept_column, self.time_column, self.weight_column, *dropped)))
        if duplicate := next((name for name in assigned if assigned.count(name) > 1), None):
            raise ValueError(f"{table.name}: column {duplicate!r} is assigned two roles")
        if table.index_column and not self._is_model_feature(table.index_column):
            ignored_names.append(table.index_column)
        unassigned = [name for name in table.names if name not in assigned and name not in ignored_names]
        is_export = table.names[-2:] == EXPORT_TRAILING_COLUMNS and label in (None, "y")
        if is_export and self.concept_column is None and "concept" in unassigned:
            self.concept_column = unassigned.pop()
        if label is None and self._has_label:
            if not unassigned:
                raise ValueError(f"{table.name} has no column left for the label")
            label = unassigned.pop()
        elif is_export and "y" in unassigned:
            unassigned.remove("y")
        self.label, self.features = label, unassigned


def to_numpy_array(values: pa.Array) -> np.ndarray:
    """Convert `values` to NumPy. Non-float values with nulls give an object array with None, so integers stay exact."""
    if values.null_count and not pa.types.is_floating(values.type):
        return np.array(values.to_pylist(), object)
    return values.to_numpy(zero_copy_only=False)
