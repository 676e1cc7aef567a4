"""The Avalanche plugin, which was one object in format 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_recur.storage.migrations.format1.models import SCALER_ROW_COUNT, create_concept, create_manager, create_store
from ocl_recur.storage.migrations.graph import Part

SKETCH_WIDTH = 64


def is_plugin(attributes: Mapping[str, Any]) -> bool:
    return attributes.keys() >= {"mem_size", "memories", "untaught"}


def migrate_plugin(plugin: Part) -> None:
    """Wide rows were hashed differently, so the input statistics start empty: `load_checkpoint` recomputes them."""
    old, ledger = dict(plugin), plugin["manager"]["ledger"]
    active_state = Part("model-snapshot", tensors={}, moments={}) if old["snapshots"] is not None else None
    concepts = []
    for index, concept in enumerate(ledger["concepts"]):
        id = concept["id"]
        model = Part("knowledge", state=old["states"].get(id, active_state), buffer=old["memories"][id])
        signature = Part(
            "signature", count=np.zeros(1), sums=np.zeros((1, 0)), products=np.zeros((0, 0)), steps=np.zeros(0)
        )
        concepts.append(create_concept(ledger, index, model, signature, {}))
    store = create_store(ledger, concepts, ledger["max_concepts"], old["events"])

    rng, task, settings = old["rng"], Part("classification", distance=None), Part("pool-settings", challenger=False)
    options = {name: old["rehearsal"][name] for name in ("rows", "extra_steps", "owed")}
    replay = Part("strategy-replay", rng=rng, X=None, joined=0, **options)
    sharing = Part("shared-replay", store=store, rng=rng, room=None, allowed=0.0, agreeing=[], verdicts={})
    sharing.update(rehearsed=[store["active"]["model"]["buffer"]], chances=np.ones(1))
    learner = Part("strategy-learner", rehearsal=replay, memory=sharing)
    setup = Part("setup", learner=learner, task=task, seed=0, buffer="reservoir", fixed_width=False, calendar=())
    setup.update(memory=old["mem_size"], max_concepts=ledger["max_concepts"])
    forgetting = Part("restore-in-place", learner=learner, task=task)
    shared = {"learner": learner, "setup": setup, "forgetting": forgetting, "store": store}

    trainer = Part("strategy-trainer", settings=settings, rng=rng, features=0, outputs=0, challenger=None, **shared)
    trainer.update(recent=old["recent"], polished=old["polished"] and tuple(old["polished"]))
    trainer["snapshots"] = old["snapshots"] or Part("snapshots", learned=0, held=[(0, 0, None)], reached=0)
    sketch = Part("sketch", scale=np.zeros((SCALER_ROW_COUNT, 0)), signs=np.ones(0))
    sketch.update(muted=np.zeros(SKETCH_WIDTH, bool), wander=np.zeros((3, SKETCH_WIDTH)))
    manager = create_manager(old["manager"], store, settings, sketch)
    pool = Part("strategy-pool", rehearsal=replay, trainer=trainer, manager=manager, sharing=sharing, **shared)
    pool.update({name: old[name] for name in ("rows_seen", "shape", "waiting", "pace", "untaught")})

    plugin.clear()
    plugin.update(rehearsal=replay, pool=pool, places=np.arange(0))
    plugin["evaluation"] = Part("routed-predictor", pool=pool, manager=manager, store=store)
    plugin["epochs"] = Part("later-epochs", pool=pool, first_row=0, minibatches={})
