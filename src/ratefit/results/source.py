"""The fitted rows that a result retains, isolated from later edits to the caller's arrays."""

import pickle
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ratefit.data.partitions import InMemoryPartitions, Partitions
from ratefit.formula.chunk import Chunk
from ratefit.formula.model_frame import ModelFrame
from ratefit.memory import detach_array
from ratefit.model.encoding import Encoder
from ratefit.model.partition import EncodedPartition


@dataclass(frozen=True, eq=False)
class Source:
    """The rows as columns (`frame`) and in encoded form (`partitions`).

    A float64 column of `frame` can be a view of the caller's array. Copying every one would double the
    memory of a fit, so a predictor that the design matrix already holds stays a view. Read columns
    through `restore_frame`, which recovers an edited view from the design matrix.
    """

    data: Any  # the caller's argument, from which `with_se` reads other cluster columns
    frame: ModelFrame
    partitions: Partitions[EncodedPartition]
    views: dict[str, tuple[int, float]] = field(default_factory=dict)  # design column index and centre

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.partitions, InMemoryPartitions)

    def restore_frame(self) -> ModelFrame:
        """Return the columns as they were fitted; an edited one is restored to within rounding error."""
        if not self.views:
            return self.frame
        chunks, partitions = self.frame.chunks, self.partitions
        assert isinstance(chunks, InMemoryPartitions) and isinstance(partitions, InMemoryPartitions)
        pairs = InMemoryPartitions(list(zip(chunks.parts, partitions.parts, strict=True)))
        return _replace_chunks(self.frame, pairs.map_partitions(lambda pair: self._restore_chunk(*pair)))

    @np.errstate(all="ignore")
    def _restore_chunk(self, chunk: Chunk, partition: EncodedPartition) -> Chunk:
        numbers, design = dict(chunk.numbers), partition.design
        for name, (index, centre) in self.views.items():
            encoded = design.dense[np.searchsorted(design.dense_indexes, index)]
            is_edited = numbers[name] - centre != encoded
            if is_edited.any():
                numbers[name] = np.where(is_edited, encoded + centre, numbers[name])
        return replace(chunk, numbers=numbers)

    def __getstate__(self) -> dict[str, Any]:
        try:
            data = pickle.dumps(self.data)
        except pickle.PicklingError, AttributeError, TypeError:  # an open file, for example
            data = pickle.dumps(None)
        return vars(self) | {"data": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, data=pickle.loads(state["data"]))


def build_source(
    data: Any, frame: ModelFrame, encoder: Encoder, partitions: Partitions[EncodedPartition]
) -> Source:
    """Copy the columns of an in-memory `frame` that may be views and that the design matrix lacks."""
    if not isinstance(frame.chunks, InMemoryPartitions):
        return Source(data, frame, partitions)
    views, variables = {}, frame.spec.formula.variables
    for term in encoder.design_spec.terms:
        if len(term.parts) == 1 and not term.parts[0].is_factor:
            name, index = variables[term.parts[0].variable].column, term.columns[0]
            # Rounding error could move a transformed value across a threshold, so those are copied.
            if name is not None and name not in frame.spec.numeric:
                views[name] = index, float(encoder.centre[index])

    def copy_columns(chunk: Chunk) -> Chunk:
        numbers = {name: x if name in views else detach_array(x) for name, x in chunk.numbers.items()}
        return replace(chunk, numbers=numbers)

    chunks = frame.chunks.map_partitions(copy_columns)
    return Source(data, _replace_chunks(frame, chunks), partitions, views)


def _replace_chunks(frame: ModelFrame, chunks: Partitions[Chunk]) -> ModelFrame:
    replaced = replace(frame, chunks=chunks)
    vars(replaced)["levels"] = frame.levels  # keep the cache: merging many groups' levels is slow
    return replaced
