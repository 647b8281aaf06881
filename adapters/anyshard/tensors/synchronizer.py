"""Keeps the ranks' global tensors in step, though any rank may run code that the others do not.

Between two meetings a rank writes without asking, and keeps the agreed parts for the others to read. At a meeting they
compare expressions. What all share becomes the agreed value. What differs becomes whole on the ranks that have it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Container, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anyshard.errors import ShardingError
from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Interrupted, Point, Reports
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.topology import Topology
from anyshard.ranks.tree import count_of
from anyshard.tensors import expressions
from anyshard.tensors.assumed_equal import AssumedEqual, Values, is_gpu_scalar
from anyshard.tensors.divergence import DivergedStorages, find_differing
from anyshard.tensors.expressions import ABSENT, Agreed, Expression, Literal
from anyshard.tensors.mirrors import Mirrors
from anyshard.tensors.remote_reads import Job, Responder, Server
from anyshard.tensors.shared_memory import Mirror
from anyshard.tensors.slow_path import SlowPath
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.tensors.turns import Turns
from anyshard.versions import groups
from anyshard.versions.autograd import is_backward_running, outside_autograd

# Kept for other ranks between meetings: this share of a rank's weights, or these bytes if that is more.
_SHARE_KEPT, _LEAST_KEPT = 1 / 64, 1 << 18
_LONGEST_EXPRESSION = 64


class _Changes(NamedTuple):
    written: dict[int, Any]
    new: list[Any]
    dead: list[int]
    is_irregular: bool
    key: Any
    scalars: Values
    #: Ranks at one point may differ in this.
    only_reads: bool
    is_in_handler: bool


class _HasTape(Protocol):
    """See `recorder.py`."""

    def flush(self) -> None: ...

    def stop(self) -> None: ...


class Synchronizer:
    """One for all models on a process group."""

    def __init__(self, topology: Topology) -> None:
        team, roll_call = topology.everyone, topology.roll_call
        self._connection, self.timeout = roll_call.connection, roll_call.timeout
        channel, self._rendezvous = self._connection.meeting_place()
        self._server = Server(channel, topology.device)
        self._group, self._size = weakref.ref(team.group), team.size
        self.turns = Turns(lambda: topology.watchdog.digest)
        self._is_alone = False
        roll_call.barrier("ShardedModel()")  # all handlers are in place
        self.slow_path = SlowPath()
        self.assumed_equal = AssumedEqual()
        #: Set during an optimizer's step.
        self.recorder: _HasTape | None = None
        #: For a value of which nothing is known.
        self.own_expression = Expression(("own", team.rank))
        #: This rank has done something since the last backward that the others may not have. After a meeting: any has.
        self.is_irregular = False
        self.mirrors = Mirrors()
        self.keeps_moves_sharded = False
        #: That of the last meeting that found all ranks at one line. Signal handlers interrupt them at different ones.
        self.last_required_round = 0
        self._direct_writes = self._reductions = 0
        self.keys_agree = True
        self._names, self._serials = itertools.count(), itertools.count()
        self._named: weakref.WeakValueDictionary[int, GlobalStorage] = weakref.WeakValueDictionary()
        self._new: weakref.WeakValueDictionary[int, GlobalStorage] = weakref.WeakValueDictionary()
        self._written: dict[int, GlobalStorage] = {}
        self._preserved: set[int] = set()
        self.diverged = DivergedStorages()
        self._dead: list[int] = []
        self._deaths: collections.Counter[int] = collections.Counter()
        self._kept = 0
        self._gradients: set[int] = set()
        self._reducers: set[object] = set()

    # Making and writing

    def create(self, split: Split, part: torch.Tensor, expression: Expression) -> GlobalStorage:
        storage = self._new[next(self._serials)] = GlobalStorage(self, split, part, expression)
        self._bound_expression(storage)
        return storage

    def create_agreed(self, split: Split, part: torch.Tensor, is_gradient: bool = False) -> GlobalStorage:
        """Only within `writing_shards`, and in the same order on all ranks."""
        storage = GlobalStorage(self, split, part, ABSENT)
        storage.is_gradient = is_gradient
        self._give_name(storage)
        return storage

    def cost_of_writing(self, storage: GlobalStorage) -> int:
        return 0 if storage.name is None or storage.name in self._preserved else storage.nbytes // self._size

    def can_afford(self, nbytes: int) -> bool:
        allowance = max(_SHARE_KEPT * self.slow_path.model_bytes / self._size, _LEAST_KEPT)
        return not nbytes or self._kept + nbytes <= allowance

    def note_write(
        self, storage: GlobalStorage, expression: Expression, kept: int = 0, replaces_part: bool = False
    ) -> None:
        """Call it before the part changes. `kept` is the bytes that the expression holds on to."""
        self._kept += kept
        if storage.name is not None:
            if storage.name not in self._preserved and not (replaces_part or storage.is_exposed):
                self._kept += self.cost_of_writing(storage)
                self._server.preserve(storage.name)
            self._preserved.add(storage.name)
            self._written[storage.name] = storage
        storage.expression = expression
        self._bound_expression(storage)

    def note_dropped(self, gradients: Sequence[GlobalStorage]) -> None:
        """As `note_write`, for many that become None."""
        by_name: dict[Any, GlobalStorage] = {storage.name: storage for storage in gradients}
        self._preserved.update(by_name)
        self._written.update(by_name)
        for storage in gradients:
            storage.part, storage.expression = None, ABSENT
            storage.writes += 1

    def overwrite(self, storage: GlobalStorage, whole: torch.Tensor, call: str) -> None:
        """Give it this flat value, which it may keep."""
        storage.announce_write()
        if storage.whole is None:
            expression = Literal.of(whole)
            is_affordable = self.can_afford(self.cost_of_writing(storage) + storage.nbytes)
            is_direct = not is_affordable and self.try_writing(call, [storage], expression.id)
            if storage.whole is None:
                if not is_direct:
                    self.note_write(storage, expression, storage.nbytes)
                with outside_autograd():
                    storage.part.copy_(storage.split.cut(whole))
            if is_direct:
                self.publish()
        if storage.whole is not None and storage.whole is not whole:
            storage.whole.data.copy_(whole)

    def relocate(self, storage: GlobalStorage, part: torch.Tensor | None, device: torch.device) -> None:
        """A model's weight or gradient has moved, on this rank. Its value is the same, so the others need not know."""
        assert storage.name is not None
        self._server.replace(storage.name, storage.part, part)
        storage.part, storage.device = part, device
        storage.whole = None if storage.whole is None else storage.whole.to(device)
        agreed, storage.agreed = storage.agreed, Agreed(storage.name, storage.dtype, device)
        if storage.expression is agreed:
            storage.expression = storage.agreed

    def expect_drop(self, storage: GlobalStorage) -> None:
        """It was copied to the host to make room. Other ranks can read a dead storage's part until the next meeting."""
        if storage.name is not None:
            storage.on_death = self._leave_device

    def _leave_device(self, name: int) -> None:
        self._server.keep_on_host(name)
        self._dead.append(name)

    def assume_equal(self, value: Any, call: str) -> Any:
        """For `spell`. A scalar on a GPU becomes its dtype, and the ranks compare its value later."""
        if not is_gpu_scalar(value):
            return value
        self.assumed_equal.note(value, self.round, call)
        return str(value.dtype)

    def _bound_expression(self, storage: GlobalStorage) -> None:
        if storage.expression.depth > _LONGEST_EXPRESSION:
            storage.expression = Literal(storage.expression.id, self.read_alone(storage))

    # Reading

    def read(self, storages: Sequence[GlobalStorage], call: str) -> list[torch.Tensor]:
        """The flat values. Each is a copy, unless that storage is whole on this rank."""
        shared = [storage for storage in storages if storage.whole is None]
        self.slow_path.note(sum(storage.nbytes for storage in shared), call)
        self.assumed_equal.wait()
        is_together = bool(shared) and self.try_meeting(call, shared)
        with outside_autograd():
            return [
                each.whole
                if each.whole is not None
                else each.split.gather(each.part)
                if is_together
                else self.read_alone(each)
                for each in storages
            ]

    @contextlib.contextmanager
    def keeping_moves_sharded(self) -> Iterator[None]:
        """In this block a copy on another device is global too."""
        keeps, self.keeps_moves_sharded = self.keeps_moves_sharded, True
        try:
            yield
        finally:
            self.keeps_moves_sharded = keeps

    def run_on(self, ranks: Sequence[int], job: Job, *args: Any, storages: Sequence[GlobalStorage] = ()) -> list[Any]:
        """Each of those ranks runs `job` in the background, once it has left the last meeting. Gives their results.

        None can pass the next meeting meanwhile, since that needs this rank. The storages must be `is_agreed`.
        """
        return self._server.run_on(ranks, job, storages, args, self.timeout)

    def ask(self, ranks: Sequence[int], name: Hashable, *args: Any) -> list[Any]:
        """In the same way, what each has under that name in `responders` answers."""
        return self._server.run_on(ranks, name, (), args, self.timeout)

    @property
    def responders(self) -> MutableMapping[Hashable, Responder]:
        """Held weakly."""
        return self._server.responders

    @property
    def round(self) -> int:
        """How often all ranks have met."""
        return self._server.round

    def moment_of(self, storage: GlobalStorage) -> tuple[int, int]:
        """It changes whenever the value may have."""
        return storage.writes, self._direct_writes + self._reductions * storage.is_gradient

    @contextlib.contextmanager
    def acting_alone(self) -> Iterator[None]:
        """In this block no read waits for the other ranks."""
        was_alone, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = was_alone

    def undisturbed(self, storages: Sequence[GlobalStorage]) -> contextlib.AbstractContextManager[None]:
        """By a signal, or by the training thread's meetings. Another thread reads gradients once backward is over."""
        if self.turns.is_trainer:
            return SIGNALS
        return self.turns.taking_turn(lambda: self._reducers and any(storage.is_gradient for storage in storages))

    def read_alone(self, storage: GlobalStorage) -> torch.Tensor:
        with self.undisturbed([storage]):
            return self._replay(storage)

    def _replay(self, storage: GlobalStorage) -> torch.Tensor:
        if storage.whole is not None:
            return storage.whole
        self.refuse_while_reducing(storage, "read by only some ranks")
        expression, split, fetched, known = storage.expression, storage.split, dict[int, torch.Tensor](), {}
        with outside_autograd():
            for source in expressions.sources_of(expression, set()):
                if source.id not in fetched:
                    fetched[source.id] = self._server.fetch(source, split, self.timeout)
                known[id(source)] = fetched[source.id]
            whole = expressions.replay(expression, split.numel, known)
            return whole.to(storage.device, storage.dtype, copy=not isinstance(expression, Agreed))  # type: ignore[no-any-return]

    # Meeting

    def flush_tape(self) -> None:
        if (recorder := self.recorder) is not None:
            recorder.flush()

    def try_meeting(self, call: str, operands: Sequence[GlobalStorage], details: Any = None) -> bool:
        """Whether all ranks are about to do this to the same tensors. If so, those are shared and agreed on."""
        return self.meet(_point(Urgency.READ, call, operands, details), operands)

    def try_writing(
        self, call: str, operands: Sequence[GlobalStorage], details: Any, urgency: Urgency = Urgency.READ
    ) -> bool:
        """As `try_meeting`. If so, write the parts directly, and then call `publish`."""
        return self.meet(_point(urgency, call, operands, details), operands, publishes=False)

    def meet(
        self, point: Point, operands: Sequence[GlobalStorage] = (), publishes: bool = True, key: Any = None
    ) -> bool:
        if self.recorder is not None:
            if point.urgency > Urgency.READ:  # what follows uses the shards themselves
                self.recorder.stop()
            self.flush_tape()
        if point.urgency < Urgency.REQUIRED and not self._can_meet():
            return False
        if point.urgency == Urgency.READ and (cost := self.slow_path.optimizer_step) is not None:
            cost.waits += 1
        with SIGNALS:
            while True:
                if (self.mirrors.storages or self.mirrors.copies) and point.urgency > Urgency.READ:
                    self.mirrors.take_in()
                self.turns.begin_meeting()
                try:
                    is_together = self._meet(point, operands, key)
                except BaseException as error:
                    self.publish()
                    if not isinstance(error, Interrupted):
                        raise
                else:
                    if publishes or not is_together:
                        self.publish()
                    return is_together
                SIGNALS.deliver()

    def _meet(self, point: Point, operands: Sequence[GlobalStorage], key: Any) -> bool:
        # Operands first: of two tensors with one value, they must be the ones that are matched.
        new = list(dict.fromkeys([*(each for each in operands if each.name is None), *self._new.values()]))
        dead = sorted(self._dead[: len(self._dead)])
        written = {name: storage.expression.id for name, storage in self._written.items()}
        scalars = self.assumed_equal.arrived()
        changes = _Changes(
            written,
            [each.identity for each in new],
            dead,
            self.is_irregular,
            key,
            scalars,
            point.urgency == Urgency.READ,
            SIGNALS.is_handling,
        )
        answers = self._rendezvous.meet(point, tuple(changes), self.timeout)
        if answers is None:
            return False
        reports = [_Changes(*report) for report, _ in answers]
        del self._dead[: len(dead)]
        self.is_irregular = any(report.is_irregular for report in reports)
        self.keys_agree = all(report.key == key for report in reports)
        shared = self._reconcile(reports, new) if len(reports) > 1 else new
        if self.diverged and not any(report.only_reads for report in reports):
            self._share_again()  # it reads, which needs the last round's parts
        self._agree(shared)
        self._forget_dead(answers)
        if point.urgency >= Urgency.REQUIRED and not any(report.is_in_handler for report in reports):
            self.last_required_round = self.round
        if error := self.assumed_equal.compare(scalars, [report.scalars for report in reports]):
            raise error
        return True

    def publish(self) -> None:
        self._server.publish(self._gradients if self._reducers else None)
        self.turns.end_meeting()

    @contextlib.contextmanager
    def writing_shards(
        self, call: str, models: Container[int | None], key: Any = None, needs_gradients: bool = True
    ) -> Iterator[bool]:
        """All ranks must come, with the same weights and gradients of those models. In this block they may write the
        parts directly.

        It gives whether their keys are equal.
        """
        if self._reducers and is_backward_running():
            raise ShardingError(
                f"{call} cannot run during backward, while the gradients are being averaged. Call it after."
            )
        with SIGNALS:
            self.meet(Point(Urgency.REQUIRED, call), publishes=False, key=key)
            try:
                self.diverged.refuse(call, models, needs_gradients)
                self._direct_writes += 1
                yield self.keys_agree
            finally:
                self.publish()
            self.mirrors.follow()

    @contextlib.contextmanager
    def writing_if_all_come(self, point: Point, models: Container[int | None]) -> Iterator[bool]:
        """As `writing_shards`, where a rank has a slower way of its own. It gives whether they may write."""
        with SIGNALS:
            if self.mirrors.storages:
                self.mirrors.take_in()
            if self._reducers or not self.meet(point, publishes=False):
                yield False
                return
            try:
                self._direct_writes += 1
                yield not self.diverged.labels(models, with_gradients=True)
            finally:
                self.publish()
            self.mirrors.follow()

    def edits_since_meeting(self) -> bytes:
        """A digest of this rank's writes to all but gradients."""
        written = {name: storage.expression.id for name, storage in self._written.items() if not storage.is_gradient}
        return expressions.digest(sorted(written.items()))

    def _can_meet(self) -> bool:
        """A meeting leads to collectives, which need the process group and the thread that makes all others."""
        return groups.is_alive(self._group()) and self.turns.is_trainer and not self._is_alone

    def _reconcile(self, reports: list[_Changes], new: list[GlobalStorage]) -> list[GlobalStorage]:
        """Makes whole what differs between the ranks. Returns the new storages that all have."""
        counts = [collections.Counter(report.new) for report in reports]
        common = functools.reduce(collections.Counter.__and__, counts)
        names = {name for report in reports for name in report.written}
        suspects = sorted(name for name in names if len({report.written.get(name, name) for report in reports}) > 1)
        if not suspects and all(count == common for count in counts):
            return new
        shared = []
        for storage in new:
            common[storage.identity] -= 1
            if common[storage.identity] >= 0:
                shared.append(storage)
            else:
                storage.whole, storage.part = self.read_alone(storage), None
        differing = find_differing({name: self._named.get(name) for name in suspects}, self.read_alone, self._compare)
        for name in differing:
            if (storage_or_none := self._named.get(name)) is not None and storage_or_none.part is not None:
                storage_or_none.whole = self.read_alone(storage_or_none)
        if differing:
            self._compare(None)  # all have read by then
        for name, is_dead_somewhere in differing.items():
            self._part_ways(name, is_dead_somewhere)
        return shared

    def _compare(self, report: Any) -> list[Any]:
        reports = self._rendezvous.meet(Point(Urgency.REQUIRED, "Comparing tensors"), report, self.timeout)
        return [each for each, _ in reports or ()]

    def _part_ways(self, name: int, is_dead_somewhere: bool) -> None:
        storage = self._named.get(name)
        self._written.pop(name, None)
        # All ranks must find the same ones diverged, and a dropped model is collected at a different time on each.
        if storage is not None and storage.label is not None and not is_dead_somewhere:
            self.diverged.add(name, storage, storage.label)
            return
        self.diverged.pop(name, None)
        self._server.parts.pop(name, None)
        if storage is not None:
            del self._named[name]
            storage.name = storage.part = None

    def _share_again(self) -> None:
        storages = self.diverged.storages()
        differing = find_differing(storages, self.read_alone, self._compare)
        for name, storage in storages.items():
            if name in differing:
                self._part_ways(name, differing[name])
            elif storage is not None:
                del self.diverged[name]
                self._written[name] = storage

    def _share(self, storage: GlobalStorage) -> None:
        if storage.whole is not None:
            storage.part.copy_(storage.split.cut(storage.whole))
            Mirror(storage, storage.whole)  # plain tensors may point into it
        storage.whole = None

    def _agree(self, new: list[GlobalStorage]) -> None:
        self._server.round += 1
        for name, storage in self._written.items():
            if storage.whole is not None and name not in self.diverged:
                self._share(storage)
        self.commit(*self._written.values())
        for storage in sorted(new, key=lambda each: repr(each.identity)):
            self._give_name(storage)
        self._new.clear()
        self._written.clear()
        self._preserved.clear()
        self._kept = 0

    def _forget_dead(self, reports: Reports) -> None:
        for report, ranks in reports:
            for name in _Changes(*report).dead:
                self._deaths[name] += count_of(ranks)
                if self._deaths[name] == self._size:  # until then, another rank may read this one's part
                    del self._deaths[name]
                    self._server.parts.pop(name, None)
                    self._gradients.discard(name)

    def _give_name(self, storage: GlobalStorage) -> None:
        name = storage.name = next(self._names)
        storage.agreed = Agreed(name, storage.dtype, storage.device)
        self._named[name], storage.on_death = storage, self._dead.append
        if storage.is_gradient:
            self._gradients.add(name)
        self.commit(storage)

    def commit(self, *storages: GlobalStorage) -> None:
        """Their parts are the agreed values from now on."""
        for storage in storages:
            assert storage.name is not None
            self._server.parts[storage.name] = storage.part
            storage.expression = ABSENT if storage.part is None else storage.agreed

    # While gradients are being reduced, their parts change with no meeting

    @property
    def is_reducing(self) -> bool:
        return bool(self._reducers)

    def start_reducing(self, reducer: object) -> None:
        self._reducers.add(reducer)
        self.publish()

    def stop_reducing(self, reducer: object) -> None:
        self._reducers.discard(reducer)
        self._reductions += 1
        self.publish()
        if not self._reducers:
            self.mirrors.follow()

    def refuse_while_reducing(self, storage: GlobalStorage, action: str) -> None:
        if storage.is_gradient and self._reducers:
            raise ShardingError(
                f"During backward {storage.label} is being averaged, so it cannot be {action}. Do that after "
                "backward, or in a hook from register_hook or register_post_accumulate_grad_hook."
            )


def _point(urgency: Urgency, call: str, operands: Sequence[GlobalStorage], details: Any) -> Point:
    """Its key tells two equal tensors from one that is given twice."""
    positions: dict[GlobalStorage, int] = {}
    key = [(each.name, each.identity, positions.setdefault(each, len(positions))) for each in operands]
    return Point(urgency, call, expressions.digest((key, details)), sum(each.nbytes for each in positions))


def synchronizer_of(topology: Topology) -> Synchronizer:
    """Call it on all ranks."""
    synchronizer = topology.roll_call.connection.shared(Synchronizer, lambda: Synchronizer(topology))
    synchronizer.timeout = topology.roll_call.timeout
    return synchronizer
