"""What DDP does unasked: buffers follow rank 0, its ignore list holds, and unused weights get no gradient."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.fsdp1 import FullyShardedDataParallel
from anyshard.ranks import rendezvous
from anyshard.state import find_param
from parity import WIDTH, Block, seeded, sgd, vector_loss, vectors
from ranks import device, on_ranks, rank
from under_ddp import assert_same, plain


def assert_as_under_ddp(script, make, backend, ours=None, **options):
    """`script` gets the wrapper, and returns what it saw. Both wrappers take `options`."""

    def outcome(model):
        return plain([script(model), list(model.module.state_dict().values())])

    expected = outcome(DistributedDataParallel(seeded(make).to(device()), **options))
    dist.barrier()
    options.pop("find_unused_parameters", None)
    actual = outcome(ShardedModel(seeded(make), backend=backend, **options, **ours or {}))
    assert_same(actual, expected, 1e-5, script.__name__)


def train(model, steps=range(3), loss=vector_loss):
    optimizer = sgd(model)
    for step in steps:
        optimizer.zero_grad(set_to_none=True)
        loss(model, step, rank()).backward()
        optimizer.step()


class Centred(nn.Linear):
    """Its buffers change the result, and each rank's batch changes them."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        result, centre = super().forward(x), self.centre.clone()
        if self.training:
            self.centre.lerp_(result.detach().mean(0), 0.5)
            self.count += 1 + rank()
        return result - centre


def centred():
    return nn.Sequential(Centred(), nn.BatchNorm1d(WIDTH), Centred())


def accumulate_and_evaluate(model):
    train(model)
    for step in range(3):
        with model.no_sync() if step < 2 else contextlib.nullcontext():
            vector_loss(model, step, rank()).backward()
    with torch.no_grad():
        return [model.eval()(vectors(step, rank())) for step in range(2)]


def two_forwards_before_one_backward(model):
    train(model, loss=lambda each, step, index: vector_loss(each, step, index) + vector_loss(each, step + 9, index))


@pytest.mark.core
@pytest.mark.parametrize("broadcasts", [True, False])
@on_ranks(3)
def test_buffers_follow_rank_0_when_ddps_would(backend, broadcasts):
    assert_as_under_ddp(accumulate_and_evaluate, centred, backend, broadcast_buffers=broadcasts)
    make = lambda: nn.Sequential(Centred(), Centred())  # noqa: E731
    assert_as_under_ddp(two_forwards_before_one_backward, make, backend, broadcast_buffers=broadcasts)


def accumulate_after_a_delay(model, be_late):
    be_late()
    with model.no_sync():
        vector_loss(model, 5, rank()).backward()
    vector_loss(model, 6, rank()).backward()
    return [parameter.grad for parameter in model.parameters()]


def edit_after_a_delay(model, be_late):
    be_late()
    model.module[0].centre.fill_(1 + rank())
    with torch.no_grad():
        return [model(vectors(step, rank())) for step in range(2)]


def many_forwards_after_a_delay(model, be_late):
    be_late()
    return [model.module[0].centre.clone() for step in range(7) if model(vectors(step, rank())) is not None]


@pytest.mark.parametrize("late", [0, 1])
@on_ranks(3)
def test_a_late_rank_changes_no_buffer(late):
    rendezvous.PATIENCE = 0.05

    def script(model):
        seen, delay = [], 0.5 * (isinstance(model, ShardedModel) and rank() == late)
        for habit in accumulate_after_a_delay, edit_after_a_delay, many_forwards_after_a_delay:
            train(model, range(2))
            seen.append(plain(habit(model, lambda: time.sleep(delay))))
        return seen

    assert_as_under_ddp(script, centred, "auto")


@on_ranks(2)
def test_another_rank_may_evaluate_alone_while_the_first_is_in_a_barrier():
    rendezvous.PATIENCE = 0.05
    model = ShardedModel(seeded(centred), timeout=20)
    train(model)
    if rank() == 1:
        with torch.no_grad():
            assert model.eval()(vectors()).isfinite().all()
    dist.barrier()
    train(model.train())


@on_ranks(2)
def test_rank_0_may_evaluate_alone_in_between(backend):
    def script(model):
        train(model, range(2))
        seen = None
        if rank() == 0:
            with torch.no_grad():
                seen = (model if isinstance(model, ShardedModel) else model.module).eval()(vectors())
        train(model.train(), range(2, 4))
        return seen

    assert_as_under_ddp(script, centred, backend)


