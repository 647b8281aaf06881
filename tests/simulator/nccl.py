"""The simulated NCCL as torch.distributed sees it: its groups, and the work that a call returns."""

import datetime
import functools
import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyshard.versions import groups
from anyshard.versions.release import TORCH

from . import collectives, communicator, streams

_METHODS = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "send", "recv"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
_TIMEOUT = datetime.timedelta(minutes=10)
_operators = torch.library.Library("c10d", "IMPL")


def _split(parent, device=None):
    """With a bound device, a new group's communicator comes from the world's, and all ranks must take part."""
    parent.barrier(dist.BarrierOptions()).wait()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """Gloo moves the bytes. torch registers this for CUDA alone, and so refuses host tensors by itself."""

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self._timeout, self.split_from = _TIMEOUT, None

    def __init__(self, store, rank, size, options):
        if options.split_from is not None:
            _split(options.split_from)
        super().__init__(store, rank, size, timeout=options._timeout)

    def _shutdown(self):
        """Old releases call this on NCCL's groups only. Gloo closes its sockets when it is dropped."""


class Work(dist.Work):
    """A call on NCCL's own stream. It keeps its tensors until a stream has been made to wait for it."""

    def __init__(self, call, finished):
        super().__init__()
        self._call, self._finished = call, finished

    def wait(self, timeout=None):
        if self._call.transfer is not None:
            self._call.transfer.wait()
        self._call.end.wait(streams.current_stream(self._call.stream.device))
        self._call.tensors = self._call.transfer = None
        return True

    def is_completed(self):
        return self._call.end.query()

    def get_future(self):
        self.wait()  # a CPU build has no future that knows streams, so this wait comes early
        return self._finished.get_future()

    def result(self):
        return self._finished.result()


class _JoinedWork(dist.Work):
    def __init__(self, works):
        super().__init__()
        self._works = works

    def wait(self, timeout=None):
        return all(work.wait() for work in self._works)

    def is_completed(self):
        return all(work.is_completed() for work in self._works)


def _coalescing(batch_isend_irecv):
    """NCCL gives one work for the whole batch, and gloo one for each transfer."""

    @functools.wraps(batch_isend_irecv)
    def run(p2p_op_list):
        works = batch_isend_irecv(p2p_op_list)
        return [_JoinedWork(works)] if p2p_op_list[0].tensor.is_cuda else works

    return run


def _is_on_host(value):
    return any(map(_is_on_host, value)) if isinstance(value, list) else getattr(value, "is_cpu", False)


def _has_dispatch(value):
    """Such a tensor sees the operator's work, which cannot wait for a stream. So its calls count as blocking."""
    if isinstance(value, (list, tuple)):
        return any(map(_has_dispatch, value))
    return isinstance(value, torch.Tensor) and torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)


def _noting_options(method):
    """The operators are not told in every release whether a call blocks, and cannot return a Python object."""

    @functools.wraps(method)
    def run(*args, **kwargs):
        arguments = (*args, *kwargs.values())
        if "cpu:nccl" in c10d._world.pg_backend_config.get(args[0], "") and _is_on_host(list(arguments)):
            raise RuntimeError("Tensors must be CUDA and dense")  # torch 2.0 leaves this check to NCCL
        is_async = getattr(arguments[-1], "asyncOp", True) and not _has_dispatch(arguments)
        with communicator.calling(is_async, getattr(arguments[-1], "reduceOp", None)) as call:
            finished = method(*args, **kwargs)
        if TORCH >= (2, 8) and not getattr(arguments[-1], "asyncOp", True) and not _is_on_host(list(arguments)):
            if finished is not None:
                finished.wait()
            return None  # it has run on the current stream
        return finished if call.end is None else Work(call, finished)

    return run


def _abort(backend):
    """As NCCL's, it ends the calls that are under way."""
    communicator.ABORTED.set()
    groups.close_connections(backend)


def _batch(backend):
    """Calls here need no batching, since none waits for a kernel."""


def give_members_of(release):
    """Those that NCCL's class has in that release, and gloo's lacks. They go on gloo's, which torch hands back."""
    if release >= (2, 6):
        dist.ProcessGroupGloo.abort = _abort
    for name in ("_group_start", "_group_end"):
        if release < (2, 15):
            setattr(dist.ProcessGroupGloo, name, _batch)
        elif name in vars(dist.ProcessGroupGloo):
            delattr(dist.ProcessGroupGloo, name)


def install():
    give_members_of(TORCH)
    dist.ProcessGroupGloo.perform_nocolor_split = _split
    for module in (dist, c10d):
        vars(module).update(is_nccl_available=lambda: True, ProcessGroupNCCL=ProcessGroupNCCL)
    if TORCH >= (2, 1):
        dist.batch_isend_irecv = c10d.batch_isend_irecv = _coalescing(c10d.batch_isend_irecv)
    c10d.ProcessGroupCudaP2P = ProcessGroupNCCL  # torch 2.4 looks for this kind of NCCL group too
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = _TIMEOUT
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no CUDA timer in a CPU build
    for name in filter(functools.partial(hasattr, dist.ProcessGroup), _METHODS):
        setattr(dist.ProcessGroup, name, _noting_options(getattr(dist.ProcessGroup, name)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for operator in collectives.OPERATORS:
            _operators.impl(operator.__name__, operator, "CUDA")
