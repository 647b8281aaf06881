"""A DDP script that goes wrong under `anyshard run`: with_faults.py BACKEND=FAULT ... or stock=FAULT"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

command = Path("/proc/self/cmdline").read_text().split("\0")
backend = command[command.index("--backend") + 1] if "--backend" in command else "stock"
fault = dict(each.split("=") for each in sys.argv[1:]).get(backend)
assert fault != "crash", "this run cannot run"
assert not os.path.exists("out/last.pt"), "this is another run's output"
if fault == "chance":
    torch.seed()

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
untrained = {name: each.clone() for name, each in model.module.state_dict().items()}
for step in range(1, 100):
    optimizer.zero_grad()
    model(torch.randn(4, 5)).square().mean().backward()
    if fault == "scale" and step == 2:
        model.module[2].weight.grad.mul_(2)  # which Adam would all but hide
    optimizer.param_groups[0]["lr"] = 0.0 if fault == "skip" and step == 3 else 1e-4
    if fault != "no-call" or step != 3:
        optimizer.step()
    if dist.get_rank() == 0:
        os.makedirs("out", exist_ok=True)
        torch.save(untrained if fault == "stale" else model.module.state_dict(), "out/last.pt")
