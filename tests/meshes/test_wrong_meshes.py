"""A mesh that would scale the gradients is an error on every rank, and the right one gives the plain model's."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard import ShardingError
from meshes.by_hand import Case, Exchange, add, batch, gather, loss_on, split
from meshes.layers import NEEDS_DTENSORS, Net, Pair, loss_of, mesh_of, split_mlps, spread, spread_experts
from parity import seeded
from ranks import device, on_ranks, rank

pytestmark = NEEDS_DTENSORS


@on_ranks(4)
def test_a_mesh_that_is_missing_or_too_small_is_an_error():
    module, mesh = seeded(Net).to(device()), mesh_of(dp=2, ep=2)
    spread_experts(module, mesh["ep"])
    before = loss_of(module, 0, rank()).item()
    for options, message in ({}, "say which ranks get different batches"), ({"mesh": mesh}, "must be one axis"):
        with pytest.raises(ShardingError, match=message):
            anyshard.ShardedModel(module, **options)
        assert loss_of(module, 0, rank()).item() == before
    model = anyshard.ShardedModel(module, mesh=mesh["dp"])
    with pytest.raises(ShardingError, match="though by the mesh they work on one batch"):
        loss_of(model, 0, rank()).backward()


@on_ranks(4)
def test_buffers_that_differ_between_ranks_with_one_batch_are_an_error():
    module = seeded(Net, rank()).to(device())
    layout = spread(module, "tensor")
    with pytest.raises(ShardingError, match="different values of the buffer 'shift'"):
        anyshard.ShardedModel(module, mesh=layout.data)


@on_ranks(4)
def test_the_axis_of_parallelize_module_within_the_mesh_is_an_error():
    module = seeded(Net).to(device())
    split_mlps(module, mesh_of(dp=2, tp=2)["tp"])
    with pytest.raises(ShardingError, match="Leave a tensor axis out"):
        loss_of(anyshard.ShardedModel(module, mesh=mesh_of(world=4)), 0, rank() // 2)


@on_ranks(4)
def test_experts_may_get_one_batch_on_all_ranks():
    for layout in "experts", "one expert each":
        pair = Pair(layout)
        for model in pair.model, pair.plain:
            (loss_of(model, 0, 0) + 0.01 * sum(each.square().sum() for each in model.parameters())).backward()
        pair.assert_same_gradients()


def too_small():
    return pytest.raises(ShardingError, match=r"Ranks \[0, 1\] seem to have one loss")


TENSOR = [
    *("columns_and_rows", "in_place", "gathered_output", "frozen_layer_last", "other_group_first", "by_sequence"),
    *("recomputed", "split_for_experts", "gathered_with_an_offset"),
]


@pytest.mark.core
@on_ranks(4)
def test_tensor_parallelism_by_hand():
    mesh = mesh_of(dp=2, cut=2)
    for way in TENSOR:
        case = Case(mesh, way, "dp")
        case.assert_right(loss_on(case.model, rank() // 2), [loss_on(case.plain, index) for index in range(2)])
        case = Case(mesh, way, "both", only_cut=way == "split_for_experts")
        with too_small():
            loss_on(case.model, rank() // 2).backward()


@on_ranks(4)
def test_other_losses_and_inputs_do_not_hide_a_tensor_axis():
    mesh = mesh_of(dp=2, cut=2)
    for way in TENSOR:
        model = Case(mesh, way, "both").model
        with too_small():
            loss_on(model, rank() // 2, noise=rank()).backward()
        with too_small():
            model(batch(rank() // 2)).backward(batch(0))
    # Each rank is given a half of the sequence, and adds a term of its own to the loss of the whole.
    case = Case(mesh, "gathered_tokens", "both")
    half = case.model(split(batch(rank() // 2), case.group))
    with too_small():
        (Exchange.apply(half, case.group, gather, split).square().mean() + half.mean()).backward()


@on_ranks(4)
def test_the_check_waits_for_a_gradient_of_a_slice():
    model = Case(mesh_of(dp=2, cut=2), "frozen_layer_last", "both").model
    for scale in 0, float("inf"):
        (scale * loss_on(model, rank() // 2)).backward()
    model.module.up.requires_grad = model.module.down.requires_grad = False
    loss_on(model, rank() // 2).backward()
    model.requires_grad_()
    with too_small():
        checkpoint(model, batch(rank() // 2).requires_grad_(), use_reentrant=True).square().mean().backward()


def shown_as_the_mean(loss):
    return loss - loss.detach() + add(loss.detach(), None) / 4


@pytest.mark.core
@on_ranks(4)
def test_experts_by_hand():
    mesh = mesh_of(dp=2, cut=2)
    for way in "all_to_all", "functional":
        case = Case(mesh, way, "both", only_cut=True)
        case.assert_right(loss_on(case.model, 0), [loss_on(case.plain, 0)])
        case = Case(mesh, way, "both", activation_checkpointing="full")
        case.assert_right(loss_on(case.model, 0, rank()), [loss_on(case.plain, 0, index) for index in range(4)])
        case = Case(mesh, way, "both")
        loss = shown_as_the_mean(loss_on(case.model, rank()))
        case.assert_right(loss, [loss_on(case.plain, index) for index in range(4)])
    case = Case(mesh, "gathered_tokens", "both")
    case.assert_right(loss_on(case.model, rank()), [loss_on(case.plain, index) for index in range(4)])
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


@on_ranks(4)
def test_a_mesh_without_the_experts_axis_is_an_error_whatever_the_inputs():
    mesh = mesh_of(dp=2, cut=2)
    for way in "all_to_all", "gathered_tokens":
        with pytest.raises(ShardingError, match=r"by the mesh they work on one batch|seem to have a loss each"):
            loss_on(Case(mesh, way, "dp", only_cut=True).model, rank()).backward()
        with pytest.raises(ShardingError, match=r"Ranks \[0, 1\] seem to have a loss each"):
            loss_on(Case(mesh, way, "dp").model, 0).backward()


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


@on_ranks(4)
def test_no_kind_of_batch_hides_the_experts_axis():
    mesh = mesh_of(dp=2, cut=2)
    for way in "all_to_all", "gathered_tokens":
        for kind in Batch, collections.UserDict, types.SimpleNamespace:
            model = Case(mesh, way, "dp", only_cut=True).model
            with pytest.raises(ShardingError, match=r"different inputs|seem to have a loss each"):
                shown_as_the_mean(model(kind(x=batch(rank()))).square().mean()).backward()
    # It draws its own data.
    model = Case(mesh, "functional", "dp", only_cut=True).model
    model.module.stem.register_forward_pre_hook(lambda *_: batch(rank()))
    with pytest.raises(ShardingError, match="never sum or gather"):
        shown_as_the_mean(loss_on(model, 0)).backward()


@on_ranks(4)
def test_experts_with_a_loss_over_all_batches():
    import torch.distributed.nn.functional as differentiable

    mesh = mesh_of(dp=2, cut=2)
    sums = [
        differentiable.all_reduce,
        lambda y: sum(differentiable.all_gather(y)),
        lambda y: differentiable.reduce(y, 0) * (2 if rank() == 0 else 0),
        lambda y: sum(differentiable.gather(y, 0)) * (2 if rank() == 0 else 0),
    ]
    for total in sums:
        case = Case(mesh, "all_to_all", "both")
        loss = total(case.model(Batch(batch(rank()))) / 4).square().mean()
        case.assert_right(loss, [(sum(case.plain(batch(index)) for index in range(4)) / 4).square().mean()])


@on_ranks(4)
def test_a_reentrant_checkpoint_hides_nothing():
    import torch.distributed.nn.functional as differentiable

    mesh = mesh_of(dp=2, cut=2)
    case = Case(mesh, "gathered_tokens", "both")
    half = case.model(split(batch(rank() // 2), case.group))
    whole = checkpoint(lambda y: Exchange.apply(y, case.group, gather, split).square().mean(), half, use_reentrant=True)
    with too_small():
        (whole + half.mean()).backward()

    case = Case(mesh, "all_to_all", "both")
    total = checkpoint(lambda y: differentiable.all_reduce(y / 4), case.model(batch(0)), use_reentrant=True)
    case.assert_right(total.square().mean(), [loss_on(case.plain, 0)])


@on_ranks(4)
def test_the_user_decides_what_cannot_be_told():
    """Both programs make the same exchanges as one for which the other mesh is right."""
    mesh = mesh_of(dp=2, cut=2)

    def experts_with_one_loss_shown(**options):
        case = Case(mesh, "gathered_tokens", "both", **options)
        loss = shown_as_the_mean(loss_on(case.model, rank()))
        case.assert_right(loss, [loss_on(case.plain, index) for index in range(4)])

    def halves_of_a_sequence_and_of_its_loss(**options):
        case = Case(mesh, "gathered_tokens", "dp", only_cut=True, **options)
        loss = case.model(split(batch(rank() // 2), case.group)).square().mean() / 2
        case.assert_right(loss, [loss_on(case.plain, index) for index in range(2)])

    for program in experts_with_one_loss_shown, halves_of_a_sequence_and_of_its_loss:
        with pytest.raises(ShardingError, match="pass trust_mesh=True"):
            program()
        program(trust_mesh=True)
