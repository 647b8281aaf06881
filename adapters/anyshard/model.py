"""`ShardedModel`: a thin front that delegates."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Callable, NoReturn, TypeVar

import torch
from torch import nn

from anyshard.checkpoint import filling, loading, pretrained, saving
from anyshard.checkpoint.statedict import StateDicts
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.plan.layout import Plan
from anyshard.runtime import build
from anyshard.runtime.engine import Engine
from anyshard.runtime.entries import Entries
from anyshard.runtime.viewer import Viewer
from anyshard.training import clipping, ema, optimizers, recompute
from anyshard.training.readers import Readers
from anyshard.training.scaler import GradScaler

_Optimizer = TypeVar("_Optimizer")

# Shared with the module, so that code that walks a parent container finds everything at its plain path.
_SHARED = (
    *("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_load_state_dict_post_hooks"),
)


class ShardedModel(nn.Module):
    """Shards `module` in place, and behaves like it. The options are those of `ShardConfig`.

    Any other method of the module runs with the weights gathered, and any other attribute passes through.
    """

    _engine: Engine
    _entries: Entries
    _state_dicts: StateDicts

    def __init__(
        self, module: nn.Module, config: ShardConfig | Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__()
        if not isinstance(config, (ShardConfig, Mapping, type(None))):
            raise ShardingError(f"config={config!r} is not a ShardConfig. Pass options by name, as in backend='fsdp2'.")
        given = vars(config) if isinstance(config, ShardConfig) else config or {}
        prepared = build.prepare(module, {**given, **options})
        fill = filling.plan_filling(prepared)
        engine = build.shard(prepared)
        engine.present_gradient = Readers().present
        state_dicts = StateDicts(engine)
        fill(engine)
        build.cast_buffers(engine)
        entries = Entries(engine, functools.partial(recompute.transform, engine.config))
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self).update(_engine=engine, _entries=entries, _state_dicts=state_dicts)
        del vars(self)["training"]  # the module's flag serves

    @property
    def module(self) -> nn.Module:
        """The wrapped module. Between calls its parameters are this rank's pieces."""
        return self._engine.root

    @property
    def backend(self) -> str:
        return self._engine.plan.backend

    @property
    def plan(self) -> Plan:
        """The units, and what each rank holds of them. It prints as a table."""
        return self._engine.plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._entries.call_root(*args, **kwargs)

    def optimizer(
        self, cls: Callable[..., _Optimizer], groups: Iterable[Any] | None = None, **options: Any
    ) -> _Optimizer:
        """The fastest correct optimizer of that class. `groups` is what torch takes, and may name parameters."""
        return optimizers.build_optimizer(self._engine, cls, groups, options)  # type: ignore[no-any-return]

    def adopt(self, optimizer: _Optimizer) -> _Optimizer:
        """Rebind an optimizer that was built before wrapping, with its groups and state."""
        return optimizers.adopt(self._engine, optimizer)  # type: ignore[no-any-return]

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> torch.Tensor:
        """Clip by the norm over all ranks, and return that norm."""
        return clipping.clip_grad_norm(self._engine, float(max_norm), float(norm_type))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in this block adds to whole local gradients. The next one outside reduces them."""
        backward = self._engine.backward
        syncs, backward.syncs = backward.syncs, False
        try:
            yield
        finally:
            backward.syncs = syncs

    def grad_scaler(self, **options: Any) -> GradScaler:
        """An fp16 loss scaler on which all ranks agree. It takes the options of torch's."""
        return GradScaler(self._engine.topology, **options)

    def update_ema(self, source: nn.Module, decay: float) -> None:
        """`self = decay * self + (1 - decay) * source`, for parameters and float buffers. Other buffers are copied."""
        self._engine.refuse_while_gathered("update_ema()")
        ema.update_ema(self._engine, source, decay)

    @contextlib.contextmanager
    def gathered(self, writeback: bool = False) -> Iterator[None]:
        """Every rank sees whole weights, and can run the model alone. `writeback` keeps rank 0's edits."""
        with Viewer(self._engine, "gathered()", writeback) as viewer:
            viewer.open_all()
            yield

    def reshard(self) -> None:
        """Free every gathered weight. A backward that needs them gathers again."""
        self._engine.backward.unpin()
        self._engine.free_idle()

    def state_dict(self, *args: Any, rank0_only: bool = False, **kwargs: Any) -> Any:
        """The plain model's state dict, on the CPU. Call it on all ranks; with `rank0_only` the others get {}."""
        return self._state_dicts.state_dict(rank0_only, *args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any] | None, strict: bool = True) -> Any:  # type: ignore[override]
        """Call it on all ranks, with the plain model's state dict on each, or on rank 0 alone."""
        return self._state_dicts.load_state_dict(state_dict, strict)

    def save(
        self,
        path: str | os.PathLike[str],
        optimizer: Any = None,
        extra: Any = None,
        blocking: bool = True,
        *,
        trained_only: bool = False,
    ) -> concurrent.futures.Future[None] | None:
        """Write a checkpoint folder, whole or not at all. `optimizer` may be a dict of them.

        With `blocking=False` it returns a future once the state is copied. `trained_only` leaves out frozen weights.
        """
        if self._engine.viewer is not None and self._engine.viewer.writes_back:
            self._engine.refuse_while_gathered("save()")
        return saving.save(self._engine, Path(path).expanduser(), optimizer, extra, blocking, trained_only)

    def load(self, path: str | os.PathLike[str], optimizer: Any = None) -> Any:
        """Load a checkpoint from any backend, rank count or torch version, and return its `extra`."""
        self._engine.refuse_while_gathered("load()")
        return loading.load(self._engine, Path(path).expanduser(), optimizer)

    def apply(self, fn: Callable[[nn.Module], None]) -> ShardedModel:
        """As on the plain model: `fn` sees whole weights, and rank 0's edits are kept."""
        with Viewer(self._engine, "apply()", writes_back=True):
            self.module.apply(fn)
        return self

    def train(self, mode: bool = True) -> ShardedModel:
        self.module.train(mode)
        return self

    def compile(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError("A sharded model is compiled unit by unit. Pass compile=True when you wrap it.")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> ShardedModel:
        """`to`, `cuda`, `half` and the like: fine where they ask for what is so already."""
        device = self._engine.topology.device
        for dtype in {bucket.plan.dtype for bucket in self._engine.buckets}:
            result = fn(torch.empty(0, dtype=dtype, device=device))
            if (result.dtype, result.device) != (dtype, device):
                raise ShardingError(
                    f"The model is sharded as {dtype} on {device}, and cannot change to {result.dtype} on "
                    f"{result.device}. Convert the module before wrapping, or use the param_dtype and device options."
                )
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{type(self.module).__name__} on {self.backend}"

    def __getattr__(self, name: str) -> Any:
        if "_engine" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        value = getattr(self.module, name)
        if name == "save_pretrained":  # run on every rank, it would write the same files at once
            return functools.partial(pretrained.save_pretrained, self._engine)
        is_method = inspect.ismethod(value) and isinstance(value.__self__, nn.Module)
        return self._entries.method(name, value) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_engine" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)
