"""peft around a sharded model. Its new weights would be neither sharded nor averaged."""

from __future__ import annotations

import functools
from typing import Any

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import sharded_states_in


def _start(stock: Function, wrapper: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if sharded_states_in(model):
        raise ShardingError(
            "This model is sharded already, so each rank would train adapters of its own. Add them before "
            "sharding it, or in from_pretrained's `prepare`."
        )
    stock(wrapper, model, *args, **kwargs)


@functools.cache
def refuse_late_adapters() -> None:
    """A replaced layer shows at the next forward anyway, but a tuned prompt lies outside the model."""
    patches = Patches()
    patches.after_import("peft.peft_model", lambda module: patches.wrap(module.PeftModel, "__init__", _start))
