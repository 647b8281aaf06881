"""Who else has a tensor's memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import Any, Callable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from anyshard.errors import MovedNameError
from anyshard.versions.release import private


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage().untyped()  # type: ignore[no-untyped-call]


#: It stays the same when the storage is resized. A tensor with no storage raises `RuntimeError`.
storage_id: Callable[[torch.Tensor], int] = getattr(
    torch._C, "_storage_address", lambda tensor: storage_of(tensor)._cdata
)


def _read_count(address: int) -> int:
    """Up to torch 2.3, an `intrusive_ptr_target` starts with its table of methods and then its count."""
    return ctypes.c_size_t.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


#: For a `storage_id`: how many tensors and storage objects have that memory.
count_users: Callable[[int], int] = getattr(torch._C, "_storage_Use_Count", _read_count)


@functools.cache
def check_counting() -> None:
    tensor = torch.zeros(2, device="cpu")
    before, view = count_users(storage_id(tensor)), tensor[1:]
    if count_users(storage_id(view)) != before + 1:
        raise MovedNameError(f"torch {torch.__version__} does not tell how many tensors share a storage")


def count_holders(tensor: torch.Tensor) -> int:
    """Its Python object, and whatever in C++ has this very tensor."""
    return int(tensor._use_count()) if hasattr(tensor, "_use_count") else _read_count(tensor._cdata)


@functools.cache
def _place_of_resizable() -> int:
    """In a `StorageImpl` of the releases that do not tell, that flag is one of the two bytes after the size."""
    size = 1234
    tensors = torch.zeros(size, dtype=torch.uint8, device="cpu"), torch.frombuffer(bytearray(size), dtype=torch.uint8)
    resizable, fixed = (ctypes.string_at(storage_id(tensor), 72) for tensor in tensors)
    start = resizable.find(size.to_bytes(8, sys.byteorder)) + 8
    for place in (start, start + 1):
        if (resizable[place], fixed[place]) == (1, 0):
            return place
    raise MovedNameError(f"torch {torch.__version__} does not tell whether a storage can be resized")


_TELLS_RESIZABLE = hasattr(torch.UntypedStorage, "resizable")


def is_resizable(storage: Any) -> bool:
    """Not once NumPy has had it."""
    if _TELLS_RESIZABLE:
        return bool(storage.resizable())
    return ctypes.c_bool.from_address(storage._cdata + _place_of_resizable()).value


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether its memory may outlive its storage, as that of `from_numpy`, `frombuffer` and `from_dlpack` does."""
    storage = storage_of(tensor)
    if not tensor.numel() or tensor.is_meta or (hasattr(storage, "resizable") and storage.resizable()):
        return False
    # Near the start of a `StorageImpl` are the address and what its deleter gets. For torch's own memory they are one.
    if list((ctypes.c_size_t * 7).from_address(storage._cdata)).count(storage.data_ptr()) > 1:
        return False
    return tensor.device.type != "cpu" or not (tensor.is_shared() or _is_read_from_file(storage.data_ptr()))  # type: ignore[no-untyped-call]


def _is_read_from_file(address: int) -> bool:
    """Whether it lies in a mapped file that no write reaches, as the tensors of a checkpoint do."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            reach, rights, _, _, inode = line.split()[:5]
            start, stop = (int(each, 16) for each in reach.split(b"-"))
            if start <= address < stop:
                return inode != b"0" and rights != b"rw-s"
    return False


def watch_storage(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """A weak reference to the memory of `tensor`: it gives an equal tensor while any view of it lives."""
    reference = StorageWeakRef(storage_of(tensor))
    blank, layout = tensor.new_empty(0), (tensor.storage_offset(), tensor.shape, tensor.stride())

    def revive() -> torch.Tensor | None:
        storage = private(torch, "UntypedStorage._new_with_weak_ptr")(reference.cdata)
        return None if storage is None else blank.new_empty(0).set_(storage, *layout)

    return revive
