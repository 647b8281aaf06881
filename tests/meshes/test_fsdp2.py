"""FSDP2 scripts with tensor or expert parallelism give their stock results, and each resumes the other."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._tensor import Shard
from torch.distributed.checkpoint import state_dict as api

from anyshard.dropin import fsdp2
from anyshard.state import sharded_states_in
from dropin.test_fsdp2 import fully_shard, stock
from meshes.layers import Net, loss_of, mesh_of, split_mlps, spread_experts
from parity import TORCH, seeded
from ranks import device, rank, run_on_ranks
from under_ddp import assert_same, plain

pytestmark = pytest.mark.skipif(TORCH < (2, 10), reason="gloo cannot run the stock script with a divide factor")


def with_experts(module):
    world, mesh = mesh_of(world=4), mesh_of(dp=2, ep=2)
    spread_experts(module, mesh["ep"])
    for index, block in enumerate(module.blocks):
        fully_shard(block.experts, mesh=mesh["dp"], shard_placement_fn=lambda each: Shard(each.dim() - 1))
        if index:  # the other's gradients stay twice too large
            block.experts.set_gradient_divide_factor(4)
            block.experts.set_force_sum_reduction_for_comms(True)
        fully_shard(block, mesh=world)
    return fully_shard(module, mesh=world), rank()


def with_meshes_by_parameter(module):
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    world, mesh = mesh_of(world=4), mesh_of(dp=2, ep=2)
    spread_experts(module, mesh["ep"])
    for block in module.blocks:
        placed = dict.fromkeys(block.experts.parameters(), ShardPlacementResult(Shard(0), FSDPMeshInfo(mesh["dp"], 0)))
        fully_shard(block, mesh=world, shard_placement_fn=placed.get)
    return fully_shard(module, mesh=world), rank()


def with_tensors(module, copies=1):
    mesh = mesh_of(copies=copies, dp=2 // copies, tp=2)
    split_mlps(module, mesh["tp"], with_norms=True)
    for each in *module.blocks, module:
        fully_shard(each, mesh=mesh["copies", "dp"] if copies > 1 else mesh["dp"])
    return module, rank() // 2


def with_tensors_and_copies(module):
    return with_tensors(module, copies=2)


def script(parallelise, source, target):
    if source:
        with torch.device("meta"):
            module = Net()
    model, batch = parallelise(module if source else seeded(Net).to(device()))
    if source:
        model.to_empty(device=device())
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False), []
    if source:
        state = dict(zip(("model", "optimizer"), api.get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=source)
        api.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in range(2):
        for syncs in False, True:
            model.set_requires_gradient_sync(syncs)
            loss_of(model, 2 * step + syncs, batch).backward()
        by_mesh = {}
        for each in model.parameters():
            by_mesh.setdefault(each.device_mesh.mesh_dim_names, []).append(each.grad)
        norms = [nn.utils.get_total_norm(gradients).full_tensor() for gradients in by_mesh.values()]
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, torch.stack(norms).norm(), foreach=False)
        seen += [list(by_mesh), norms, [each.grad.norm().full_tensor() for each in model.parameters()]]
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for each in model.parameters():
            each.to_local().mul_(0.9)
    dcp.save(dict(zip(("model", "optimizer"), api.get_state_dict(model, optimizer))), checkpoint_id=target)
    seen += [(str(each.placements), each.to_local(), each.full_tensor()) for each in model.parameters()]
    return plain(seen), len(sharded_states_in(model))


@pytest.mark.parametrize("parallelise", [with_experts, with_meshes_by_parameter, with_tensors, with_tensors_and_copies])
def test_a_script_gives_its_stock_result_and_each_resumes_the_other(backend, parallelise, tmp_path):
    if parallelise is with_meshes_by_parameter and TORCH < (2, 12):
        pytest.skip("a mesh for each parameter came with torch 2.12")
    if parallelise is with_tensors_and_copies and backend == "ddp":
        pytest.skip("ddp refuses hybrid sharding")
    run_on_ranks(4, compare_with_stock, backend, parallelise, tmp_path)


def compare_with_stock(backend, parallelise, tmp_path):
    with stock():
        expected, _ = script(parallelise, None, tmp_path / "stock")
        resumed, _ = script(parallelise, tmp_path / "stock", tmp_path / "a")
    fsdp2.install(backend)
    actual, models = script(parallelise, None, tmp_path / "ours")
    assert models == 1
    assert_same(actual, expected, 1e-5, "installed")
    assert_same(script(parallelise, tmp_path / "stock", tmp_path / "b")[0], resumed, 1e-5, "from stock")
    fsdp2.uninstall()
    with stock():
        assert_same(script(parallelise, tmp_path / "ours", tmp_path / "c")[0], resumed, 1e-5, "from ours")
