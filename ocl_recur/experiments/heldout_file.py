"""A data file's stream together with the user's own test file, in the form that the held-out evaluation reads."""

from pathlib import Path

import numpy as np
import pandas as pd

from ocl_recur import metrics
from ocl_recur.streams.files import FileStream, SavedSchema
from ocl_recur.streams.scenarios.schedule import Visit

MAX_VISITS = 10_000  # the end of each visit is evaluated, so many more would take days


class FileWithTestSet:
    """The test rows of each concept of `stream`. Unless both files have the concept column, there are no concepts."""

    has_test_set, shape = True, ()

    def __init__(self, stream: FileStream, test_path: Path) -> None:
        self.name, self.rows, self.regression = stream.name, stream.rows, stream.regression
        fields = {key: value for key, value in stream.schema_fields.items() if key not in ("latest", "empty")}
        text_features = [str(name) for name in stream.categorical]
        saved_schema = SavedSchema(stream.features, text_features, stream.regression, bool(fields["classes"]), **fields)
        test_stream = FileStream(test_path, precedent=saved_schema)
        chunks = list(test_stream.chunks())
        self.X = pd.concat([chunk.X for chunk in chunks], ignore_index=True)
        self.y = np.concatenate([chunk.y for chunk in chunks])
        self.concepts: list[str] = []
        self.visits: list[Visit] = []
        self.test_concept_ids = np.zeros(len(self.y), int)
        if stream.concept_column and test_stream.concept_column:
            self._read_concepts(stream, test_stream)

    def _read_concepts(self, stream: FileStream, test_stream: FileStream) -> None:
        stream_concepts, test_concepts = (
            pd.concat([pd.Series(chunk.concept) for chunk in source.chunks()]).convert_dtypes().astype("string")
            for source in (stream, test_stream)
        )
        visits = metrics.visits(stream_concepts.to_numpy(object, na_value=None))
        if len(visits.start) > MAX_VISITS:
            raise ValueError(f"a test set allows at most {MAX_VISITS:,} visits; {self.name} has {len(visits.start):,}")
        self.concepts = list(visits.concept.categories)
        self.visits = list(map(Visit, visits.concept.codes.tolist(), visits.start.tolist(), visits.rows.tolist()))
        self.test_concept_ids = pd.Index(self.concepts).get_indexer(test_concepts)
        if unknown_count := np.count_nonzero(self.test_concept_ids < 0):
            raise ValueError(f"{unknown_count:,} rows of {test_stream.name} belong to no concept of {self.name}")
        if untested_ids := set(range(len(self.concepts))) - set(self.test_concept_ids.tolist()):
            raise ValueError(f"{test_stream.name} has no row of the concept {self.concepts[min(untested_ids)]!r}")

    def held_out(self, concept: int, rows: int | None) -> tuple[pd.DataFrame, np.ndarray]:
        """Return at most `rows` test rows of `concept`, or all of them, shuffled in case the file is sorted."""
        indices = np.random.default_rng(0).permutation(np.flatnonzero(self.test_concept_ids == concept))[:rows]
        return self.X.iloc[indices], self.y[indices]
