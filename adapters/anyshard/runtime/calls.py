"""One run of a forward or another method, from its start to the end of its backward."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch
from torch import nn

from anyshard.runtime.handle import Handle
from anyshard.runtime.participants import Participants
from anyshard.runtime.unit import Unit


@dataclasses.dataclass(eq=False)
class Method:
    """A way into the model."""

    label: str
    module: nn.Module
    function: Callable[..., Any]
    unit: Unit
    #: A forward gathers its whole unit at once. Other methods gather what they touch.
    is_forward: bool
    casts_inputs: bool = False
    #: It has called backward itself. From then on it finds the parameters as they are at rest, for its optimizers.
    is_step: bool = False
    #: `parameters()` gives it what is there at rest, from the start.
    lists_at_rest: bool = False
    #: It is known to be part of training steps.
    is_routine: bool = False
    #: It is the call of the wrapper itself, and not of its module.
    is_wrappers: bool = False
    #: Until a call within `gathered()` has shown that it has no collectives of its own.
    may_communicate: bool = True

    @property
    def is_units_forward(self) -> bool:
        return self.is_forward and self.module is self.unit.modules[0]


@dataclasses.dataclass(eq=False)
class Call:
    """The graph's hooks keep a call alive, so it must hold no tensor of that graph."""

    method: Method
    parent: Call | None
    order: int
    #: It repeats a forward during backward, for activation checkpointing.
    is_recomputed: bool
    #: Gives a saved view of a handle's buffer, with the weights in it, for this call's backward.
    provide: Callable[[Call, Handle, torch.Tensor], torch.Tensor]
    #: The flat parameters that it used, in order, each with the part of its parameters.
    handles: dict[Handle, slice] = dataclasses.field(default_factory=dict)
    #: Those that its backward need not gather. That is an embedding's, until autograd saves the weight.
    unsaved: set[Handle] = dataclasses.field(default_factory=set)
    participants: Participants = Participants.UNKNOWN
    is_running: bool = True
    is_in_graph: bool = False
    #: The call that ended just before this one, whose backward should come next.
    previous: Call | None = None
    undo: list[Any] | None = None

    def close_unit(self) -> None:
        if self.undo is not None:
            self.method.unit.close(self.undo)
            self.undo = None
