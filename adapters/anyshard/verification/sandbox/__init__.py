"""Runs processes so that they change no file that was there before, and leave nothing behind. It imports no torch."""
