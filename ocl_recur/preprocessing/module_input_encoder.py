"""Input encoding for a user's module: the original values, with a fixed shape and dtype."""

import copy
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ocl_recur.preprocessing.dict_rows import DictLayout, count_packed_columns, infer_layout, pack_rows
from ocl_recur.preprocessing.input_batch import NUMERIC_DTYPE_KINDS, InputBatch, replace_inf_with_nan
from ocl_recur.preprocessing.value_parser import ValueParser
from ocl_recur.state import Stateful

MAX_EXACT_FLOAT_INTEGER = 2**53  # float64 represents every integer below this exactly


class ModuleInputEncoder(Stateful, tag="module-inputs"):
    """An encoder with the interface of `FeatureEncoder`. The first batch fixes the shape, dtype and feature order."""

    date_columns, timestamp_column = (), None

    def __init__(self, network: Any) -> None:
        self.network = network
        self.input_shape: tuple[int, ...] | None = None
        self.dtype = "float32"
        self.names: dict[Hashable, int] = {}
        self.width = 0
        self.output_count: int | None = None
        """The number of outputs of the module. None before the first batch."""
        self.layout: DictLayout | None = None
        """How rows are packed, if they are dicts of arrays."""

    def try_encode_one(self, x: Any) -> np.ndarray | None:
        """Encode one row, or return None if the input shape is not fixed yet."""
        return None if self.input_shape is None else self.encode(InputBatch.from_row(x))

    def validate_batch(self, batch: InputBatch) -> "ModuleInputEncoder":
        """Raise an error if `batch` cannot be encoded, and otherwise return the encoder to use for it.

        For the first batch that is a fitted copy, so that this encoder is unchanged if the caller's later checks fail.
        """
        if self.input_shape is not None:
            self.encode(batch)
            return self
        fitted = copy.copy(self)
        if layout := infer_layout(batch):
            if self.network.settings.scale:
                raise ValueError("scale must be False for rows that are dicts of arrays; got True")
            fitted.layout, fitted.width = layout, count_packed_columns(layout)
            fitted.input_shape, has_only_integers = (fitted.width,), all(kind != "float" for kind, _ in layout.values())
        else:
            fitted.input_shape, fitted.width, has_only_integers = (
                batch.row_shape,
                batch.width,
                _has_only_integers(batch),
            )
            if len(batch.row_shape) == 1:
                fitted.names = {name: column for column, name in enumerate(batch.names or range(batch.width))}
            fitted._to_numeric_array(batch)  # report non-numeric values before a shape mismatch
        fitted.dtype, fitted.output_count = fitted._validate_input_spec(has_only_integers)
        fitted.encode(batch)
        return fitted

    def encode(self, batch: InputBatch, start_row: int = 0) -> np.ndarray:
        """Return `batch` as an array with the module's input shape and dtype. `start_row` is ignored."""
        if self.input_shape is None:
            return self.validate_batch(batch).encode(batch)
        X, has_integer_inputs = self._to_numeric_array(batch), self.dtype == "int64"
        # Until the network creates its first state, it uses the input spec that it validated last.
        self._validate_input_spec(has_integer_inputs)
        if not has_integer_inputs:
            with np.errstate(over="ignore"):  # a value that overflows float32 becomes infinite, and then missing
                return replace_inf_with_nan(X.astype(self.dtype, order="C"))
        X = self._to_embedding_ids(batch, X)
        self.network.check_embedding_ids(X)
        return X

    def adapt_factory(self, create_module: Any) -> Any:
        """Return a function like `create_module`, whose modules take the rows that `encode` returns."""
        if self.layout is None or not callable(create_module):
            return create_module
        from ocl_recur.preprocessing.dict_module import DictModuleFactory  # torch is slow to import

        return DictModuleFactory(create_module, self.layout)

    def _validate_input_spec(self, has_integer_inputs: bool) -> tuple[str, int]:
        """Call the network's `validate_input_spec`, after adapting its module to this encoder's layout if necessary."""
        create_module = self.network.module_factory.create_module
        if (attached_layout := getattr(create_module, "layout", None)) != self.layout:
            create_module = create_module if attached_layout is None else create_module.create_module
            self.network.attach_factories(self.adapt_factory(create_module), self.network.optimizer_factory)
        return self.network.validate_input_spec(self.input_shape, has_integer_inputs)

    def _to_numeric_array(self, batch: InputBatch) -> np.ndarray:
        """Return `batch` as a numeric array of shape (rows, *input_shape), with NaN for absent features."""
        if self.layout is not None:
            return pack_rows(batch, self.layout, self.dtype)
        if batch.names is None and batch.row_shape != self.input_shape:
            raise ValueError(
                f"rows must have the shape {self.input_shape} of the module's first batch; got {batch.row_shape}"
            )
        if isinstance(batch.data, np.ndarray) and batch.data.dtype.kind in NUMERIC_DTYPE_KINDS:
            return batch.data
        names = list(self.names) if batch.names is None else batch.names
        names, numbers, categories = batch.parse_columns(names, ValueParser(numeric_features=frozenset(names)))
        if categories:
            raise TypeError(f"feature {next(iter(categories))!r} holds text, but a module accepts only numbers")
        if unknown_names := [name for name in names if name not in self.names]:
            raise ValueError(
                f"feature {unknown_names[0]!r} is not one of the numeric features of the module's first batch"
            )
        X = np.full((len(batch), self.width), np.nan)
        X[:, [self.names[name] for name in names]] = numbers
        return X.reshape(len(batch), *self.input_shape or ())

    def _to_embedding_ids(self, batch: InputBatch, X: np.ndarray) -> np.ndarray:
        """Convert `X`, the numeric array of `batch`, to int64 ids, with 0 for missing values."""
        if X.dtype.kind != "f":
            return X.astype(np.int64, order="C")
        X = np.where(is_present := np.isfinite(X), X, 0)
        if len(invalid_values := X[(X % 1 != 0) | (np.abs(X) > 2**63)]):
            raise ValueError(
                f"the module has an embedding layer, so its inputs must fit int64; got {invalid_values[0]}. "
                "If it also accepts non-integer values, pass floats starting with the first row"
            )
        if batch.names is not None and np.abs(X).max() >= MAX_EXACT_FLOAT_INTEGER:
            # The conversion to float rounded these ids, so read them again from the original data.
            X = np.where(is_present, pd.DataFrame(batch.data, dtype=object).reindex(columns=list(self.names)), 0)
        return X.astype(np.int64, order="C")


def _has_only_integers(batch: InputBatch) -> bool:
    if isinstance(data := batch.data, list):
        return all(isinstance(value, Integral) for record in data for value in record.values() if value is not None)
    return all(dtype.kind in "iu" for dtype in (data.dtypes if isinstance(data, pd.DataFrame) else [data.dtype]))
