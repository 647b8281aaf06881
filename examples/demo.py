"""Move one run of finetune_gpt2.py across three backends, and compare it with an unsharded run.

It runs on your GPUs, of which one is enough. Without one it runs on a simulated GPU, which also looks for races.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import finetune_gpt2 as script
import torch
from rich.console import Console
from rich.table import Table

from anyshard.ranks import shared_gpu

EXAMPLES = Path(__file__).resolve().parent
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
            sharing = ", which share a GPU" * (device == "cuda" and shared_gpu.is_shared(ranks))
            console.print(f"[bold]{'Resuming' if leg > 1 else 'Starting'} on {backend} with {ranks} ranks{sharing}")
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
            program = [EXAMPLES / "demo_rank.py"] if device == "cuda" else [script.__file__, "--device", device]
            flags = ["--model", name, "--backend", backend, "--steps", str(leg * steps_per_leg), "--output", run]
            command = [*launcher, "--local_addr=127.0.0.1", *program, *flags]
            if subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}, timeout=1800).returncode:
                sys.exit(f"The run on {backend} failed.")
        return json.loads(Path(run, "log.json").read_text())


def why_no_simulator():
    if sys.platform != "linux":
        return "it needs Linux"
    if torch.version.cuda or torch.version.hip:
        return "it needs a CPU build of torch"
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "it needs g++"
    return "this process has a GPU already" if torch.cuda.is_available() else None


def run_on_simulator(args, console):
    """The launcher fails if any process saw a race, even one that has ended since."""
    model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    flags = ["--model", model, "--steps-per-backend", str(args.steps_per_backend), "--device", "cuda"]
    command = [sys.executable, "-m", "tests.simulator", "--gpus", "1", EXAMPLES / "demo.py", *flags]
    if subprocess.run(command, cwd=EXAMPLES.parent).returncode:
        sys.exit("The demo failed on the simulated GPU. For plain CPU ranks, pass --device cpu.")
    console.print("[bold]The simulated GPU saw no race. It is not a real GPU: see docs/simulator.md.")


def describe(device):
    if device == "cpu":
        return "the CPU"
    return "a simulated GPU" if shared_gpu.is_simulated() else torch.cuda.get_device_name()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a local folder")
    parser.add_argument("--steps-per-backend", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "simulated", "cpu"), help="by default the first that is there")
    args = parser.parse_args()
    console, obstacle = Console(width=110), why_no_simulator()
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu" if obstacle else "simulated")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Pass --device simulated, or --device cpu.")
    if device == "simulated":
        if obstacle:
            parser.error(f"the simulated GPU cannot run: {obstacle}.")
        return run_on_simulator(args, console)
    if device == "cpu" and not args.device:
        console.print(f"There is no GPU, and the simulated GPU cannot run: {obstacle}.")

    console.print(f"[bold]Unsharded, in one process, on {describe(device)}")
    plain = list(train_unsharded(args.model, len(LEGS) * args.steps_per_backend, device))
    if device == "cuda":
        torch.cuda.empty_cache()  # the ranks need the room
    sharded = train_sharded(args.model, args.steps_per_backend, device, console)

    table = Table("step", "backend", "each rank's share", "loss", "unsharded", "gradient norm", "unsharded", "")
    table.title = f"On {describe(device)}"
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
