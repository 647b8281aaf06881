"""Move one run of finetune_gpt2.py across three backends, and compare it with an unsharded run."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import finetune_gpt2 as script
import torch
from rich.console import Console
from rich.table import Table

LEGS = [("fairscale", 2), ("fsdp1", 3), ("fsdp2", 2)]
# Rounding differs with the order of sums. A wrong gradient scale moves the norm by a third or more.
TOLERANCE = {"loss": 1e-4, "norm": 1e-3}


def train_unsharded(name, steps, device):
    model, rows = script.load(name)
    optimizer = torch.optim.AdamW(script.groups(model.to(device)), **script.SETTINGS)
    for step in range(steps):
        batch = script.global_batch(rows, step).to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        # In fp64: summed in fp32 on the CPU, the norm of 38 million embedding entries is itself off.
        norm = torch.stack([p.grad.double().norm() for p in model.parameters()]).norm().item()
        for parameter in model.parameters():
            parameter.grad *= min(1.0, 1 / (norm + 1e-6))
        optimizer.step()
        optimizer.zero_grad()
        print(f"  step {step + 1}: loss {loss.item():.4f}", flush=True)
        yield {"loss": loss.item(), "norm": norm}


def train_sharded(name, steps_per_leg, device, console):
    with tempfile.TemporaryDirectory() as run:
        for leg, (backend, ranks) in enumerate(LEGS, 1):
            console.print(f"[bold]{'Resuming' if leg > 1 else 'Starting'} on {backend} with {ranks} ranks")
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
            flags = ["--model", name, "--backend", backend, "--steps", str(leg * steps_per_leg), "--device", device]
            command = [*launcher, "--local_addr=127.0.0.1", script.__file__, *flags, "--output", run]
            if subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}, timeout=1800).returncode:
                sys.exit(f"The run on {backend} failed.")
        return json.loads(Path(run, "log.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a local folder")
    parser.add_argument("--steps-per-backend", type=int, default=3)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() >= max(ranks for _, ranks in LEGS) else "cpu"
    console = Console(width=110)

    console.print(f"[bold]Unsharded, in one process, on {device}")
    plain = list(train_unsharded(args.model, len(LEGS) * args.steps_per_backend, device))
    sharded = train_sharded(args.model, args.steps_per_backend, device, console)

    table = Table("step", "backend", "each rank's share", "loss", "unsharded", "gradient norm", "unsharded", "")
    agreements = []
    for step, (ours, theirs) in enumerate(zip(sharded, plain), 1):
        agreements.append(all(math.isclose(ours[key], theirs[key], rel_tol=limit) for key, limit in TOLERANCE.items()))
        shares = " ".join(f"{share:.1%}" for share in ours["shares"])
        figures = [f"{run[key]:.5f}" for key in TOLERANCE for run in (ours, theirs)]
        table.add_row(str(step), ours["backend"], shares, *figures, "same" if agreements[-1] else "[red]DIFFERS")
    console.print(table)
    if len(sharded) != len(plain) or not all(agreements):
        sys.exit("The sharded run differs from the unsharded one beyond rounding.")


if __name__ == "__main__":
    main()
