"""Conversion of stream rows to model inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.files import FileStream


def accepts_images(model: Any) -> bool:
    """Return whether `model` receives images in their original shape instead of as flat rows."""
    return model.module is not None or model.backbone is not None


def to_model_input(model: Any, X: pd.DataFrame, shape: tuple[int, ...]) -> Any:
    """Reshape the flat rows `X` to `shape` if the model accepts images, and apply its backbone if it has one."""
    if len(shape) > 1 and accepts_images(model):
        if X.shape[1] != math.prod(shape):
            raise ValueError(f"the rows have {X.shape[1]:,} values, but the model expects images of shape {shape}")
        return model._precompute_embeddings(X.to_numpy(np.float32).reshape(-1, *shape))
    return model._precompute_embeddings(X)


def check_stream_compatible(model: Any, stream: Stream, shape: tuple[int, ...]) -> None:
    """Run the module or backbone on the first row, so that an incompatible stream raises before the run starts."""
    if not accepts_images(model):
        return
    model.predict_many(first_input := to_model_input(model, next(stream.chunks()).X[:1], shape))
    if model.module is not None and not stream.regression:
        from ocl_recur.preprocessing.input_batch import InputBatch

        output_count = model._input_encoder.validate_batch(InputBatch.from_rows(first_input)).output_count
        class_count = len(
            stream.label_summary.value_counts if isinstance(stream, FileStream) else getattr(stream, "classes", ())
        )
        if class_count > output_count:
            raise ValueError(f"the module has {output_count} outputs, but {stream.name} has {class_count:,} classes")


def concatenate_inputs(batches: Sequence[Any]) -> Any:
    """Concatenate data frames, arrays or batches of backbone embeddings along the rows."""
    if isinstance(batches[0], pd.DataFrame):
        return pd.concat(batches, ignore_index=True)
    if isinstance(batches[0], np.ndarray):
        return np.concatenate(batches)
    return type(batches[0]).from_rows(concatenate_inputs([batch.data for batch in batches]))  # backbone embeddings
