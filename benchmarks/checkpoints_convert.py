"""Time and peak memory of `anyshard convert`, as whole processes, beside the tools that it replaces.

    python benchmarks/checkpoints_convert.py            # 1 GiB, beside torch, fairscale and cp
    python benchmarks/checkpoints_convert.py --copying  # 4 GiB, beside cp and a flush; needs 9 GiB of disk
    python benchmarks/checkpoints_convert.py --scaling  # up to 10 GiB and 256 rank files; needs 21 GiB of disk

Only child processes import torch: a child's peak memory starts at its parent's.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE = 2048  # a square fp32 tensor of 16 MiB
TENSORS_PER_GIB = 64
TENSORS_PER_UNIT = 4


def write_dcp(folder, gibibytes):
    """Runs on each of torchrun's ranks."""
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    piece = torch.randn(SIDE // mesh.size(), SIDE)
    names = (f"layers.{index}.weight" for index in range(int(gibibytes) * TENSORS_PER_GIB))
    dcp.save({"model": {name: DTensor.from_local(piece, mesh, [Shard(0)]) for name in names}}, checkpoint_id=folder)
    torch.distributed.destroy_process_group()


def write_fairscale(folder, ranks):
    """1 GiB in the layout of `local_state_dict`, from one process, as 256 ranks do not fit on one machine."""
    import torch

    Path(folder).mkdir()
    units = [f"layers.{index}" for index in range(TENSORS_PER_GIB // TENSORS_PER_UNIT)]
    flat = {
        "names": [f"{index}.weight" for index in range(TENSORS_PER_UNIT)],
        "shapes": [torch.Size((SIDE, SIDE))] * TENSORS_PER_UNIT,
        "numels": [SIDE * SIDE] * TENSORS_PER_UNIT,
        "padding": 0,
    }
    common = {"params": {"flat_param_0": flat}, "no_broadcast_optim_state": False, "shared_param_info": []}
    metadata = {"param_metadata": [{"fsdp_path": unit, **common} for unit in units], "buffer_names": []}
    for rank in range(int(ranks)):
        piece = torch.rand(sum(flat["numels"]) // int(ranks))
        weights = {f"{unit}.flat_param_0": piece + index for index, unit in enumerate(units)}
        torch.save({"model": weights, "shard_metadata": metadata}, f"{folder}/checkpoint_last-shard{rank}.pt")


def with_torch(source, target):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, target)


def with_fairscale(source, target):
    import torch
    from fairscale.nn import FullyShardedDataParallel

    shards = [torch.load(path) for path in sorted(Path(source).iterdir())]
    weights, metadata = ([shard[key] for shard in shards] for key in ("model", "shard_metadata"))
    torch.save(FullyShardedDataParallel.consolidate_shard_weights(weights, metadata), target)


def child(function, *arguments, ranks=None):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    return [sys.executable, *launcher, __file__, function.__name__, *map(str, arguments)]


def anyshard(*arguments):
    return [sys.executable, "-m", "anyshard", *map(str, arguments)]


def measure(command):
    """Seconds, CPU seconds and peak MiB."""
    os.sync()  # no run pays for what the one before left unwritten
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            output.seek(0)
            sys.exit(output.read().decode())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def race(commands, out, rounds):
    """The commands take turns, so that they meet the same noise. Each writes in the folder `out`."""
    results = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            out.mkdir()
            results[label].append(measure(command))
            shutil.rmtree(out)
    for label, runs in results.items():
        seconds, cpu, memory = zip(*runs)
        spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"| {label} | {spread} | {statistics.median(cpu):.2f} s | {max(memory):,.0f} MiB |", flush=True)
    return [statistics.median(seconds for seconds, _, _ in runs) for runs in results.values()]


def copy_and_flush(source, out):
    return ["sh", "-c", 'cp -r "$0" "$1" && sync "$1"/*/*', source, out]


def compare(source, out, rounds):
    ours = anyshard("convert", source, out / "out.safetensors")
    for label, write, theirs, name in (
        ("Distributed checkpoint", child(write_dcp, source, 1, ranks=4), with_torch, "dcp_to_torch_save"),
        ("fairscale shards", child(write_fairscale, source, 4), with_fairscale, "consolidate_shard_weights"),
    ):
        measure(write)
        their_command = child(theirs, source, out / "out.pt")
        commands = {
            "`anyshard convert` to safetensors": ours,
            "`anyshard convert` to `.pt`": anyshard("convert", source, out / "out.pt"),
            f"`{name}`": their_command,
            "`cp -r` and a flush": copy_and_flush(source, out),
        }
        seconds = race({f"{label}: {tool}": command for tool, command in commands.items()}, out, rounds)
        print(f"{name} takes {seconds[2] / seconds[0]:.1f} and {seconds[2] / seconds[1]:.1f} times as long (target: 4)")
        out.mkdir()
        for command in (ours, their_command, anyshard("diff", out / "out.safetensors", out / "out.pt")):
            measure(command)  # the last fails if the two results differ
        shutil.rmtree(out)
        shutil.rmtree(source)


def copying(source, out, rounds):
    measure(child(write_dcp, source, 4, ranks=4))
    commands = {
        "4 GiB: `anyshard convert` to safetensors": anyshard("convert", source, out / "out.safetensors"),
        "4 GiB: `anyshard convert` to our format": anyshard("convert", source, out / "out"),
        "4 GiB: `cp -r` and a flush": copy_and_flush(source, out),
    }
    *ours, copy = race(commands, out, rounds)
    print(f"anyshard takes {ours[0] / copy:.1f} and {ours[1] / copy:.1f} times as long as cp (target: at most 3)")


def scale(source, out, rounds):
    cases = {f"Distributed checkpoint, {size} GiB": child(write_dcp, source, size, ranks=4) for size in (1, 4, 10)}
    cases |= {f"fairscale, 1 GiB in {ranks} files": child(write_fairscale, source, ranks) for ranks in (4, 64, 256)}
    for label, write in cases.items():
        measure(write)
        race({label: anyshard("convert", source, out / "out.safetensors")}, out, rounds)
        shutil.rmtree(source)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--copying", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Run | Median time (range) | CPU time | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        run = scale if options.scaling else copying if options.copying else compare
        run(Path(scratch, "source"), Path(scratch, "out"), options.rounds)
    print(f"Load average: {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    children = {each.__name__: each for each in (write_dcp, write_fairscale, with_torch, with_fairscale)}
    if sys.argv[1:] and sys.argv[1] in children:
        children[sys.argv[1]](*sys.argv[2:])
    else:
        main()
