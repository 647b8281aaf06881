"""All that one rank holds of a sharded model."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from anyshard.backends.protocol import Holder
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.front import behind_fronts
from anyshard.plan.ignored import is_owned
from anyshard.plan.layout import BucketPlan, Plan
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.topology import Topology
from anyshard.state.param import ShardedParam, find_param
from anyshard.state.scheduler import Scheduler
from anyshard.state.summon import Summoned
from anyshard.state.view import Form, View
from anyshard.tensors.shared_memory import Watch
from anyshard.tensors.synchronizer import Synchronizer

#: A drop-in sets this attribute on a root if its original is FSDP2. See `splits_in_one` and `follows_fsdp2`.
FOLLOWS_FSDP2 = "_anyshard_follows_fsdp2"
#: Where a module that stands in for one of torch's wrappers keeps its record. An outer wrap may shard such a module.
STAND_IN = "_anyshard_wrap"
_NUMBERS = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class FlatGroup:
    """A unit's parameters that share one flat parameter, which the backend holds."""

    label: str
    layout: BucketPlan
    holder: Holder
    shard: torch.Tensor
    params: list[ShardedParam]
    unit: str = ""


class Former(NamedTuple):
    """A parameter as it was before the wrap."""

    memory: Watch
    gradient: torch.Tensor | None


class ShardedState:
    def __init__(self, root: nn.Module, config: ShardConfig, plan: Plan, topology: Topology) -> None:
        self.root, self.config, self.plan, self.topology = root, config, plan, topology
        #: All ranks make their common models in one order.
        self.number = next(_NUMBERS)
        self.groups: list[FlatGroup] = []
        #: In the order of `parameters()`.
        self.params: list[ShardedParam] = []
        #: Those of packed weights. Modules do not hold them, but the `packed_weights` around them.
        self.payloads: list[ShardedParam] = []
        self.packed_weights: list[torch.Tensor] = []
        #: The parameters that this rank has for itself, as an ordered set.
        self.owned: dict[torch.Tensor, None] = {}
        #: The models within it that have ranks of their own, and the one that it is within.
        self.inner: list[ShardedState] = []
        self.outer: ShardedState | None = None
        #: Whether any rank has either. It is the same on all.
        self.has_own = False
        #: The dtypes that buffers had before `buffer_dtype` was applied, by name.
        self.buffer_dtypes: dict[str, torch.dtype] = {}
        #: As configured, until a wrapper takes that over.
        self.broadcasts_buffers = config.broadcast_buffers
        #: As in stock FSDP2, the script scales the gradients of cut weights, and post-accumulate hooks see the average.
        self.follows_fsdp2 = FOLLOWS_FSDP2 in vars(root) and not config.exposes_shards
        #: Its parameters count as split, into one part, so that gradients and derived tensors are global too.
        self.splits_in_one = self.follows_fsdp2 and topology.shard.size == 1
        #: Counts the moments at which shards may have changed.
        self.version = 0
        self.scheduler = Scheduler()
        #: The `ShardedModel`, for wrappers that are given only its module.
        self.front: Any = None
        #: None if the ranks have nothing to read from each other.
        self.synchronizer: Synchronizer | None = None
        self.summoned: Summoned | None = None
        #: Its `Parking`, and whether that has moved it off its GPU.
        self.parking: Any = None
        self.is_parked = False
        self.view = View()
        #: What the view gives in a state dict, if it has a choice.
        self.form, self.has_chosen_form = Form.WHOLE, False
        #: Until the next call, the modules show these global parameters in the dtype that they compute in.
        self.shown_cast: set[ShardedParam] = set()
        #: These get a gradient of zeros from a backward in which no rank has used them.
        self.zeros_if_unused: set[ShardedParam] = set()
        #: Each makes a tensor that a hook has kept as `.grad` show the result of the running backward.
        self.kept_gradients: list[Callable[[], None]] = []
        #: The tables in which the running call has swapped a `DTensor` for something else.
        self.swapping: list[Any] = []
        #: While it is being built: what other code may have of each parameter.
        self.former: dict[ShardedParam, Former] = {}
        #: Each is called once, before the model first runs.
        self.on_first_call: list[Callable[[], None]] = []
        #: A backward under `no_sync` has kept whole gradients.
        self.has_set_aside = False
        #: How often a module has got a cut weight.
        self.slice_uses = 0
        #: A parameter has been given a name, or has lost one.
        self.has_new_names = False
        #: Called whenever the tree of modules has changed.
        self.on_new_tree: Callable[[ShardedState], None] = lambda sharded: None
        self._modules: list[nn.Module] = []
        self._members: list[Any] = []

    def settle(self) -> None:
        """Take in whatever happened to the model since the last call."""
        self.scheduler.settle()
        self.refuse_swapped()
        self.view.settle()
        self.version += 1
        self.shown_cast.clear()
        if self.has_new_names or self._list_members() != self._members:
            self.take_stock()
        if any(weight.requires_grad for weight in self.packed_weights):
            raise ShardingError(
                "A quantised weight, or another subclass, was unfrozen after wrapping, and it cannot train. Unfreeze "
                "only plain parameters."
            )
        filled = [param for param in self.params if param.stop > param.start]
        addresses = map(torch.Tensor.data_ptr, [param.local for param in filled])
        for param, address, expected in zip(filled, addresses, map(torch.Tensor.data_ptr, [p.shard for p in filled])):
            if address != expected:
                param.assign(param.local)  # moved by `set_`, say

    def refuse_swapped(self) -> None:
        while self.swapping and not self.scheduler.is_busy:
            self.swapping.pop().refuse_swapped()

    @property
    def modules(self) -> list[nn.Module]:
        """As of the last call, less those of inner models."""
        return self._modules

    @property
    def outermost(self) -> ShardedState:
        return self if self.outer is None else self.outer.outermost

    def family(self) -> list[ShardedState]:
        """This one first, and then all within it."""
        return [self, *(each for inner in self.inner for each in inner.family())]

    def inner_prefixes(self) -> dict[ShardedState, str]:
        """Of all models within it, outer ones first: what their names start with here."""
        if not self.inner:
            return {}
        paths = {behind_fronts(module): path for path, module in self.root.named_modules()}
        return {each: f"{paths[each.root]}." for each in self.family()[1:]}

    def _list_members(self) -> list[Any]:
        """The children themselves, since a layer with an adapter takes the place of a plain one."""
        children = map(dict.values, [module._modules for module in self._modules])
        return [*map(len, [module._parameters for module in self._modules]), *map(list, children)]

    def take_stock(self) -> None:
        self.on_new_tree(self)
        self.has_new_names = False
        theirs = {module for inner in self.inner for module in inner.root.modules()}
        self._modules = [each for each in self.root.modules() if not theirs or behind_fronts(each) not in theirs]
        members = (each for module in self._modules for each in dict.values(module._parameters) if self.has_own)
        self.owned = dict.fromkeys(each for each in members if each is not None and is_owned(each))
        self._members = self._list_members()

    @contextlib.contextmanager
    def summon(self, call: str, writes_back: bool, protected: Iterable[ShardedParam] = ()) -> Iterator[Summoned]:
        """In this block the modules show whole weights. With `writes_back`, the first rank's edits are kept."""
        if self.summoned is not None:
            self.summoned.writes_back |= writes_back
            yield self.summoned
            return
        self.require_all(call)
        self.settle()
        summoned = self.summoned = Summoned(
            self.topology, [*self.params, *self.payloads], call, writes_back, set(protected)
        )
        try:
            yield summoned
            self.summoned = None
            with self.writing_shards(f"The end of {call}") if summoned.writes_back else contextlib.nullcontext():
                summoned.write_back()
        finally:
            self.summoned = None
            summoned.close()
            self.version += 1

    def writing_shards(self, call: str, needs_gradients: bool = False) -> contextlib.AbstractContextManager[object]:
        """Around code that all ranks run and that writes to the shards, which other ranks may be reading."""
        if self.synchronizer is None:
            return SIGNALS
        self.scheduler.settle()
        if not needs_gradients:
            self.scheduler.expect_writes()
            self.synchronizer.assumed_equal.wait()
        return self.synchronizer.writing_shards(call, [self.number], needs_gradients=needs_gradients)

    def require_all(self, call: str) -> None:
        """Before code that all ranks run and that reads the shards."""
        with self.writing_shards(call):
            pass

    def refuse_while_summoned(self, call: str) -> None:
        if self.summoned is not None:
            raise ShardingError(f"{call} works on the shards, not on the copies of gathered(). Leave that block first.")

    def refuse_while_parked(self) -> ShardingError:
        return ShardingError(
            f"The model was moved to the CPU, and trains only on {self.topology.device}. Call model.to(device) first."
        )

    def announce(self, call: str) -> None:
        """Before a collective that training steps make. It is free once per step, and calls the roll otherwise."""
        if self.synchronizer is None and not self.scheduler.has_new_gradients(call):
            self.topology.roll_call.barrier(call)
        self.topology.watchdog.record(f"call {call}")
        self.topology.watchdog.check()


