"""A small mixture of experts under transformers' `DistributedConfig`, beside its stock run."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

from anyshard.dropin import fsdp2
from anyshard.state import sharded_states_in
from parity import generator_for, seeded
from ranks import device, on_ranks, rank, world
from under_ddp import assert_same, plain

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "moe_intermediate_size": 16, "head_dim": 4}
COUNTS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4}


def as_under_torchrun(folder):
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=str(world()), LOCAL_WORLD_SIZE=str(world()))
    seeded(lambda: Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, **COUNTS, num_experts_per_tok=2))).save_pretrained(
        folder
    )
    dist.barrier()


def train(model, optimizer, batch):
    losses = []
    for step in range(2):
        tokens = torch.randint(64, (2, 8), generator=generator_for(step, batch)).to(device())
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return plain([losses, [each.full_tensor() for each in model.parameters()]]), bool(sharded_states_in(model))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, foreach=False)


def script(folder, sizes, source, target):
    model = AutoModelForCausalLM.from_pretrained(folder / "base", distributed_config=DistributedConfig(**sizes)).train()
    optimizer = sgd(model)
    if source:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder / source)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    outcome = train(model, optimizer, rank() // sizes.get("tp_size", 1))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder / target)
    model.save_pretrained(folder / f"{target}-whole")
    dist.barrier()
    whole = Qwen3MoeForCausalLM.from_pretrained(folder / f"{target}-whole").state_dict()
    return [outcome[0], plain(dict(whole))], outcome[1]


@pytest.mark.parametrize(
    "sizes",
    [
        {"fsdp_size": 4, "ep_size": 2},
        {"fsdp_size": 2, "tp_size": 2},
        {"fsdp_size": 2, "tp_size": 2, "ep_size": 4},
        {"fsdp_size": 2, "dp_replicate_size": 2, "ep_size": 2},
    ],
    ids=str,
)
@on_ranks(4)
def test_distributed_config(sharding_backend, sizes, tmp_path):
    as_under_torchrun(tmp_path / "base")
    (expected, _), (resumed, _) = script(tmp_path, sizes, None, "stock"), script(tmp_path, sizes, "stock", "a")
    fsdp2.install(sharding_backend)
    actual, is_sharded = script(tmp_path, sizes, None, "ours")
    assert is_sharded
    assert_same(actual, expected, 1e-5, "installed")
    assert_same(script(tmp_path, sizes, "stock", "b")[0], resumed, 1e-5, "from stock")
    fsdp2.uninstall()
    assert_same(script(tmp_path, sizes, "ours", "c")[0], resumed, 1e-5, "from ours")
