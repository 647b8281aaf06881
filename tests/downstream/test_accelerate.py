"""accelerate's `ParallelismConfig`, on FSDP2 with tensor parallelism."""

from pathlib import Path

import torch

from downstream.harness import SIMULATED, Job, check
from downstream.preludes import PLAIN_DRAWS


def small_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    LlamaForCausalLM(config).save_pretrained(folder / "base")


JOB = Job(
    name="accelerate, `ParallelismConfig`",
    script=Path(__file__).parent / "scripts/accelerate_train.py",
    arguments=("2", "4"),
    checkpoints=("step-2/pytorch_model_fsdp_0", "step-4/pytorch_model_fsdp_0"),
    prepare=small_llama,
    packages=("accelerate", "transformers"),
    device=SIMULATED,
    ranks=4,
    stock_prelude=PLAIN_DRAWS,
    note="Our own short script, on 2 by 2 ranks with tensor parallelism.",
)


def test_it_trains_and_resumes_as_the_stock_run_does(tmp_path):
    check(JOB, tmp_path)
