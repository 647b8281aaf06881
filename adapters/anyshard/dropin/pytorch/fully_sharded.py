"""torch's `FullyShardedDataParallel`, with local parameters.

The objects stay torch's own, in the same tree, so `isinstance` and its static methods work. Their constructor never
runs, and the methods below take the place of those that would need its state.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple, NoReturn

import torch
from torch import nn
from torch.distributed import fsdp

from anyshard.config import ShardConfig
from anyshard.dropin.installation import Installation
from anyshard.dropin.interop.other_wrappers import guard_other_wrappers
from anyshard.dropin.interop.torch_api.fsdp1 import OPTIMIZER_METHODS, form_for, patch_optimizer_methods
from anyshard.dropin.interop.torch_api.optimizers import moved_to_cpu
from anyshard.dropin.pytorch.borrowed import borrow_from_other_models, gather_lender_once
from anyshard.dropin.pytorch.forward_steps import Fsdp1Handle, patch_forward_steps
from anyshard.dropin.pytorch.wrapper_classes import LikeItsBase, is_a_backends, split_keywords
from anyshard.dropin.pytorch.wraps import TorchWrap
from anyshard.dropin.sharding import Convert, Sharding
from anyshard.dropin.wraps import is_private
from anyshard.errors import MissingMemberError, ShardingError
from anyshard.local.view import LocalView
from anyshard.patching import Function, Patches, either
from anyshard.plan.build import KEEPS_PRECISION
from anyshard.plan.ignored import KEEPS_BUFFERS
from anyshard.plan.names import plain_name
from anyshard.state import STAND_IN, Form, in_form, parameters_of, sharded_states_in
from anyshard.training import clipping
from anyshard.versions import fsdp1
from anyshard.versions.transforms import outside_compiler, skip_frame

_Torchs: Any = fsdp.FullyShardedDataParallel
_SIGNATURE = inspect.signature(_Torchs.__init__)
_WRAPPED = "_fsdp_wrapped_module"
_FULL_PRECISION_IN_EVAL = "FSDP_USE_FULL_PREC_IN_EVAL"
_NOT_OPTIONS = ("auto_wrap_policy", "param_init_fn", "ignored_modules", "ignored_states", "ignored_parameters")


class _OuterWrapper(NamedTuple):
    """The wrapper whose policy is wrapping its children."""

    options: Mapping[str, Any]
    ignored_modules: set[nn.Module]
    ignored_params: set[torch.Tensor]
    #: Otherwise the model is whole already, and only the outermost wrapper needs to shard.
    is_meta: bool


_OUTER: contextvars.ContextVar[_OuterWrapper | None] = contextvars.ContextVar("outer", default=None)
_IS_IN_STATE_DICT = contextvars.ContextVar("is_in_state_dict", default=False)


class _WrapperCall(TorchWrap):
    @property
    def module(self) -> nn.Module:
        return self.holder._modules[_WRAPPED]  # type: ignore[return-value]

    def shard(self, convert: Convert | None = None) -> Sharding:
        sharding = super().shard(convert)
        if isinstance(view := sharding.sharded.view, LocalView):
            view.state_dicts.mesh = vars(self.holder)["_device_mesh"]
        for wrap in self.family():  # up to torch 2.1, multi-tensor kernels skip a launch that ends in an empty tensor
            vars(wrap.holder)["params"] = [each for each in wrap.parameters() if each.numel()]
            if wrap.config.strategy == "hybrid" and "_inter_node_pg" not in vars(wrap.holder):
                topology = sharding.sharded.topology
                vars(wrap.holder).update(_hybrid_attributes(topology.shard.group, topology.replicas.group))
        return sharding


def _construct(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    kwargs, own = split_keywords(kwargs)
    bound, outer = _SIGNATURE.bind(wrapper, *args, **kwargs), _OUTER.get()
    bound.apply_defaults()
    given = dict(list(bound.arguments.items())[1:])
    module, options = given.pop("module"), outer.options if outer else {**INSTALLATION.options, **own}
    if not isinstance(module, nn.Module):
        raise ShardingError(f"FullyShardedDataParallel wraps an nn.Module, and got {module!r}. Pass the model.")
    if given["mixed_precision"] is not None and os.environ.get(_FULL_PRECISION_IN_EVAL) == "1":
        raise ShardingError(
            f"{_FULL_PRECISION_IN_EVAL}=1 has no equivalent here: evaluation runs in param_dtype too. Unset it, and "
            "use autocast for training in place of mixed_precision."
        )
    strategy = given["sharding_strategy"] or fsdp.ShardingStrategy.FULL_SHARD
    keeps = strategy.name == "_HYBRID_SHARD_ZERO2"
    asked = {name: value for name, value in given.items() if name not in _NOT_OPTIONS}
    config = ShardConfig.from_fsdp1(
        **{**asked, "sharding_strategy": "HYBRID_SHARD" if keeps else strategy}, parameters="local"
    )
    if outer is None:
        borrow_from_other_models(module)
    ignored_modules, ignored = outer[1:3] if outer else _find_ignored(module, given)
    patch_methods()
    nn.Module.__init__(wrapper)
    wrapper._modules[_WRAPPED] = module
    wrapper._register_state_dict_hook(_save_plain_names)
    wrapper.register_load_state_dict_post_hook(_report_plain_names)
    if given["auto_wrap_policy"] is not None:
        is_meta = _WrapperCall(wrapper, config, options, ignored).is_meta_on_any_rank("FullyShardedDataParallel()")
        _wrap_children(module, given, _OuterWrapper(options, ignored_modules, ignored, is_meta))
    wrap = _WrapperCall(wrapper, config, options, ignored)
    wrap.keeps_gathered |= keeps
    wrap.syncs_buffers = given["sync_module_states"]
    _materialise(wrap, given["param_init_fn"], ignored_modules)
    gather_lender_once(module, wrap.members())
    _describe(wrapper, wrap, {**given, "sharding_strategy": strategy})
    if outer is None or outer.is_meta:
        wrap.shard_if_possible()


def _find_ignored(module: nn.Module, given: Mapping[str, Any]) -> tuple[set[nn.Module], set[torch.Tensor]]:
    """What an inner wrapper ignores stays so."""
    listed = [each for name in _NOT_OPTIONS[2:] for each in given.get(name) or ()]
    modules = {inner for each in listed if isinstance(each, nn.Module) for inner in each.modules()}
    modules -= {each for wrapper in modules if STAND_IN in vars(wrapper) for each in wrapper.modules()}
    parameters = {each for each in listed if isinstance(each, torch.Tensor)}
    for each in modules:
        vars(each).update({KEEPS_PRECISION: True, KEEPS_BUFFERS: True})
        parameters.update(each.parameters(recurse=False))
    inner = (vars(each)[STAND_IN].ignored for each in module.modules() if STAND_IN in vars(each))
    return modules, parameters.union(*inner)


def _wrap_children(module: nn.Module, given: Mapping[str, Any], outer: _OuterWrapper) -> None:
    for name, each in module.named_modules():
        if isinstance(each, _Torchs):
            raise ShardingError(f"{name!r} is wrapped already, and auto_wrap_policy forbids that. Drop either.")
    passed = {name: value for name, value in given.items() if name not in _NOT_OPTIONS or name == "param_init_fn"}
    token = _OUTER.set(outer)
    try:
        fsdp1.wrap_children(module, given["auto_wrap_policy"], FullyShardedDataParallel, *outer[1:3], passed)
    finally:
        _OUTER.reset(token)


def _describe(wrapper: Any, wrap: _WrapperCall, given: Mapping[str, Any]) -> None:
    for inner in wrap.all_within():
        vars(inner.holder)["_is_root"] = inner is wrap
    vars(wrapper).update(
        fsdp1_attributes(given, wrap.team.group, wrap.device, wrap.parameters()), _handle=Fsdp1Handle(wrap)
    )
    if isinstance(given["process_group"], tuple):
        vars(wrapper).update(_hybrid_attributes(*given["process_group"]))
    elif (mesh := given.get("device_mesh")) is not None and mesh.ndim == 2:
        vars(wrapper).update(_hybrid_attributes(mesh.get_group(1), mesh.get_group(0)))


def _hybrid_attributes(shard: Any, replicas: Any) -> dict[str, Any]:
    """A hybrid wrapper's own group is the one that it shards over. None stands for a single rank."""
    if shard is None:
        return {}
    return {"process_group": shard, "rank": shard.rank(), "world_size": shard.size(), "_inter_node_pg": replicas}


