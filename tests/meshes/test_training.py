"""Sequence, expert and tensor parallelism give the plain model's result on all batches."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard import ShardingError
from anyshard.ranks import rendezvous
from anyshard.versions.subclasses import is_dtensor
from meshes.layers import (
    LAYOUTS,
    NEEDS_DTENSORS,
    AllToAll,
    Mlp,
    Net,
    Pair,
    cases,
    loss_of,
    mesh_of,
    spread,
)
from parity import TORCH, assert_close, count_calls, gathered_bytes, held, seeded
from ranks import device, from_all, on_ranks, rank

BOTH = ["experts", "tensor with norms"]


@cases(LAYOUTS, core=["sequence", "tensor and experts"])
@on_ranks(4)
def test_gradients_clipping_and_weights(backend, layout):
    pair = Pair(layout, backend=backend)
    for clip in pair.model.clip_grad_norm_, lambda most: nn.utils.clip_grad_norm_(pair.model.parameters(), most):
        pair.backward()
        pair.assert_same_gradients()
        assert_close(clip(0.1), nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1))
        pair.step()
        assert gathered_bytes(pair.model) == 0
    pair.assert_same()
    if backend != "ddp":
        assert sum(from_all(held(pair.model))) == sum(each.numel() for each in pair.plain.parameters())


@cases(BOTH)
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "hybrid", "shard_size": 1},
        {"strategy": "hybrid", "shard_size": 2},
        {"strategy": "grad_op", "exclude": ["blocks.0"]},
        {"activation_checkpointing": "full", "find_unused_parameters": True},
        {"memory_budget": "1GiB", "units": ["Linear", "Experts"]},
        {"offload": True},
    ],
    ids=str,
)
@on_ranks(4)
def test_options(sharding_backend, layout, options):
    pair = Pair(layout, backend=sharding_backend, **options)
    pair.backward()
    assert_close(pair.model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.1))
    pair.step()
    pair.train()
    pair.assert_same()


@cases(BOTH)
@on_ranks(4)
def test_low_precision(sharding_backend, layout):
    pair = Pair(layout, backend=sharding_backend, param_dtype="bf16")
    pair.backward()
    pair.assert_same_gradients(0.02)


@cases(BOTH)
@on_ranks(4)
def test_an_overflow_in_one_slice_skips_the_step_on_all_ranks(sharding_backend, layout):
    pair = Pair(layout, backend=sharding_backend)
    block = pair.model.blocks[1]
    weight = block.experts.weight if layout == "experts" else block.mlp.down.weight
    for scaler in pair.model.grad_scaler(init_scale=8.0), torch.amp.GradScaler(device().type, init_scale=8.0):
        for overflows in True, False:
            hook = weight.register_hook(lambda gradient, bad=overflows: gradient / (not bad or rank() < 3))
            pair.optimizer.zero_grad()
            scaler.scale(pair.loss()).backward()
            scaler.step(pair.optimizer)
            scaler.update()
            hook.remove()
        assert scaler.get_scale() == 4
        pair.plain_optimizer.zero_grad()
        pair.plain_loss().backward()
        pair.plain_optimizer.step()
        pair.assert_same()


@cases([*BOTH, "one expert each"])
@on_ranks(4)
def test_ordinary_code_on_the_parameters(sharding_backend, layout):
    pair = Pair(layout, backend=sharding_backend)
    pair.backward(lambda model: 0.01 * sum(each.square().sum() for each in model.parameters()))
    pair.backward(
        lambda model: sum((each[..., :2] @ each[..., :2].mT).mean() for each in model.parameters() if each.dim() > 1)
    )
    pair.assert_same_gradients()
    pair.step()
    with pair.model.no_sync():
        pair.backward()
    pair.backward()
    pair.step()
    for model in pair.model, pair.plain:
        with torch.no_grad():
            for each in model.parameters():
                each.mul_(torch.linspace(0.5, 1, each.shape[-1], device=each.device)).clamp_(-0.4, 0.4)
                each[-1] = each[0] / each.norm()
    if rank() == 1:
        pair.assert_same()
        pair.assert_same(lambda each: each.detach().abs().sum(), 1e-4)
    dist.barrier()
    for name, whole in pair.model.stream_weights():
        assert_close(whole, pair.plain.state_dict()[name], name=name)
    with pair.model.gathered(), torch.no_grad():
        pair.assert_same()
        assert_close(pair.loss(), loss_of(pair.plain, pair.steps, pair.layout.index))
    pair.train(1)
    pair.assert_same()


@cases(BOTH)
@pytest.mark.parametrize(
    "name", ["AdamW", pytest.param("Adafactor", marks=pytest.mark.skipif(TORCH < (2, 5), reason="it came with 2.5"))]
)
@on_ranks(4)
def test_optimizers(sharding_backend, layout, name):
    settings = {"eps": 0.1} if name == "AdamW" else {}
    pair = Pair(layout, lambda parameters: getattr(torch.optim, name)(parameters, **settings), backend=sharding_backend)
    pair.train()
    pair.assert_same(tolerance=1e-4)


@NEEDS_DTENSORS
@on_ranks(4)
def test_what_code_has_from_before_the_wrap():
    module, plain = (seeded(Net).to(device()) for _ in range(2))
    layout = spread(module, "experts")
    optimizer, early = torch.optim.SGD(module.parameters(), lr=0.1), module.state_dict()["blocks.0.experts.weight"]
    model = anyshard.ShardedModel(module, mesh=layout.data)
    loss_of(model, 0, rank()).backward()
    optimizer.step()
    (sum(loss_of(plain, 0, index) for index in range(4)) / 4).backward()
    weight = plain.blocks[0].experts.weight
    assert_close(early.full_tensor(), weight - 0.1 * weight.grad)


@cases(BOTH)
@on_ranks(4)
def test_a_copy_as_a_moving_average(layout):
    pair = Pair(layout)
    groups = {id(each.group): each.group for each in pair.model.modules() if getattr(each, "group", None)}
    averages = [copy.deepcopy(pair.model.module, groups), copy.deepcopy(pair.plain)]
    pair.train(1)
    with torch.no_grad():
        for average, model in zip(averages, (pair.model, pair.plain)):
            for mean, parameter in zip(average.parameters(), model.parameters()):
                mean.lerp_(parameter, 0.5)
        assert_close(*(loss_of(average, 5, pair.layout.index) for average in averages))


@pytest.mark.parametrize("others", ["barrier", "train", "gathered"])
@cases(["sequence", "tensor"], core=["sequence"])
@on_ranks(4)
def test_a_forward_with_collectives_on_one_rank_is_an_error(layout, others):
    pair = Pair(layout)
    pair.train(1)
    with pair.model.gathered() if others == "gathered" else torch.enable_grad():
        if rank() == 0 or others == "train":
            with pytest.raises(ShardingError), torch.set_grad_enabled(rank() > 0):
                pair.loss().backward()
        if others != "train":
            dist.barrier()


@cases(["sequence", "tensor", "experts"])
@on_ranks(4)
def test_ranks_that_need_only_each_other_evaluate_alone_and_may_be_late(sharding_backend, layout):
    rendezvous.PATIENCE, pair = 0.2, Pair(layout, backend=sharding_backend)
    with torch.no_grad():
        expected = pair.loss()
        pair.model.eval()
        if rank() < 2:
            time.sleep(1.5 * rank())
            assert_close(pair.loss(), expected)
    dist.barrier()
    pair.model.train()
    time.sleep(1.5 * (rank() > 0))
    pair.train()
    pair.assert_same()


def whole(tensor):
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


PENALTIES = [
    lambda weight: whole(weight).square().sum(),
    lambda weight: whole(weight.square().sum()),
    lambda weight: weight.square().sum(),  # joined after the forward
]


@cases(BOTH, core=["experts"])
@on_ranks(4)
def test_a_penalty_through_full_tensor_within_a_forward(layout):
    for penalty in PENALTIES:
        pair, kept = Pair(layout), []
        for module in pair.model.module, pair.plain:
            for layer in module.blocks[0].experts, module.blocks[0].mlp.down, module.blocks[0].norm:
                layer.register_forward_hook(lambda layer, *_: kept.append(penalty(layer.weight)))  # noqa: B023
        (pair.loss() + (1 + pair.layout.index) * sum(map(whole, kept))).backward()
        for index in range(pair.layout.batches):
            kept.clear()
            ((loss_of(pair.plain, 0, index) + (1 + index) * sum(kept)) / pair.layout.batches).backward()
        pair.assert_same_gradients(1e-4)


@NEEDS_DTENSORS
@on_ranks(4)
def test_a_model_with_experts_leaves_the_dtensors_of_others_alone():
    experts, tensor = Pair("experts"), Pair("tensor")
    waiting = [experts.loss() for _ in range(2)]
    tensor.backward()
    tensor.assert_same_gradients()
    assert all(each.requires_grad for each in waiting)


@NEEDS_DTENSORS
@on_ranks(4)
def test_a_penalty_is_joined_after_the_backward_of_an_earlier_forward():
    pair, kept = Pair("experts"), []
    pair.model.blocks[0].experts.register_forward_hook(lambda layer, *_: kept.append(layer.weight.square().sum()))
    for loss, penalty in zip([pair.loss(), pair.loss()], kept):
        (loss + penalty.full_tensor()).backward()
        (pair.plain_loss() + pair.plain.blocks[0].experts.weight.square().sum()).backward()
    pair.assert_same_gradients(1e-4)


@NEEDS_DTENSORS
@on_ranks(4)
def test_a_forward_makes_a_replicated_dtensor_of_a_weight_that_is_not_cut():
    from torch.distributed._tensor import DTensor, Replicate

    def add_product(block, _, result):
        weight, scale = block.experts.weight, block.norm.weight
        if is_dtensor(weight):
            scale = DTensor.from_local(scale, weight.device_mesh, [Replicate()], run_check=False)
        return result + whole((weight * scale).square().sum()) * torch.arange(6.0, device=device()) / 50

    pair = Pair("experts")
    for module in pair.model.module, pair.plain:
        module.blocks[0].register_forward_hook(add_product)
    pair.backward()
    pair.assert_same_gradients(1e-4)


@pytest.mark.skipif(TORCH < (2, 8), reason="earlier compilers know too little of DTensors")
@cases(BOTH)
@on_ranks(4)
def test_a_compiled_model(layout):
    def wrap(module, **options):
        module.blocks[0].mlp.compile(backend="aot_eager", fullgraph=True)
        module.blocks[0].experts.compile(backend="eager")
        return anyshard.ShardedModel(module, **options)

    pair = Pair(layout, wrap=wrap)
    pair.train()
    pair.assert_same()


@cases(BOTH)
@pytest.mark.parametrize("options", [{}, {"param_dtype": "float64"}], ids=str)
@on_ranks(4)
def test_a_gradient_that_a_hook_has_kept_shows_the_average(layout, options):
    pair, kept = Pair(layout, **options), {}
    for name, parameter in pair.model.module.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda each, name=name: kept.update({name: each.grad}))
    pair.backward()
    for name, parameter in pair.plain.named_parameters():
        assert_close(whole(kept[name]).float(), parameter.grad, 1e-5, name)


@pytest.mark.parametrize("edit", [lambda weight: weight, lambda weight: weight.data, lambda weight: weight.to_local()])
@NEEDS_DTENSORS
@on_ranks(4)
def test_an_edit_of_a_slice_in_a_forward_is_an_error(edit):
    def halve(module, args):
        with torch.no_grad():
            edit(module.weight).mul_(0.5)

    pair = Pair("experts")
    pair.model.blocks[0].experts.register_forward_pre_hook(halve)
    with pytest.raises(ShardingError, match="A forward cannot edit that"):
        pair.loss()


@NEEDS_DTENSORS
@on_ranks(4)
def test_a_step_before_the_backward_is_an_error_as_unsharded():
    pair = Pair("tensor")
    loss = pair.loss()
    with torch.no_grad():
        pair.model.blocks[1].mlp.up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Skipping(nn.Module):
    """All tokens go to the first expert, and a rank that gets none does not touch its own."""

    def __init__(self):
        super().__init__()
        self.gate, self.weight, self.group = nn.Linear(4, 4), nn.Parameter(torch.randn(2, 4, 4)), None

    def forward(self, x):
        if self.group is None:
            return self.gate(x) @ self.weight[0]
        arrived = AllToAll.apply(torch.stack([self.gate(x), torch.zeros_like(x)]), self.group)
        results = arrived @ self.weight.to_local() if self.group.rank() == 0 else arrived * 0
        return AllToAll.apply(results, self.group)[0]


@NEEDS_DTENSORS
@pytest.mark.core
@on_ranks(4)
def test_a_rank_whose_experts_get_no_tokens_may_skip_them(sharding_backend):
    from torch.distributed._tensor import Shard, distribute_tensor

    module, plain = (seeded(lambda: nn.Sequential(Skipping(), Skipping())).to(device()) for _ in range(2))
    mesh, batches = mesh_of(dp=2, ep=2)["ep"], seeded(lambda: torch.randn(4, 3, 4)).to(device())
    for layer in module:
        layer.group, layer.weight = mesh.get_group(), nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
    model = anyshard.ShardedModel(module, mesh=mesh_of(world=4), units=[Skipping], backend=sharding_backend)
    for _ in range(2):
        model(batches[rank()]).square().mean().backward()
        plain(batches).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert_close(torch.tensor(ours.grad.tolist()), theirs.grad.cpu(), 1e-5)


@NEEDS_DTENSORS
@on_ranks(4)
def test_a_replicated_dtensor_whose_ranks_get_different_tokens():
    from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor

    module, plain = (seeded(lambda: nn.Linear(4, 4, bias=False)).to(device()) for _ in range(2))
    mesh, batches = mesh_of(dp=2, sp=2)["sp"], seeded(lambda: torch.randn(4, 3, 4)).to(device())
    module.weight = nn.Parameter(distribute_tensor(module.weight.data, mesh, [Replicate()]))
    model = anyshard.ShardedModel(module, mesh=mesh_of(world=4))
    model(DTensor.from_local(batches[rank()], mesh, [Shard(0)])).to_local().square().mean().backward()
    model(DTensor.from_local(batches[rank()], mesh, [Shard(0)])).square().mean().full_tensor().backward()
    (2 * plain(batches).square().mean()).backward()
    assert_close(torch.tensor(module.weight.grad.tolist()), plain.weight.grad.cpu(), 1e-5)
    with pytest.raises(ShardingError, match="The loss is a DTensor"):
        model(DTensor.from_local(batches[rank()], mesh, [Shard(0)])).square().mean().backward()


@NEEDS_DTENSORS
@on_ranks(4)
def test_an_ignored_dtensor_counts_in_the_norm():
    pair = Pair("experts", ignore=["blocks.0.experts"])
    pair.loss().backward()
    owned = [each.grad.to_local() for each in pair.model.blocks[0].experts.parameters()]
    shared = [each.grad for name, each in pair.model.module.named_parameters() if "0.experts" not in name]
    squares = sum(from_all(sum(each.square().sum().item() for each in owned)))
    expected = (squares + sum(each.square().sum().item() for each in shared)) ** 0.5
    assert pair.model.clip_grad_norm_(1e-3).item() == pytest.approx(expected, rel=1e-5)


@NEEDS_DTENSORS
@on_ranks(4)
def test_small_uncut_weights_need_no_collectives_in_each_unit(sharding_backend):
    module, plain = (seeded(lambda: nn.Sequential(*(Mlp(6, 100) for _ in range(3)))).to(device()) for _ in range(2))
    mesh, batches = mesh_of(dp=2, tp=2), seeded(lambda: torch.randn(2, 3, 6)).to(device())
    for layer in module:
        layer.spread(mesh["tp"])
    model = anyshard.ShardedModel(module, mesh=mesh["dp"], backend=sharding_backend)
    gathers, reductions = count_calls(model, "gather"), count_calls(model, "reduce")
    model(batches[rank() // 2]).square().mean().backward()
    plain(batches).square().mean().backward()
    assert (len(gathers), len(reductions)) == (1 + 3 + 2, 1 + 3)
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert_close(torch.tensor(ours.grad.tolist()), theirs.grad.cpu(), 1e-5)
