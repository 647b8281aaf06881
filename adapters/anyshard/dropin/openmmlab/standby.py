"""Lets code that runs on rank 0 alone use a sharded model.

OpenMMLab saves, and often logs, on rank 0 only. While it does, the other ranks stand by: they wait for its requests
and join each collective that it needs. So stock code runs as it is, and sees whole tensors.
"""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard import rollcall
from anyshard.dropin.openmmlab.extras import engines_of, extras_of
from anyshard.dropin.openmmlab.holdings import Holdings, Source
from anyshard.errors import ShardingError
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, read_grad
from anyshard.runtime.viewer import Viewer

_CALL = "save_checkpoint() or a @master_only method"
_SOLO_ENDS, _BLOCK_ENDS = ["end", "solo"], ["end", "block"]
# A state dict goes back and forth between a unit's buckets: trained, frozen, BatchNorm, and the root's.
_BUCKETS_KEPT_WHILE_SAVING = 4
_SECONDS_TO_TELL = 20


class Standby:
    #: The one whose `watch` or `solo` is running.
    current: Standby | None = None

    def __init__(self, model: nn.Module, holdings: Holdings) -> None:
        self.model, self.holdings = model, holdings
        self.is_solo = self.is_saving = False
        self._is_first = holdings.roll_call.rank == 0
        self._placeholders: dict[tuple[int, torch.Size], tuple[torch.Tensor, Source]] = {}

    @classmethod
    def of(cls, model: Any, optimizers: Mapping[str, Any]) -> Standby | None:
        """None if nothing is sharded."""
        engines = engines_of(model)
        return (cls.current or cls(model, Holdings(engines, optimizers))) if engines else None

    @classmethod
    def acting(cls) -> Standby | None:
        """The one for which this rank acts alone right now."""
        return cls.current if cls.current is not None and cls.current.is_solo else None

    @property
    def writes_folder(self) -> bool:
        formats = (extras_of(engine).checkpoint_format for engine in self.holdings.engines)
        return self.is_saving and "sharded" in formats

    def watch(self, work: Callable[[], Any]) -> Any:
        """All ranks run `work`, in which rank 0 may go on alone. The others then stand by until it is done."""
        if Standby.current is not None:
            return work()
        with self._as_current():
            result = work()
            if self._is_first:
                self.holdings.roll_call.from_first(_CALL, _BLOCK_ENDS)
            while not self._is_first and self._serve() != _BLOCK_ENDS:
                pass
            return result

    def solo(self, work: Callable[[], Any], is_saving: bool = False) -> Any:
        """Rank 0 runs `work`. The others stand by here if they come here, and else at the end of `watch`."""
        if self.is_solo:
            with self._viewing(is_saving or self.is_saving):
                return work()
        with self._as_current():
            if self._is_first:
                with self._viewing(is_saving):
                    return self._lead(work)
            if self._serve() == _BLOCK_ENDS:
                raise ShardingError(
                    f"Rank {self.holdings.roll_call.rank} wants to save, and rank 0 does not. Only rank 0 writes: "
                    "decide there, or decide in the same way on every rank."
                )
            return None

    def ask(self, job: str, *args: Any, **local: Any) -> Any:
        """Run one of the jobs of `Holdings` on every rank."""
        self.holdings.roll_call.from_first(_CALL, [job, *args])
        return getattr(self.holdings, job)(*args, **local)

    def fetch(self, sources: Sequence[Source], device: str | None = None) -> list[torch.Tensor]:
        """Whole tensors. For a sharded checkpoint nothing is gathered: these only stand for their sources."""
        if not self.writes_folder:
            return self.ask("gather", sources, device)  # type: ignore[no-any-return]
        placeholders = []
        for source in sources:
            weight, part = self.holdings.part(source)
            element = torch.full((), math.nan if part.is_floating_point() else 0, dtype=part.dtype, device="cpu")
            placeholders.append(element.expand(weight.shape))
            self._placeholders[element.data_ptr(), weight.shape] = element, source
        return placeholders

    def source_behind(self, value: object) -> Source | None:
        found = self._placeholders.get((value.data_ptr(), value.shape)) if isinstance(value, torch.Tensor) else None
        return found[1] if found else None

    def _lead(self, work: Callable[[], Any]) -> Any:
        roll_call = self.holdings.roll_call
        try:
            result = work()
        except Exception as error:
            # What a roll call raises, every rank knows already.
            if all(frame.f_globals is not vars(rollcall) for frame, _ in traceback.walk_tb(error.__traceback__)):
                # Briefly, since the others may be stuck in a collective that this rank has left.
                with contextlib.suppress(ShardingError):
                    rollcall.RollCall(roll_call.ranks, roll_call.rank, _SECONDS_TO_TELL).meet(_CALL, error)
            raise
        roll_call.from_first(_CALL, _SOLO_ENDS)
        return result

    def _serve(self) -> Any:
        while True:
            job, *args = request = self.holdings.roll_call.from_first(_CALL, None)
            if job == "end":
                return request
            getattr(self.holdings, job)(*args, **({"keeps": False} if job == "gather" else {}))

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        outer, Standby.current = Standby.current, self
        try:
            for engine in self.holdings.engines:
                engine.settle()
            yield
        finally:
            Standby.current = outer

    @contextlib.contextmanager
    def _viewing(self, is_saving: bool) -> Iterator[None]:
        viewers, flags = [engine.viewer for engine in self.holdings.engines], (self.is_solo, self.is_saving)
        self.is_solo, self.is_saving = True, is_saving
        for engine in self.holdings.engines:
            engine.viewer = _LoneViewer(engine, self)
        try:
            yield
        finally:
            self.is_solo, self.is_saving = flags
            for engine, viewer in zip(self.holdings.engines, viewers):
                engine.viewer = viewer


class _LoneViewer(Viewer):
    """Asks the other ranks for a bucket when one of its weights is touched. These are copies, so edits are dropped."""

    def __init__(self, engine: Engine, standby: Standby) -> None:
        super().__init__(engine, _CALL, writes_back=False)
        self._standby = standby
        self._fetched: dict[object, dict[Weight, nn.Parameter]] = {}

    @property
    def is_all_open(self) -> bool:
        return True

    def open_all(self) -> None:
        pass

    def look_up(self, weight: Weight) -> torch.Tensor:
        bucket = weight.bucket
        copies = self._fetched[bucket] = self._fetched.pop(bucket, {}) or self._fetch(bucket.weights)
        if self._standby.is_saving and len(self._fetched) > _BUCKETS_KEPT_WHILE_SAVING:
            del self._fetched[next(iter(self._fetched))]
        return copies[weight].to(bucket.plan.compute_dtype) if self._casts else copies[weight]

    def assign(self, weight: Weight, value: torch.Tensor) -> None:
        raise ShardingError(
            f"Rank 0 alone tried to set {weight.name!r}, of which each rank holds a piece. Load weights on every rank."
        )

    def _fetch(self, weights: Sequence[Weight]) -> dict[Weight, nn.Parameter]:
        standby, source_of = self._standby, self._standby.holdings.source_of
        trained = [] if standby.is_saving else [weight for weight in weights if read_grad(weight.piece) is not None]
        wholes = standby.fetch([*map(source_of, weights), *(source_of(weight, "grad") for weight in trained)])
        copies = {weight: weight.stand_in(whole) for weight, whole in zip(weights, wholes)}
        for weight, gradient in zip(trained, wholes[len(weights) :]):
            copies[weight].grad = gradient
        return copies
