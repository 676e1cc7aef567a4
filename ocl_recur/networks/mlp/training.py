"""The backward pass, AdamW and the training steps of the MLP in `kernels`."""

import numpy as np

from ocl_recur.core.jit import kernel, row_kernel
from ocl_recur.networks.mlp.kernels import LAYER_COUNT, ParameterRow, allocate_activations, encode_row, forward_layers
from ocl_recur.networks.mlp.matrix_product import NO_MINIMUM, PADDING, TILE_ROWS, multiply_matrices
from ocl_recur.preprocessing.scaling import CENTER, INVERSE_SCALE, update_scaler_state

# The Huber loss does not limit an outlier that fills a batch, as it does when the replay buffer has few other rows.
MAX_STANDARDIZED_TARGET = 30.0
# Limits the influence of date parts: they seldom matter, and a new state would overfit to its rows' times.
MAX_DATE_INVERSE_SCALE = 0.2


@kernel
def _compute_output_gradients(
    outputs: np.ndarray, output_count: int, target_scaler_state: np.ndarray, loss: tuple, start_index: int
) -> None:
    """Replace the first `output_count` columns of `outputs` with the gradient of the loss with respect to them.

    `loss` is a `LossSpec` packed by `MLPNetwork._pack_loss`. `outputs` belong to its rows from `start_index` on.
    """
    y, sample_weights, distillation_targets, distillation_weights, constants = loss
    is_classification, label_noise, min_label_weight, huber_factor = constants
    row_count = len(outputs)
    gradients, class_counts = np.empty((row_count, output_count), np.float32), np.zeros(output_count)
    for i in range(row_count if is_classification else 0):
        class_counts[int(y[start_index + i, 0])] += 1
    for i in range(row_count):
        if is_classification:
            label, max_logit, total = int(y[start_index + i, 0]), outputs[i, 0], np.float32(0)
            for c in range(output_count):
                max_logit = max(max_logit, outputs[i, c])
            for c in range(output_count):
                gradients[i, c] = np.exp(outputs[i, c] - max_logit)
                total += gradients[i, c]
            label_probability = gradients[i, label] / total
            noisy_probability = label_probability + label_noise * class_counts[label] / row_count
            label_weight = max(label_probability / noisy_probability, min_label_weight) if label_noise else 1.0
            for c in range(output_count):
                gradients[i, c] = label_weight * (gradients[i, c] / total - (c == label))
        else:
            for c in range(output_count):
                target = (y[start_index + i, c] - target_scaler_state[CENTER, c]) * target_scaler_state[
                    INVERSE_SCALE, c
                ]
                target = min(max(target, -MAX_STANDARDIZED_TARGET), MAX_STANDARDIZED_TARGET)
                gradients[i, c] = outputs[i, c] - target
    for c in range(0 if is_classification else output_count):
        huber_delta = huber_factor * _compute_upper_quartile(gradients[:, c])
        for i in range(row_count):
            gradients[i, c] = min(max(gradients[i, c], -huber_delta), huber_delta)
    for i in range(row_count):
        weight = np.float32(sample_weights[start_index + i] if len(sample_weights) else 1 / row_count)
        for c in range(output_count):
            gradients[i, c] *= weight
        if len(distillation_targets):
            min_target = np.inf
            for target in distillation_targets[start_index + i]:
                min_target = target if target < min_target else min_target
            for c in range(output_count):
                target = distillation_targets[start_index + i, c]
                difference = outputs[i, c] - target if target == target else max(outputs[i, c] - min_target, 0.0)
                gradients[i, c] += 2 * distillation_weights[start_index + i] * difference / output_count
        for c in range(output_count):
            outputs[i, c] = gradients[i, c]


@kernel
def _compute_upper_quartile(errors: np.ndarray) -> float:
    """Return the upper quartile of `abs(errors)`.

    Counting ranks is quadratic, but batches are small, and it compiles much faster than sorting.
    """
    for error in errors:
        smaller_count = smaller_or_equal_count = 0
        for other in errors:
            smaller_count += abs(other) < abs(error)
            smaller_or_equal_count += abs(other) <= abs(error)
        if smaller_count <= 3 * len(errors) // 4 < smaller_or_equal_count:
            return abs(error)
    return 0.0