def sharded_state_of(model: nn.Module) -> ShardedState:
    """That of a `ShardedModel`."""
    return vars(model)["_sharded"]  # type: ignore[no-any-return]


def state_of_param(param: ShardedParam) -> ShardedState:
    assert isinstance(param.owner, ShardedState)
    return param.owner


def sharded_states_among(tensors: Iterable[object]) -> list[ShardedState]:
    return list(dict.fromkeys([param.owner for param in map(find_param, tensors) if param]))  # type: ignore[misc]


def parameters_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    """Under every name that they have, with nothing gathered."""
    return {
        f"{prefix}.{name}".lstrip("."): parameter
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, parameter in dict.items(module._parameters)
        if parameter is not None
    }


def parameters_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """By name, with nothing gathered. A tied one has its first name."""
    first: dict[torch.Tensor, str] = {}
    for prefix, module in model.named_modules():
        for name, parameter in dict.items(module._parameters):
            if parameter is not None:
                first.setdefault(parameter, f"{prefix}.{name}".lstrip("."))
    return {name: parameter for parameter, name in first.items()}


def sharded_states_in(model: object) -> list[ShardedState]:
    """There are several where a code base wraps each child by itself."""
    return sharded_states_among(parameters_of(model).values()) if isinstance(model, nn.Module) else []


def shard_what_waits(model: nn.Module) -> None:
    """`fully_shard` leaves a module on the meta device as it is, until something needs its memory."""
    for module in model.modules():
        if STAND_IN in vars(module):
            vars(module)[STAND_IN].sharding()


@contextlib.contextmanager
def in_form(states: Iterable[ShardedState], form: Form) -> Iterator[None]:
    """The outermost block decides."""
    undecided = [each for sharded in states for each in sharded.family() if not each.has_chosen_form]
    for sharded in undecided:
        sharded.form, sharded.has_chosen_form = form, True
    try:
        yield
    finally:
        for sharded in undecided:
            sharded.form, sharded.has_chosen_form = Form.WHOLE, False
