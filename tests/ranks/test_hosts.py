"""The side channel between hosts, which are network namespaces of the test's own.

A rank moves into its namespace once the job's own group works, as that would with NCCL's choice of interface.
"""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import time

import pytest
import torch.distributed as dist

from anyshard import ShardedModel, ShardingError
from anyshard.ranks import bootstrap, sockets, tree
from parity import Net
from ranks import on_ranks, rank, run_on_ranks
from under_ddp import assert_as_under_ddp, plain

pytestmark = pytest.mark.unforked
needs_namespaces = pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="it needs root and iproute2")
_CLONE_NEWNET = 0x40000000
#: For each interface, the two hosts' addresses. Only "wire" connects them.
NETWORKS = {
    "IPv4": {"wire": ["10.77.0.1/24", "10.77.0.2/24"]},
    "IPv6": {"wire": ["fd77::1/64 nodad", "fd77::2/64 nodad"]},
    "link-local IPv6": {"wire": ["fe80::1/64 nodad", "fe80::2/64 nodad"]},
    "several interfaces": {
        "bridge": ["172.17.0.1/16", "172.17.0.1/16"],
        "storage": ["10.78.0.1/24", "10.78.0.2/24"],
        "wire": ["10.77.0.1/24", "10.77.0.2/24"],
    },
}


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def two_hosts(network):
    hosts = [f"anyshard-test-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            ip(f"-n {host} link set lo up")
        ip(f"link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for name, addresses in network.items():
            for host, address in zip(hosts, addresses):
                if name != "wire":
                    ip(f"-n {host} link add name {name} type veth peer name {name}-end")
                    ip(f"-n {host} link set dev {name}-end addrgenmode none up")
                ip(f"-n {host} link set dev {name} addrgenmode none up")
                ip(f"-n {host} address add {address} dev {name}")
        yield hosts


def enter(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def saves_alone(job):
    job.train(1)
    return plain(job.module.state_dict()) if rank() == 2 else None


@needs_namespaces
@pytest.mark.parametrize("network", NETWORKS)
def test_it_connects_with_no_variable_set(network):
    def job(hosts):
        dist.barrier()
        enter(hosts[rank() // 2])
        del os.environ["GLOO_SOCKET_IFNAME"]
        assert_as_under_ddp(saves_alone, "auto")

    with two_hosts(NETWORKS[network]) as hosts:
        run_on_ranks(3, job, hosts)


@needs_namespaces
def test_if_it_cannot_connect_every_rank_says_so_at_once():
    """Rank 2 cannot reach rank 1, and rank 3 waits for rank 2."""

    def job(hosts):
        tree.CHILDREN, bootstrap._SECONDS_TO_CONNECT = 1, 2
        dist.barrier()
        enter(hosts[rank() // 2])
        with pytest.raises(ShardingError, match=r"Rank 2 on .* cannot connect to rank 1 .* 10\.78\.0\.1"):
            ShardedModel(Net())

    with two_hosts({"storage": NETWORKS["several interfaces"]["storage"]}) as hosts:
        run_on_ranks(4, job, hosts, timeout=60)


@on_ranks(3)
def test_what_earlier_lives_have_left_in_the_store_misleads_nobody():
    """torchrun keeps its store when it restarts the ranks, and each host counts restarts by itself."""
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank())
    for absent in 1, 0:  # lives that ended before all had come
        if rank() != absent:
            with pytest.raises(ShardingError, match="did not call it"):
                ShardedModel(Net(), timeout=0.3)
        dist.barrier()
    for late in range(2):  # and whole ones
        time.sleep(0.2 * (rank() == late))
        ShardedModel(Net(), process_group=dist.new_group())
    assert_as_under_ddp(saves_alone, "auto")


def test_a_stranger_is_no_rank():
    with contextlib.closing(sockets.Listener()) as listener:
        invitation = listener.invite(1)
        with socket.create_connection(("127.0.0.1", invitation.port)) as stranger:
            stranger.sendall(b"x" * len(invitation.password))
            assert not listener.accept(1) and not listener.accept(1)
        with socket.create_connection(("127.0.0.1", invitation.port)) as guest:
            guest.sendall(invitation.password.encode())
            accepted = listener.accept(1) or listener.accept(1)
            assert list(accepted) == [1]
            accepted[1].close()
