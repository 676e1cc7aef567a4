"""The models behind the fixtures: their arguments, their training, and the queries whose results are recorded.

This module uses only the documented interface, so that it also runs with the release that writes the fixtures.
Fixtures refer to its classes, and to `plain` and `halved`, by name: do not rename those.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from river import drift, tree
from torch import nn

from ocl_recur import PoolClassifier, PoolRegressor
from ocl_recur.learners import DarkReplay, NetworkLearner
from ocl_recur.methods.base import Method
from ocl_recur.methods.baselines import Replay
from ocl_recur.methods.parts.detectors import Alarm, PageHinkley
from ocl_recur.methods.parts.reactive import PlainPool, Reactive
from ocl_recur.rows import joined
from ocl_recur.state import Stateful

VISIT_ROW_COUNT, ROW_COUNT, PROBE_ROW_COUNT = 400, 3200, 12


def create_inputs():
    """Return two features, and a mask of the second concept's rows. `RandomState` is stable across NumPy versions."""
    is_second = np.arange(ROW_COUNT) // VISIT_ROW_COUNT % 2 == 1
    return np.random.RandomState(0).normal(size=(ROW_COUNT, 2)) + 3 * is_second[:, None], is_second


def create_classification_stream():
    X, is_second = create_inputs()
    return X, np.where(np.where(is_second, X[:, 1] < 3, X[:, 0] > 0), "east", "west")


def create_regression_stream(target_format="number"):
    X, is_second = create_inputs()
    y = 50 + 10 * np.where(is_second, -X[:, 1], X[:, 0])
    targets = {"number": y, "vector": np.c_[y, X[:, 0]], "names": pd.DataFrame({"price": y, "units": X[:, 0]})}
    return X, targets[target_format]


def create_table_stream():
    """Return categories, dates, and a feature and a category that first appear mid-stream."""
    (X, y), indices = create_classification_stream(), np.arange(ROW_COUNT)
    frame = pd.DataFrame(X, columns=["a", "b"])
    frame["town"] = np.where((indices > 300) & (indices % 7 == 0), "Zürich", np.where(indices % 3, "Oslo", "Rome"))
    frame["at"] = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")
    frame["late"] = np.where(indices < 450, np.nan, X[::-1, 0])
    return frame, y


def create_text_stream():
    """Return sentences in which one of 20 words determines the label, and a column of numeric codes."""
    words, codes = np.random.RandomState(0).randint(20, size=(2, ROW_COUNT))
    frame = pd.DataFrame({"message": [f"order of item{word} received" for word in words], "shop": codes % 5})
    return frame, np.where(words % 2, "east", "west")


def create_sparse_stream():
    columns = np.random.RandomState(0).randint(40, size=ROW_COUNT)
    X = scipy.sparse.csr_array((np.ones(ROW_COUNT), (np.arange(ROW_COUNT), 97 * columns)), (ROW_COUNT, 5000))
    return X, columns % 2


def create_series_stream():
    """Return an hourly series with a daily season, which only the `history` expert can forecast."""
    hours = np.arange(ROW_COUNT)
    level = np.random.RandomState(0).normal(size=ROW_COUNT).cumsum()
    frame = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")})
    return frame, 100 + level + 10 * np.sin(hours * np.pi / 12)


def create_new_class_stream():
    """Return eight clusters. The second concept swaps two labels, and the last class first appears during it."""
    random_state, (noise, is_second) = np.random.RandomState(1), create_inputs()
    clusters = random_state.randint(np.where(np.arange(ROW_COUNT) < 600, 7, 8))
    X = 6 * np.c_[clusters % 3, clusters // 3] + 0.5 * (noise - 3 * is_second[:, None])
    return X, np.where(is_second & (clusters < 2), 1 - clusters, clusters)


def create_image_stream():
    X, y = create_classification_stream()
    return (X[:, :, None, None] * np.ones((3, 3))).astype(np.float32), y


def plain():
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))


def create_frozen_module():
    return nn.Sequential(nn.Linear(2, 32).requires_grad_(False), nn.ReLU(), nn.Linear(32, 2))


def create_batchnorm_module():
    return nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))


def create_regression_module():
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))


def create_large_module():
    """Return a module with a layer that is large enough to be stored as quantized deltas."""
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def create_cnn():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))


def create_image_backbone():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class SentenceBackbone:
    def encode(self, sentences):
        return np.array([[sum(sentence.encode()) % 2, len(sentence)] for sentence in sentences], np.float32)


