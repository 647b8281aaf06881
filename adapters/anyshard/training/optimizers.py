"""Builds and adopts optimizers, and refuses those that cannot work on pieces."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from anyshard import guesses
from anyshard.errors import ShardingError, did_you_mean
from anyshard.state import ShardedState, cut_state, find_param
from anyshard.training.local_state import check_state
from anyshard.versions.groups import all_collectives_started
from anyshard.versions.optim import fastest_flags


def members_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def build_optimizer(sharded: ShardedState, cls: Any, groups: Iterable[Any] | None, options: dict[str, Any]) -> Any:
    by_name = {name: param.parameter for param in sharded.params for name in param.slot.names}

    def resolve(item: Any) -> Any:
        if isinstance(item, Mapping):
            members = [item["params"]] if isinstance(item["params"], (str, torch.Tensor)) else item["params"]
            return {**item, "params": [resolve(member) for member in members]}
        if isinstance(item, str) and item not in by_name:
            raise ShardingError(f"groups has {item!r}, which is no parameter.{did_you_mean(item, by_name)}")
        return by_name[item] if isinstance(item, str) else item

    parameters = [param.parameter for param in sharded.params]
    members = parameters if groups is None else [resolve(item) for item in groups]
    if not {"fused", "foreach", "differentiable"} & options.keys():
        options = {
            **fastest_flags(cls, [local for local in parameters if local.is_floating_point() or local.is_complex()]),
            **options,
        }
    refuse_by_name(cls, _split_names(members))
    optimizer = cls(members, **options)
    check_optimizer(optimizer)
    return optimizer


def adopt(sharded: ShardedState, optimizer: Any) -> Any:
    params = [(group, [find_param(parameter) for parameter in group["params"]]) for group in optimizer.param_groups]
    if not any(param and param.owner is sharded for _, members in params for param in members):
        raise ShardingError(
            "This optimizer holds none of this model's parameters. Build it on the module that you wrap."
        )
    for group, members in params:
        for position, param in enumerate(members):
            if param is not None and param.owner is sharded:
                state = optimizer.state.pop(group["params"][position], None)
                group["params"][position] = param.parameter
                if state and not any(isinstance(value, torch.Tensor) and value.is_meta for value in state.values()):
                    optimizer.state[param.parameter] = state if param.is_global else cut_state(param, state)
    check_optimizer(optimizer)
    return optimizer


def _split_names(members: Iterable[Any]) -> list[str]:
    flat = (each for item in members for each in (item["params"] if isinstance(item, Mapping) else [item]))
    return [
        param.name for param in map(find_param, flat) if param is not None and param.is_split and not param.is_global
    ]


def _refusal(cls: type, name: str) -> ShardingError:
    return ShardingError(
        f"{cls.__name__} needs whole tensors, and a rank holds a range of {name!r}, so it would train differently. "
        "Wrap the model with anyshard.shard(), which takes any optimizer. Or use an elementwise optimizer such as "
        "AdamW or SGD, list its parameters in exclude, or pass strategy='none'."
    )


def refuse_by_name(cls: Any, split: list[str]) -> None:
    if split and guesses.needs_whole_tensors(cls):
        raise _refusal(cls, split[0])


def check_optimizer(optimizer: Any) -> None:
    if not any(param and param.is_global for param in map(find_param, members_of(optimizer))):
        _check_elementwise(optimizer)
        check_state(optimizer)


def _check_elementwise(optimizer: Any) -> None:
    refuse_by_name(type(optimizer), _split_names(optimizer.param_groups))
    tried = set()
    for group in optimizer.param_groups:
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        kind = repr({key: bool(value) if isinstance(value, float) else value for key, value in settings.items()})
        is_ours = guesses.is_defined_in(type(optimizer), "torch.optim")
        if (split := _split_names([group])) and kind not in tried and not is_ours:
            tried.add(kind)
            if _trains_pieces_differently(optimizer, settings):
                raise _refusal(type(optimizer), split[0])


def _trains_pieces_differently(optimizer: Any, settings: dict[str, Any]) -> bool:
    """Runs fresh optimizers of this kind on a small matrix: whole, and on each of two pieces as two ranks would."""
    cls = type(optimizer)
    arguments = arguments_of(optimizer)
    if isinstance(settings.get("lr"), float):
        settings = {**settings, "lr": 0.05}
    device = optimizer.param_groups[0]["params"][0].device
    values = torch.randn(4, 30, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def train(cut: Any) -> torch.Tensor | None:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parameters = [nn.Parameter(part.clone()) for part in cut(values[0])]
            trial = cls([{**settings, "params": parameters}], **arguments)
            for targets in map(cut, values[1:]):

                def closure(targets: Any = targets) -> None:
                    for parameter, target in zip(parameters, targets):
                        parameter.grad = parameter.detach() - target

                closure()
                trial.step(*[closure] * _needs_closure(trial))
            return torch.cat([parameter.detach().view(-1) for parameter in parameters])
        return None

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        started = all_collectives_started()
        whole, again = train(lambda flat: [flat.view(5, 6)]), train(lambda flat: [flat.view(5, 6)])
        if started is not None and started == all_collectives_started():
            parts = [train(lambda flat: [flat[:7].view(-1, 1)]), train(lambda flat: [flat[7:].view(-1, 1)])]
        else:  # it may take its sums over the ranks
            parts = [train(lambda flat: flat.view(-1, 1).split([7, 23]))]
    if whole is None or again is None or not torch.equal(whole, again):
        return False  # it cannot be tried this way, or it draws noise
    trained = [part for part in parts if part is not None]
    return len(trained) < len(parts) or not torch.allclose(
        whole - values[0], torch.cat(trained) - values[0], rtol=1e-3, atol=1e-6
    )


def arguments_of(optimizer: Any) -> dict[str, Any]:
    """One that wraps another, as SAM does, takes that one's class."""
    accepted = list(inspect.signature(type(optimizer)).parameters.values())[1:]
    defaults = getattr(optimizer, "defaults", {})
    inner = [type(each) for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    named = [each for each in accepted if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    missing = [each.name for each in named if each.default is each.empty and each.name not in defaults]
    arguments = {each.name: defaults[each.name] for each in named if each.name in defaults}
    if inner and missing:
        arguments.update({missing[0]: inner[0], **{key: defaults[key] for key in defaults.keys() & {"lr"}}})
    return arguments


def _needs_closure(optimizer: Any) -> bool:
    return "closure" in inspect.signature(optimizer.step).parameters
