"""On PYTHONPATH, this puts the probe of `anyshard verify` into each Python of a run, however that was started."""

import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_run_the_one_that_this_hides()
if importlib.util.find_spec("anyshard"):  # a script may start a tool from another environment
    importlib.import_module("anyshard.verification.scripts.starting").prepare_process()
