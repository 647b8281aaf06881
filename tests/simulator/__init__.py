"""A simulated GPU and NCCL for CPU builds of torch. docs/simulator.md is its manual.

Kernels run at once and in program order, so values are always right. Faults are found by vector clocks instead.
Importing this package changes nothing, and does not import torch.

A test is marked `simulated`, or `gpu` if a real one will do. It runs in a fork, so that pytest's process never uses
CUDA, unless it is marked `unforked`. `recording()` gives a block's `host_waits`, `overlapping(...)`, `kernels`,
`bytes_copied()`, `peak_memory` and `worst_memory`, which adds what `record_stream` withholds if the host runs as far
ahead as it may. On a real GPU it stays empty. `expecting_faults()` collects faults without failing.

It does as CUDA does where that has hidden faults:

- `torch.cuda.Stream()` deals 32 streams of each priority in turn, and each NCCL group takes one of them.
- Setting a stream switches the device, and that makes a context.
- A recurrent layer's `flatten_parameters()` moves its weights into one new buffer, as with cuDNN.
- NCCL's groups have `abort` and `_group_start` only in the releases whose real class has them. With a bound device, a
  new group waits for all ranks, where the release's gloo lets torch split it.
- `torch.cuda.graph` marks its stream as capturing. It records nothing.

Unlike with NCCL, gloo moves the bytes during the call, so a rank blocks until its peers arrive. Calls that do not match
hang for ten seconds, in which an abort ends them. A blocking call runs on the current stream, as from torch 2.8, and
`record_stream` is called only for a work that nobody waits for. `foreach` operators run one tensor at a time.
A CUDA build of torch cannot have the simulator, since its CUDA device type is taken.
"""

from .activation import activate, is_active
from .reporting import expecting_faults, faults
from .trace import Recording, recording

__all__ = ["Recording", "activate", "contexts", "expecting_faults", "faults", "is_active", "recording"]


def contexts():
    """For each GPU on which this process has a context, the name of the thread that made it."""
    from . import cuda

    return cuda.contexts()
