"""One contender's ranks. They wait between turns, so that contenders can alternate without sharing a process."""

from __future__ import annotations

import contextlib
import cProfile
import ctypes
import datetime
import gc
import multiprocessing.connection
import os
import pstats
import re
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import anyshard
from anyshard.ranks import shared_gpu
from benchmarks.speed.cases import CASES, WARM_UP
from benchmarks.speed.contenders import CONTENDERS, MAX_NORM

_TIMEOUT = 600
_M_MMAP_THRESHOLD = -3
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "torch.distributed.fsdp", "torch._dynamo"])


class Crew:
    def __init__(self, contender: str, device_type: str, ranks: int) -> None:
        self._name, self._folder = contender, tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(ranks):
            ours, theirs = _PROCESSES.Pipe()
            arguments = (theirs, contender, device_type, rank, ranks, self._folder.name)
            self._processes.append(_PROCESSES.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Run a method of `_Rank` on each rank."""
        for pipe in self._pipes:
            pipe.send((method, arguments))
        answers = {}
        while len(answers) < len(self._pipes):
            ready = multiprocessing.connection.wait([pipe for pipe in self._pipes if pipe not in answers], _TIMEOUT)
            failure, answer = ready[0].recv() if ready else ("no answer", None)
            if failure:
                raise SystemExit(f"{self._name} failed: {failure}")
            answers[ready[0]] = answer
        return [answers[pipe] for pipe in self._pipes]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe: Any, *arguments: Any) -> None:
    warnings.simplefilter("ignore")
    try:
        rank = _Rank(*arguments)
        while True:
            method, given = pipe.recv()
            pipe.send((None, getattr(rank, method)(*given)))
    except Exception:
        pipe.send((traceback.format_exc(), None))


def _resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class _Rank:
    def __init__(self, contender: str, device_type: str, rank: int, ranks: int, folder: str) -> None:
        torch.set_num_threads(1)
        # anyshard does this for gloo's threads, and here every contender gets it.
        with contextlib.suppress(AttributeError, OSError):  # only Linux has it, and some sandboxes refuse it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._contender, self._on_gpu = CONTENDERS[contender], device_type == "cuda"
        self._device = shared_gpu.take_gpu(rank, ranks) if self._on_gpu else torch.device("cpu")
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=dist.FileStore(f"{folder}/store", ranks),
            rank=rank,
            world_size=ranks,
            timeout=datetime.timedelta(seconds=_TIMEOUT),
        )

    def set_up(self, case: Any) -> None:
        self._case = CASES.get(case, case)
        module, block = self._case.build()
        self._model, self._optimizer, self._clip = self._contender.set_up(module.to(self._device), block, self._device)
        self._generator = torch.Generator().manual_seed(dist.get_rank())

    def steps(self, count: int) -> list[tuple[float, float]]:
        """Each step's seconds and loss."""
        batches = [self._case.batch(self._generator).to(self._device) for _ in range(count)]
        dist.barrier()
        return [self._step(batch) for batch in batches]

    def _step(self, batch: torch.Tensor) -> tuple[float, float]:
        started = time.perf_counter()
        loss = self._case.loss(self._model, batch)
        getattr(self._optimizer, "backward", torch.Tensor.backward)(loss)
        self._clip(MAX_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started, loss.item()

    def own_share(self, count: int) -> float:
        """The part of a step that a profiler finds in anyshard's Python code, without the tensor work that it calls."""
        plain = sum(seconds for seconds, _ in self.steps(count))
        with cProfile.Profile() as profile:
            self.steps(count)
        package, rows = str(Path(anyshard.__file__).parent), pstats.Stats(profile).stats
        return sum(own for (file, _, _), (_, _, own, _, _) in rows.items() if file.startswith(package)) / plain

    def peak_memory(self, case: str) -> int:
        """The most bytes held in a step after the first, over what the imports take."""
        if self._on_gpu:
            self.set_up(case)
            self.steps(1)
            torch.cuda.reset_peak_memory_stats()
            self.steps(2)
            return torch.cuda.max_memory_allocated()
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 * 1024)  # a freed tensor leaves the resident size at once
        CASES[case].build()  # for what it imports
        self.set_up(WARM_UP)
        self.steps(1)
        gc.collect()
        libc.malloc_trim(0)
        imports = _resident("RssAnon")
        self.set_up(case)
        self.steps(1)
        gc.collect()
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        self.steps(2)
        return _resident("VmHWM") - _resident("RssFile") - imports
