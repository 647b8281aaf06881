"""Gradients, optimizer state and foreign memory that other code has: each script gives DDP's result."""

import contextlib
import io
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard import ShardedModel, ShardingError
from anyshard.ranks import rendezvous
from anyshard.tensors.tensor import GlobalTensor
from parity import TORCH, WIDTH, seeded, vectors
from ranks import device, on_gpu, on_ranks, rank
from under_ddp import assert_same, plain

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.9))  # a scalar is never split

    def forward(self, x):
        return self.gain * super().forward(x).tanh()


def stack():
    return seeded(lambda: nn.Sequential(Layer(), Layer(), Layer())).to(device())


def loss(model, index):
    return model(vectors(index, rank())).square().mean()


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.2, momentum=0.5)


def train(model, optimizer=None, extra=lambda: 0):
    optimizer = optimizer or sgd(model)
    for step in range(3):
        optimizer.zero_grad()
        (loss(model, step) + extra()).backward()
        optimizer.step()
    return list(model.parameters())


def gradients(module):
    return [each.grad for each in module.parameters()]


def give_bucket(module):
    sizes = [each.numel() for each in module.parameters()]
    bucket = torch.zeros(sum(sizes), device=device())
    for parameter, piece in zip(module.parameters(), bucket.split(sizes)):
        parameter.grad = piece.view(parameter.shape)
    return bucket


def train_with_bucket(model, bucket):
    seen, optimizer = [], sgd(model)
    for step in range(3):
        bucket.zero_()
        with model.no_sync():
            loss(model, 9).backward()
            seen.append(plain(bucket))
            bucket.mul_(step)
            loss(model, 8).backward()
        loss(model, step).backward()
        seen.append(plain(bucket))
        optimizer.step()
    return seen, list(model.parameters())


@script
def early_bucket(wrap):
    bucket = give_bucket(module := stack())
    return train_with_bucket(wrap(module), bucket)


@script
def late_bucket(wrap):
    return train_with_bucket(model := wrap(stack()), give_bucket(model))


@script
def early_gradients_of_one_rank(wrap):
    module = stack()
    if rank() == 0:
        loss(module, 7).backward()
    kept, model = gradients(module), wrap(module)
    loss(model, 0).backward()
    return plain([kept, gradients(module)]), train(model)


@script
def kept_gradients(wrap):
    seen, model = [], wrap(stack())
    loss(model, 0).backward()
    kept = gradients(model)
    for step in range(2):
        model.zero_grad(set_to_none=False)
        with model.no_sync():
            loss(model, 1).backward()
        seen += [plain(kept)] if step == 0 or rank() == 0 else []
        loss(model, 2).backward()
        seen.append(plain(kept))
    return seen


@script
def gradients_taken_after_no_sync(wrap):
    model = wrap(stack())
    with model.no_sync():
        loss(model, 0).backward()
        kept = gradients(model) if rank() == 0 else []
        loss(model, 1).backward()
    seen = plain(kept)
    loss(model, 2).backward()
    return seen, kept, gradients(model)


@script
def uneven_micro_batches(wrap):
    model = wrap(stack())
    optimizer = sgd(model)
    for step, count in enumerate([2, 2, 2 + rank(), 1 + 2 * rank(), 3 - rank(), 2]):
        optimizer.zero_grad()
        for index in range(count):
            with model.no_sync() if index < count - 1 else contextlib.nullcontext():
                penalty = model.module[1].weight.square().sum() if step == 2 else 0
                (loss(model, index) + 0.1 * penalty).backward()
        optimizer.step()
    return list(model.parameters())


@script
def two_models_with_buckets_in_one_pass(wrap):
    modules = stack(), stack()
    buckets, (first, second) = list(map(give_bucket, modules)), map(wrap, modules)
    with first.no_sync(), second.no_sync():
        second(first(vectors(0, rank()))).sum().backward()
    loss(first, 1).backward()
    seen = plain(buckets)
    second(first(vectors(2, rank()))).sum().backward()
    return seen, buckets


@script
def early_optimizer_state(wrap):
    optimizer = sgd(module := stack())
    module(vectors()).sum().backward()
    optimizer.step()
    buffers = [state["momentum_buffer"] for state in optimizer.state_dict()["state"].values()]
    kept = [*buffers[:3], buffers[3][1]]
    del buffers
    return train(wrap(module), optimizer), kept


@script
def a_teacher_on_the_same_memory(wrap):
    student, teacher = stack(), stack().requires_grad_(False)
    teacher[0].gain.requires_grad_()  # DDP wants one
    for theirs, ours in zip(teacher.parameters(), student.parameters()):
        theirs.data = ours.data
    student, teacher = wrap(student), wrap(teacher)
    train(student)
    with torch.no_grad():
        teacher.module[1].weight.mul_(0.5)
        return teacher(vectors()), student(vectors())


