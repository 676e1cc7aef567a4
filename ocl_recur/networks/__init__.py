"""Networks: the built-in multilayer perceptron, and the adapter for a user's torch module."""
