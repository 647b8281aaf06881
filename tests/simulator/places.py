"""Says which lines of Python caused an operation."""

import functools
import os
import sys

_HERE = os.path.dirname(__file__)
_RELAYS = ("distributed_c10d.py", "c10d_logger.py", "_ops.py", "contextlib.py", "typing_extensions.py")
_DEPTH = 3


@functools.cache
def _describe(path):
    """The file's name, whether it only passes calls on, and whether it is anyshard's."""
    folder, name = os.path.split(path)
    return name, folder == _HERE or name in _RELAYS, "/anyshard/" in path and "/tests/" not in path


def place():
    """The innermost line, then the nearest of anyshard's: 'linear.py:134<engine.py:90<model.py:61'."""
    frame, found = sys._getframe(1), []
    while frame is not None and len(found) < _DEPTH:
        name, is_relay, is_ours = _describe(frame.f_code.co_filename)
        if not is_relay and (is_ours or not found):
            found.append(f"{name}:{frame.f_lineno}")
        frame = frame.f_back
    return "<".join(found) or "autograd"
