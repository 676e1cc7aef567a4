"""Inference of the column that tells a table's series apart, from the rows so far."""

import math
from collections.abc import Hashable, Mapping
from itertools import combinations
from numbers import Real
from typing import Any

from ocl_recur.estimators.entity_table import MAX_KEY_LENGTH, EntityTable
from ocl_recur.preprocessing.value_parser import CATEGORY_TYPES, is_missing
from ocl_recur.rows import MAX_ENTITIES
from ocl_recur.state import Stateful

MAX_CANDIDATE_COLUMNS = 32
MAX_PAIRED_COLUMNS = 6
GRACE_ROWS = 32  # in which a column may change although no timestamp has repeated, because series may have gaps
# The decision waits for this many rows and timestamps after the first repeated timestamp.
PROBATION_ROWS, PROBATION_TIMESTAMPS = 32, 3
MAX_DUPLICATE_FRACTION = 0.05  # of the rows, which may repeat the key and the timestamp of another
MIN_REPEAT_FRACTION = 0.2  # of those rows, whose time has occurred before; fewer are duplicates
# The fraction of those rows whose key also had the previous timestamp, for one column and for a combination.
MIN_CONTINUITY, MIN_COMBINED_CONTINUITY = 0.3, 0.7


class Candidate(Stateful, tag="group-candidate"):
    """The hypothesis that some columns identify a series: time increases within each key, but for duplicates."""

    def __init__(self, columns: tuple[Hashable, ...], is_text: bool) -> None:
        self.table, self.is_text = EntityTable(columns), is_text
        self.continued_row_count = self.duplicate_count = 0
        self.checksum = 0
        """Of the rows' entity ids. It is equal for candidates that group the rows alike."""


class GroupInference(Stateful, tag="group-inference"):
    """Eliminates candidate columns row by row, so that the result does not depend on how rows are cut into calls.

    Until a timestamp repeats, the rows are one series. From then on they are grouped by the best candidate, and after a
    probation it is accepted, or the table is taken to have no series.
    """

    def __init__(self, record: Mapping, time_column: Hashable) -> None:
        names = [name for name, value in record.items() if name != time_column and _is_identifier(value)]
        text_names = [name for name in names if isinstance(record[name], CATEGORY_TYPES)]
        names = list(dict.fromkeys([*text_names, *names]))[:MAX_CANDIDATE_COLUMNS]
        column_sets = [*combinations(names, 1), *combinations(names[:MAX_PAIRED_COLUMNS], 2), text_names, names]
        self.candidates = [
            Candidate(columns, columns[0] in text_names)
            for columns in dict.fromkeys(map(tuple, column_sets))
            if columns
        ]
        self.row_count = 0
        self.time = self.previous_time = math.nan
        """The timestamp of the last row, and the different one before it."""
        self.max_time = -math.inf
        self.probation_row_count = self.probation_timestamp_count = self.repeated_row_count = 0
        self.continuable_row_count = 0
        """The rows in the probation that had a previous timestamp."""

    def decide(self, time: float) -> EntityTable | None:
        """Return the final table if a row at `time` ends the inference, and otherwise None. Nothing is modified.

        Raise `ValueError` if the rows form several series that no single column identifies beyond doubt.
        """
        if not self.candidates:
            return EntityTable(())
        is_due = self.probation_row_count >= PROBATION_ROWS and self.probation_timestamp_count >= PROBATION_TIMESTAMPS
        if not is_due or time == self.time:
            return None
        plausible = [
            candidate
            for candidate in self.candidates
            if candidate.continued_row_count
            >= (MIN_CONTINUITY if len(candidate.table.columns) == 1 else MIN_COMBINED_CONTINUITY)
            * self.continuable_row_count
        ]
        if not plausible or self.repeated_row_count < MIN_REPEAT_FRACTION * self.probation_row_count:
            return EntityTable(())
        best = max(plausible, key=_rank_candidate)
        rivals = [
            candidate.table.columns[0]
            for candidate in plausible
            if _rank_candidate(candidate) == _rank_candidate(best)
            and (candidate is best or candidate.checksum != best.checksum or not best.is_text)
        ]
        if len(best.table.columns) > 1:
            problem, suggestion = "no single column tells their series apart", repr(list(best.table.columns))
        elif len(rivals) > 1:
            problem, suggestion = "several columns could tell their series apart", " or ".join(map(repr, rivals))
        else:
            return best.table
        raise ValueError(
            f"timestamps repeat, and {problem}: set group_by (--group-by), such as {suggestion}, "
            "or to [] (--group-by '') for none"
        )

    def select_candidates(self, record: Mapping, time: float) -> tuple[list[Candidate], EntityTable | None]:
        """Return the candidates that a row leaves, and the table that groups it, if any. Nothing is modified."""
        has_repeated = self.probation_row_count > 0
        candidates, max_duplicates = [], MAX_DUPLICATE_FRACTION * self.row_count
        for candidate in self.candidates:
            table = candidate.table
            if not all(_is_identifier(record.get(name)) for name in table.columns):
                continue
            key_count = len(table.entries)
            # Before a timestamp repeats, a key changes only if a second series starts or, in sorted rows, follows.
            has_changed_early = key_count > 1 and (
                time < self.time or (time > self.time and self.row_count > GRACE_ROWS)
            )
            is_unique_id = self.probation_timestamp_count >= 2 and not candidate.continued_row_count
            if not (
                time < (last_time := table.get_last_time(table.get_key(record)))
                or (time == last_time and not (key_count > 1 and candidate.duplicate_count < max_duplicates))
                or (has_changed_early and not has_repeated)
                or (is_unique_id and self.probation_row_count >= PROBATION_ROWS)
                or key_count == MAX_ENTITIES
            ):
                candidates.append(candidate)
        best = max(candidates, key=_rank_candidate) if candidates and (has_repeated or time <= self.max_time) else None
        return candidates, best.table if best and len(best.table.columns) == 1 else None

    def add_row(self, candidates: list[Candidate], record: Mapping, time: float, row_index: int) -> None:
        """Record a row, for which `select_candidates` has returned `candidates`."""
        if time != self.time:
            self.time, self.previous_time = time, self.time
            self.probation_timestamp_count += self.probation_row_count > 0
        is_repeated, self.max_time = time <= self.max_time, max(time, self.max_time)
        self.row_count += 1
        self.repeated_row_count += is_repeated
        is_probation = self.repeated_row_count > 0
        self.probation_row_count += is_probation
        self.continuable_row_count += is_probation and not math.isnan(self.previous_time)
        self.candidates = candidates
        for candidate in candidates:
            key = candidate.table.get_key(record)
            candidate.continued_row_count += is_probation and candidate.table.get_last_time(key) == self.previous_time
            candidate.duplicate_count += candidate.table.get_last_time(key) == time
            entity = candidate.table.add_row(key, time, row_index)
            candidate.checksum = hash((candidate.checksum, entity))


def _rank_candidate(candidate: Candidate) -> tuple:
    """Prefer few columns, then keys that recur, then text to numbers, and then few duplicates."""
    return -len(candidate.table.columns), candidate.continued_row_count, candidate.is_text, -candidate.duplicate_count


def _is_identifier(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return 2 * len(value) <= MAX_KEY_LENGTH
    return isinstance(value, CATEGORY_TYPES) or is_missing(value) or (isinstance(value, Real) and value % 1 == 0)
