"""Takes over the step of the optimizers that hold a sharded model's parameters, and picks the way in which it runs.

torch's elementwise optimizers run on the shards, and its per-tensor ones on owners. Any other runs on the global
tensors, and its operations are recorded, unless the user has declared it to be of one of those kinds.

A hook of torch's finds those optimizers. It makes the step itself, and hands torch an optimizer with nothing to do.
"""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Sequence
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.ranks.signals import SIGNALS
from anyshard.state import (
    ShardedParam,
    drop_gradients,
    find_param,
    params_of_one_model,
    sharded_states_among,
    state_of_param,
)
from anyshard.tensors.expressions import digest, spell
from anyshard.tensors.tensor import GlobalTensor, replaced
from anyshard.training import on_tape, quantised_state
from anyshard.training.on_owners import step_on_owners
from anyshard.training.on_shards import mark_as_state, shard_state, step_on_shards, values_of
from anyshard.training.optimizers import members_of
from anyshard.versions import optim
from anyshard.versions.streams import refuse_capture
from anyshard.versions.subclasses import means_missing_memory
from anyshard.versions.transforms import outside_compiler

#: It gets the optimizer, its step as a function of it or a stand-in, and its global parameters.
Way = Callable[[Any, Callable[[Any], object], Sequence[ShardedParam]], None]

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD")
_PER_TENSOR = ("Muon", "Adafactor")
#: torch's own classes.
WAYS: dict[type, Way] = {
    **{getattr(torch.optim, name): step_on_shards for name in _ELEMENTWISE},
    **{getattr(torch.optim, name): step_on_owners for name in _PER_TENSOR if hasattr(torch.optim, name)},
}
#: With the id of the hook that makes its step, if it has one.
_ADOPTED: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
_DECLARED: weakref.WeakSet[Any] = weakref.WeakSet()
_HAS_STEPPED: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    if optim.HAS_STEP_HOOKS:
        optim.watch_steps(_before_step, _after_step)
        add_hooks = torch.optim.Optimizer.profile_hook_step  # it wraps each class's `step`, once
        Patches().set(
            torch.optim.Optimizer, "profile_hook_step", staticmethod(lambda step: add_hooks(_explaining(step)))
        )
    if not optim.HAS_LASTING_STEP_HOOKS:
        for cls in WAYS:
            _patch_step(cls)
    if not optim.HAS_STEP_HOOKS:
        optim.watch_steps(_start_recording, lambda optimizer, args, kwargs: _finish_step(optimizer))


def holds(optimizer: Any, cls: type) -> bool:
    """Whether it has a parameter of that class. torch.compile can trace this, and other optimizers meet no more."""
    for group in optimizer.param_groups:
        for member in group["params"]:
            if isinstance(member, cls):
                return True
    return False


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if not holds(optimizer, GlobalTensor):
        return None
    take_over_step(optimizer)
    return _start_recording(optimizer, args, kwargs)  # type: ignore[no-any-return]


