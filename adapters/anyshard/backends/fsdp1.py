"""torch's FullyShardedDataParallel."""

from __future__ import annotations

import contextlib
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
from anyshard.versions import cpu, fsdp1, groups
from anyshard.versions.release import private

_PACKAGE = "torch.distributed.fsdp"
_OURS = (
    *("module", "process_group", "device_mesh", "device_id", "sharding_strategy", "mixed_precision", "cpu_offload"),
    *("auto_wrap_policy", "ignored_modules", "ignored_states", "ignored_parameters", "param_init_fn"),
    *("use_orig_params", "backward_prefetch", "limit_all_gathers"),
)


class _Fsdp1Holder(WrapperHolder):
    gathers_in_place = True

    def __init__(self, flat: torch.Tensor, spec: HolderSpec, streams: SharedStreams) -> None:
        super().__init__(spec, cpu.for_fsdp1)
        precision = None
        if not flat.dtype == spec.compute_dtype == spec.reduce_dtype:
            cast_to = None if spec.compute_dtype == flat.dtype else spec.compute_dtype
            precision = private(_PACKAGE, "MixedPrecision")(param_dtype=cast_to, reduce_dtype=spec.reduce_dtype)
        with self.device_support:
            self.wrapper = private(_PACKAGE, "FullyShardedDataParallel")(
                FlatModule(flat),
                process_group=spec.topology.shard.group,
                device_id=spec.topology.device,
                mixed_precision=precision,
                cpu_offload=private(_PACKAGE, "CPUOffload")(offload_params=spec.offload),
                backward_prefetch=None,
                limit_all_gathers=False,
                **spec.options,
            )
        fsdp1.skip_order_check(self.wrapper)
        self._handle = fsdp1.handle_of(self.wrapper)
        self._freer = self._handle, "_free_unsharded_flat_param"
        fsdp1.untie_at_end_of(self, self.wrapper)
        self._first_forward()
        self.free()
        streams.join(self.wrapper)
        self.shard = self._handle.flat_param.data
        self._post_backward = fsdp1.post_backward_hook(self.wrapper)
        self.takes_wide_gradients = self._post_backward is not None
        self.frees_lazily = self._post_backward is None or groups.nccl_records_streams()
        self.reduces_in_place = can_reduce_in_place(flat.dtype, spec) and fsdp1.try_dividing_first(self.wrapper)

    def _all_gather(self) -> torch.Tensor:
        if not self.keeps_memory:
            return self._unshard()
        # FSDP1 takes a storage that has its size for one that has its values.
        with replacing(self._handle, "needs_unshard", lambda: True), replacing(self._handle, "_check_storage_freed"):
            return self._unshard()

    def _unshard(self) -> torch.Tensor:
        self._handle.pre_unshard()
        self._handle.unshard()
        self._handle.post_unshard()
        return self._handle.flat_param.data  # type: ignore[no-any-return]

    def _reshard(self) -> None:
        self._handle.reshard(True)
        self._handle.post_reshard()

    def _sparing_memory(self) -> contextlib.AbstractContextManager[None]:
        return replacing(*self._freer)

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        flat = self._handle.flat_param
        if self._post_backward is None:
            # The flat module sees a view of the flat parameter, whose backward would copy the gradient.
            run_backward(self.wrapper, gradients, flat)
            # An offloaded gradient arrives in one buffer that the next reduction overwrites.
            return take_gradient(flat).clone() if self.spec.offload else take_gradient(flat)
        give_gradient(flat, gradients.pop())
        if self._on_gpu:
            self.wrapper._post_backward_stream = torch.cuda.current_stream()
        with self._on_gather_stream():
            return self._post_backward()


class Fsdp1(Backend):
    name = "fsdp1"
    support = dict.fromkeys(("full", "param_dtype", "reduce_dtype", "offload", "process_group"), NATIVE)

    def __init__(self) -> None:
        self._streams = SharedStreams()

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._check_keywords(options, private(_PACKAGE, "FullyShardedDataParallel"), _OURS)

    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        return _Fsdp1Holder(flat, spec, self._streams)
