"""Scripts for transformers, TRL and accelerate. Each returns all that a user could compare between two runs."""

import dataclasses
import os
from pathlib import Path
from typing import Optional

import accelerate
import datasets
import peft
import safetensors.torch
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader
from torchao import quantization
from transformers import LlamaForCausalLM, Trainer  # before any fork, since these are imported lazily
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import anyshard
from anyshard.dropin import ddp, fsdp1, fsdp2
from anyshard.dropin.transformers import ShardedCheckpoints, from_pretrained
from anyshard.ranks import rendezvous
from anyshard.state import sharded_states_in
from parity import seeded
from ranks import device, on_gpu, rank, run_on_ranks, world
from under_ddp import assert_same, plain

os.environ.setdefault("DS_ACCELERATOR", "cpu")
accelerate.utils.extract_model_from_parallel(torch.nn.Identity())  # it imports DeepSpeed, which no fork need repeat

WORDS = ["end", *(f"w{number}" for number in range(30))]


def write_model(folder, pad_token_id=0):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": pad_token_id}
    config = transformers.LlamaConfig(vocab_size=31, tie_word_embeddings=True, initializer_range=0.3, **sizes, **ids)
    seeded(lambda: LlamaForCausalLM(config)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "end"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)


@dataclasses.dataclass(frozen=True)
class Job:
    script: str
    #: "stock", "run" for the drop-ins of `anyshard run`, "shard" or "from_pretrained".
    way: str = "stock"
    backend: Optional[str] = None
    #: The output folder of an earlier job.
    resumes: Optional[Path] = None
    bf16: bool = False
    stored_dtype: torch.dtype = torch.float32
    lora: bool = False
    #: How the base is quantised: "4bit" or "8bit" by bitsandbytes, "int8" or "nf4" by torchao.
    quantised: Optional[str] = None
    #: As after earlier training, the adapters change the result from the start.
    is_tuned: bool = False
    syncs_each_batch: bool = False
    gives_reference: bool = True
    #: The version of FSDP that the script is configured for, and the form of its checkpoints.
    fsdp: Optional[int] = None
    fsdp_form: str = "FULL_STATE_DICT"
    loads_on_rank_0: bool = False
    sharded_checkpoints: bool = False
    save_only_model: bool = False

    def run(self, source, output):
        return run_on_ranks(2, self._run_rank, source, output)

    def _run_rank(self, source, output):
        start_as_torchrun_does()
        for drop_in in (ddp, fsdp1, fsdp2) if self.way == "run" else ():
            drop_in.install(self.backend)
        model, result = SCRIPTS[self.script](self, source, output)
        backends = [sharded.plan.backend for sharded in sharded_states_in(model)]
        assert backends == [self.backend] * (self.way != "stock")
        dist.barrier()
        if rank() == 0 and (output / "final").exists():
            result["files"] = sorted(path.name for path in (output / "final").iterdir())
            for path in (output / "final").glob("*.safetensors"):
                result["saved"] = dict(sorted(safetensors.torch.load_file(path).items()))
            if self.fsdp == 1:  # torch's stores a tied weight twice
                result["saved"].pop("lm_head.weight", None)
        return result

    def load(self, source, is_trained=True):
        def prepare(base):
            lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
            lora.init_lora_weights = not self.is_tuned
            return seeded(lambda: peft.get_peft_model(base, lora)) if self.lora and is_trained else base

        options = {}
        if self.quantised in ("4bit", "8bit"):
            options["quantization_config"] = transformers.BitsAndBytesConfig(**{f"load_in_{self.quantised}": True})
        if self.quantised == "int8":
            options["quantization_config"] = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
        if self.way == "from_pretrained":
            return from_pretrained(source, prepare=prepare, backend=self.backend, parameters="global", **options)
        model = prepare(LlamaForCausalLM.from_pretrained(source, dtype=self.stored_dtype, use_kernels=False, **options))
        for name, module in model.named_modules() if self.quantised == "nf4" else ():
            if name.endswith(("base_layer", "up_proj")):
                module.weight = torch.nn.Parameter(quantization.to_nf4(module.weight.detach(), 16, 4), False)
        for module in model.modules() if self.way == "stock" and self.quantised == "4bit" else ():
            module.support_avx512bf16_for_cpu = False  # on such a CPU, it would fail to repack weights this small
        if self.way == "stock" and self.quantised in ("int8", "nf4"):  # DDP cannot broadcast torchao's tensors
            frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
            model._ddp_params_and_buffers_to_ignore = frozen
        return anyshard.shard(model, backend=self.backend, device=device()) if self.way == "shard" else model

    def fsdp_options(self):
        return {"state_dict_type": self.fsdp_form, "cpu_ram_efficient_loading": self.loads_on_rank_0}

    def arguments(self, output):
        fsdp = {"fsdp": True, "fsdp_config": {"version": self.fsdp, **self.fsdp_options()}} if self.fsdp else {}
        return dict(
            output_dir=str(output),
            use_cpu=not on_gpu(),
            max_steps=4,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            gradient_accumulation_steps=2,
            accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": self.syncs_each_batch}},
            gradient_checkpointing=True,
            bf16=self.bf16,
            max_grad_norm=0.1,
            adam_epsilon=1e-3,  # so that a wrong scale of the gradients shows
            learning_rate=0.01,
            weight_decay=0.1,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            save_only_model=self.save_only_model,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            greater_is_better=True,  # so that the best is not the last
            disable_tqdm=True,
            report_to=[],
            **fsdp,
        )

    def trainer_class(self, stock):
        return type("ShardedTrainer", (ShardedCheckpoints, stock), {}) if self.sharded_checkpoints else stock


