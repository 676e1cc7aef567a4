"""Checkpoints and pickles: the schema of what is stored, its serialization, and the migrations of earlier formats."""
