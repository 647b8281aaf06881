"""What `to_local()` gives: this rank's rows, as torch would cut them. A rank holds another range, so these gather."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from anyshard.dropin.hollow import hollow
from anyshard.dropin.pytorch.layouts import Layout
from anyshard.errors import ShardingError
from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.tensors.dispatch import DESCRIBING, is_collective
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import replaced
from anyshard.versions import works
from anyshard.versions.subclasses import as_plain_tensors

_EDIT = "An edit of to_local()"
_TAKING_MEMORY = ("data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__")
Derive = Callable[[torch.Tensor], torch.Tensor]


def whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A plain one, which is in the graph if autograd is recording."""
    return torch.stack([tensor])[0]


class RowSplit(NamedTuple):
    tensor: Any
    layout: Layout

    def rows_of(self, whole: torch.Tensor) -> torch.Tensor:
        slicing, index = self.layout.slicing(self.tensor.shape)
        return slicing.take(whole, index)

    def read(self) -> torch.Tensor:
        whole = whole_copy(self.tensor)
        if whole.requires_grad:  # each rank gives the gradient of its own rows, and they will be averaged
            whole.register_hook(lambda gradient: gradient * self.layout.count)  # type: ignore[no-untyped-call]
        return self.rows_of(whole).clone(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def write(self, rows: torch.Tensor) -> None:
        self._require_same_edit()
        device = self.tensor._anyshard_view.cell.storage.split.topology.device
        whole, (slicing, index) = (
            rows.new_zeros(self.tensor.shape, device=device),
            self.layout.slicing(self.tensor.shape),
        )
        slicing.put(whole, index, rows)
        for axis in self.layout.cutting:  # each byte is zero on all ranks but one
            dist.all_reduce(whole.view(-1).view(torch.uint8), group=self.layout.mesh.get_group(axis))
        self.tensor.copy_(whole)

    def _require_same_edit(self) -> None:
        storage = self.tensor._anyshard_view.cell.storage
        key = f"{storage.label} {storage.name} {tuple(self.tensor.shape)}"
        if storage.synchronizer is None:
            is_same = len(set(storage.split.topology.roll_call.exchange(_EDIT, key))) == 1
        else:  # the weights may differ so far, as when this is the broadcast that makes the replicas alike
            storage.synchronizer.meet(Point(Urgency.REQUIRED, _EDIT), key=key)
            is_same = storage.synchronizer.keys_agree
        if not is_same:
            raise ShardingError(
                "The ranks edit to_local() of different tensors. Here each edit needs all ranks, so make it without a "
                "condition, or edit the tensor itself."
            )


class _Gathered(NamedTuple):
    """One argument of a call."""

    proxy: LocalRows
    #: All of this rank's, and the view of them that the proxy stands for.
    rows: torch.Tensor
    value: torch.Tensor
    #: That of `value` before the call.
    version: int


class LocalRows(torch.Tensor):
    """It holds no values. Each operation gathers them, and an edit goes back."""

    _split: RowSplit
    #: From the rows to the view of them that this is.
    _derive: Derive

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fsdp_pre_all_gather":
            raise ShardingError(f"to_local() is made anew each time here, so {name} would be lost. Put it on a class.")
        super().__setattr__(name, value)

    @classmethod
    def of(cls, tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
        records = tensor.requires_grad and torch.is_grad_enabled()
        split = RowSplit(tensor if records else tensor.detach(), layout)
        like = split.rows_of(hollow(tensor.shape, tensor.dtype, tensor.device))
        return cls._like(like.requires_grad_(records), split, lambda rows: rows)

    @classmethod
    def _like(cls, like: torch.Tensor, split: RowSplit, derive: Derive) -> torch.Tensor:
        rows = torch.Tensor._make_subclass(cls, hollow(like.shape, like.dtype, like.device), like.requires_grad)
        rows._split, rows._derive = split, derive
        return rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in DESCRIBING and name not in ("stride", "is_contiguous"):
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name in _TAKING_MEMORY:
            raise ShardingError(f"to_local() has no memory here, and so no {name}. Use a clone, and copy_ it back.")
        if name == "__set__" and func.__self__.__name__ == "data":
            return args[0].detach().copy_(args[1])
        return cls._run(func, name, args, kwargs, is_collective(func))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ code that calls operators, as the collectives of older releases do."""
        with torch.no_grad():
            return cls._run(func, name_of(func), args, kwargs or {}, "c10d" in func.namespace)

    @staticmethod
    def _run(func: Any, name: str, args: Any, kwargs: Any, communicates: bool) -> Any:
        if communicates and ("send" in name or "recv" in name):
            raise ShardingError(f"to_local() has no memory here, which {name} needs. Use a clone, and copy_ it back.")
        gathered: dict[int, _Gathered] = {}

        def value_for(each: LocalRows) -> torch.Tensor:
            if id(each) not in gathered:
                rows = each._split.read()
                value = each._derive(rows)
                gathered[id(each)] = _Gathered(each, rows, value, value._version)
            return gathered[id(each)].value

        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            plain_args, plain_kwargs = replaced((tuple(args), kwargs), value_for, LocalRows)
        result = func(*plain_args, **plain_kwargs)
        if communicates:
            _wait_for(result)
        # Collectives and fused kernels write with no sign on the version counter.
        writes_unseen = communicates or name.startswith(("_fused_", "_amp_"))
        for each in gathered.values():
            if writes_unseen or each.value._version != each.version:
                each.proxy._split.write(each.rows)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        first = gathered.get(id(args[0])) if args else None
        return result if first is None else _as_views(result, first, lambda value: func(value, *args[1:], **kwargs))


def _wait_for(result: Any) -> None:
    """That of a collective, which may have only begun. An operator's has a boxed handle, alone or at the end."""
    handle = result[-1] if isinstance(result, tuple) else result
    if isinstance(handle, torch.ScriptObject):
        handle = works.unboxed(handle)
    if hasattr(handle, "is_completed"):
        handle.wait()


def _as_views(result: Any, source: _Gathered, again: Callable[[torch.Tensor], Any]) -> Any:
    """What points into the gathered rows must point into the tensor, or edits of it would be lost."""
    if result is source.value:
        return source.proxy
    if type(result) in (tuple, list):
        parts = (_as_views(each, source, _then_pick(again, index)) for index, each in enumerate(result))
        return type(result)(parts)
    if type(result) is torch.Tensor and result.untyped_storage()._cdata == source.rows.untyped_storage()._cdata:
        proxy = source.proxy
        return LocalRows._like(result, proxy._split, lambda rows: again(proxy._derive(rows)))
    return result


def _then_pick(function: Callable[[torch.Tensor], Any], index: int) -> Derive:
    return lambda value: function(value)[index]
