"""Starts ranks on this machine, listens to them, and ends them whatever happens."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.ranks import shared_gpu
from anyshard.verification.parcel import Parcel
from anyshard.versions.threads import threads_named

#: Runs on each rank, with that rank's device. What it yields on rank 0 is passed on.
Job = Callable[[torch.device], Iterable[Any]]

_LIBRARIES = tuple(str(folder) + os.sep for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_MESSAGE, _DONE, _RAISED, _PLACE = range(4)


class RankError(ShardingError):
    """A rank raised, died or hung."""


def choose_device(wanted: str | None, ranks: int) -> str:
    """Ranks share a GPU only on request, since it must then hold all of their models."""
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if wanted == "cuda" and not gpus:
        lacking = "NCCL" if torch.cuda.device_count() else "GPU"
        raise ShardingError(
            f"CUDA ranks need a GPU and NCCL, and torch sees no {lacking}. Use --device cpu, or device='cpu'."
        )
    return wanted or ("cuda" if gpus >= ranks else "cpu")


def placement_notes(device_type: str, ranks: int) -> list[str]:
    """What a report must say about where the ranks ran."""
    notes = []
    if device_type == "cuda" and shared_gpu.is_simulated():
        notes.append("The ranks ran on a simulated GPU, not on a real one.")
    if device_type == "cuda" and shared_gpu.is_shared(ranks):
        notes.append(f"The {ranks} ranks shared {torch.cuda.device_count()} GPU(s). That checks results, not speed.")
    return notes


def run_on_ranks(job: Job, listen: Callable[[Any], None], count: int, device_type: str, timeout: float) -> None:
    """`timeout` is the seconds that may pass without a message."""
    context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    with tempfile.TemporaryDirectory(prefix="anyshard-") as folder, contextlib.ExitStack() as cleanup:
        processes = {}
        for rank in range(count):
            ours, theirs = context.Pipe()
            cleanup.enter_context(ours)
            process = context.Process(target=_run_rank, args=(Parcel(job), rank, count, device_type, folder, theirs))
            with theirs:
                process.start()
            cleanup.callback(_end, process)
            processes[ours] = process
        _follow(processes, listen, timeout)


def _can_fork() -> bool:
    """A fork knows the caller's lambdas and imports, but cannot use its CUDA, process group or autograd threads."""
    if sys.platform != "linux" or torch.cuda.device_count() or dist.is_initialized():
        return False
    return not threads_named("pt_autograd")


def _end(process: Any) -> None:
    process.kill()
    _kill_group(process.pid)
    process.join()


def _kill_group(leader: int) -> None:
    """Takes along what the user's code has started, such as data workers."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _follow(processes: dict[Any, Any], listen: Callable[[Any], None], timeout: float) -> None:
    waiting, deadline = list(processes), time.monotonic() + timeout
    while waiting:
        # In short waits: the children of a dead rank may hold its pipe open.
        ready: list[Any] = multiprocessing.connection.wait(waiting, 0.2)
        if not ready:
            _raise_for_dead(processes, 0)
            if time.monotonic() > deadline:
                raise RankError(f"nothing happened for {timeout:g} seconds{_ask_places(list(processes))}")
            continue
        pipe = min(ready, key=waiting.index)  # rank 0 first: its messages say how far they all got
        try:
            kind, content = pipe.recv()
        except (EOFError, ConnectionError):
            processes[pipe].join(5)
            kind, content = _RAISED, "a rank closed its pipe"
        if kind == _RAISED:
            _raise_for_dead(processes, 0.05)  # then this rank has only lost its peer
            raise RankError(content)
        if kind == _DONE:
            waiting.remove(pipe)
        else:
            listen(content)
        deadline = time.monotonic() + timeout


def _raise_for_dead(processes: dict[Any, Any], patience: float) -> None:
    time.sleep(patience)
    for rank, process in enumerate(processes.values()):
        if process.exitcode is not None:
            cause = f" ({signal.strsignal(-process.exitcode)})" if process.exitcode < 0 else ""
            raise RankError(f"a rank died with status {process.exitcode}{cause}: rank {rank}")


def _ask_places(pipes: list[Any]) -> str:
    places = ""
    for rank, pipe in enumerate(pipes):
        with contextlib.suppress(EOFError, OSError):
            pipe.send(None)
            kind, place = pipe.recv() if pipe.poll(1) else (None, "")
            places += f"; rank {rank} is{place}" if kind == _PLACE and place else ""
    return places


def _place_in_users_code(stack: traceback.StackSummary) -> str:
    """The last line of the first code that the job called into, which is the user's rather than a library's."""
    files = [frame.filename for frame in stack]
    start = max(index for index, name in enumerate(files) if name == __file__)
    plumbing = (*_LIBRARIES, "<frozen", contextlib.__file__, os.path.dirname(os.__file__) + os.sep + "importlib")
    theirs = [frame for frame in stack[start:] if not frame.filename.startswith(plumbing)]
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    return f" at {own[-1].filename}:{own[-1].lineno} in {own[-1].name}" if own else ""


def _run_rank(job: Parcel, rank: int, count: int, device_type: str, folder: str, pipe: Any) -> None:
    if sys.platform != "win32":
        os.setsid()
    os.dup2(2, 1)  # what the user's code prints stays out of the report
    sys.stdout = sys.stderr
    warnings.simplefilter("ignore")  # the backends' deprecations would bury it
    lock = threading.Lock()

    def send(kind: int, content: Any = None) -> None:
        with lock:
            pipe.send((kind, content))

    watcher = threading.Thread(target=_serve_parent, args=(pipe, send, threading.get_ident()), daemon=True)
    watcher.start()
    try:
        for message in job.open()(_join_group(rank, count, device_type, folder)):
            if rank == 0:
                send(_MESSAGE, message)
        send(_DONE)
    except BaseException as error:
        place = _place_in_users_code(traceback.extract_tb(error.__traceback__))
        said = str(error) if isinstance(error, ShardingError) else f"{type(error).__name__}: {error}"
        send(_RAISED, f"{said} (rank {rank}{place})" if place else said)
    watcher.join()  # the others may still need this rank; the parent ends all


def _serve_parent(pipe: Any, send: Callable[[int, str], None], main_thread: int) -> None:
    """Tells the parent where this rank is stuck, and ends the rank if the parent is killed."""
    parent: Any = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, OSError):
        while parent.sentinel not in multiprocessing.connection.wait([pipe, parent.sentinel]):
            pipe.recv()
            send(_PLACE, _place_in_users_code(traceback.extract_stack(sys._current_frames()[main_thread])))
    _kill_group(os.getpid())
    os._exit(1)


def _join_group(rank: int, count: int, device_type: str, folder: str) -> torch.device:
    torch.set_num_threads(1)  # a fork has none of its parent's threads
    torch.set_grad_enabled(True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    device = shared_gpu.take_gpu(rank, count) if device_type == "cuda" else torch.device("cpu")
    store = dist.FileStore(os.path.join(folder, "store"), count)  # type: ignore[attr-defined]
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", store=store, rank=rank, world_size=count)
    return device
