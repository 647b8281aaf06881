"""What leaves a call: backward must announce itself there, and nothing may point into weights that get freed."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from anyshard import nested
from anyshard.runtime.backward import Backward
from anyshard.runtime.calls import Call
from anyshard.state.param import find_param
from anyshard.tensors.tensor import GlobalTensor


def _nodes_of(tensor: torch.Tensor) -> list[Any]:
    # An in-place edit of a view reroutes its history through the base.
    nodes = (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn)
    return [node for node in nodes if node is not None]


class Outputs:
    def __init__(self, backward: Backward, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._backward, self._call = backward, call
        self._records = torch.is_grad_enabled()
        self._arguments = (args, kwargs)
        inputs = nested.tensors_in(self._arguments) if self._records else []
        self._seen = {node for tensor in inputs for node in _nodes_of(tensor)}
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def link_inputs(self) -> None:
        for node in self._seen:
            self._backward.link_input(self._call, node)

    def finish(self, result: Any) -> Any:
        call = self._call
        result = nested.replace_in_place(result, self._release)
        if self._records:
            nested.replace_in_place(self._arguments, self._release_kept, enters_objects=False)
        keep = functools.partial(nested.replace_in_place, change=self._release_kept, enters_objects=False)
        call.method.unit.replace_in_attributes(keep)
        for node in call.inner_nodes:
            self._link_node(node, is_inner=True)
        # Its loss may have left by a way that we cannot see.
        call.is_in_graph |= self._records and call.method.is_forward and any(b.is_trainable for b in call.handles)
        return result

    def _release_kept(self, tensor: torch.Tensor) -> torch.Tensor:
        param = find_param(tensor)
        return param.shown if param is not None and not self._call.method.is_forward else self._release(tensor)

    def _release(self, tensor: torch.Tensor) -> torch.Tensor:
        param = find_param(tensor)
        if isinstance(tensor, GlobalTensor) or (param is not None and tensor is param.shown):
            return tensor
        if param is not None and not self._call.method.is_forward and self._call.parent is None:
            return param.shown
        if id(tensor) not in self._copies and (param is not None or self._points_into_weights(tensor)):
            self._copies[id(tensor)] = (tensor, tensor.clone())
        return self._link(self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor)

    def _points_into_weights(self, tensor: torch.Tensor) -> bool:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # such as a tensor of vmap, which has no memory of its own
            return False
        return any(handle.contains(address) for handle in self._call.handles)

    def _link(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            for node in _nodes_of(tensor):
                self._link_node(node)
        return tensor

    def _link_node(self, node: Any, is_inner: bool = False) -> None:
        if node not in self._seen:
            self._seen.add(node)
            self._backward.link(self._call, node, is_inner)


def note_inner_result(call: Call, result: Any) -> Any:
    call.inner_nodes += [node for tensor in nested.tensors_in(result) for node in _nodes_of(tensor)]
    return result
