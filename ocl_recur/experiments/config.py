"""Schemas of the TOML configs of runs and sweeps. docs/commands.md and docs/sweeps.md describe each key."""

# ruff: noqa: RUF012  (pydantic copies a default for each instance)

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from ocl_recur import methods
from ocl_recur.experiments.time_delay import parse_delay
from ocl_recur.streams.scenarios.catalog import get_bundled_directory, read_toml
from ocl_recur.streams.scenarios.spec import (
    ColumnNames,
    FileFormatSpec,
    ImageSideLength,
    RowCount,
    StrictModel,
    validate_config,
)

BUILTIN_CONFIG_DIRECTORY = get_bundled_directory("configs")
MAX_SWEEP_CELLS = 100_000  # months of computation on a large cluster
NETWORK_KEYS = ("module", "backbone")
FACTORY_KEYS = (*NETWORK_KEYS, "learner", "optimizer", "augmentation")  # whose value may be `FILE.py:NAME`
MAX_FOLDS = 100  # ten times the typical fold count

Seed = Annotated[StrictInt, Field(ge=0)]
FoldCount = Annotated[StrictInt, Field(ge=2, le=MAX_FOLDS)]
FoldScheme = Literal["cross", "split"]
ParameterGrid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class NetworkSpec(StrictModel):
    """Keys that can be set for one method, or for all methods of a run or sweep."""

    module: str | None = None
    backbone: str | None = None
    device: str | None = None
    scale: bool | None = None
    budget: StrictInt | None = None
    memory: StrictInt | None = None
    buffer: str | None = None
    learner: str | None = None
    batch_size: StrictInt | None = None
    replay_batch_size: StrictInt | None = None
    steps: StrictInt | float | None = None
    augmentation: str | None = None
    optimizer: str | None = None
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    optimizer_options: dict[str, Any] | None = None
    group_by: ColumnNames | None = None

    def merge_into[M: MethodSpec](self, method: M) -> M:
        """Return a copy of `method` that takes this spec's values for the keys that it does not set."""
        defaults = self.model_dump(include=set(NetworkSpec.model_fields), exclude_none=True)
        return replace_fields(method, defaults | method.model_dump(exclude_defaults=True))


class MethodSpec(NetworkSpec):
    """A method name and estimator arguments. An omitted argument takes the estimator's default."""

    name: str = "pool"
    title: str | None = None
    learner_options: dict[str, Any] = {}
    max_concepts: StrictInt | None = None
    forgetting: str | None = None
    detector: str | None = None
    options: dict[str, Any] = {}

    @property
    def display_name(self) -> str:
        return self.title or self.name.rpartition(":")[2]

    @property
    def accepts_images(self) -> bool:
        return bool(self.module or self.backbone)

    def resolve_paths(self, base_directory: Path) -> "MethodSpec":
        """Return a copy with absolute file paths, importable from any process. The display name is unchanged."""
        name = methods.get_importable_name(self.name, base_directory)
        fields = self.model_dump(include=set(MethodSpec.model_fields))
        fields |= {key: resolve_function_path(fields[key], base_directory) for key in FACTORY_KEYS if fields[key]}
        return validate_config(
            MethodSpec, fields if name == self.name else fields | {"name": name, "title": self.display_name}
        )


def create_method_spec(options: Mapping[str, Any]) -> MethodSpec:
    """Create a spec from command-line `options`. Its `model_fields_set` contains those that were given."""
    fields = {key: options.get(key) for key in NetworkSpec.model_fields} | {"name": options["method"]}
    return validate_config(MethodSpec, {key: value for key, value in fields.items() if value not in (None, [], ())})


def resolve_function_path(name: str, base_directory: Path) -> str:
    """Make the file path in `FILE.py:FUNCTION` absolute. Any other `name` is returned unchanged."""
    module_path, _, function_name = name.rpartition(":")
    if not module_path.endswith(".py"):
        return name
    return f"{(base_directory / Path(module_path).expanduser()).resolve()}:{function_name}"


class EvaluationSpec(StrictModel):
    """Keys that can be set for one stream, or for all streams of a sweep."""

    held_out: bool = False
    held_out_rows: RowCount | None = None
    eval_every: RowCount | None = None
    folds: FoldCount | None = None
    fold_scheme: FoldScheme | None = None


