"""A trainer's checkpoints in the form of `model.save`."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from anyshard.errors import ShardingError
from anyshard.patching import require_names
from anyshard.state import sharded_states_in

_SHARDS, _SCHEDULER = "anyshard", "scheduler.pt"


class ShardedCheckpoints:
    """Each rank writes and reads its own ranges of the weights and of the optimizer's state, and nothing is gathered.

    Put it before the `Trainer` of transformers, or before a subclass such as TRL's:

        class ShardedTrainer(ShardedCheckpoints, Trainer): ...

    It also resumes from stock checkpoints, and `save_model()` still writes a folder that transformers loads.
    """

    _is_checkpointing = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        overrides = [name for name, each in vars(ShardedCheckpoints).items() if inspect.isfunction(each)]
        require_names(transformers.Trainer, *overrides)

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        self._is_checkpointing = True
        try:
            _stock(self)._save_checkpoint(*args, **kwargs)
        finally:
            self._is_checkpointing = False

    def save_model(self: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
        if not (self._is_checkpointing and _internal_call):
            _stock(self).save_model(output_dir, _internal_call)
            return
        optimizer = None if self.args.save_only_model else _optimizer_of(self)
        has_adapters = hasattr(self.model, "peft_config")  # the stock trainer too saves only those
        _model_of(self).save(Path(output_dir, _SHARDS), optimizer, trained_only=has_adapters)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        if not self._is_checkpointing:
            _stock(self)._save_optimizer_and_scheduler(output_dir)
        elif self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Ours is loaded with the optimizer. Under `anyshard run` the model is not sharded before that."""
        if not Path(resume_from_checkpoint, _SHARDS).is_dir():
            _stock(self)._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _SHARDS).is_dir():
            _stock(self)._load_optimizer_and_scheduler(checkpoint)
        elif Path(checkpoint, _SCHEDULER).is_file():
            _model_of(self).load(Path(checkpoint, _SHARDS), _optimizer_of(self))
            self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, _SCHEDULER), weights_only=True))
        else:  # `save_only_model`
            _model_of(self).load(Path(checkpoint, _SHARDS))

    def _load_best_model(self: Any) -> None:
        if (shards := Path(self.state.best_model_checkpoint, _SHARDS)).is_dir():
            _model_of(self).load(shards)
        else:
            _stock(self)._load_best_model()


def _stock(trainer: ShardedCheckpoints) -> Any:
    return super(ShardedCheckpoints, trainer)


def _model_of(trainer: Any) -> Any:
    states = list(dict.fromkeys(each.outermost for each in sharded_states_in(trainer.model)))
    if len(states) != 1:
        raise ShardingError(
            f"ShardedCheckpoints needs one sharded model, and the trainer has {len(states)}. Pass it the result of "
            "ShardedModel, or start the script with `anyshard run` on several ranks."
        )
    return states[0].front


def _optimizer_of(trainer: Any) -> Any:
    from accelerate.optimizer import AcceleratedOptimizer  # `from_pretrained` does without accelerate

    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
