"""Lets code that runs on rank 0 alone use a model with local parameters.

OpenMMLab saves, and often logs, on rank 0 only. While it does, the other ranks stand by: they wait for its requests
and join each collective that it needs. So stock code runs as it is, and sees whole tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.dropin.hollow import hollow
from anyshard.dropin.openmmlab.extras import extras_of
from anyshard.dropin.openmmlab.saver import Saver, has_global_parameters
from anyshard.dropin.openmmlab.split_tensors import Source, SplitTensors
from anyshard.errors import ShardingError
from anyshard.ranks import rollcall
from anyshard.state import ShardedParam, ShardedState, Summoned, read_grad, sharded_states_in

_CALL = "save_checkpoint() or a @master_only method"
_SOLO_ENDS, _BLOCK_ENDS = ["end", "solo"], ["end", "block"]
# A state dict goes back and forth between a unit's flat groups: trained, frozen, BatchNorm, and the root's.
_GROUPS_KEPT_WHILE_SAVING = 4
_SECONDS_TO_TELL = 20


class Standby:
    #: The one whose `watch` or `solo` is running.
    current: Standby | None = None

    def __init__(self, model: nn.Module, tensors: SplitTensors) -> None:
        self.model, self.tensors = model, tensors
        self.is_solo = self.is_saving = False
        self._is_first = tensors.roll_call.rank == 0
        self._placeholders: dict[tuple[int, torch.Size], tuple[torch.Tensor, Source]] = {}

    @classmethod
    def of(cls, model: Any, optimizers: Mapping[str, Any]) -> Any:
        """None if nothing is sharded, and a `Saver` for global parameters."""
        states = sharded_states_in(model)
        if has_global_parameters(model):
            return Saver(states[0])
        return (cls.current or cls(model, SplitTensors(states, optimizers))) if states else None

    @classmethod
    def acting(cls) -> Standby | None:
        """The one for which this rank acts alone right now."""
        return cls.current if cls.current is not None and cls.current.is_solo else None

    @property
    def writes_folder(self) -> bool:
        formats = (extras_of(sharded).checkpoint_format for sharded in self.tensors.states)
        return self.is_saving and "sharded" in formats

    def watch(self, work: Callable[[], Any]) -> Any:
        """All ranks run `work`, in which rank 0 may go on alone. The others then stand by until it is done."""
        if Standby.current is not None:
            return work()
        with self._as_current():
            result = work()
            if self._is_first:
                self.tensors.roll_call.from_first(_CALL, _BLOCK_ENDS)
            while not self._is_first and self._serve() != _BLOCK_ENDS:
                pass
            return result

    def solo(self, work: Callable[[], Any], is_saving: bool = False) -> Any:
        """Rank 0 runs `work`. The others stand by here if they come here, and else at the end of `watch`."""
        if self.is_solo:
            with self._summoning(is_saving or self.is_saving):
                return work()
        with self._as_current():
            if self._is_first:
                with self._summoning(is_saving):
                    return self._lead(work)
            if self._serve() == _BLOCK_ENDS:
                raise ShardingError(
                    f"Rank {self.tensors.roll_call.rank} wants to save, and rank 0 does not. Only rank 0 writes: "
                    "decide there, or decide in the same way on every rank."
                )
            return None

    def ask(self, job: str, *args: Any, **local: Any) -> Any:
        """Run one of the jobs of `SplitTensors` on every rank."""
        self.tensors.roll_call.from_first(_CALL, [job, *args])
        return getattr(self.tensors, job)(*args, **local)

    def fetch(self, sources: Sequence[Source], device: str | None = None) -> list[torch.Tensor]:
        """Whole tensors. For a sharded checkpoint nothing is gathered: these only stand for their sources."""
        if not self.writes_folder:
            return self.ask("gather", sources, device)  # type: ignore[no-any-return]
        placeholders = []
        for source in sources:
            param, part = self.tensors.part(source)
            placeholders.append(placeholder := hollow(param.shape, part.dtype, "cpu"))
            self._placeholders[placeholder.data_ptr(), param.shape] = placeholder.detach(), source
        return placeholders

    def source_behind(self, value: object) -> Source | None:
        found = self._placeholders.get((value.data_ptr(), value.shape)) if isinstance(value, torch.Tensor) else None
        return found[1] if found else None

    def _lead(self, work: Callable[[], Any]) -> Any:
        roll_call = self.tensors.roll_call
        try:
            result = work()
        except Exception as error:
            if not rollcall.is_known_to_all(error):
                # Briefly, since the others may be stuck in a collective that this rank has left.
                with contextlib.suppress(ShardingError):
                    rollcall.RollCall(roll_call.ranks, roll_call.rank, _SECONDS_TO_TELL).meet(_CALL, error)
            raise
        roll_call.from_first(_CALL, _SOLO_ENDS)
        return result

    def _serve(self) -> Any:
        while True:
            job, *args = request = self.tensors.roll_call.from_first(_CALL, None)
            if job == "end":
                return request
            getattr(self.tensors, job)(*args, **({"keeps": False} if job == "gather" else {}))

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        outer, Standby.current = Standby.current, self
        try:
            for sharded in self.tensors.states:
                sharded.settle()
            yield
        finally:
            Standby.current = outer

    @contextlib.contextmanager
    def _summoning(self, is_saving: bool) -> Iterator[None]:
        earlier, flags = [sharded.summoned for sharded in self.tensors.states], (self.is_solo, self.is_saving)
        self.is_solo, self.is_saving = True, is_saving
        for sharded in self.tensors.states:
            sharded.summoned = _SummonedAlone(sharded, self)
        try:
            yield
        finally:
            self.is_solo, self.is_saving = flags
            for sharded, summoned in zip(self.tensors.states, earlier):
                sharded.summoned = summoned


class _SummonedAlone(Summoned):
    """Asks the other ranks for a flat group when one of its weights is touched. Edits to these copies are lost."""

    def __init__(self, sharded: ShardedState, standby: Standby) -> None:
        super().__init__(sharded.topology, sharded.params, _CALL, writes_back=False)
        self._standby = standby
        self._group_of = {param: group for group in sharded.groups for param in group.params}
        self._fetched: dict[object, dict[ShardedParam, nn.Parameter]] = {}

    @property
    def is_all_open(self) -> bool:
        return True

    def open_all(self) -> None:
        pass

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        group = self._group_of[param]
        copies = self._fetched[group] = self._fetched.pop(group, {}) or self._fetch(group.params)
        if self._standby.is_saving and len(self._fetched) > _GROUPS_KEPT_WHILE_SAVING:
            del self._fetched[next(iter(self._fetched))]
        return copies[param].to(param.layout.compute_dtype) if self.casts else copies[param]

    def assign(self, param: ShardedParam, value: torch.Tensor) -> None:
        raise ShardingError(
            f"Rank 0 alone tried to set {param.name!r}, of which each rank holds a piece. Load weights on every rank."
        )

    def _fetch(self, params: Sequence[ShardedParam]) -> dict[ShardedParam, nn.Parameter]:
        standby, source_of = self._standby, self._standby.tensors.source_of
        trained = [] if standby.is_saving else [param for param in params if read_grad(param.local) is not None]
        wholes = standby.fetch([*map(source_of, params), *(source_of(param, "grad") for param in trained)])
        copies = {param: param.stand_in(whole) for param, whole in zip(params, wholes)}
        for param, gradient in zip(trained, wholes[len(params) :]):
            copies[param].grad = gradient
        return copies
