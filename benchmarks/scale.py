"""How anyshard's own costs grow with the ranks: `python -m benchmarks.scale`. It needs Linux.

Real ranks count their store traffic, sockets and threads. Larger jobs are simulated: one rank runs Llama 70B on fake
tensors and torch's fake process group, and the other ranks are taken to agree at every roll call and meeting.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import math
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import transformers
from torch import nn

import anyshard
import anyshard.model
from anyshard.formats import reader, tensorfile, writer
from anyshard.formats.checksums import BLOCK_BYTES
from anyshard.formats.contents import HeldTensor
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.manifest import MANIFEST
from anyshard.plan.build import make_plan
from anyshard.ranks import bootstrap, rendezvous, rollcall
from anyshard.state import build
from anyshard.versions import cpu, fsdp2, groups
from benchmarks.fake_tensors import FakeTensors

LLAMA_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256, "num_hidden_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "use_cache": False},
}
_FORK = multiprocessing.get_context("fork")


def phases(module: nn.Module, loss_of: Callable[[Any], torch.Tensor], folder: str, **options: Any) -> Any:
    """Yields after the wrap, the first steps, one more step, and a save."""
    model = anyshard.ShardedModel(module, backend="fsdp2", **options)
    yield "wrap"
    optimizer = model.optimizer(torch.optim.AdamW)
    for name in "first step", "second step", "step":
        loss_of(model).backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield name
    model.save(folder, optimizer=optimizer)
    yield "save"


class CountingStore:
    """Asking again is not counted, since that depends on how long the slowest rank takes."""

    def __init__(self, store: Any) -> None:
        self._store, self._asked, self.calls = store, set(), 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def counted(key: str, *args: Any) -> Any:
            self.calls += (name, key) not in self._asked
            self._asked.add((name, key))
            return getattr(self._store, name)(key, *args)

        return counted


def _sockets() -> int:
    links = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(path))
    return sum(link.startswith("socket:") for link in links)


def join(rank: int, ranks: int, folder: str) -> None:
    with contextlib.suppress(OSError):  # some sandboxes refuse it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)


def real_rank(rank: int, ranks: int, folder: str, results: Any) -> None:
    join(rank, ranks, folder)
    store = CountingStore(groups.default_store())
    groups.default_store = lambda: store
    counts, sockets, threads = {}, _sockets(), threading.active_count()
    module = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    for phase in phases(module, lambda model: model(torch.ones(64)).sum(), f"{folder}/save"):
        counts[phase], store.calls = store.calls, 0
    results.put({**counts, "sockets": _sockets() - sockets, "threads": threading.active_count() - threads})
    time.sleep(600)


def simulated_rank(ranks: int, folder: str, results: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=ranks)
    bootstrap.connect = lambda *args: {}
    rendezvous.Rendezvous.meet = lambda self, point, report, timeout: [(report, (1 << ranks) - 1)]
    rollcall.RollCall.from_first = lambda self, call, value: value
    # The fake group would copy once for each rank, and the direct sends of CPU ranks would be as many.
    vars(cpu._DIST).update({name: lambda *args, **kwargs: None for name in vars(cpu._DIST) if name != "_module"})
    build.rehearse = lambda *args: None  # it checks values, and the fake group moves none
    # The runtime lifts dispatch modes around its gathers, which would then copy for real.
    torch.utils._python_dispatch._len_torch_dispatch_stack = lambda: 0
    fsdp2.gather_in_place = lambda *args: False
    tensorfile.stream = lambda tensors: ()  # a file gets its header, and none of the tensors' bytes
    module, tokens, seconds = _llama().to_empty(device="cpu"), torch.zeros(1, 8).long(), {}
    with FakeTensors() as fake:
        started = time.process_time()
        for phase in phases(module, lambda model: model(tokens).logits.sum(), folder, units=["LlamaDecoderLayer"]):
            now = time.process_time() - fake.seconds
            seconds[phase], started = now - started, now
    results.put(seconds)
    time.sleep(600)


def _llama() -> nn.Module:
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_70B))


def save_and_load(ranks: int, folder: str, results: Any) -> None:
    """The first rank joins what all have written, here the weights and Adam's two values. Another then loads its own.

    The data files are sparse. The loading rank finds each of its ranges, and reads none of their bytes.
    """
    plan = make_plan(_llama(), anyshard.ShardConfig(units=["LlamaDecoderLayer"]), "fsdp2", ranks, ranks, ())
    slots, save_id = [(layout, slot) for layout in plan.buckets() for slot in layout.slots], writer.new_save_id()
    names = [f"{slot.name}/{kind}" for _, slot in slots for kind in range(3)]
    writer.write_tensors, reader._Range.copy_into = _write_sparse, lambda *args: None

    def spans_of(rank: int) -> list[tuple[str, Any, int, int]]:
        spans = [(slot, *layout.span(slot, rank)) for layout, slot in slots]
        return [(f"{s.name}/{kind}", s.shape, low, high) for s, low, high in spans if high > low for kind in range(3)]

    for rank in range(ranks):
        share = writer.Share(save_id, rank)
        for name, shape, start, stop in spans_of(rank):
            part = HeldTensor(torch.empty(stop - start, device="meta"))
            share.index["tensors"][name] = share.add_range(name, shape, start, part)
        if rank == 0:
            share.index.update(names={name: name for name in names}, omitted=[], module_state={})
        share.write(Path(folder))
    wanted, started = spans_of(1), time.process_time()
    writer.commit(Path(folder), save_id, ranks)
    joined, before = time.process_time(), _bytes_read()
    tensors = open_checkpoint(Path(folder), Hints(turn=(1, ranks))).tensors
    for name, _, start, stop in wanted:
        tensors[name].read(start, stop)
    seconds = {"join": joined - started, "load": time.process_time() - joined}
    sizes = {"MiB": Path(folder, MANIFEST).stat().st_size / 2**20, "MiB read": (_bytes_read() - before) / 2**20}
    results.put(seconds | sizes)
    time.sleep(600)


def _write_sparse(path: Path, tensors: dict[str, HeldTensor]) -> dict[str, tensorfile.Written]:
    written, size = {}, 0
    for key, tensor in tensors.items():
        written[key] = tensorfile.Written(size, [2**31] * math.ceil(tensor.nbytes / BLOCK_BYTES))
        size += tensor.nbytes
    with path.open("xb") as file:
        file.truncate(size)
    return written


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def run(target: Callable[..., None], arguments: list[tuple[Any, ...]], timeout: float = 300) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        results = _FORK.Queue()
        processes = [_FORK.Process(target=target, args=(*each, folder, results), daemon=True) for each in arguments]
        for process in processes:
            process.start()
        try:
            return [results.get(timeout=timeout) for _ in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, nargs="*", default=[2, 8, 32, 64])
    parser.add_argument("--simulated", type=int, nargs="*", default=[8, 64, 512, 4096])
    parser.add_argument("--manifests", type=int, nargs="*", default=[8, 64, 512, 4096])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()  # for its imports, before any fork
    transformers.LlamaForCausalLM  # noqa: B018
    for ranks in args.real:
        totals = collections.Counter()
        for counts in run(real_rank, [(rank, ranks) for rank in range(ranks)]):
            totals.update(counts)
        print(
            f"{ranks} real ranks, each on average:", {key: round(n / ranks, 1) for key, n in totals.items()}, flush=True
        )
    for ranks in args.simulated:
        runs = [run(simulated_rank, [(ranks,)])[0] for _ in range(args.repeats)]
        medians = {phase: round(statistics.median(each[phase] for each in runs), 2) for phase in runs[0]}
        print(f"{ranks} simulated ranks, CPU seconds of one:", medians, flush=True)
    for ranks in args.manifests:
        manifest = run(save_and_load, [(ranks,)])[0]
        print(f"The manifest of {ranks} ranks:", {key: round(value, 2) for key, value in manifest.items()}, flush=True)


if __name__ == "__main__":
    main()
