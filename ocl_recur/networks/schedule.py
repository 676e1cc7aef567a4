"""The learning rate and weight averaging schedules of all networks, as functions of the rows seen of one concept."""

LEARNING_RATE_DECAY_ROWS = 2000  # the learning rate is divided by sqrt(1 + rows / this value)
AVERAGING_DECAY_ROWS = 300  # the rate of the weights' moving average is divided by 1 + rows / this value
MAX_SCHEDULE_ROWS = 20_000  # the decay stops here, so that a state can still adapt to slow drift
# After t steps the rate is at least power / (t + power), so the initial weights soon drop out of the average.
AVERAGING_POWER = 3
# Steps on augmented images are noisier, and gain from an average over about the last eighth of them.
IMAGE_AVERAGING_POWER, IMAGE_AVERAGING_DECAY_ROWS = 7, 100


def compute_averaging_rate(initial_rate: float, row_count: int, step_count: int, has_images: bool = False) -> float:
    """Return the update rate of a module's averaged weights for the next step. An `initial_rate` of 1 stays 1."""
    if initial_rate >= 1:
        return 1.0
    power = IMAGE_AVERAGING_POWER if has_images else AVERAGING_POWER
    decay_rows = IMAGE_AVERAGING_DECAY_ROWS if has_images else AVERAGING_DECAY_ROWS
    return max(initial_rate / (1 + row_count / decay_rows), power / (step_count + power))
