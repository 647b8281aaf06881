"""A late rank costs only its lateness, and one that acts alone on purpose does not wait for the others."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyshard.ranks import rendezvous, tree
from anyshard.ranks.trail import STALL
from anyshard.tensors.remote_reads import Server
from parity import Net, pair, token_loss, tokens, train_both
from ranks import device, on_gpu, on_ranks, rank, world
from under_ddp import Job, plain, sharding

PATIENCE = rendezvous.PATIENCE


def count_fetches(patience=PATIENCE):
    rendezvous.PATIENCE = patience
    fetched, fetch = [], Server.fetch
    Server.fetch = lambda *args: fetched.append(1) or fetch(*args)
    return fetched


class WithBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))


def test_the_patience_covers_a_slow_data_loader():
    assert PATIENCE > 10


@on_ranks(3)
def test_a_delay_anywhere_moves_no_weight(sharding_backend):
    """Each is longer than any sign of a stall takes to arrive. Rank 2 is a grandchild of rank 0."""
    tree.CHILDREN = 1
    job, fetched = Job(sharding(sharding_backend), WithBuffer), count_fetches()
    late = {"forward": 0, "backward": 1, "clipping": 2, "step": 0, "reading": 1, "evaluation": 2}

    def before(place):
        time.sleep(0.8 * (rank() == late[place]))

    job.train(1)
    before("forward")
    loss = job.loss()
    dist.all_reduce(loss.detach().clone())
    before("backward")
    loss.backward()
    before("clipping")
    nn.utils.clip_grad_norm_(job.model.parameters(), 1)
    before("step")
    job.optimizer.step()
    before("reading")
    job.module.head.weight.norm()
    with torch.no_grad():
        job.model.eval()(tokens())
        before("evaluation")
        job.model(tokens())
    assert not fetched


@pytest.mark.skipif(on_gpu(), reason="it is gloo that counts sends among the collectives")
@on_ranks(3)
def test_uneven_sends_are_no_sign_that_a_slow_rank_is_elsewhere(kind):
    (model, plain_model), fetched = pair(parameters=kind), count_fetches()
    for step in range(2):
        for source in (1, 2) if rank() == 0 else ():
            dist.recv(torch.zeros(()), source)
        if rank():
            dist.send(torch.zeros(()), 0)
        time.sleep((STALL + 1) * ((rank(), step) == (0, 1)))
        train_both(model, plain_model, steps=[step])
    assert not fetched


@on_ranks(2)
def test_the_collectives_of_another_thread_are_no_such_sign():
    job, fetched, group = Job(sharding("auto")), count_fetches(), dist.new_group(backend="gloo")

    def beat():
        for _ in range(3):
            time.sleep(0.6)
            dist.all_reduce(torch.ones(1), group=group)

    job.train(1)
    (heart := threading.Thread(target=beat)).start()
    time.sleep(2 * rank())
    job.train(1)
    heart.join()
    assert not fetched


@on_ranks(3)
def test_an_evaluation_rejoins_after_a_wait_has_run_out():
    model, fetched, alone = pair()[0].eval(), count_fetches(patience=1), []
    dist.barrier()
    for step in range(12):
        time.sleep(1.5 if (rank(), step) == (0, 1) else 0.2)
        fetched.clear()
        with torch.no_grad():
            model(tokens(step))
        alone.append(bool(fetched))
    dist.barrier()
    assert alone.count(False) >= 4, alone


@pytest.mark.parametrize("others", ["a barrier", "a barrier of another group", "a barrier of two", "their next step"])
@on_ranks(3)
def test_a_lone_reader_needs_no_patience(others):
    rendezvous.PATIENCE, tree.CHILDREN = 1e6, 1
    job = Job(sharding("auto"))
    group = dist.new_group() if others.endswith("group") else None
    pair_of_ranks = dist.new_group([0, 1])
    for lone in range(2 if others.endswith("two") else world()):
        job.train(1)
        if rank() == lone:
            assert len(plain(job.module.state_dict())) > 10
            assert others.endswith("two") or token_loss(job.module, 0, 0).isfinite()
        if others.endswith("two"):
            if rank() < 2:
                dist.barrier(pair_of_ranks)
        elif others.startswith("a barrier"):
            dist.all_reduce(total := torch.ones((), device=device()), group=group)
            assert total.item() == world()
    dist.barrier()
