"""A training script as it was written for DDP. The README moves it to FSDP2 without an edit."""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output-dir", default="runs/ddp")
flags = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

text = torch.tensor(list(b"A sharded model behaves like the plain model, on every backend. " * 4))
blocks = [nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(12)]
net = nn.Sequential(nn.Embedding(256, 512), *blocks, nn.Linear(512, 256)).to(device)
average = copy.deepcopy(net).requires_grad_(False)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)

for step in range(1, flags.steps + 1):
    places = torch.randint(len(text) - 1, (32,))
    loss = nn.functional.cross_entropy(model(text[places].to(device)), text[places + 1].to(device))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    for mean, weight in zip(average.parameters(), net.parameters()):
        mean.lerp_(weight.detach(), 0.1)
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
        os.makedirs(flags.output_dir, exist_ok=True)
        torch.save({"model": net.state_dict(), "average": average.state_dict()}, f"{flags.output_dir}/last.pt")
dist.barrier()
dist.destroy_process_group()
