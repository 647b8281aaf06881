"""The FSDP2 drop-in. The yardstick is the same script on torch's own `fully_shard`, on the same ranks."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from parity import TORCH, WIDTH, Block, Net, count_calls, seeded, sgd, token_loss, vector_loss, vectors

if TORCH < (2, 4):
    pytest.skip("FSDP2 came with torch 2.4", allow_module_level=True)

import torch.distributed.checkpoint as dcp
from torch.distributed._composable import fsdp as old_path
from torch.distributed._composable.replicate import replicate
from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.checkpoint import state_dict as api
from torch.distributed.device_mesh import init_device_mesh

from anyshard import ShardingError
from anyshard.dropin import ddp, fsdp2
from anyshard.state import sharded_states_in
from anyshard.versions import cpu
from anyshard.versions.fsdp2 import PACKAGE
from ranks import device, on_gpu, on_ranks, rank, world
from under_ddp import assert_same, plain

if TORCH < (2, 6):
    from torch.distributed._composable.fsdp import (
        FSDPModule,
        MixedPrecisionPolicy,
        fully_shard,
        register_fsdp_forward_method,
    )
else:
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method


def split_unseen_by_autograd(*args, out, split=torch.split_with_sizes_copy, **kwargs):
    split(*args, out=[each.data for each in out], **kwargs)


@contextlib.contextmanager
def stock():
    """Older releases need streams, and collectives that gloo lacks."""
    support = contextlib.nullcontext() if on_gpu() else cpu.for_fsdp2(PACKAGE, offload=False)
    with support, pytest.MonkeyPatch.context() as patch:
        if TORCH < (2, 7):  # the CPU's kernel counts the copy of gathered weights as an edit, which backward refuses
            patch.setattr(torch, "split_with_sizes_copy", split_unseen_by_autograd)
        yield


def mesh_of(*shape):
    return init_device_mesh(device().type, shape or (world(),), mesh_dim_names=("copies", "dp")[-len(shape or [1]) :])


def by_block(module=None, shard=fully_shard, **arguments):
    module, arguments = seeded(Net) if module is None else module, {"mesh": mesh_of(), **arguments}
    for block in (each for each in list(module.modules()) if isinstance(each, Block)):
        shard(block, **arguments)
    return shard(module, **arguments)


def train(model, optimizer, steps=range(2), loss=token_loss):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, rank()).backward()
        optimizer.step()


def whole(model):
    state = model.state_dict().items()
    return plain({key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in state})


def same_as_stock(script, backend="auto"):
    with stock():
        expected = plain(script())
    fsdp2.install(backend)
    assert_same(plain(script()), expected, 1e-5, script.__name__)
    fsdp2.uninstall()


def usual_script(shard, source, target):
    model = by_block(shard=shard)
    assert all(isinstance(each, FSDPModule) for each in (model, *model.blocks)) and isinstance(model, Net)
    assert all(isinstance(each, DTensor) and each.placements == (Shard(0),) for each in model.parameters())
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), [type(model).__name__]
    if source:
        state = dict(zip(("model", "optimizer"), api.get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=source)
        api.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for step in range(2):
        model.set_requires_gradient_sync(False)
        token_loss(model, 10 + step, rank()).backward()
        model.set_requires_gradient_sync(True)
        token_loss(model, step, rank()).backward()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).full_tensor())
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(dict(zip(("model", "optimizer"), api.get_state_dict(model, optimizer))), checkpoint_id=target)
    return plain([*seen, whole(model)]), bool(sharded_states_in(model))


@pytest.mark.core
@on_ranks(3)
def test_a_usual_script_gives_its_stock_result_and_each_resumes_the_other(backend, tmp_path):
    with stock():
        expected, is_sharded = usual_script(fully_shard, None, tmp_path / "stock")
        resumed = usual_script(fully_shard, tmp_path / "stock", tmp_path / "a")[0]
    assert not is_sharded
    fsdp2.install(backend)
    actual, is_sharded = usual_script(old_path.fully_shard, None, tmp_path / "ours")
    assert is_sharded
    assert_same(actual, expected, 1e-5, "installed")
    fsdp2.uninstall()
    assert_same(usual_script(fsdp2.fully_shard, tmp_path / "stock", tmp_path / "b")[0], resumed, 1e-5, "from stock")
    with stock():
        assert_same(usual_script(fully_shard, tmp_path / "ours", tmp_path / "c")[0], resumed, 1e-5, "from ours")


def on_meta():
    with torch.device("meta"):
        return Net()


def from_meta_with_an_initialiser():
    model = by_block(on_meta())
    assert all(each.is_meta and each.placements == (Shard(0),) for each in model.parameters())
    model.to_empty(device=device())
    with torch.no_grad():
        for index, each in enumerate([*model.parameters(), *model.buffers()]):
            each.fill_(0.01 * index - 0.1)
    return model


def from_meta_with_assigned_dtensors():
    model, state = by_block(on_meta()), seeded(Net).to(device()).state_dict()
    for key, place in model.state_dict().items():
        if isinstance(place, DTensor):
            state[key] = nn.Parameter(distribute_tensor(state[key], place.device_mesh, place.placements))
    state["head.weight"] = state["embed.weight"]
    model.load_state_dict(state, assign=True)
    return model


def from_rank_0():
    state = {} if rank() else seeded(Net).state_dict()
    model = by_block(on_meta() if rank() else seeded(Net))
    model.to_empty(device=device()) if rank() else model.to(device())
    options = api.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    api.set_model_state_dict(model, state, options=options)
    return model


def as_lists_with_a_tie():
    model = seeded(Net)
    fully_shard([model.embed, model.head], mesh=mesh_of(), reshard_after_forward=False)
    return by_block(model, reshard_after_forward=True)


def with_ignored_parameters():
    model = seeded(Net).to(device())
    return by_block(model, ignored_params={model.blocks[0].up.weight, model.head.bias})


def with_settings():
    model = by_block()
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    model.blocks[1].set_modules_to_backward_prefetch([model.blocks[0]])
    model.set_reshard_after_forward(False)
    model.blocks[1].set_force_sum_reduction_for_comms(True)  # gloo cannot multiply as it sums
    model.blocks[1].requires_grad_(False).set_gradient_divide_factor(8.0)
    model.requires_grad_(True)
    return model


def trained(build):
    def script():
        model = build()  # torch's multi-tensor step cannot mix ignored parameters with its own
        train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01, foreach=False))
        return whole(model)

    script.__name__ = build.__name__
    return script


@pytest.mark.core
@on_ranks(2)
def test_ways_to_shard(sharding_backend):
    builds = [from_meta_with_an_initialiser, from_meta_with_assigned_dtensors, from_rank_0]
    for build in builds + [with_ignored_parameters, with_settings] * (TORCH >= (2, 8)):
        same_as_stock(trained(build), sharding_backend)


@on_ranks(2)
def test_an_initialiser_gives_rank_0s_plain_result_however_the_ranks_are_seeded():
    def initialise(model):
        for each in model.parameters():
            nn.init.trunc_normal_(each, std=0.3)
            each.detach().add_(torch.randn_like(each), alpha=0.01)
        model.head.weight.data[:2].uniform_()
        model.shift.zero_()
        return model

    fsdp2.install()
    model, twin = by_block(on_meta()).to_empty(device=device()), Net().to(device())
    seeded(lambda: initialise(model), rank())
    assert_same(whole(model), whole(seeded(lambda: initialise(twin))), 1e-6, "weights")
    train(model, sgd(model))


@on_ranks(2)
def test_weights_that_nothing_has_initialised_are_named_and_start_at_zero():
    fsdp2.install()
    model, state = by_block(on_meta()).to_empty(device=device()), seeded(Net).state_dict()
    model.load_state_dict({key: value for key, value in state.items() if key != "blocks.1.up.bias"}, strict=False)
    with pytest.warns(UserWarning, match=r"nothing has initialised 'blocks\.1\.up\.bias' since"):
        token_loss(model, 0, rank())
    state["blocks.1.up.bias"].zero_()
    assert_same(whole(model), plain(state), 0, "weights")


@pytest.mark.skipif(TORCH < (2, 5), reason="fully_shard takes lists from torch 2.5")
@on_ranks(2)
def test_a_list_with_a_tie_waits_for_the_root():
    with stock():
        expected = trained(by_block)()
    fsdp2.install()
    assert_same(trained(as_lists_with_a_tie)(), expected, 1e-5, "weights")


@on_ranks(2)
def test_the_last_block_is_gathered_once_if_the_root_has_no_weights(sharding_backend):
    blocks = seeded(lambda: nn.Sequential(Block(), Block())).to(device())
    for each in (*blocks, blocks):
        fsdp2.fully_shard(each, mesh=mesh_of(), backend=sharding_backend)
    (sharded,) = sharded_states_in(blocks)
    gathers = count_calls(sharded.front, "gather")
    vector_loss(blocks, 0, rank()).backward()
    assert gathers == ["unit '0'", "unit '1'", "unit '0'"]


@pytest.mark.skipif(TORCH < (2, 5), reason="the stock run has no state dict on two axes")
@pytest.mark.skipif(TORCH < (2, 8) and not on_gpu(), reason="the stock run asks gloo for an average")
@on_ranks(4)
def test_a_mesh_with_two_axes():
    def script():
        model = by_block(mesh=mesh_of(2, 2), reshard_after_forward=False)
        train(model, sgd(model))
        return whole(model), str(model.head.bias.placements), model.head.bias.to_local()

    same_as_stock(script)


@on_ranks(2)
def test_each_call_has_its_own_precision(sharding_backend):
    def script():
        model, dtypes = seeded(lambda: nn.Sequential(Block(), Block(), Block())), []
        half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
        for block, policy in zip(model, [half, MixedPrecisionPolicy(), half]):
            block.up.register_forward_hook(lambda _, __, output: dtypes.append(str(output.dtype)))
            fully_shard(block, mesh=mesh_of(), mp_policy=policy)
        train(fully_shard(model, mesh=mesh_of()), sgd(model), loss=vector_loss)
        model[0].unshard()
        dtypes.append(str(model[0].up.weight.dtype))
        model[0].reshard()
        return [*dtypes, str(model[0].up.weight.dtype)], whole(model)

    same_as_stock(script, sharding_backend)


@on_ranks(3)
def test_local_tensors_are_torchs_rows_and_can_be_edited():
    def script():
        model = by_block()
        optimizer, kept = sgd(model), model.blocks[0].up.weight.detach().to_local()
        penalty = sum(each.to_local().square().sum() for each in model.blocks[1].parameters())
        token_loss(model, 0, rank()).backward()
        penalty.backward()
        gradients = [each.grad.to_local() for each in model.parameters()]
        torch._foreach_mul_(gradients, 1.0 + rank())
        model.head.bias.to_local().data.view(-1).add_(rank())
        for row in model.blocks[2].up.weight.detach().to_local().view(-1).chunk(2):
            row.mul_(2)
        one = torch.ones((), device=device())
        torch._amp_foreach_non_finite_check_and_unscale_(gradients[:3], 0 * one, one / 4)
        optimizer.step()
        if (2, 5) <= TORCH < (2, 10):  # their first forward moves padded shards, so that what was kept goes stale
            kept = model.blocks[0].up.weight.detach().to_local()
        return [each.shape for each in gradients], gradients, kept, whole(model)

    same_as_stock(script)


@on_ranks(2)
def test_an_edit_of_local_tensors_that_is_not_the_same_on_all_ranks_is_refused():
    fsdp2.install()
    model = by_block().requires_grad_(False)
    with pytest.raises(ShardingError, match="different tensors"):
        model.blocks[rank()].up.weight.to_local().zero_()
    with pytest.raises(ShardingError, match=r"every rank.*rank 1 at An edit of to_local"):
        model.head.bias.to_local().zero_() if rank() else model.load_state_dict(model.state_dict())
        model.requires_grad_(True)
        train(model, sgd(model))


@pytest.mark.skipif(TORCH < (2, 5), reason="the stock run fails in _foreach_norm")
@on_ranks(3)
def test_sums_and_norms_are_partial_as_scripts_expect():
    def summed(part):
        assert isinstance(part, DTensor)
        dist.all_reduce(total := part.to_local().detach().clone())
        return total

    def script():
        model = by_block()
        optimizer, weight = sgd(model), model.blocks[0].up.weight
        (token_loss(model, 0, rank()) + weight.square().sum().full_tensor()).backward()
        gradients = [each.grad for each in model.parameters()]
        squares = torch.stack([each.to_local() for each in torch._foreach_norm(gradients)]).square()
        dist.all_reduce(squares)
        with torch.no_grad():
            weight.grad.mul_(weight.norm() / weight.grad.norm())
            product = (weight @ model.blocks[0].down.weight).full_tensor()
        optimizer.step()
        return squares, summed(weight.grad.pow(2).sum()), summed((weight > 0).sum()), product, whole(model)

    same_as_stock(script)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.scale = nn.Sequential(Block(), Block()), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.features(x).sum(-1)

    def features(self, x):
        return self.blocks(x * self.scale)


@on_ranks(2)
def test_several_roots_with_a_frozen_one_and_another_method(sharding_backend):
    def script():
        towers = seeded(lambda: nn.ModuleDict({"student": Tower(), "teacher": Tower().requires_grad_(False)}))
        for tower in towers.values():
            by_block(tower, mp_policy=MixedPrecisionPolicy(torch.float64, torch.float64), reshard_after_forward=True)
            register_fsdp_forward_method(tower, "features")
        state = towers.teacher._get_fsdp_state()
        kept = state._fsdp_param_group.post_forward_mesh_info
        state._lazy_init()
        state._fsdp_param_group.post_forward_mesh_info = kept
        optimizer = sgd(towers.student)
        for step in range(2):
            x = vectors(step, rank())
            (towers.student.features(x) - towers.teacher.features(x)).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(list(towers.teacher.parameters()), list(towers.student.parameters()), 0.5)
        return whole(towers)

    same_as_stock(script, sharding_backend)


def members_of_dtensors(mesh):
    model = by_block(mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    train(model, optimizer)
    weight, (state, moments) = model.blocks[0].up.weight, api.get_state_dict(model, optimizer)
    tensors = [weight, weight.data, weight.grad, 2 * weight.detach(), optimizer.state[weight]["exp_avg"]]
    tensors += [state["head.bias"], moments["state"]["head.bias"]["exp_avg_sq"]]
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    with torch.no_grad():
        weight.to_local().mul_(2)
    seen = [(isinstance(each, DTensor), str(each.placements), each.to_local(), each.full_tensor()) for each in tensors]
    return seen, norm.full_tensor(), len(norm.placements), norm.device_mesh == mesh, token_loss(model, 0, 0)


@pytest.mark.skipif(TORCH < (2, 8), reason="the stock run asks gloo for an average")
@pytest.mark.parametrize("ranks", [1, 2])
@on_ranks()
def test_with_one_rank_to_shard_over_tensors_are_dtensors_too(sharding_backend, ranks):
    same_as_stock(lambda: members_of_dtensors(mesh_of(ranks, 1) if ranks > 1 else mesh_of()), sharding_backend)


@pytest.mark.skipif(TORCH < (2, 6), reason="the script uses what came with torch 2.6")
@on_ranks(2)
def test_unsharded_weights_count_as_plain_and_hooks_see_the_average(sharding_backend):
    def look(module):
        weight = next(module.parameters())
        return "DTensor" if isinstance(weight, DTensor) else [weight.norm().item(), weight.square().sum().item()]

    def step(parameter):
        seen.append(parameter.grad.full_tensor())
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def script():
        seen.clear()
        model = by_block()
        loss = token_loss(model, 0, rank())
        seen.extend([look(model), look(model.blocks[0])])  # only the root stays unsharded
        loss.backward()
        model.blocks[0].unshard(async_op=True).wait()
        seen.extend([look(model), look(model.blocks[0])])
        model.blocks[0].reshard()
        seen.append(look(model.blocks[0]))
        model.zero_grad()
        for each in model.blocks[1].up.weight, model.head.bias:
            optimizers[each] = torch.optim.SGD([each], lr=0.1, momentum=0.5)
            each.register_post_accumulate_grad_hook(step)
        for index, syncs in enumerate([False, True, True]):
            model.set_requires_gradient_sync(syncs)
            token_loss(model, index, rank()).backward()
        return list(seen), whole(model)

    seen, optimizers = [], {}
    same_as_stock(script, sharding_backend)


@pytest.mark.skipif(TORCH < (2, 6), reason="the script uses what came with torch 2.6")
@pytest.mark.parametrize("is_outside", [False, True])
@on_ranks(2)
def test_beside_replicate(is_outside):
    def script():
        model = seeded(Net).to(device())
        if is_outside:
            for block in model.blocks:
                fully_shard(block, mesh=mesh_of())
            replicate(model)
        else:
            replicate(model.blocks[1].up)
            by_block(model)
        train(model, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False))
        return whole(model)

    with stock():
        expected = script()
    for dropin in fsdp2, ddp:
        dropin.install()
        assert_same(script(), expected, 1e-5, dropin.__name__)


class WithSpare(Block):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(3))


@pytest.mark.core
@pytest.mark.skipif(TORCH < (2, 13), reason="the script uses what came with torch 2.13")
@on_ranks(2)
def test_zeros_for_unused_parameters_a_reset_and_manual_finalization(sharding_backend):
    def script():
        model = by_block(seeded(lambda: Net(WithSpare)))
        model.blocks[0].set_reduce_scatter_unused_params(True)
        model.set_requires_gradient_sync(False)
        token_loss(model, 7, rank()).backward()
        model.reset_iter_state()
        model.set_requires_gradient_sync(True)
        if TORCH >= (2, 16):
            model.set_manual_backward_finalization(True)
            model.set_requires_gradient_sync(False)
        token_loss(model, 0, rank()).backward()
        if TORCH >= (2, 16):
            model.set_requires_gradient_sync(True)
            model.finalize_backward(async_op=True).wait()
        return {name: each.grad is not None and each.grad.full_tensor() for name, each in model.named_parameters()}

    same_as_stock(script, sharding_backend)


@pytest.mark.skipif(TORCH < (2, 8), reason="the stock run asks gloo for an average")
@on_ranks(4)
def test_a_broadcast_of_local_tensors_makes_the_replicas_alike():
    def script():
        model = by_block(mesh=(mesh := mesh_of(2, 2)))
        copies = mesh.get_group("copies")
        with torch.no_grad():
            for each in model.head.parameters() if mesh.get_local_rank("copies") else ():
                each.fill_(7)
            for each in model.head.parameters():
                dist.broadcast(each.to_local(), dist.get_process_group_ranks(copies)[0], copies)
        train(model, sgd(model), range(1))
        return whole(model)

    same_as_stock(script)


@pytest.mark.core
@on_ranks(2)
def test_collectives_on_local_tensors_reach_the_weights():
    def script():
        layer = fully_shard(seeded(lambda: nn.Linear(3, 4)), mesh=mesh_of()).requires_grad_(False)
        dist.all_reduce(layer.bias.to_local())
        dist.broadcast(layer.weight.to_local(), 1, async_op=True).wait()
        dist.all_gather(parts := [torch.empty(2, device=device()) for _ in range(2)], layer.bias.to_local())
        return parts, whole(layer)

    same_as_stock(script)


@pytest.mark.gpu
@on_ranks(2)
def test_an_offloaded_model_loads_dtensors_from_the_cpu(sharding_backend):
    def script():
        model = by_block(offload_policy=old_path.CPUOffloadPolicy())
        return model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    model, optimizer = script()
    train(model, optimizer, range(1))
    state, moments = copy.deepcopy(api.get_state_dict(model, optimizer))
    own = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, [1])
    expected = token_loss(model, 2, rank()).item()
    fsdp2.install(sharding_backend)
    for by_name in False, True:
        model, optimizer = script()
        if by_name:
            api.set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=moments)
        else:
            model.load_state_dict(state)
            optimizer.load_state_dict(own)
        train(model, optimizer, [1])
        assert token_loss(model, 2, rank()).item() == pytest.approx(expected, 1e-5)
    state["head.bias"].sub_(model.head.bias.detach())


@on_ranks(2)
def test_reads_of_the_private_state_give_stock_values(sharding_backend):
    def script():
        model = by_block()
        block, seen = model.blocks[0], []
        group = block._get_fsdp_state()._fsdp_param_group
        block.up.register_forward_hook(lambda *_: seen.append(group.is_sharded))
        train(model, sgd(model), range(1))
        for call in block.reshard, block.unshard, block.reshard:
            call()
            seen += [group.is_sharded, group.is_unsharded]
        info = group.mesh_info
        return seen, info.shard_mesh_size, info.shard_mesh_rank, info.shard_process_group.size(), group.reduce_grads

    same_as_stock(script, sharding_backend)


@pytest.mark.skipif(TORCH < (2, 7), reason="set_all_reduce_hook came with torch 2.7")
@on_ranks(2)
def test_what_cannot_be_honoured_is_refused_by_name():
    fsdp2.install()
    with pytest.raises(ShardingError, match="shard_placement_fn"):
        by_block(shard_placement_fn=lambda parameter: Replicate())
    with pytest.raises(ShardingError, match="set_all_reduce_hook"):
        by_block().set_all_reduce_hook(print)
    with pytest.raises(ShardingError, match="_comm_ctx"):
        print(by_block()._get_fsdp_state()._comm_ctx)
    with pytest.raises(ShardingError, match="all_states"):
        print(fully_shard.state(by_block()).all_states)
    with pytest.raises(ShardingError, match="fsdp_pre_all_gather"):
        by_block().head.bias._local_tensor.fsdp_pre_all_gather = print
    parallel = Block()
    parallel.up.bias = nn.Parameter(distribute_tensor(torch.ones(5), mesh_of(), [Shard(0)]))
    with pytest.raises(ShardingError, match="different, named axes"):
        fully_shard(parallel)
    with pytest.raises(ShardingError, match="Copy it first"):
        copy.deepcopy(by_block())
    with pytest.raises(ShardingError, match=r"meta device\. Call to_empty"):
        token_loss(by_block(on_meta()), 0, 0)


@pytest.mark.skipif(TORCH < (2, 6), reason="the script uses what came with torch 2.6")
@on_ranks(2)
def test_partial_gradient_placements_ask_for_the_sum():
    from torch.distributed.tensor import Partial

    def script():
        model = by_block()
        weight = model.blocks[0].up.weight
        (weight.full_tensor(grad_placements=[Partial()]) * (1 + rank())).square().sum().backward()
        return weight.grad.full_tensor()

    same_as_stock(script)
    with pytest.raises(ShardingError, match="grad_placements"):
        by_block(shard=fsdp2.fully_shard).head.weight.to_local(grad_placements=[Partial()])