@on_ranks(2)
def test_buffers_that_grow_apart_are_an_error_that_names_the_option():
    model = ShardedModel(seeded(centred))
    model.module[0].register_buffer("cache", torch.zeros(1 + rank(), device=device()))
    with pytest.raises(ShardingError, match="broadcast_buffers=False"):
        model(vectors())


def with_own_experts():
    module = nn.Sequential(Block(), seeded(Centred, 1 + rank()), Block())
    module._ddp_params_and_buffers_to_ignore = ["1.weight", "1.bias", "1.centre", "1.count"]
    torch.manual_seed(0)
    module[2] = Block()
    return module


@pytest.mark.core
@on_ranks(2)
def test_what_ddp_is_told_to_ignore_stays_each_ranks_own(backend):
    assert_as_under_ddp(train, with_own_experts, backend)


@on_ranks(2)
def test_ignored_parameters_train_and_are_averaged_over_time(kind):
    model, average = (ShardedModel(seeded(with_own_experts), parameters=kind) for _ in range(2))
    optimizer, start = model.optimizer(torch.optim.SGD, lr=0.1), model.module[1].weight.detach().clone()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    vector_loss(model, 0, rank()).backward()
    optimizer.step()
    average.update_ema(model, 0.5)
    assert not torch.equal(model.module[1].weight, start)
    torch.testing.assert_close(average.module[1].weight, (start + model.module[1].weight) / 2)


@on_ranks(2)
def test_the_drop_ins_for_fsdp_do_not_read_the_list():
    model = FullyShardedDataParallel(seeded(with_own_experts))
    assert all(map(find_param, model.parameters()))


@on_ranks(2)
def test_real_ddp_around_such_a_model_leaves_the_same_alone():
    expected = DistributedDataParallel(seeded(with_own_experts).to(device()))
    actual = DistributedDataParallel(ShardedModel(seeded(with_own_experts)).module)
    for each in expected, actual:
        train(each)
    assert_same(plain(actual.state_dict()), plain(expected.state_dict()), 1e-5, "weights")


@on_ranks(2)
def test_a_save_never_drops_ignored_parameters(tmp_path):
    model = ShardedModel(seeded(with_own_experts))
    model.save(tmp_path / "last")
    other = ShardedModel(seeded(with_own_experts, 4))
    other.load(tmp_path / "last")
    assert_same(plain(other.state_dict()), plain(model.state_dict()), 0, "weights")


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.heads = nn.ParameterList(torch.randn(WIDTH) for _ in range(4))
        self.blocks[1].spare = nn.Parameter(torch.randn(3, 5))

    def forward(self, x, head):
        return (self.blocks(x) * self.heads[head]).square().mean()


@pytest.mark.core
@pytest.mark.filterwarnings("error:anyshard")
@on_ranks(3)
def test_a_parameter_that_no_rank_used_gets_no_gradient(backend, kind):
    """Each rank takes a head, and some step takes each. Decay and momentum would move the others."""
    seen = []

    def loss(model, step, index):
        return model(vectors(step, index), (index * step) % 3 if step < 4 else 3)

    def script(model):
        optimizer = sgd(model)
        for step in range(6):
            optimizer.zero_grad(set_to_none=True)
            loss(model, step, rank()).backward()
            seen.append([each.grad is None for each in model.parameters()])
            optimizer.step()
        return seen[-6:]

    assert_as_under_ddp(script, Heads, backend, {"parameters": kind}, find_unused_parameters=True)
    assert len({tuple(each) for each in seen}) > 2


@on_ranks(2)
def test_an_unused_parameter_keeps_an_earlier_gradient_and_a_penaltys(sharding_backend):
    model = ShardedModel(seeded(Heads), backend=sharding_backend)
    model(vectors(0, rank()), 0).backward()
    earlier = plain(model.heads[0].grad)
    (model(vectors(1, rank()), 1) + model.heads[2].square().sum()).backward()
    assert_same(plain(model.heads[0].grad), earlier, 0, "earlier")
    assert_same(plain(model.heads[2].grad), plain(2 * model.heads[2]), 1e-6, "penalty")
    assert model.heads[3].grad is None
