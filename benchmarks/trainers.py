"""Step time and peak memory of trainers with anyshard, as ratios to the same trainer's own DDP and FSDP.

    python benchmarks/trainers.py --backend fsdp2

Each run has fresh ranks. The ways take turns, so that a slow spell of the machine hits all. Memory has a run of its
own. It is the most that a rank holds in steps after the first, over what the imports take. Needs Linux.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import gc
import importlib.util
import itertools
import json
import logging
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, Callable

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asking about CUDA must not spoil it for forked ranks

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

from anyshard.dropin import ddp

DDP, FSDP, OURS = "own DDP", "own FSDP", "anyshard"
VOCABULARY, BATCH, LENGTH, WARM_UP = 2048, 2, 32, 2
M_MMAP_THRESHOLD = -3


@dataclasses.dataclass
class Run:
    """What a trainer's function gets. It trains `model()` for `steps`, and calls `end_step` after each."""

    way: str
    steps: int
    folder: str
    options: argparse.Namespace
    measures_memory: bool
    ends: list[float] = dataclasses.field(default_factory=list)
    peak: int = 0

    @property
    def on_gpu(self) -> bool:
        return self.options.device == "cuda"

    def model(self) -> LlamaForCausalLM:
        torch.manual_seed(0)
        width, layers = self.options.width, self.options.layers
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
        return LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes))

    def rows(self) -> list[dict[str, torch.Tensor]]:
        shape = self.steps * BATCH * self.options.ranks, LENGTH
        tokens = torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
        return [{"input_ids": row, "labels": row} for row in tokens]

    def end_step(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if self.measures_memory and len(self.ends) == 1:
            restart_peak(self.on_gpu)
        if len(self.ends) == self.steps:
            self.peak = torch.cuda.max_memory_allocated() if self.on_gpu else resident("VmHWM") - resident("RssFile")


class EndsSteps(transformers.TrainerCallback):
    def __init__(self, run: Run) -> None:
        self.run = run

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.run.end_step()


def train_with(run: Run, trainer_class: Any, arguments_class: Any, **given: Any) -> None:
    if run.way == OURS:
        ddp.install(run.options.backend)  # as `anyshard run` does
    arguments = arguments_class(
        output_dir=run.folder,
        use_cpu=not run.on_gpu,
        max_steps=run.steps,
        per_device_train_batch_size=BATCH,
        bf16=False,
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        disable_tqdm=True,
        log_level="error",
        log_level_replica="error",
        report_to=[],
        fsdp=run.way == FSDP,
    )
    trainer_class(model=run.model(), args=arguments, callbacks=[EndsSteps(run)], **given).train()


def with_trainer(run: Run) -> None:
    train_with(run, transformers.Trainer, transformers.TrainingArguments, train_dataset=run.rows())


def trl_inputs(run: Run, *columns: str) -> dict[str, Any]:
    """Texts in which each token is a word, with the tokens of a row shared out over the columns."""
    import datasets
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    parts = (zip(columns, row["input_ids"].chunk(len(columns))) for row in run.rows())
    texts = [{column: "".join(f" w{each}" for each in part.tolist()) for column, part in row} for row in parts]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    return {"train_dataset": datasets.Dataset.from_list(texts), "processing_class": tokenizer}


def with_sft(run: Run) -> None:
    from trl import SFTConfig, SFTTrainer

    train_with(run, SFTTrainer, SFTConfig, **trl_inputs(run, "text"))


def with_dpo(run: Run) -> None:
    from trl import DPOConfig, DPOTrainer

    train_with(run, DPOTrainer, DPOConfig, ref_model=run.model(), **trl_inputs(run, "prompt", "chosen", "rejected"))


def with_accelerate(run: Run) -> None:
    import accelerate

    if run.way == OURS:
        ddp.install(run.options.backend)
    blocks = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
    plugin = accelerate.FullyShardedDataParallelPlugin(**blocks) if run.way == FSDP else None
    accelerator, model = accelerate.Accelerator(cpu=not run.on_gpu, fsdp_plugin=plugin), run.model()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(run.rows(), BATCH))
    for batch in batches:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        run.end_step()


