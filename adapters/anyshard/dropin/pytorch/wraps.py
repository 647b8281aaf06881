"""What FSDP1's and FSDP2's wraps add to the tree: each casts its own inputs, and says whether it stays gathered."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from anyshard import nested
from anyshard.config import ShardConfig
from anyshard.dropin.sharding import Convert, Sharding
from anyshard.dropin.wraps import Wrap
from anyshard.ranks import topology
from anyshard.state import STAND_IN, parameters_of


class TorchWrap(Wrap):
    KEY = STAND_IN
    SHARED_OPTIONS: ClassVar[Mapping[str, str]] = {"offload": "offloading"}

    def __init__(
        self, holder: nn.Module, config: ShardConfig, options: Mapping[str, Any], ignored: Collection[torch.Tensor]
    ) -> None:
        super().__init__(holder, config, options, ignored)
        self.options = {**options, "cast_inputs": "none"}  # for the model, since `prepare_inputs` casts
        self.syncs_buffers = False
        self.keeps_gathered = self.config.strategy == "grad_op"
        self.is_summoned = False

    @property
    def module(self) -> nn.Module:
        return self.holder

    def contents(self) -> Iterable[nn.Module]:
        return self.holder.children()

    def members(self) -> list[nn.Module]:
        inner = {module for wrap in (*self._inner, *self._apart) for module in wrap.holder.modules()}
        return [module for module in self.holder.modules() if module not in inner]

    def merge(self, wraps: Sequence[Wrap]) -> dict[str, Any]:
        options = {**super().merge(wraps), "device": self.device}
        if "min_params" in self.options:
            options["units"] = None
        return options

    def shard(self, convert: Convert | None = None) -> Sharding:
        sharding = super().shard(convert)
        for wrap in (self, *self.apart()):
            if isinstance(wrap, TorchWrap):
                wrap.configure()
        return sharding

    def configure(self) -> None:
        """Hands the model those settings of single wraps that can change later."""
        if self.is_sharded and self.root.options.keys().isdisjoint(("strategy", "reshard_root", "units")):
            kept = [wrap for wrap in self.root.family() if isinstance(wrap, TorchWrap) and wrap.stays_gathered()]
            keeps_last = self.root in kept and self.root.is_outermost
            self.sharding().model._keep_gathered([wrap.module for wrap in kept if wrap.parameters()], keeps_last)

    def stays_gathered(self) -> bool:
        """From forward to backward."""
        return self.keeps_gathered or self.is_outermost

    def is_meta_on_any_rank(self, call: str) -> bool:
        is_meta = any(each.is_meta for each in parameters_of(self.holder).values() if each not in self.ignored)
        return any(topology.roll_call_of(self.team, self.config).exchange(call, is_meta))

    def prepare_inputs(self, inputs: Any) -> Any:
        is_root = self.is_outermost
        if is_root and self.device.type != "cpu":
            inputs = nested.converted(inputs, lambda tensor: tensor.to(self.device))
        return self.cast_inputs(inputs, is_root)

    def cast_inputs(self, inputs: Any, is_root: bool) -> Any:
        if self.config.param_dtype is not None and self.config.cast_inputs in ("all", "root" if is_root else "units"):
            inputs = nested.cast_floats(inputs, self.config.param_dtype)
        return inputs

    @contextlib.contextmanager
    def summoned(self) -> Iterator[None]:
        was, self.is_summoned = self.is_summoned, True
        try:
            yield
        finally:
            self.is_summoned = was