def fsdp1_attributes(given: Mapping[str, Any], group: Any, device: torch.device, params: list[Any]) -> dict[str, Any]:
    """Those that scripts and torch's static methods read, from the constructor's arguments."""
    return dict(
        {name: given[name] for name in ("sharding_strategy", "backward_prefetch", "forward_prefetch")},
        process_group=group,
        rank=group.rank(),
        world_size=group.size(),
        compute_device=device,
        limit_all_gathers=given["limit_all_gathers"],
        mixed_precision=given["mixed_precision"] or fsdp.MixedPrecision(),
        cpu_offload=given["cpu_offload"] or fsdp.CPUOffload(),
        training_state=fsdp1.idle_state(),
        _use_orig_params=given.get("use_orig_params", False),
        _device_mesh=given.get("device_mesh"),
        _handle=None,
        _handles=[],  # of torch 2.0, where scripts free weights with them. Nothing here is left gathered
        _streams={},
        params=params,
        _state_dict_type=fsdp.StateDictType.FULL_STATE_DICT,
        _state_dict_config=fsdp.FullStateDictConfig(),
        _optim_state_dict_config=getattr(getattr(fsdp, "api", None), "FullOptimStateDictConfig", type(None))(),
    )


def _materialise(wrap: _WrapperCall, initialise: Callable[[nn.Module], object] | None, ignored: set[nn.Module]) -> None:
    """In torch's order, so that an initialiser draws the same numbers."""
    if initialise is not None and not callable(initialise):
        raise ShardingError(f"param_init_fn={initialise!r} is not valid: it must be a function of a module.")
    members = {module for module in wrap.members() if module not in ignored}
    tensors = [*wrap.parameters(), *(each for module in members for each in module.buffers(recurse=False))]
    if not any(each.is_meta for each in tensors):
        return
    queue = collections.deque([wrap.module] if wrap.module in members else [])
    while queue:
        module: Any = queue.popleft()
        members.discard(module)
        if fsdp1.INITIALISES_EACH_MODULE:
            queue += [child for child in module.children() if child in members and child not in queue]
        if initialise is not None:
            initialise(module)
        elif not fsdp1.INITIALISES_EACH_MODULE or [*module.parameters(False), *module.buffers(False)]:
            module.to_empty(device=wrap.device, **{"recurse": False} if fsdp1.INITIALISES_EACH_MODULE else {})
            with torch.no_grad():
                module.reset_parameters()


