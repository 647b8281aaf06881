"""One rank may run the model alone. So each call first finds out which ranks take part in it."""

from __future__ import annotations

import enum

import torch

from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.ranks.signals import SIGNALS
from anyshard.state.global_weight import GlobalWeight
from anyshard.state.sharded import ShardedState

#: The indices of flat parameters.
Held = tuple[int, ...]


class Participants(enum.Enum):
    #: Nobody has asked, since no weight is split.
    UNKNOWN = enum.auto()
    ALL = enum.auto()
    #: All ranks are here, but may need different collectives.
    IRREGULAR = enum.auto()
    #: This rank fetches its weights over the side channel.
    ALONE = enum.auto()


def _urgency_of_forward(sharded: ShardedState) -> Urgency:
    if sharded.config.exposes_shards:  # another rank may be writing to its shards, so none can be read alone
        return Urgency.REQUIRED
    return Urgency.TRAINING if torch.is_grad_enabled() and sharded.root.training else Urgency.EVALUATION


def for_forward(sharded: ShardedState, call: str, key: object, held: Held) -> tuple[Participants, Held]:
    """`held` are the flat parameters that are still gathered and unchanged. It comes back if all ranks have those."""
    synchronizer = sharded.synchronizer
    if synchronizer is None:
        return Participants.UNKNOWN, ()
    if synchronizer.mirrors.storages:  # the meeting itself takes in what was written through those
        held = ()
    urgency = _urgency_of_forward(sharded)
    point = Point(urgency, call, key, synchronizer.slow_path.model_bytes)
    if synchronizer.meet(point, key=held) and not synchronizer.diverged.labels([sharded.number], with_gradients=False):
        return Participants.ALL, held if synchronizer.keys_agree else ()
    if urgency is Urgency.REQUIRED:
        synchronizer.diverged.refuse(call, [sharded.number], with_gradients=False)
    synchronizer.is_irregular = True
    return Participants.ALONE, ()


def for_backward(sharded: ShardedState, call: str, is_optional: bool) -> Participants:
    """Unless it is alone, call `end_backward` afterwards."""
    synchronizer = sharded.synchronizer
    if synchronizer is None:
        return Participants.UNKNOWN
    participants = Participants.UNKNOWN
    if not synchronizer.is_reducing:  # or another model in the same pass has asked
        urgency = Urgency.TRAINING if is_optional else Urgency.REQUIRED
        if not synchronizer.meet(Point(urgency, call, cost=synchronizer.slow_path.model_bytes), publishes=False):
            synchronizer.is_irregular = True
            return Participants.ALONE
        participants, synchronizer.is_irregular = (
            Participants.IRREGULAR if synchronizer.is_irregular else Participants.ALL,
            False,
        )
        synchronizer.slow_path.start_step()
        SIGNALS.forget()
    if synchronizer.diverged.labels([sharded.number], with_gradients=True):
        synchronizer.publish()
        synchronizer.diverged.refuse(call, [sharded.number], with_gradients=True)
    synchronizer.start_reducing(sharded)
    return participants


def end_backward(sharded: ShardedState) -> None:
    if sharded.synchronizer is not None and sharded.synchronizer.is_reducing:
        weights = [param.parameter._anyshard_view.weight for param in sharded.params]  # type: ignore[attr-defined]
        GlobalWeight.take_in_gradients(weights, sharded.synchronizer)
        sharded.synchronizer.stop_reducing(sharded)
