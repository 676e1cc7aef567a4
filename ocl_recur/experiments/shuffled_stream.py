"""A stream's rows in random order, for the bound `joint`."""

from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np
import pandas as pd

from ocl_recur.experiments.results.run_record import Run
from ocl_recur.streams.chunks import Chunk, Stream


class ShuffledStream:
    """Holds all rows of `stream` in memory, and yields them in an order that depends only on `seed`."""

    def __init__(self, stream: Stream, seed: int | None) -> None:
        self.name, self.regression, self.rows = stream.name, stream.regression, stream.rows
        self.concepts = getattr(stream, "concepts", [])
        self.order = np.random.default_rng(seed).permutation(stream.rows)
        chunks = list(stream.chunks())
        self.chunk_size = max(len(chunk.y) for chunk in chunks)
        self.X = pd.concat([chunk.X for chunk in chunks], ignore_index=True)
        self.columns = {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])
            for name in (field.name for field in fields(Chunk))
            if name != "X" and getattr(chunks[0], name) is not None
        }

    def chunks(self) -> Iterator[Chunk]:
        for start in range(0, self.rows, self.chunk_size):
            indices = self.order[start : start + self.chunk_size]
            yield Chunk(self.X.take(indices), **{name: column[indices] for name, column in self.columns.items()})

    def restore_order(self, run: Run) -> Run:
        """Return `run` with its rows in the stream's own order, so that it pairs with the runs of other methods."""
        sample = None if run.sample is None else run.sample.set_axis(self.order[run.sample.index]).sort_index()
        return replace(run, trace=run.trace.take(np.argsort(self.order)), sample=sample)
