"""Peak memory per rank while a meta-device model is sharded and filled, against its share plus two units.

    torchrun --standalone --nproc_per_node=4 benchmarks/meta_init.py --backend fsdp2 [--save FOLDER | --load FOLDER]

It reads the resident size from /proc, so it needs Linux, and it measures CPU ranks.
"""

import argparse
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import anyshard


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def reset(module):
    getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()


def build(width, layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, device="meta") for _ in range(layers)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--save", help="write the filled model here")
    parser.add_argument("--load", help="fill it from this checkpoint, not by a function")
    args = parser.parse_args()
    anyshard.init("cpu")

    anyshard.ShardedModel(build(4, 2), backend=args.backend, init=reset)  # brings in the backend's imports
    imports = resident("VmRSS")
    module = build(args.width, args.layers)
    total = sum(parameter.numel() for parameter in module.parameters())
    model = anyshard.ShardedModel(module, backend=args.backend, init=args.load or reset)
    peak = torch.tensor(resident("VmHWM") - imports)
    dist.all_reduce(peak, dist.ReduceOp.MAX)

    bound = 4 * total * (1 / dist.get_world_size() + 2 / args.layers)
    if dist.get_rank() == 0:
        print(
            f"{model.backend}, {total:,} parameters, {dist.get_world_size()} ranks, from a "
            f"{'checkpoint' if args.load else 'function'}: peak {peak / 2**20:,.0f} MiB over the imports, "
            f"{peak / bound:.2f} of share plus two units ({bound / 2**20:,.0f} MiB)"
        )
    if args.save:
        model.save(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
