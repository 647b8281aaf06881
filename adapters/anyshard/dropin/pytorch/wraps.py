"""One call of FSDP1's or FSDP2's wrapper.

Each shards at once, so a model that is built layer by layer is never whole. An outer wrap undoes the inner ones, and
moves their values into one `ShardedModel`, of which they are then the units.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard import nested
from anyshard.config import WHOLE_MODEL_OPTIONS, ShardConfig
from anyshard.dropin.sharding import Convert, Sharding, convert_parked, refill
from anyshard.errors import ShardingError
from anyshard.plan.build import KEEPS_PRECISION, ignore, keeps_precision
from anyshard.plan.names import plain_name
from anyshard.plan.units import has_forward
from anyshard.ranks import topology
from anyshard.state import STAND_IN, find_param, parameters_of, sharded_states_in

_WRAP = "_dropin_wrap"


class TorchWrap:
    def __init__(
        self, holder: nn.Module, config: ShardConfig, options: Mapping[str, Any], ignored: Collection[torch.Tensor]
    ) -> None:
        """`config` is what the script asks for this wrap, and `options` are those of ours, which override it."""
        self.holder, self.options, self.ignored = holder, options, set(ignored)
        self.config = config = ShardConfig(**{**vars(config), **options})
        self.team = topology.find_team(config)
        self.device = topology.find_device(config, self.team, self.module)
        self.keeps_gathered, self.syncs_buffers = config.strategy == "grad_op", False
        self.is_summoned = False
        self.outer: TorchWrap | None = None
        self._sharding: Sharding | None = None
        self._inner = list(_outermost_within(holder))
        for wrap in self._inner:
            wrap.outer = self
        vars(holder)[STAND_IN] = self

    @property
    def module(self) -> nn.Module:
        """The one that becomes a unit."""
        return self.holder

    @property
    def root(self) -> TorchWrap:
        return self if self.outer is None else self.outer.root

    @property
    def is_sharded(self) -> bool:
        return self.root._sharding is not None

    def family(self) -> Iterator[TorchWrap]:
        """This one, and all within it."""
        yield self
        for wrap in self._inner:
            yield from wrap.family()

    def members(self) -> list[nn.Module]:
        """Its modules, less those of the wraps within."""
        inner = {module for wrap in self._inner for module in wrap.holder.modules()}
        return [module for module in self.holder.modules() if module not in inner]

    def parameters(self) -> list[torch.Tensor]:
        found = (each for module in self.members() for each in dict.values(module._parameters))
        return [each for each in dict.fromkeys(found) if each is not None and each not in self.ignored]

    def is_meta_on_any_rank(self, call: str) -> bool:
        is_meta = any(each.is_meta for each in parameters_of(self.holder).values() if each not in self.ignored)
        return any(topology.roll_call_of(self.team, self.config).exchange(call, is_meta))

    def prepare_inputs(self, inputs: Any) -> Any:
        casts, is_root = self.config.cast_inputs, self.outer is None
        if is_root and self.device.type != "cpu":
            inputs = nested.converted(inputs, lambda tensor: tensor.to(self.device))
        if self.config.param_dtype is not None and casts in ("all", "root" if is_root else "units"):
            inputs = nested.cast_floats(inputs, self.config.param_dtype)
        return inputs

    @contextlib.contextmanager
    def summoned(self) -> Iterator[None]:
        was, self.is_summoned = self.is_summoned, True
        try:
            yield
        finally:
            self.is_summoned = was

    # Sharding

    def sharding(self) -> Sharding:
        root = self.root
        return root._sharding or root.shard()

    def shard_if_possible(self) -> None:
        if others := self._tied_roots():
            for other in others:  # only a wrap around both can own the tied parameter, so both wait for it, whole
                refill(other._undo())
        elif not any(self.options.get(option) for option in WHOLE_MODEL_OPTIONS):
            self.shard()

    def _tied_roots(self) -> set[TorchWrap]:
        owners = {vars(sharded).get(_WRAP) for sharded in sharded_states_in(self.holder)}
        return {owner for owner in owners if owner is not None and owner.root is not self}

    def _undo(self) -> Any:
        parked = {} if self._sharding is None else self._sharding.undo()
        self._sharding = None
        return parked

    def shard(self, convert: Convert | None = None) -> Sharding:
        wraps = list(self.family())
        for other in self._tied_roots():
            parameters = parameters_of(self.module).items()
            name = next(name for name, each in parameters if (p := find_param(each)) and vars(p.owner)[_WRAP] is other)
            raise ShardingError(f"{plain_name(name)!r} is tied to another wrap's. Also wrap a module that has both.")
        config = _merged(wraps)
        for wrap in wraps:
            if wrap._sharding is not None:
                wrap._sharding.check_undoable()
        parked = {parameter: param for wrap in wraps for parameter, param in wrap._undo().items()}
        managed = {each for wrap in wraps for each in parameters_of(wrap.holder).values() if each not in wrap.ignored}
        ignore(set(parameters_of(self.holder).values()) - managed)
        ignore(managed, is_on=False)
        if convert is not None:
            convert_parked(self.module, convert)
        sharding = self._sharding = Sharding(self.module, config, parked, self.syncs_buffers)
        vars(sharding.sharded)[_WRAP] = self
        self.configure()
        if parked:
            del parked
            gc.collect()  # the inner wraps' shards are in reference cycles
        return sharding

    def configure(self) -> None:
        """Hands the model those settings of single wraps that can change later."""
        root = self.root
        if root._sharding is not None and root.options.keys().isdisjoint(("strategy", "reshard_root", "units")):
            kept = [wrap.module for wrap in root.family() if wrap.stays_gathered() and wrap.parameters()]
            root._sharding.model._keep_gathered(kept)

    def stays_gathered(self) -> bool:
        """From forward to backward."""
        return self.keeps_gathered or self.outer is None

    def convert(self, convert: Convert) -> None:
        """`to`, `cuda`, `half` and the like. A new dtype, or a move to a GPU, shards the model afresh."""
        if self.sharding().needs_new_shards(convert, may_change=self.outer is None):
            self.shard(convert)
            return
        for module in self.holder.modules():
            blank = {name: each for name, each in module._buffers.items() if each is not None and each.is_meta}
            module._buffers.update({name: convert(each) for name, each in blank.items()})


def _outermost_within(module: nn.Module) -> Iterator[TorchWrap]:
    for child in module.children():
        yield from [vars(child)[STAND_IN]] if STAND_IN in vars(child) else _outermost_within(child)


def _merged(wraps: list[TorchWrap]) -> ShardConfig:
    """`wraps` starts with the outermost."""
    root = wraps[0]
    owning = [wrap for wrap in wraps if wrap.parameters()] or [root]
    splitting = [wrap for wrap in owning if wrap.config.strategy != "none"] or owning
    casting = [wrap for wrap in owning if _casts(wrap)]
    _require_same(wraps, "their ranks", lambda wrap: wrap.team.ranks)
    _require_same(owning, "offloading", lambda wrap: wrap.config.offload)
    _require_same(splitting, "hybrid sharding", lambda wrap: (wrap.config.strategy == "hybrid", wrap.config.shard_size))
    _require_same(casting, "param_dtype", lambda wrap: wrap.config.param_dtype)
    for wrap in (wrap for wrap in owning if casting and wrap not in casting):
        for module in wrap.members():
            vars(module)[KEEPS_PRECISION] = True
    whole = {each for wrap in owning if wrap not in splitting for each in wrap.parameters()}
    units = set(filter(has_forward, (wrap.module for wrap in wraps[1:])))
    precise = (casting or owning)[0].config
    merged = {
        **vars(root.config),
        "units": (lambda module: module in units) if units else [],
        "exclude": [name for name, each in parameters_of(root.module).items() if each in whole],
        "strategy": splitting[0].config.strategy,
        "shard_size": splitting[0].config.shard_size,
        "offload": owning[0].config.offload,
        "param_dtype": precise.param_dtype,
        "buffer_dtype": precise.buffer_dtype,
        "reduce_dtype": max((wrap.config.reduce_dtype for wrap in owning), key=lambda dtype: torch.finfo(dtype).bits),
        "device": root.device,
    }
    if "min_params" in root.options:
        merged["units"] = None
    for wrap in reversed(wraps):
        merged.update(wrap.options)
    return ShardConfig(**{**merged, "cast_inputs": "none"})  # each wrap casts its own


def _casts(wrap: TorchWrap) -> bool:
    """Batch norms keep their precision anyway."""
    owners = [module for module in wrap.members() if not keeps_precision(module)]
    dtypes = {each.dtype for module in owners for each in dict.values(module._parameters) if each is not None}
    return wrap.config.param_dtype is not None and bool(dtypes - {wrap.config.param_dtype})


def _require_same(wraps: list[TorchWrap], setting: str, value_of: Any) -> None:
    for wrap in wraps[1:]:
        if value_of(wrap) != value_of(wraps[0]):
            names = {module: plain_name(name) for name, module in wrap.root.holder.named_modules()}
            first, second = (repr(names[each.holder]) if each.outer else "the model" for each in (wraps[0], wrap))
            raise ShardingError(
                f"The wraps of {first} and of {second} differ in {setting}, and all wraps of one model share that "
                "setting. Give them the same, or leave out the wrap around both."
            )
