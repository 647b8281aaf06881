"""What `anyshard run` says about the models that a script has sharded."""

from __future__ import annotations

import multiprocessing.util
import os
from pathlib import Path
from typing import Callable

import click

from anyshard.cli.output import printable
from anyshard.plan.layout import item_size
from anyshard.plan.names import unwrapped
from anyshard.sizes import show_bytes
from anyshard.state import ShardedState


def _line(sharded: ShardedState) -> str:
    plan = sharded.plan
    held = sum(bucket.range_length * item_size(bucket.dtype) for bucket in plan.buckets())
    whole = sum(slot.numel * item_size(bucket.dtype) for bucket in plan.buckets() for slot in bucket.slots)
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

    def note(self, sharded: ShardedState) -> None:
        if self._marker.parent.is_dir():
            self._marker.touch()
        if sharded.topology.everyone.rank == 0:
            line = _line(sharded)
            sharded.on_first_call.append(lambda: click.echo(line, err=True))
            # For a model that never runs. Unlike atexit, this works in the processes that a script starts too.
            multiprocessing.util.Finalize(None, _call_each, (sharded.on_first_call,), exitpriority=0)

    def warn_if_nothing_was_sharded(self, script: Path) -> None:
        if not self._marker.exists() and os.environ.get("RANK", "0") == "0":
            click.echo(
                f"anyshard: warning: nothing was sharded, since {printable(script)} built no wrapper of torch, "
                "fairscale, mmcv or mmengine. Many scripts build one only under torchrun. `anyshard scan` shows what "
                "the code uses.",
                err=True,
            )
