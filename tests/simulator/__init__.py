"""A simulated GPU and NCCL for CPU builds of torch. docs/simulator.md is its manual.

Kernels run at once and in program order, so values are always right. Faults are found by vector clocks instead.
Importing this package changes nothing, and does not import torch.
"""

from .activation import activate, is_active
from .reporting import expecting_faults, faults
from .trace import Recording, recording

__all__ = ["Recording", "activate", "contexts", "expecting_faults", "faults", "is_active", "recording"]


def contexts():
    """For each GPU on which this process has a context, the name of the thread that made it."""
    from . import cuda

    return cuda.contexts()
