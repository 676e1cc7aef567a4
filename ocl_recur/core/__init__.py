"""Shared foundations: tasks, settings, validation, hashing, JIT compilation and atomic writes."""
