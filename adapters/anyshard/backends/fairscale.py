"""fairscale's FullyShardedDataParallel."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch

from anyshard.backends.protocol import NATIVE, Backend, Holder, HolderSpec
from anyshard.backends.wrapping import FlatModule, WrapperHolder, can_reduce_in_place, give_gradient, replacing
from anyshard.versions import cpu, gloo, groups, packing
from anyshard.versions.release import private
from anyshard.versions.storages import storage_of

_MODULE = "fairscale.nn.data_parallel.fully_sharded_data_parallel"
_OURS = (
    *("module", "process_group", "process_group_reduce_scatter", "compute_device", "flatten_parameters"),
    *("reshard_after_forward", "disable_reshard_on_root", "move_params_to_cpu", "cpu_offload", "force_input_to_fp32"),
    *("mixed_precision", "compute_dtype", "fp32_reduce_scatter", "buffer_dtype"),
)


def _real(name: str) -> Any:
    """From the module's globals, since its attributes are our drop-ins while those are installed."""
    return vars(importlib.import_module(_MODULE))[name]


@contextlib.contextmanager
def _leaving_logging_alone() -> Iterator[None]:
    """fairscale calls `logging.debug`, which gives a bare root logger a handler. The user's lines then show twice."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


class _CastingReducer:
    """fairscale reduces in the compute dtype or in fp32. This makes it reduce in any."""

    def __init__(self, reducer: Any, dtype: torch.dtype) -> None:
        self._reducer, self._dtype = reducer, dtype
        self.flush, self.teardown = reducer.flush, reducer.teardown

    def reduce_scatter_async(self, chunks: list[torch.Tensor], **arguments: Any) -> None:
        self._reducer.reduce_scatter_async([chunk.to(self._dtype) for chunk in chunks], **arguments)


class _CpuReducer:
    """In place of fairscale's own, whose collectives gloo lacks. It has no buckets, so nothing is left to flush."""

    def reduce_scatter_async(
        self, chunks: list[torch.Tensor], group: Any, callback_fn: Callable[[torch.Tensor], None]
    ) -> None:
        reduced = torch.empty_like(chunks[0])
        gloo.reduce_scatter_list(reduced, chunks, group=group)
        callback_fn(reduced)

    def flush(self) -> None:
        pass

    def teardown(self) -> None:
        pass


class _FairscaleHolder(WrapperHolder):
    gathers_in_place = takes_wide_gradients = True

    def __init__(self, flat: torch.Tensor, spec: HolderSpec) -> None:
        super().__init__(spec, cpu.for_fairscale)
        if self._on_gpu:
            self.device_support = packing.collectives_for_fairscale()
        self.frees_lazily = groups.nccl_records_streams()
        team, stored = spec.topology.shard, flat.dtype
        module = FlatModule(flat.float())
        self._flat = module.flat
        with self.device_support, _leaving_logging_alone(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # fairscale's doing. torch says it once
            wrapper = self.wrapper = _real("FullyShardedDataParallel")(
                module,
                process_group=team.group,
                process_group_reduce_scatter=team.group,
                compute_device=spec.topology.device,
                flatten_parameters=False,
                move_params_to_cpu=spec.offload,
                # Buckets join the gradients of several wrappers, and each of ours reduces alone. Gradients leave the
                # GPU only after the replicas have averaged them.
                **{"bucket_cap_mb": 0, "move_grads_to_cpu": False, **spec.options},
            )
            # Its constructor takes only fp32 weights, but what follows works with any.
            if stored != torch.float32:
                self._flat.data = flat.chunk(team.size)[team.rank].clone()
            if spec.offload:
                self._flat.data = self._flat.data.cpu()
            wrapper.compute_dtype = spec.compute_dtype
            private(wrapper, "_lazy_init")()
        if spec.compute_dtype != stored:
            wrapper.mixed_precision, wrapper.fp32_reduce_scatter = True, spec.reduce_dtype == stored
            self._flat._fp16_shard = torch.zeros_like(self._flat, device=flat.device, dtype=spec.compute_dtype)  # type: ignore[attr-defined]
            storage_of(self._flat._fp16_shard).resize_(0)  # type: ignore[attr-defined]
        self.reduces_in_place = can_reduce_in_place(stored, spec) and spec.compute_dtype == stored
        if self.reduces_in_place:
            wrapper.set_gradient_divide_factors(team.size, 1, recursive=False)
        reducer = private(wrapper, "_reducer") if self._on_gpu else _CpuReducer()
        self._reducer = wrapper._reducer = _CastingReducer(reducer, spec.reduce_dtype)
        self._without_copies = packing.for_fairscale() if self._on_gpu else contextlib.nullcontext()
        self.shard = private(self._flat, "_fp32_shard")
        self._freer = wrapper, "_free_full_params"
        self._in_backward = private(_real("TrainingState"), "BACKWARD_PRE")

    def _use_current_stream(self) -> None:
        if self._on_gpu:
            self.wrapper._streams = dict.fromkeys(self.wrapper._streams, torch.cuda.current_stream())

    def _all_gather(self) -> torch.Tensor:
        self._use_current_stream()
        self.wrapper._rebuild_full_params()
        return self._flat.data

    def _reshard(self) -> None:
        self.wrapper._free_full_params()
        self._flat.data = self.shard

    def _sparing_memory(self) -> contextlib.AbstractContextManager[None]:
        return replacing(*self._freer, lambda params=None: setattr(self.wrapper, "has_full_params", False))

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        give_gradient(self._flat, gradients.pop())
        self._use_current_stream()
        self.wrapper.training_state = self._in_backward
        with self._on_gather_stream(), self._without_copies:
            self.wrapper._post_backward_hook(self._flat)
        self._reducer.flush()
        self._reducer.teardown()
        return vars(self._flat).pop("_saved_grad_shard")  # type: ignore[no-any-return]


class Fairscale(Backend):
    name = "fairscale"
    requirement = "fairscale>=0.4.13"
    support = dict.fromkeys(("full", "param_dtype", "offload", "process_group"), NATIVE)

    @classmethod
    def why_missing(cls) -> str | None:
        spec = importlib.util.find_spec("fairscale")
        if spec is None or spec.origin is None:  # our drop-in serves the name, but has no file
            return "fairscale is not installed: install anyshard's 'fairscale' extra, or run `pip install fairscale`"
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._check_keywords(options, _real("FullyShardedDataParallel"), _OURS)

    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        return _FairscaleHolder(flat, spec)
