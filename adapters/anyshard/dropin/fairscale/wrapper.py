"""fairscale's `FullyShardedDataParallel`, on a `ShardedModel`."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Callable, ClassVar, NoReturn

import torch
from torch import nn

from anyshard import nested
from anyshard.checkpoint import statedict
from anyshard.config import ShardConfig
from anyshard.dropin.fairscale import local_state, optimizer_state
from anyshard.dropin.fairscale.front import FairscaleFront, FlattenParamsWrapper, without_fronts
from anyshard.dropin.fairscale.wraps import DIVIDE_FACTORS, FairscaleWrap, stays_on_gpu
from anyshard.dropin.sharding import Convert, Sharding
from anyshard.dropin.wraps import Wrap, is_private, own_parameters
from anyshard.errors import MissingMemberError, ShardingError
from anyshard.local import first_rank_state
from anyshard.state import find_param
from anyshard.translate.fairscale import DEFAULTS, WRAPPER_ONLY

_FROM_SHARDED_MODEL = ("save", "load", "plan", "backend")
_BACKWARD_HOOK = "_post_backward_hook"
#: What `install()` was given.
INSTALLED_OPTIONS: dict[str, Any] = {}


class TrainingState(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD_PRE = enum.auto()
    BACKWARD_POST = enum.auto()
    SUMMON_FULL_PARAMS = enum.auto()


def unsupported(name: str, repair: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ShardingError(f"fairscale's {name} has no equivalent here. {repair}")

    return refuse


_refuse_backward_hook = unsupported(_BACKWARD_HOOK, "Edit the parameters' .grad after backward.")


class FullyShardedDataParallel(FairscaleFront):
    """Takes fairscale's arguments, and by keyword any option of `ShardConfig`, such as `backend`."""

    #: While `auto_wrap` runs. Its model is whole already, so only the outermost wraps need to shard.
    _only_marks: ClassVar[bool] = False
    _wrap: FairscaleWrap

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if not isinstance(module, nn.Module):
            raise ShardingError(f"FullyShardedDataParallel wraps an nn.Module, and got {module!r}. Pass the model.")
        if hasattr(type(self), _BACKWARD_HOOK):
            _refuse_backward_hook()
        super().__init__(module)
        given = dict(**dict(zip(DEFAULTS, args)), **kwargs)
        options = INSTALLED_OPTIONS | {name: value for name, value in given.items() if name not in DEFAULTS}
        old = {name: given.get(name, default) for name, default in DEFAULTS.items()}
        asked = {name: value for name, value in old.items() if name not in WRAPPER_ONLY}
        wrap = FairscaleWrap(self, ShardConfig.from_fairscale(**asked, parameters="local"), options)
        config, team = wrap.config, wrap.team
        vars(self).update(old, rank=team.rank, world_size=team.size, module=FlattenParamsWrapper._around(module))
        self.process_group = old["process_group"] or team.group
        if not hasattr(old["process_group_reduce_scatter"], "size"):  # fairscale takes a name too
            self.process_group_reduce_scatter = self.process_group
        self.cpu_offload = self.move_params_to_cpu = self.move_grads_to_cpu = config.offload
        self.compute_dtype = config.param_dtype or torch.float32
        self.buffer_dtype = config.buffer_dtype or self.compute_dtype
        self.compute_device = wrap.device
        self.state_dict_device = old["state_dict_device"] or self.compute_device
        pre = old["gradient_predivide_factor"] or _default_predivide_factor(team.size)
        vars(self).update(gradient_predivide_factor=pre, gradient_postdivide_factor=team.size / pre)
        self.training_state = TrainingState.IDLE
        self._is_root: bool | None = None  # for scripts to read
        if not FullyShardedDataParallel._only_marks:
            wrap.shard_if_possible()

    def _units(self) -> list[Wrap]:
        return self._wrap.all_within()

    @property
    def _sharding(self) -> Sharding | None:
        """The outermost wrap's, once that has sharded. Until then this is a plain module."""
        return self._wrap.sharding() if self._wrap.is_sharded else None

    def _lazy_init(self) -> Sharding:
        return self._wrap.sharding()

    def _reset_lazy_init(self) -> None:
        """Nothing to do: an outer wrap can always take over."""

    def _as_root(self, method: str) -> Sharding:
        sharding = self._lazy_init()
        if not self._wrap.is_outermost:
            raise ShardingError(f"{method} works on the whole model. Call it on the outermost wrap.")
        return sharding

    @contextlib.contextmanager
    def _in_state(self, state: TrainingState) -> Iterator[None]:
        earlier, self.training_state = self.training_state, state
        try:
            yield
        finally:
            self.training_state = earlier

    def assert_state(self, state: TrainingState | list[TrainingState]) -> None:
        if self.training_state not in (state if isinstance(state, list) else [state]):
            raise ValueError(f"The wrap is in {self.training_state}, not in {state}.")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sharding = self._lazy_init()
        # fairscale casts the inputs to fp16 even if the weights stay in fp32, which takes autocast.
        is_mixed = self._is_root and self.mixed_precision and self.compute_dtype == torch.float32
        if is_mixed and torch.is_autocast_enabled():
            args, kwargs = nested.cast_floats((args, kwargs), torch.float16)
        with self._in_state(TrainingState.FORWARD):
            result = (sharding.model if sharding.sharded.root is self._behind else self._behind)(*args, **kwargs)
        if self.clear_autocast_cache:
            torch.clear_autocast_cache()
        return result

    @property
    def params(self) -> list[nn.Parameter]:
        """The parameters that no inner wrap has."""
        return [*self._wrap.parameters(), *self._wrap.shared]

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return self._as_root("clip_grad_norm_()").model.clip_grad_norm_(max_norm, norm_type)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._as_root("no_sync()").model.no_sync()

    @contextlib.contextmanager
    def summon_full_params(self, recurse: bool = True, volatile: bool = False) -> Iterator[None]:
        """Every rank sees whole weights. Rank 0's edits are kept, unless `volatile`."""
        sharded = self._lazy_init().sharded
        parameters = [each for wrap in self._wrap.family() for each in wrap.parameters()] if recurse else self.params
        summoning = sharded.summon("summon_full_params()", writes_back=not volatile)
        with self._in_state(TrainingState.SUMMON_FULL_PARAMS), summoning as summoned, contextlib.ExitStack() as stack:
            for wrap in self._wrap.apart() if recurse else ():
                stack.enter_context(wrap.holder.summon_full_params(volatile=volatile))  # type: ignore[operator]
            params = dict.fromkeys(filter(None, map(find_param, parameters)))
            if len(params) == len(sharded.params):
                summoned.open_all()
            held = [summoned.look_up(each) for each in params]  # so that one rank can read them alone
            yield
            held.clear()

    def apply(self, fn: Callable[[nn.Module], None]) -> FullyShardedDataParallel:
        with self._sharding.sharded.summon("apply()", True) if self._sharding else contextlib.nullcontext():
            self._behind.apply(fn)
            fn(self)
        return self

    def reset_parameters(self) -> None:
        if not self.allow_reset_parameters:
            raise ShardingError("reset_parameters() after wrapping needs allow_reset_parameters=True, as in fairscale.")
        with self.summon_full_params():
            self._plain.reset_parameters()  # type: ignore[operator]

    def _apply(self, fn: Convert, recurse: bool = True) -> FullyShardedDataParallel:
        """`to`, `cuda`, `half` and the like. A new dtype, or a move to a GPU, shards the model afresh."""
        if self._sharding is None:
            return super()._apply(fn)
        if not stays_on_gpu(self, fn):
            self._wrap.convert(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The plain model's state dict. Call it on all ranks."""
        destination, prefix, keep_vars = _state_dict_arguments(*args, **kwargs)
        keeps = not self.state_dict_on_rank_0_only or self.rank == 0
        with without_fronts(self._plain):
            if self._wrap.outer is None and self._sharding is not None:
                state = self._sharding.model.state_dict(prefix=prefix, rank0_only=self.state_dict_on_rank_0_only)
            else:
                state = self._plain.state_dict(prefix=prefix, keep_vars=keep_vars)
        device = "cpu" if self.cpu_offload else self.state_dict_device
        moved: dict[int, Any] = {id(value): value for value in state.values() if torch.is_tensor(value)}
        moved = {key: value.to(device) for key, value in moved.items()}  # once each, so that ties stay
        state.update({key: moved.get(id(value), value) for key, value in state.items()})
        return _into(destination, state if keeps else type(state)())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        runs_override = not self.flatten_parameters  # fairscale calls the method of its flattening wrapper
        with without_fronts(self._plain):
            if self._wrap.outer is None and self._sharding is not None:
                return statedict.load_state_dict(self._sharding.sharded, state_dict, runs_override, strict=strict)
            if runs_override:
                return self._plain.load_state_dict(state_dict, strict)
            return nn.Module.load_state_dict(self._plain, state_dict, strict)

    def local_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's shards. It needs no other rank."""
        destination, prefix, _ = _state_dict_arguments(*args, **kwargs)
        sharded = self._as_root("local_state_dict()").sharded
        first_rank_state.withdraw(sharded)
        device = "cpu" if self.cpu_offload else self.state_dict_device
        return _into(destination, local_state.state_dict(sharded, prefix, device))

    def local_metadata_dict(self) -> dict[str, Any]:
        return local_state.metadata(self._as_root("local_metadata_dict()").sharded)

    def load_local_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Takes what this class or fairscale's own gave this rank. Call it on all ranks."""
        self._as_root("load_local_state_dict()")
        return local_state.load(self._wrap, state_dict, strict)

    consolidate_shard_weights = staticmethod(local_state.consolidate)

    def gather_full_optim_state_dict(self, optim: Any, **ignored: Any) -> dict[str, Any] | None:
        """The whole state in fairscale's layout on rank 0, and None elsewhere. Call it on all ranks."""
        sharded = self._as_root("gather_full_optim_state_dict()").sharded
        first_rank_state.withdraw(sharded)
        return optimizer_state.gather(sharded, self._units(), optim)

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """What this rank's `optimizer.load_state_dict` takes."""
        sharded = self._as_root("get_shard_from_optim_state_dict()").sharded
        return optimizer_state.cut(sharded, self._units(), full_optim_state_dict)

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """The sum of the ranks' gradients is divided by both."""
        for wrap in self._units()[: None if recursive else 1]:
            vars(wrap.holder).update(zip(DIVIDE_FACTORS, (pre, post)))
        for wrap in self._units():
            if isinstance(wrap, FairscaleWrap) and (wrap is self._wrap or wrap.is_apart):
                wrap.scale_gradients()

    def append_shared_param(self, p: nn.Parameter) -> None:
        """Says that another wrap owns this parameter of the module. The outermost wrap has found the tie anyway."""
        if not any(p is each for module in self._wrap.members() for each in own_parameters(module)):
            raise ShardingError(
                "append_shared_param got a tensor that is no parameter of this wrap's module, which would see only "
                "one rank's piece of it. Assign it to an attribute of that module before wrapping."
            )
        self._wrap.shared.append(p)
        self._wrap.scale_gradients()

    def non_shared_params(self) -> list[nn.Parameter]:
        return self._wrap.parameters()

    def extra_repr(self) -> str:
        backend = self._sharding.model.backend if self._sharding else self._wrap.config.backend
        shown = ("world_size", "flatten_parameters", "mixed_precision")
        shown += ("reshard_after_forward", "compute_dtype", "buffer_dtype", "cpu_offload") if self.verbose else ()  # type: ignore[assignment]
        return ", ".join([f"{type(self._plain).__name__} on {backend}", *(f"{n}={getattr(self, n)}" for n in shown)])

    def __getattr__(self, name: str) -> Any:
        sharding = self._sharding if "_wrap" in vars(self) else None
        if name in _FROM_SHARDED_MODEL and not hasattr(self._plain, name):
            member = getattr(self._lazy_init().model, name)
            return functools.partial(self._call_on_whole_model, name) if callable(member) else member
        if name == "save_pretrained" and hasattr(self._plain, name):
            return functools.partial(self._call_on_whole_model, name)
        if sharding is not None and sharding.sharded.root is self._behind and not name.startswith("_"):
            return sharding.model.__getattr__(name)  # so that the module's methods gather
        if "_wrap" in vars(self) and is_private(name) and not hasattr(self._behind, name):
            raise MissingMemberError("FullyShardedDataParallel", name)
        return super().__getattr__(name)

    def _call_on_whole_model(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with without_fronts(self._plain):
            return getattr(self._as_root(f"{name}()").model, name)(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _BACKWARD_HOOK:
            _refuse_backward_hook()
        super().__setattr__(name, value)
        if name in DIVIDE_FACTORS:
            self._wrap.scale_gradients()


def _default_predivide_factor(ranks: int) -> float:
    """A power of two near the root of their number."""
    factor = 1
    while ranks % factor == 0 and factor * factor < ranks:
        factor *= 2
    return float(factor)


def get_fsdp_instances(mod: nn.Module, skip_empty: bool = False) -> list[FullyShardedDataParallel]:
    return [m for m in mod.modules() if isinstance(m, FullyShardedDataParallel) and (not skip_empty or m.params)]


def _state_dict_arguments(destination: Any = None, prefix: str = "", keep_vars: bool = False) -> tuple[Any, str, bool]:
    return destination, prefix, keep_vars


def _into(destination: Any, state: Any) -> Any:
    if destination is None:
        return state
    destination.update(state)
    if hasattr(destination, "_metadata"):
        destination._metadata.update(getattr(state, "_metadata", {}))
    return destination
