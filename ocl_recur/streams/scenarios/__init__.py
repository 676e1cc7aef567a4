"""Scenarios: seeded streams that are built from concepts and a schedule."""
