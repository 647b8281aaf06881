"""What a checkpoint holds, whatever its format, under the plain model's names."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Callable

from anyshard.errors import ShardingError, some_of
from anyshard.formats.dtypes import dtype_named, name_of, width_of
from anyshard.formats.memory import memory_of, plain
from anyshard.formats.storage import Location
from anyshard.slicing import Slicing

if TYPE_CHECKING:
    import torch

#: Tensors are read in parts of this length, so memory does not follow their size.
PART_ELEMENTS = 1 << 22
#: In a module's state, how its weights are quantised.
PACKED_SETTINGS = "_packed_settings"


class StoredTensor(abc.ABC):
    """A tensor that is read on demand, in ranges of its flattened elements."""

    __slots__ = ("dtype_name", "shape")
    shape: tuple[int, ...]
    dtype_name: str

    @property
    def dtype(self) -> torch.dtype:
        return dtype_named(self.dtype_name)

    @property
    def width(self) -> int:
        return width_of(self.dtype_name)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.width

    @property
    def fingerprint(self) -> object:
        """If two tensors have one and it is equal, they need not be read to compare them."""
        return None

    @abc.abstractmethod
    def fill(self, target: memoryview, start: int) -> None:
        """Copy whole elements into `target`, from byte `start` of the flattened tensor on."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Those elements, as a 1-D CPU tensor that the caller owns."""
        import torch

        tensor = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        if stop > start:
            self.fill(memory_of(tensor), start * tensor.element_size())
        return tensor

    def whole(self) -> torch.Tensor:
        return self.read(0, self.numel).view(self.shape)

    def parts(self, length: int = PART_ELEMENTS) -> Iterator[bytearray]:
        for start in range(0, self.numel, length):
            part = bytearray(min(length, self.numel - start) * self.width)
            self.fill(memoryview(part), start * self.width)
            yield part


class HeldTensor(StoredTensor):
    """One of torch's, on any device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype_name, self._tensor = tuple(tensor.shape), name_of(tensor.dtype), tensor

    def memory(self) -> memoryview:
        return memory_of(plain(self._tensor))

    def fill(self, target: memoryview, start: int) -> None:
        target[:] = self.memory()[start : start + len(target)]


class SlicedTensor(StoredTensor):
    """One that is stored in slice order."""

    def __init__(self, in_slice_order: StoredTensor, slicing: Slicing) -> None:
        self.shape, self.dtype_name = in_slice_order.shape, in_slice_order.dtype_name
        self.in_slice_order, self.slicing = in_slice_order, slicing

    def fill(self, target: memoryview, start: int) -> None:
        first, last = start // self.width, (start + len(target)) // self.width
        target[:] = memory_of(self.slicing.read_in_own_order(self.in_slice_order.read, first, last))

    def parts(self, length: int = PART_ELEMENTS) -> Iterator[bytearray]:
        """Each row is read once, however long it is."""
        row = max(math.prod(self.shape[1:]), 1)
        rest = bytearray()
        for block in super().parts(math.ceil(length / row) * row):
            rest += block
            while len(rest) >= length * self.width:
                yield rest[: length * self.width]
                del rest[: length * self.width]
        if rest:
            yield rest


def as_stored(tensor: StoredTensor | torch.Tensor) -> StoredTensor:
    return tensor if isinstance(tensor, StoredTensor) else HeldTensor(tensor)


class StateDict(dict[str, Any]):
    """With what a file has beside the entries."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        #: torch's `_metadata`: by each module's path and in the model's order, the version of its keys.
        self.versions: dict[str, dict[str, Any]] = {}
        #: From a safetensors header.
        self.metadata: dict[str, str] = {}
        self.files: Sequence[Location] = []


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to all else."""
    if type(value) in (dict, StateDict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return change(value)


def in_memory(value: Any) -> Any:
    """`value` with each `StoredTensor` in it read."""
    return map_leaves(value, lambda leaf: leaf.whole() if isinstance(leaf, StoredTensor) else leaf)


@dataclasses.dataclass
class OptimizerRecord:
    #: As in `optimizer.param_groups`, with names under "params".
    groups: list[dict[str, Any]]
    #: By parameter name. State with a value per element is a `StoredTensor`; a step count and the like is not.
    state: dict[str, dict[str, Any]]
    class_path: str | None = None
    #: False if a wrapper put the names in each group in an order of its own.
    is_ordered: bool = True


@dataclasses.dataclass
class Contents:
    #: Weights and buffers. Tied names share one object.
    tensors: dict[str, StoredTensor]
    #: An optimizer that was saved alone has the key "".
    optimizers: dict[str, OptimizerRecord] = dataclasses.field(default_factory=dict)
    #: One value for all ranks, or one per rank. It may hold `StoredTensor`s.
    extras: Sequence[Any] = dataclasses.field(default_factory=lambda: [None])
    #: What modules return from `get_extra_state`, by state-dict key.
    module_state: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Frozen parameters that the save left out on purpose.
    omitted: list[str] = dataclasses.field(default_factory=list)
    format: str = "anyshard"
    #: How many ranks wrote files.
    ranks: int = 1
    files: Sequence[Location] = dataclasses.field(default_factory=list)
    #: Of our manifest, which has the checksums of all else.
    digest: str | None = None
    #: Where its config and tokenizer would be.
    folder: Location | None = None
    #: Files and folders that may belong to it, and were not read.
    left_out: list[Location] = dataclasses.field(default_factory=list)
    #: What no output may replace, though it was not read.
    protected: list[Location] = dataclasses.field(default_factory=list)
    #: As in `StateDict`.
    versions: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The versions that a live model has written into our format.
    own_versions: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    #: Whether the tensors are as the modules held them, and have not been through the modules' code for saving.
    is_raw: bool = False
    #: Whether it has optimizer state that was not asked for.
    skips_optimizer: bool = False
    #: What the user should know about how the files were read.
    notes: list[str] = dataclasses.field(default_factory=list)
    #: Why the tensors still lack their names or shapes, in a checkpoint that is only surveyed.
    weights_problem: ShardingError | None = None
    #: Why the saved optimizers are missing from `optimizers`, likewise.
    optimizer_problem: ShardingError | None = None

    @property
    def has_current_versions(self) -> bool:
        """Whether, without any versions, it counts as written by the classes that load it. Its own tool takes it so."""
        return self.format in ("anyshard", "distributed checkpoint", "Lightning")

    @property
    def has_extra(self) -> bool:
        return any(extra is not None for extra in self.extras)

    @property
    def has_optimizer(self) -> bool:
        return bool(self.optimizers or self.optimizer_problem or self.skips_optimizer)

    @property
    def all_notes(self) -> list[str]:
        names = some_of((path.name for path in self.left_out), 40)
        return self.notes + [f"Beside the files that were read, these are left out: {names}."] * bool(names)

    @property
    def optimizer_bytes(self) -> int:
        states = (state for record in self.optimizers.values() for state in record.state.values())
        return sum(value.nbytes for state in states for value in state.values() if isinstance(value, StoredTensor))

    def weight_bytes(self, copying_ties: bool = False) -> int:
        names = self.tensors if copying_ties else set(self.first_names().values())
        return sum(self.tensors[name].nbytes for name in names)

    def first_names(self) -> dict[str, str]:
        """For each name, the first of those that share its tensor."""
        first: dict[int, str] = {}
        return {name: first.setdefault(id(tensor), name) for name, tensor in self.tensors.items()}

    def ties(self) -> dict[str, str]:
        return {name: first for name, first in self.first_names().items() if name != first}
