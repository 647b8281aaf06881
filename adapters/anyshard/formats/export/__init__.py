"""Writes a checkpoint's contents in any output format, in one process and one part at a time."""
