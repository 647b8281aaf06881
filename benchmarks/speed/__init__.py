"""Time and memory of a training step: anyshard beside each backend written by hand."""
