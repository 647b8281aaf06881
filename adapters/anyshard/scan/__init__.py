"""Finds, and rewrites, code that is tied to one backend. It runs none of that code, and imports no torch."""
