"""One real training step on two ranks, beside the plain model."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import multiprocessing.connection
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.model import ShardedModel

RANKS = 2
_TIMEOUT = 120


def try_backend(backend: str, device_type: str) -> str | None:
    """Why the step failed, or None. A backend that crashes or hangs takes only its own ranks with it."""
    # A fork server imports torch once for all ranks, and unlike this process has not touched CUDA.
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload([__name__, "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        waiting = {}
        for rank in range(RANKS):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(backend, device_type, rank, Path(folder), theirs))
            process.start()
            theirs.close()
            cleanup.enter_context(ours)
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            waiting[ours] = process
        return _first_failure(waiting)


def _first_failure(waiting: dict[Any, Any]) -> str | None:
    deadline = time.monotonic() + _TIMEOUT
    while waiting:
        ready: list[Any] = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
        if not ready:
            return f"the step did not end within {_TIMEOUT} seconds"
        process = waiting.pop(ready[0])
        try:
            failure = ready[0].recv()
        except EOFError:
            process.join()
            failure = f"a rank died with status {process.exitcode}"
        if failure is not None:
            return str(failure)
    return None


def _run_rank(backend: str, device_type: str, rank: int, folder: Path, pipe: Any) -> None:
    warnings.simplefilter("ignore")  # the backends' deprecations would bury the report
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), RANKS)  # type: ignore[attr-defined]
        if device_type == "cuda":
            torch.cuda.set_device(rank)
        dist.init_process_group("nccl" if device_type == "cuda" else "gloo", store=store, rank=rank, world_size=RANKS)
        pipe.send(_step(backend, rank, torch.device(device_type)))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
    time.sleep(_TIMEOUT)  # the other rank may still need this one; the parent ends both


def _step(backend: str, rank: int, device: torch.device) -> str | None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device)
    batches = torch.randn(RANKS, 4, 5).to(device)
    model = ShardedModel(copy.deepcopy(plain), backend=backend, units=[nn.Linear])
    for each, batch in ((model, batches[rank]), (plain, batches)):
        each(batch).square().mean().backward()
        with torch.no_grad():  # SGD by hand: torch's optimizers spend seconds on importing the compiler
            for parameter in each.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad)
    weights = model.state_dict()
    errors = [(weights[name] - expected.cpu()).flatten() for name, expected in plain.state_dict().items()]
    difference = float(torch.cat(errors).abs().max())
    return None if difference < 1e-5 else f"after one step the weights are {difference:.1e} off the plain model's"
