"""The user's other threads may read the model while it trains, and ours cause no harm."""

import concurrent.futures
import copy
import gc
import io
import logging
import os
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import anyshard
import simulator
from anyshard import ShardingError
from anyshard.tensors import turns
from parity import Net, assert_close, pair, seeded, tokens, train_both
from ranks import device, on_ranks, rank
from under_ddp import Job, assert_as_under_ddp, plain, sharding


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@on_ranks(2)
def test_a_thread_saves_a_copy_while_training_goes_on(sharding_backend):
    def script(job):
        with concurrent.futures.ThreadPoolExecutor(1) as saver:
            saves = []
            for _ in range(15):
                job.train(1)
                snapshot = copy.deepcopy([job.module.state_dict(), job.optimizer.state_dict()["state"]])
                if rank() == 0:
                    saves.append(saver.submit(reloaded, snapshot))
            return [each.result() for each in saves]

    assert_as_under_ddp(script, sharding_backend, tolerance=1e-4)


@pytest.mark.parametrize("readers", [[0], [0, 1]])
@on_ranks(2)
def test_a_logging_thread_gets_the_values_of_some_step(sharding_backend, readers):
    job, is_done, seen = Job(sharding(sharding_backend)), threading.Event(), []
    weight = job.module.blocks[1].up

    def log():
        while not is_done.is_set() and rank() in readers:
            assert all(each.detach().square().sum().isfinite() for each in job.module.parameters())
            assert all(each.norm().isfinite() for each in [p.grad for p in job.module.parameters()] if each is not None)
            seen.append(plain(weight.weight))

    history = [plain(weight.weight)]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        logger = pool.submit(log)
        try:
            history += job.train(25, after_step=lambda: weight.weight)
        finally:
            is_done.set()
        logger.result()
    dist.barrier()
    assert seen or rank() not in readers
    assert all(any(torch.equal(each, known) for known in history) for each in seen)


@pytest.mark.core
@on_ranks(2)
def test_another_thread_reads_and_evaluates_in_the_middle_of_a_forward(sharding_backend):
    model, plain_model = pair(backend=sharding_backend, param_dtype="fp64")
    seen, trainer = [], threading.current_thread()

    @torch.no_grad()
    def look():
        return plain(model.state_dict()), plain(model.module.blocks[1].up.weight), plain(model(tokens()))

    def meanwhile(*_):
        if rank() == 0 and threading.current_thread() is trainer and not seen:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                seen.extend(pool.submit(look).result())

    expected = plain(plain_model.state_dict()), plain(plain_model(tokens()))
    model.module.blocks[1].up.register_forward_hook(meanwhile)
    train_both(model, plain_model)
    if seen:
        torch.testing.assert_close(seen[:2], [expected[0], expected[0]["blocks.1.up.weight"]])
        assert_close(seen[2].float(), expected[1])


@on_ranks(2)
def test_another_thread_sees_the_real_optimizer_during_its_step():
    def script(job):
        optimizer, weight, seen = job.optimizer, job.module.head.weight, []

        def look():
            shapes = [tuple(each.shape) for each in optimizer.param_groups[0]["params"]]
            return shapes, [tuple(each.shape) for each in optimizer.state[weight].values()]

        def meanwhile(frame, event, _):
            if event == "call" and frame.f_code.co_name == "sgd":  # torch's own, in the middle of the step
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    seen.append(pool.submit(look).result())

        job.train(1)
        sys.setprofile(meanwhile)
        job.train(2)
        sys.setprofile(None)
        return seen[0], seen[-1]

    assert_as_under_ddp(script, "auto")


@on_ranks(2)
def test_a_thread_that_logs_tensors_never_blocks_training():
    """It formats them under the handler's lock, which the training thread needs for its own records."""
    turns.LONGEST_STANDSTILL, logging.raiseExceptions = 0.1, False
    logging.basicConfig(level=logging.DEBUG, stream=io.StringIO(), force=True)
    job, is_done = Job(sharding("auto")), threading.Event()
    bias = job.module.head.bias
    job.module.blocks[0].up.weight.register_hook(lambda _: logging.info("in backward"))

    def log():
        while not is_done.wait(1e-3):
            logging.info("%s %s", bias, bias.grad)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(log)
        job.train(10)
        is_done.set()
    dist.barrier()
    assert job.steps == 10


@on_ranks(2)
def test_a_model_trains_on_another_thread_than_the_one_that_built_it(kind):
    model, plain_model = pair(parameters=kind)

    def train():
        if device().type == "cuda":
            torch.cuda.set_device(device())
        train_both(model, plain_model)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(train).result()
    train_both(model, plain_model, steps=range(2, 4))


@pytest.mark.parametrize("thread", ["in_background", "call"])
@on_ranks(2)
def test_an_error_in_one_of_our_threads_reaches_every_rank(thread):
    job = Job(sharding("auto"))
    if rank() == 1:
        getattr(job.model._sharded.topology.roll_call.connection.channel, thread)(lambda: 1 / 0)
    with pytest.raises(ShardingError, match=r"(?s)On rank 1, a thread of anyshard has failed.*ZeroDivisionError"):
        job.train(1000)


@pytest.mark.simulated
@on_ranks(2)
def test_reading_touches_no_other_gpu():
    job = Job(sharding("auto"))
    job.train(1)
    for lone in range(2):
        if rank() == lone:
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(reloaded, job.module.state_dict()).result()
        dist.barrier()
    assert list(simulator.contexts()) == [rank()]


@on_ranks(2)
def test_nothing_stays_of_a_destroyed_group_and_its_models(sharding_backend):
    def trial():
        group = dist.new_group()
        job = Job(lambda module: anyshard.ShardedModel(module, backend=sharding_backend, process_group=group))
        job.train(1)
        job.module.head.bias.data.mul_(0.5)
        job.optimizer.zero_grad()
        dist.destroy_process_group(group)

    def census():
        trial()
        gc.collect()
        dist.barrier()
        for thread in threading.enumerate():
            if thread.daemon and thread.name.startswith("anyshard"):
                thread.join(30)
        for _ in range(3):  # finalizers untie further cycles
            gc.collect()
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return threading.active_count(), psutil.Process(os.getpid()).num_fds(), tensors

    first = census()
    assert [census(), census()] == [first, first]


@on_ranks(2)
def test_a_rank_that_has_dropped_its_model_still_serves_the_others():
    group = dist.new_group()
    model = anyshard.ShardedModel(seeded(Net), process_group=group)
    dist.destroy_process_group(group)
    if rank() == 1:
        del model, group
        gc.collect()
    dist.barrier()
    if rank() == 0:
        torch.testing.assert_close(plain(model.state_dict()), plain(seeded(Net).state_dict()))
    dist.barrier()
