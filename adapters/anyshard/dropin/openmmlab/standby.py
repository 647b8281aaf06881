"""Lets one rank save or use the model, and reads the others' parts over the side channel.

Global parameters need nothing for that. Local ones could change under the reader, so the other ranks stand by at the
end of the hook, and lend their parts as global tensors.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Callable, ClassVar

import torch

from anyshard.dropin.openmmlab.extras import extras_of
from anyshard.errors import ShardingError
from anyshard.ranks.meetings import Point, Urgency
from anyshard.state import Loan, sharded_states_in
from anyshard.tensors.synchronizer import Synchronizer, synchronizer_of

_CALL = "save_checkpoint() or a @master_only method"
_SAVES, _READS, _RUNS = "saves", "reads", "runs the model"
_A_WEEK = 7 * 24 * 3600.0
Work = Callable[[], Any]


class Standby:
    #: Those whose blocks this rank is in. Each block ends with `wait`.
    watching: ClassVar[list[Standby]] = []
    #: The one for which this rank works alone right now.
    acting: ClassVar[Standby | None] = None

    def __init__(self, model: Any, optimizers: Mapping[str, Any]) -> None:
        self.model, self.optimizers, self.states = model, optimizers, sharded_states_in(model)
        self.local = [sharded for sharded in self.states if sharded.config.parameters == "local"]
        self.loan = Loan(self.local)

    @property
    def writes_folder(self) -> bool:
        return any(extras_of(sharded).checkpoint_format == "sharded" for sharded in self.states)

    @property
    def synchronizer(self) -> Synchronizer | None:
        topology = self.states[0].topology
        return synchronizer_of(topology) if self.local and topology.everyone.size > 1 else self.states[0].synchronizer

    def save(self, work: Work) -> None:
        """Of the ranks that call this, the first does the work."""
        if self.local and Standby.acting and not Standby.acting.loan.is_shown:
            raise Loan.refusal()
        lender = Standby.acting or (Standby.watching[-1] if Standby.watching else self)

        def saving() -> None:
            with self._acting(lender.loan), lender.loan.lazily(), contextlib.ExitStack() as stack:
                if self.writes_folder and (synchronizer := lender.synchronizer):
                    stack.enter_context(synchronizer.keeping_moves_sharded())
                work()

        if not self.states:
            work()
        elif Standby.acting:
            saving()
        elif not (self.local or (self.synchronizer and self.synchronizer.try_meeting(_CALL, []))):
            self.states[0].topology.roll_call.first_does("save_checkpoint()", saving)
        else:
            first = lender._tell(_SAVES).index(_SAVES) if self.local else 0
            lender._lend(saving if first == self.states[0].topology.everyone.rank else tuple)

    def read(self, work: Work) -> Any:
        """Runs `work` with copies of the whole weights, gradients and optimizer state."""
        if Standby.acting:
            return work()
        self._tell(_READS)
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def keeping_failure() -> None:
            """The hook may catch it, so it is this rank's alone."""
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        self._lend(keeping_failure)
        return outcome.result()

    @staticmethod
    def run_model(work: Work) -> Any:
        """Within a hook, the other ranks may not run it."""
        if Standby.acting and Standby.acting.local and not Standby.acting.loan.is_shown:
            raise Loan.refusal()
        if Standby.acting or not Standby.watching or set(Standby.watching[-1]._tell(_RUNS)) == {_RUNS}:
            return work()
        return Standby.watching[-1]._lend(work)

    def watch(self, work: Work) -> Any:
        if Standby.acting:
            return work()
        Standby.watching.append(self)
        try:
            result = work()
            self.wait()
            return result
        finally:
            Standby.watching.pop()

    def wait(self) -> None:
        """Until no rank needs this one's parts, nor is in a block further in."""
        while True:
            words = self._tell(depth := len(Standby.watching))
            if any(isinstance(word, str) for word in words):
                self._lend(tuple)
            elif depth == max(words):
                return

    def patiently(self, way: Callable[[Standby, Work], Any], work: Work) -> Any:
        """At the end of a run, where rank 0 may upload for as long as it likes."""
        roll_call = self.states[0].topology.roll_call
        timeout, roll_call.timeout = roll_call.timeout, _A_WEEK
        try:
            return way(self, work)
        finally:
            roll_call.timeout = timeout

    def on_some_ranks(self, work: Work) -> Any:
        """It sees this rank's pieces, and cannot run or save the model."""
        with self._acting(self.loan):
            return work()

    def without_others(self, work: Work) -> Any:
        """Any use of the model in it is an error."""
        with self._acting(self.loan), contextlib.nullcontext() if self.loan.is_shown else self.loan.shown():
            return work()

    def _tell(self, word: str | int) -> list[Any]:
        return self.states[0].topology.roll_call.exchange(_CALL, word)

    def _lend(self, work: Work) -> Any:
        """All ranks come here. They wait at a meeting, where a reader finds out at once that it is alone."""
        synchronizer, averages = (
            self.synchronizer,
            [each for sharded in self.local for each in extras_of(sharded).averages],
        )
        with self.states[0].topology.roll_call.sharing_errors(_CALL):
            if self.local and not self.loan.open(synchronizer, self.optimizers.values(), averages):
                raise ShardingError(f"{_CALL} got another model or other optimizers on some ranks.")
            try:
                return self.without_others(work)
            finally:
                self.loan.close()
                if synchronizer is not None:
                    synchronizer.meet(Point(Urgency.REQUIRED, _CALL))

    @contextlib.contextmanager
    def _acting(self, loan: Loan) -> Iterator[None]:
        outer, Standby.acting, self.loan = Standby.acting, self, loan
        try:
            yield
        finally:
            Standby.acting = outer


def stand_by_before(barrier: Callable[..., Any], group: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A hook may save on rank 0 while the others go on to a barrier."""
    if Standby.watching and not Standby.acting and group in (None, torch.distributed.group.WORLD):
        Standby.watching[-1].wait()
    return barrier(group, *args, **kwargs)
