"""Align a text tower with a frozen DINOv2 on scikit-learn's digits. The backend is one flag.

    torchrun --standalone --nproc_per_node=2 examples/two_towers.py --backend fsdp1

Each tower has a backbone and a head, which makes four roots. The pretrained backbone is frozen, and is entered
through a method. The other three are built on the meta device and filled by `init_weights`. It needs torch 2.0.
"""

import argparse

import torch
import torch.distributed as dist
import transformers
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import anyshard

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CAPTIONS = torch.tensor([list(f"a {word}".ljust(7).encode()) for word in WORDS])
WIDTH, BATCH, IMAGE_SIZE, HELD_OUT = 64, 48, 42, 297


class Block(nn.TransformerEncoderLayer):
    def __init__(self, width):
        super().__init__(width, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)


class Projection(nn.Linear):
    pass


class VisionBackbone(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.dino = transformers.Dinov2Model.from_pretrained(name).requires_grad_(False)

    def forward(self, images):
        return self.dino(images).last_hidden_state

    def get_intermediate_layers(self, images, layer):
        return self.dino.layernorm(self.dino(images, output_hidden_states=True).hidden_states[layer])


class TextBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CAPTIONS.shape[1], WIDTH)
        self.blocks = nn.Sequential(Block(WIDTH), Block(WIDTH))

    def forward(self, captions):
        return self.blocks(self.letters(captions) + self.positions.weight)


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(Block(width), nn.Identity())
        self.projection = Projection(width, WIDTH, bias=False)

    def forward(self, tokens):
        return functional.normalize(self.projection(self.blocks(tokens).mean(1)).float(), dim=-1)


class TwoTowers(nn.Module):
    def __init__(self, backbone_name):
        super().__init__()
        self.vision_backbone = VisionBackbone(backbone_name)
        with torch.device("meta"):
            self.vision_head = Head(self.vision_backbone.dino.config.hidden_size)
            self.text_backbone, self.text_head = TextBackbone(), Head(WIDTH)
            self.log_scale = nn.Parameter(torch.empty(()))

    def init_weights(self):
        nn.init.constant_(self.log_scale, 2.5)
        for part in (self.vision_head, self.text_backbone, self.text_head):
            for module in part.modules():
                getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()

    def forward(self, images, captions):
        pictures = self.vision_head(self.vision_backbone.get_intermediate_layers(images, layer=4))
        return self.log_scale.float().exp() * pictures @ self.text_head(self.text_backbone(captions)).T


def digits(device):
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    images = functional.interpolate(images, IMAGE_SIZE, mode="bilinear").expand(-1, 3, -1, -1)
    return images.to(device), torch.tensor(data.target, device=device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--backbone", default="facebook/dinov2-small", help="a name on the hub, or a local folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--dtype", default="fp32", help="fp32, bf16 or fp16")
    parser.add_argument("--compile", action="store_true", help="compile each block")
    args = parser.parse_args()

    transformers.logging.disable_progress_bar()
    device = anyshard.init()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = anyshard.ShardedModel(
        TwoTowers(args.backbone),
        backend=args.backend,
        roots=["vision_backbone", "vision_head", "text_backbone", "text_head"],
        units=[Block, Projection, "Dinov2Layer"],
        activation_checkpointing="selective",
        compile=args.compile,
        param_dtype=args.dtype,
        cast_inputs="all",
        init="init_weights",
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = model.grad_scaler(enabled=args.dtype == "fp16")
    (images, labels), captions = digits(device), CAPTIONS.to(device)

    for step in range(1, args.steps + 1):
        order = torch.randperm(len(images) - HELD_OUT, generator=torch.Generator().manual_seed(step))
        batch = order[rank:BATCH:ranks]
        loss = functional.cross_entropy(model(images[batch], captions), labels[batch])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f} on rank 0", flush=True)

    with torch.no_grad():
        batch = torch.arange(len(images) - HELD_OUT + rank, len(images), ranks)
        correct = (model.eval()(images[batch], captions).argmax(1) == labels[batch]).sum()
    dist.all_reduce(correct)
    if rank == 0:
        print(f"{model.backend}: {correct.item() / HELD_OUT:.1%} of {HELD_OUT} held-out digits match their caption")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
