"""What a step costs on the simulated GPU, beside hand-written FSDP2 in the same run. `-s` prints the counts."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
from anyshard import ShardedModel
from anyshard.versions import fsdp2
from parity import SHARDING_BACKENDS, TORCH
from ranks import device, run_on_ranks

pytestmark = pytest.mark.simulated

WIDTH, DEPTH = 64, 8
UNIT_BYTES = 4 * (8 * WIDTH * WIDTH + 5 * WIDTH)
# Passes over memory that compute nothing of the model's.
COPIES = ("copy_", "H2D", "D2H", "cat", "_chunk_cat", "split_with_sizes_copy", "zero_", "div_")
BF16, HYBRID, OFFLOAD = {"param_dtype": torch.bfloat16}, {"strategy": "hybrid", "shard_size": 2}, {"offload": True}


@dataclasses.dataclass(frozen=True)
class Case:
    options: dict = dataclasses.field(default_factory=dict)
    trains: bool = True
    depth: int = DEPTH
    has_head: bool = False


CASES = {
    "training": Case(),
    "deep": Case(depth=32),
    "head": Case(has_head=True),
    "evaluation": Case(trains=False),
    "bf16": Case(BF16),
    "hybrid": Case(HYBRID),
    "offload": Case(OFFLOAD),
    "unused": Case({"find_unused_parameters": True}),
    "hybrid-offload": Case({**HYBRID, **OFFLOAD}),
    "offload-evaluation": Case(OFFLOAD, trains=False),
}


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def by_hand(model, options):
    api, meshes = fsdp2.api(), dist.device_mesh
    if "shard_size" in options:
        mesh = meshes.init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = meshes.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    policies = {"offload_policy": api.CPUOffloadPolicy()} if "offload" in options else {}
    if "param_dtype" in options:
        policies["mp_policy"] = api.MixedPrecisionPolicy(options["param_dtype"], torch.float32)
    for module in (*(child for child in model if isinstance(child, Unit)), model):
        api.fully_shard(module, mesh=mesh, **policies)
    return model


def count(backend, case):
    model = nn.Sequential(*(Unit() for _ in range(case.depth)), *[nn.Linear(WIDTH, WIDTH)] * case.has_head)
    if backend == "by hand":
        model = by_hand(model, case.options)
    else:
        model = ShardedModel(model, backend=backend, units=[Unit], **case.options)

    def step():
        with torch.set_grad_enabled(case.trains):
            loss = model.train(case.trains)(torch.ones(2, WIDTH, device=device())).sum()
        if case.trains:
            loss.backward()
            model.zero_grad(set_to_none=True)

    step()
    step()
    torch.cuda.synchronize()
    with simulator.recording() as record:
        step()
    return {
        "host waits": len(record.host_waits),
        "collectives": len(record.collectives()),
        "exposed collectives": len(record.collectives()) - len(record.overlapping("")),
        "copies of each unit": round(record.bytes_copied(COPIES) / UNIT_BYTES / case.depth, 1),
        "worst memory in units": round(record.worst_memory / UNIT_BYTES, 1),
    }


def counts(backend, name):
    found = run_on_ranks(4 if "hybrid" in name else 2, count, backend, CASES[name])[0]
    print(f"\n{name}, {backend}: {found}")
    return found


@pytest.mark.skipif(TORCH < (2, 8), reason="older NCCL groups withhold memory, so the host waits by design")
@pytest.mark.parametrize("name", CASES)
def test_no_count_is_worse_than_by_hand(name):
    allowed = counts("by hand", name)
    if name == "offload-evaluation":  # the wait that makes writing the weights safe: see test_offload.py
        allowed["host waits"] += 1
    for backend in SHARDING_BACKENDS:
        ours = counts(backend, name)
        assert ours["collectives"] >= CASES[name].depth
        assert {key: (value, allowed[key]) for key, value in ours.items() if value > allowed[key]} == {}, backend


class Generating(nn.Sequential):
    @torch.no_grad()
    def generate(self, x, length):
        for _ in range(length):
            x = self(x)
        return x


def test_generating_waits_for_nothing_though_lengths_differ(sharding_backend):
    def job():
        model = ShardedModel(
            Generating(Unit(), Unit()),
            backend=sharding_backend,
            units=[Unit],
            limit_all_gathers=False,
            methods=["generate"],
        )
        with simulator.recording() as record:
            model.generate(torch.ones(2, WIDTH, device=device()), 1 + 2 * dist.get_rank())
        assert len(record.collectives("all_gather")) >= 6
        assert not record.host_waits

    run_on_ranks(2, job)


@pytest.mark.parametrize("backend", ["fairscale", "fsdp1"])
def test_the_limit_holds_in_backward_where_memory_returns_late(backend):
    """As with old releases and other packages' backends: the gradient is withheld until the device is past it."""

    def job(limits):
        depth = 16
        model = ShardedModel(
            nn.Sequential(*(Unit() for _ in range(depth))), backend=backend, units=[Unit], limit_all_gathers=limits
        )
        for bucket in model._runtime.handles:

            def withholding(gradients, reduce=bucket.holder.reduce):
                gradients[0].record_stream(torch.cuda.default_stream())
                return reduce(gradients)

            bucket.holder.reduce, bucket.holder.frees_lazily = withholding, True
        with simulator.recording() as record:
            model(torch.ones(2, WIDTH, device=device())).sum().backward()
        return record.worst_memory / UNIT_BYTES - depth

    assert run_on_ranks(2, job, True)[0] < 8 < 16 < run_on_ranks(2, job, False)[0]
