"""Runs a training script as it stands and under `anyshard run`, and compares the runs."""
