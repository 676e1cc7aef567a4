"""The bundled scenarios, and the error messages for invalid ones."""

import hashlib
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from river import evaluate, metrics, tree

from ocl_recur.experiments.config import create_run_config
from ocl_recur.experiments.export_command import export_stream
from ocl_recur.streams import Scenario, load_scenario, shipped

OFFLINE_SCENARIOS = [name for name, description in shipped().items() if "download" not in description]
SINE = {"generator": "sine"}


@pytest.fixture(autouse=True)
def disable_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_RECUR_DATA", str(tmp_path))


@pytest.mark.parametrize("name", OFFLINE_SCENARIOS)
def test_export_bytes_depend_only_on_seed(name, tmp_path):
    def compute_export_digest(seed, file_name):
        row_count = export_stream(*create_run_config({"source": name, "seed": seed}), tmp_path / file_name)
        assert row_count == sum(visit.rows for visit in load_scenario(name, seed).visits)
        return hashlib.sha256((tmp_path / file_name).read_bytes()).hexdigest()

    assert (
        compute_export_digest(1, "a.parquet")
        == compute_export_digest(1, "b.parquet")
        != compute_export_digest(2, "c.parquet")
    )


def test_rows_do_not_depend_on_earlier_calls():
    scenario = load_scenario("demo")
    next(scenario.chunks())
    scenario.held_out(2)
    assert all(map(np.array_equal, scenario.arrays(), load_scenario("demo").arrays()))


def test_listing_scenarios_imports_no_heavy_library():
    code = "import sys, ocl_recur.streams as s; print(len(s.shipped()), *{'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [str(len(shipped()))]
    assert len(OFFLINE_SCENARIOS) >= 20


