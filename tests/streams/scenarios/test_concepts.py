"""Generators, domain transforms, and the kinds of drift."""

import itertools

import numpy as np
import pandas as pd
import pytest
from river.datasets import synth
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from ocl_recur.streams import Scenario, load_scenario
from ocl_recur.streams.scenarios.generators import GENERATORS

RNG = np.random.default_rng(0)
TABLE = RNG.normal([0, 100, -5, 3], [1, 30, 0.01, 2], (3000, 4))
IMAGES = RNG.random((60, 3, 6, 6), np.float32)


def generate_arrays(generator, row_count=4000, concept=None, **keys):
    source = {"generator": generator}
    return Scenario(source=source, concepts=[concept or {}], schedule={"rows": row_count}, **keys).arrays()[:2]


def apply_concept(X, **concept):
    """Return `X` and its labels, originally cycling through 0 to 5, after the transforms of `concept`."""
    source = {"data": (X, np.arange(len(X)) % 6), "shuffle": False}
    rows, y, _ = Scenario(source=source, concepts=[concept]).arrays()
    return rows.reshape(X.shape), y


def standardize(X):
    return (X - TABLE.mean(axis=0)) / TABLE.std(axis=0, ddof=1)


@pytest.mark.parametrize("name", GENERATORS)
def test_held_out_rows_are_new_rows_of_same_concept(name):
    scenario = Scenario(source={"generator": name}, schedule={"rows": 1000}, seed=3)
    (X, y, _), (held_out_X, held_out_y) = scenario.arrays(), scenario.held_out(0, 1000)
    assert held_out_X.shape == X.shape == (1000, np.prod(scenario.shape))
    assert held_out_X.equals(scenario.held_out("0", 1000)[0])
    if name not in ("stagger", "led"):  # which have few distinct rows
        assert not {row.tobytes() for row in X} & {row.tobytes() for row in held_out_X.to_numpy()}
    if name in ("hyperplane", "clusters", "sensors", "digits"):  # which a linear model can learn
        assert LogisticRegression(C=10, max_iter=500).fit(X, y).score(held_out_X.to_numpy(), held_out_y) > 0.9


@pytest.mark.parametrize("variant", [1, 4, 9])
def test_agrawal_distribution_matches_river(variant):
    X, y = generate_arrays("agrawal", 20_000, {"variant": variant})
    river_rows = np.array([[*x.values(), y] for x, y in itertools.islice(synth.Agrawal(variant, seed=0), 2000)])
    actual_rows = np.column_stack([X, y])
    assert (abs(actual_rows.mean(axis=0) - river_rows.mean(axis=0)) < 0.1 * actual_rows.std(axis=0)).all()
    assert X.std(axis=0) == pytest.approx(river_rows[:, :-1].std(axis=0), rel=0.06)


def test_random_models_differ_between_variants():
    scenario = Scenario(source={"generator": "hyperplane"}, concepts=2)
    coefficients = [LogisticRegression().fit(*scenario.held_out(concept)).coef_[0] for concept in (0, 1)]
    assert np.corrcoef(coefficients)[0, 1] < 0.9


def test_equal_class_priors_do_not_alternate_labels():
    _, y = generate_arrays("stagger", 8000, shares="equal")
    assert y.mean() == pytest.approx(0.5, abs=0.02)
    assert (y[1:] == y[:-1]).mean() == pytest.approx(0.5, abs=0.02)
    assert y[:4096].reshape(4, -1).mean(axis=1) == pytest.approx([0.5] * 4, abs=0.06)


def test_classes_without_prior_divide_remaining_probability():
    _, y = generate_arrays("clusters", 8000, {"shares": {"0": 0.6, "1": 0}})
    assert np.bincount(y) / len(y) == pytest.approx([0.6, 0, *[0.05] * 8], abs=0.015)
    assert 1 not in y


def test_label_noise_changes_only_requested_fraction_of_labels():
    (X, y), (noisy_X, noisy_y) = generate_arrays("clusters", 9000), generate_arrays("clusters", 9000, label_noise=0.2)
    assert (noisy_X == X).all()
    assert (y != noisy_y).mean() == pytest.approx(0.2, abs=0.015)


