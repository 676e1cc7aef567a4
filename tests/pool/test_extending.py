"""The pool's extension points: settings and detectors."""

import pytest

from ocl_recur import PoolClassifier, load
from ocl_recur.methods.parts.detectors import DDM, PageHinkley


def test_threshold_options_take_effect_and_are_saved(generate_stream, tmp_path):
    X, y, _ = generate_stream((0, 1000), (1, 1000))
    PoolClassifier(options={"rise": 1e9, "rise_and_lead": 1e9, "shift": 1e9, "network": {"ramps": 0}}).save(
        tmp_path / "m"
    )
    assert load(tmp_path / "m").prequential(X, y).events == [] != PoolClassifier().prequential(X, y).events


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ris": 3}, "no option 'ris'"),
        ({"rise": "high"}, "must be a number"),
        ({"blip": 2.5}, "whole number"),
        ({"challenger": "yes"}, "true or false"),
        ({"experts": ["oracle"]}, "experts must be one of .*; got 'oracle'"),
        ({"network": {"rate": -1}}, "rate of the network must be a number from 0"),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        PoolClassifier(options=options)


@pytest.mark.parametrize("method", ["pool", "ecpf"])
@pytest.mark.parametrize("detector", ["seed", DDM(), PageHinkley(threshold=5)], ids=["name", "ddm", "page-hinkley"])
def test_builtin_detector_state_is_saved(generate_stream, method, detector, tmp_path):
    X, y, _ = generate_stream((0, 1000), (1, 1000))
    model = PoolClassifier(method=method, detector=detector)
    model.learn_many(X[:990], y[:990])
    model.save(tmp_path / "model")
    events = [estimator.prequential(X[990:], y[990:]).events for estimator in (model, load(tmp_path / "model"))]
    assert events[0] == events[1] and "evolve" in {event.kind for event in events[0]}
