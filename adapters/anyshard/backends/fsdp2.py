"""torch's fully_shard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.backends.protocol import NATIVE, Backend, Holder, HolderSpec
from anyshard.backends.wrapping import (
    FlatModule,
    SharedStreams,
    WrapperHolder,
    can_reduce_in_place,
    give_gradient,
    replacing,
    run_backward,
    take_gradient,
)
from anyshard.ranks.topology import Team
from anyshard.versions import cpu, fsdp2, packing
from anyshard.versions.release import NEWEST_KNOWN, TORCH, private

_OURS = ("module", "mesh", "reshard_after_forward", "shard_placement_fn", "mp_policy", "ignored_params", "dp_mesh_dims")


class _Fsdp2Holder(WrapperHolder):
    def __init__(self, flat: torch.Tensor, spec: HolderSpec, mesh: Any, streams: SharedStreams) -> None:
        super().__init__(spec, functools.partial(cpu.for_fsdp2, fsdp2.PACKAGE))
        api, options = fsdp2.api(), dict(spec.options)
        if spec.offload:
            options.setdefault("offload_policy", api.CPUOffloadPolicy())
        cast_to = None if spec.compute_dtype == flat.dtype else spec.compute_dtype  # or some releases copy the shard
        precision = api.MixedPrecisionPolicy(cast_to, spec.reduce_dtype, cast_forward_inputs=False)
        self.wrapper = FlatModule(flat)
        with self.device_support:
            api.fully_shard(self.wrapper, mesh=mesh, reshard_after_forward=False, mp_policy=precision, **options)
        self._whole = self._first_forward()
        #: The wrapper's own `unshard` and `reshard` only check again what that forward has set up, and call these.
        self._group = fsdp2.parameter_group(self.wrapper)
        self._unsharded = self.wrapper.flat
        self.free()
        streams.join(fsdp2.communication_context(self.wrapper))
        self._sharded = self.wrapper.flat
        self.shard = private(self._sharded, "_local_tensor").data
        self._freer = self._group, "reshard"
        self._backward_hooks = fsdp2.backward_hooks(self.wrapper)
        self.takes_wide_gradients = self._backward_hooks is not None
        if not self._on_gpu:
            self.gathers_in_place = fsdp2.gather_in_place(self.wrapper, self._whole)
            self.reduces_in_place = can_reduce_in_place(flat.dtype, spec) and TORCH <= NEWEST_KNOWN
        elif spec.offload:
            fsdp2.skip_wait_for_offload(self.wrapper)
            if self.replicas.team.size > 1 and hasattr(self.wrapper, "set_all_reduce_hook"):  # before it leaves the GPU
                self.wrapper.set_all_reduce_hook(self.replicas.average)
                self.replicas = spec.among(Team.of(None))

    def _all_gather(self) -> torch.Tensor:
        self._group.unshard()
        self._group.wait_for_unshard()
        return self._whole

    def _reshard(self) -> None:
        self._group.reshard()

    def _sparing_memory(self) -> contextlib.AbstractContextManager[None]:
        (parameter,) = private(self._group, "fsdp_params")
        return replacing(parameter, "free_unsharded_param")

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        with packing.for_fsdp2(fsdp2.PACKAGE):
            if self._backward_hooks is None:
                run_backward(self.wrapper, gradients)
            else:
                give_gradient(self._unsharded, gradients.pop())
                self._backward_hooks()
        return take_gradient(self._sharded)._local_tensor  # type: ignore[attr-defined, no-any-return]


class Fsdp2(Backend):
    name = "fsdp2"
    requirement = "torch>=2.4"
    support = dict.fromkeys(("full", "param_dtype", "reduce_dtype", "offload", "process_group", "mesh"), NATIVE)

    def __init__(self) -> None:
        self._streams = SharedStreams()
        self._mesh_of = functools.cache(fsdp2.mesh_of)

    @classmethod
    def why_missing(cls) -> str | None:
        return fsdp2.why_missing()

    @classmethod
    def is_recommended(cls) -> bool:
        return fsdp2.is_stable()

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._check_keywords(options, fsdp2.api().fully_shard, _OURS)

    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        return _Fsdp2Holder(flat, spec, self._mesh_of(spec.topology.shard.group, spec.topology.device), self._streams)
