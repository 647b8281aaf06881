"""How a model shows itself to the user's code. The core asks here, and knows of no other way than its own."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch

from anyshard.state.param import ShardedParam

#: What an optimizer keeps for one parameter.
State = dict[str, Any]


class Form(enum.Enum):
    """Of a state dict's sharded tensors."""

    WHOLE = enum.auto()
    FIRST_RANK = enum.auto()
    SHARDED = enum.auto()


class View:
    """This one shows global tensors as they are. Each method says what another might do instead."""

    def settle(self) -> None:
        """Take note that the model is about to be used."""

    def method(self, name: str, bound: Callable[..., Any]) -> Callable[..., Any]:
        """Run a method of the root in another way."""
        return bound

    def editing(self, call: str) -> contextlib.AbstractContextManager[object]:
        """Show whole weights in this block, whose code edits them on all ranks."""
        return contextlib.nullcontext()

    def loading(self) -> contextlib.AbstractContextManager[object]:
        """Watch over this block, in which all ranks load a state dict."""
        return contextlib.nullcontext()

    def showing_plain_shapes(self) -> contextlib.AbstractContextManager[object]:
        """Give the modules' attributes as global tensors in this block, which runs their code for loading."""
        return contextlib.nullcontext()

    def finish_state_dict(self, state: dict[str, Any]) -> None:
        """Change the state dict that the model is about to return."""

    def adopt_state(self, param: ShardedParam, state: State) -> State:
        """Convert an optimizer's state from before wrapping."""
        return state

    def check_optimizer(self, optimizer: Any) -> None:
        """Refuse an optimizer."""

    def export_states(self, states: Mapping[ShardedParam, State], form: Form, on_cpu: bool) -> Mapping[Any, State]:
        """On all ranks, turn an optimizer's states into tensors that have the plain shape."""
        return states

    def state_entries(self, parts: Sequence[tuple[ShardedParam, torch.Tensor]]) -> list[torch.Tensor] | None:
        """Give what an optimizer keeps for these parts, in place of global tensors."""
        return None