def create_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def halved(y, y_pred):
    return 0.5 * (y != y_pred)


class JitteredReplay(NetworkLearner):
    def step(self, state, new, memory, rng):
        batch = new if memory is None else joined([new, memory.sample(32, rng)])
        self.network.step(state, batch.X + rng.normal(scale=0.1, size=batch.X.shape), self.mean_loss(batch.y), rng)


class Likeliest(Reactive):
    def __init__(self, setup, limit=0.5):
        super().__init__(setup, PageHinkley(), zone=32)
        self.limit = limit

    def choose(self, zone):
        probabilities = self.probabilities([concept.model for concept in self.pool], zone.X)
        losses = -np.log(probabilities[np.arange(len(zone)), :, zone.y] + 0.01).mean(axis=0)
        if losses.min() < self.limit:
            self.return_to(self.pool[losses.argmin()], since=zone.row[0], loss=losses.min())
        else:
            self.open_concept(since=zone.row[0], loss=losses.min())


class Centres(Stateful):
    def __init__(self):
        self.by_class = {}


class NearestCentre(Method):
    def __init__(self, setup):
        super().__init__(setup)
        self.centres = Centres()

    def predict_known(self, X):
        similarities = np.zeros((len(X), self.outputs))
        for label, centre in self.centres.by_class.items():
            similarities[:, label] = 1 / (0.01 + np.square(X - centre).sum(axis=1))
        return similarities / similarities.sum(axis=1, keepdims=True)

    def train(self, block):
        for x, label in zip(block.X, block.y.tolist(), strict=True):
            self.centres.by_class[label] = 0.9 * self.centres.by_class.get(label, x) + 0.1 * x


class BlockCounts(NamedTuple):
    block_count: int
    row_count: int


class CountingReplay(Replay, tag="counting-replay"):
    """A subclass of a registered method, with an explicit tag and a named tuple."""

    def __init__(self, setup):
        super().__init__(setup)
        self.user_counts = BlockCounts(0, 0)

    def train(self, block):
        self.user_counts = BlockCounts(self.user_counts.block_count + 1, self.user_counts.row_count + len(block))
        super().train(block)


class ThresholdDetector(PageHinkley):
    """A subclass that has none of its base class's attributes."""

    def __init__(self):
        self.max_error_rate = 0.4

    def reset(self):
        pass

    def update(self, values):
        is_drift = bool(values.mean() > self.max_error_rate)
        return Alarm(is_drift, is_drift * len(values))


class NamedClassifier(PoolClassifier):
    pass


def train(model, X, y):
    model.learn_many(X, y)


def skip_training(model, X, y):
    pass


def train_and_remember(model, X, y):
    model.learn_many(X[:350], y[:350])
    model.remember("before")
    model.learn_many(X[350:], y[350:])


def train_with_pending_labels(model, X, y):
    model.prequential(X[:-3], y[:-3], delay=20)
    for index in range(len(X) - 3, len(X)):
        model.learn_one(X[index], None, id=f"order {index}")


def train_with_weights_and_ids(model, X, y):
    indices = np.arange(len(y))
    model.prequential(X, np.where(indices % 50, y, None), delay=5, w=1 + indices % 2, ids=indices.tolist())


def train_and_annotate(model, X, y):
    model.learn_many(X, y)
    model.deployment = {"site": "north"}


