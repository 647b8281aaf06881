"""Fine-tune GPT-2 on Python's documentation. Stop it, and run it again with any backend and rank count.

torchrun --standalone --nproc_per_node=2 examples/finetune_gpt2.py --backend fairscale --steps 3
torchrun --standalone --nproc_per_node=3 examples/finetune_gpt2.py --backend fsdp1 --steps 6
python examples/finetune_gpt2.py --steps 9
"""

import argparse
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

import anyshard

BATCH, LENGTH, STEPS_PER_REPORT = 6, 64, 5
SETTINGS = {"lr": 1e-4, "weight_decay": 0.1}


def load(name):
    """The model, and the text as rows of tokens."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        module = transformers.AutoModelForCausalLM.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(
            f"Cannot load {name!r}: {str(error).splitlines()[0]}\n"
            "Without access to the model hub, pass a local model folder: --model FOLDER"
        )
    tokens = torch.tensor(tokenizer("\n".join(topics[topic] for topic in sorted(topics))).input_ids)
    # No dropout, so that runs at different rank counts can be compared.
    return module.eval(), tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)


def global_batch(rows, step):
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(step))[:BATCH]]


def groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def share_of(model, rank):
    """How much of the weights that rank stores. Parameters have their whole shape, so this asks the plan."""
    spans = [bucket.span(slot, rank) for bucket in model.plan.buckets() for slot in bucket.slots]
    return sum(stop - start for start, stop in spans) / model.num_parameters()


def train_step(model, optimizer, batch):
    """The mean loss and the gradient norm. They stay on the device, so that the host can run ahead of it."""
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    norm = model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean)
    return mean, norm


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a local folder")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--steps", type=int, default=3, help="train up to this step")
    parser.add_argument("--output", type=Path, default=Path("runs/gpt2"), help="for the checkpoint and the log")
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    args = parser.parse_args()

    device = anyshard.init(args.device)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if BATCH % ranks:
        parser.error(f"the global batch of {BATCH} does not divide among {ranks} ranks")
    module, rows = load(args.model)

    model = anyshard.ShardedModel(module, backend=args.backend, device=device)
    optimizer = torch.optim.AdamW(groups(model), **SETTINGS)
    checkpoint = args.output / "last"
    log = model.load(checkpoint, optimizer=optimizer)["log"] if checkpoint.exists() else []

    shares = [share_of(model, each) for each in range(ranks)]
    for first in range(len(log), args.steps, STEPS_PER_REPORT):
        steps = range(first, min(first + STEPS_PER_REPORT, args.steps))
        batches = [global_batch(rows, step)[rank::ranks].to(device) for step in steps]
        for loss, norm in [train_step(model, optimizer, batch) for batch in batches]:
            log.append({"backend": model.backend, "shares": shares, "loss": loss.item(), "norm": norm.item()})
            if rank == 0:
                print(f"  step {len(log)}: loss {loss:.4f}", flush=True)

    model.save(checkpoint, optimizer=optimizer, extra={"log": log})
    if rank == 0:
        (args.output / "log.json").write_text(json.dumps(log))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
