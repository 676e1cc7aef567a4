"""A simulation of an office building's hourly electricity demand. It uses no measured data; the parameters are ours.

It follows the survey's description of the problem of Wu et al.: heating, ventilation and air conditioning depend on
temperature and humidity, and that dependence changes with the season and with occupancy.
"""

import numpy as np
from scipy.signal import lfilter

from ocl_recur.streams.scenarios.samplers import BatchGenerator

SEASON_MEAN_CELSIUS = (2.0, 14.0, 27.0)  # winter, spring and autumn, summer
DAILY_AMPLITUDE_CELSIUS = 4.5
WARMEST_HOUR = 15
# The weather deviates from the daily cycle by AR(1) noise.
TEMPERATURE_STD_CELSIUS = 3.0
HUMIDITY_STD_PERCENT = 8.0
WEATHER_TIME_CONSTANT_HOURS = 48
MEAN_HUMIDITY_PERCENT = 65.0
HUMIDITY_DROP_PER_DEGREE = 2.5  # percentage points per °C above the season's mean
OCCUPIED_HOUR_RANGE = (8, 18)
WORKING_DAYS_PER_WEEK = 5
# Each pair is (empty, occupied). The thresholds are outdoor temperatures; occupants and equipment add heat indoors.
HEATING_THRESHOLDS_CELSIUS = (12.0, 19.0)
COOLING_THRESHOLDS_CELSIUS = (28.0, 19.0)
VENTILATION_KW = (6.0, 22.0)
HEATING_KW_PER_DEGREE = 2.0
COOLING_KW_PER_DEGREE = 3.0
DEHUMIDIFYING_KW_PER_PERCENT = 0.5  # above the threshold, while an occupied building is cooled
HUMIDITY_THRESHOLD_PERCENT = 50.0
DEMAND_NOISE_FRACTION = 0.05  # standard deviation of the multiplicative noise


def create_building_generator(variant: int, seed: int) -> BatchGenerator:
    """Return a generator of hourly rows (hour, weekday, temperature, humidity), with the demand in kW as the target.

    Variants 0 to 2 are the seasons in working weeks, and 3 to 5 in holidays. Each starts on a Monday at midnight.
    """
    is_holiday, season = divmod(variant, len(SEASON_MEAN_CELSIUS))
    rng, decay, elapsed_hours = np.random.default_rng(seed), np.exp(-1 / WEATHER_TIME_CONSTANT_HOURS), 0
    filter_state = decay * rng.normal(size=(1, 2))

    def generate_batch(row_count: int) -> tuple[np.ndarray, np.ndarray]:
        nonlocal filter_state, elapsed_hours
        day, hour = np.divmod(np.arange(elapsed_hours, elapsed_hours + row_count), 24)
        elapsed_hours += row_count
        innovations = rng.normal(size=(row_count, 2))
        weather_noise, filter_state = lfilter([np.sqrt(1 - decay**2)], [1, -decay], innovations, 0, filter_state)
        daily_cycle = DAILY_AMPLITUDE_CELSIUS * np.cos(2 * np.pi * (hour - WARMEST_HOUR) / 24)
        temperature_offset = daily_cycle + TEMPERATURE_STD_CELSIUS * weather_noise[:, 0]
        temperature = SEASON_MEAN_CELSIUS[season] + temperature_offset
        expected_humidity = MEAN_HUMIDITY_PERCENT - HUMIDITY_DROP_PER_DEGREE * temperature_offset
        humidity = (expected_humidity + HUMIDITY_STD_PERCENT * weather_noise[:, 1]).clip(0, 100)
        is_working_hour = (OCCUPIED_HOUR_RANGE[0] <= hour) & (hour < OCCUPIED_HOUR_RANGE[1])
        occupancy = ((day % 7 < WORKING_DAYS_PER_WEEK) & is_working_hour & (not is_holiday)).astype(int)
        heating_degrees = (np.take(HEATING_THRESHOLDS_CELSIUS, occupancy) - temperature).clip(0)
        cooling_degrees = (temperature - np.take(COOLING_THRESHOLDS_CELSIUS, occupancy)).clip(0)
        excess_humidity = (humidity - HUMIDITY_THRESHOLD_PERCENT).clip(0) * occupancy * (cooling_degrees > 0)
        demand = (
            np.take(VENTILATION_KW, occupancy)
            + HEATING_KW_PER_DEGREE * heating_degrees
            + COOLING_KW_PER_DEGREE * cooling_degrees
            + DEHUMIDIFYING_KW_PER_PERCENT * excess_humidity
        )
        noisy_demand = demand * (1 + DEMAND_NOISE_FRACTION * rng.normal(size=row_count))
        return np.column_stack([hour, day % 7, temperature, humidity]), noisy_demand

    return generate_batch
