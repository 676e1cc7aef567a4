"""The `predict` command: apply a saved model to a file."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ocl_recur.experiments.config import MethodSpec
from ocl_recur.experiments.decision_rule import DecisionRule, apply_alerts, count_stored_labels
from ocl_recur.experiments.model_factory import create_saved_schema, get_image_shape, get_pixel_ranges, load_model
from ocl_recur.experiments.model_inputs import to_model_input
from ocl_recur.experiments.progress import print_status
from ocl_recur.experiments.quantile_columns import check_regressor, format_quantile_name
from ocl_recur.metrics.probabilities import select_positive_class
from ocl_recur.reporting.trace_columns import PROBABILITY_PREFIX, format_class_label
from ocl_recur.storage.results_directory import check_not_result_file, get_finished_checkpoint_path
from ocl_recur.streams.files import SavedSchema, Table
from ocl_recur.streams.files.writing import check_target, write_batches
from ocl_recur.streams.scenarios.schema import create_feature_names

IMAGE_BATCH_SIZE = 256  # images decoded at a time
PREDICTION_COLUMN = "y_pred"
CONFIDENCE_COLUMN = "y_pred_probability"

InputBatches = Callable[[], Iterable[tuple[pa.RecordBatch, Any]]]
"""Starts a pass over the input, which yields the columns to copy to the output and the model's inputs."""


def predict_file(
    checkpoint_path: Path,
    input_path: str,
    output_path: Path,
    spec: MethodSpec,
    rule: DecisionRule,
    route_by_inputs: bool = False,
    quantiles: Sequence[float] = (),
    **file_options: Any,
) -> int:
    """Write the input rows with their predictions to `output_path`, and return the row count. No training occurs.

    Rows are treated as the next rows of the stream. With `route_by_inputs`, each row is routed to a concept by its own
    inputs instead. `file_options` are the fields of `FileFormatSpec`, and default to those of the last training file.
    """
    check_target(output_path, [input_path, get_finished_checkpoint_path(checkpoint_path)])
    check_not_result_file(output_path)
    model, run_metadata = load_model(checkpoint_path, spec, is_method_explicit="name" in spec.model_fields_set)
    if not (model.rows_seen and getattr(model, "classes", True)):
        raise ValueError(f"the model in {checkpoint_path} has not been trained on any label")
    rule.check_classifier(model)
    check_regressor(model, quantiles)
    if quantiles and (route_by_inputs or Path(input_path).is_dir()):
        raise ValueError("--quantiles are calibrated for a stream's next rows, so not for --any-time or for images")
    saved_schema = create_saved_schema(model, run_metadata)
    shape = get_image_shape(model, run_metadata)
    if Path(input_path).is_dir():
        if not shape:
            raise ValueError(
                f"{input_path} is a directory, but the model in {checkpoint_path} was not trained on images"
            )
        # Images are unordered, so each is routed alone.
        iter_images = partial(_iter_image_batches, model, Path(input_path), shape, get_pixel_ranges(run_metadata))
        return write_batches(output_path, _iter_output_batches(model, iter_images, "any", rule))
    table = Table(input_path, **saved_schema.merge_table_options(**file_options))
    features = saved_schema.match_features(table, table.names)
    if run_metadata.get("records"):
        features = _select_record_features(table, saved_schema, features)
    elif missing_features := [
        name for name in saved_schema.last_nonempty_features or saved_schema.features if name not in features.values()
    ]:
        raise ValueError(f"{table.name} has no column {missing_features[0]!r}, which the model was trained on")
    table.validate_columns(features)
    print_status(*table.describe_assumptions(features))
    table.keep_as_text([name for name in table.names if name not in features])
    probability_names = [PROBABILITY_PREFIX + format_class_label(label) for label in getattr(model, "classes", ())]
    quantile_names = [format_quantile_name(PREDICTION_COLUMN, level) for level in quantiles]
    if reserved_names := {PREDICTION_COLUMN, CONFIDENCE_COLUMN, *probability_names, *quantile_names} & set(table.names):
        raise ValueError(
            f"{table.name} already has a column {min(reserved_names)!r}, which is reserved for the predictions"
        )

    def iter_table_batches() -> Iterator[tuple[pa.RecordBatch, Any]]:
        for batch, X in table.iter_frames(table.names, features, keep_offsets=True):
            yield batch, to_model_input(model, X, shape)

    concept = "any" if route_by_inputs else None
    return write_batches(output_path, _iter_output_batches(model, iter_table_batches, concept, rule, quantiles))


def _iter_image_batches(
    model: Any, directory: Path, shape: tuple[int, ...], pixel_ranges: dict[str, Any]
) -> Iterator[tuple[pa.RecordBatch, Any]]:
    """Yield the paths and the model inputs of the images under `directory`."""
    from ocl_recur.streams.images import check_images, find_image_files, read_image

    if not (paths := find_image_files(directory)):
        raise ValueError(f"there are no images in {directory}")
    check_images(paths, pixel_ranges)
    names = create_feature_names(shape)
    is_grayscale = len(shape) == 2 or shape[0] == 1
    for batch_paths in (paths[start : start + IMAGE_BATCH_SIZE] for start in range(0, len(paths), IMAGE_BATCH_SIZE)):
        pixels = np.stack([read_image(path, shape[-2:], is_grayscale, pixel_ranges).ravel() for path in batch_paths])
        path_columns = {
            "file": [path.relative_to(directory).as_posix() for path in batch_paths],
            "folder": [image_path.parent.name for image_path in batch_paths],
        }
        yield pa.record_batch(path_columns), to_model_input(model, pd.DataFrame(pixels, columns=names), shape)