def shard_blocks(model: LlamaForCausalLM, mesh: Any) -> LlamaForCausalLM:
    from torch.distributed.fsdp import fully_shard

    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def lightning_options(run: Run, package: Any, ours: Any, **for_fsdp: Any) -> dict[str, Any]:
    """Its own FSDP is FSDP2, which also runs on the CPU."""
    logging.disable(logging.INFO)
    ranks, strategy = run.options.ranks, ours(backend=run.options.backend) if run.way == OURS else "ddp"
    if run.way == FSDP:
        sizes = {"data_parallel_size": ranks, "tensor_parallel_size": 1}
        strategy = package.strategies.ModelParallelStrategy(**sizes, **for_fsdp)
    return {"accelerator": run.options.device, "devices": ranks, "strategy": strategy}


def with_lightning(run: Run) -> None:
    from lightning import pytorch

    from anyshard.dropin.lightning import TrainerStrategy

    class Task(pytorch.LightningModule):
        def configure_model(self) -> None:
            self.net = shard_blocks(run.model(), self.device_mesh) if run.way == FSDP else run.model()

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.net(**batch).loss

        def on_train_batch_end(self, *args: Any) -> None:
            run.end_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    trainer = pytorch.Trainer(max_epochs=1, barebones=True, **lightning_options(run, pytorch, TrainerStrategy))
    trainer.fit(Task(), DataLoader(run.rows(), BATCH))


def with_fabric(run: Run) -> None:
    import lightning

    from anyshard.dropin.lightning import FabricStrategy

    fabric = lightning.Fabric(**lightning_options(run, lightning.fabric, FabricStrategy, parallelize_fn=shard_blocks))
    fabric.launch()
    model = fabric.setup(run.model())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    for batch in fabric.setup_dataloaders(DataLoader(run.rows(), BATCH)):
        fabric.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        run.end_step()


def wrapped_by(run: Run, package: str, module: torch.nn.Module) -> torch.nn.Module:
    if run.way == OURS:
        importlib.import_module(f"anyshard.dropin.{package}").install(backend=run.options.backend)
    wrappers = importlib.import_module({"mmcv": "mmcv.parallel", "mmengine": "mmengine.model"}[package])
    if run.on_gpu:
        return wrappers.MMDistributedDataParallel(module.cuda(), device_ids=[torch.cuda.current_device()])
    return wrappers.MMDistributedDataParallel(module)


def with_mmcv(run: Run) -> None:
    from mmcv import runner

    class Task(torch.nn.Sequential):
        def train_step(self, batch: dict[str, torch.Tensor], optimizer: Any) -> dict[str, Any]:
            return {"loss": self[0](**batch).loss, "num_samples": BATCH}

    class Ends(runner.Hook):
        def after_train_iter(self, _: Any) -> None:
            run.end_step()

    model = wrapped_by(run, "mmcv", Task(run.model()))
    optimizer = runner.build_optimizer(model, {"type": "AdamW"})
    loop = runner.IterBasedRunner(model, optimizer=optimizer, logger=logging.getLogger(), max_iters=run.steps)
    for hook in runner.OptimizerHook(grad_clip={"max_norm": 1.0}), Ends():
        loop.register_hook(hook)
    loop.run([DataLoader(run.rows(), BATCH)], [("train", 1)])


