"""The parts of an estimator. Each function edits one in place, while the parts in its fields are in format 1."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_recur.core.hashing import hash_category, hash_feature_name, is_date_part
from ocl_recur.storage.migrations.graph import ClassReference, Part

ARGUMENTS = "seed method module optimizer device learner buffer memory max_concepts forgetting detector distance"
TIMELINE_LENGTH = 4096
SCALER_ROW_COUNT = 11
PERCEPTRON_INPUT_LIMITS = 1.8, 5.0  # the range of the ramps and the clip limit, which were constants
OUTLIER_WIDTH = 32


def is_estimator(attributes: Mapping[str, Any]) -> bool:
    return "_waiting" in attributes


def migrate_part(part: Part) -> None:
    """A user's subclass has a tag of its own, so the classes that can have one are recognized by their fields."""
    if is_estimator(part):
        _migrate_estimator(part)
    elif "entered" in part and "pool" in part:
        _migrate_pool_method(part)
    elif "apprentice" in part and "retired" in part:
        _migrate_ensemble(part)
    elif "remembered" in part and "bank" in part:
        _migrate_pool(part)
    elif part.tag in MIGRATIONS_BY_TAG:
        MIGRATIONS_BY_TAG[part.tag](part)


def migrate_event(event: Part) -> None:
    event.add_missing(of_members=False, date=None, away=None, last_date=None)
    event.add_missing(reason="", features=[], classes=[], categories=[])