class StreamSpec(FileFormatSpec, EvaluationSpec):
    """A stream and its evaluation settings.

    `source` is a scenario name, a path or an inline scenario config. The fields from `label` on apply to data files.
    """

    source: str | dict[str, Any]
    name: str | None = None
    delay: Annotated[StrictInt | str, AfterValidator(parse_delay)] | None = None
    test: str | None = None
    size: ImageSideLength | None = None
    grey: bool | None = None
    """Like `size`, applies only to an image directory."""
    label: str | None = None
    no_label: bool | None = None
    concept: str | None = None
    time: str | None = None
    drop: ColumnNames = []
    task: Literal["classification", "regression"] | None = None
    weight: str | None = None


class SweepMethodSpec(MethodSpec):
    parameters: ParameterGrid = {}


def _expand_method_shorthand(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _expand_source_shorthand(value: Any) -> Any:
    """Wrap a source name or an inline scenario config as `{"source": value}`."""
    if isinstance(value, Mapping) and isinstance(value.get("source"), Mapping):
        return {"source": value}
    return {"source": value} if isinstance(value, str) else value


def _expand_seed_count(value: Any) -> Any:
    """Expand an integer `n` to the seeds 0 to `n - 1`, truncated just above the limit on sweep cells."""
    return list(range(min(value, MAX_SWEEP_CELLS + 1))) if type(value) is int else value


class RunConfig(StreamSpec, NetworkSpec):
    methods: (
        Annotated[list[Annotated[MethodSpec, BeforeValidator(_expand_method_shorthand)]], Field(min_length=1)] | None
    ) = None
    seed: Seed = 0
    seeds: Annotated[StrictInt, Field(ge=1)] = 1
    """The number of consecutive seeds, from `seed` on."""


class SweepConfig(NetworkSpec, EvaluationSpec):
    description: str = ""
    methods: Annotated[list[Annotated[SweepMethodSpec, BeforeValidator(_expand_method_shorthand)]], Field(min_length=1)]
    scenarios: Annotated[list[Annotated[StreamSpec, BeforeValidator(_expand_source_shorthand)]], Field(min_length=1)]
    seeds: Annotated[list[Seed], BeforeValidator(_expand_seed_count), Field(min_length=1)] = [0]
    parameters: ParameterGrid = {}


def read_config[C: StrictModel](config_class: type[C], path: Path) -> C:
    """Read and validate a TOML file. Validation errors are prefixed with `path`."""
    fields = read_toml(path)
    try:
        return validate_config(config_class, fields)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def replace_fields[C: StrictModel](config: C, overrides: Mapping[str, Any]) -> C:
    """Return a validated copy of `config` with `overrides` applied."""
    return validate_config(type(config), config.model_dump(exclude_defaults=True) | dict(overrides))


def create_run_config(options: Mapping[str, Any]) -> tuple[RunConfig, Path]:
    """Return the run config for command-line `options`, and the base directory of its relative paths.

    If `options["source"]` is a TOML run config, the other options override its values.
    """
    overrides = {key: options[key] for key in RunConfig.model_fields if options.get(key) not in (None, [], ())}
    overrides |= {key: resolve_function_path(overrides[key], Path.cwd()) for key in FACTORY_KEYS if key in overrides}
    if "test" in overrides:
        overrides["test"] = str(Path(overrides["test"]).expanduser().absolute())
    path = Path(options["source"])
    if path.suffix.lower() != ".toml" or isinstance(read_toml(path).get("source"), dict):
        return validate_config(RunConfig, overrides), Path.cwd()
    del overrides["source"]  # the config file specifies the source
    config = replace_fields(read_config(RunConfig, path), overrides)
    if config.methods and (
        network_overrides := {key: overrides[key] for key in NetworkSpec.model_fields if key in overrides}
    ):
        network_overrides |= {"learner_options": {}} if "learner" in overrides else {}
        config = replace_fields(
            config, {"methods": [replace_fields(method, network_overrides) for method in config.methods]}
        )
    return config, path.absolute().parent
