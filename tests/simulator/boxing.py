"""Operators take groups and reductions, and return works, as script objects. Python's own are of other types."""

import ctypes

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_HAS_BOXING = hasattr(dist.ProcessGroup, "unbox") and hasattr(dist.Work, "boxed")


def _address_of(group):
    """pybind11 keeps the C++ object's address right after Python's header."""
    return ctypes.c_int64.from_address(id(group) + object.__basicsize__).value


def unboxed(group):
    if _HAS_BOXING:
        return dist.ProcessGroup.unbox(group)
    address = torch.ops.simulator.address_of(group)
    return next(known for known in c10d._world.pg_map if _address_of(known) == address)


def name_of_reduction(op):
    return dist.ReduceOp.RedOpType(torch.ops.simulator.kind_of(op)).name


def finished_work(result):
    if not _HAS_BOXING:
        return torch.ops.simulator.finished_work(result)
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()
