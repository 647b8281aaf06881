"""What keeps costs linear in the ranks. With two children per rank, seven ranks make a tree of three levels."""

import time

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardingError
from anyshard.ranks import tree
from anyshard.ranks.ballot import Ballot, connect_hosts
from anyshard.ranks.rollcall import RollCall
from parity import SHARDING_BACKENDS
from ranks import die, on_ranks, rank, run_on_ranks, world
from under_ddp import Job, assert_as_under_ddp, plain, sharding


@pytest.mark.parametrize("size", [2, 32, 33, 1000, 4096])
def test_each_message_finds_its_rank_in_a_few_hops(size, monkeypatch):
    monkeypatch.setattr(tree.groups, "on_host", lambda name, *_: name)
    links = [tree.connect("", each, size) for each in range(size)]
    assert sum(len(link.members) - 1 for own in links for link in own) <= 2 * (tree.CHILDREN + 1) * size
    pairs = torch.randint(size, (200, 2), generator=torch.Generator().manual_seed(0)).tolist()
    for place, target in pairs:
        for _ in range(5):
            place = place if place == target else tree.next_hop(links[place], place, target)[1]
        assert place == target


def leaves_read_alone(job):
    job.train(1)
    return plain(job.module.state_dict()) if rank() in (3, 6) else None


@pytest.mark.core
@on_ranks(7)
def test_ranks_meet_read_and_vote_across_the_tree():
    tree.CHILDREN = 2
    assert_as_under_ddp(leaves_read_alone, SHARDING_BACKENDS[-1])
    ballot = Ballot(dist.group.WORLD, torch.device("cuda"), tree._TIME_TO_CONNECT)
    ballot.move_to_host(connect_hosts(RollCall(tuple(range(world())), rank(), 30)))
    assert ballot.maxima([rank(), -rank(), 9 * (rank() == 3)]) == [6, 0, 9]


@pytest.mark.parametrize("dead", [1, 4])
def test_all_hear_of_a_death_across_the_tree(dead):
    def job():
        tree.CHILDREN = 2
        model = Job(sharding(SHARDING_BACKENDS[-1])).model
        dist.barrier()
        if rank() == dead:
            time.sleep(0.5)
            die()
        with pytest.raises(ShardingError, match="has died"):
            model.save("never written")

    run_on_ranks(6, job, may_die=[dead], timeout=60)


@on_ranks(5)
def test_an_exchange_reads_each_value_once():
    class Counting:
        reads = 0

        def __getattr__(self, name):
            return getattr(store, name)

        def get(self, key):
            self.reads += "/value/" in key
            return store.get(key)

    roll_call = RollCall(tuple(range(world())), rank(), 30)
    store, roll_call._store = roll_call._store, Counting()
    assert roll_call.exchange("A call", [rank() % 2]) == [[0], [1], [0], [1], [0]]
    assert roll_call.from_first("A call", rank() + 7) == 7
    assert sum(roll_call.exchange("Counting", roll_call._store.reads)) == world() + 1
