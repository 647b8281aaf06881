"""Decides when to gather, free and reduce. The backend then does it."""
