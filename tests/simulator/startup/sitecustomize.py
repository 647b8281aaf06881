"""On PYTHONPATH, this gives the simulated GPU to every Python that imports torch."""

import importlib.util
import os
import sys

# By its path, since putting tests/ on sys.path would shadow the program's own modules.
_init = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
_spec = importlib.util.spec_from_file_location("simulator", _init)
_simulator = sys.modules["simulator"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_simulator)
if _simulator.activation.GPUS in os.environ:
    _simulator.activate(int(os.environ[_simulator.activation.GPUS]))
