"""Readers of other tools' checkpoints. They need no process group, and run no code from a file."""
