"""Within a rank of a script: writes down each optimizer step, and ends the script after the last that is wanted."""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
import time
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from anyshard.patching import Function, Patches
from anyshard.ranks import ending
from anyshard.verification.measures import Tolerance, noise_floors, size_of
from anyshard.verification.scripts.starting import Settings, seed_by_rank
from anyshard.verification.scripts.summaries import summarise
from anyshard.verification.watching import peak_memory, watch_outermost_steps
from anyshard.versions.stock_shards import DTENSOR_HOME

if TYPE_CHECKING:
    from anyshard.verification.scripts.pieces import Numbering, Piece, TrainedParameter

_NOISE_LENGTH = 1 << 17


class Probe:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._count = settings, 0
        #: By the identities of an optimizer's parameters.
        self._sources: dict[tuple[int, ...], list[TrainedParameter]] = {}
        self._numbering: Numbering | None = None
        self._has_sharded = False
        self._step: dict[str, Any] = {}
        self._dtypes: dict[torch.dtype, None] = {}
        self._dtype_hook = torch.nn.modules.module.register_module_forward_hook(self._note_dtype)
        #: When the last step ended, plus the time that we have taken since.
        self._since = time.perf_counter()
        self._is_training = True
        watch_outermost_steps(self._before, self._after, lambda: self._is_training)
        Patches().after_import("torch.distributed.checkpoint.state_dict", self._leave_out_empty_steps)
        Patches().after_import(DTENSOR_HOME, self._draw_as_the_plain_model)
        Patches().wrap(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", _keep_ddps_group)
        ending.watch_exit_status()
        atexit.register(self._note_the_end)

    def _write(self, event: str, **details: Any) -> None:
        with open(os.path.join(self._settings.records, str(os.getpid())), "a") as record:
            record.write(json.dumps({"event": event, "rank": _rank(), **details}) + "\n")

    def _note_the_end(self) -> None:
        if self._count and not ending.has_failed():
            self._write("end", peak=peak_memory())

    def _note_dtype(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        """Autocast and the wrappers' mixed precision show in no parameter."""
        if isinstance(output, torch.Tensor):
            self._dtypes[output.dtype] = None

    def _leave_out_empty_steps(self, api: Any) -> None:
        """torch makes an optimizer's state by a step with zeros, also to load one, which we can do without."""

        def make_state(stock: Function, *args: Any, **kwargs: Any) -> None:
            was_training, self._is_training = self._is_training, False
            try:
                stock(*args, **kwargs)
            finally:
                self._is_training = was_training

        Patches().wrap(api, "_init_optim_state", make_state)

    def _draw_as_the_plain_model(self, home: Any) -> None:
        """FSDP2 draws initial weights shard by shard, so that no seed gives those of anyshard or of the plain model."""
        write_once = functools.cache(self._write)

        def draw(stock: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_meta:
                return stock(tensor, *args, **kwargs)
            write_once("drawn whole")
            whole = stock(torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
            return tensor.copy_(home.distribute_tensor(whole, tensor.device_mesh, tensor.placements))

        for name in ("normal_", "uniform_"):
            Patches().wrap(home.DTensor, name, draw)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._count >= self._settings.steps:
            self._stop()
        self._step = {}
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._look_at_gradients(optimizer)
            return None

        def closure_and_look() -> Any:
            loss = closure()
            if not self._step:
                self._look_at_gradients(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], closure_and_look, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_and_look}

    def _stop(self) -> None:
        """Only now, so that what follows the last step is done. As an exit, so that saves in the background finish."""
        if self._count == self._settings.steps:
            self._count += 1
            if dist.is_initialized():
                dist.barrier()
            self._write("stop", peak=peak_memory())
        sys.exit()

    @torch.no_grad()
    def _look_at_gradients(self, optimizer: Any) -> None:
        start = _now()
        sources, is_new = self._sources_of(optimizer)
        gradients = [piece for each in sources if (piece := each.piece(of_gradient=True))]
        self._dtypes.update(dict.fromkeys(each.elements.dtype for each in gradients))
        if self._settings.is_disturbed:
            self._disturb(gradients)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
        self._step = {"sources": sources, "gradients": _rows(gradients), "scale": 1 if scale is None else float(scale)}
        if is_new:
            self._step["starts"] = _rows(each.piece(of_gradient=False) for each in sources)
        self._since += _now() - start

    def _sources_of(self, optimizer: Any) -> tuple[list[TrainedParameter], bool]:
        # Not earlier: torch may be imported in the midst of anyshard's own imports.
        from anyshard.training.optimizers import members_of
        from anyshard.verification.scripts.pieces import Numbering, sources_of

        key = tuple(map(id, members_of(optimizer)))
        is_new = key not in self._sources
        if is_new:
            self._numbering = self._numbering or Numbering()
            self._sources[key] = sources_of(optimizer, self._numbering)
        # At each step, since the same parameters may have trained before the wrap.
        if not self._has_sharded and any(each.is_sharded_by_us for each in self._sources[key]):
            self._has_sharded = True
            self._write("sharded")
        return self._sources[key], is_new

    def _disturb(self, gradients: list[Piece]) -> None:
        """As another order of sums would. Adam makes whole steps of that, which two equal runs would not show."""
        dtype = Tolerance.of(self._dtypes).dtype
        rounding = torch.finfo(dtype).eps * (0.5 if torch.finfo(dtype).bits < 32 else 4)
        floors = noise_floors({each.name: size_of(each.elements) for each in gradients})
        generator = torch.Generator().manual_seed(self._count)  # the same for all copies of a gradient
        noise = torch.randn(_NOISE_LENGTH, generator=generator, device="cpu")
        for name, _, _, elements in gradients:
            noise = noise.to(elements.device)
            for part in elements.view(-1).split(len(noise)) if elements.is_contiguous() else [elements]:
                drawn = noise if part.numel() <= len(noise) else noise.repeat(part.numel() // len(noise) + 1)
                part.add_(drawn[: part.numel()].view(part.shape) * (part != 0), alpha=rounding * floors[name])

    @torch.no_grad()
    def _after(self, optimizer: Any) -> None:
        if not self._step:  # it has not called its closure
            self._look_at_gradients(optimizer)
        seconds, peak = _now() - self._since, peak_memory()
        weights = _rows(each.piece(of_gradient=False) for each in self._step.pop("sources"))
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        dtypes = [str(each).removeprefix("torch.") for each in self._dtypes]
        self._step.update(weights=weights, seconds=seconds, peak=peak, ranks=ranks, dtypes=dtypes, at=time.time())
        self._write("step", **self._step)
        if not self._count:
            self._dtype_hook.remove()
            seed_by_rank(_rank())
        self._count += 1
        self._since = _now()


def _keep_ddps_group(stock: Function, ddp: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the process group until DDP's reducer is freed, and the logger, which holds the reducer.

    As the group's last holder, the reducer would keep the GIL while it waits for gloo's threads to end. One of those
    may need the GIL to free a tensor, and the stock run would hang after its last step.
    """
    stock(ddp, *args, **kwargs)
    for holder in (ddp.reducer, ddp.logger):
        weakref.finalize(holder, lambda group: None, ddp.process_group).atexit = False


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def _now() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


def _rows(pieces: Iterable[Piece | None]) -> dict[str, Any]:
    """By name: the whole size, the dtype, where the piece starts, and its numbers if it has elements."""
    numbers = {
        name: (numel, elements.dtype, start, summarise(elements, start) if elements.numel() else None)
        for name, numel, start, elements in filter(None, pieces)
    }
    # Only now, or the host would wait for a GPU between any two.
    return {
        name: (numel, str(dtype).removeprefix("torch."), start, None if each is None else each.tolist())
        for name, (numel, dtype, start, each) in numbers.items()
    }