def test_virtual_drift_changes_inputs_but_not_labelling_function():
    scenario = load_scenario("virtual-drift")
    for concept, bounds in enumerate([(0, 0.4), (0.4, 0.6), (0.6, 1)]):
        X, y = scenario.held_out(concept)
        assert (X.x0.min(), X.x0.max()) == pytest.approx(bounds, abs=0.04)
        assert (y == (X.x0 < 0.5 + 0.3 * np.sin(3 * np.pi * X.x1))).all()


def test_real_drift_changes_labels_but_not_inputs():
    X, y = apply_concept(TABLE, relabel={"0": 1, 1: 9})
    assert np.array_equal(X, TABLE)
    assert y[:6].tolist() == [1, 9, 2, 3, 4, 5]
    relabelled = apply_concept(TABLE, relabel=3)[1][:6]
    assert sorted(relabelled) == list(range(6)) and (relabelled != np.arange(6)).sum() == 3


def test_shift_applies_to_all_or_selected_features():
    assert standardize(apply_concept(TABLE, shift=2)[0]) == pytest.approx(standardize(TABLE) + 2)
    X, _ = apply_concept(TABLE, shift=2, features=["x1"])
    assert np.not_equal(X, TABLE).any(axis=0).tolist() == [False, True, False, False]


def test_local_drift_applies_only_within_region():
    X, y = apply_concept(TABLE, shift=-3, relabel=6, where={"feature": "x0", "above": 1})
    assert ((X != TABLE).all(axis=1) == (TABLE[:, 0] > 1)).all()
    assert ((y != np.arange(len(y)) % 6) == (TABLE[:, 0] > 1)).all()


def test_table_is_transformed_in_units_of_standard_deviation():
    standardized = standardize(TABLE)
    assert standardize(apply_concept(TABLE, rotate=90)[0]) == pytest.approx(
        standardized[:, [1, 0, 3, 2]] * [-1, 1, -1, 1]
    )
    assert standardize(apply_concept(TABLE, contrast=0.5)[0]) == pytest.approx(standardized / 2)
    assert standardize(apply_concept(TABLE, blur=1)[0]) == pytest.approx(ndimage.gaussian_filter1d(standardized, 1))
    assert (standardize(apply_concept(TABLE, noise=0.3)[0]) - standardized).std(axis=0) == pytest.approx(
        [0.3] * 4, rel=0.05
    )


def test_image_transforms_match_reference_implementations():
    assert apply_concept(IMAGES, rotate=90)[0] == pytest.approx(np.rot90(IMAGES, axes=(2, 3)), abs=1e-6)
    rotated = ndimage.rotate(IMAGES, 30, (2, 3), reshape=False, order=1, mode="grid-constant")
    assert apply_concept(IMAGES, rotate=30)[0] == pytest.approx(rotated, abs=1e-5)
    assert apply_concept(IMAGES, blur=1)[0] == pytest.approx(ndimage.gaussian_filter(IMAGES, (0, 0, 1, 1)))
    low_contrast = apply_concept(IMAGES, contrast=0.25)[0]
    assert low_contrast.std(axis=(2, 3)) == pytest.approx(IMAGES.std(axis=(2, 3)) / 4, abs=1e-6)
    assert low_contrast.mean(axis=(2, 3)) == pytest.approx(IMAGES.mean(axis=(2, 3)), abs=1e-6)
    assert (apply_concept(IMAGES, noise=0.1)[0] - IMAGES).std() == pytest.approx(0.1, rel=0.05)


def test_each_concept_has_distinct_fixed_permutation():
    X, _, concept = Scenario(
        source={"data": (np.tile([0.0, 1, 2], (600, 1)), np.zeros(600))}, concepts=[{}, *[{"permute": True}] * 5]
    ).arrays()
    assert len(np.unique(np.column_stack([X, concept]), axis=0)) == len(np.unique(X, axis=0)) == 6


def test_transforms_preserve_text_and_missing_values():
    frame = pd.DataFrame({"a": [1, None, 3, 4], "town": ["x", "y", None, "x"], "b": [5, 6, 7, 9], "y": ["u", None] * 2})
    source = {"data": frame, "label": "y", "shuffle": False}
    (chunk,) = Scenario(source=source, concepts=[{"rotate": 45, "relabel": {"u": "v"}}]).chunks()
    assert chunk.X.town.equals(frame.town)
    assert chunk.X.isna().equals(frame.drop(columns="y").isna())
    assert chunk.y.tolist() == ["v", None, "v", None]
