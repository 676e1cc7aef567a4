"""Continual learning methods for neural networks. They use NumPy layers or the estimator's own network."""
