"""Creation and loading of the estimator for a `MethodSpec`."""

import importlib
from collections.abc import Hashable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ocl_recur import methods
from ocl_recur.experiments.config import MethodSpec
from ocl_recur.experiments.named_factories import MODULE_NAMES, NamedModule, NamedOptimizer, restore_named_factories
from ocl_recur.storage.results_directory import get_checkpoint_path
from ocl_recur.streams.files import SavedSchema
from ocl_recur.streams.scenarios.schema import create_feature_names

if TYPE_CHECKING:
    from ocl_recur.estimators.base import BaseEstimator

FORWARDED_ARGUMENTS = {
    "buffer",
    "memory",
    "budget",
    "max_concepts",
    "forgetting",
    "device",
    "batch_size",
    "replay_batch_size",
}
AUGMENTATION_NAMES = {"auto": "auto", "none": None}


def create_model(
    spec: MethodSpec, seed: int, is_regression: bool, has_image_inputs: bool = False, output_count: int = 1
) -> "BaseEstimator":
    """Create a `PoolRegressor` or `PoolClassifier` from `spec`.

    By default, the inputs of a module are scaled unless they are raw images. `output_count` is that of a built-in
    architecture.
    """
    from ocl_recur import PoolClassifier, PoolRegressor
    from ocl_recur.learners import LEARNERS

    if spec.module in MODULE_NAMES and (spec.backbone or not has_image_inputs):
        raise ValueError(f"the module {spec.module} takes images, and not a table or a backbone's features")
    arguments = spec.model_dump(include=FORWARDED_ARGUMENTS, exclude_none=True) | _create_factories(spec, output_count)
    if spec.group_by is not None:
        arguments["group_by"] = _get_group_columns(spec)
    if spec.module is not None:
        arguments["scale"] = (not has_image_inputs or spec.backbone is not None) if spec.scale is None else spec.scale
    learner = spec.learner or "er"
    if learner.startswith("river."):
        arguments["learner"] = _create_river_object(learner, spec.learner_options, seed)
    elif spec.learner_options and (learner in LEARNERS or ":" in learner):
        arguments["learner"] = partial(LEARNERS.get(learner) or methods.import_class(learner), **spec.learner_options)
    else:
        arguments["learner"] = learner
    if spec.detector is not None:
        arguments["detector"] = _create_river_object(spec.detector, {}, seed)
    estimator_class = PoolRegressor if is_regression else PoolClassifier
    options = ({} if spec.steps is None else {"steps": spec.steps}) | spec.options
    return estimator_class(seed=seed, method=spec.name, options=options or None, **arguments)


def _get_group_columns(spec: MethodSpec) -> list[str]:
    """Return the columns of `--group-by`, where an empty name stands for none."""
    return [name for name in spec.group_by or () if name]


def _create_river_object(class_path: str, options: dict[str, Any], seed: int) -> Any:
    """Instantiate a River class, such as `river.tree.HoeffdingTreeClassifier`. An unset seed parameter gets `seed`."""
    module_path, _, class_name = class_path.replace(":", ".").rpartition(".")
    try:
        river_class = (
            getattr(importlib.import_module(module_path), class_name) if module_path.startswith("river.") else None
        )
    except (AttributeError, ImportError):
        river_class = None
    if not (isinstance(river_class, type) and hasattr(river_class, "clone")):
        raise ValueError(f"{class_path!r} is not a River class, such as river.tree.HoeffdingTreeClassifier")
    instance: Any = river_class(**options)
    return instance.clone({"seed": seed}) if instance._get_params().get("seed", seed) is None else instance


def _create_factories(spec: MethodSpec, output_count: int) -> dict[str, Any]:
    """Return the estimator arguments `module`, `backbone`, `optimizer` and `augmentation` that `spec` sets."""
    optimizer_options = (spec.optimizer_options or {}) | (
        {} if spec.learning_rate is None else {"lr": spec.learning_rate}
    )
    if optimizer_options and spec.optimizer is None:
        raise ValueError("learning_rate and optimizer_options need an optimizer, such as --optimizer sgd")
    factories: dict[str, Any] = {}
    if spec.module in MODULE_NAMES:
        factories["module"] = NamedModule(spec.module, output_count)
    elif spec.module:
        factories["module"] = _import_function("module", spec.module, MODULE_NAMES)
    if spec.backbone:
        is_timm = spec.backbone.startswith("timm:")
        factories["backbone"] = (
            spec.backbone if is_timm else _import_function("backbone", spec.backbone, ["timm:resnet18.a1_in1k"])
        )
    if spec.optimizer and ":" in spec.optimizer:
        factories["optimizer"] = partial(_import_function("optimizer", spec.optimizer, ["sgd"]), **optimizer_options)
    elif spec.optimizer:
        factories["optimizer"] = NamedOptimizer(spec.optimizer, optimizer_options)
    if spec.augmentation in AUGMENTATION_NAMES:
        factories["augmentation"] = AUGMENTATION_NAMES[spec.augmentation]
    elif spec.augmentation:
        factories["augmentation"] = _import_function("augmentation", spec.augmentation, AUGMENTATION_NAMES)
    return factories