def create_concept(ledger: Part, index: int, model: Part, signature: Part, names: dict[str, Any]) -> Part:
    """Return the concept at `index` of a ledger, which kept the statistics of the default method's concepts."""
    old = ledger["concepts"][index]
    label_count, loss, error = old["labels"], old["loss"], old["distance"]
    window = ledger["losses"]["window"]["rows"]
    if index == ledger["live"] and len(window) > label_count:  # a new concept's mean loss was still in the window
        label_count, (loss, error) = len(window), window[len(window) // 2 :, 1:3].mean(axis=0).tolist()
    profile = Part("profile", signature=signature, loss=loss, proven=bool(old["proven"]))
    counters = {name: old[name] for name in ("id", "rows", "visits", "last_visit")}
    return Part(
        "concept",
        model=model,
        profile=profile,
        names=names,
        tested=label_count,
        error=error,
        last_date=None,
        **counters,
    )


def create_store(ledger: Mapping[str, Any], concepts: list[Part], capacity: int, events: list[Part]) -> Part:
    return Part(
        "store",
        concepts=concepts,
        active=concepts[ledger["live"]],
        opened=ledger["next_id"],
        timeline=deque(ledger["timeline"], TIMELINE_LENGTH),
        transitions=ledger["transitions"],
        capacity=capacity,
        events=events,
    )


def create_manager(old: Part, store: Part, settings: Part, sketch: Part) -> Part:
    detector = None if old["detector"] is None else Part("river-detector", detector=old["detector"], suspects=0)
    now = old["ledger"]["now"]
    return Part("manager", store=store, settings=settings, detector=detector, unit=old["ruler"], sketch=sketch, now=now)


def _migrate_estimator(estimator: Part) -> None:
    del estimator["_distance"]
    arguments = {name: estimator.pop(name) for name in (*ARGUMENTS.split(), "options", "on_event")}
    arguments |= {"scale": False, "categorical": None, "backbone": None, "budget": None}
    parts = {name: estimator.pop(f"_{name}") for name in ("inputs", "labels", "waiting", "events", "method")}
    for event in parts["events"] if "retired" in parts["method"] else ():  # an ensemble
        event["of_members"] = True
    user_attributes = dict(estimator)
    estimator.clear()
    estimator.update(parts, estimator=ClassReference(estimator.tag), arguments=arguments, own=user_attributes)
    estimator.tag = "model"


def _migrate_features(features: Part) -> None:
    """Every column is kept, as if it had been allocated at the stream's first row."""
    old = dict(features)
    columns = {
        index: (hash_feature_name(name), name if is_date_part(name) else (name, None))
        for name, index in old["numbers"].items()
    }
    for name, categories in old["categories"].items():
        columns |= {index: (hash_category(name, text), (name, str(text))) for text, index in categories.items()}
    table = np.zeros((4, len(columns)), np.int64)
    table[0], table[3] = [columns[index][0] for index in sorted(columns)], -1
    features.clear()
    features.update(
        categorical=[],
        verbatim=list(old["categories"]),
        names=dict.fromkeys(old["names"], -1),
        texts=dict.fromkeys(old["categories"]),
        unnamed=old["unnamed"],
        matrix_width=0,
        columns=Part("columns", table=table, names=[columns[index][1] for index in sorted(columns)], counts=None),
        originals=None,
    )


def _migrate_pending_rows(queue: Part) -> None:
    """A row that was pending under an id had only its index and its width. Format 2 gives it an empty dtype."""
    delayed, rows_by_id = queue.pop("delayed"), queue["ids"]
    specs = [(X.dtype.str, X.shape[1:]) for _, _, X, _ in delayed] + [
        ("", (width,)) for _, width in rows_by_id.values()
    ]
    spec_indices = {spec: index for index, spec in enumerate(dict.fromkeys(specs))}
    arrays = {
        "row": np.array([row for _, row, _, _ in delayed] + [row for row, _ in rows_by_id.values()], np.int64),
        "weight": np.ones(len(specs)),
        "forms": list(spec_indices),
        "form": np.array([spec_indices[spec] for spec in specs], np.int32),
        "values": np.frombuffer(b"".join(X.tobytes() for _, _, X, _ in delayed), np.uint8),
        "values lengths": np.array([X.nbytes for _, _, X, _ in delayed] + [0] * len(rows_by_id), np.int32),
    }
    for name in ("filled", "sparse"):
        arrays |= {name: np.empty(0, np.uint8), f"{name} lengths": np.zeros(len(specs), np.int32)}
    queue["due"] = np.array([due_row for due_row, _, _, _ in delayed], np.int64)
    queue.update(rows=arrays, labels=[label for _, _, _, label in delayed], ids=list(rows_by_id), labelled=[])
    queue["labelled rows"] = np.empty(0, np.int64)


def _migrate_pool_method(method: Part) -> None:
    """The fields that a published method has gained get the values with which it behaves as it did."""
    concepts, active, start_row = method.pop("pool"), method.pop("active"), method.pop("entered")
    for concept in concepts:
        concept["active"] = concept is active
    ledger = {
        "live": concepts.index(active),
        "next_id": method.pop("opened"),
        "timeline": method.pop("visits") if "late" in method and "space" in method else [(start_row, active["id"])],
        "transitions": method.pop("transitions"),
    }
    method.discard("said")
    method["store"] = create_store(ledger, concepts, method["setup"]["max_concepts"], method["events"])
    method.add_missing(scouting=False, scout=None, scout_lead=Part("lead", count=0.0), mistakes=_create_error_scorer())
    if "confidence" in method and "last_change" in method:  # pccf
        method.add_missing(patience=64)
    elif "network" in method and "elapsed" in method:  # proseed
        method.add_missing(last_change=0)
    elif "usual" in method and "late" in method:  # escr
        outliers = Part("outliers", rows=None, points=np.empty((0, OUTLIER_WIDTH)), gaps=np.empty(0))
        method.add_missing(most=0, novelty=False, ensembles={}, chunk=[], outliers=outliers, told=False)


def _migrate_published_concept(concept: Part) -> None:
    """Its `visits` included the current one."""
    concept["visits"] -= concept.pop("active", 1)
    concept.update(error=1 - concept.pop("accuracy"), rows=0, names={}, last_date=None)


def _migrate_ensemble(ensemble: Part) -> None:
    ensemble.add_missing(mistakes=_create_error_scorer())
    if "beta" in ensemble:  # learnpp-nse
        ensemble.add_missing(online=False, lead=Part("lead", count=0.0), tested=[])


def _create_error_scorer() -> Part:
    return Part("mistakes", classifies=True, scale=np.empty(0), sketch=None)


def _migrate_pool(pool: Part) -> None:
    manager, ledger, bank, blend, named = map(pool.pop, ("manager", "ledger", "bank", "blend", "remembered"))
    pool.discard("preview", "foreign", "decision")
    concepts = []
    for index, (old, signature) in enumerate(zip(ledger["concepts"], ledger["signatures"]["moments"], strict=True)):
        names = {}
        for name in old["names"]:
            state, (buffer, named_signature) = named[name]
            names[name] = Part("knowledge", state=state, buffer=buffer), named_signature
        state = bank["states"][index] if bank["states"] else None
        model = Part("knowledge", state=state, buffer=bank["memories"][old["id"]])
        concepts.append(create_concept(ledger, index, model, signature, names))
    store = create_store(ledger, concepts, pool["setup"]["max_concepts"], pool["events"])
    settings = Part("pool-settings", challenger=bank["challenged"])
    shared = {"store": store, "settings": settings, "setup": pool["setup"]}
    ids = [*(concept["id"] for concept in concepts), -1][: len(blend["belief"])]  # -1 is the challenger
    weights = blend["stacker"][[0, 0, 1]].T * [[1], [1], [1], [1], [0.5]]
    combiner = Part(
        "combiner",
        classifies=manager["ruler"]["classifies"],
        names=["pool", "challenger", "live", "latest-errors: last", "latest-errors: running"],
        weights=np.array([weights, 0 * weights]),
        leads=np.array([[0.0, -3, -3, -3, 0]] * 2),
        outputs=np.zeros((0, 0)),
    )
    pool.update(shared, answered=0, manager=create_manager(manager, store, settings, ledger["signatures"]["sketch"]))
    pool["trainer"] = Part(
        "trainer", forgetting=bank["shelf"], **{name: pool[name] for name in ("rng", "features", "outputs")}, **shared
    )
    pool["predictor"] = Part(
        "predictor",
        belief=Part("belief", ids=ids, shares=blend["belief"], usual=np.array([blend["counters"][2]])),
        combiner=combiner,
        scale=np.zeros((SCALER_ROW_COUNT, pool["features"])),
        experts={},
        now=ledger["now"],
        **shared,
    )


def _extend_scaler(scaler: np.ndarray) -> np.ndarray:
    """Append the centres, which were the means, and the fractions of missing values, which were not tracked."""
    return np.vstack([scaler, scaler[0], np.zeros_like(scaler[0])])


def _migrate_perceptron(network: Part) -> None:
    network.discard("device", "accelerated")
    shape = network["shape"] and (*network["shape"], *PERCEPTRON_INPUT_LIMITS)
    network.update(settings=Part("perceptron-settings"), shape=shape)


def _migrate_perceptron_state(state: Part) -> None:
    state.update(scale=_extend_scaler(state["scale"]), targets=_extend_scaler(state["targets"]))


def _migrate_sketch(sketch: Part) -> None:
    sketch.update(scale=_extend_scaler(sketch["scale"]), wander=np.zeros((3, len(sketch["muted"]))))


def _migrate_module_network(network: Part) -> None:
    network["signature"] = network["signature"] and network["signature"] | {"integers": False}
    network.update(scales_targets=False, deciding=False, output_size=None, steps=0)
    network.update(settings=Part("module-settings"), base=[], pretrained=[])


def _migrate_module_state(state: Part) -> None:
    state.update(average=state["weights"], average_buffers=state["buffers"], delta=None, scale=None, targets=None)
    state.update(steps=(state["moments"] or {}).get("steps", 0), settled=0)


def _migrate_fingerprinter(fingerprinter: Part) -> None:
    fingerprinter.update(selection="fisher", foreign=np.empty((0, len(fingerprinter["low"]))))


MIGRATIONS_BY_TAG = {
    "event": migrate_event,
    "features": _migrate_features,
    "waiting": _migrate_pending_rows,
    "concept": _migrate_published_concept,
    "perceptron": _migrate_perceptron,
    "perceptron-state": _migrate_perceptron_state,
    "sketch": _migrate_sketch,
    "module-network": _migrate_module_network,
    "module-state": _migrate_module_state,
    "fingerprinter": _migrate_fingerprinter,
    "module-inputs": lambda encoder: encoder.update(dtype="float32"),
    "river-learner": lambda learner: learner.update(originals=None),  # its models identify columns by index
}
