"""Scripts for Lightning's Trainer and for Fabric. Each returns all that its user could see of the run."""

import os

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM

from anyshard.cli import run
from anyshard.patching import Patches
from anyshard.state import sharded_states_in
from parity import seeded
from ranks import device, on_gpu, rank, run_on_ranks, world
from under_ddp import plain

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return seeded(lambda: LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, **sizes)))


def batches(count):
    """This rank's own."""
    return DataLoader(torch.randint(31, (2 * count, 6), generator=torch.Generator().manual_seed(count + rank())), 2)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def places():
    return {"accelerator": device().type, "devices": world()}


class Task(lightning.LightningModule):
    def __init__(self, build=llama):
        super().__init__()
        self.build, self.net = build, None

    def configure_model(self):
        if self.net is None:
            self.net = self.build().train()
            self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def validation_step(self, tokens):
        self.log("loss", self.training_step(tokens), sync_dist=True)

    def predict_step(self, tokens):
        return self.net.generate(tokens, max_new_tokens=2 + rank(), do_sample=False, eos_token_id=None)

    def configure_optimizers(self):
        optimizer = adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ReadsWeights(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_end(self, trainer, task):
        if trainer.is_global_zero:
            self.seen.append(plain(next(task.parameters()).std(0)))


def with_trainer(folder, strategy, start=None, task=Task, **options):
    """The worst epoch counts as the best, so that reloading it changes the weights."""
    task, reader, best = task(), ReadsWeights(), ModelCheckpoint(folder, "{epoch}", "loss", mode="max", save_top_k=-1)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "callbacks": [reader, best], **QUIET, **options}
    trainer = lightning.Trainer(strategy=strategy, max_epochs=2, use_distributed_sampler=False, **places(), **options)
    trainer.fit(task, batches(4), batches(4), ckpt_path=start and start / "epoch=0.ckpt")
    trainer.save_checkpoint(folder / "final.ckpt")
    seen = {"weights": plain(dict(task.state_dict())), "read": reader.seen[-1:]}
    seen["uneven"] = trainer.validate(task, batches(1 + rank()), verbose=False)
    seen["generated"] = plain(trainer.predict(task, batches(2 - rank())))
    if not start:
        trainer.validate(task, batches(1), ckpt_path="best", verbose=False)
        seen["best"] = plain(dict(task.state_dict()))
    return task, seen


def with_fabric(folder, strategy, start=None, build=llama, **options):
    fabric = lightning.Fabric(strategy=strategy, **places(), **options)
    fabric.launch()
    module = build().train()
    module.gradient_checkpointing_enable({"use_reentrant": False})
    model, optimizer = fabric.setup(module, adam(module.parameters()))
    model.mark_forward_method("generate")
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    state["schedule"] = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 1, 0.5)
    if start:
        fabric.load(start / "epoch=0.ckpt", state)
    for epoch in range(state["epoch"], 2):
        for index, tokens in enumerate(map(fabric.to_device, batches(4))):
            with fabric.no_backward_sync(model, index % 2 == 0):
                fabric.backward(model(tokens, labels=tokens).loss)
            if index % 2:
                norm = fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()
        state["schedule"].step()
        fabric.save(folder / f"epoch={epoch}.ckpt", {**state, "epoch": epoch + 1})
    seen = {"weights": plain(dict(model.state_dict())), "norm": plain(norm)}
    seen["read"] = [plain(next(model.parameters()).std(0))] if fabric.is_global_zero else []
    with torch.no_grad():
        mine = [*map(fabric.to_device, batches(1 + rank()))]
        seen["uneven"] = plain([model.eval()(tokens, labels=tokens).loss for tokens in mine])
        seen["generated"] = plain(model.generate(mine[0], max_new_tokens=2 + rank(), eos_token_id=None))
    if not start:
        fabric.load(folder / "epoch=0.ckpt", {"model": model})
        seen["best"] = plain(dict(model.state_dict()))
    return module, seen


def as_under_torchrun():
    os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE=str(world()), LOCAL_WORLD_SIZE=str(world()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")


def wait_after_wrapping():
    """Lightning builds torch's DDP on a side stream that it never waits for, which the simulated GPU calls a race."""

    def wrap(stock, *args, **kwargs):
        torch.cuda.synchronize()
        stock(*args, **kwargs)
        torch.cuda.synchronize()

    if on_gpu():
        Patches().wrap(DistributedDataParallel, "__init__", wrap)


def launch(script, folder, *args, under_run=None, on=None, **kwargs):
    """Each rank's result. `under_run` is a backend for `anyshard run`, and `on` the one that must have sharded."""

    def job():
        as_under_torchrun()
        folder.mkdir(exist_ok=True)
        if not under_run and not on:
            wait_after_wrapping()
        if under_run:
            run._install({"backend": under_run}, folder.with_suffix(".sharded"), False)
        module, seen = script(folder, *args, **kwargs)
        torch.distributed.barrier()
        assert [sharded.plan.backend for sharded in sharded_states_in(module)] == [*filter(None, [on or under_run])]
        return seen

    return run_on_ranks(2, job)
