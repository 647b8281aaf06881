"""A training script as it was written for fairscale. The README moves it to FSDP2 without an edit."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel as FSDP
from fairscale.nn import enable_wrap, wrap
from verify_me import build, loss

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = build().to(device)
with enable_wrap(wrapper_cls=FSDP, compute_device=device):
    for index, layer in enumerate(model.layers):
        model.layers[index] = wrap(layer)
    model = wrap(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(30):
    value = loss(model, step, rank)
    value.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step % 10 == 9:
        print(f"step {step + 1}: loss {value.item():.3f}")

Path("runs/old").mkdir(parents=True, exist_ok=True)
shard = {"model": model.local_state_dict(), "shard_metadata": model.local_metadata_dict()}
torch.save(shard, f"runs/old/checkpoint-shard{rank}.pt")
dist.destroy_process_group()