def start_as_torchrun_does():
    rendezvous.PATIENCE = 0.05  # for company, before rank 0 saves alone
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=str(world()), LOCAL_WORLD_SIZE=str(world()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")


def tokens(count, seed=0):
    return torch.randint(1, 31, (32, 6), generator=torch.Generator().manual_seed(seed))[:count]


def rows(count):
    return [{"input_ids": row, "labels": row} for row in tokens(count)]


def sentences(count, seed=0):
    return [" " + " ".join(WORDS[each] for each in row[: 3 + at % 4]) for at, row in enumerate(tokens(count, seed))]


def generate(model):
    """Each rank makes another number of tokens."""
    count, prompt = 2 + rank(), tokens(2)[rank()][None].to(device())
    return model.eval().generate(input_ids=prompt, min_new_tokens=count, max_new_tokens=count).tolist()


def _values_of(weight):
    """torchao's tensors have no `tolist`."""
    if isinstance(weight, quantization.NF4Tensor):
        return weight.get_original_weight()
    return weight.dequantize() if isinstance(weight, quantization.Int8Tensor) else weight


class ReadsOnRank0(transformers.TrainerCallback):
    def __init__(self):
        self.seen = None

    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.is_world_process_zero and state.global_step == 4 and not args.fsdp:
            self.seen = plain({name: _values_of(weight) for name, weight in model.named_parameters()})


def train(job, trainer, output):
    trainer.add_callback(reader := ReadsOnRank0())
    trainer.train(job.resumes and str(job.resumes / "checkpoint-2"))
    assert trainer.state.best_global_step == 2
    trainer.save_model(str(output / "final"))
    logs = [
        {key: log[key] for key in ("loss", "grad_norm", "eval_loss") if key in log} for log in trainer.state.log_history
    ]
    result = {"logs": logs, "last weights": reader.seen, "best loss": trainer.evaluate()["eval_loss"]}
    return trainer.model, {**result, "generated": None if job.fsdp == 1 else generate(trainer.model)}


def with_trainer(job, source, output):
    arguments = transformers.TrainingArguments(**job.arguments(output))
    trainer = job.trainer_class(Trainer)(job.load(source), arguments, train_dataset=rows(32), eval_dataset=rows(7))
    return train(job, trainer, output)


def with_sft(job, source, output):
    arguments, texts = SFTConfig(**job.arguments(output)), datasets.Dataset.from_dict({"text": sentences(32)})
    trainer = job.trainer_class(SFTTrainer)(job.load(source), arguments, None, texts, texts.select(range(7)))
    return train(job, trainer, output)


def preferences():
    names = "prompt", "chosen", "rejected"
    return datasets.Dataset.from_dict({name: sentences(32, seed) for seed, name in enumerate(names)})


def with_dpo(job, source, output):
    arguments, pairs = DPOConfig(**job.arguments(output)), preferences()
    model, reference = job.load(source), job.load(source, is_trained=False) if job.gives_reference else None
    trainer = job.trainer_class(DPOTrainer)(model, reference, arguments, None, pairs, pairs.select(range(7)))
    return train(job, trainer, output)


def with_accelerate(job, source, output):
    plugin = job.fsdp and accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=job.fsdp, auto_wrap_policy="transformer_based_wrap", use_orig_params=True, **job.fsdp_options()
    )
    accelerator = accelerate.Accelerator(
        cpu=not on_gpu(),
        gradient_accumulation_steps=2,
        mixed_precision="bf16" if job.bf16 else "no",
        fsdp_plugin=plugin,
    )
    module = job.load(source).train()
    module.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5)
    model, optimizer, batches = accelerator.prepare(module, optimizer, DataLoader(rows(16), 2))
    if job.resumes:
        accelerator.load_state(str(job.resumes / "state"))
    result = {"norms": []}
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                result["norms"].append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(str(output / "state"))
    if job.way == "from_pretrained":
        module.save(output / "shards", optimizer)
        momenta = plain(optimizer.state_dict()["state"])
        optimizer.state.clear()
        module.load(output / "shards", optimizer)
        assert_same(plain(optimizer.state_dict()["state"]), momenta, 0, "from the sharded form")
    bare, weights = accelerator.unwrap_model(model), accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        bare.save_pretrained(output / "final", state_dict=weights)
    if not job.fsdp:  # with which torch's own would hang
        with torch.no_grad():
            uneven = tokens(1 + 2 * rank()).to(device()).split(1)
            result["losses"] = [bare.eval()(input_ids=each, labels=each).loss.item() for each in uneven]
        result["generated"] = generate(bare)
    return model, result


SCRIPTS = {"Trainer": with_trainer, "SFTTrainer": with_sft, "DPOTrainer": with_dpo, "accelerate": with_accelerate}
