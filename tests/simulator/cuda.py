"""The parts of torch.cuda, and of tensors and storages, that a CPU build lacks."""

import collections
import ctypes
import types
import warnings

import torch

from . import context, streams
from .native import shim, synchronizer

NAME = "simulated GPU"
_MEMORY = 80 * 2**30
_resize_storage, _new_storage = torch.UntypedStorage.resize_, torch.UntypedStorage.__new__
_aten = torch.library.Library("aten", "IMPL")
_copy_streams = {}


def _allocated(device=None):
    with synchronizer() as books:
        return books.allocated


def _peak(device=None):
    with synchronizer() as books:
        return books.peak


def _reset_peak(device=None):
    with synchronizer() as books:
        books.peak = books.allocated


def _properties(device=None):
    context.initialize()
    memory = {"total_memory": _MEMORY, "memory_clock_rate": 1_000_000, "memory_bus_width": 1024}
    return types.SimpleNamespace(name=NAME, major=9, minor=0, multi_processor_count=1, **memory)


def _histogram(values, bins=100, low=0, high=0):
    """Unlike the CPU's, it takes integers."""
    with torch._C._AutoDispatchBelowAutograd():
        return torch.histc(values.double(), bins, low, high).to(values.dtype)


def _is_capturing():
    """Like the real one it initializes CUDA, which is how a step of Adam on the CPU spoils later forks."""
    return streams.current_stream().is_capturing()


def _has_context(index):
    return index in contexts()


def contexts():
    with synchronizer() as books:
        return {**dict.fromkeys(books.devices, "an allocation"), **context.CONTEXTS}


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _resize_storage(storage, size)
    shim.resize_storage(storage._cdata, size)
    return storage


def _new(cls, *args, **kwargs):
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _new_storage(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _pin(tensor, device=None):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def _is_pinned(tensor, device=None):
    return shim.is_pinned_address(tensor.untyped_storage().data_ptr())


def _scatter(tensor, devices, sizes, dim, copy_streams):
    pieces = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    copies = []
    for piece, device, stream in zip(pieces, devices, copy_streams or [None] * len(devices)):
        with torch.cuda.stream(stream):
            copies.append(piece.to(torch.device("cuda", device), non_blocking=True))
    return copies


def _copy_stream(device):
    """torch's own makes a stream of C++, which would misread our events."""
    if device.type != "cuda":
        return None
    if device not in _copy_streams:
        _copy_streams[device] = streams.Stream(device)
    return _copy_streams[device]


def _fused_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """One of the few operators with no CPU kernel."""
    gates = input_gates + hidden_gates
    enter, forget, update, leave = (gates if input_bias is None else gates + input_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * update.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell


def install():
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: context.COUNT,
        _lazy_init=context.initialize,
        is_initialized=context.is_initialized,
        _is_in_bad_fork=context.is_in_bad_fork,
        current_device=context.index_of,
        set_device=context.set_device,
        _exchange_device=context.exchange_device,
        _maybe_exchange_device=context.maybe_exchange_device,
        Stream=streams.Stream,
        ExternalStream=streams.ExternalStream,
        Event=streams.Event,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        CUDAGraph=type("CUDAGraph", (), {}),
        graph=streams.capture,
        synchronize=streams.synchronize,
        is_current_stream_capturing=_is_capturing,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_properties=_properties,
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        mem_get_info=lambda device=None: (_MEMORY - _allocated(), _MEMORY),
        max_memory_allocated=_peak,
        max_memory_reserved=_peak,
        reset_peak_memory_stats=_reset_peak,
        reset_max_memory_allocated=_reset_peak,
        memory_stats=lambda device=None: collections.defaultdict(int, {"active_bytes.all.peak": _peak(device)}),
        empty_cache=lambda: None,
        # Its kernels draw from the CPU's generator.
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    vars(torch.cuda.random).update(get_rng_state=torch.cuda.get_rng_state, set_rng_state=torch.cuda.set_rng_state)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._cuda_hasPrimaryContext = _has_context
    torch._C._scatter = _scatter
    if hasattr(shim, "refuse_storage"):
        torch._C._set_storage_access_error_msg = lambda tensor, message: shim.refuse_storage(
            ctypes.c_void_p(tensor._cdata), message.encode()
        )
    if hasattr(torch, "accelerator"):  # its streams would misread our events; dynamo wants functions of its own
        torch.accelerator.current_stream = lambda device=None: streams.current_stream(device)
        torch.accelerator.synchronize = lambda device=None: streams.synchronize(device)
        torch.nn.parallel._functions._get_stream = _copy_stream
    torch.Tensor.record_stream = streams.record_stream
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.__new__ = staticmethod(_new)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        _aten.impl("histc", _histogram, "AutogradCUDA")
        _aten.impl("_thnn_fused_lstm_cell", _fused_lstm_cell, "AutogradCUDA")
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_pin_memory", "CompositeExplicitAutograd"):
            _aten.impl("_pin_memory", _pin, "CUDA")  # old releases leave pinning to the device
            _aten.impl("is_pinned", _is_pinned, "CUDA")
