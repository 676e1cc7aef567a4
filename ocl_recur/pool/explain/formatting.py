"""Formatting of detected shifts as clauses, with the user's feature and class names."""

from collections.abc import Hashable, Sequence

from ocl_recur.events import format_user_value
from ocl_recur.methods.base import Setup
from ocl_recur.pool.explain.shift_tests import ColumnShift, ShiftKind

MAX_LISTED_ITEMS = 4  # features or classes per sentence
INTEGER_FORMAT_RANGE = (100, 1e9)  # errors in this range are formatted without an exponent
SHIFT_PHRASES = {
    ShiftKind.LOCATION: ("is lower", "is higher"),
    ShiftKind.SCALE: ("varies less", "varies more"),
    ShiftKind.MISSINGNESS: ("is less often missing", "is more often missing"),
}
FREQUENCY_PHRASES = ("less often", "more often")


def select_shift_per_feature(shifts: Sequence[ColumnShift], setup: Setup) -> dict[Hashable, ColumnShift]:
    """Return each feature's first shift. Among its categories, a frequency increase is preferred to a decrease."""
    shifts_by_feature: dict[Hashable, ColumnShift] = {}
    indicator_columns = set(setup.indicator_columns)
    for shift in shifts:
        if shift.column in indicator_columns and shift.kind == ShiftKind.SCALE:
            continue
        selected = shifts_by_feature.setdefault(feature := _get_source_feature(shift.column, setup), shift)
        if (
            selected.column in indicator_columns
            and selected.kind == shift.kind == ShiftKind.LOCATION
            and shift.is_increase
            and not selected.is_increase
        ):
            shifts_by_feature[feature] = shift
    return shifts_by_feature


def get_category(shift: ColumnShift, setup: Setup) -> str | None:
    """Return the category or word whose frequency has shifted, or None for any other shift."""
    name = setup.column_names[shift.column] if shift.column < len(setup.column_names) else None
    return name[1] if name and shift.kind == ShiftKind.LOCATION else None


def format_feature_shifts(shifts_by_feature: dict[Hashable, ColumnShift], setup: Setup) -> str:
    clauses = []
    for feature, shift in list(shifts_by_feature.items())[:MAX_LISTED_ITEMS]:
        predicate = SHIFT_PHRASES[shift.kind][shift.is_increase]
        if feature != setup.get_feature_name(shift.column):
            predicate = "reads differently"
        elif (category := get_category(shift, setup)) is not None:
            frequency_phrase = FREQUENCY_PHRASES[shift.is_increase]
            predicate = (
                f"{frequency_phrase} has the word {category!r}"
                if shift.column in setup.word_columns
                else f"is {frequency_phrase} {format_user_value(category)}"
            )
        clauses.append(f"{'feature ' * isinstance(feature, int)}{format_user_value(feature)} {predicate}")
    return _join_clauses(clauses, len(shifts_by_feature), "feature has moved", "features have moved")


def format_label_mapping(label_mapping: dict[int, int], setup: Setup) -> str:
    clauses = []
    for old_class, new_class in label_mapping.items():
        old_label, new_label = (
            format_user_value(setup.get_class_label(class_index)) for class_index in (old_class, new_class)
        )
        if label_mapping.get(new_class) != old_class:
            clauses.append(f"class {old_label} has become {new_label}")
        elif old_class < new_class:
            clauses.append(f"classes {old_label} and {new_label} have swapped")
    return _join_clauses(
        clauses[:MAX_LISTED_ITEMS], len(clauses), "class has another label", "classes have other labels"
    )


def format_class_frequency_shifts(shifts: Sequence[ColumnShift], setup: Setup) -> str:
    """Return the clause on class frequencies. The `column` of each shift is a class index."""
    clauses = []
    for shift in sorted(shifts, key=lambda shift: not shift.is_increase)[:MAX_LISTED_ITEMS]:
        label = format_user_value(setup.get_class_label(shift.column))
        clauses.append(f"class {label} is {'more common' if shift.is_increase else 'rarer'}")
    return _join_clauses(clauses, len(shifts), "class has another share", "classes have other shares")


def format_target_shifts(shifts: Sequence[ColumnShift], target_count: int) -> str:
    if target_count > 1:
        return (
            f"{len(shifts)} of the {target_count} targets {'has' if len(shifts) == 1 else 'have'} moved"
            if shifts
            else ""
        )
    return "".join(f"the target {SHIFT_PHRASES[shift.kind][shift.is_increase]}" for shift in shifts)


def format_latest_rows(row_count: int, are_latest_rows: bool = True) -> str:
    """`are_latest_rows` is False if unlabelled rows lie among or after the `row_count` rows."""
    count_text = f"{row_count:,} " * (row_count > 1)
    return f"the last {count_text}{'labelled ' * (not are_latest_rows)}row{'s' * (row_count > 1)}"


def format_scores(scores: dict[int, float], baseline: float | None, rows_phrase: str, is_classification: bool) -> str:
    """Return a clause that compares the `scores` of two concepts, by id, or one score with `baseline`.

    A score is a number of correct rows, or a mean error. `baseline` is an accuracy, or a mean error on training rows.
    """
    format_score = "{:,.0f}".format if is_classification else _format_number
    (first_id, first_score), *other_scores = scores.items()
    predicate = (
        f"was right on {format_score(first_score)} of {rows_phrase}"
        if is_classification
        else f"was off by {format_score(first_score)} on average over {rows_phrase}"
    )
    comparisons = [f"{format_score(score)} for concept {concept_id}" for concept_id, score in other_scores]
    if baseline is not None:
        comparisons = [
            f"{baseline:.0%} before" if is_classification else f"{_format_number(baseline)} on its training rows"
        ]
    return ", against ".join([f"concept {first_id} {predicate}", *comparisons])


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if INTEGER_FORMAT_RANGE[0] <= value < INTEGER_FORMAT_RANGE[1] else f"{value:.3g}"


def _get_source_feature(column: int, setup: Setup) -> Hashable:
    """Return the feature name of `column`, or for an embedding dimension the name of the embedded text feature."""
    feature = setup.get_feature_name(column)
    return next((text for text in setup.embedded_features if str(feature).startswith(f"{text}[")), feature)


def _join_clauses(clauses: list[str], total_count: int, singular: str, plural: str) -> str:
    """Join `clauses` as an English list, ending with the number of the `total_count` items that were omitted."""
    if omitted_count := total_count - len(clauses):
        clauses = [*clauses, f"{omitted_count:,} more {singular if omitted_count == 1 else plural}"]
    return " and ".join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]]))
