"""What `anyshard run` says about the models that a script has sharded, and about its memory."""

from __future__ import annotations

import multiprocessing.util
import os
import weakref
from pathlib import Path
from typing import Any, Callable

import click

from anyshard.cli.output import printable
from anyshard.cli.whole_memory import find_whole
from anyshard.plan.layout import item_size
from anyshard.plan.names import unwrapped
from anyshard.sizes import show_bytes
from anyshard.state import ShardedState
from anyshard.verification.watching import peak_memory, watch_outermost_steps


def _line(sharded: ShardedState) -> str:
    plan = sharded.plan
    held = sum(bucket.range_length * item_size(bucket.dtype) for bucket in plan.buckets())
    whole = sum(
        slot.whole_shape.numel() * item_size(bucket.dtype) for bucket in plan.buckets() for slot in bucket.slots
    )
    return (
        f"anyshard: {printable(type(unwrapped(sharded.root)).__name__)} on {plan.backend}: {plan.world_size} rank(s), "
        f"{sum(bool(unit.buckets) for unit in plan.units)} unit(s), {show_bytes(held)} of {show_bytes(whole)} of "
        "weights per rank"
    )


def _call_each(calls: list[Callable[[], None]]) -> None:
    while calls:
        calls.pop()()


class RunReport:
    """A model gets its line when it first runs, since until then an outer wrap may take it over."""

    def __init__(self, marker: Path) -> None:
        #: It exists once this process, or one that it has started, has sharded a model.
        self._marker = marker
        #: The models of which this is the first rank.
        self._models: weakref.WeakSet[ShardedState] = weakref.WeakSet()
        self._has_sharded = self._has_told_memory = False

    def note(self, sharded: ShardedState) -> None:
        self._has_sharded = True
        if self._marker.parent.is_dir():
            self._marker.touch()
        if sharded.topology.everyone.rank == 0:
            self._models.add(sharded)
            line = _line(sharded)
            sharded.on_first_call.append(lambda: click.echo(line, err=True))
            # For a model that never runs. Unlike atexit, this works in the processes that a script starts too.
            multiprocessing.util.Finalize(None, _call_each, (sharded.on_first_call,), exitpriority=0)

    def watch_first_step(self) -> None:
        watch_outermost_steps(lambda *_: None, self._tell_memory, is_wanted=lambda: not self._has_told_memory)

    def _tell_memory(self, optimizer: Any) -> None:
        """Only now are there gradients and optimizer state."""
        if not self._has_sharded:  # the script has trained something else first
            return
        self._has_told_memory = True
        if self._models:
            peak, where = peak_memory()
            kind = "GPU memory" if where == "GPU" else "host memory, with Python and torch"
            click.echo(f"anyshard: up to its first step, rank 0 has peaked at {show_bytes(peak)} of {kind}", err=True)
            try:
                found = find_whole(list(self._models))
            except Exception as error:  # it looks at all of the script's objects, and must not end the job
                click.echo(f"anyshard: what is whole on each rank cannot be listed: {printable(repr(error))}", err=True)
                return
            for size, what in found:
                click.echo(f"anyshard: whole on each rank: {show_bytes(size)} of {printable(what)}", err=True)

    def warn_if_nothing_was_sharded(self, script: str) -> None:
        if not self._marker.exists() and os.environ.get("RANK", "0") == "0":
            click.echo(
                f"anyshard: warning: nothing was sharded, since {printable(script)} built no wrapper of torch, "
                "fairscale, mmcv or mmengine. Many scripts build one only under torchrun. `anyshard scan` shows what "
                "the code uses.",
                err=True,
            )
