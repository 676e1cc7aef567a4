"""Parsing of a JSON line into features, label, id and weight."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ocl_recur.core.text_parsing import MISSING_MARKERS
from ocl_recur.serving.line_reader import MAX_LINE_BYTES

MAX_IDENTIFIER_LENGTH = 1_000  # characters of an id or a class, which the model stores verbatim


class Record(NamedTuple):
    """A parsed line. A record without features is a delayed label."""

    x: dict[str, Any]
    y: Any
    id: Any
    weight: Any


@dataclass(frozen=True)
class RecordSchema:
    """The role of each key of a record. `outcome.sold` is that literal key if present, else `sold` within `outcome`."""

    label_key: str | None
    id_key: str | None = None
    weight_key: str | None = None
    dropped_keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        keys = [key for key in (self.label_key, self.id_key, self.weight_key) if key is not None]
        if duplicate_key := next((key for key in keys if keys.count(key) > 1), None):
            raise ValueError(f"the label, id and weight keys must be distinct; got {duplicate_key!r} twice")

    def parse_line(self, line: bytes) -> Record:
        """Parse one line. Raise `ValueError` unless it is a UTF-8 JSON object of at most `MAX_LINE_BYTES`.

        >>> RecordSchema("outcome.sold", "order").parse_line(b'{"order": 7, "price": 2.5, "outcome": {"sold": true}}')
        Record(x={'price': 2.5}, y=True, id=7, weight=None)
        """
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(f"the line must be at most {MAX_LINE_BYTES:,} bytes long")
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ValueError("the line is not UTF-8 text") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the line is not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(record, dict):
            raise ValueError("the line is not a JSON object")
        y, id, weight = (key and _pop_nested_key(record, key) for key in (self.label_key, self.id_key, self.weight_key))
        for key in self.dropped_keys:
            _delete_key_path(record, key)
        return Record(record, _normalize_value(y), _normalize_value(id), weight)


def validate_identifier(description: str, value: Any) -> None:
    """Raise `ValueError` if `value` is a container or an oversized string. `description` names it in the message."""
    if isinstance(value, list | dict):
        raise ValueError(f"{description} must be a string or a number; got {json.dumps(value):.60}")
    if isinstance(value, str) and len(value) > MAX_IDENTIFIER_LENGTH:
        raise ValueError(f"{description} must have at most {MAX_IDENTIFIER_LENGTH:,} characters; got {len(value):,}")


def _normalize_value(value: Any) -> Any:
    """Strip whitespace from a string, and convert NaN and missing-value markers to None."""
    if isinstance(value, str):
        return None if (value := value.strip()) in MISSING_MARKERS else value
    return None if value != value else value


def _pop_nested_key(record: dict[str, Any], key: str) -> Any:
    """Remove and return the value at the dotted `key`, and remove each enclosing object that becomes empty."""
    if key in record or "." not in key:
        return record.pop(key, None)
    outer_key, _, inner_key = key.partition(".")
    value = _pop_nested_key(record[outer_key], inner_key) if isinstance(record.get(outer_key), dict) else None
    if record.get(outer_key) in (None, {}):
        record.pop(outer_key, None)
    return value


def _delete_key_path(container: Any, path: str) -> None:
    """Delete every value at or below the dotted `path`, however the record nests it, also in each item of a list.

    >>> record = {"to": [{"email": "a", "age": 1}], "to.email.work": "b", "cc": {"email": "c"}}
    >>> _delete_key_path(record, "to.email"), _delete_key_path(record, "cc.email"), record
    (None, None, {'to': [{'age': 1}]})
    """
    if isinstance(container, list):
        first_key, _, inner_path = path.partition(".")
        for index, item in enumerate(container):
            if first_key != str(index):
                _delete_key_path(item, path)
            elif inner_path:
                _delete_key_path(item, inner_path)
            else:
                container[index] = None
    elif isinstance(container, dict):
        for key in list(container):
            if f"{key}.".startswith(f"{path}."):
                del container[key]
            elif path.startswith(f"{key}."):
                _delete_key_path(container[key], path[len(key) + 1 :])
                if container[key] in (None, {}):
                    del container[key]
