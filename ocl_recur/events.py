"""Records that a model reports: concept events, concept summaries and recurrence forecasts."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from datetime import datetime, time, timedelta

from ocl_recur.state import Stateful

HEADLINE_TEMPLATES = {
    "evolve": "left concept {source} for the new concept {target}",
    "devolve": "back to concept {target}",
    "merge": "concept {source} was merged into concept {target}",
    "evict": "concept {source} was evicted to make room",
    "novel": "{outliers} rows are like each other and like no known class",
    "remember": "concept {source} was remembered as {name}",
    "recall": "concept {target} was recalled",
    "drop": "concept {source} was dropped",
    "unname": "the snapshot {name} of concept {source} was dropped",
}
MEMBER_HEADLINE_TEMPLATES = {
    "evolve": "the new member {target} takes over from member {source}",
    "devolve": "the stored member {target} is back, after member {source}",
    "evict": "member {source} was evicted to make room",
}
ENTITY_HEADLINE_TEMPLATES = {
    "evolve": "{entity} left concept {source} for the new concept {target}",
    "devolve": "{entity} left concept {source} for the stored concept {target}",
}
MAX_QUOTE_LENGTH = 80  # characters of a user-supplied name or value that a message includes
MONTH_FORMAT_MIN_AGE = timedelta(days=60)  # older dates are formatted without the day
YEAR_FORMAT_MIN_AGE = timedelta(days=330)  # older dates include the year, because the month alone is ambiguous


@dataclass
class Event(Stateful, tag="event"):
    """A decision about concepts. `str(event)` is a human-readable sentence.

    Examples
    --------
    >>> print(Event("devolve", 8120, 0, 2, date=datetime(2024, 3, 3), last_date=datetime(2023, 11, 20)))
    Row 8,120 (3 March 2024): back to concept 2, last seen in November.
    """

    kind: str
    """The event type: `evolve`, `devolve`, `merge` or `evict`, or the manual actions `remember`, `recall` and `drop`.

    A `drop` of one of a concept's several names is an `unname`.
    The method `escr` also emits `novel` when it detects a class before its first label. Then `since` is the first row
    of that class, and `evidence["outliers"]` is its row count.
    """
    row: int
    """The stream index of the last row that the decision is based on."""
    source: int
    """The id of the concept that was deactivated, merged, evicted, dropped or copied."""
    target: int | None = None
    """The id of the concept that was created, reactivated, merged into or stored."""
    since: int | None = None
    """The stream index of the estimated change point."""
    evidence: dict[str, float | int | str] = field(default_factory=dict)
    """The statistics that triggered the decision, by name."""
    of_members: bool = field(default=False, repr=False)
    """Whether the ids refer to ensemble members rather than concepts. Several members may handle one change."""
    date: datetime | None = field(default=None, repr=False)
    """The timestamp of `row`, if the stream has a time column. Converted to UTC if the column has a time zone."""
    away: int | None = field(default=None, repr=False)
    """For a recurrence, the number of rows since `target` was last active."""
    last_date: datetime | None = field(default=None, repr=False)
    """The timestamp at which `target` was last active."""
    reason: str = field(default="", repr=False)
    """A description of what changed, and of the concepts' performance on the latest rows."""
    features: list[Hashable] = field(default_factory=list, repr=False)
    """The features whose distribution shifted, most significant first."""
    classes: list[Hashable] = field(default_factory=list, repr=False)
    """The classes that were relabelled or whose frequency changed."""
    categories: list[str] = field(default_factory=list, repr=False)
    """The categories and words that `reason` quotes."""
    entity: str | int | None = field(default=None, repr=False)
    """With `group_by`, the name of the entity that changed its concept. A method sets the id, as in `Rows.entity`."""

    def __str__(self) -> str:
        templates = HEADLINE_TEMPLATES if self.entity is None else ENTITY_HEADLINE_TEMPLATES
        headline = (MEMBER_HEADLINE_TEMPLATES if self.of_members else templates).get(self.kind)
        if self.kind == "evict" and "rows_left" in self.evidence:
            headline = "concept {source} was evicted, since its entities and rows moved to other concepts"
        elif headline is None:  # an event kind of a user-defined method
            headline = "{kind} in concept {source}" if self.target is None else "{kind}, concept {source} to {target}"
        template_values = {"outliers": "some", "name": "it is"} | self.evidence | vars(self)
        summary = headline.format_map({key: format_user_value(value) for key, value in template_values.items()})
        if isinstance(requested := self.evidence.get("asked"), str):
            summary += f" as {format_user_value(requested)}"
        if isinstance(pending_count := self.evidence.get("pending_rows"), int):
            summary += f", with {pending_count:,} pending row{'s' * (pending_count != 1)}"
        date_text = (
            "" if self.date is None else f" ({_format_day(self.date)} {self.date.year}{_format_time(self.date)})"
        )
        return f"Row {self.row:,}{date_text}: {summary}{self._format_last_seen()}. {self.reason}".rstrip()

    def without_reason(self) -> "Event":
        """Return a copy without the fields that contain user-supplied feature names, labels and values."""
        return replace(self, reason="", features=[], classes=[], categories=[])

    def _format_last_seen(self) -> str:
        """Return the clause that states when `target` was last active, or an empty string if that is unknown."""
        last_date = self.last_date
        if last_date is None or self.date is None or last_date >= self.date:
            return f", last seen {self.away:,} row{'s' * (self.away != 1)} ago" if self.away else ""
        if self.date - last_date >= MONTH_FORMAT_MIN_AGE:
            return f", last seen in {last_date:%B}" + f" {last_date.year}" * (
                self.date - last_date >= YEAR_FORMAT_MIN_AGE
            )
        if last_date.date() == self.date.date():
            return f", last seen at {last_date:%H:%M}"
        return f", last seen on {_format_day(last_date)}"


def format_user_value(value: object) -> str:
    """Return `value` as truncated text for a message. Blank or non-printable text is escaped with `repr`."""
    text = str(value)[:MAX_QUOTE_LENGTH]
    return text if text.isprintable() and text.strip() else repr(text)


def _format_day(date: datetime) -> str:
    return f"{date.day} {date:%B}"


def _format_time(date: datetime) -> str:
    return "" if date.time() == time() else f", {date:%H:%M}"


@dataclass
class ConceptInfo:
    """A summary of one stored concept."""

    id: int
    """The id used by events, `recall` and `drop`."""
    rows: int
    """The number of rows assigned to the concept."""
    visits: int
    """The number of times that it has been the active concept."""
    last_visit: int
    """The stream index of the last row at which it was the predicted concept."""
    accuracy: float | None
    """Its recent prequential accuracy. None before its first label, and for regression."""
    name: str | None = None
    """The name passed to `remember`, if any."""


@dataclass
class Forecast:
    """A forecast of the next concept change."""

    concept: int
    """The id of the most probable next concept."""
    probability: float
    """The probability that `concept` is the next concept."""
    rows: int
    """The expected number of rows until the change."""
