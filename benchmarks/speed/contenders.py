"""Each way to train, set up as its own documentation recommends. Each runs in processes of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import types
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn

import anyshard
from benchmarks.speed.bare import Bare

RATE, MAX_NORM = 1e-4, 1.0

#: The model, its optimizer, and the function that clips its gradients.
Setup = tuple[nn.Module, torch.optim.Optimizer, Callable[[float], Any]]


def _with_adamw(model: nn.Module, fused: bool, clip: Callable[[float], Any] | None = None) -> Setup:
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=RATE, fused=fused or None)
    return model, optimizer, clip or functools.partial(nn.utils.clip_grad_norm_, parameters)


def _fully_shard(module: nn.Module, block: type, mesh: Any, shard: Any = None) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    for unit in [*(each for each in module.modules() if isinstance(each, block)), module]:
        (shard or fully_shard)(unit, mesh=mesh)
    return module


def fsdp2(module: nn.Module, block: type, device: torch.device, fused: bool, shard: Any = None) -> Setup:
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    return _with_adamw(_fully_shard(module, block, mesh, shard), fused)


def drop_in(module: nn.Module, block: type, device: torch.device) -> Setup:
    """The same script, as `anyshard run` makes it."""
    from anyshard.dropin.fsdp2 import fully_shard

    return fsdp2(module, block, device, fused=True, shard=fully_shard)


def unedited(module: nn.Module, block: type, device: torch.device) -> Setup:
    """With torch's own optimizer and clipping."""
    return _with_adamw(anyshard.shard(module), fused=True)


def fabric(module: nn.Module, block: type, device: torch.device) -> Setup:
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    ranks = dist.get_world_size()
    os.environ.update(LOCAL_RANK=str(dist.get_rank()))  # tells it that the ranks run already
    strategy = ModelParallelStrategy(lambda each, mesh: _fully_shard(each, block, mesh["data_parallel"]), ranks, 1)
    launcher = Fabric(accelerator=device.type, devices=ranks, strategy=strategy)
    launcher.launch()
    model, optimizer, clip = _with_adamw(launcher.setup_module(module), fused=True)
    return model, launcher.setup_optimizers(optimizer), clip