def _select_record_features(
    table: Table, saved_schema: SavedSchema, known_features: dict[str, Hashable]
) -> dict[str, Hashable]:
    """Map columns to features for a model trained by `live`.

    Its records have varying keys and it does not list its sparse features, so unknown columns are included too.
    """
    non_feature_names = {saved_schema.label, saved_schema.weight, *saved_schema.drop}
    extra_features = [
        name
        for name in table.names
        if name not in {*known_features, *non_feature_names} and not table.columns[name].find_error()
    ]
    list_prefixes = {str(name).rpartition(".")[0] for name in saved_schema.features}
    if list_columns := [
        name
        for name in table.names
        if name in list_prefixes and name not in known_features and table.columns[name].non_missing_count
    ]:
        raise ValueError(
            f"{table.name}: the model was trained on {list_columns[0]!r} as a list, which only `live` supports"
        )
    return known_features | {name: name for name in extra_features}


def _iter_output_batches(
    model: Any, iter_inputs: InputBatches, concept: str | None, rule: DecisionRule, quantiles: Sequence[float] = ()
) -> Iterator[pa.RecordBatch]:
    """Yield each input batch with its prediction columns appended."""
    select_classes = _create_class_selector(model, iter_inputs, concept, rule)
    for batch, X in iter_inputs():
        if hasattr(model, "classes"):
            columns = _create_class_columns(
                model.classes, model.predict_proba_many(X, concept).to_numpy(), select_classes
            )
        else:
            columns = _create_regression_columns(model.predict_many(X, concept))
        if quantiles:
            values = np.atleast_3d(model.predict_quantiles_many(X, quantiles)).T
            columns += [
                (format_quantile_name(name, level), pa.array(values[target, index], from_pandas=True))
                for target, (name, _) in enumerate(columns)
                for index, level in enumerate(quantiles)
            ]
        names, arrays = zip(*columns, strict=True)
        yield pa.record_batch([*batch.columns, *arrays], [*batch.schema.names, *names])


def _create_class_selector(
    model: Any, iter_inputs: InputBatches, concept: str | None, rule: DecisionRule
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from the probabilities of each consecutive batch to its predicted class indices."""
    if not rule.overrides_argmax:
        if rule.positive_name is not None:
            raise ValueError("--positive needs --threshold or --alert-rate")
        return lambda probabilities: probabilities.argmax(axis=1)
    index = model.classes.index(positive_class := _find_positive_class(model, rule))
    if rule.alert_rate is None:
        return lambda probabilities: apply_alerts(probabilities, index, probabilities[:, index] >= rule.threshold)
    # An additional pass ranks the rows. It retains one number per row, whatever the number of classes.
    scores = np.concatenate(
        [model.predict_proba_many(X, concept).to_numpy()[:, index].copy() for _, X in iter_inputs()]
    )
    alert_indices = np.argsort(-scores, kind="stable")[: round(rule.alert_rate * len(scores))]
    if len(alert_indices):
        print_status(
            f"{len(alert_indices):,} rows are predicted as {positive_class!r},"
            f" from a probability of {scores[alert_indices[-1]]:.4g}."
        )
    is_alert = iter(np.isin(np.arange(len(scores)), alert_indices))
    return lambda probabilities: apply_alerts(probabilities, index, np.fromiter(is_alert, bool, len(probabilities)))


def _find_positive_class(model: Any, rule: DecisionRule) -> Hashable:
    """Return the class that `--positive` names, or else the default for the model's stored rows."""
    classes, counts = model.classes, list(count_stored_labels(model).values())
    if len(classes) < 2:
        raise ValueError(f"--threshold and --alert-rate need two classes; the model has only {classes[0]!r}")
    if rule.positive_name is None and any(counts):
        positive_class = classes[select_positive_class(classes, counts)]
        print_status(f"The positive class is {positive_class!r} (set it with --positive).")
    elif (positive_class := rule.find_named_class(classes)) is None:
        class_names = ", ".join(map(format_class_label, classes))
        raise ValueError(f"--positive must be one of {class_names:.200}; got {rule.positive_name!r}")
    return positive_class


def _create_regression_columns(predictions: Any) -> list[tuple[str, pa.Array]]:
    if predictions.ndim == 2:
        return [(f"{PREDICTION_COLUMN}_{name}", pa.array(values)) for name, values in pd.DataFrame(predictions).items()]
    return [(PREDICTION_COLUMN, pa.array(predictions))]


def _create_class_columns(
    classes: list[Hashable], probabilities: np.ndarray, select_classes: Callable[[np.ndarray], np.ndarray]
) -> list[tuple[str, pa.Array]]:
    """Return `(name, values)` for the predicted class, its probability, and the probability of each class."""
    has_uniform_type = len({type(label) for label in classes}) == 1 and not isinstance(classes[0], tuple)
    class_indices = select_classes(probabilities)
    return [
        (PREDICTION_COLUMN, pa.array(classes if has_uniform_type else map(str, classes)).take(class_indices)),
        (CONFIDENCE_COLUMN, pa.array(probabilities[np.arange(len(probabilities)), class_indices])),
        *(
            (PROBABILITY_PREFIX + format_class_label(label), pa.array(column))
            for label, column in zip(classes, probabilities.T, strict=True)
        ),
    ]
