"""A small Llama under accelerate's `ParallelismConfig`, with tensor parallelism from transformers."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from transformers import AutoModelForCausalLM

steps, resumes = int(sys.argv[1]), sorted(Path().glob("step-*"))
plugin = FullyShardedDataParallelPlugin(
    fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="SHARDED_STATE_DICT"
)
accelerator = Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2), fsdp_plugin=plugin)
mesh = accelerator.torch_device_mesh
model = AutoModelForCausalLM.from_pretrained("base", tp_plan="auto", tp_size=2, device_mesh=mesh).train()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3))
if resumes:
    accelerator.load_state(resumes[-1])
for step in range(int(resumes[-1].name[5:]) if resumes else 0, steps):
    generator = torch.Generator().manual_seed(10 * step + mesh["dp_shard"].get_local_rank())
    tokens = torch.randint(64, (2, 8), generator=generator).to(accelerator.device)
    accelerator.backward(model(tokens, labels=tokens).loss)
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state(f"step-{steps}")
accelerator.end_training()
