"""The base class for hyperparameters that users can override with `options=`."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from ocl_recur.core.validation import check_boolean, check_parameter
from ocl_recur.state import Stateful

NUMERIC_CONSTRAINTS: dict[Any, tuple[type, str]] = {
    int: (Integral, "a whole number from 0 up"),
    float: (Real, "a number from 0 up"),
}
"""For each numeric field annotation, the accepted type and its description in error messages."""


@dataclass(frozen=True)
class Settings(Stateful, tag="settings-base"):
    """Base class for hyperparameters. A subclass is a frozen dataclass with a default for every field.

    A checkpoint stores a field that equals its default as unset, so that a later release can change the default.
    """

    @classmethod
    def of(cls, options: Mapping[str, Any], owner: str) -> Self:
        """Validate `options` and return the settings that they specify.

        Parameters
        ----------
        options
            Values for any of the fields, by name.
        owner
            The name of the configured component, for error messages.
        """
        fields_by_name = {field.name: field for field in fields(cls)}
        for name, value in options.items():
            if name not in fields_by_name:
                raise ValueError(f"{owner} has no option {name!r}; valid options: {', '.join(fields_by_name)}")
            _check_option(f"the option {name} of {owner}", value, fields_by_name[name])
        return cls(**options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(type(self), name)}


def _check_option(name: str, value: Any, field: Field) -> None:
    """Validate `value` against the annotation of a boolean or numeric `field`. Its default is always valid."""
    if value is field.default:
        return
    field_type = getattr(field.type, "__args__", [field.type])[0]  # `T` for `T | None`
    if field_type is bool:
        check_boolean(name, value)
    elif field_type in NUMERIC_CONSTRAINTS:
        # Unlike `check_integer` and `check_number`, this accepts booleans as 0 and 1.
        number_type, allowed = NUMERIC_CONSTRAINTS[field_type]
        check_parameter(name, value, isinstance(value, number_type) and value >= 0, allowed)  # type: ignore[operator]