def fsdp1(module: nn.Module, block: type, device: torch.device, fused: bool, cls: Any = None) -> Setup:
    """Flat parameters are its fastest. Beside an ordinary optimizer it keeps the original ones, as anyshard does."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = (cls or FullyShardedDataParallel)(
        module, auto_wrap_policy=ModuleWrapPolicy({block}), device_id=device, use_orig_params=not fused
    )
    return _with_adamw(model, fused, model.clip_grad_norm_)


def fsdp1_drop_in(module: nn.Module, block: type, device: torch.device) -> Setup:
    from anyshard.dropin.fsdp1 import FullyShardedDataParallel

    return fsdp1(module, block, device, fused=True, cls=FullyShardedDataParallel)


def fairscale(module: nn.Module, block: type, device: torch.device, fused: bool) -> Setup:
    from fairscale.nn.data_parallel import FullyShardedDataParallel

    options: dict[str, Any] = {"compute_device": device, "flatten_parameters": fused}
    if device.type == "cpu":
        _let_fairscale_run_on_cpu()
        # Its buckets pass gloo a shape that gloo rejects.
        options.update(bucket_cap_mb=0, process_group_reduce_scatter=dist.group.WORLD)
    return _wrap_each(functools.partial(FullyShardedDataParallel, **options), module, block, fused)


def fairscale_drop_in(module: nn.Module, block: type, device: torch.device) -> Setup:
    from anyshard.dropin.fairscale import FullyShardedDataParallel

    return _wrap_each(functools.partial(FullyShardedDataParallel, compute_device=device), module, block, fused=True)


def _wrap_each(wrap: Callable[[nn.Module], Any], module: nn.Module, block: type, fused: bool) -> Setup:
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, block):
                setattr(parent, name, wrap(child))
    model = wrap(module)
    return _with_adamw(model, fused, model.clip_grad_norm_)


@functools.cache
def _let_fairscale_run_on_cpu() -> None:
    """It gets anyshard's idle streams, and keeps gloo's own collectives."""
    from fairscale.internal import reduce_scatter_bucketer
    from fairscale.nn.data_parallel import fully_sharded_data_parallel

    from anyshard.versions import cpu

    contextlib.ExitStack().enter_context(cpu.for_stock_fairscale())
    fully_sharded_data_parallel.dist = reduce_scatter_bucketer.dist = dist
    torch.Tensor.cuda = lambda tensor: tensor


def ddp(module: nn.Module, block: type, device: torch.device) -> Setup:
    model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    return _with_adamw(model, fused=True)


def ddp_drop_in(module: nn.Module, block: type, device: torch.device) -> Setup:
    from anyshard.dropin import ddp as drop_in

    drop_in.install()
    try:
        return ddp(module, block, device)
    finally:
        drop_in.uninstall()


def alone(module: nn.Module, block: type, device: torch.device) -> Setup:
    return _with_adamw(module, fused=True)


def bare(module: nn.Module, block: type, device: torch.device) -> Setup:
    model = Bare(module)
    return _with_adamw(model, fused=True, clip=model.clip)


def deepspeed_zero3(module: nn.Module, block: type, device: torch.device) -> Setup:
    ranks, rank = str(dist.get_world_size()), str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR=device.type, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that it talks over gloo, as the others do
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": MAX_NORM, "zero_optimization": {"stage": 3}}
    # Its default buckets take 2 GB each.
    config["zero_optimization"]["reduce_bucket_size"] = min(
        sum(each.numel() for each in module.parameters()), 50_000_000
    )
    engine, *_ = deepspeed.initialize(model=module, optimizer=_with_adamw(module, fused=True)[1], config=config)
    return engine, types.SimpleNamespace(backward=engine.backward, step=engine.step, zero_grad=tuple), float


def ours(module: nn.Module, block: type, device: torch.device, is_ordinary: bool = False, **options: Any) -> Setup:
    model = anyshard.ShardedModel(module, **options)
    if is_ordinary:
        return _with_adamw(model, fused=False)
    return model, model.optimizer(torch.optim.AdamW, lr=RATE), model.clip_grad_norm_


def ours_on_gloos_collectives(module: nn.Module, block: type, device: torch.device) -> Setup:
    """Without the direct sends and the gathers in place, which only CPU ranks get."""
    from anyshard.versions import cpu, fsdp2

    cpu._DIST, fsdp2.gather_in_place = dist, lambda *args: False
    return ours(module, block, device, backend="fsdp2")


def with_muon(set_up: Callable[..., Setup], *arguments: Any) -> Setup:
    """For the matrices. The rest stays as it is."""
    model, _, clip = set_up(*arguments)
    optimizer = torch.optim.Muon([each for each in model.parameters() if each.dim() == 2], lr=RATE)
    return model, types.SimpleNamespace(step=optimizer.step, zero_grad=model.zero_grad), clip


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    family: str
    set_up: Callable[[nn.Module, type, torch.device], Setup]
    #: The hand-written run that it must match.
    rival: str | None = None
    #: Whether its losses must be those of the baseline, and not only of its rival.
    follows_baseline: bool = True


def _family(backend: str, by_hand: Callable[..., Setup]) -> list[Contender]:
    mine = functools.partial(ours, backend=backend)
    return [
        Contender(backend, backend, functools.partial(by_hand, fused=False)),
        Contender(f"{backend}-fused", backend, functools.partial(by_hand, fused=True)),
        Contender(f"anyshard-{backend}", backend, mine, rival=f"{backend}-fused"),
    ]


BASELINE = "fsdp2"
_ON_FSDP2 = functools.partial(ours, backend="fsdp2")
CONTENDERS = {
    contender.name: contender
    for contender in (
        *_family("fsdp2", fsdp2),
        Contender("anyshard-unedited", "fsdp2", unedited, rival="fsdp2-fused"),
        Contender("anyshard-drop-in", "fsdp2", drop_in, rival="fsdp2-fused"),
        Contender("anyshard-as-fsdp1", "drop-ins", fsdp1_drop_in, rival="fsdp2-fused"),
        Contender("anyshard-as-fairscale", "drop-ins", fairscale_drop_in, rival="fsdp2-fused"),
        Contender("anyshard-as-ddp", "drop-ins", ddp_drop_in, rival="fsdp2-fused"),
        Contender("anyshard-gloo", "fsdp2", ours_on_gloos_collectives, rival="fsdp2-fused"),
        Contender("bare", "fsdp2", bare),
        Contender("ddp-fused", "fsdp2", ddp),
        Contender("anyshard-budget", "fsdp2", functools.partial(_ON_FSDP2, memory_budget="1TiB"), rival="ddp-fused"),
        Contender("anyshard-ordinary", "others", functools.partial(_ON_FSDP2, is_ordinary=True), rival=BASELINE),
        Contender("anyshard-local", "others", functools.partial(_ON_FSDP2, parameters="local"), rival=BASELINE),
        Contender("fabric-fsdp2-fused", "others", fabric),
        Contender("deepspeed-zero3", "others", deepspeed_zero3),
        Contender("no-communication", "others", alone, follows_baseline=False),
        *_family("fsdp1", fsdp1),
        *_family("fairscale", fairscale),
        Contender(
            "fsdp2-muon", "muon", functools.partial(with_muon, functools.partial(fsdp2, fused=False)), None, False
        ),
        Contender("anyshard-muon", "muon", functools.partial(with_muon, _ON_FSDP2), "fsdp2-muon", False),
    )
}
