"""Ranks that by the mesh work on one batch must have the same inputs and gradients, and not only in the first step."""

import copy
import types

import pytest
import torch

import anyshard
import simulator
from anyshard import ShardingError
from meshes.by_hand import Case, batch, gather, loss_on
from meshes.layers import NEEDS_DTENSORS, Mlp, mesh_of
from parity import SHARDING_BACKENDS, assert_close, seeded
from ranks import device, on_ranks, rank

pytestmark = NEEDS_DTENSORS


def other_inputs():
    return pytest.raises(ShardingError, match=r"Ranks 0 and 1 have different inputs of .*by the mesh they work on one")


def parallel(mesh, first=None, last=None, **options):
    """Columns and then rows, whose bias is not cut. Gives the plain model too."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plain = seeded(lambda: WithExtra(4, 4)).to(device())
    plan = {"up": first or ColwiseParallel(), "down": last or RowwiseParallel()}
    module = parallelize_module(copy.deepcopy(plain), mesh["tp"], plan)
    return anyshard.ShardedModel(module, mesh=mesh["dp"], **options), plain


def assert_gradients_of_two_batches(model, plain):
    (sum(loss_on(plain, index) for index in range(2)) / 2).backward()
    for (name, ours), expected in zip(model.named_parameters(), plain.parameters()):
        assert_close(torch.tensor(ours.grad.tolist()), expected.grad.cpu(), 1e-5, name)


@pytest.mark.core
@pytest.mark.parametrize("backend", SHARDING_BACKENDS)
@on_ranks(4)
def test_a_sampler_over_all_ranks_is_an_error_under_tensor_parallelism(backend):
    """The sum after the rows mixes the batches, and so the bias gets equal gradients."""
    mesh = mesh_of(dp=2, tp=2)
    for only_bias in False, True:
        model, _ = parallel(mesh, backend=backend)
        for name, each in model.named_parameters():
            each.requires_grad = not only_bias or name == "down.bias"
        for _ in range(2):  # it stays one
            with other_inputs():
                loss_on(model, rank()).backward()


@on_ranks(4)
def test_steps_on_dummy_data_hide_nothing():
    mesh = mesh_of(dp=2, tp=2)
    for steps in 1, 3:
        model, _ = parallel(mesh)
        for _ in range(steps):
            loss_on(model, 0).backward()
        with other_inputs():
            loss_on(model, rank()).backward()


@on_ranks(4)
def test_gradients_of_zero_and_overflows_hide_nothing():
    mesh = mesh_of(dp=2, cut=2)
    for scale in 0, float("inf"):
        with other_inputs():
            (scale * loss_on(Case(mesh, "all_to_all", "dp").model, rank())).backward()
        model = Case(mesh, "all_to_all", "dp", trust_mesh=True).model
        (scale * loss_on(model, rank())).backward()
        with pytest.raises(ShardingError, match="different gradients of 'stem"):
            loss_on(model, rank()).backward()


@on_ranks(4)
def test_an_overflow_on_one_peer_is_left_to_the_scaler():
    model, _ = parallel(mesh_of(dp=2, tp=2))
    (loss_on(model, rank() // 2) * (float("inf") if rank() == 1 else 1)).backward()
    assert not model.clip_grad_norm_(1.0).isfinite()


@on_ranks(4)
def test_any_kind_of_batch_is_compared():
    class Image(torch.Tensor):
        pass

    mesh = mesh_of(dp=2, cut=2)
    for pack in lambda x: types.SimpleNamespace(x=x), lambda x: x.as_subclass(Image), lambda x: x.requires_grad_() * 1:
        case = Case(mesh, "columns_and_rows", "dp")
        case.model.module.stem.register_forward_pre_hook(lambda _, args: args[0].as_subclass(torch.Tensor))
        loss = case.model(pack(batch(rank() // 2))).square().mean()
        case.assert_right(loss, [loss_on(case.plain, index) for index in range(2)])
        with other_inputs():
            (0 * case.model(pack(batch(rank()))).sum()).backward()
    model, _ = parallel(mesh_of(dp=2, tp=2))
    model.module.up.register_forward_pre_hook(lambda _, args: batch(args[0]), prepend=True)
    with pytest.raises(ShardingError, match="their inputs have no tensor"):
        loss = model(rank()).square().mean()
        loss.backward()


class WithExtra(Mlp):
    def forward(self, x, extra=None):
        return super().forward(x)


@on_ranks(4)
def test_what_is_equal_hides_nothing_that_is_not():
    mesh = mesh_of(dp=2, tp=2)
    sparse = [] if simulator.is_active() else [torch.Tensor.to_sparse]  # the simulated GPU has no sparse tensors
    for pack in lambda x: types.SimpleNamespace(x=x), *sparse:
        model, _ = parallel(mesh)
        model(batch(0), pack(batch(1))).sum().backward()
        with other_inputs():
            model(batch(0), pack(batch(rank()))).sum().backward()
    model, _ = parallel(mesh)
    with other_inputs():
        (loss_on(model, rank()) + loss_on(model, 0)).backward()


@on_ranks(4)
def test_the_result_of_another_parallel_model_is_an_input():
    mesh = mesh_of(dp=2, tp=2)
    (encoder, plain_encoder), (model, plain) = parallel(mesh), parallel(mesh)
    model(encoder.requires_grad_(False)(batch(rank() // 2))).square().mean().backward()
    plain.register_forward_pre_hook(lambda _, args: plain_encoder(*args))
    assert_gradients_of_two_batches(model, plain)


@on_ranks(4)
def test_targets_that_are_seeded_by_rank_are_an_error():
    model, _ = parallel(mesh_of(dp=2, tp=2))
    model.module.down.bias.requires_grad = False  # its gradients would differ
    with pytest.raises(ShardingError, match="one result, and yet their losses differ"):
        loss_on(model, rank() // 2, noise=rank()).backward()


@on_ranks(4)
def test_a_later_call_may_get_each_peers_part_of_a_result():
    model, plain = parallel(mesh_of(dp=2, tp=2))
    model.module.down(model.module.up(batch(rank() // 2)).tanh()).square().mean().backward()
    assert_gradients_of_two_batches(model, plain)


@on_ranks(4)
def test_peers_may_gather_parts_of_a_batch_for_one_loss():
    from torch.distributed._tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    mesh = mesh_of(dp=2, tp=2)
    half = batch(rank() // 2).chunk(2)[rank() % 2]
    model, plain = parallel(mesh, ColwiseParallel(input_layouts=Shard(0)))
    for _ in range(2):
        model.zero_grad()
        model(half).square().mean().backward()
    assert_gradients_of_two_batches(model, plain)

    case = Case(mesh_of(dp=2, cut=2), "columns_and_rows", "dp")
    case.model.module.stem.register_forward_pre_hook(lambda _, args: gather(args[0], case.group))
    case.assert_right(case.model(half).square().mean(), [loss_on(case.plain, index) for index in range(2)])

    # As a stage in the middle of a pipeline.
    model, plain = parallel(mesh, ColwiseParallel(input_layouts=Shard(0)), RowwiseParallel(output_layouts=Shard(0)))
    result = model(half)
    result.backward(result.detach() / result.numel())
    assert_gradients_of_two_batches(model, plain)

    # This gather comes too late.
    model, _ = parallel(mesh, ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate()))
    with other_inputs():
        loss_on(model, rank()).backward()
    # Nothing tells whether the batch's loss is the sum or the mean of these.
    model, _ = parallel(mesh, ColwiseParallel(input_layouts=Shard(0)), RowwiseParallel(output_layouts=Shard(0)))
    with other_inputs():
        (0.5 * model(half).square().mean()).backward()