@row_kernel
def _backward_layers(
    weights: np.ndarray, sizes: tuple, row_count: int, activations: tuple, workspace: np.ndarray, gradient: np.ndarray
) -> None:
    """Write the weights' `gradient`, from the outputs' gradient in `activations[-1]`.

    Each hidden layer's activations are replaced with their gradient.
    """
    end = len(gradient)
    for layer in range(LAYER_COUNT - 1, -1, -1):
        inputs, input_count, unit_count = activations[layer], sizes[layer], sizes[layer + 1]
        input_stride, unit_stride, start = (
            input_count + PADDING,
            unit_count + PADDING,
            end - (input_count + 1) * unit_count,
        )
        deltas, layer_weights, layer_gradient = (
            (activations[layer + 1], unit_stride, 1),
            weights[start:],
            gradient[start:],
        )
        multiply_matrices(
            (inputs, 1, input_stride),
            deltas,
            (input_count + 1, row_count, unit_count),
            NO_MINIMUM,
            (workspace, unit_stride, 1),
        )
        for j in range(input_count + 1):
            source, destination = workspace[j * unit_stride :], layer_gradient[j * unit_count :]
            for unit in range(unit_count):
                destination[unit] = source[unit]
        if layer:
            transposed, products = workspace, workspace[unit_count * input_count :]
            for j in range(input_count):
                for unit in range(unit_count):
                    transposed[np.uintp(unit * input_count + j)] = layer_weights[np.uintp(j * unit_count + unit)]
            multiply_matrices(
                deltas,
                (transposed, input_count, 1),
                (row_count, unit_count, input_count),
                NO_MINIMUM,
                (products, input_stride, 1),
            )
            for row in range(row_count):
                source, destination = products[row * input_stride :], inputs[row * input_stride :]
                for j in range(input_count):
                    destination[j] = source[j] if destination[j] > 0 else np.float32(0)
        end = start


@kernel(fastmath=True)
def apply_adamw_step(
    parameter_state: np.ndarray, gradient: np.ndarray, step_number: int, hyperparameters: tuple[float, ...]
) -> None:
    """Apply one AdamW step to `parameter_state` in place, and update the moving average of the weights."""
    learning_rate, beta1, beta2, weight_decay, epsilon, averaging_rate = hyperparameters
    weights, average = parameter_state[ParameterRow.WEIGHTS], parameter_state[ParameterRow.AVERAGE]
    first_moment = parameter_state[ParameterRow.FIRST_MOMENT]
    second_moment = parameter_state[ParameterRow.SECOND_MOMENT]
    step_size = np.float32(learning_rate / (1 - beta1**step_number))
    decay_factor = np.float32(1 - learning_rate * weight_decay)
    bias_correction = np.float32(1 / (1 - beta2**step_number))
    epsilon32, averaging_rate32 = np.float32(epsilon), np.float32(averaging_rate)
    first_moment_rate, second_moment_rate = np.float32(1 - beta1), np.float32(1 - beta2)
    # Keeps the moments of dead units from decaying into denormals, on which a CPU is many times slower.
    denormal_guard = np.float32(1e-15)
    for i in range(len(weights)):
        g = gradient[i] + denormal_guard
        m = first_moment[i] + first_moment_rate * (g - first_moment[i])
        v = second_moment[i] + second_moment_rate * (g * g - second_moment[i])
        weight = weights[i] * decay_factor - step_size * m / (np.sqrt(v * bias_correction) + epsilon32)
        first_moment[i], second_moment[i], weights[i] = m, v, weight
        average[i] += averaging_rate32 * (weight - average[i])


@kernel(fastmath=True)
def _apply_group_lasso(weights: np.ndarray, input_count: int, unit_count: int, threshold: float) -> None:
    """Apply the proximal step of the group lasso to the first layer, so that irrelevant inputs get zero weights.

    The norm of each input's outgoing weights shrinks by `threshold`.
    """
    for j in range(input_count):
        outgoing, squared_norm = weights[j * unit_count : (j + 1) * unit_count], np.float32(1e-12)
        for unit in range(len(outgoing)):
            squared_norm += outgoing[unit] * outgoing[unit]
        shrinkage_factor = np.float32(max(1 - threshold / np.sqrt(squared_norm), 0.0))
        for unit in range(len(outgoing)):
            outgoing[unit] *= shrinkage_factor


