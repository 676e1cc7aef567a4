"""Drift and recurrence detection from per-row errors and input likelihoods."""
