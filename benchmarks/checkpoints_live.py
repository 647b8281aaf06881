"""`save` and `load` beside torch's distributed checkpoint, on the same FSDP2 model with AdamW state.

torchrun --standalone --nproc-per-node 2 benchmarks/checkpoints_live.py
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import anyshard


def build(options):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(options.width, options.width) for _ in range(options.layers)))


def with_state(model, options, device):
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, options.width, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    anyshard.init()
    ours = anyshard.ShardedModel(build(options), backend="fsdp2")
    device = next(ours.parameters()).device
    theirs = build(options).to(device)
    for module in (*theirs, theirs):
        fully_shard(module)
    our_optimizer, their_optimizer = (with_state(model, options, device) for model in (ours, theirs))
    folders = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    (folder,) = folders

    def their_state():
        return dict(zip(("model", "optimizer"), get_state_dict(theirs, their_optimizer)))

    def their_load():
        state = their_state()
        dcp.load(state, checkpoint_id=f"{folder}/dcp")
        set_state_dict(theirs, their_optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    calls = {
        "`model.save`": lambda: ours.save(f"{folder}/ours", optimizer=our_optimizer),
        "`dcp.save`": lambda: dcp.save(their_state(), checkpoint_id=f"{folder}/dcp"),
        "`model.load`": lambda: ours.load(f"{folder}/ours", optimizer=our_optimizer),
        "`dcp.load`": their_load,
        "`model.save(blocking=False)`, until it returns": lambda: ours.save(
            f"{folder}/background", optimizer=our_optimizer, blocking=False
        ),
    }
    seconds = {label: [] for label in calls}
    for _ in range(options.rounds + 1):
        for label, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            result = call()
            dist.barrier()
            seconds[label].append(time.perf_counter() - start)
        result.result()
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            os.sync()
    if dist.get_rank() == 0:
        size = 3 * 4 * options.layers * options.width * (options.width + 1) / 2**20
        print(f"{size:,.0f} MiB on {dist.get_world_size()} ranks, {device.type}, torch {torch.__version__}")
        print("| Call | Median time (range) |\n|---|---|")
        for label, (_, *runs) in seconds.items():  # the first round warms up
            print(f"| {label} | {statistics.median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f}) |")
        print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
