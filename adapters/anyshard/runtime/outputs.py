"""Hooks on a call's results tell when backward reaches it, so that it can prefetch, and reduce early.

They only save time and memory. A result that is not found asks for its weights itself (`saved_weights.py`).
"""

from __future__ import annotations

from typing import Any

import torch

from anyshard import nested
from anyshard.runtime.backward import Backward
from anyshard.runtime.calls import Call
from anyshard.state.param import find_param
from anyshard.tensors.tensor import GlobalTensor


def _nodes_of(tensor: torch.Tensor) -> list[Any]:
    # An in-place edit of a view reroutes its history through the base.
    return [*filter(None, (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn))]


class Outputs:
    def __init__(self, backward: Backward, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._backward, self._call = backward, call
        self._records = torch.is_grad_enabled()
        self._seen: set[Any] = set()
        for value in (*args, *kwargs.values()) if self._records else ():
            for tensor in (value,) if type(value) is torch.Tensor else nested.tensors_in(value):
                self._seen.update(_nodes_of(tensor))

    def link_inputs(self) -> None:
        for node in self._seen:
            self._backward.link_input(self._call, node)

    def finish(self, result: Any) -> Any:
        call = self._call
        is_plain = type(result) is torch.Tensor
        result = self._hand_out(result) if is_plain else nested.replace_in_place(result, self._hand_out)
        # Its loss may have left by a way that we cannot see.
        if self._records and call.method.is_forward and not call.is_in_graph:
            call.is_in_graph = any(handle.is_trainable for handle in call.handles)
        return result

    def _hand_out(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor:
            param = find_param(tensor)
            if isinstance(tensor, GlobalTensor) or (param is not None and tensor is param.shown):
                return tensor
            if param is not None:
                if not self._call.method.is_forward and self._call.parent is None:
                    return param.shown
                tensor = tensor.view_as(tensor)  # the weight itself would be gathered again for each use
        if tensor.requires_grad:
            for node in _nodes_of(tensor):
                if node not in self._seen:
                    self._seen.add(node)
                    self._backward.link(self._call, node)
        return tensor