@outside_compiler
def _start_recording(optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if not holds(optimizer, GlobalTensor) or optimizer in _DECLARED or _has_torchs_step(type(optimizer)):
        return None
    step = on_tape.start_step(optimizer, _global_params_among(members_of(optimizer)))
    if step is not None and callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": step.around_closure(kwargs["closure"])}
    if step is not None and len(args) > 1 and callable(args[1]) and _takes_closure_first(type(optimizer)):
        return (args[0], step.around_closure(args[1]), *args[2:]), kwargs
    return None


def _takes_closure_first(cls: Any) -> bool:
    """As `torch.optim.Optimizer.step` does. Others may take a model or a loss scaler, which must stay what it is."""
    return list(inspect.signature(cls.step).parameters)[1:2] == ["closure"]


_stop_recording, _finish_step = outside_compiler(on_tape.stop_recording), outside_compiler(on_tape.finish_step)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if holds(optimizer, GlobalTensor):
        _finish_step(optimizer)
        _check_first_state(optimizer)
        _pass_on_edits(optimizer)


@outside_compiler
def _pass_on_edits(optimizer: Any) -> None:
    """One that has assigned its own memory to `.data` writes there, and views of those weights must show it."""
    members = members_of(optimizer)
    params = params_of_one_model(members)
    for sharded in [state_of_param(params[0])] if params else sharded_states_among(members):
        if sharded.synchronizer is not None:
            sharded.synchronizer.mirrors.reconcile()


@outside_compiler
def _check_first_state(optimizer: Any) -> None:
    if optimizer not in _HAS_STEPPED:
        quantised_state.check_own_state(optimizer)
        replaced(list(optimizer.state.values()), mark_as_state)
        _HAS_STEPPED.add(optimizer)


@outside_compiler
def take_over_step(optimizer: Any) -> None:
    """Call it before each step."""
    refuse_capture("the optimizer's step")
    if optimizer not in _ADOPTED:
        _ADOPTED[optimizer] = _adopt(optimizer)
    if (hook_id := _ADOPTED[optimizer]) is not None:
        optimizer._optimizer_step_pre_hooks.move_to_end(hook_id)  # the user's hooks come before the step


def _base_of(cls: type) -> type | None:
    return next((each for each in cls.__mro__ if each in WAYS), None)


def _has_torchs_step(cls: Any) -> bool:
    base: Any = _base_of(cls)
    return base is not None and inspect.unwrap(cls.step) is inspect.unwrap(base.step)


def _adopt(optimizer: Any) -> int | None:
    cls = type(optimizer)
    base = _base_of(cls)
    if cls is not base:
        quantised_state.check_by_trial(optimizer)
    if cls.zero_grad is torch.optim.Optimizer.zero_grad:
        vars(optimizer).setdefault("zero_grad", functools.partial(_zero_grad, weakref.ref(optimizer)))
    if base is None or not optim.HAS_LASTING_STEP_HOOKS:
        return None
    if not _has_torchs_step(cls):
        _patch_step(base)  # no hook runs for `super().step()`
        return None
    hook = functools.partial(_step_in_hook, optim.without_hooks(cls.step), WAYS[base])
    return int(optimizer.register_step_pre_hook(hook).id)


@outside_compiler
def _step_in_hook(step: Function, way: Way, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    loss = _run_step(step, way, *args, **kwargs)
    idle = object.__new__(type(optimizer))
    vars(idle).update(vars(optimizer), param_groups=[{**group, "params": []} for group in optimizer.param_groups])
    return (idle,), {} if loss is None else {"closure": lambda: loss}


@functools.cache
def _patch_step(cls: type) -> None:
    owner = next(each for each in cls.__mro__ if "step" in vars(each))
    if owner is cls:
        Patches().set(cls, "step", _taken_over(vars(cls)["step"], WAYS[cls]))
    else:
        _patch_step(owner)


def declare(optimizer: Any, way: Way) -> None:
    _DECLARED.add(optimizer)
    optimizer.step = types.MethodType(_taken_over(type(optimizer).step, way), optimizer)


def _taken_over(stock: Function, way: Way) -> Function:
    """torch's wrapper for hooks stays outside, so that those see global tensors."""
    inner = optim.without_hooks(stock)

    @functools.wraps(inner)
    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return _run_step(inner, way, optimizer, *args, **kwargs)

    if inner is stock:
        return step
    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked  # type: ignore[no-any-return]


def _run_step(step: Function, way: Way, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_ours, members_of(optimizer))) or optimizer.defaults.get("differentiable"):
        return step(optimizer, *args, **kwargs)
    closure = args[0] if args else kwargs.pop("closure", None)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    result = loss

    def run_own_step(stepper: Any) -> None:
        nonlocal result
        known_loss = None if closure is None else functools.partial(_loss_so_far, optimizer, [loss])
        if args:
            result = step(stepper, known_loss, *args[1:], **kwargs)
        else:
            result = step(stepper, **kwargs, **({} if known_loss is None else {"closure": known_loss}))

    with SIGNALS:
        _step(optimizer, run_own_step, way)
    return result


def _loss_so_far(optimizer: Any, unread: list[Any]) -> Any:
    """The closure has run before the step, since the model cannot run while its optimizer holds the shards."""
    if not unread:
        raise ShardingError(
            f"{type(optimizer).__name__} calls its closure more than once in a step, so it cannot run on the shards. "
            "Build it without elementwise=True or per_tensor=True."
        )
    return unread.pop()


def _is_ours(member: torch.Tensor) -> bool:
    return type(member) is not torch.nn.Parameter and (isinstance(member, GlobalTensor) or bool(find_param(member)))


def _global_params_among(members: Sequence[torch.Tensor]) -> list[ShardedParam]:
    return list({param: None for each in members if (param := find_param(each)) and each is param.parameter})


@outside_compiler
def _step(optimizer: Any, step: Callable[[Any], object], way: Way) -> None:
    refuse_capture("the optimizer's step")  # torch 1.13 has no hook that has asked already
    members = members_of(optimizer)
    params = params_of_one_model(members) or _global_params_among(members)
    states = [state_of_param(param) for param in {param.owner: param for param in params}.values()]
    for sharded in states:
        sharded.refuse_while_summoned("An optimizer")
        sharded.scheduler.finish_gradients()
        sharded.scheduler.before_step()
    synchronizers = {sharded.synchronizer for sharded in states if sharded.synchronizer is not None}
    teams = {param.split.group_id for param in params if param.is_split} if way is step_on_owners else ()
    has_copies = len(params) < len(members) and any(
        isinstance(each, GlobalTensor) and each._anyshard_view.weight is None for each in members
    )
    if len(synchronizers) > 1 or len(teams) > 1 or has_copies:
        step(optimizer)
        return
    if not synchronizers:
        way(optimizer, step, params)
        return
    synchronizer = synchronizers.pop()
    tensors, numbers = shard_state(optimizer)
    split: list[Any] = [*[param.parameter for param in params], *tensors]
    views = [each._anyshard_view for each in split]
    key = [(view.cell.storage.name, view.cell.storage.expression.id) for view in views]
    comparable = functools.partial(synchronizer.assume_equal, call="optimizer.step()")
    settings = [
        spell(replaced({name: value for name, value in group.items() if name != "params"}, comparable, torch.Tensor))
        for group in optimizer.param_groups
    ]
    scalars = values_of(numbers, synchronizer)
    models = [sharded.number for sharded in states]
    with synchronizer.writing_shards("optimizer.step()", models, digest((key, settings, scalars))) as is_alike:
        # The meeting may have found that some of the state differs between the ranks.
        if is_alike and not [view for view in views[len(params) :] if view.cell.storage.whole is not None]:
            way(optimizer, step, params)
            return
    step(optimizer)  # the ranks have different optimizers, as under ZeRO


_SETS_TO_NONE: bool = inspect.signature(torch.optim.Optimizer.zero_grad).parameters["set_to_none"].default


@outside_compiler
def _zero_grad(reference: weakref.ref[Any], set_to_none: bool = _SETS_TO_NONE) -> None:
    """torch first reads each `.grad`, for which a global tensor would be made only to be dropped."""
    optimizer = reference()
    members = members_of(optimizer)
    if set_to_none and (params := params_of_one_model(members)):
        drop_gradients(params)
        return
    for member in members if set_to_none else ():
        if isinstance(member, GlobalTensor):
            member.grad = None
    torch.optim.Optimizer.zero_grad(optimizer, set_to_none)  # type: ignore[arg-type]


def _explaining(step: Function) -> Function:
    @functools.wraps(step)
    def run(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if not holds(optimizer, GlobalTensor):
                return step(optimizer, *args, **kwargs)
            with SIGNALS:  # or a handler could save some weights of this step and some of the last
                try:
                    return step(optimizer, *args, **kwargs)
                finally:
                    _stop_recording(optimizer)
        except RuntimeError as error:
            params = map(find_param, members_of(optimizer))
            if not means_missing_memory(error) or (param := next(filter(None, params), None)) is None:
                raise
            raise ShardingError(
                f"{type(optimizer).__name__} hands parameters such as {param.name!r} to a native kernel, and a rank "
                "has only a part of each. If it treats each element alike, build it with "
                f"model.optimizer({type(optimizer).__name__}, elementwise=True). Otherwise use an optimizer that is "
                "written with torch's functions."
            ) from error

    return run
