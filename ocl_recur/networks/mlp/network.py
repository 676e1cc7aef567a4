"""A small MLP that standardizes its inputs, and grows when a new feature or class appears."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from ocl_recur.core.jit import as_kernel_array
from ocl_recur.core.settings import Settings
from ocl_recur.core.tasks import Task
from ocl_recur.networks.loss import HUBER_DELTA_FACTOR, MIN_NOISY_LABEL_WEIGHT, LossSpec, QuadraticPenalty
from ocl_recur.networks.mlp import kernels, training
from ocl_recur.networks.mlp.kernels import LAYER_COUNT, MLPShape, ParameterRow
from ocl_recur.networks.mlp.matrix_product import PADDING
from ocl_recur.networks.schedule import AVERAGING_DECAY_ROWS, LEARNING_RATE_DECAY_ROWS, MAX_SCHEDULE_ROWS
from ocl_recur.preprocessing import scaling
from ocl_recur.rows import Rows, pad_columns
from ocl_recur.state import Stateful

FEATURE_COUNT_INDEX, OUTPUT_COUNT_INDEX = map(MLPShape._fields.index, ("feature_count", "output_count"))
# Uniform initialization gains: small in the first layer, where many inputs may be irrelevant, and He's in the second.
INIT_GAINS = (0.7, 6**0.5)
MAX_TOTAL_RAMPS = 72  # ramp inputs of all features together
MAX_RAMP_FEATURES = 32  # a network that starts with more features has no ramps
MAX_FULL_RATE_FEATURES = 64  # above this, the learning rate falls with the square root of the feature count
ADAM_BETAS = (0.3, 0.95)  # little momentum, because a state takes only a few steps before it is evaluated again
ADAM_EPSILON = 1e-8
LASSO_DOUBLING_ROWS = 1000  # the lasso strength is multiplied by 1 + schedule position / this value
MAX_LASSO_FACTOR = 4.0  # upper bound on that multiplier
MIN_RECENTERING_SCALES = 2.5  # a feature whose median is this far off has most values beyond the ramps
NEW_CLASS_BIAS_OFFSET = -2.0  # logit of a class that a state has not trained on, relative to the mean logit
NEAREST_CLASS_MARGIN = 0.5  # at its first training row, a class's logit starts this far below the predicted class's

EMPTY_MATRIX, EMPTY_VECTOR, EMPTY_PENALTY = np.empty((0, 0)), np.empty(0), np.empty(0, np.float32)
EMPTY_INDICES = np.empty(0, np.int64)
AVERAGE_ROW = ParameterRow.AVERAGE.value  # NumPy indexes faster with a plain integer

_get_cache_token = attrgetter("cache_token")


@dataclass(frozen=True)
class MLPSettings(Settings, tag="perceptron-settings"):
    """Hyperparameters of the built-in network. The field names are the keys of `options={"network": ...}`."""

    first: int = 48
    """Units in the first hidden layer."""
    second: int = 32
    """Units in the second hidden layer. Larger layers cost time, and gain little on a few thousand rows per concept."""
    ramps: int = 8
    """Piecewise linear inputs per feature, with which one weight represents a threshold on that feature."""
    rate: float = 0.009
    """AdamW's learning rate."""
    decay: float = 0.05
    """AdamW's weight decay."""
    averaging: float = 0.35
    """The update rate of the weights' moving average, which is used for prediction."""
    lasso: float = 0.1
    """The strength of the group lasso on each input's weights, as a multiple of the learning rate."""
    doubt: float = 0.3
    """`LossSpec.label_noise` after the warm-up. It discounts improbable labels, which keeps class boundaries sharp."""


class MLPState(Stateful, tag="perceptron-state"):
    """The weights, optimizer state and scalers of one `MLPNetwork` model."""

    caches = ("cache_token",)

    def __init__(
        self,
        shape: MLPShape,
        parameter_state: np.ndarray,
        input_scaler_state: np.ndarray,
        target_scaler_state: np.ndarray,
    ) -> None:
        self.dimensions = (shape.feature_count, shape.output_count)
        self.parameter_state = parameter_state
        """`ParameterRow` × flat weights."""
        self.input_scaler_state = input_scaler_state
        self.target_scaler_state = target_scaler_state
        """Has no columns in classification."""
        self.step_count = 0
        self.schedule_position = 0
        self.cache_token: object = None
        """Identifies this state's entry in `MLPNetwork.stacked_states`. Any modification resets it to None."""
        self.reset_transient_state()

    def reset_transient_state(self) -> None:
        self.unseen_classes: list[int] = []
        """The classes that have an output, but that this state has never trained on."""


