"""torch's DistributedDataParallel: nothing is sharded."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from anyshard.backends.protocol import NATIVE, Backend, Holder, HolderSpec, Level, Support
from anyshard.backends.whole import WholeHolder
from anyshard.backends.wrapping import FlatModule, run_backward
from anyshard.ranks.topology import Team
from anyshard.versions.groups import needs_wider_reduction

_OURS = (
    *("module", "process_group", "device_mesh", "device_ids", "output_device", "mixed_precision", "static_graph"),
    *("find_unused_parameters", "gradient_as_bucket_view", "delay_all_reduce_named_params"),
    "param_to_hook_all_reduce",
)
_NOTHING_TO_GATHER = Support(Level.IGNORED, "ddp gathers nothing")


def _reduce_in_other_dtype(spec: HolderSpec, bucket: Any) -> Any:
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer().copy_(spec.among(spec.topology.holders).average(bucket.buffer())))
    return done


# DistributedDataParallel inspects a hook's annotations, and rejects them in the form of strings.
_reduce_in_other_dtype.__annotations__.clear()


class _DdpHolder(WholeHolder):
    takes_wide_gradients = False

    def __init__(self, flat: torch.Tensor, spec: HolderSpec) -> None:
        super().__init__(flat, spec)
        self.reduces_in_place = False  # DDP copies out of its bucket
        self.replicas = spec.among(Team.of(None))  # DDP averages

    @functools.cached_property
    def _wrapper(self) -> DistributedDataParallel:
        """Made on first use, so that frozen weights get no gradient bucket."""
        spec = self.spec
        wide = needs_wider_reduction(self.shard.dtype, self.shard.device)
        # Its constructor broadcasts, which would bump the version of weights that autograd has saved.
        module = FlatModule(self.shard.float() if wide else self.shard.data)
        with torch.enable_grad():
            wrapper = DistributedDataParallel(module, process_group=spec.topology.holders.group, **spec.options)
        if spec.reduce_dtype != module.flat.dtype:
            wrapper.register_comm_hook(spec, _reduce_in_other_dtype)
        return wrapper

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        self.free()
        run_backward(self._wrapper, gradients)
        flat = self._wrapper.module.flat
        gradient, flat.grad = flat.grad, None
        return gradient.to(self.shard)  # type: ignore[no-any-return]


class Ddp(Backend):
    name = "ddp"
    shards = False
    support = {  # noqa: RUF012
        **dict.fromkeys(("none", "process_group"), NATIVE),
        **dict.fromkeys(("prefetch", "limit_all_gathers", "reshard_root", "memory_budget"), _NOTHING_TO_GATHER),
        **dict.fromkeys(("full", "grad_op"), Support(Level.IGNORED, "ddp keeps the whole model on every rank")),
        "hybrid": Support(Level.REFUSED, "ddp shards nothing"),
        "offload": Support(Level.REFUSED, "ddp keeps weights and gradients on the device"),
    }

    def check_options(self, options: Mapping[str, Any]) -> None:
        self._check_keywords(options, DistributedDataParallel, _OURS)

    def hold(self, flat: torch.Tensor, spec: HolderSpec) -> Holder:
        return _DdpHolder(flat, spec)
