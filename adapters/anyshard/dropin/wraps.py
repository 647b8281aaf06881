"""The tree of wraps that nested calls of fairscale's, FSDP1's or FSDP2's wrapper make.

Each call shards at once, so a model that is built layer by layer is never whole. An outer wrap undoes the inner ones,
and moves their values into one `ShardedModel`, of which they are then the units. An inner wrap on other ranks stays
*apart*: it is the root of a tree of its own, and an inner model of the outer one.
"""

from __future__ import annotations

import abc
import gc
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable, ClassVar

import torch
from torch import nn

from anyshard.checkpoint.filling import is_checkpoint
from anyshard.config import WHOLE_MODEL_OPTIONS, ShardConfig
from anyshard.dropin.sharding import Convert, Parked, Sharding, convert_parked, refill
from anyshard.errors import ShardingError
from anyshard.plan.build import KEEPS_PRECISION, keeps_precision
from anyshard.plan.ignored import FOLLOWS_FSDP, KEEPS_BUFFERS, ignore, is_ignored
from anyshard.plan.names import plain_name
from anyshard.plan.outer import outer_of
from anyshard.plan.units import SomeModules, has_forward
from anyshard.ranks import launch, topology
from anyshard.state import ShardedState, find_param, parameters_of, sharded_states_in, without_inner_models
from anyshard.versions.subclasses import is_dtensor

#: Where a `ShardedState` keeps the outermost wrap, which has made it.
_MADE_BY = "_dropin_wrap"


