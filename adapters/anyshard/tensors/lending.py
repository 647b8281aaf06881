"""For code that wants a tensor's memory, as NumPy and safetensors do: it gets a whole copy, whose edits we take in.

The copy lasts until the next forward, backward or optimizer step.
"""

from __future__ import annotations

import weakref
from typing import Any

from anyshard.tensors import whole
from anyshard.tensors.recipes import checksum
from anyshard.tensors.tensor import Cell, GlobalTensor

NAMES = frozenset(("numpy", "__array__", "data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__")) | {
    "__cuda_array_interface__"
}
_NEED_THE_DEVICE = ("data_ptr", "__dlpack__", "__cuda_array_interface__")


class Loan:
    def __init__(self, cell: Cell, on_device: bool) -> None:
        storage = self._storage = cell.storage
        self.flat = whole.read([storage], "Reading a tensor's memory")[storage].to(
            storage.device if on_device else "cpu"
        )
        self._checksum, self._moment = checksum(self.flat), storage.ledger.moment_of(storage)

    def is_current(self, cell: Cell, on_device: bool) -> bool:
        fits = self._storage is cell.storage and (not on_device or self.flat.device == cell.storage.device)
        return fits and self._moment == cell.storage.ledger.moment_of(cell.storage)

    def take_in_edits(self) -> None:
        storage = self._storage
        if self._moment == storage.ledger.moment_of(storage) and (now := checksum(self.flat)) != self._checksum:
            self._checksum = now
            whole.overwrite(storage, self.flat.to(storage.device, copy=True), "An edit of a tensor's memory")
            self._moment = storage.ledger.moment_of(storage)


def lend(function: Any, name: str, tensor: GlobalTensor, *rest: Any, **kwargs: Any) -> Any:
    view, on_device = tensor._anyshard_view, name in _NEED_THE_DEVICE
    if view.plain is not None or view.cell.storage.whole is not None:
        return function(whole.value_of(tensor, name), *rest, **kwargs)
    loan = view.cell.loan and view.cell.loan()
    if loan is None or not loan.is_current(view.cell, on_device):
        loan = Loan(view.cell, on_device)
        view.cell.loan = weakref.ref(loan)
        view.cell.storage.ledger.loans.append(loan.take_in_edits)
    return function(view.of(loan.flat), *rest, **kwargs)
