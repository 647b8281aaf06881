"""Stock trainers that are set up for DDP, by themselves and with the drop-in that `anyshard run` installs."""

import os

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from anyshard.dropin import ddp
from anyshard.state import sharded_states_in
from parity import seeded
from ranks import rank, run_on_ranks, world
from under_ddp import assert_same, plain


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, **sizes)))


def texts(count):
    tokens = torch.randint(31, (count, 6), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def with_transformers(folder, start):
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_grad_norm=0.1,
        adam_epsilon=1e-3,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        report_to=[],
    )
    trainer = transformers.Trainer(llama(), arguments, train_dataset=texts(32), eval_dataset=texts(19))
    trainer.train(start and str(start / "checkpoint-2"))
    trainer.save_model()
    return trainer.model


def with_accelerate(folder, start):
    accelerator, module = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
    model, optimizer, batches = accelerator.prepare(module, sgd(module), DataLoader(texts(16), 2))
    if start:
        accelerator.load_state(str(start))
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(str(folder))
    return module


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama()

    def training_step(self, batch, index):
        return self.net(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return sgd(self)


def with_lightning(folder, start):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world(),
        strategy="ddp",
        max_epochs=2 if start else 1,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(task := Task(), DataLoader(texts(16), 2), DataLoader(texts(5), 2), ckpt_path=start and start / "last")
    trainer.save_checkpoint(folder / "last")
    return task


def job(train, folder, start, backend):
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=str(world()), LOCAL_WORLD_SIZE=str(world()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    if backend:
        ddp.install(backend)
    model = train(folder, start)
    dist.barrier()
    assert bool(sharded_states_in(model)) == bool(backend)
    return plain(model.state_dict())


@pytest.mark.parametrize("train", [with_transformers, with_accelerate, with_lightning])
def test_a_trainer_gives_its_stock_result_and_each_resumes_the_other(train, tmp_path):
    def run(name, start=None, backend=None):
        return run_on_ranks(2, job, train, tmp_path / name, start and tmp_path / start, backend)[0]

    expected, resumed = run("stock"), run("stock again", "stock")
    assert_same(run("ours", backend="fsdp2"), expected, 1e-5, "from the start")
    assert_same(run("a", "stock", "fsdp1"), resumed, 1e-5, "from the stock run")
    assert_same(run("b", "ours"), resumed, 1e-5, "from our run")
    assert_same(run("c", "ours", "fairscale"), resumed, 1e-5, "on another backend")
