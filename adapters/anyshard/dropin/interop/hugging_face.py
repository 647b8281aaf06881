"""transformers' trainers and accelerate, given a `ShardedModel`.

They tell by a model's class what its labels are, whether it has adapters, and how to save it. So they get the module
within, which is sharded in place, and they put their DDP around that as usual.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from anyshard.dropin.interop.data_parallel import global_state_of
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import ShardedState, sharded_state_of


def _state_behind(value: object) -> ShardedState | None:
    """Only for a `ShardedModel` that adds no forward of its own."""
    is_front = isinstance(value, nn.Module) and {"_sharded", "forward"} <= vars(value).keys()
    return sharded_state_of(value) if is_front else None  # type: ignore[arg-type]


def _for_trainer(value: object) -> object:
    if (sharded := _state_behind(value)) is None:
        return value
    if sharded.config.exposes_shards:
        raise ShardingError(
            "This model has local parameters, and a Trainer would clip and save one rank's pieces. Drop "
            "parameters='local'."
        )
    return sharded.root


def _start_trainer(stock: Function, *args: Any, **kwargs: Any) -> None:
    stock(*map(_for_trainer, args), **{name: _for_trainer(value) for name, value in kwargs.items()})


@functools.cache
def _patch_class(cls: type) -> None:
    Patches().wrap(cls, "__init__", _start_trainer)


def _new_trainer(base: Any, cls: Any, *args: Any, **kwargs: Any) -> object:
    """Subclasses such as TRL's look at their models before `Trainer.__init__` runs, so theirs must unwrap them."""
    if any(map(_state_behind, (*args, *kwargs.values()))):
        _patch_class(cls)
    return super(base, cls).__new__(cls)


def _call_model_init(stock: Function, *args: Any, **kwargs: Any) -> Any:
    """Its first call may have begun before these patches were made, so it is too late to unwrap."""
    if _state_behind(model := stock(*args, **kwargs)) is not None:
        raise ShardingError("model_init returned a ShardedModel. Return its `.module`, which is sharded too.")
    return model


def _prepare_model(stock: Function, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (sharded := global_state_of(model)) is not None and _state_behind(sharded.front) is not None:
        model = sharded.root if model is sharded.front else model
        sharded.front._reclaim_forward()  # TRL's own computes with the head's weights
    return stock(accelerator, model, *args, **kwargs)


def _patch_trainer(patches: Patches, module: Any) -> None:
    patches.set(module.Trainer, "__new__", staticmethod(functools.partial(_new_trainer, module.Trainer)))
    patches.wrap(module.Trainer, "call_model_init", _call_model_init)


def patch_hugging_face(patches: Patches) -> None:
    patches.after_import("transformers.trainer", functools.partial(_patch_trainer, patches))
    patches.after_import(
        "accelerate.accelerator", lambda module: patches.wrap(module.Accelerator, "prepare_model", _prepare_model)
    )
