"""Explanations of events in the user's feature and class names. They do not affect any decision."""
