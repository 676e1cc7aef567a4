"""Validation of arguments and options. Each error names the parameter, the allowed values and the given value."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

DEFAULT_MAX_INTEGER = 100_000  # bounds batch sizes, window lengths and model counts far above real use


class InvalidParameterError(ValueError, TypeError):
    """A parameter has the wrong type or value. As in scikit-learn, it is both kinds of error."""


def check_parameter(name: str, value: Any, is_valid: bool, allowed: str) -> Any:
    """Return `value` if `is_valid`, and otherwise raise `InvalidParameterError` with the description `allowed`."""
    if not is_valid:
        raise InvalidParameterError(f"{name} must be {allowed}; got {value!r:.200}")
    return value


def check_integer(name: str, value: Any, min_value: int = 1, max_value: int | None = DEFAULT_MAX_INTEGER) -> int:
    """Return `value` as an int in the closed range. `max_value=None` sets no upper bound.

    >>> check_integer("batch", 0)
    Traceback (most recent call last):
    ocl_recur.core.validation.InvalidParameterError: batch must be an integer from 1 to 100000; got 0
    """
    is_valid = _is_number(value, Integral) and min_value <= value and (max_value is None or value <= max_value)
    return int(check_parameter(name, value, is_valid, f"an integer {_format_range(min_value, max_value)}"))


def check_number(name: str, value: Any, min_value: float = 0, max_value: float | None = None) -> float:
    """Return `value` as a float in the closed range. `max_value=None` sets no upper bound."""
    is_valid = _is_number(value, Real) and min_value <= value and (max_value is None or value <= max_value)
    return float(check_parameter(name, value, is_valid, f"a number {_format_range(min_value, max_value)}"))


def check_positive(name: str, value: Any, exclusive_max: float = float("inf")) -> float:
    """Return `value` as a float in the open range from 0 to `exclusive_max`."""
    is_valid = _is_number(value, Real) and 0 < value < exclusive_max
    return float(check_parameter(name, value, is_valid, f"a number above 0 and below {exclusive_max:g}"))


def check_fraction(name: str, value: Any) -> float:
    return check_number(name, value, 0, 1)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    return check_parameter(name, value, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}")


def check_boolean(name: str, value: Any) -> bool:
    return check_parameter(name, value, isinstance(value, bool), "true or false")


def _is_number(value: Any, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def _format_range(min_value: float, max_value: float | None) -> str:
    return f"of at least {min_value}" if max_value is None else f"from {min_value} to {max_value}"
