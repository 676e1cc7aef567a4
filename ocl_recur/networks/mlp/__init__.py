"""The built-in multilayer perceptron, which is the default network."""
