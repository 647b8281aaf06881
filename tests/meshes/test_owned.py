"""Parameters that a rank owns, and sharded models on groups of their own within a sharded model."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.checkpoint import last_save
from anyshard.formats.reader import read_native
from anyshard.formats.storage import as_location
from meshes.mixtures import Mixture, assert_part_of, groups_of, own_group, plain_backward, sgd, train, weights_of
from parity import TORCH, Block, assert_close, seeded, vector_loss
from ranks import device, from_all, on_ranks, rank, run_on_ranks, world


def unevenly(index):
    return [[0], [1, 2], []][index]


def owning(seed=0, **options):
    module = Mixture(unevenly(rank()), seed)
    module.experts.register_buffer("seen", torch.full((1 + rank(),), float(seed + rank()), device=device()))
    return ShardedModel(module, ignore=["experts"], **options)


def with_inner(group, seed=0, **options):
    module = Mixture([rank() % (world() // group.size())], seed)
    for name, expert in module.experts.items():
        module.experts[name] = ShardedModel(expert, process_group=group, **options)
    return ShardedModel(module, **options)


def clippers(model):
    def in_two_steps(most, order):
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None], order)
        nn.utils.clip_grads_with_norm_(model.parameters(), most, norm)
        return norm

    def torchs(most, order):
        return nn.utils.clip_grad_norm_(model.parameters(), most, order)

    return [(model.clip_grad_norm_, 2), (torchs, 2), (torchs, math.inf), *[(in_two_steps, 2)] * (TORCH >= (2, 6))]


def assert_trains_as(model, plain, backward):
    optimizers = sgd(model), sgd(plain)
    for step, (clip, order) in enumerate(clippers(model)):
        with model.no_sync():
            vector_loss(model, 10 + step, rank()).backward()
        vector_loss(model, step, rank()).backward()
        backward((10 + step, step))
        assert_close(clip(0.05, order), nn.utils.clip_grad_norm_(plain.parameters(), 0.05, order))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_part_of(model, plain)


@pytest.mark.core
@on_ranks(3)
def test_each_ranks_own_gradient_counts_once(backend, kind):
    model = ShardedModel(Mixture(unevenly(rank())), ignore="experts", backend=backend, parameters=kind)
    plain = Mixture(range(3))

    def backward(steps):
        for step in steps:
            plain_backward(plain, unevenly, step)
        for parameter in plain.experts.parameters():  # these are not averaged
            parameter.grad *= world()

    assert len(set(from_all(str([(unit.name, len(unit.buckets)) for unit in model.plan.units])))) == 1
    assert_trains_as(model, plain, backward)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.core)])
@on_ranks(4)
def test_an_inner_model_has_the_plain_models_gradients(backend, size):
    count = world() // size
    model, plain = with_inner(own_group(groups_of(size)), backend=backend), Mixture(range(count))
    assert_trains_as(model, plain, lambda steps: [plain_backward(plain, lambda at: [at % count], s) for s in steps])
    with model.gathered():
        assert_part_of(model, plain)


@on_ranks(2)
def test_what_a_script_averages_itself_counts_as_under_ddp():
    module, plain = Mixture([0]), Mixture([0])
    module._ddp_params_and_buffers_to_ignore = [name for name, _ in module.named_parameters() if "experts" in name]
    model = ShardedModel(module)
    vector_loss(model, 0, rank()).backward()
    for parameter in module.experts.parameters():
        dist.all_reduce(parameter.grad.div_(world()))
    plain_backward(plain, lambda index: [0], 0)
    assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1), nn.utils.clip_grad_norm_(plain.parameters(), 1))


@on_ranks(3)
def test_an_overflow_in_one_ranks_own_gradient_skips_the_step_on_all():
    for model in owning(), with_inner(own_group(groups_of(1))):
        scalers = [model.grad_scaler(init_scale=4.0)]
        if TORCH >= (2, 3):
            scalers.append(torch.amp.GradScaler(device().type, init_scale=4.0))
        for scaler in scalers:
            optimizer = sgd(model)
            for overflows in True, False:
                before = weights_of(model)
                scaler.scale(vector_loss(model, 0, rank())).backward()
                if overflows and rank() == 1:
                    next(model.experts.parameters()).grad[0] = math.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                assert all(torch.equal(each, before[name]) for name, each in weights_of(model).items()) == overflows
                assert scaler.get_scale() == 2


def resume(make, folder, blocking):
    model, other = make(), make(seed=5)
    optimizer, others = (torch.optim.Adam(each.parameters()) for each in (model, other))
    train(model, optimizer, [0])
    if future := model.save(folder, optimizer, blocking=blocking):
        future.result()
    assert_part_of(make(seed=6, init=folder) if blocking else model, model, 0)
    other.load(folder, others)
    train(model, optimizer, [1])
    train(other, others, [1])
    assert_part_of(other, model, 0)
    return model


@pytest.mark.core
def test_each_rank_gets_its_own_back(backend, tmp_path):
    def save():
        model = resume(functools.partial(owning, backend=backend), tmp_path / "last", blocking=True)
        resume(functools.partial(owning, backend=backend, parameters="local"), tmp_path / "other", blocking=False)
        with pytest.raises(ShardingError, match="cannot save what the others own"):
            last_save.save(model._sharded, "save()", as_location(tmp_path / "signal"), None, None, False)
        with pytest.raises(ShardingError, match="its own state dict"):
            model.load_state_dict(model.state_dict(rank0_only=True))

    def load_on_fewer():
        with pytest.raises(ShardingError, match="as many ranks as saved it"):
            owning().load(tmp_path / "last")

    run_on_ranks(3, save)
    run_on_ranks(2, load_on_fewer)
    names = read_native(tmp_path / "last").tensors
    assert {"first.up.weight", "experts.2.up.weight@rank1", "experts.seen@rank2"} < set(names)


@on_ranks(4)
def test_inner_models_are_saved_through_the_outer(backend, tmp_path):
    def make(seed=0, init=None):
        module = Mixture([rank() % 2], seed)
        for name, expert in module.experts.items():
            module.experts[name] = ShardedModel(expert, process_group=group, backend=backend)
        return ShardedModel(module, backend=backend, init=init)

    group = own_group(groups_of(2))
    resume(make, tmp_path, blocking=True)
    with pytest.raises(ShardingError, match="values for single ranks"):
        ShardedModel(Mixture(range(2))).load(tmp_path)


@on_ranks(2)
def test_what_a_rank_owns_can_start_on_the_meta_device(tmp_path):
    model = ShardedModel(Mixture([rank()]), ignore=["experts.*"])
    model.save(tmp_path)
    assert_part_of(
        ShardedModel(Mixture([rank()]).to("meta"), ignore=["experts"], init=tmp_path, device=device()), model, 0
    )


@on_ranks(2)
def test_mistakes_are_errors_on_every_rank(tmp_path):
    with pytest.raises(ShardingError, match=r"ignore has 'experts\.1'"):
        ShardedModel(Mixture([rank()]), ignore=["experts.1"])
    with pytest.raises(ShardingError, match="which the model around it lacks"):
        inner = ShardedModel(seeded(Block), process_group=dist.group.WORLD)
        ShardedModel(nn.Sequential(inner, Block()), process_group=own_group(groups_of(1)))
    model = ShardedModel(Mixture([rank()]), ignore=["experts"])
    with pytest.raises(ShardingError, match="differ in their groups or settings"):
        model.save(tmp_path, torch.optim.SGD(model.experts.parameters(), lr=1 + rank()))