class MLPNetwork(Stateful, tag="perceptron"):
    """An MLP with two hidden ReLU layers on standardized inputs, trained with AdamW. It always runs on the CPU."""

    has_low_step_cost = True
    caches = ("stacked_states", "cache_tokens", "predicts_with_midpoint")

    def __init__(self, task: Task, settings: MLPSettings | None = None) -> None:
        self.is_classification = task.is_classification
        self.settings = settings or MLPSettings()
        self.shape: tuple = ()
        """An `MLPShape` as a plain tuple, or empty before the first `resize`."""
        self.step_count = 0
        self.date_columns: list[int] = []
        """The columns that hold date parts, such as the hour or the weekday."""
        self.stacked_states: tuple[np.ndarray, np.ndarray] | None = None
        """The averaged weights and the input scalers of the states of the last `forward` call, as two arrays."""
        self.cache_tokens: list[object] | None = None
        self.predicts_with_midpoint = False
        """See `TorchLearner`."""

    @property
    def feature_count(self) -> int:
        return self.shape[FEATURE_COUNT_INDEX]

    @property
    def output_count(self) -> int:
        return self.shape[OUTPUT_COUNT_INDEX]

    def resize(self, feature_count: int, output_count: int) -> None:
        if self.shape:
            shape = MLPShape(*self.shape)._replace(feature_count=feature_count, output_count=output_count)
        else:
            max_ramps = MAX_TOTAL_RAMPS // max(feature_count, 1) if feature_count <= MAX_RAMP_FEATURES else 0
            ramp_count = min(self.settings.ramps, max_ramps)
            shape = MLPShape(feature_count, 0, ramp_count, self.settings.first, self.settings.second, output_count)
        shape = shape._replace(ramp_feature_count=min(feature_count, MAX_RAMP_FEATURES))
        self.shape, self.cache_tokens = tuple(shape), None

    def create_state(self, rng: np.random.Generator) -> MLPState:
        shape = MLPShape(*self.shape)
        parameter_state = np.zeros((len(ParameterRow), _count_parameters(shape)), np.float32)
        w1, b1, w2, b2, *_ = kernels.get_layer_views(parameter_state[ParameterRow.WEIGHTS], self.shape)
        # The ramps' weights start at zero, and so grow only where they reduce the loss.
        feature_weights = w1[_count_ramp_inputs(shape) :]
        for weight, bias, gain in zip((feature_weights, w2), (b1, b2), INIT_GAINS, strict=True):
            bound = gain * max(len(weight), 1) ** -0.5
            weight[:], bias[:] = rng.uniform(-bound, bound, weight.shape), rng.uniform(-bound, bound, bias.shape)
        parameter_state[ParameterRow.AVERAGE] = parameter_state[ParameterRow.WEIGHTS]
        return MLPState(
            shape,
            parameter_state,
            scaling.create_scaler_state(shape.feature_count),
            scaling.create_scaler_state(0 if self.is_classification else shape.output_count),
        )

    def copy(self, state: MLPState) -> MLPState:
        snapshot = MLPState(
            MLPShape(*self.shape),
            state.parameter_state.copy(),
            state.input_scaler_state.copy(),
            state.target_scaler_state.copy(),
        )
        snapshot.dimensions, snapshot.unseen_classes = state.dimensions, state.unseen_classes
        snapshot.step_count, snapshot.schedule_position = state.step_count, state.schedule_position
        return snapshot

    def forward(self, states: Sequence[MLPState], X: np.ndarray) -> np.ndarray:
        outputs = self.compute_activations(states, X, LAYER_COUNT, self.shape[OUTPUT_COUNT_INDEX])
        if self.is_classification:
            return outputs
        target_scalers = np.array([state.target_scaler_state for state in states])
        return outputs * target_scalers[:, scaling.SCALE] + target_scalers[:, scaling.CENTER]

    def compute_activations(self, states: Sequence[MLPState], X: np.ndarray, depth: int, width: int) -> np.ndarray:
        """Return rows × states × `width` activations of the layer at `depth`; see `kernels.forward_states`."""
        if list(map(_get_cache_token, states)) != (self.cache_tokens or ())[: len(states)]:
            self._update_stacked_states(states)
        assert self.stacked_states is not None
        activations = np.empty((len(X), len(states), width), np.float32)
        kernels.forward_states(*self.stacked_states, as_kernel_array(X), self.shape, depth, activations)
        return activations

    def compute_embeddings(self, state: MLPState, X: np.ndarray) -> np.ndarray:
        return self.compute_activations([state], X, LAYER_COUNT - 1, MLPShape(*self.shape).second_hidden_size)[:, 0]

    def update_scalers(self, state: MLPState, new_rows: Rows) -> None:
        self._resize_in_place(state)
        training.update_scalers(
            _get_arrays(state),
            as_kernel_array(new_rows.X),
            EMPTY_MATRIX if self.is_classification else as_kernel_array(new_rows.y),
            np.array(self.date_columns) if self.date_columns else EMPTY_INDICES,
        )

    def recenter_inputs(self, state: MLPState, X: np.ndarray) -> None:
        """Move the center of each feature that is far from its values in `X` to their median.

        The scaler would take thousands of rows to follow, during which the ramps are saturated and the inputs drift.
        """
        self._resize_in_place(state)
        scaler_state = state.input_scaler_state
        low, median, high = np.quantile(pad_columns(X, self.feature_count), [0.25, 0.5, 0.75], axis=0, method="lower")
        shifts = median - scaler_state[scaling.MEAN]
        is_distant = (low < median) & (median < high)  # not an indicator, and without missing values
        is_distant &= abs(shifts) * scaler_state[scaling.INVERSE_SCALE] > MIN_RECENTERING_SCALES
        for field in (scaling.CENTER, scaling.MEAN):
            scaler_state[field, is_distant] += shifts[is_distant]

    def set_schedule_position(self, state: MLPState, row_count: int) -> None:
        state.schedule_position = min(row_count, MAX_SCHEDULE_ROWS)

    def step(
        self,
        state: MLPState,
        X: np.ndarray,
        loss: LossSpec,
        rng: np.random.Generator,
        penalty: np.ndarray | QuadraticPenalty | None = None,
        step_count: int = 1,
        averaging_rate: float | None = None,
    ) -> None:
        self._resize_in_place(state)
        if state.unseen_classes:
            self._initialize_new_classes(state, X, loss.y.tolist())
        if isinstance(penalty, QuadraticPenalty):
            penalty = _compute_penalty_gradient(state, penalty)
        penalty_gradient = EMPTY_PENALTY if penalty is None else penalty.astype(np.float32)
        batches = EMPTY_MATRIX, as_kernel_array(X), np.arange(len(X))
        self._run_steps(state, batches, self._pack_loss(state, loss), penalty_gradient, step_count, averaging_rate)

    def step_with_replay(
        self,
        state: MLPState,
        new_rows: Rows,
        stored_rows: Rows,
        replay_indices: np.ndarray,
        label_noise: float,
        step_count: int,
    ) -> None:
        """Like `step` on batches of all `new_rows` and a part of `stored_rows[replay_indices]`, without copying them.

        Sample weights are ignored, and `state` must have no `unseen_classes`.
        """
        self._resize_in_place(state)
        y = training.gather_labels(as_kernel_array(new_rows.y), stored_rows.y, replay_indices, step_count)
        loss = y, EMPTY_VECTOR, EMPTY_MATRIX, EMPTY_VECTOR, self._get_loss_constants(label_noise)
        batches = as_kernel_array(new_rows.X), as_kernel_array(stored_rows.X), replay_indices
        self._run_steps(state, batches, loss, EMPTY_PENALTY, step_count)

    def step_with_autograd(
        self,
        state: MLPState,
        rows: Rows,
        new_count: int,
        replay_counts: np.ndarray,
        compute_loss: Callable[..., Any],
        rng: np.random.Generator,
        penalty: QuadraticPenalty | None = None,
        averaging_rate: float | None = None,
        is_builtin_loss: bool = False,
    ) -> None:
        """Take one optimizer step on `compute_loss(module, batch)`, like `ModuleNetwork.step_with_autograd`."""
        from ocl_recur.networks.mlp.autograd import compute_autograd_gradient  # torch is slow to import

        self._resize_in_place(state)
        if state.unseen_classes:
            self._initialize_new_classes(state, rows.X, rows.y.tolist())
        gradient = compute_autograd_gradient(
            self, state, rows, new_count, replay_counts, compute_loss, rng, is_builtin_loss
        )
        if penalty is not None:
            gradient += _compute_penalty_gradient(state, penalty)
        # A loss of weight 0 leaves only the gradient that is passed as the penalty.
        self.step(state, rows.X[:1], LossSpec(rows.y[:1], np.zeros(1)), rng, gradient, averaging_rate=averaging_rate)

    def compute_gradient(self, state: MLPState, X: np.ndarray, loss: LossSpec) -> np.ndarray:
        state, batch = self._get_resized_state(state), (EMPTY_MATRIX, as_kernel_array(X), np.arange(len(X)))
        return self._run_steps(state, batch, self._pack_loss(state, loss), EMPTY_PENALTY, 0)

    def get_flat_weights(self, state: MLPState) -> np.ndarray:
        return self._get_resized_state(state).parameter_state[ParameterRow.WEIGHTS].copy()

    def pad_flat_weights(self, flat_weights: np.ndarray, feature_count: int, output_count: int) -> np.ndarray:
        new_shape = MLPShape(*self.shape)
        old_shape = new_shape._replace(
            feature_count=feature_count,
            ramp_feature_count=min(feature_count, MAX_RAMP_FEATURES),
            output_count=output_count,
        )
        padded_weights = np.zeros((*flat_weights.shape[:-1], _count_parameters(new_shape)), np.float32)
        old_w1, *old_layers = kernels.get_layer_views(flat_weights, tuple(old_shape))
        new_w1, *new_layers = kernels.get_layer_views(padded_weights, self.shape)
        # The first layer's inputs are the ramps followed by the features, and both groups may have grown.
        old_ramp_count, new_ramp_count = _count_ramp_inputs(old_shape), _count_ramp_inputs(new_shape)
        new_w1[..., :old_ramp_count, :] = old_w1[..., :old_ramp_count, :]
        new_w1[..., new_ramp_count : new_ramp_count + feature_count, :] = old_w1[..., old_ramp_count:, :]
        for source, target in zip(old_layers, new_layers, strict=True):
            target[..., : source.shape[-1]] = source
        return padded_weights

    def _run_steps(
        self,
        state: MLPState,
        batches: tuple,
        loss: tuple,
        penalty_gradient: np.ndarray,
        step_count: int,
        averaging_rate: float | None = None,
    ) -> np.ndarray:
        """Call `training.run_training_steps`, whose three arguments for the rows are `batches`, and count the steps."""
        gradient = training.run_training_steps(
            _get_arrays(state),
            *batches,
            self.shape,
            loss,
            penalty_gradient,
            (state.step_count, step_count),
            self._compute_hyperparameters(state.schedule_position, averaging_rate),
        )
        state.step_count += step_count
        self.step_count += step_count
        return gradient

    def _get_loss_constants(self, label_noise: float) -> tuple:
        return self.is_classification, float(label_noise), MIN_NOISY_LABEL_WEIGHT, HUBER_DELTA_FACTOR

    def _compute_hyperparameters(self, schedule_position: int, averaging_rate: float | None) -> tuple[float, ...]:
        """Return the `hyperparameters` argument of `training.run_training_steps` at `schedule_position`."""
        settings, width_factor = self.settings, max(self.feature_count / MAX_FULL_RATE_FEATURES, 1)
        learning_rate = settings.rate / math.sqrt(width_factor * (1 + schedule_position / LEARNING_RATE_DECAY_ROWS))
        averaging_rate = averaging_rate or settings.averaging / (1 + schedule_position / AVERAGING_DECAY_ROWS)
        lasso_strength = settings.lasso * min(1 + schedule_position / LASSO_DOUBLING_ROWS, MAX_LASSO_FACTOR)
        return learning_rate, *ADAM_BETAS, float(settings.decay), ADAM_EPSILON, averaging_rate, float(lasso_strength)

    def _pack_loss(self, state: MLPState, loss: LossSpec) -> tuple:
        """Convert `loss` to a tuple of fixed types, so that one compiled kernel handles every loss.

        Absent arrays become empty ones, and regression's distillation targets are standardized.
        """
        y, sample_weights, label_noise, distillation_targets, distillation_weights = loss
        if distillation_targets is None:
            distillation_targets = EMPTY_MATRIX
        else:
            distillation_targets = pad_columns(distillation_targets.astype(float), self.output_count)
        if len(distillation_targets) and not self.is_classification:
            center, inverse_scale = state.target_scaler_state[[scaling.CENTER, scaling.INVERSE_SCALE]]
            distillation_targets = (distillation_targets - center) * inverse_scale
        return (
            y.reshape(len(y), -1).astype(float, order="C"),
            EMPTY_VECTOR if sample_weights is None else as_kernel_array(sample_weights),
            as_kernel_array(distillation_targets),
            EMPTY_VECTOR if distillation_weights is None else as_kernel_array(distillation_weights),
            self._get_loss_constants(label_noise),
        )

    def _get_resized_state(self, state: MLPState) -> MLPState:
        """Return `state` if it has the network's current dimensions, or else a padded copy.

        Stored states and snapshots are resized in place only when they are next trained.
        """
        dimensions = self.shape[FEATURE_COUNT_INDEX], self.shape[OUTPUT_COUNT_INDEX]
        if state.dimensions == dimensions:
            return state
        _, old_output_count = state.dimensions
        parameter_state = self.pad_flat_weights(state.parameter_state, *state.dimensions)
        for row in (ParameterRow.WEIGHTS, ParameterRow.AVERAGE) if old_output_count < self.output_count else ():
            *_, weight, bias = kernels.get_layer_views(parameter_state[row], self.shape)
            # All existing logits may be far below 0, so a new class starts below their mean instead of at 0.
            weight[:, old_output_count:] = weight[:, :old_output_count].mean(axis=1)[:, None]
            bias[old_output_count:] = bias[:old_output_count].mean() + NEW_CLASS_BIAS_OFFSET
        resized_state = copy.copy(state)
        resized_state.dimensions, resized_state.parameter_state = dimensions, parameter_state
        resized_state.unseen_classes = [*state.unseen_classes, *range(old_output_count, self.output_count)]
        resized_state.input_scaler_state = scaling.resize_scaler_state(state.input_scaler_state, self.feature_count)
        return resized_state

    def _initialize_new_classes(self, state: MLPState, X: np.ndarray, y: list[int]) -> None:
        """Initialize the output weights of each unseen class in `y` from the class predicted for its first row.

        The bias is slightly lower, so the new class is a close second on similar rows, and is not yet predicted
        anywhere.
        """
        for new_class in sorted(set(y).intersection(state.unseen_classes)):
            nearest_class = self.forward([state], X[y.index(new_class)][None]).argmax()
            for row in (ParameterRow.WEIGHTS, ParameterRow.AVERAGE):
                *_, weight, bias = kernels.get_layer_views(state.parameter_state[row], self.shape)
                weight[:, new_class] = weight[:, nearest_class]
                bias[new_class] = bias[nearest_class] - NEAREST_CLASS_MARGIN
            state.unseen_classes = [label for label in state.unseen_classes if label != new_class]
            state.cache_token = None

    def _resize_in_place(self, state: MLPState) -> None:
        """Prepare `state` for modification: pad it to the current dimensions, and invalidate its cache entry."""
        if (resized_state := self._get_resized_state(state)) is not state:
            vars(state).update(vars(resized_state))
        state.cache_token = None

    def _update_stacked_states(self, states: Sequence[MLPState]) -> None:
        """Copy into `stacked_states` each state that has changed since the last call, or whose index has."""
        if self.stacked_states is None or self.cache_tokens is None or len(self.cache_tokens) < len(states):
            first_state = self._get_resized_state(states[0])
            self.stacked_states = (
                np.zeros((len(states), first_state.parameter_state.shape[1] + PADDING), np.float32),
                np.empty((len(states), 2, len(first_state.input_scaler_state.T))),
            )
            self.cache_tokens = [None] * len(states)
        stacked_weights, stacked_scalers = self.stacked_states
        for k, state in enumerate(states):
            if state.cache_token is None or state.cache_token is not self.cache_tokens[k]:
                resized_state = self._get_resized_state(state)
                stacked_weights[k, :-PADDING] = resized_state.parameter_state[AVERAGE_ROW]
                if self.predicts_with_midpoint:
                    stacked_weights[k, :-PADDING] += resized_state.parameter_state[ParameterRow.WEIGHTS]
                    stacked_weights[k] /= 2
                stacked_scalers[k] = resized_state.input_scaler_state[:2]  # the centers and the inverse scales
                self.cache_tokens[k] = state.cache_token = state.cache_token or object()


def _get_arrays(state: MLPState) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return state.parameter_state, state.input_scaler_state, state.target_scaler_state


def _compute_penalty_gradient(state: MLPState, penalty: QuadraticPenalty) -> np.ndarray:
    return penalty.strength * penalty.importance * (state.parameter_state[ParameterRow.WEIGHTS] - penalty.anchor)


def _count_ramp_inputs(shape: MLPShape) -> int:
    return shape.ramp_feature_count * shape.ramps_per_feature


def _count_parameters(shape: MLPShape) -> int:
    input_count = _count_ramp_inputs(shape) + shape.feature_count
    return (
        (input_count + 1) * shape.first_hidden_size
        + (shape.first_hidden_size + 1) * shape.second_hidden_size
        + (shape.second_hidden_size + 1) * shape.output_count
    )
