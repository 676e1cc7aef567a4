"""Experiment execution: runs, sweeps, scoring and the study of the measure."""
