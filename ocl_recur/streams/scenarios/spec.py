"""Pydantic models of a scenario's keys, which are the same in TOML and in Python. See docs/scenarios.md."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

# Limits far above real use, so that a typo raises an error immediately instead of exhausting memory.
MAX_CONCEPTS = 1_000
MAX_VISITS = 1_000_000
MAX_ROWS = 10**9
MAX_TRANSITION_ROWS = 10**7
MAX_BLUR_SIGMA = 100
MAX_IMAGE_SIDE_PIXELS = 512
MIN_QUANTILE_RANGE_WIDTH = 0.01  # bounds the cost of rejection sampling from a generator

UnitFraction = Annotated[float, Field(ge=0, le=1)]
RowCount = Annotated[int, Field(ge=1, le=MAX_ROWS)]
ImageSideLength = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE_PIXELS)]
Label = bool | int | float | str


class StrictModel(BaseModel):
    """An immutable settings model that rejects an unknown key and suggests the closest valid one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, raw_config: Any) -> Any:
        for key in raw_config if isinstance(raw_config, Mapping) else ():
            if key not in cls.model_fields:
                matches = difflib.get_close_matches(str(key), cls.model_fields, n=1)
                hint = f"did you mean {matches[0]!r}?" if matches else f"the keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}: {hint}")
        return raw_config


def validate_config[ModelT: BaseModel](model_class: type[ModelT], raw_config: Mapping[str, Any]) -> ModelT:
    """Return `raw_config` as an instance of `model_class`, or raise a one-line `ValueError` that names the bad key."""
    try:
        return model_class.model_validate(raw_config)
    except ValidationError as error:
        # A union reports one error per member type. Prefer the deepest error of a member whose type matched.
        detail = min(
            error.errors(), key=lambda item: (item["type"].endswith(("_type", "literal_error")), -len(item["loc"]))
        )
    path, value = "", raw_config
    for key in detail["loc"]:  # `loc` also contains pydantic's names of union members, which are skipped
        if isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
            path, value = f"{path}[{key}]", value[key]
        elif isinstance(value, Mapping) and isinstance(key, str) and key in value:
            path, value = f"{path}.{key}", value[key]
    if detail["type"] == "missing":
        message = f"{detail['loc'][-1]!r} is missing"
    elif detail["type"] == "value_error":
        message = str(detail["ctx"]["error"])
    else:
        message = f"{detail['msg'][0].lower()}{detail['msg'][1:]}, not {' '.join(repr(detail['input']).split()):.60}"
    raise ValueError(f"{path[1:]}: {message}" if path else message)


ColumnNames = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
MissingMarkers = Annotated[  # `missing = -999` in TOML means the cell text "-999"
    list[str], BeforeValidator(lambda value: [*map(str, value if isinstance(value, list | tuple) else [value])])
]


class FileFormatSpec(StrictModel):
    """The keys of `FileOptions`, which a scenario's source, a run and a sweep all accept."""

    encoding: str | None = None
    categorical: ColumnNames = []
    date_format: str | None = None
    missing: MissingMarkers | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    sheet: str | None = None

    @property
    def file_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(FileFormatSpec.model_fields), exclude_defaults=True)


# The keys that each source type accepts, in addition to the key that selects the type.
_DATASET_KEYS = {"shuffle", "reuse", "held_out", "tasks"}
_TABLE_KEYS = _DATASET_KEYS | {"label", "context", "regression", "drop", "along"}
_SOURCE_KEYS = {
    "generator": {"options", "along"},
    "dataset": _TABLE_KEYS,
    "file": _TABLE_KEYS | {"test", *FileFormatSpec.model_fields},
    "data": _TABLE_KEYS | {"test", "test_context"},
    "images": _DATASET_KEYS | {"size", "grey", "pixel_ranges", "test"},
}


class SourceSpec(FileFormatSpec):
    generator: str | None = None
    dataset: str | None = None
    file: Path | None = None
    images: Path | None = None
    data: Any = None
    test: Any = None
    test_context: Any = None
    options: dict[str, bool | int | float] = {}
    label: Any = None
    context: Any = None
    drop: list[str] = []
    regression: bool = False
    size: ImageSideLength | tuple[ImageSideLength, ImageSideLength] | None = None
    grey: bool = False
    pixel_ranges: dict[str, tuple[float, float]] = {}
    """`images.PixelRanges`. Opening the source adds the missing keys in place."""
    shuffle: bool = True
    reuse: bool = False
    held_out: Annotated[float, Field(ge=0, lt=1)] | None = None
    along: str | None = None
    tasks: Annotated[int, Field(ge=2, le=MAX_CONCEPTS)] | None = None

    @model_validator(mode="after")
    def _validate_source_type(self) -> Self:
        source_types = [key for key in _SOURCE_KEYS if getattr(self, key) is not None]
        if len(source_types) != 1:
            raise ValueError(f"set exactly one of {', '.join(_SOURCE_KEYS)}")
        if invalid_keys := self.model_fields_set - _SOURCE_KEYS[source_types[0]] - set(_SOURCE_KEYS):
            raise ValueError(f"{min(invalid_keys)!r} cannot be used with {source_types[0]!r}")
        if self.test is not None and self.data is None and not isinstance(self.test, str | Path):
            raise ValueError(f"test must be a path, like {source_types[0]}; got {type(self.test).__name__}")
        if self.test is not None and self.held_out:
            raise ValueError("set test or held_out, not both")
        return self


