"""fairscale's FullyShardedDataParallel."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any, Callable

import torch

from anyshard.backends.carrier import Carrier, SharedStreams, WrapperHolder
from anyshard.backends.protocol import NATIVE, Backend, Holder, HolderSpec
from anyshard.versions import cpu
from anyshard.versions.autograd import storage_of
from anyshard.versions.release import private

_MODULE = "fairscale.nn.data_parallel.fully_sharded_data_parallel"
_OURS = (
    *("module", "process_group", "process_group_reduce_scatter", "compute_device", "flatten_parameters"),
    *("reshard_after_forward", "disable_reshard_on_root", "move_params_to_cpu", "cpu_offload", "force_input_to_fp32"),
    *("mixed_precision", "compute_dtype", "fp32_reduce_scatter", "buffer_dtype"),
)


def _wrapper_class() -> Any:
    return private(_MODULE, "FullyShardedDataParallel")


class _CastingReducer:
    """fairscale reduces in the compute dtype or in fp32. This makes it reduce in any."""

    def __init__(self, reducer: Any, dtype: torch.dtype) -> None:
        self._reducer, self._dtype = reducer, dtype
        self.flush, self.teardown = reducer.flush, reducer.teardown

    def reduce_scatter_async(self, chunks: list[torch.Tensor], group: Any, callback_fn: Callable[..., None]) -> None:
        dtype = chunks[0].dtype
        cast = [chunk.to(self._dtype) for chunk in chunks]
        self._reducer.reduce_scatter_async(cast, group=group, callback_fn=lambda mean: callback_fn(mean.to(dtype)))


class _FairscaleHolder(WrapperHolder):
    frees_lazily = gathers_in_place = True

    def __init__(self, flat: torch.Tensor, spec: HolderSpec, streams: SharedStreams) -> None:
        super().__init__(spec, cpu.for_fairscale)
        team, stored = spec.topology.shard, flat.dtype
        carrier = Carrier(flat.float())
        self._flat = carrier.flat
        with self.device_support:
            wrapper = self.wrapper = _wrapper_class()(
                carrier,
                process_group=team.group,
                process_group_reduce_scatter=team.group,
                compute_device=spec.topology.device,
                flatten_parameters=False,
                move_params_to_cpu=spec.offload,
                # Buckets join the gradients of several wrappers, and each of ours reduces alone.
                **{"bucket_cap_mb": 0, **spec.options},
            )
            # Its constructor takes only fp32 weights, but what follows works with any.
            if stored != torch.float32:
                self._flat.data = flat.chunk(team.size)[team.rank].clone()
            if spec.offload:
                self._flat.data = self._flat.data.cpu()
            wrapper.compute_dtype = spec.compute_dtype
            private(wrapper, "_lazy_init")()
        streams.join(wrapper)
        if spec.compute_dtype != stored:
            wrapper.mixed_precision, wrapper.fp32_reduce_scatter = True, spec.reduce_dtype == stored
            self._flat._fp16_shard = torch.zeros_like(self._flat, device=flat.device, dtype=spec.compute_dtype)  # type: ignore[attr-defined]
            storage_of(self._flat._fp16_shard).resize_(0)  # type: ignore[attr-defined]
        if spec.reduce_dtype != (stored if wrapper.fp32_reduce_scatter else spec.compute_dtype):
            wrapper._reducer = _CastingReducer(private(wrapper, "_reducer"), spec.reduce_dtype)
        self.shard = private(self._flat, "_fp32_shard")
        self._in_backward = private(_MODULE, "TrainingState.BACKWARD_PRE")

    def gather(self) -> torch.Tensor:
        with self.device_support:
            self.wrapper._wait_for_previous_optim_step()
            self.wrapper._rebuild_full_params()
        return self._flat.data

    def free(self) -> None:
        with self.device_support:
            self.wrapper._free_full_params()
        self._flat.data = self.shard

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        self._flat.grad, self.wrapper.training_state = gradients.pop(), self._in_backward
        self.wrapper._post_backward_hook(self._flat)
        self.wrapper._wait_for_post_backward()
        return self._take_gradient(self._flat)


class Fairscale(Backend):
    name = "fairscale"
    requirement = "fairscale>=0.4.13"
    support = dict.fromkeys(("full", "param_dtype", "offload", "process_group"), NATIVE)

    def __init__(self) -> None:
        self._streams = SharedStreams()

    @classmethod
    def why_missing(cls) -> str | None:
        spec = importlib.util.find_spec("fairscale")
        if spec is None or spec.origin is None:  # our drop-in serves the name, but has no file
            return "fairscale is not installed: install anyshard's 'fairscale' extra, or run `pip install fairscale`"
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._check_keywords(options, _wrapper_class(), _OURS)

    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        return _FairscaleHolder(flat, spec, self._streams)