@script
def memory_of_arrays(wrap):
    if on_gpu():
        return None
    module, arrays = stack(), [np.full((WIDTH, WIDTH), 0.1, "float32") for _ in range(2)]
    module[0].weight.data = torch.from_numpy(arrays[0])
    model = wrap(module)
    module[1].weight.data = torch.from_numpy(arrays[1])
    train(model)
    for array in arrays:
        array[0] *= 0.5
    return train(model), [torch.tensor(array) for array in arrays]


@script
def early_views_in_the_graph(wrap):
    module = stack()
    turned, row = module[0].weight.t(), module[1].weight[2]
    return train(wrap(module), extra=lambda: (vectors(0, rank()) @ turned * row).mean()), turned


@pytest.mark.parametrize("options", [{}, {"backend": "ddp", "find_unused_parameters": True}], ids=["split", "whole"])
@on_ranks(2)
def test_as_under_ddp(options):
    rendezvous.PATIENCE = 0.2
    for each in SCRIPTS:
        expected = plain(each(DistributedDataParallel))
        actual = plain(each(lambda module: ShardedModel(module, **options)))
        assert_same(actual, expected, 1e-5, each.__name__)


@pytest.mark.parametrize("backend", ["auto", "ddp"])
@on_ranks(2)
def test_a_hook_may_leave_no_sync_within_the_pass(backend):
    def replay(_):
        for index in range(2 + rank()):
            with torch.enable_grad(), model.no_sync() if index < 1 + rank() else contextlib.nullcontext():
                loss(model, index).backward()

    model, expected = ShardedModel(stack(), backend=backend), stack()
    start = torch.ones((), device=device(), requires_grad=True)
    start.register_hook(replay)
    rendezvous.PATIENCE = 0.05
    time.sleep(0.5 * rank())  # so that they begin apart
    start.backward()
    for owner, index in (0, 0), (0, 1), (1, 0), (1, 1), (1, 2):
        (expected(vectors(index, owner)).square().mean() / 2).backward()
    assert_same(plain(gradients(model)), plain(gradients(expected)), 1e-5, "gradients")


@on_ranks(2)
def test_memory_with_other_strides_follows_a_weight():
    model, kept = ShardedModel(stack()), torch.eye(WIDTH, device=device())
    model.module[1].weight.data = kept.t()
    train(model)
    assert torch.equal(kept.t(), model.module[1].weight)


@pytest.mark.skipif(TORCH < (2, 2), reason="older releases cannot turn a tensor into a global one, and keep a copy")
@on_ranks(2)
def test_no_whole_copy_stays_for_memory_that_nothing_else_has(tmp_path):
    optimizer = sgd(module := stack())
    module(vectors()).sum().backward()
    optimizer.step()
    kept = optimizer.state[module[0].weight]["momentum_buffer"]
    torch.save(module[1].weight.data, file := io.BytesIO())
    module[1].weight.data = torch.load(io.BytesIO(file.getvalue()))
    torch.save(module[2].weight.data, path := tmp_path / str(rank()))
    module[2].weight.data = torch.load(str(path), mmap=True)
    train(model := ShardedModel(module), optimizer)
    assert type(kept) is GlobalTensor and not model._sharded.synchronizer.mirrors.storages


@pytest.mark.skipif(TORCH < (2, 2), reason="on older releases the parameter stays the graph's leaf")
@on_ranks(2)
def test_a_result_from_before_the_wrap_is_refused_in_backward():
    module = stack()
    early = module[0].weight.sum()
    model = ShardedModel(module)
    with pytest.raises(ShardingError, match=r"'0\.weight' before the model was wrapped"):
        (loss(model, 0) + early).backward()


@on_ranks(2)
def test_one_step_on_two_weights_that_share_memory_is_refused():
    first, second = stack(), stack()
    second[0].weight.data = first[0].weight.data
    both = nn.ModuleList([ShardedModel(first), ShardedModel(second)])
    (loss(both[0], 0) + loss(both[1], 1)).backward()
    with pytest.raises(ShardingError, match="one call has changed both"):
        sgd(both).step()


@pytest.mark.parametrize("capturable", [False, True])
@on_ranks(2)
def test_step_counts_that_differ_are_an_error(capturable):
    model = ShardedModel(stack())
    optimizer = torch.optim.Adam(model.parameters(), capturable=capturable and on_gpu())
    train(model, optimizer)
    optimizer.state[model.module[1].weight]["step"] += 50 * rank()
    with pytest.raises(ShardingError, match=r"settings or state differ|optimizer\.step\(\) was given a scalar"):
        train(model, optimizer)
