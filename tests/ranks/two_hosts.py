"""What each rank of two_hosts.sh runs."""

import torch.distributed as dist

import anyshard
from parity import SHARDING_BACKENDS, pair, train_both

anyshard.init("cpu", timeout=200)
for backend in SHARDING_BACKENDS:
    model, plain = pair(backend=backend, strategy="hybrid")
    host = dist.get_rank() // 2
    assert model._sharded.topology.shard.ranks == (2 * host, 2 * host + 1)
    train_both(model, plain)
    if dist.get_rank() == 0:
        print(f"{backend}: shards within each host, and matches the unsharded model")
dist.barrier()
dist.destroy_process_group()
