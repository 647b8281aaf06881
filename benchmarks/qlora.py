"""Adapters on a 4-bit base, beside DDP and stock FSDP2: `python -m benchmarks.qlora`. It needs peft and bitsandbytes.

All contenders run in the same CPU ranks, and take turns step by step.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from typing import Any

import peft
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from anyshard.dropin.transformers import from_pretrained
from anyshard.plan import packed
from anyshard.state import packed_modules, sharded_state_of
from anyshard.versions.storages import storage_of
from benchmarks.scale import join, run

_FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_RESTING, _PEAK = "the base, between steps", "the base, at a step's peak"
_PACKED_PEAK = "its 4-bit weights, at a step's peak"


def _with_adapters(base: nn.Module) -> Any:
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))


def _quantised(name: str, **options: Any) -> Any:
    config = BitsAndBytesConfig(**_FOUR_BITS, **options)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config)


def _step(model: Any, optimizer: Any) -> float:
    tokens = torch.randint(100, (1, 32), generator=torch.Generator().manual_seed(dist.get_rank()))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def _scale_bytes(modules: Any) -> int:
    return sum(scale.nbytes for module in modules for scale in packed.scales_of(module).values())


def whole_base(name: str, target: str, folder: str, results: Any) -> None:
    """The bytes that a rank has under DDP. It saves the base, so that the ranks need not quantise it again."""
    whole = _quantised(name)
    scales = _scale_bytes(module for module in whole.modules() if packed.packed_in(module))
    everything = scales + sum(each.nbytes for each in whole.parameters())
    four_bits = scales + sum(each.nbytes for each in whole.parameters() if packed.will_be_packed(each))
    whole.save_pretrained(target)
    results.put({_RESTING: everything, _PEAK: everything, _PACKED_PEAK: four_bits})
    time.sleep(600)


def memory_rank(name: str, rank: int, ranks: int, folder: str, results: Any) -> None:
    """The bytes of the frozen weights and their scales."""
    join(rank, ranks, folder)
    model = from_pretrained(name, prepare=_with_adapters).train()
    sharded, peaks = sharded_state_of(model), []
    frozen = [handle for handle in model._runtime.handles if not handle.layout.trainable]
    scales = _scale_bytes(each for _, each in packed_modules(sharded.root))
    at_rest = scales + sum(each.shard.nbytes for each in frozen)

    def note(*_: Any) -> None:
        peaks.append([storage_of(handle.buffer.flat).nbytes() for handle in frozen])

    for _, module in packed_modules(sharded.root):
        module.register_forward_hook(note)
        module.register_full_backward_hook(note)
    for module in model.get_input_embeddings(), model.get_output_embeddings():
        module.register_forward_hook(note)
    _step(model, model.optimizer(torch.optim.AdamW))
    is_packed = [handle.layout.slots[0].packs is not None for handle in frozen]
    own_packed = scales + sum(each.shard.nbytes for each, kept in zip(frozen, is_packed) if kept)
    packed_peak = max(sum(size for size, kept in zip(each, is_packed) if kept) for each in peaks)
    results.put({_RESTING: at_rest, _PEAK: at_rest + max(map(sum, peaks)), _PACKED_PEAK: own_packed + packed_peak})
    time.sleep(600)


def timing_rank(name: str, steps: int, rank: int, ranks: int, folder: str, results: Any) -> None:
    join(rank, ranks, folder)
    # The only storage that FSDP2 mixes with fp32 weights.
    stock = _with_adapters(_quantised(name, bnb_4bit_quant_storage=torch.float32))
    ours = from_pretrained(name, quantization_config=BitsAndBytesConfig(**_FOUR_BITS), prepare=_with_adapters)
    for module in (*stock.get_base_model().model.layers, stock):
        fully_shard(module)
    models = {"FSDP2": stock.train(), "anyshard": ours.train()}
    optimizers = {key: torch.optim.AdamW(each.parameters(), lr=1e-3) for key, each in models.items()}
    seconds, losses = {key: list[float]() for key in models}, {}
    for _ in range(steps + 1):
        for key, model in models.items():
            dist.barrier()
            started = time.perf_counter()
            losses[key] = _step(model, optimizers[key])
            seconds[key].append(time.perf_counter() - started)
    assert abs(losses["anyshard"] / losses["FSDP2"] - 1) < 1e-3, losses
    results.put({key: statistics.median(each[1:]) for key, each in seconds.items()})
    time.sleep(600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=7, help="to time; 0 measures only memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        (whole,) = run(whole_base, [(args.model, base)], timeout=1800)
        ranks = run(memory_rank, [(base, rank, 4) for rank in range(4)], timeout=1800)
    for what, size in whole.items():
        ratio = max(each[what] for each in ranks) / size
        print(f"A rank's memory on 4 ranks, over DDP's {size / 2**20:.0f} MiB, for {what}: {ratio:.2f}")
    if not args.steps:
        return
    seconds = run(timing_rank, [(args.model, args.steps, rank, 2) for rank in range(2)])[0]
    print(f"A step on 2 ranks, over stock FSDP2's: {seconds['anyshard'] / seconds['FSDP2']:.2f} ({seconds})")


if __name__ == "__main__":
    main()