def _is_ours(wrapper: nn.Module) -> bool:
    return STAND_IN in vars(wrapper)


def _wrap_of(wrapper: nn.Module) -> _WrapperCall:
    return vars(wrapper)[STAND_IN]  # type: ignore[no-any-return]


def _root_of(wrapper: nn.Module, call: str) -> _WrapperCall:
    if not _wrap_of(wrapper).is_outermost:
        raise ShardingError(f"{call} works on the whole model. Call it on the outermost FullyShardedDataParallel.")
    return _wrap_of(wrapper)


@outside_compiler
def _start_forward(wrapper: nn.Module, inputs: Any) -> tuple[nn.Module, Any]:
    wrap = _wrap_of(wrapper)
    sharding = wrap.sharding()
    return sharding.model if sharding.sharded.root is wrap.module else wrap.module, wrap.prepare_inputs(inputs)


def _save_plain_names(wrapper: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    inner = f"{prefix}{_WRAPPED}."
    for key in [key for key in state if key.startswith(inner)]:
        state[prefix + key.removeprefix(inner)] = state.pop(key)


def _report_plain_names(wrapper: nn.Module, incompatible: Any) -> None:
    for keys in incompatible:
        keys[:] = map(plain_name, keys)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _with_plain_names(wrapper: nn.Module, named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    is_summoned = _wrap_of(wrapper).is_summoned
    return ((name.replace(f"{_WRAPPED}.", "") if is_summoned else name, each) for name, each in named)


class _WrapperMethods(nn.Module):
    """`self` is one of torch's wrappers."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module, (args, kwargs) = _start_forward(self, (args, kwargs))
        return module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return _root_of(self, "no_sync()").sharding().model.no_sync()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        wrap = _root_of(self, "clip_grad_norm_()")
        members = parameters_of(self).values() if wrap.ignored else ()
        ignored = [each.grad for each in members if each in wrap.ignored and each.grad is not None]
        sharded = wrap.sharding().sharded
        # As in torch, each rank adds its own norm of an inner wrap that does not shard.
        unsummed = [each for each in sharded.family()[1:] if each.topology.shard.size == 1]
        return clipping.clip_grad_norm(sharded, float(max_norm), float(norm_type), ignored, unsummed)

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        with _wrap_of(self).sharding().sharded.summon("apply()", writes_back=True):
            return nn.Module.apply(self, fn)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if not _wrap_of(self).is_sharded:
            return nn.Module._apply(self, fn)  # type: ignore[no-untyped-call]
        _wrap_of(self).convert(fn)
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return _with_plain_names(self, nn.Module.named_parameters(self, *args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Any:
        return _with_plain_names(self, nn.Module.named_buffers(self, *args, **kwargs))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if _IS_IN_STATE_DICT.get():
            return nn.Module.state_dict(self, *args, **kwargs)
        wrap, config = _wrap_of(self), vars(self)["_state_dict_config"]
        form, token = form_for(self._state_dict_type, config), _IS_IN_STATE_DICT.set(True)
        try:
            with in_form([sharded := wrap.sharding().sharded], form):
                form, state = sharded.form, nn.Module.state_dict(self, *args, **kwargs)
        finally:
            _IS_IN_STATE_DICT.reset(token)
        prefix, on_cpu = args[1] if args[1:] else kwargs.get("prefix", ""), getattr(config, "offload_to_cpu", False)
        staying = {each.data_ptr() for each in (*wrap.ignored, *self.buffers()) if _is_dense(each)}
        for key in [key for key in state if key.startswith(prefix)]:
            value = state.pop(key)
            if form is not Form.FIRST_RANK or wrap.team.rank == 0:
                is_moved = form is not Form.SHARDED and _is_dense(value) and value.data_ptr() not in staying
                value = moved_to_cpu(value) if on_cpu else value.to(wrap.device) if is_moved else value
                state[key] = value
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return nn.Module.load_state_dict(self, *args, **kwargs)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        _wrap_of(self).sharding()
        for key in [key for key in state if key.startswith(prefix)]:
            state[f"{prefix}{_WRAPPED}.{key[len(prefix) :]}"] = state.pop(key)
        nn.Module._load_from_state_dict(self, state, prefix, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            module = _wrap_of(self).module
        if is_private(name) and not hasattr(module, name):
            raise MissingMemberError("FullyShardedDataParallel", name)
        return getattr(module, name)

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise ShardingError("register_comm_hook has no equivalent here. For a narrower reduction, pass reduce_dtype.")


@functools.cache
def patch_methods() -> None:
    patch_optimizer_methods()
    patches = Patches()
    patch_forward_steps(patches)
    for name, ours in vars(_WrapperMethods).items():
        if inspect.isfunction(ours):
            patches.wrap(_Torchs, name, either(_is_ours, ours))
    stock = _Torchs.module.fget
    patches.set(_Torchs, "module", property(lambda each: _wrap_of(each).module if _is_ours(each) else stock(each)))
    skip_frame(_WrapperMethods.forward)


class FullyShardedDataParallel(_Torchs, metaclass=LikeItsBase):  # type: ignore[misc]
    """Takes torch's arguments, and by keyword any option of `ShardConfig`, such as `backend`."""

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _construct(self, module, *args, **kwargs)

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]


def _looked_up_at_each_call(name: str) -> staticmethod[Any, Any]:
    """Without `install`, torch's own are patched only at the first wrap."""
    return staticmethod(functools.wraps(getattr(_Torchs, name))(lambda *a, **k: getattr(_Torchs, name)(*a, **k)))


for _name in ("summon_full_params", *OPTIMIZER_METHODS):
    if hasattr(_Torchs, _name):
        setattr(FullyShardedDataParallel, _name, _looked_up_at_each_call(_name))


def _construct_unless_a_backends(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    (stock if is_a_backends(module) else _construct)(wrapper, module, *args, **kwargs)


def _prepare_model(stock: Function, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """With mixed precision, accelerate makes FSDP1's flat parameters fp32 after wrapping, and these have none."""
    given = inspect.signature(stock).bind(accelerator, model, *args, **kwargs).arguments
    will_wrap = accelerator.distributed_type == "FSDP" and not (accelerator.is_fsdp2 or given.get("evaluation_mode"))
    if will_wrap and accelerator.mixed_precision != "no" and not sharded_states_in(model):
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data = parameter.data.float()
    return stock(accelerator, model, *args, **kwargs)


def _patch(patches: Patches) -> None:
    guard_other_wrappers()  # first, so that it guards what is left of torch's
    patch_methods()  # now, since a script may take hold of one before its first wrap
    patches.wrap(_Torchs, "__init__", _construct_unless_a_backends)
    patches.after_import(
        "accelerate.accelerator", lambda module: patches.wrap(module.Accelerator, "prepare_model", _prepare_model)
    )


INSTALLATION = Installation(_patch)