def test_memory_does_not_grow_with_stream_length():
    def measure_peak_memory(row_count):
        tracemalloc.start()
        schedule = {"visits": 2, "rows": row_count // 4, "transition": "gradual"}
        scenario = Scenario(source={"generator": "clusters"}, concepts=2, schedule=schedule)
        assert sum(len(chunk.y) for chunk in scenario.chunks()) == row_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(40_000) * 1.2 > measure_peak_memory(1_000_000)


def test_demo_has_no_duplicate_rows():
    X, _, _ = Scenario.from_dict(
        {**load_scenario("demo").spec.model_dump(exclude_unset=True), "concepts": [{}] * 4}
    ).arrays()
    assert len(np.unique(X, axis=0)) == len(X) == 4 * 6 * 400


def test_sale_relabels_one_class_and_adds_permanent_class():
    _, y, concept = load_scenario("sale").arrays()
    assert len(set(y)) == 50
    assert 49 not in y[concept == 0] and 0 not in y[concept == 1]
    assert [(y[concept == 1] == 49).mean(), (y[9000:] == 0).mean()] == pytest.approx([0.05, 0.05], abs=0.012)
    assert 48 not in y[:7000] and 48 in y[7000:7200] and 48 in y[-200:]


def test_seasons_are_autocorrelated_also_during_transitions():
    scenario = load_scenario("seasons")
    X, _, _ = scenario.arrays()
    assert [(visit.concept, visit.rows) for visit in scenario.visits] == [(season, 30_000) for season in range(4)] * 3
    for start in (10_000, 29_000):
        assert np.corrcoef(X[start : start + 2000, 0], X[start + 1 : start + 2001, 0])[0, 1] > 0.9


def test_scenario_works_as_river_dataset():
    scenario = Scenario(source={"generator": "sea"}, schedule={"rows": 1000})
    assert evaluate.progressive_val_score(scenario, tree.HoeffdingTreeClassifier(), metrics.Accuracy()).get() > 0.85


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"source": None}, "source: input should be a valid dictionary"),
        ({"source": {}}, "source: set exactly one of generator"),
        ({"source": {"generator": "sin"}}, "no generator 'sin': did you mean 'sine'?"),
        ({"source": {**SINE, "reuse": True}}, "'reuse' cannot be used with 'generator'"),
        (
            {"source": {"generator": "rbf", "options": {"n_features": 0}}},
            "n_features must be an integer from 1 to 10000; got 0",
        ),
        (
            {"source": {"generator": "rbf", "options": {"n_features": 2.5}}},
            "n_features must be an integer from 1 to 10000; got 2.5",
        ),
        ({"source": {"generator": "friedman"}, "shares": "equal"}, "a regression has no classes"),
        ({"shedule": {}}, "unknown key 'shedule': did you mean 'schedule'?"),
        ({"seed": 3}, "unknown key 'seed'"),
        ({"label_noise": 5}, "label_noise: input should be less than or equal to 1, not 5"),
        ({"concepts": 5}, "concepts[4]: variant must be at most 3 for sine"),
        ({"concepts": 0}, "concepts: input should be greater than or equal to 1"),
        ({"concepts": [{}, {"rotat": 3}]}, "concepts[1]: unknown key 'rotat'"),
        ({"concepts": [{}, {"rotate": "far"}]}, "concepts[1].rotate: input should be a valid number"),
        ({"concepts": [{"where": {}}]}, "concepts[0].where: 'feature' is missing"),
        ({"concepts": [{"relabel": {"7": 0}}]}, "concepts[0]: there is no class '7'"),
        ({"concepts": [{"shares": {0: 0.7, 1: 0.7}}]}, "shares must sum to 1; got 1.4"),
        ({"concepts": [{"shares": {1: 1}, "within": [0.95, 1]}]}, "no rows of the class 1"),
        ({"concepts": [{"permute": True}] * 2}, "too few ways to permute"),
        ({"concepts": [{"name": "a"}] * 2}, "two concepts are named 'a'"),
        ({"schedule": {"rows": -5}}, "schedule.rows: input should be greater than or equal to 1, not -5"),
        ({"schedule": {"rows": [9, 3]}}, "rows must be an integer or [min, max]"),
        ({"schedule": {"transition": "partial"}}, "partial and evolving are set on a concept"),
        ({"schedule": {"width": 50}}, "width needs a gradual or an incremental transition"),
        ({"schedule": {"order": [["winter", 5]]}}, "no concept 'winter'"),
        ({"schedule": {"blips": 2}}, "schedule.blips requires a second concept"),
        ({"concepts": 4, "schedule": {"visits": 10**6}}, "the limit is 1,000,000"),
    ],
)
def test_invalid_scenario_raises_one_line_error(keys, expected_message):
    with pytest.raises(ValueError, match=re.escape(expected_message)) as error_info:
        Scenario.from_dict({"source": SINE, **keys})
    assert "\n" not in str(error_info.value)


def test_invalid_name_or_file_appears_in_error(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'stagger'"):
        load_scenario("stager")
    (path := tmp_path / "mine.toml").write_text("[source")
    with pytest.raises(ValueError, match=r"mine\.toml is not valid TOML"):
        load_scenario(path)
    path.write_text("concepts = 2")
    with pytest.raises(ValueError, match=r"mine\.toml: 'source' is missing"):
        load_scenario(path)


def test_building_demand_depends_on_season_and_holidays():
    scenario = load_scenario("building")
    (X, demand, concept), names = scenario.arrays(), np.array(scenario.concepts)
    hour, weekday, temperature, humidity = X.T
    assert "Simulated" in scenario.description and (24 * weekday + hour == np.arange(len(X)) % 168).all()
    is_office_hour = (weekday < 5) & (hour >= 8) & (hour < 18)

    def fit_slopes_and_mean(name):
        row_mask = is_office_hour & (names[concept] == name)
        inputs = np.column_stack([temperature[row_mask], humidity[row_mask], np.ones(row_mask.sum())])
        return *np.linalg.lstsq(inputs, demand[row_mask])[0][:2], demand[row_mask].mean()

    winter, summer, holiday = map(fit_slopes_and_mean, ("winter", "summer", "summer holiday"))
    assert winter[0] < -1 < 1 < summer[0] and abs(winter[1]) < 0.1 < summer[1] and holiday[2] < summer[2] / 2
