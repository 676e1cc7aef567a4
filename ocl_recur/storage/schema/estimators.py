"""Estimators, preprocessing, the records that layers share, and the River metrics."""

from collections import deque
from datetime import datetime
from numbers import Integral

import numpy as np

from ocl_recur.state import Stateful
from ocl_recur.storage.schema.declaration import Field, Schema

PENDING_ROW_ARRAYS = (
    *("row", "weight", "forms", "form"),
    *("values", "values lengths", "filled", "filled lengths", "sparse", "sparse lengths"),
)

SCHEMAS = (
    Schema(
        "estimator-base",
        seed="seed",
        method="method",
        categorical="categorical",
        module="module",
        backbone="backbone",
        optimizer="optimizer",
        device="device",
        scale="scale",
        learner="learner",
        buffer="buffer",
        memory="memory",
        budget="budget",
        max_concepts="max_concepts",
        forgetting="forgetting",
        detector="detector",
        distance="distance",
        options="options",
        on_event="on_event",
        _inputs=Field("input_encoder", Stateful),
        _labels=Field("label_encoder", Stateful),
        _method=Field("method_state", Stateful),
        _backbone=Field("backbone_state", Stateful | None),
        _waiting=Field("pending_labels", Stateful),
        _events=Field("event_history", deque),
    ),
    Schema("classifier"),
    Schema("regressor"),
    # These keywords are the keys of its `__getstate__`, not attributes.
    Schema(
        "waiting",
        row_count=Field("position", Integral),
        row_arrays=Field("rows", dict, keys=PENDING_ROW_ARRAYS),
        due_rows=Field("due", np.ndarray),
        due_labels=Field("labels", list),
        pending_id_list=Field("ids", list),
        labelled_id_list=Field("labelled", list),
        labelled_rows=Field("labelled rows", np.ndarray),
    ),
    Schema("backbone", checksum="checksum", reads_text="reads_text", shape="shape", names="names", made="made"),
    Schema(
        "columns",
        table=Field("table", np.ndarray, shape=(4, None)),
        names=Field("names", list),
        counts=Field("counts", np.ndarray | None),
    ),
    Schema(
        "features",
        categorical=Field("categorical", list),
        verbatim=Field("verbatim", list),
        names=Field("names", dict),
        texts=Field("texts", dict),
        unnamed=Field("unnamed", bool),
        matrix_width=Field("matrix_width", Integral),
        columns=Field("columns", Stateful),
        originals=Field("originals", Stateful | None),
    ),
    Schema("classes", admitted="admitted", slots="slots", labels="labels", room="room"),
    Schema("targets", form="form"),
    Schema("label-distance", function="function", labels="labels"),
    Schema(
        "module-inputs",
        network="network",
        shape="shape",
        dtype="dtype",
        names="names",
        width="width",
        outputs="outputs",
    ),
    Schema(
        "originals", features=Field("features", Stateful), rows=Field("rows", dict), needed=Field("needed", Integral)
    ),
    Schema(
        "event",
        kind=Field("kind", str),
        row=Field("row", Integral),
        source=Field("source", Integral),
        target=Field("target", Integral | None),
        since=Field("since", Integral | None),
        evidence=Field("evidence", dict),
        of_members=Field("of_members", bool),
        date=Field("date", datetime | None),
        away=Field("away", Integral | None),
        last_date=Field("last_date", datetime | None),
        reason=Field("reason", str),
        features=Field("features", list),
        classes=Field("classes", list),
        categories=Field("categories", list),
    ),
    Schema("trace-metric", function="function", _rows="_rows"),
    Schema("concept-metric", _next="_next"),
    Schema("context-f1-metric"),
    Schema("forgetting-metric"),
    Schema("return-drop-metric"),
    Schema("recovery-metric"),
    Schema(
        "rows",
        X=Field("X", np.ndarray),
        y=Field("y", np.ndarray),
        row=Field("row", np.ndarray),
        note=Field("note", np.ndarray | None),
        weight=Field("weight", np.ndarray | None),
        sparse=Field("sparse", np.ndarray | None),
    ),
    Schema(
        "sketch",
        scale=Field("scale", np.ndarray, shape=(11, None)),
        signs="signs",
        muted=Field("muted", np.ndarray, shape=(64,)),
        wander=Field("wander", np.ndarray, shape=(3, 64)),
    ),
    Schema("classification", distance="distance"),
    Schema("regression", distance="distance"),
    Schema("settings-base"),
)
