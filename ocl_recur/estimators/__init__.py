"""The public estimators. Each combines input and label encoders with a continual learning method."""

from ocl_recur.estimators.checkpoint import load
from ocl_recur.estimators.classifier import PoolClassifier
from ocl_recur.estimators.regressor import PoolRegressor
from ocl_recur.estimators.trace import Trace

__all__ = ["PoolClassifier", "PoolRegressor", "Trace", "load"]
