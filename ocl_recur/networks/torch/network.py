"""A user's `torch.nn.Module` as a `Network`, trained with autograd."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ocl_recur.networks.loss import LossSpec, QuadraticPenalty
from ocl_recur.networks.schedule import (
    AVERAGING_POWER,
    LEARNING_RATE_DECAY_ROWS,
    MAX_SCHEDULE_ROWS,
    compute_averaging_rate,
)
from ocl_recur.networks.torch import standardization
from ocl_recur.networks.torch.autograd_step import LossFunction, build_step_arrays, run_step
from ocl_recur.networks.torch.device_loss import DeviceLoss
from ocl_recur.networks.torch.executor import MAX_FORWARD_BATCH_SIZE, ModuleExecutor, NamedTensors, partition_tensors
from ocl_recur.networks.torch.gradients import (
    FlatGradient,
    compute_flat_gradient,
    compute_penalty_gradient,
    flatten_tensors,
)
from ocl_recur.networks.torch.image_recipe import ImageRecipe
from ocl_recur.networks.torch.image_scoring import score_images
from ocl_recur.networks.torch.input_transform import Augmentation, InputTransform, apply_augmentation
from ocl_recur.networks.torch.learning_rates import compute_fan_in_rates, compute_pretrained_rates
from ocl_recur.networks.torch.module_factory import (
    PROBE_BATCH_SIZE,
    HeadFactory,
    ModuleFactory,
    disable_autocast,
    summarize_error,
    validate_device,
)
from ocl_recur.networks.torch.module_state import ModuleState
from ocl_recur.networks.torch.muon import MuonWithAdamW
from ocl_recur.networks.torch.optimizers import FlatAdamW, Optimizer, TorchOptimizerAdapter
from ocl_recur.networks.torch.randomness import SEED_LIMIT, fork_global_rngs
from ocl_recur.networks.torch.settings import ModuleSettings
from ocl_recur.networks.torch.tensors import (
    MASKED_LOGIT,
    clone_tree,
    copy_to_device,
    get_training_dtype,
    map_tree,
    start_download,
    tree_to_arrays,
    tree_to_tensors,
    upload_arrays,
)
from ocl_recur.networks.torch.weight_delta import QuantizedDelta, create_base_weights
from ocl_recur.preprocessing import scaling
from ocl_recur.rows import Rows
from ocl_recur.state import Stateful

EVALUATION_SEED = 0  # for calls without side effects, which cannot draw a seed from the model's generator
TARGET_SCALING_DECISION_BLOCKS = 3  # `scales_targets` is final after this many blocks with non-constant targets
CLASS_PRIOR_FLOOR = 0.01  # times the uniform frequency: keeps the logit of an absent class finite
OVERFLOW_WARNING = (
    "the module's gradient was not finite and was set to zero: check the input scale and the learning rate"
)

OptimizerFactory = Callable[[Any], torch.optim.Optimizer]


class ModuleNetwork(Stateful, tag="module-network"):
    """A `Network` for the module that `module()` returns. `optimizer(parameters)` returns a torch optimizer.

    >>> network = ModuleNetwork(lambda: nn.Linear(3, 10))
    >>> network.validate_input_spec((3,), False)
    ('float32', 10)
    >>> network.resize(feature_count=3, output_count=2)
    >>> network.forward([network.create_state(np.random.default_rng(0))], np.zeros((5, 3), np.float32)).shape
    (5, 1, 2)
    """

    has_low_step_cost = False
    caches = (
        *("module_factory", "optimizer_factory", "head_factory", "augmentation_function"),
        *("executor", "validated_input_specs", "gradient_norm_sum", "predicts_with_midpoint"),
    )

    def __init__(
        self,
        module: Callable[[], nn.Module],
        optimizer: OptimizerFactory | None = None,
        device: Any = "cpu",
        settings: ModuleSettings | None = None,
        augmentation: Augmentation | str | None = "auto",
        is_classification: bool = True,
    ) -> None:
        self.is_classification = is_classification
        self.augmentation_kind = "function" if callable(augmentation) else augmentation
        self.image_recipe: ImageRecipe | None = None
        self.forward_row_count = self.backward_row_count = 0
        """The rows passed forward in training, and those of them with gradients enabled."""
        self.head_factory: HeadFactory | None = None
        """Returns a learner's further heads, which are added to each module that is built."""
        self.predicts_with_midpoint = False
        """See `TorchLearner`. A quantized snapshot has only the averaged weights."""
        self.settings = settings or ModuleSettings()
        self.feature_count = self.output_count = self.step_count = 0
        self.signature: dict[str, Any] = {}
        """The input specification, tensor shapes and optimizer of the first state, which later modules must match."""
        self.frozen_tensors: NamedTensors = {}
        self.base_weights: list[Tensor | None] = []
        """For a large module, the initial weights, relative to which snapshots are quantized. Otherwise empty."""
        self.pretrained_rates: list[float | None] = []
        """The result of `compute_pretrained_rates` on the initial weights."""
        self.scales_targets = False
        self.initial_output_magnitude: float | None = None
        """In regression, the largest absolute output of the untrained module on the first block."""
        self.is_target_scaling_pending = True
        """Whether `scales_targets` may still change, which it can during the first blocks."""
        self.gradient_norm_sum: Tensor | None = None
        """The sum of the gradient norms since the last prediction. It is not finite after an overflow."""
        self.attach_augmentation(augmentation)
        self._set_factories(module, optimizer, device)

    def enable_image_recipe(self) -> bool:
        """Use the image recipe if the validated rows are images to classify and no state exists yet. Return whether."""
        executor = self._get_executor()
        if self.signature or self.image_recipe or not self.is_classification or len(executor.input_shape) != 3:
            return False
        with self._enter_evaluation_context():
            if executor.layer_trace.takes_images:
                executor.select_image_formats()
                self.image_recipe = ImageRecipe(executor.input_shape[0], executor.output_count, executor.device.type)
        return self.image_recipe is not None

    def validate_input_spec(self, input_shape: tuple[int, ...], has_integer_inputs: bool) -> tuple[str, int]:
        """Return the NumPy dtype in which to store rows of `input_shape`, and the module's output count.

        Raise `ValueError` if the module does not accept such rows. The result is cached, and the first state is created
        for the most recently validated specification.
        """
        executor = self._get_executor_for_inputs(input_shape, has_integer_inputs)
        return {torch.int64: "int64", torch.float64: "float64"}.get(executor.dtype, "float32"), executor.output_count

    def check_embedding_ids(self, X: np.ndarray) -> None:
        """Raise `ValueError` for out-of-range embedding ids in `X`, so that they cannot interrupt a training block."""
        with self._enter_evaluation_context() as executor:
            executor.check_embedding_ids(X)

    def attach_factories(self, module: Any, optimizer: OptimizerFactory | None = None, device: Any = None) -> None:
        """Set the module and optimizer factories of a loaded network, because a checkpoint does not contain them."""
        if module is None:
            raise ValueError("the model was saved with a custom module: pass the same function as module= to load it")
        self._set_factories(module, optimizer, self.device if device is None else device)
        if self.signature:
            self._get_executor()

    def attach_augmentation(self, augmentation: Any) -> None:
        """Set the augmentation, which must be a function if and only if the network was created with one."""
        if callable(augmentation) != (self.augmentation_kind == "function"):
            expected = "None" if callable(augmentation) else "the function with which the model was saved"
            raise ValueError(f"augmentation must be {expected}; got {augmentation!r}")
        self.augmentation_function: Augmentation | None = augmentation if callable(augmentation) else None

    def resize(self, feature_count: int, output_count: int) -> None:
        self.feature_count, self.output_count = feature_count, output_count

    def create_state(self, rng: np.random.Generator) -> ModuleState:
        executor = self._get_executor()
        with fork_global_rngs(int(rng.integers(SEED_LIMIT)), executor.device), _disable_inference_mode():
            module = self.build_module()
            parameters, buffers, frozen = partition_tensors(module)
            weights = [
                weight.detach().to(get_training_dtype(weight.dtype), copy=True) for weight in parameters.values()
            ]
            if not self.signature:
                self.signature = self._compute_signature(executor)
                self.frozen_tensors = map_tree(frozen, Tensor.detach)
                executor.bind_frozen_tensors(self.frozen_tensors)
                with disable_autocast(executor.device):
                    self.pretrained_rates = compute_pretrained_rates(weights, executor.output_count)
                if sum(map(Tensor.numel, weights)) > self.settings.exact_weights:
                    self.base_weights = create_base_weights(weights)
                if self.image_recipe is not None:
                    has_statistics = any(
                        name.endswith("num_batches_tracked") and count for name, count in buffers.items()
                    )
                    has_frozen_layers = any(
                        isinstance(tensor, nn.Parameter) and tensor.ndim > 1 for tensor in frozen.values()
                    )
                    self.image_recipe.is_from_scratch = not (
                        any(self.pretrained_rates) or has_statistics or has_frozen_layers
                    )
            buffer_copies = clone_tree([*buffers.values()])
            return ModuleState(weights, buffer_copies, clone_tree(weights), buffer_copies, executor=executor)

    def build_module(self) -> nn.Module:
        """Return a new instance of the module, with any further heads. It draws on the global generators."""
        executor = self._get_executor()
        has_integer_inputs = executor.dtype == torch.int64
        return self.module_factory.build_module(
            executor.input_shape, has_integer_inputs, executor.device, self.head_factory
        ).module

    def copy(self, state: ModuleState) -> ModuleState:
        with _disable_inference_mode():
            if self.executor:  # None during loading, when all tensors are on the CPU
                state.move_to_executor(self.executor)
            if state.graphs is not None:  # then training modifies the buffers in place
                buffers, averaged_buffers = clone_tree([state.buffers, state.averaged_buffers])
                state = replace(state, buffers=buffers, averaged_buffers=averaged_buffers, graphs=None)
            if self.image_recipe is not None:
                heads = copy.deepcopy(state.labelling_heads)
                state = replace(state, training_prior=clone_tree(state.training_prior), labelling_heads=heads)
                if heads is not None and self.executor:
                    heads.move_to_device(self.executor.device)
            if self.base_weights:
                delta = state.delta or QuantizedDelta(state.averaged_weights, self.base_weights, self.pretrained_rates)
                return replace(
                    state,
                    weights=[],
                    averaged_weights=[],
                    buffers=state.averaged_buffers,
                    delta=delta,
                    optimizer_state=None,
                    optimizer=None,
                )
            weights, average, optimizer_state = clone_tree(
                [state.weights, state.averaged_weights, state.get_optimizer_state()]
            )
            return replace(
                state, weights=weights, averaged_weights=average, optimizer_state=optimizer_state, optimizer=None
            )

    def forward(self, states: Sequence[ModuleState], X: np.ndarray) -> np.ndarray:
        if len(X) > MAX_FORWARD_BATCH_SIZE:
            return np.concatenate([self.forward(states, batch) for batch in _split_batches(X)])
        with (
            self._enter_evaluation_context() as executor,
            executor.cache_frozen_outputs() if self.frozen_tensors and len(states) > 1 else nullcontext(),
        ):
            if self.image_recipe is not None:
                return np.stack([self._forward_images(state, X) for state in states], axis=1)
            shared_inputs = None if self._scales_inputs else executor.prepare_inputs(X)
            state_outputs = []
            for state in states:
                self._bind_averaged_weights(state)
                inputs = self._prepare_inputs(state, X) if shared_inputs is None else shared_inputs.clone()
                state_outputs.append(executor.forward(inputs, training=False))
            infinity = -MASKED_LOGIT if self.is_classification else 0
            outputs = _to_finite_array(torch.stack(state_outputs, dim=1), infinity)[:, :, : self.output_count]
        norm_sum, self.gradient_norm_sum = self.gradient_norm_sum, None
        _warn_of_overflow(norm_sum)
        if not self.scales_targets:
            return outputs
        predictions = [
            standardization.unstandardize_outputs(self._get_target_scaler_state(state), outputs[:, index])
            for index, state in enumerate(states)
        ]
        return np.stack(predictions, axis=1)

    def start_scoring(self, state: ModuleState, X: np.ndarray, is_recurring: bool = False) -> Callable[[], np.ndarray]:
        """Start scoring images. The result waits for the logits: rows × labelling heads × classes, with no class prior.

        Steps may be queued on the device meanwhile. `is_recurring` allows a CUDA graph for this shape of `X`.
        """
        averages_flips, heads = self.averages_flips, state.labelling_heads

        def compute_logits(tensors: dict[str, Tensor]) -> Tensor:
            self._bind_averaged_weights(state)
            return score_images(tensors, executor, heads, averages_flips)

        with self._enter_evaluation_context() as executor:
            state.move_to_executor(executor)
            arrays, key = {"inputs": X} | self.get_transform_arrays(state), ("score", averages_flips)
            logits = self._run_on_device(state, compute_logits, arrays, key if is_recurring else None)
            norm_sum, self.gradient_norm_sum = self.gradient_norm_sum, None
            wait_for_arrays = start_download(
                [logits[:, :, : self.output_count], *([] if norm_sum is None else [norm_sum])]
            )

        def wait_for_logits() -> np.ndarray:
            logits, *norm_sums = wait_for_arrays()
            _warn_of_overflow(*norm_sums)
            return logits.astype(float)

        return wait_for_logits

    @property
    def averages_flips(self) -> bool:
        """Whether a prediction is the mean over an image and its mirror image."""
        recipe, is_automatic = self.image_recipe, self.augmentation_kind == "auto"
        if recipe is None or not (is_automatic and self.settings.flip_averaging):
            return False
        return recipe.is_flip_invariant and not self._get_executor().layer_trace.is_shallow

    def get_log_prior(self, state: ModuleState) -> np.ndarray:
        """Return what `forward` adds to the logits: the log class frequencies, if the loss has taken them out."""
        if state.training_prior is None or state.class_counts is None:
            return np.zeros(self.output_count)
        counts = state.class_counts[: self.output_count]
        return self.settings.logit_adjustment * np.log(counts / counts.mean() + CLASS_PRIOR_FLOOR)

    def get_transform_arrays(self, state: ModuleState, is_training: bool = False) -> dict[str, np.ndarray]:
        """Return the parameters of an `InputTransform`, and the mappings of any labelling heads."""
        arrays, recipe, executor = {}, self.image_recipe, self._get_executor()
        if self._scales_inputs:
            center, inverse_scale = standardization.get_input_scaling(state.input_scaler_state, executor.input_shape)
            arrays = {
                "center": center,
                "inverse_scale": inverse_scale,
                "clip_limit": np.array([scaling.CLIP_LIMIT], float),
            }
        elif (
            recipe
            and recipe.is_from_scratch
            and self.settings.centering
            and executor.layer_trace.has_direct_convolution
        ):
            arrays["center"], arrays["inverse_scale"] = recipe.get_pixel_scaling()
        if is_training and recipe and self.augmentation_kind == "auto":
            arrays["is_allowed"] = recipe.invariance_test.is_allowed
        if state.labelling_heads is not None:
            arrays["mappings"] = state.labelling_heads.mappings
        return arrays

    def get_averaged_tensors(self, state: ModuleState) -> list[Tensor]:
        """Return the weights and then the buffers with which `state` predicts, in the order of `partition_tensors`."""
        state.move_to_executor(self._get_executor())
        if self.predicts_with_midpoint and state.delta is None:
            return [*torch._foreach_lerp(state.averaged_weights, state.weights, 0.5), *state.buffers]
        return [*self._get_averaged_weights(state), *state.averaged_buffers]

    def compute_embeddings(self, state: ModuleState, X: np.ndarray) -> np.ndarray:
        with self._enter_evaluation_context() as executor:
            self._bind_averaged_weights(state)
            batches = (self._prepare_inputs(state, batch) for batch in _split_batches(X))
            return _to_finite_array(torch.cat([executor.compute_embeddings(inputs) for inputs in batches]))

    def update_scalers(self, state: ModuleState, new_rows: Rows) -> None:
        if self.is_classification and new_rows.y.ndim == 1:
            counts = np.bincount(new_rows.y, new_rows.weight, self._get_executor().output_count).astype(float)
            state.class_counts = counts if state.class_counts is None else state.class_counts + counts
        if self.image_recipe is not None:
            self.image_recipe.update(new_rows, tests_transforms=self.augmentation_kind == "auto")
        if self._scales_inputs:
            state.input_scaler_state = standardization.compute_updated_scaler_state(
                state.input_scaler_state, new_rows.X, suppress_time_like=True
            )
        if new_rows.y.ndim > 1 and (self.is_target_scaling_pending or self.scales_targets):
            state.target_scaler_state = standardization.compute_updated_scaler_state(
                state.target_scaler_state, new_rows.y, suppress_time_like=False
            )
            if self.initial_output_magnitude is None:
                self.initial_output_magnitude = float(np.abs(self.forward([state], new_rows.X)).max())
            if self.is_target_scaling_pending:
                self.scales_targets = standardization.needs_target_scaling(
                    state.target_scaler_state, self.initial_output_magnitude
                )
                self.is_target_scaling_pending = bool(
                    state.target_scaler_state[scaling.VARYING_BLOCK_COUNT].max() < TARGET_SCALING_DECISION_BLOCKS
                )

    def set_schedule_position(self, state: ModuleState, row_count: int) -> None:
        if row_count < state.schedule_position and state.class_counts is not None:  # a new concept starts from it
            state.class_counts = state.class_counts * (row_count + 1) / (state.schedule_position + 1)
        state.schedule_position = min(row_count, MAX_SCHEDULE_ROWS)

    def step(
        self,
        state: ModuleState,
        X: np.ndarray,
        loss: LossSpec,
        rng: np.random.Generator,
        penalty: np.ndarray | QuadraticPenalty | None = None,
        step_count: int = 1,
    ) -> None:
        batch_size = len(X) // step_count
        with self._enter_training_context(state, rng) as executor:
            executor.bind_tensors(state.weights, state.buffers)
            inputs, device_loss = self._prepare_inputs(state, X, loss.y), self._prepare_loss(state, loss)
            average_decay_factor, norms = 1.0, []  # buffers are averaged once, at the combined rate of all steps
            for start in range(0, batch_size * step_count, batch_size):
                gradient = compute_flat_gradient(
                    executor, inputs, device_loss, slice(start, start + batch_size), self.output_count
                )
                if penalty is not None:
                    gradient.vector.add_(compute_penalty_gradient(executor, penalty))
                averaging_rate = self._compute_averaging_rate(state)
                self.apply_gradient(state, gradient, averaging_rate)
                state.step_count += 1
                average_decay_factor *= 1 - averaging_rate
                norms.append(gradient.norm)
            norm_sum = sum(norms[1:], norms[0])
            if state.buffers:
                state.update_buffers(executor, norm_sum.isfinite(), 1 - average_decay_factor)
            self._record_steps(step_count, norm_sum, len(X), len(X))

    def step_with_autograd(
        self,
        state: ModuleState,
        rows: Rows,
        new_count: int,
        replay_counts: np.ndarray,
        compute_loss: LossFunction,
        rng: np.random.Generator,
        penalty: QuadraticPenalty | None = None,
        averaging_rate: float | None = None,
        allows_graph: bool = False,
    ) -> None:
        """Take one optimizer step on `compute_loss(module, batch)`. The first `new_count` of `rows` are new.

        `averaging_rate` replaces the schedule's. `allows_graph` states that `compute_loss` has no effect on the host.
        """
        with self._enter_training_context(state, rng, is_custom_loss=not allows_graph) as executor:
            rate = self._compute_averaging_rate(state)
            if averaging_rate is not None:
                rate = max(averaging_rate, AVERAGING_POWER / (state.step_count + AVERAGING_POWER))
            targets = self._scale_targets(state, LossSpec(rows.y))
            arrays = build_step_arrays(state, rows, targets.y, replay_counts, self.output_count)
            arrays |= self.get_transform_arrays(state, is_training=True)
            graph_key = None
            if allows_graph and self._uses_muon and self.augmentation_function is None and penalty is None:
                active_head = state.labelling_heads and state.labelling_heads.active_index
                graph_key = "step", new_count, self.output_count, active_head, state.training_prior is None
                arrays["averaging_rate"] = np.array([rate])
            function = partial(
                run_step,
                network=self,
                state=state,
                compute_loss=compute_loss,
                new_count=new_count,
                averaging_rate=rate,
                penalty=penalty,
                executor=executor,
            )
            norm, row_counts = self._run_on_device(state, function, arrays, graph_key)
            state.step_count += 1
            self._record_steps(1, norm, *row_counts.tolist())

    def apply_gradient(self, state: ModuleState, gradient: FlatGradient, averaging_rate: float | Tensor) -> None:
        """Step the optimizer of `state`, whose tensors are bound to the executor, and update the weights' average."""
        executor = self._get_executor()
        optimizer = self._get_optimizer(executor, state)
        with disable_autocast(executor.device):
            learning_rate_scale = (1 + state.schedule_position / LEARNING_RATE_DECAY_ROWS) ** -0.5
            optimizer.step(gradient.vector, gradient.used_mask, learning_rate_scale)
        state.weights = executor.get_weights()
        rates: Any = [averaging_rate] * len(state.weights) if isinstance(averaging_rate, Tensor) else averaging_rate
        torch._foreach_lerp_(state.averaged_weights, state.weights, rates)
        if self._uses_muon and self.settings.pull_rate:
            torch._foreach_lerp_(state.weights, state.averaged_weights, self.settings.pull_rate)

    def compute_gradient(self, state: ModuleState, X: np.ndarray, loss: LossSpec) -> np.ndarray:
        with self._enter_evaluation_context() as executor, torch.enable_grad():
            state.move_to_executor(executor)
            executor.bind_tensors(self._get_weights(state), state.buffers)
            gradient = compute_flat_gradient(
                executor,
                self._prepare_inputs(state, X),
                self._prepare_loss(state, loss),
                slice(None),
                self.output_count,
            )
            return _to_finite_array(gradient.vector)

    def get_flat_weights(self, state: ModuleState) -> np.ndarray:
        state.move_to_executor(self._get_executor())
        return _to_finite_array(flatten_tensors(self._get_weights(state)))

    def pad_flat_weights(self, flat_weights: np.ndarray, feature_count: int, output_count: int) -> np.ndarray:
        return flat_weights

    def __getstate__(self) -> dict[str, Any]:
        return tree_to_arrays(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(tree_to_tensors(state))

    def _set_factories(self, module: Any, optimizer: OptimizerFactory | None, device: Any) -> None:
        if optimizer is not None and not callable(optimizer):
            raise TypeError("optimizer must be a function of the parameters, like lambda p: torch.optim.SGD(p, 0.1)")
        self.module_factory = ModuleFactory(module)
        self.optimizer_factory = optimizer
        self.device = str(validate_device(device))
        self.executor: ModuleExecutor | None = None
        self.validated_input_specs: set[tuple] = set()
        """The pairs of `input_shape` and `has_integer_inputs` for which `executor` is valid."""

    def _get_executor(self) -> ModuleExecutor:
        return self.executor or self._get_executor_for_inputs(
            self.signature.get("shape", (self.feature_count,)), self.signature.get("integers", False)
        )

    def _get_executor_for_inputs(self, input_shape: tuple[int, ...], has_integer_inputs: bool) -> ModuleExecutor:
        """Return the current executor if it is valid for these inputs. Otherwise build and validate a new one."""
        if self.executor and (input_shape, has_integer_inputs) in self.validated_input_specs:
            return self.executor
        if input_shape != self.signature.get("shape", input_shape):
            raise ValueError(f"the module was trained on rows of shape {self.signature['shape']}; got {input_shape}")
        device = torch.device(self.device)
        with fork_global_rngs(EVALUATION_SEED, device), _disable_inference_mode():
            built_module = self.module_factory.build_module(input_shape, has_integer_inputs, device, self.head_factory)
            executor = ModuleExecutor(built_module, device)
            if self.image_recipe is not None and executor.layer_trace.takes_images:
                executor.select_image_formats()
            self._check_training_step(executor)
            if self.signature:
                _check_signature(self._compute_signature(executor), self.signature)
                self.frozen_tensors, self.base_weights = map_tree(
                    [self.frozen_tensors, self.base_weights], executor.to_device
                )
                executor.bind_frozen_tensors(self.frozen_tensors)
        self.executor = executor
        self.validated_input_specs = {(input_shape, has_integer_inputs), (input_shape, executor.dtype == torch.int64)}
        return executor

    def _check_training_step(self, executor: ModuleExecutor) -> None:
        """Take trial steps on zeros, so that an untrainable module raises `ValueError` now and not during a block."""
        optimizer = self._create_optimizer(executor, [])
        if self.augmentation_function is not None:
            probe = executor.prepare_inputs(np.zeros((PROBE_BATCH_SIZE, *executor.input_shape)))
            apply_augmentation(self.augmentation_function, probe)
        try:
            for row_count in (1, PROBE_BATCH_SIZE):
                loss = DeviceLoss.from_spec(LossSpec(np.zeros(row_count, int)), 1, executor.dtype_reference)
                inputs = executor.prepare_inputs(np.zeros((row_count, *executor.input_shape)))
                gradient, used_mask, _ = compute_flat_gradient(executor, inputs, loss, slice(None), 1)
                optimizer.step(gradient, used_mask, 1.0)
        except Exception as error:
            raise ValueError(f"a training step of the module and optimizer failed: {summarize_error(error)}") from error

    def _compute_signature(self, executor: ModuleExecutor) -> dict[str, Any]:
        """Return the input specification, tensor shapes and optimizer name that a loaded model must match."""
        tensors = {
            name: f"{'frozen ' * (name in executor.frozen_names)}{shape}"
            for name, shape in executor.tensor_shapes.items()
        }
        input_spec = {"shape": executor.input_shape, "integers": executor.dtype == torch.int64}
        return input_spec | {"tensors": tensors, "optimizer": self._create_optimizer(executor, []).name}

    def _create_optimizer(self, executor: ModuleExecutor, pretrained_rates: list[float | None]) -> Optimizer:
        """Create the user's optimizer, the image recipe's, or a `FlatAdamW` that spares pretrained tensors."""
        parameters, settings = executor.master_parameters, self.settings
        if self.optimizer_factory is not None:
            return TorchOptimizerAdapter(self.optimizer_factory, parameters)
        if self._uses_muon:
            return MuonWithAdamW(executor, settings.muon_rate)
        pretrained_rates = pretrained_rates or [None] * len(parameters)
        fan_in_rates = [settings.rate * rate for rate in compute_fan_in_rates(parameters)]
        learning_rates = [
            min(rate, settings.pretrained_rate * pretrained_rate) if pretrained_rate else rate
            for rate, pretrained_rate in zip(fan_in_rates, pretrained_rates, strict=True)
        ]
        weight_decays = [0.0 if pretrained_rate else settings.decay for pretrained_rate in pretrained_rates]
        return FlatAdamW(parameters, learning_rates, weight_decays)

    def _get_optimizer(self, executor: ModuleExecutor, state: ModuleState) -> Optimizer:
        """Return the optimizer of `state`. On first use, create it and load `state.optimizer_state`."""
        if state.optimizer is None:
            optimizer = self._create_optimizer(executor, self.pretrained_rates)
            if state.optimizer_state is not None:
                optimizer.load_state_dict(state.optimizer_state)
            state.optimizer, state.optimizer_state = optimizer, None
        return state.optimizer

    @contextmanager
    def _enter_evaluation_context(self) -> Iterator[ModuleExecutor]:
        """Yield the executor, with gradients disabled and the global generators on a fixed seed."""
        executor = self._get_executor()
        with (
            fork_global_rngs(EVALUATION_SEED, executor.device, executor.is_builtin_torch_class),
            _disable_inference_mode(),
            torch.no_grad(),
        ):
            yield executor

    @contextmanager
    def _enter_training_context(
        self, state: ModuleState, rng: np.random.Generator, is_custom_loss: bool = False
    ) -> Iterator[ModuleExecutor]:
        """Yield the executor, with `state` dequantized on its device, and the global generators seeded by `rng`."""
        executor = self._get_executor()
        torch_only = (
            executor.is_builtin_torch_class
            and not (self.augmentation_function or is_custom_loss)
            and (
                self.optimizer_factory is None
                or (state.optimizer is not None and state.optimizer.is_builtin_torch_class)
            )
        )
        with fork_global_rngs(int(rng.random() * SEED_LIMIT), executor.device, torch_only), _disable_inference_mode():
            state.move_to_executor(executor)
            state.averaged_weights, state.weights = self._get_averaged_weights(state), self._get_weights(state)
            state.delta = None
            yield executor

    def _run_on_device(
        self, state: ModuleState, function: Callable[..., Any], arrays: dict[str, np.ndarray], graph_key: tuple | None
    ) -> Any:
        """Return `function` of the device copies of `arrays`, through a CUDA graph if there is a `graph_key`."""
        executor = self._get_executor()
        dtype = np.float64 if executor.dtype_reference.dtype == torch.float64 else np.float32
        arrays = {
            name: array.astype(dtype, copy=False) if array.dtype.kind == "f" and name != "inputs" else array
            for name, array in arrays.items()
        }
        if graph_key is None or executor.device.type != "cuda" or state.delta is not None:
            return function(upload_arrays(arrays, executor.device))
        return state.get_graphs(executor.device).run(graph_key, function, arrays)

    def _record_steps(self, step_count: int, norm: Tensor, forward_row_count: int, backward_row_count: int) -> None:
        self.step_count += step_count
        self.forward_row_count += forward_row_count
        self.backward_row_count += backward_row_count
        self.gradient_norm_sum = norm + (0 if self.gradient_norm_sum is None else self.gradient_norm_sum)

    def _forward_images(self, state: ModuleState, X: np.ndarray) -> np.ndarray:
        head_index = 0 if state.labelling_heads is None else state.labelling_heads.active_index
        return (self.start_scoring(state, X)()[:, head_index] + self.get_log_prior(state)).astype(np.float32)

    @property
    def _uses_muon(self) -> bool:
        """`rate` and `decay` are options of `FlatAdamW`, so a user who sets one of them gets that optimizer."""
        if self.image_recipe is None or not self.image_recipe.is_from_scratch or self.optimizer_factory is not None:
            return False
        return (self.settings.rate, self.settings.decay) == (ModuleSettings.rate, ModuleSettings.decay)

    def _get_weights(self, state: ModuleState) -> list[Tensor]:
        return state.weights if state.delta is None else state.delta.reconstruct_weights(self.base_weights)

    def _get_averaged_weights(self, state: ModuleState) -> list[Tensor]:
        return state.averaged_weights if state.delta is None else state.delta.reconstruct_weights(self.base_weights)

    def _bind_averaged_weights(self, state: ModuleState) -> None:
        tensors, executor = self.get_averaged_tensors(state), self._get_executor()
        executor.bind_tensors(tensors[: len(executor.parameters)], tensors[len(executor.parameters) :])

    @property
    def _scales_inputs(self) -> bool:
        """Whether inputs are standardized. They never are with an embedding layer, because any column may hold ids."""
        return self.settings.scale and not self._get_executor().embedding_layers

    def _prepare_inputs(self, state: ModuleState, X: np.ndarray, training_labels: np.ndarray | None = None) -> Tensor:
        """Return the module's inputs. They are augmented if `training_labels` is given."""
        executor, is_training = self._get_executor(), training_labels is not None
        if self.image_recipe is None and not (is_training and self.augmentation_function):
            X = standardization.standardize_inputs(state.input_scaler_state, X) if self._scales_inputs else X
            return executor.prepare_inputs(X)
        arrays = self.get_transform_arrays(state, is_training)
        if training_labels is not None:
            arrays["labels"] = training_labels
        tensors = self._run_on_device(state, dict, arrays, None)
        transform = InputTransform(executor, tensors, self.augmentation_function)
        inputs = copy_to_device(
            X,
            executor.device,
            get_training_dtype(executor.dtype) if executor.dtype.is_floating_point else executor.dtype,
        )
        return (
            transform.augment(inputs, tensors["labels"])
            if is_training
            else transform.scale(transform.fill_missing(inputs))
        )

    def _get_target_scaler_state(self, state: ModuleState) -> np.ndarray:
        return (
            scaling.create_scaler_state(self.output_count)
            if state.target_scaler_state is None
            else state.target_scaler_state
        )

    def _scale_targets(self, state: ModuleState, loss: LossSpec) -> LossSpec:
        if not self.scales_targets:
            return loss
        return standardization.standardize_loss_targets(self._get_target_scaler_state(state), loss)

    def _prepare_loss(self, state: ModuleState, loss: LossSpec) -> DeviceLoss:
        reference = self._get_executor().dtype_reference
        return DeviceLoss.from_spec(self._scale_targets(state, loss), self.output_count, reference)

    def _compute_averaging_rate(self, state: ModuleState) -> float:
        has_images = self.image_recipe is not None
        return compute_averaging_rate(self.settings.averaging, state.schedule_position, state.step_count, has_images)


def _warn_of_overflow(gradient_norm_sum: Any = None) -> None:
    """Warn if a gradient was not finite. Predictions call this, since they synchronize with the device anyway."""
    if gradient_norm_sum is not None and not math.isfinite(gradient_norm_sum):
        warnings.warn(OVERFLOW_WARNING, RuntimeWarning, stacklevel=1)


def _disable_inference_mode() -> torch.inference_mode:
    """Return a context that overrides a caller's `no_grad` or `inference_mode`, so that new tensors are trainable."""
    return torch.inference_mode(False)


def _check_signature(actual: dict[str, Any], expected: dict[str, Any]) -> None:
    """Raise `ValueError` if the tensors or the optimizer in `actual` differ from the saved signature `expected`."""
    for name in expected["tensors"] | actual["tensors"]:
        actual_shape, saved_shape = (signature["tensors"].get(name, "absent") for signature in (actual, expected))
        if actual_shape != saved_shape:
            raise ValueError(f"the module does not match the saved one: {name} is {actual_shape}, not {saved_shape}")
    if list(actual["tensors"]) != list(expected["tensors"]):
        raise ValueError("the module does not match the saved one: its layers are defined in a different order")
    if actual["optimizer"] != expected["optimizer"]:
        raise ValueError(f"optimizer must match the saved one, {expected['optimizer']}; got {actual['optimizer']}")


def _split_batches(X: np.ndarray) -> list[np.ndarray]:
    return np.array_split(X, math.ceil(len(X) / MAX_FORWARD_BATCH_SIZE))


def _to_finite_array(tensor: Tensor, infinity: float = 0) -> np.ndarray:
    """Convert `tensor` to a NumPy array of at least float32 precision, with 0 for NaN and ±`infinity` for ±inf."""
    return tensor.to(get_training_dtype(tensor.dtype)).nan_to_num(0, infinity, -infinity).numpy(force=True)
