"""What keeps a rank's work from growing with the job. With two children per rank, seven ranks make three levels."""

import collections
import pickle
import random
import time

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardingError
from anyshard.ranks import tree
from anyshard.ranks.arrivals import Arrivals
from anyshard.ranks.referee import Arrival, Attendance, Urgency, Wish
from parity import SHARDING_BACKENDS
from ranks import die, on_ranks, rank, run_on_ranks
from under_ddp import Job, assert_as_under_ddp, plain, sharding


@pytest.mark.parametrize("size", [2, 5, 6, 48, 4096])
def test_each_message_finds_its_rank_in_a_few_hops(size):
    nodes = [tree.node_of(each, size) for each in range(size)]
    assert all(nodes[child.start].parent == node.rank for node in nodes for child in node.children)
    pairs = torch.randint(size, (200, 2), generator=torch.Generator().manual_seed(0)).tolist()
    for place, target in pairs:
        for _ in range(12):
            place = place if place == target else nodes[place].next_hop(target)
        assert place == target


class Wire:
    """What `Arrivals` needs of a channel. Messages on one edge keep their order, and the test picks the edge."""

    def __init__(self, rank, size, edges):
        self.rank, self.size, self.node, self.edges = rank, size, tree.node_of(rank, size), edges
        self.handlers, self.on_tick = {}, []

    def post(self, peer, kind, body=None):
        self.edges[self.rank, peer].append((kind, pickle.dumps(body)))


class Network:
    def __init__(self, size, seed=0):
        self.edges, self.random = collections.defaultdict(collections.deque), random.Random(seed)
        self.wires = [Wire(each, size, self.edges) for each in range(size)]
        self.ranks = [Arrivals(wire, "test", dict) for wire in self.wires]
        self.handled = collections.Counter()

    def deliver_one(self):
        busy = [edge for edge, messages in self.edges.items() if messages]
        if busy:
            sender, receiver = self.random.choice(busy)
            kind, body = self.edges[sender, receiver].popleft()
            self.wires[receiver].handlers[kind](sender, pickle.loads(body))
            self.handled[receiver] += 1
        return bool(busy)


def arrival(urgency, call, wish=Wish.STAY):
    return pickle.dumps(tuple(Arrival(int(urgency), call, None, int(wish), False, {}, (), False, 0, None)))


def test_no_rank_handles_more_messages_in_a_larger_job():
    network, outcomes = Network(500), []
    for each in network.random.sample(network.ranks, 500):
        each.arrive(arrival(Urgency.REQUIRED, "step"), outcomes.append, False)
    while network.deliver_one():
        pass
    assert [outcome for outcome, _ in outcomes] == [Attendance.TOGETHER] * 500
    assert max(network.handled.values()) == tree.CHILDREN + 1


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_come_and_go_in_any_order_agree_on_each_meeting(seed, monkeypatch):
    """Each makes lone reads, and leaves waits as for a signal, on its way through ten steps."""
    monkeypatch.setattr(tree, "CHILDREN", 2)
    network, size = Network(9, seed), 9
    steps, waiting, draw = [0] * size, {}, network.random

    def hear(me, verdict):
        urgency, call = waiting.pop(me)
        if verdict[0] == Attendance.TOGETHER and urgency == Urgency.REQUIRED:
            assert all(done > steps[me] or waiting.get(each, (0, call))[1] == call for each, done in enumerate(steps))
            assert all(each in waiting or each == me or done > steps[me] for each, done in enumerate(steps))
            steps[me] += 1
        else:
            assert verdict[0] == Attendance.LEFT or urgency == Urgency.READ

    for _ in range(20_000):
        me = draw.randrange(size)
        if draw.random() < 0.6:
            network.deliver_one()
        elif me not in waiting and steps[me] < 10:
            point = (Urgency.READ, f"read {me % 2}") if draw.random() < 0.2 else (Urgency.REQUIRED, f"{steps[me]}")
            waiting[me] = point
            network.ranks[me].arrive(arrival(*point), lambda verdict, me=me: hear(me, verdict), draw.random() < 0.3)
        elif me in waiting and draw.random() < 0.02:
            network.ranks[me].amend(arrival(*waiting[me], Wish.LEAVE))
    assert steps == [10] * size


def leaves_read_alone(job):
    job.train(1)
    return plain(job.module.state_dict()) if rank() in (3, 6) else None


@pytest.mark.core
@on_ranks(7)
def test_ranks_meet_read_and_vote_across_the_tree():
    tree.CHILDREN = 2
    assert_as_under_ddp(leaves_read_alone, SHARDING_BACKENDS[-1])
    roll_call = Job(sharding("ddp")).model._sharded.topology.roll_call
    assert roll_call.maxima("A vote", [rank(), -rank(), 9 * (rank() == 3)]) == [6, 0, 9]
    assert roll_call.exchange("A call", [rank() % 3]) == [[0], [1], [2], [0], [1], [2], [0]]
    assert roll_call.from_first("A call", rank() + 7) == 7


@pytest.mark.parametrize("dead", [1, 4])
def test_all_hear_of_a_death_across_the_tree(dead):
    def job():
        tree.CHILDREN = 2
        model = Job(sharding(SHARDING_BACKENDS[-1])).model
        dist.barrier()
        if rank() == dead:
            time.sleep(0.5)
            die()
        with pytest.raises(ShardingError, match=f"Rank {dead} has died"):
            model.save("never written")

    run_on_ranks(6, job, may_die=[dead], timeout=60)