@dataclass
class ModelSpec:
    arguments: dict = field(default_factory=dict)
    create_stream: Callable = create_classification_stream
    train: Callable = train
    estimator_class: type = PoolClassifier
    is_pickled: bool = False
    saved_row_count: int = 523  # inside a block, soon after the first drift
    row_count: int = ROW_COUNT

    @property
    def load_arguments(self):
        """The callables that `load` must be given again."""
        return {name: self.arguments[name] for name in ("module", "optimizer", "backbone") if name in self.arguments}

    def create_trained_model(self):
        (X, y), model = self.create_stream(), self.estimator_class(**{"memory": 150} | self.arguments)
        self.train(model, X[: self.saved_row_count], y[: self.saved_row_count])
        return model

    def query_model(self, model):
        """Return, as JSON data, what the documented interface reports about `model`."""
        X = self.create_stream()[0][self.saved_row_count : self.saved_row_count + PROBE_ROW_COUNT]
        predict = getattr(model, "predict_proba_many", model.predict_many)
        ids = [concept.id for concept in model.concepts] if model.rows_seen else []
        results = {
            "rows_seen": model.rows_seen,
            "features": [str(name) for name in model.feature_names],
            "classes": getattr(model, "classes", None),
            "concept": model.concept,
            "concepts": [[info.id, info.rows, info.visits, info.last_visit, info.name] for info in model.concepts],
            "accuracies": [info.accuracy for info in model.concepts],
            "events": [list(asdict(event).values())[:6] for event in model.events],
            "predictions": np.asarray(predict(X), float).tolist(),
            "predictions_by_concept": [np.asarray(predict(X, concept=id), float).tolist() for id in ids],
        }
        return json.loads(json.dumps(results, default=lambda number: number.item()))

    def compute_resumed_error(self, model):
        """Resume the stream. Return the error rate, or for regression the MAE over the targets' standard deviation."""
        X, y = (column[self.saved_row_count : self.row_count] for column in self.create_stream())
        y_pred, y = model.prequential(X, y).y_pred, np.asarray(y)
        if isinstance(model, PoolClassifier):
            return float(np.mean(y_pred != y))
        return float(np.nanmean(np.abs(y_pred - y) / y.std(axis=0)))


def create_regressor_spec(arguments, create_stream=create_regression_stream):
    return ModelSpec(arguments, create_stream, estimator_class=PoolRegressor)


def shrink_spec(spec):
    """Return `spec` with a small network and a short stream.

    A named method is saved after a concept has returned. The other models go without the router's large network.
    """
    arguments, is_named = spec.arguments, "method" in spec.arguments
    options = {} if is_named else {"routing": False}
    if "module" not in arguments and not hasattr(arguments.get("learner"), "learn_one"):
        options["network"] = {"first": 12, "second": 8, "ramps": 2}
    arguments = arguments | {"options": options | arguments.get("options", {})}
    saved_row_count = 1003 if is_named else spec.saved_row_count
    return replace(spec, arguments=arguments, saved_row_count=saved_row_count, row_count=saved_row_count + 800)


FORMAT_1_METHODS = (
    "pool finetune replay restart learnpp-nse dynse graphpool rcd cpf ecpf ccp escr uclust pccf proseed ficsum select"
)
FORMAT_1_MODELS = {method: ModelSpec({"method": method}) for method in FORMAT_1_METHODS.split()} | {
    "der-balanced": ModelSpec({"learner": partial(DarkReplay, alpha=0.2), "buffer": "balanced"}),
    "mir-recent": ModelSpec({"learner": "mir", "buffer": "recent"}),
    "ewc": ModelSpec({"learner": "ewc"}),
    "ncm": ModelSpec({"learner": "ncm"}),
    "rehearse": ModelSpec({"forgetting": "rehearse"}, train=train_and_remember),
    **{
        name: create_regressor_spec({}, partial(create_regression_stream, name))
        for name in ("number", "vector", "names")
    },
    "module-frozen": ModelSpec({"module": create_frozen_module}),
    "module-batchnorm": ModelSpec({"module": create_batchnorm_module}, train=train_and_remember),
    "module-optimizer": ModelSpec({"module": plain, "optimizer": create_sgd}),
    "module-regressor": create_regressor_spec({"module": create_regression_module}),
    "module-untrained": ModelSpec({"module": plain}, train=skip_training),
    "table": ModelSpec({}, create_table_stream),
    "remembered": ModelSpec({}, train=train_and_remember),
    "waiting": ModelSpec({"options": {"challenger": False}}, train=train_with_pending_labels),
    "untrained": ModelSpec({}, train=skip_training),
    "own-learner": ModelSpec({"learner": JitteredReplay}),
    "own-method": ModelSpec({"method": Likeliest, "options": {"limit": 0.4}}),
    "own-plain-method": ModelSpec({"method": NearestCentre}),
    "river-tree": ModelSpec({"learner": tree.HoeffdingTreeClassifier()}, is_pickled=True),
    "river-detector": ModelSpec({"method": "cpf", "detector": drift.ADWIN()}, is_pickled=True),
    "own-distance": ModelSpec({"module": plain, "distance": halved, "detector": drift.ADWIN()}, is_pickled=True),
    "own-method-pickled": ModelSpec({"method": NearestCentre}, is_pickled=True),
}

