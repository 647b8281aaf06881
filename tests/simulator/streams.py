"""torch.cuda's streams and events. Waiting merges clocks, and never takes time."""

import contextlib

import torch

from .context import index_of, initialize, set_device
from .native import shim, synchronizer
from .places import place

_EventBase = _StreamBase = object
if "2.2" <= torch.__version__ < "2.6":  # dynamo insists on these
    from torch._streambase import _EventBase, _StreamBase

_capturing = set()


class Event(_EventBase):
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock = {}

    def record(self, stream=None):
        with synchronizer() as books:
            self.clock = books.now((stream or current_stream()).stream_id)

    def wait(self, stream=None):
        with synchronizer() as books:
            books.stream_waits((stream or current_stream()).stream_id, self.clock)

    def synchronize(self):
        with synchronizer() as books:
            books.host_waits(self.clock, "Event.synchronize")

    def query(self):
        """The device is as slow as it may be: nothing has finished until the host has waited for it."""
        with synchronizer() as books:
            return books.host_has_seen(self.clock)


class Stream(_StreamBase):
    def __init__(self, device=None, priority=0, stream_id=None):
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.stream_id = shim.deal_stream(priority) if stream_id is None else stream_id
        if stream_id is None:
            with synchronizer() as books:
                books.stream_names[self.stream_id] = f"stream {self.stream_id} of {place().split('<')[0]}"

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        stream.record_event().wait(self)

    def synchronize(self):
        with synchronizer() as books:
            books.host_waits(books.now(self.stream_id), "Stream.synchronize")

    def query(self):
        return self.record_event().query()

    def is_capturing(self):
        return self in _capturing

    def __enter__(self):
        self._entered = torch.cuda.stream(self)
        self._entered.__enter__()
        return self

    def __exit__(self, *error):
        self._entered.__exit__(*error)

    def __eq__(self, other):
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self):
        return self.stream_id


class ExternalStream(Stream):
    def __init__(self, stream_ptr, device=None):
        super().__init__(device, stream_id=stream_ptr)


def current_stream(device=None):
    return Stream(device, stream_id=shim.get_stream(index_of(device)))


def default_stream(device=None):
    return Stream(device, stream_id=0)


def set_stream(stream):
    """It switches the device too, so a thread that has set none goes back to GPU 0 after `with torch.cuda.stream`."""
    if index_of() != stream.device_index:
        set_device(stream.device_index)
    shim.set_stream(stream.device_index, stream.stream_id)


@contextlib.contextmanager
def capture(graph, pool=None, stream=None):
    """Only that a capture is under way. Kernels run as ever, and the graph cannot be replayed."""
    stream = stream or Stream()
    synchronize()
    _capturing.add(stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        _capturing.remove(stream)


def synchronize(device=None):
    initialize()
    with synchronizer() as books:
        books.host_waits(books.everything(), "synchronize")


def record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")
    with synchronizer() as books:
        books.record_stream(tensor.untyped_storage().data_ptr(), stream.stream_id)
