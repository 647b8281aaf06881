"""The GPU memory that `stream_weights` takes: `torchrun --nproc-per-node 4 -m benchmarks.streaming`."""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist

import anyshard
from anyshard.dropin.transformers import from_pretrained
from anyshard.state import sharded_state_of

_MIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--buckets", type=int, nargs="+", default=[16, 64, 128], metavar="MIB")
    args = parser.parse_args()
    device = anyshard.init("cuda")
    model = from_pretrained(args.model, dtype=torch.bfloat16)
    whole = sum(param.slot.numel * param.shard.element_size() for param in sharded_state_of(model).params)
    for bucket in args.buckets:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        # As in an engine's loop, a weight is held until the next one has come.
        largest = max(weight.nbytes for _, weight in model.stream_weights(bucket=bucket * _MIB))
        peak = torch.tensor(torch.cuda.max_memory_allocated() - before, device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(
                f"With a bucket of {bucket} MiB, the fullest rank takes {peak.item() / _MIB:.0f} MiB more. The weights "
                f"have {whole / _MIB:.0f} MiB, and the largest {largest / _MIB:.0f} MiB."
            )


if __name__ == "__main__":
    main()
