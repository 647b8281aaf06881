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
from anyshard.versions.optim import fastest_flags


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
    if not any(
        param and param.is_global for group in optimizer.param_groups for param in map(find_param, group["params"])
    ):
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
    """Runs a fresh optimizer of this kind on a small matrix, whole and in two pieces."""
    cls = type(optimizer)
    accepted = inspect.signature(cls).parameters
    defaults = {key: value for key, value in getattr(optimizer, "defaults", {}).items() if key in accepted}
    if isinstance(settings.get("lr"), float):
        settings = {**settings, "lr": 0.05}
    device = optimizer.param_groups[0]["params"][0].device
    values = torch.randn(4, 30, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def train(cut: Any) -> torch.Tensor | None:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parameters = [nn.Parameter(part.clone()) for part in cut(values[0])]
            trial = cls([{**settings, "params": parameters}], **defaults)
            for gradient in values[1:]:
                for parameter, part in zip(parameters, cut(gradient)):
                    parameter.grad = part.clone()
                trial.step()
            return torch.cat([parameter.detach().view(-1) for parameter in parameters]) - values[0]
        return None

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        whole, again = train(lambda flat: [flat.view(5, 6)]), train(lambda flat: [flat.view(5, 6)])
        parameters = train(lambda flat: flat.view(-1, 1).split([7, 23]))
    if whole is None or again is None or not torch.equal(whole, again):
        return False  # it cannot be tried this way, or it draws noise
    return parameters is None or not torch.allclose(whole, parameters, rtol=1e-3, atol=1e-6)