@kernel
def run_training_steps(
    state: tuple,
    shared_X: np.ndarray,
    X: np.ndarray,
    row_indices: np.ndarray,
    shape: tuple,
    loss: tuple,
    penalty_gradient: np.ndarray,
    steps: tuple[int, int],
    hyperparameters: tuple[float, ...],
) -> np.ndarray:
    """Take AdamW and group lasso steps on consecutive batches, and return the last one's gradient.

    Parameters
    ----------
    state
        The parameter state, the input scaler state and the target scaler state.
    shared_X, X, row_indices
        Each batch is all of `shared_X`, followed by the rows of `X` at an equal part of `row_indices`.
    loss
        Has a row for each row of each batch.
    penalty_gradient
        Is added to every gradient, unless it is empty.
    steps
        The numbers of earlier steps and of steps to take. With none to take, only the gradient is computed.
    """
    (parameter_state, input_scaler_state, target_scaler_state), (completed_step_count, step_count) = state, steps
    learning_rate, beta1, beta2, weight_decay, epsilon, min_averaging_rate, lasso_strength = hyperparameters
    weights, gradient = parameter_state.reshape(-1), np.empty(parameter_state.shape[1], np.float32)
    part_size = len(row_indices) // max(step_count, 1)
    batch_size = len(shared_X) + part_size
    sizes, activations = allocate_activations(batch_size, shape)
    workspace_size = 0
    for layer in range(LAYER_COUNT):
        layer_size = (sizes[layer] + TILE_ROWS) * (sizes[layer + 1] + PADDING)
        workspace_size = max(workspace_size, layer_size + len(activations[layer]))
    workspace, outputs = np.empty(workspace_size, np.float32), activations[-1].reshape(-1, sizes[-1] + PADDING)
    for row in range(len(shared_X)):
        encode_row(input_scaler_state, shared_X[row], shape, activations[0], row)
    for step in range(max(step_count, 1)):
        for row in range(part_size):
            encode_row(
                input_scaler_state, X[row_indices[step * part_size + row]], shape, activations[0], len(shared_X) + row
            )
        forward_layers(weights, sizes, batch_size, activations)
        _compute_output_gradients(outputs[:batch_size], sizes[-1], target_scaler_state, loss, step * batch_size)
        _backward_layers(weights, sizes, batch_size, activations, workspace, gradient)
        for i in range(len(penalty_gradient)):
            gradient[i] += penalty_gradient[i]
        if step_count:
            # The rate starts at 1, so that the initial weights soon leave the average.
            averaging_rate = max(min_averaging_rate, 3 / (completed_step_count + step + 3))
            adamw_hyperparameters = (learning_rate, beta1, beta2, weight_decay, epsilon, averaging_rate)
            apply_adamw_step(parameter_state, gradient, completed_step_count + step + 1, adamw_hyperparameters)
            _apply_group_lasso(weights, sizes[0], sizes[1], learning_rate * lasso_strength)
    return gradient


@kernel
def update_scalers(state: tuple, X: np.ndarray, y: np.ndarray, date_columns: np.ndarray) -> None:
    """Update the scaler states in `state` with new rows. `y` (rows × targets) is ignored in classification."""
    _, input_scaler_state, target_scaler_state = state
    for scaler_state, values, suppress_time_like in ((input_scaler_state, X, True), (target_scaler_state, y, False)):
        if scaler_state.shape[1]:
            update_scaler_state(scaler_state, values, suppress_time_like, np.inf)
    for column in date_columns:
        input_scaler_state[INVERSE_SCALE, column] = min(
            input_scaler_state[INVERSE_SCALE, column], MAX_DATE_INVERSE_SCALE
        )


@kernel
def gather_labels(new_y: np.ndarray, stored_y: np.ndarray, row_indices: np.ndarray, step_count: int) -> np.ndarray:
    """Return rows × columns: for each step `new_y`, and then `stored_y` at its part of `row_indices`."""
    part_size, width = len(row_indices) // step_count, new_y.size // len(new_y)
    batch_size = len(new_y) + part_size
    y, new_values, stored_values = np.empty((step_count * batch_size, width)), new_y.flat, stored_y.flat
    for step in range(step_count):
        for column in range(width):
            for row in range(len(new_y)):
                y[step * batch_size + row, column] = new_values[row * width + column]
            for row in range(part_size):
                stored_value = stored_values[row_indices[step * part_size + row] * width + column]
                y[step * batch_size + len(new_y) + row, column] = stored_value
    return y
