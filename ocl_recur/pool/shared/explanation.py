"""Computation of `Event.reason` for a switch between the concepts of a shared network."""

from typing import Any

import numpy as np

from ocl_recur.events import Event, format_user_value
from ocl_recur.methods.base import Setup
from ocl_recur.pool.explain.formatting import format_label_mapping
from ocl_recur.pool.shared.contexts import ENERGY_NAMES, ContextTracker
from ocl_recur.pool.shared.labellings import LabellingTracker

MIN_MAPPING_PROBABILITY = 0.8  # below this, a label's class is too uncertain to name
MIN_FREQUENCY_RATIO, MIN_CLASS_ROWS = 3.0, 2  # for a class to count as more frequent
MIN_REPORTED_EVIDENCE = 4.0  # nats
MAX_NAMED_CLASSES = 5


def explain_switch(
    event: Event, source: Any, target: Any, contexts: ContextTracker, labellings: LabellingTracker, setup: Setup
) -> None:
    """Set the reason and the classes of `event`. `source` and `target` are the two concepts' keys."""
    clauses, classes = [], list[int]()
    if source.head != target.head:
        before, after = labellings.mappings[source.head], labellings.mappings[target.head]
        is_certain = np.minimum(before.max(axis=0), after.max(axis=0)) >= MIN_MAPPING_PROBABILITY
        pairs = zip(before.argmax(axis=0)[is_certain].tolist(), after.argmax(axis=0)[is_certain].tolist(), strict=True)
        mapping = {old: new for old, new in pairs if old != new}
        clauses.append(format_label_mapping(mapping, setup) if mapping else "the same images now have other labels")
        classes += mapping
    indices = [contexts.ids.index(key.context_id) for key in (source, target)]
    if float(event.evidence.get("class_frequencies", 0)) >= MIN_REPORTED_EVIDENCE:
        (before, after), counts = contexts.get_class_frequencies()[indices], contexts.get_class_counts()[indices[1]]
        is_risen = (after >= MIN_FREQUENCY_RATIO * before) & (counts >= MIN_CLASS_ROWS)
        risen = [index for index in np.argsort(before - after).tolist() if is_risen[index]]
        names = ", ".join(format_user_value(setup.get_class_label(index)) for index in risen[:MAX_NAMED_CLASSES])
        clauses.append(f"more of the images are of class {names}" if risen else "the class frequencies have changed")
        classes += risen
    elif float(event.evidence.get("appearance", 0)) >= MIN_REPORTED_EVIDENCE:
        before, after = contexts.get_descriptor_shifts()[indices]
        shifts = (after - before) / np.sqrt(contexts.estimate_gaussian()[1].diagonal())
        column = int(np.abs(shifts).argmax()) - len(shifts)
        if -column <= len(ENERGY_NAMES):
            clauses.append(f"the images have {'more' if shifts[column] > 0 else 'less'} {ENERGY_NAMES[column]}")
        else:
            clauses.append("the images' brightness or colour has changed")
    reason = "; ".join(clauses) or "the images and their classes have changed a little"
    event.reason = f"{reason[0].upper()}{reason[1:]}."
    event.classes = [setup.get_class_label(index) for index in dict.fromkeys(classes)]