class RegionSpec(StrictModel):
    """The rows in which `feature` lies strictly between `above` and `below`."""

    feature: str
    above: float = float("-inf")
    below: float = float("inf")


class ConceptParameters(StrictModel):
    """The parameters that select which rows a concept samples, and how it transforms them."""

    variant: Annotated[int, Field(ge=0)] | None = None
    context: Label | None = None
    within: tuple[UnitFraction, UnitFraction] = (0.0, 1.0)
    shares: Literal["equal"] | dict[Label, UnitFraction] | None = None
    rotate: float = 0.0
    shift: float = 0.0
    contrast: Annotated[float, Field(gt=0)] = 1.0
    blur: Annotated[float, Field(ge=0, le=MAX_BLUR_SIGMA)] = 0.0
    noise: Annotated[float, Field(ge=0)] = 0.0
    permute: bool = False
    relabel: Annotated[int, Field(ge=2)] | dict[Label, Label] | None = None
    features: Annotated[list[str], Field(min_length=1)] | None = None
    where: RegionSpec | None = None

    @model_validator(mode="after")
    def _validate_quantile_range(self) -> Self:
        if round(self.within[1] - self.within[0], 9) < MIN_QUANTILE_RANGE_WIDTH:
            raise ValueError(
                f"within must be [low, high], at least {MIN_QUANTILE_RANGE_WIDTH} apart; got {list(self.within)}"
            )
        return self


class ConceptSpec(ConceptParameters):
    name: str | None = None
    partial: Annotated[float, Field(ge=MIN_QUANTILE_RANGE_WIDTH, le=1)] = 1.0
    evolves: ConceptParameters | None = None
    blip: bool = False


class ClassAbsenceSpec(StrictModel):
    """A class that does not occur from row `start` up to row `end` (exclusive)."""

    label: Label
    start: Annotated[int, Field(ge=0)] = 0
    end: RowCount | None = None


class ScheduleSpec(StrictModel):
    recurrence: Literal["periodic", "semi-periodic", "random"] = "random"
    visits: Annotated[int, Field(ge=1, le=MAX_VISITS)] = 5
    rows: RowCount | tuple[RowCount, RowCount] | None = None
    order: Annotated[list[tuple[int | str, RowCount]], Field(min_length=1)] | None = None
    transition: Literal["abrupt", "gradual", "incremental"] = "abrupt"
    width: Annotated[int, Field(ge=2, le=MAX_TRANSITION_ROWS)] = 200
    blips: Annotated[int, Field(ge=0, le=MAX_VISITS)] = 0
    blip_rows: RowCount = 10
    absent: list[ClassAbsenceSpec] = []

    @field_validator("transition", mode="before")
    @classmethod
    def _validate_transition(cls, transition: Any) -> Any:
        if transition in ("partial", "evolving"):
            raise ValueError("partial and evolving are set on a concept: `partial = 0.5`, `evolves = { rotate = 90 }`")
        return transition

    @model_validator(mode="after")
    def _validate_key_combination(self) -> Self:
        if self.order and (invalid_keys := self.model_fields_set & {"recurrence", "visits", "rows"}):
            raise ValueError(f"{min(invalid_keys)!r} cannot be used with 'order', which lists every visit")
        if self.transition == "abrupt" and "width" in self.model_fields_set:
            raise ValueError("width needs a gradual or an incremental transition")
        if isinstance(self.rows, tuple) and self.rows[0] > self.rows[1]:
            raise ValueError(f"rows must be an integer or [min, max] with min <= max; got {list(self.rows)}")
        if any(absence.end is not None and absence.end <= absence.start for absence in self.absent):
            raise ValueError("each entry of absent must have end > start")
        return self


class ScenarioSpec(StrictModel):
    name: str = "scenario"
    description: str = ""
    source: SourceSpec
    concepts: (
        Annotated[list[ConceptSpec], Field(min_length=1, max_length=MAX_CONCEPTS)]
        | Annotated[int, Field(ge=1, le=MAX_CONCEPTS)]
        | None
    ) = None
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec)
    shares: Literal["equal"] | dict[Label, UnitFraction] | None = None
    label_noise: UnitFraction = 0.0