def with_mmengine(run: Run) -> None:
    import mmengine.runner

    class Task(mmengine.model.BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.net = run.model()

        def forward(self, mode: str, **batch: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": self.net(**batch).loss}

    class Ends(mmengine.hooks.Hook):
        def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
            run.end_step()

    mmengine.runner.Runner(
        wrapped_by(run, "mmengine", Task()),
        run.folder,
        train_dataloader=DataLoader(run.rows(), BATCH),
        train_cfg={"by_epoch": False, "max_iters": run.steps},
        optim_wrapper={"optimizer": {"type": "AdamW"}, "clip_grad": {"max_norm": 1.0}},
        default_hooks={"checkpoint": None},
        custom_hooks=[Ends()],
        launcher="pytorch",
    ).train()


@dataclasses.dataclass(frozen=True)
class Trainer:
    train: Callable[[Run], None]
    #: Imported once, before the ranks are forked.
    modules: tuple[str, ...]
    has_fsdp: bool = True
    has_fsdp_on_cpu: bool = False


TRAINERS = {
    "Trainer": Trainer(with_trainer, ("transformers.trainer",)),
    "SFTTrainer": Trainer(with_sft, ("trl.trainer.sft_trainer",)),
    "DPOTrainer": Trainer(with_dpo, ("trl.trainer.dpo_trainer",)),
    "accelerate": Trainer(with_accelerate, ("accelerate",)),
    "Lightning": Trainer(with_lightning, ("lightning",), has_fsdp_on_cpu=True),
    "Fabric": Trainer(with_fabric, ("lightning",), has_fsdp_on_cpu=True),
    "mmcv": Trainer(with_mmcv, ("mmcv.runner",), has_fsdp=False),
    "mmengine": Trainer(with_mmengine, ("mmengine.runner",), has_fsdp=False),
}


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def restart_peak(on_gpu: bool) -> None:
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def run_rank(rank: int, trainer: Trainer, run: Run) -> None:
    ranks = run.options.ranks
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="benchmark")
    with contextlib.suppress(OSError):  # as anyshard does for gloo's threads, but for all ways
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.stdout = sys.stderr = Path(run.folder, f"{rank}.log").open("w")  # noqa: SIM115
    warnings.simplefilter("ignore")
    if run.on_gpu:
        torch.cuda.set_device(rank)
    store = dist.FileStore(f"{run.folder}/store", ranks)
    dist.init_process_group("nccl" if run.on_gpu else "gloo", store=store, rank=rank, world_size=ranks)
    if run.measures_memory:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 * 1024)  # a freed tensor leaves the resident size at once
        restart_peak(on_gpu=False)
    imports = resident("RssAnon")
    trainer.train(run)
    peak = run.peak if run.on_gpu else run.peak - imports
    seconds = [end - start for start, end in zip(run.ends, run.ends[1:])][WARM_UP - 1 :]
    assert len(run.ends) == run.steps
    Path(run.folder, f"{rank}.json").write_text(json.dumps({"seconds": seconds, "peak": peak}))
    dist.barrier()


def measure(trainer: Trainer, way: str, options: argparse.Namespace, measures_memory: bool) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(way, 3 if measures_memory else WARM_UP + options.steps, folder, options, measures_memory)
        torch.multiprocessing.start_processes(run_rank, (trainer, run), options.ranks, start_method="fork")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(options.ranks)]


def compare(name: str, options: argparse.Namespace) -> None:
    trainer = TRAINERS[name]
    for module in trainer.modules:
        importlib.import_module(module)
    gc.freeze()
    ways = [DDP, *[FSDP] * (trainer.has_fsdp if options.device == "cuda" else trainer.has_fsdp_on_cpu), OURS]
    steps: dict[str, list[float]] = {way: [] for way in ways}
    for _, way in itertools.product(range(options.rounds), ways):
        steps[way] += measure(trainer, way, options, measures_memory=False)[0]["seconds"]
    milliseconds = {way: 1000 * statistics.median(steps[way]) for way in ways}
    mebibytes = {way: max(each["peak"] for each in measure(trainer, way, options, True)) / 2**20 for way in ways}
    cells = [name]
    for figures in milliseconds, mebibytes:
        ratios = (f"{figures[OURS] / figures[way]:.2f}" if way in ways else "" for way in (DDP, FSDP))
        cells += [f"{figures[OURS]:,.0f}", *ratios]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    for option, default in {"ranks": 2, "width": 512, "layers": 4, "steps": 5, "rounds": 2}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if importlib.util.find_spec("deepspeed"):  # accelerate would import it within each run
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        importlib.import_module("deepspeed")
    print(f"A Llama of width {options.width} with {options.layers} layers, on {options.ranks} {options.device} ranks\n")
    print(
        f"| Trainer | ms a step | of {DDP} | of {FSDP} | Peak MiB | of {DDP} | of {FSDP} |\n{'|---' * 7}|", flush=True
    )
    for name in options.trainers:
        compare(name, options)


if __name__ == "__main__":
    main()