def _import_function(key: str, name: str, other_names: Iterable[str]) -> Any:
    """Import `FILE.py:FUNCTION` or `module:FUNCTION`, the value of `key`. An error message lists `other_names`."""
    module_path, _, function_name = name.rpartition(":")
    if not module_path:
        raise ValueError(f"{key} must be {', '.join(other_names)} or FILE.py:FUNCTION; got {name!r}")
    if module_path.endswith(".py") and not Path(module_path).is_file():
        raise FileNotFoundError(f"{key} file not found: {module_path}")
    module = (
        methods.import_file(Path(module_path)) if module_path.endswith(".py") else importlib.import_module(module_path)
    )
    if not callable(getattr(module, function_name, None)):
        raise ValueError(f"{module_path} has no function {function_name!r}")
    return getattr(module, function_name)


def load_model(
    path: Path, spec: MethodSpec, is_method_explicit: bool = False
) -> tuple["BaseEstimator", dict[str, Any]]:
    """Load a checkpoint, and return the model and the run metadata saved with it.

    `spec` supplies the user's classes and functions, because a checkpoint never imports user code. If
    `is_method_explicit`, the saved method must be `spec.name`.
    """
    from ocl_recur.estimators import checkpoint

    method_class = methods.find(spec.name) if is_method_explicit else None
    if spec.learner and ":" in spec.learner and not spec.learner.startswith("river."):
        methods.import_class(spec.learner)
    model, extra = checkpoint.read(get_checkpoint_path(path))
    run_metadata = extra["run"] if isinstance(extra, dict) and "run" in extra else {}
    # On images, the pool is an instance of another class.
    if method_class not in (None, type(model._method)) and spec.name != model.method:
        raise ValueError(f"the model in {path} uses the method {type(model._method).__name__}; got {spec.name!r}")
    if spec.group_by is not None and _get_group_columns(spec) != (saved := list(model._entity_index.table.columns)):
        raise ValueError(f"the model in {path} is grouped by {saved}; got --group-by {', '.join(spec.group_by)}")
    factories = restore_named_factories(run_metadata.get("factories", {}))
    factories |= _create_factories(spec, model._input_encoder.output_count or 1)
    network = getattr(model._method.learner, "network", None)
    is_required = {
        "module": model._method.setup.has_fixed_width,
        "backbone": model._backbone and model.backbone is None,
        "augmentation": getattr(network, "augmentation_kind", None) == "function",
    }
    if missing_keys := [key for key, value in is_required.items() if value and key not in factories]:
        raise ValueError(
            f"the model in {path} has a custom {missing_keys[0]}; pass --{missing_keys[0]} FILE.py:FUNCTION"
        )
    device = spec.device or "cpu"
    model._attach_module(factories.get("module"), factories.get("optimizer"), device, factories.get("augmentation"))
    model._attach_backbone(factories.get("backbone"), device)
    return model, run_metadata


def get_image_shape(model: "BaseEstimator", run_metadata: dict[str, Any]) -> tuple[int, ...]:
    """Return the shape of the images that `model` was trained on, or `()` for tabular data."""
    shape = run_metadata.get("shape") or getattr(model._backbone or model._input_encoder, "input_shape", None) or ()
    return tuple(shape) if len(shape) > 1 else ()


def get_pixel_ranges(run_metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the `images.PixelRanges` of a run. A run that did not save them read integer pixels as 16 bits."""
    return dict(run_metadata.get("pixel_ranges", {"I": (0, 2**16)} if run_metadata else {}))


def create_saved_schema(model: "BaseEstimator", run_metadata: dict[str, Any]) -> SavedSchema:
    """Return the schema that makes a new file parse consistently with the training data of `model`."""
    classes = getattr(model, "classes", None)
    string_classes = [label for label in classes or () if isinstance(label, str)]
    columns = {"classes": string_classes} | run_metadata.get(
        "columns", {}
    )  # the other stored keys are the names of options
    return SavedSchema(
        features=model.feature_names
        or (create_feature_names(shape) if (shape := get_image_shape(model, run_metadata)) else []),
        text_features=[str(name) for name in model.text_features],
        is_regression=classes is None,
        has_text_labels=bool(string_classes) if classes else None,
        last_nonempty_features=columns.pop("latest", ()),
        always_empty_features=columns.pop("empty", ()),
        **columns,
    )


def add_categorical_features(model: "BaseEstimator", feature_names: Iterable[Hashable]) -> None:
    """Declare `feature_names` as categorical, except those that `model` already treats as text or categorical."""
    known_names = {*model.text_features, *(model.categorical or ()), *model._entity_index.group_columns}
    if new_names := [name for name in feature_names if name not in known_names]:
        if model.module is not None or (model._backbone and not model._backbone.is_text_model):
            component = "module" if model.backbone is None else "backbone"
            raise ValueError(
                f"the feature {new_names[0]!r} contains text, but the {component} requires numbers; see --drop"
            )
        encoder: Any = model._input_encoder
        model.categorical = encoder.categorical_features = [*encoder.categorical_features, *new_names]
        encoder.reset_transient_state()
