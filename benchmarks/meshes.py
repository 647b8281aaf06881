"""A step with experts or tensor parallelism, beside hand-written FSDP2: `python -m benchmarks.meshes`.

All contenders run in the same 4 CPU ranks, on a mesh of 2 by 2, and take turns step by step.
"""

from __future__ import annotations

import argparse
import collections
import random
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard
from anyshard.dropin import fsdp2
from benchmarks.scale import join, run

_EXPERTS, _TOKENS, _RANKS = 4, 64, 4
_KINDS = ("experts", "tensor", "tensor-mlp")  # the last leaves the attention whole
_STOCK = "FSDP2 by hand"


class _Experts(nn.Module):
    """Each gets an equal share of every rank's tokens."""

    def __init__(self, width: int, mesh: Any) -> None:
        super().__init__()
        self.group = mesh.get_group()
        for name, shape in ("up", (width, 2 * width)), ("down", (2 * width, width)):
            weight = torch.randn(_EXPERTS, *shape) / shape[0] ** 0.5
            self.register_parameter(name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        arrived = all_to_all_single_autograd(x, None, None, self.group).view(2, _EXPERTS // 2, -1, x.shape[-1])
        result = (arrived @ self.up.to_local()).relu() @ self.down.to_local()
        return all_to_all_single_autograd(result.view(x.shape), None, None, self.group)


class _Attention(nn.Module):
    """With heads of 16, of which a rank may have only some."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor, *_: torch.Tensor, need_weights: bool) -> tuple[torch.Tensor]:
        heads = (each(x).unflatten(-1, (-1, 16)).transpose(0, 1) for each in (self.query, self.key, self.value))
        return (self.out(nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)),)


class _Block(nn.Module):
    def __init__(self, kind: str, width: int, mesh: Any) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention: nn.Module = _Attention(width) if kind == "tensor" else nn.MultiheadAttention(width, 4)
        if kind == "tensor":
            columns = {name: ColwiseParallel() for name in ("query", "key", "value")}
            parallelize_module(self.attention, mesh, {**columns, "out": RowwiseParallel()})
        if kind == "experts":
            self.mlp: nn.Module = _Experts(width, mesh)
        else:
            self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))
            parallelize_module(self.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first_norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.mlp(self.second_norm(x))


def _by_hand(shard: Any, module: nn.Sequential, data: Any, mesh: Any) -> tuple[Any, Any, Any]:
    """torch's clipping and fused kernel take one mesh at a time."""
    for block in module:
        if isinstance(block.mlp, _Experts):
            shard(block.mlp, mesh=mesh["dp"])
            block.mlp.set_gradient_divide_factor(_RANKS)
            block.mlp.set_force_sum_reduction_for_comms(True)
        shard(block, mesh=data)
    shard(module, mesh=data)
    by_mesh = collections.defaultdict(list)
    for parameter in module.parameters():
        by_mesh[parameter.device_mesh].append(parameter)

    def clip() -> None:
        norms = [nn.utils.get_total_norm([each.grad for each in group]).full_tensor() for group in by_mesh.values()]
        for group in by_mesh.values():
            nn.utils.clip_grads_with_norm_(group, 1.0, torch.stack(norms).norm())

    return module, torch.optim.AdamW([{"params": group} for group in by_mesh.values()], 1e-4, fused=True), clip


def _ours(module: nn.Module, data: Any) -> tuple[Any, Any, Any]:
    model = anyshard.ShardedModel(module, mesh=data)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return model, optimizer, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def time_rank(case: tuple[str, int, int, int], rank: int, ranks: int, folder: str, results: Any) -> None:
    kind, width, depth, steps = case
    join(rank, ranks, folder)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "shared"))
    data = init_device_mesh("cpu", (ranks,)) if kind == "experts" else mesh["dp"]

    def build() -> nn.Sequential:
        torch.manual_seed(0)
        return nn.Sequential(*(_Block(kind, width, mesh["shared"]) for _ in range(depth)))

    contenders = {
        _STOCK: _by_hand(fully_shard, build(), data, mesh),
        "ShardedModel": _ours(build(), data),
        "The drop-in": _by_hand(fsdp2.fully_shard, build(), data, mesh),
    }
    x = torch.randn(_TOKENS, width, generator=torch.Generator().manual_seed(data.get_local_rank()))
    seconds, losses = collections.defaultdict(list), {}
    for step in range(-2, steps):
        for name in random.Random(step).sample(list(contenders), len(contenders)):
            model, optimizer, clip = contenders[name]
            dist.barrier()
            start, loss = time.perf_counter(), model(x).square().mean()
            loss.backward()
            clip()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            seconds[name] += [time.perf_counter() - start] * (step >= 0)
            losses[name] = loss.item()
    assert max(losses.values()) < 1.001 * min(losses.values()), losses
    results.put(dict(seconds))
    time.sleep(600)  # the others may still need its connections


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=_KINDS)
    arguments = parser.parse_args()
    steps = arguments.steps
    for kind in arguments.kinds:
        for width, depth in (64, 12), (256, 6):
            seconds = run(time_rank, [((kind, width, depth, steps), rank, _RANKS) for rank in range(_RANKS)])[0]
            stock = seconds.pop(_STOCK)
            print(f"{kind}, {depth} layers of width {width}: {_STOCK} takes {1000 * statistics.median(stock):.0f} ms")
            for name, times in sorted(seconds.items()):
                low, median, high = statistics.quantiles([ours / theirs for ours, theirs in zip(times, stock)])
                print(f"  {name}: {median:.2f} of that ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
