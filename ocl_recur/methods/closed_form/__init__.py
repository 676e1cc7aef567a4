"""Linear models with closed-form solutions instead of gradient descent."""
