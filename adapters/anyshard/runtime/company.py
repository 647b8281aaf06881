"""With global parameters, one rank may run the model alone. So each call first finds out whether it has company."""

from __future__ import annotations

import enum

import torch

from anyshard.ranks.meetings import Point, Urgency
from anyshard.state.global_parameter import weight_of
from anyshard.state.sharded import ShardedState

Held = tuple[int, ...]


class Company(enum.Enum):
    #: As always with local parameters.
    UNKNOWN = enum.auto()
    ALL = enum.auto()
    #: All ranks are here, but may need different collectives.
    IRREGULAR = enum.auto()
    #: This rank fetches its weights over the side channel.
    ALONE = enum.auto()


def for_forward(sharded: ShardedState, call: str, key: object, held: Held) -> tuple[Company, Held]:
    """`held` are the flat parameters that are still gathered and unchanged. It comes back if all ranks have those."""
    ledger = sharded.ledger
    if ledger is None:
        return Company.UNKNOWN, ()
    urgency = Urgency.TRAINING if torch.is_grad_enabled() and sharded.root.training else Urgency.EVALUATION
    held = () if ledger.mirrored else held  # the meeting itself takes in what was written through those
    if ledger.meet(Point(urgency, call, key), key=held) and not ledger.has_diverged_weights:
        return Company.ALL, held if ledger.keys_agree else ()
    ledger.is_irregular = True
    return Company.ALONE, ()


def for_backward(sharded: ShardedState, call: str, is_optional: bool) -> Company:
    """Unless it is alone, call `end_backward` afterwards."""
    ledger = sharded.ledger
    if ledger is None:
        return Company.UNKNOWN
    company = Company.UNKNOWN
    if not ledger.is_reducing:  # or another model in the same pass has asked
        if not ledger.meet(Point(Urgency.TRAINING if is_optional else Urgency.REQUIRED, call), publishes=False):
            ledger.is_irregular = True
            return Company.ALONE
        company, ledger.is_irregular = Company.IRREGULAR if ledger.is_irregular else Company.ALL, False
        ledger.slow_path.start_step()
        if ledger.has_diverged:
            ledger.publish()
            ledger.refuse_diverged(call)
    ledger.start_reducing(sharded)
    return company


def end_backward(sharded: ShardedState) -> None:
    if sharded.ledger is not None and sharded.ledger.is_reducing:
        for param in sharded.params:
            weight_of(param).take_in_gradient()
        sharded.ledger.stop_reducing(sharded)
