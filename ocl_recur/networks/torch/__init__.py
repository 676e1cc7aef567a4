"""The adapter that trains a user's torch module through the `Network` interface."""
