"""The rules for the names that `remember` gives to concepts, which both pools follow."""

from ocl_recur.concepts.store import Concept, ConceptStore

RESERVED_CONCEPT_SLOTS = 2  # never named: one for the active concept, and one for a concept to evict
MAX_NAMES = 1_000  # bounds memory, since each name holds a copy of the model


def check_name_capacity(store: ConceptStore, name: str, concept_id: int, has_labels: bool) -> None:
    """Raise `ValueError` unless the concept `concept_id` can be remembered as `name`."""
    if not has_labels:
        raise ValueError("cannot remember a concept before the model has learned a labelled row")
    if len({name}.union(*(concept.named_snapshots for concept in store.concepts))) > MAX_NAMES:
        raise ValueError(f"cannot remember {name!r}: the limit is {MAX_NAMES:,} names; drop one, or reuse it")
    named_ids = {concept.id for concept in store.concepts if concept.named_snapshots.keys() - {name}}
    max_named_count = max(store.capacity - RESERVED_CONCEPT_SLOTS, 0)
    if len(named_ids | {concept_id}) > max_named_count:
        raise ValueError(
            f"cannot remember {name!r}: max_concepts={store.capacity} allows at most "
            f"{max_named_count} remembered concepts"
        )


def has_other_names(concept: Concept, id_or_name: int | str) -> bool:
    """Return whether `drop(id_or_name)` must keep `concept` for its other names. For an id, raise `ValueError`."""
    other_names = [name for name in concept.named_snapshots if name != id_or_name]
    if other_names and not isinstance(id_or_name, str):
        raise ValueError(
            f"concept {id_or_name} is remembered as {other_names[-1]!r}: call recall({other_names[-1]!r}) to undo"
            " what it has learned since, or drop each of its names to delete it"
        )
    return bool(other_names)
