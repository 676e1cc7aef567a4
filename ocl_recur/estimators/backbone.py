"""A frozen feature extractor that runs before the input encoder, so that the method receives its embeddings."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ocl_recur.core.text_parsing import parse_value
from ocl_recur.preprocessing.input_batch import NUMERIC_DTYPE_KINDS, InputBatch
from ocl_recur.preprocessing.value_parser import MAX_NESTING_DEPTH, is_nested
from ocl_recur.state import Stateful

if TYPE_CHECKING:
    from ocl_recur.networks.torch.feature_extractor import FeatureExtractor


class EmbeddedBatch(InputBatch):
    """A batch that a model's backbone has already embedded. That model accepts it wherever it accepts `X`."""

    def __getitem__(self, index: slice) -> "EmbeddedBatch":
        part = super().__getitem__(index)
        return EmbeddedBatch(part.data, part._names)


class BackboneEncoder(Stateful, tag="backbone"):
    """Applies a backbone. Checkpoints store no weights, only the metadata to reject other backbones or inputs."""

    caches = ("extractor",)

    def __init__(self) -> None:
        self.extractor: FeatureExtractor | None = None
        self.checksum: int | None = None
        self.is_text_model = False
        self.input_shape: tuple[int, ...] | None = None
        """The row shape of the first training batch. None for a text model."""
        self.feature_names: list[Hashable] = []
        """The feature names of the first training batch, if it was tabular."""
        self.embedding_widths: dict[Hashable, int] = {}
        """The embedding dimension of each text feature."""

    def load_extractor(self, source: Any, device: Any) -> "FeatureExtractor":
        """Return the feature extractor. The first call builds it from `source`, and verifies its weight checksum."""
        if self.extractor is None:
            if source is None:
                raise ValueError("the model was created with a backbone function: pass it to load as backbone=")
            from ocl_recur.networks.torch.feature_extractor import load_feature_extractor  # torch is slow to load

            extractor = load_feature_extractor(source, device)
            if self.checksum not in (None, extractor.checksum):
                raise ValueError("backbone has different weights from the backbone that the model was trained with")
            self.extractor, self.checksum, self.is_text_model = extractor, extractor.checksum, extractor.is_text_model
        return self.extractor

    def get_input_names(self, encoded_names: Sequence[Hashable]) -> list[Hashable]:
        """Return the user's feature names, given the input encoder's names, which include embedding columns."""
        embedding_names = {
            _format_embedding_name(name, index)
            for name, width in self.embedding_widths.items()
            for index in range(width)
        }
        return (
            [name for name in encoded_names if name not in embedding_names]
            if self.is_text_model
            else self.feature_names
        )

    def embed(
        self, batch: InputBatch, extractor: "FeatureExtractor", categorical: Sequence[Hashable], is_training: bool
    ) -> Any:
        """Return the embeddings of `batch`, or for a text model the rows with embeddings appended.

        Features in `categorical` are not embedded as text. The input metadata is recorded only if `is_training`.
        """
        if not len(batch):
            return np.empty((0, 0))
        if self.is_text_model:
            return self._append_text_embeddings(batch, extractor, categorical, is_training)
        names = self.feature_names or (list(batch.names or range(batch.width)) if len(batch.row_shape) == 1 else [])
        X = _to_numeric_array(batch, names)
        if not extractor.resizes_inputs and self.input_shape not in (None, X.shape[1:]):
            raise ValueError(
                f"rows must have the shape {self.input_shape} of the backbone's first batch; got {X.shape[1:]}"
            )
        features = extractor.extract_features(X)
        if is_training and self.input_shape is None:
            self.input_shape, self.feature_names = X.shape[1:], names
        return features

    def _append_text_embeddings(
        self, batch: InputBatch, extractor: "FeatureExtractor", categorical: Sequence[Hashable], is_training: bool
    ) -> Any:
        """Return the rows of `batch` with additional columns for the embedding of each text feature.

        The texts in a list share one feature, and get the mean of their embeddings.
        """
        data = batch.data
        if isinstance(data, list):
            cells: Iterable[tuple] = ((index, *item) for index, row in enumerate(data) for item in row.items())
        else:
            data = pd.DataFrame(data).reset_index(drop=True)
            text_columns = [(name, column.tolist()) for name, column in data.items() if column.dtype.kind in "OU"]
            cells = ((index, name, cell) for name, column in text_columns for index, cell in enumerate(column))
        texts_by_feature: dict[Hashable, list[tuple[int, str]]] = {}
        for index, name, cell in cells:
            for feature, text in _iter_texts(name, cell, categorical):
                texts_by_feature.setdefault(feature, []).append((index, text))
        embedding_frames = []
        for name, entries in texts_by_feature.items():
            row_indices, texts = zip(*entries, strict=True)
            embeddings = extractor.extract_features(texts)
            column_names = [_format_embedding_name(name, index) for index in range(embeddings.shape[1])]
            frame = pd.DataFrame(embeddings, list(row_indices), column_names)
            embedding_frames.append(frame if frame.index.is_unique else frame.groupby(level=0).mean())
            self.embedding_widths |= {name: embeddings.shape[1]} if is_training else {}
        if not isinstance(data, list):
            return pd.concat([data, *embedding_frames], axis=1)
        embedding_records: list[Mapping] = [frame.to_dict("index") for frame in embedding_frames]
        return [
            {**row, **{key: value for records in embedding_records for key, value in records.get(index, {}).items()}}
            for index, row in enumerate(data)
        ]


def _iter_texts(name: Hashable, value: Any, categorical: Sequence[Hashable], depth: int = 0) -> Iterator[tuple]:
    """Yield `(feature, text)` for each text in `value`. A feature's name has the keys of dicts, but no list indices.

    >>> list(_iter_texts("mail", {"parts": [{"body": "Hello", "size": "2.5"}, {"body": "Bye"}]}, ()))
    [('mail.parts.body', 'Hello'), ('mail.parts.body', 'Bye')]
    """
    if name in categorical or depth > MAX_NESTING_DEPTH:  # the input encoder rejects deeper values
        return
    if isinstance(value, str):
        if parse_value(value) is value:
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_texts(f"{name}.{key}", item, categorical, depth + 1)
    elif is_nested(value):
        for item in sorted(value, key=str) if isinstance(value, set | frozenset) else value:
            yield from _iter_texts(name, item, categorical, depth + 1)


def _format_embedding_name(name: Hashable, index: int) -> str:
    return f"{name}[{index}]"


def _to_numeric_array(batch: InputBatch, names: list[Hashable]) -> np.ndarray:
    """Return `batch` as a numeric array. Named features are ordered by `names`, and a numeric array is unchanged."""
    if isinstance(batch.data, np.ndarray) and batch.data.dtype.kind in NUMERIC_DTYPE_KINDS:
        return batch.data
    parsed = batch.parse_columns(batch.names or list(range(batch.width)))
    if parsed.categories:
        raise TypeError(f"feature {next(iter(parsed.categories))!r} holds text, but the backbone accepts only numbers")
    if batch.names is None:
        return parsed.numbers.reshape(len(batch), *batch.row_shape)
    if unknown_names := set(parsed.names).difference(names):
        raise ValueError(
            f"feature {min(unknown_names, key=str)!r} is not one of the numeric features of the backbone's first batch"
        )
    return (
        pd.DataFrame(parsed.numbers, columns=pd.Index(parsed.names, tupleize_cols=False))
        .reindex(columns=names)
        .to_numpy()
    )