FORMAT_2_METHODS = (
    "pmrcd ase pearl odin redlla sun contextrac cdmse cdcms mm-prec blpa cprd prochange mdp nacre icarl dgr fearnet"
    " sdr learn-to-grow ternary-masks slda"
)
CUSTOM_OPTIONS = {
    "pool": {
        **{"devolve": 7.0, "rise": 9.0, "shift": 11.0, "broken_class": 10.0, "lead": 5.0, "rise_and_lead": 6.0},
        **{"blip": 20, "trial": 300, "slow_visit": 2000, "most_patience": 4.0, "signatures": False, "young": 1000},
        **{"snapshot_speaks": False, "challenger": True, "fewest_steps": 2, "most_steps": 4, "calm_block": 32},
        **{"mixing": False, "switch": 0.01, "temper": 0.5, "forecast": False, "routing": False},
        "experts": ["neighbours", "trees"],
        "network": {"first": 10, "second": 6, "ramps": 3, "rate": 0.02, "decay": 0.01, "averaging": 0.5}
        | {"lasso": 0.2, "doubt": 0.1},
    },
    "finetune": {"steps": 2.5},
    "restart": {"detector": "ddm"},
    "rcd": {"detector": "seed", "zone": 24, "scout": False},
    "learnpp-nse": {"batch": 200, "members": 3, "online": False},
    "ficsum": {"selection": "mutual-information"},
    "mdp": {"mode": "sensitive", "drifts": 2},
    "learn-to-grow": {"search": 64, "penalty": 0.1},
    "cprd": {"period": 400, "steer": False},
    "contextrac": {"context": [0], "weight": 0.5},
}
MODULE_OPTIONS = {"rate": 0.2, "pretrained_rate": 0.03, "decay": 0.01, "averaging": 0.5, "doubt": 0.1}
FORMAT_2_MODELS = FORMAT_1_MODELS | {
    **{method: ModelSpec({"method": method}) for method in FORMAT_2_METHODS.split()},
    **{f"{name}-options": ModelSpec({"method": name, "options": options}) for name, options in CUSTOM_OPTIONS.items()},
    **{method: ModelSpec({"method": method, "options": {"units": 32}}) for method in ("ranpac", "yu-webb")},
    **{f"{method}-regressor": create_regressor_spec({"method": method}) for method in ("ecpf", "dynse")},
    "staff": create_regressor_spec({"method": "staff"}),
    "plain-pool": ModelSpec({"method": PlainPool, "detector": PageHinkley()}),
    "budget": ModelSpec({"budget": 300, "max_concepts": 4, "seed": 7, "detector": PageHinkley(threshold=5.0)}),
    "text": ModelSpec({"categorical": ["shop"]}, create_text_stream, train_with_weights_and_ids, saved_row_count=203),
    "sparse": ModelSpec({}, create_sparse_stream),
    "series": create_regressor_spec({}, create_series_stream),
    "new-class": ModelSpec({}, create_new_class_stream, saved_row_count=751),
    "module-images": ModelSpec({"module": create_cnn}, create_image_stream),
    "module-deltas": ModelSpec(
        {"module": create_large_module, "scale": True, "options": {"network": MODULE_OPTIONS | {"exact_weights": 100}}}
    ),
    "image-backbone": ModelSpec({"backbone": create_image_backbone}, create_image_stream),
    "text-backbone": ModelSpec({"backbone": SentenceBackbone}, create_text_stream, saved_row_count=103),
    "own-subclasses": ModelSpec({"method": CountingReplay}, train=train_and_annotate, estimator_class=NamedClassifier),
    "own-detector": ModelSpec({"method": "cpf", "detector": ThresholdDetector()}),
    "pool-pickled": ModelSpec({"learner": partial(DarkReplay, alpha=0.2)}, create_table_stream, is_pickled=True),
    "river-text": ModelSpec({"learner": tree.HoeffdingTreeClassifier()}, create_table_stream, is_pickled=True),
    "new-class-pickled": ModelSpec({}, create_new_class_stream, is_pickled=True, saved_row_count=751),
}
del FORMAT_2_MODELS["vector"], FORMAT_2_MODELS["river-tree"]  # "names" and "river-text" have the same parts
FORMAT_2_MODELS = {name: shrink_spec(spec) for name, spec in FORMAT_2_MODELS.items()} | {"default": ModelSpec()}


def read_expected(version):
    """Return what the release that wrote a format's fixtures recorded of each, by name."""
    return json.loads((Path(__file__).with_name(f"format-{version}") / "expected.json").read_text())
