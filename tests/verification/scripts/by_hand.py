"""A training script that sets no seed, for each of torch's wrappers and fairscale's: by_hand.py WRAPPER [FLAGS]"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("wrapper", choices=["ddp", "fsdp1", "fsdp1-orig", "fsdp2", "fairscale", "fairscale-unflat"])
parser.add_argument("--out", default="out")
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--length", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=2)
parser.add_argument("--width", type=int, default=18)
parser.add_argument("--bf16", action="store_true")
flags = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(37, width), nn.Linear(width, 37)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 2 * width + 1) for _ in range(3)))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def wrapped():
    if flags.wrapper == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        with torch.device("meta"):
            net = Net(flags.width)
        for module in (*net.layers, net):
            fully_shard(module)
        for module in net.to_empty(device=device).modules():
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
        return net
    net = Net(flags.width).to(device)
    if flags.wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    if flags.wrapper.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel

        options = {"use_orig_params": True} if flags.wrapper == "fsdp1-orig" else {}
    else:
        from fairscale.nn import FullyShardedDataParallel

        options = {"flatten_parameters": flags.wrapper == "fairscale"}
    net.layers = nn.Sequential(*(FullyShardedDataParallel(layer, **options) for layer in net.layers))
    return FullyShardedDataParallel(net, **options)


def save(folder):
    os.makedirs(folder, exist_ok=True)
    if flags.wrapper == "fsdp2":
        from torch.distributed.checkpoint import save, state_dict

        weights, state = state_dict.get_state_dict(model, optimizer)
        save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        return
    saved = {"model": model.state_dict(), "step": step}
    if flags.wrapper == "ddp":
        saved["optimizer"] = optimizer.state_dict()
    if dist.get_rank() == 0:
        torch.save(saved, f"{folder}/last.pt")


model, idle = wrapped(), wrapped()
optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)
for step in range(1, flags.length + 1):
    tokens = torch.randint(37, (8, 4)).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=flags.bf16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flip(0).flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % flags.save_every == 0:
        save(f"{flags.out}/{step}")
dist.barrier()
dist.destroy_process_group()
