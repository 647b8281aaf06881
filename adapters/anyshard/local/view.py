"""What the core and the model ask of a view, for pieces."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.local import first_rank_state, optimizer_state, optimizers
from anyshard.local.pieces import IN_BACKWARD, make_piece, refuse_hook, refuse_step_in_backward, split_piece
from anyshard.local.state_dicts import WholeStateDicts
from anyshard.patching import Function
from anyshard.plan.ignored import managed_parameters
from anyshard.ranks.agreement import CALL
from anyshard.state import Form, Prepared, ShardedParam, ShardedState, State, View, normalising_hooks
from anyshard.training import norms


def refuse_hooks(prepared: Prepared) -> None:
    """Before anything is sharded."""
    with prepared.topology.roll_call.sharing_errors(CALL):
        for name, parameter in managed_parameters(prepared.root).items():
            if parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None):
                raise refuse_hook(name)
            if hasattr(parameter, IN_BACKWARD):
                raise refuse_step_in_backward(name)


class LocalView(View):
    def __init__(self, sharded: ShardedState, as_method: Callable[[str, Function], Function]) -> None:
        """Before the parameters become global. `as_method` makes a function one call of the model."""
        self._sharded, self._as_method = sharded, as_method
        self._methods: dict[str, tuple[Function, Function]] = {}
        for param in sharded.params:
            make_piece(param)
        self.state_dicts = WholeStateDicts(sharded)
        for name, hook in normalising_hooks(sharded.root):
            vars(hook)["compute_weight"] = functools.partial(_compute_weight, hook, name)
        norms.span_the_ranks(sharded)
        optimizers.watch_optimizers()

    def settle(self) -> None:
        self.state_dicts.warn_of_edits()
        first_rank_state.forget_dead(self._sharded)

    def method(self, name: str, bound: Function) -> Function:
        """It is kept, since the runtime learns whether it is part of training steps."""
        if name not in self._methods or self._methods[name][0] != bound:
            self._methods[name] = bound, self._as_method(name, bound)
        return self._methods[name][1]

    def editing(self, call: str) -> contextlib.AbstractContextManager[object]:
        return self._sharded.summon(call, writes_back=True)

    def loading(self) -> contextlib.AbstractContextManager[object]:
        return self.state_dicts.loading()

    def showing_plain_shapes(self) -> contextlib.AbstractContextManager[object]:
        return self.state_dicts.showing_plain_shapes()

    def finish_state_dict(self, state: dict[str, Any]) -> None:
        if self._sharded.form is not Form.SHARDED:
            state.update({key: value.cpu() for key, value in state.items() if torch.is_tensor(value) and value.is_cuda})

    def adopt_state(self, param: ShardedParam, state: State) -> State:
        return optimizer_state.cut(param, state)

    def check_optimizer(self, optimizer: Any) -> None:
        optimizers.check(optimizer)

    def export_states(self, states: Mapping[ShardedParam, State], form: Form, on_cpu: bool) -> Mapping[Any, State]:
        return optimizer_state.join(self._sharded, states, form, on_cpu, self.state_dicts.mesh)

    def state_entries(self, parts: Sequence[tuple[ShardedParam, torch.Tensor]]) -> list[torch.Tensor]:
        return [param.shaped(elements) for param, elements in parts]


def _compute_weight(hook: Any, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch's kernel trusts the shapes, and would write past the end of a piece."""
    if any(split_piece(getattr(module, key)) for key in module._parameters if key.startswith(f"{hook.name}_")):
        raise ShardingError(
            f"{name!r} is normalised from sharded parameters, which are only pieces here. Call its module from "
            "within the model, or in `with model.gathered()`."
        )
    return type(hook).compute_weight(hook, module, *args, **kwargs)