class Wrap(abc.ABC):
    """One call of a wrapper. A subclass says how its library nests wrappers, and which settings must agree."""

    #: The attribute under which a holder keeps its wrap. Wraps with the same key nest.
    KEY: ClassVar[str]
    #: Whether small wraps side by side may share their collectives, as default units do.
    MAY_GROUP: ClassVar[bool] = False
    #: The options that the wraps of one model cannot mix, with the script's words for each.
    SHARED_OPTIONS: ClassVar[Mapping[str, str]]

    def __init__(
        self, holder: nn.Module, config: ShardConfig, options: Mapping[str, Any], ignored: Collection[torch.Tensor] = ()
    ) -> None:
        """`holder` is what the call returns. `config` is what the script asks for, and our `options` override it."""
        self.holder = holder
        self.options = options
        self.ignored = set(ignored)
        self.config = ShardConfig(**{**vars(config), **options})
        self.team = topology.find_team(self.config, self.module)
        self.device = launch.find_device(self.config, self.team.group, self.module)
        self.syncs_buffers = True
        #: The holder's path from that of the outermost wrap, once that has sharded.
        self.name = ""
        self.outer: Wrap | None = None
        self._inner: list[Wrap] = []
        self._apart: list[Wrap] = []
        #: Whether it lies within a wrap on other ranks.
        self.is_apart = False
        #: Only the outermost wrap has one.
        self._sharding: Sharding | None = None
        self._is_building = False
        self._adopt_inner()
        vars(holder)[self.KEY] = self

    # The tree

    @property
    @abc.abstractmethod
    def module(self) -> nn.Module:
        """The one that becomes a unit."""

    @abc.abstractmethod
    def contents(self) -> Iterable[nn.Module]:
        """The modules right below the holder, in which inner wraps are sought."""

    @abc.abstractmethod
    def members(self) -> list[nn.Module]:
        """Its modules, less those of the wraps within."""

    @property
    def root(self) -> Wrap:
        return self if self.outer is None else self.outer.root

    def family(self) -> list[Wrap]:
        """This one first, and then all within it."""
        within = (wrap for inner in self._inner for wrap in inner.family())
        return [self, *dict.fromkeys(within)]

    def parameters(self) -> list[nn.Parameter]:
        """Those that no inner wrap has, in the order in which the library would have flattened them."""
        found = (each for module in self.members() for each in own_parameters(module))
        return [each for each in dict.fromkeys(found) if each not in self.ignored]

    def apart(self) -> list[Wrap]:
        """The roots of the trees that lie right within this one."""
        return list(dict.fromkeys(each for wrap in self.family() for each in wrap._apart))

    def all_within(self) -> list[Wrap]:
        """This one first, and then all within it on any ranks, in the order of the modules."""
        return list(dict.fromkeys(vars(each)[self.KEY] for each in self.holder.modules() if self.KEY in vars(each)))

    @property
    def is_outermost(self) -> bool:
        return self.outer is None and not self.is_apart

    def _has_plain_parameters(self) -> bool:
        """A `DTensor`'s mesh says which ranks hold what, so its wrap joins an outer one whatever its own ranks are."""
        return not all(outer_of(each) is not None or is_dtensor(each) for each in self.parameters())

    def _adopt_inner(self) -> None:
        self._inner, self._apart = [], []
        for wrap in self._outermost_among(self.contents()):
            wrap.is_apart = wrap.team.ranks != self.team.ranks and any(map(Wrap._has_plain_parameters, wrap.family()))
            wrap.outer = None if wrap.is_apart else self
            (self._apart if wrap.is_apart else self._inner).append(wrap)

    def _outermost_among(self, modules: Iterable[nn.Module]) -> Iterator[Wrap]:
        for module in modules:
            if self.KEY in vars(module):
                yield vars(module)[self.KEY]
            else:
                yield from self._outermost_among(module.children())

    def _update_tree(self) -> None:
        """Since this wrap was made, its modules may have changed, or another may have taken a wrap that both have."""
        self._adopt_inner()
        for wrap in self._inner:
            wrap._update_tree()

    # Sharding

    @property
    def is_sharded(self) -> bool:
        return self.root._sharding is not None

    def sharding(self) -> Sharding:
        """That of the whole tree, which shards now if it has waited."""
        root = self.root
        if root._is_building:
            raise ShardingError(
                "A module's code needs its wrapper while `init` fills it. Drop init, and load afterwards."
            )
        return root._sharding or root.shard()

    def shard_if_waiting(self) -> None:
        """Before a module saves or loads, which `init` may have it do while the tree is being sharded."""
        if not self.root._is_building:
            self.sharding()

    def shard_if_possible(self) -> None:
        """At the end of the wrapper's call."""
        try:
            if others := self._tied_roots():
                for other in others:  # only a wrap around both can own the tied parameter, so both wait for it, whole
                    refill(other._undo())
            elif not any(self.options.get(option) for option in WHOLE_MODEL_OPTIONS):
                self.shard()
        except ShardingError:
            for wrap in self._inner:  # the script does not get this wrap, and may go on with those
                wrap.outer = None
            raise

    def shard(self, convert: Convert | None = None) -> Sharding:
        """On the outermost wrap. `convert` is applied to the weights on the way."""
        self._update_tree()
        self._refuse_ties()
        for wrap in self.apart():
            if convert is None:
                wrap.sharding()
            else:
                wrap.convert(convert)
        wraps = self.family()
        names = {module: name for name, module in self.holder.named_modules()}
        for wrap in wraps:
            wrap.name = names[wrap.holder]
        options = self.merge(wraps)
        for wrap in reversed(wraps):
            options.update(wrap.options)
        config = ShardConfig(**options)
        for wrap in wraps:
            if wrap._sharding is not None:
                wrap._sharding.check_undoable()
        parked = {parameter: param for wrap in wraps for parameter, param in wrap._undo().items()}
        managed = {each for wrap in wraps for each in parameters_of(wrap.holder).values() if each not in wrap.ignored}
        theirs = {each for wrap in self.apart() for each in parameters_of(wrap.holder).values()}
        ignore(set(parameters_of(self.holder).values()) - managed)
        ignore(managed - theirs, is_on=False)
        self._is_building = True
        try:
            sharding = self._sharding = self.build(config, parked, convert)
        finally:
            self._is_building = False
        vars(sharding.sharded)[_MADE_BY] = self
        if is_checkpoint(config.init, self.module):  # sharding afresh must keep what has been trained since
            for wrap in wraps:
                if "init" in wrap.options:
                    wrap.options = {**wrap.options, "init": None}
        if parked:
            del parked
            gc.collect()  # the inner wraps' shards are in reference cycles
        return sharding

    def build(self, config: ShardConfig, parked: Parked, convert: Convert | None) -> Sharding:
        vars(self.module)[FOLLOWS_FSDP] = True
        if convert is not None:
            with without_inner_models(self.module):
                convert_parked(self.module, convert)
        return Sharding(self.module, config, parked, self.syncs_buffers)

    def convert(self, convert: Convert) -> None:
        """`to`, `cuda`, `half` and the like. A new dtype, or a move to a GPU, shards the model afresh."""
        if self.sharding().needs_new_shards(convert, may_change=self.outer is None):
            self.shard(convert)
            return
        for wrap in self.apart():
            wrap.convert(convert)
        for module in self.holder.modules():
            for name, buffer in list(module._buffers.items()):
                if buffer is not None and (buffer.is_meta or KEEPS_BUFFERS in vars(module)):
                    module._buffers[name] = convert(buffer)
            for parameter in own_parameters(module):
                if is_ignored(parameter) and not parameter.is_meta:
                    parameter.data = convert(parameter.data)

    def _undo(self) -> Parked:
        parked = {} if self._sharding is None else self._sharding.undo()
        self._sharding = None
        return parked

    def _tied_roots(self) -> dict[Wrap, ShardedState]:
        """The wraps outside this one that have sharded one of its parameters."""
        tied, within = {}, self.all_within()
        for sharded in sharded_states_in(self.holder):
            maker = maker_of(sharded)
            if maker is not None and maker.KEY == self.KEY and maker.root not in within:
                tied[maker] = sharded
        return tied

    def _refuse_ties(self) -> None:
        others = list(self._tied_roots().values())
        for name, parameter in parameters_of(self.module).items() if others else ():
            param = find_param(parameter)
            if param is not None and param.owner in others:
                raise ShardingError(
                    f"{plain_name(name)!r} is tied to a parameter of another wrap. Also wrap a module that has both."
                )

    # One config for the tree

    def decides_precision(self) -> bool:
        """Whether its precision and offloading count for the model."""
        return bool(self.parameters())

    def merge(self, wraps: Sequence[Wrap]) -> dict[str, Any]:
        """The options that the script asks for with this wrap's family. It marks the modules that are not cast."""
        owning = [wrap for wrap in wraps if wrap.parameters()] or [self]
        deciding = [wrap for wrap in owning if wrap.decides_precision()] or [self]
        splitting = [wrap for wrap in owning if wrap.config.strategy != "none"] or owning
        casting = [wrap for wrap in deciding if wrap._casts()]
        plain = [wrap for wrap in wraps if wrap is self or wrap._has_plain_parameters()]
        for option, words in self.SHARED_OPTIONS.items():
            _require_same(deciding, words, operator.attrgetter(f"config.{option}"))
        splitting_plainly = [wrap for wrap in splitting if wrap in plain] or [self]
        _require_same(
            splitting_plainly, "hybrid sharding", lambda w: (w.config.strategy == "hybrid", w.config.shard_size)
        )
        _require_same(casting, "param_dtype", operator.attrgetter("config.param_dtype"))
        precision = (casting or deciding)[0].config
        for wrap in owning:
            if casting and wrap.config.param_dtype != precision.param_dtype:
                for module in wrap.members():
                    vars(module)[KEEPS_PRECISION] = True
        whole = {each for wrap in owning if wrap not in splitting for each in wrap.parameters()}
        units = {wrap.module for wrap in wraps if wrap.module is not self.module and has_forward(wrap.module)}
        return {
            **vars(self.config),
            "units": SomeModules(units, may_group=self.MAY_GROUP) if units else [],
            "exclude": [name for name, each in parameters_of(self.module).items() if each in whole],
            "strategy": splitting_plainly[0].config.strategy,
            "shard_size": splitting_plainly[0].config.shard_size,
            "offload": deciding[0].config.offload,
            "param_dtype": precision.param_dtype,
            "buffer_dtype": precision.buffer_dtype,
            "reduce_dtype": max((wrap.config.reduce_dtype for wrap in deciding), key=lambda d: torch.finfo(d).bits),
        }

    def _casts(self) -> bool:
        """Batch norms keep their precision anyway."""
        cast = (module for module in self.members() if not keeps_precision(module))
        dtypes = {each.dtype for module in cast for each in own_parameters(module)}
        return self.config.param_dtype is not None and bool(dtypes - {self.config.param_dtype})


def maker_of(sharded: ShardedState) -> Wrap | None:
    """The outermost wrap, if one has sharded this model."""
    return vars(sharded).get(_MADE_BY)


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The user's objects, also within a call, where the module's attributes are gathered weights."""
    return [each for each in dict.values(module._parameters) if each is not None]


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


def _require_same(wraps: Sequence[Wrap], setting: str, value_of: Callable[[Wrap], object]) -> None:
    for wrap in wraps[1:]:
        if value_of(wrap) != value_of(wraps[0]):
            first, second = (repr(plain_name(each.name)) if each.name else "the model" for each in (wraps[0], wrap))
            raise ShardingError(
                f"The wraps of {first} and of {second} differ in {setting}, and all wraps of one model share that "
                "setting. Give them the same, or leave out the wrap around both."
            )
