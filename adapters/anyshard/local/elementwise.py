"""Finds out whether an optimizer can train pieces, by trying it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.local.pieces import split_piece
from anyshard.state import ShardedParam
from anyshard.training import quantised_state
from anyshard.training.on_shards import step_on_shards
from anyshard.training.stepping import WAYS
from anyshard.training.trials import arguments_of, leaving_no_trace
from anyshard.versions.groups import all_collectives_started

#: Makes an optimizer for those parameters.
Build = Callable[[list[nn.Parameter]], Any]
#: Makes the tensors of a trial from a flat one.
_Cut = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def require_elementwise(optimizer: Any) -> None:
    cls, tried = type(optimizer), set[str]()
    if WAYS.get(cls) is step_on_shards:
        return
    for group in optimizer.param_groups:
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        kind = repr({key: bool(value) if isinstance(value, float) else value for key, value in settings.items()})
        param = next(filter(None, map(split_piece, group["params"])), None)
        if param is not None and kind not in tried:
            tried.add(kind)
            if trains_pieces_differently(functools.partial(_another, optimizer, settings), param.shard.device):
                raise refuse_whole_tensors(cls.__name__, param.name)
    if (param := quantised_state.first_split(optimizer)) is not None:
        refuse_quantised(cls, param, quantised_state.trial_state(optimizer, param), quantised_state.TRIAL_SHAPE)


def _another(optimizer: Any, settings: dict[str, Any], parameters: list[nn.Parameter]) -> Any:
    if isinstance(settings.get("lr"), float):  # a schedule may start at zero
        settings = {**settings, "lr": 0.05}
    return type(optimizer)([{**settings, "params": parameters}], **arguments_of(optimizer))


def trains_pieces_differently(build: Build, device: torch.device) -> bool:
    """Runs fresh optimizers on a small matrix: whole, and on each of two pieces as two ranks would."""
    values = torch.randn(4, 30, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
    train, started = functools.partial(_train, build, values), all_collectives_started()
    whole = train(lambda flat: [flat.view(5, 6)])
    again = train(lambda flat: [flat.view(5, 6)], seed=1)
    if whole is None or again is None or not torch.equal(whole, again):
        return False  # it cannot be tried this way, or it draws noise
    if started is not None and started == all_collectives_started():
        parts = [train(lambda flat: [flat[:7].view(-1, 1)]), train(lambda flat: [flat[7:].view(-1, 1)])]
    else:  # it may take its sums over the ranks
        parts = [train(lambda flat: flat.view(-1, 1).split([7, 23]))]
    trained = [part for part in parts if part is not None]
    if len(trained) < len(parts):
        return True
    return not torch.allclose(whole - values[0], torch.cat(trained) - values[0], rtol=1e-3, atol=1e-6)


def _train(build: Build, values: torch.Tensor, cut: _Cut, seed: int = 0) -> torch.Tensor | None:
    """From the first row of `values` towards each of the others. None if the optimizer fails."""
    with leaving_no_trace(values.device, seed):
        parameters = [nn.Parameter(part.clone()) for part in cut(values[0])]
        trial = build(parameters)
        takes_closure = "closure" in inspect.signature(trial.step).parameters
        for targets in map(cut, values[1:]):
            closure = functools.partial(_set_gradients, parameters, targets)
            closure()
            trial.step(*([closure] if takes_closure else []))
        return torch.cat([parameter.detach().view(-1) for parameter in parameters])
    return None


def _set_gradients(parameters: list[nn.Parameter], targets: Sequence[torch.Tensor]) -> torch.Tensor:
    """Those of the loss that it returns, whose curvature differs from element to element."""
    losses = []
    for parameter, target in zip(parameters, targets):
        distance, weight = parameter.detach() - target, 1 + target.abs()
        parameter.grad = weight * distance
        losses.append((weight * distance.square()).sum() / 2)
    return torch.stack(losses).sum()


def refuse_whole_tensors(optimizer: str, parameter: str) -> ShardingError:
    return ShardingError(
        f"{optimizer} needs whole tensors, and a rank holds a range of {parameter!r}, so it would train differently. "
        "Drop parameters='local', since global parameters take any optimizer. Or use an elementwise optimizer such as "
        "AdamW or SGD, list its parameters in exclude, or pass strategy='none'."
    )


def refuse_quantised(cls: type, param: ShardedParam, state: Mapping[str, Any], shape: torch.Size) -> None:
    """Blocks of such state share a scale, so a piece that starts within a block would train differently."""
    quantised_state.refuse_own_classes(cls, state, shape)
    tensors = [each for key, each in state.items() if key != "step" and isinstance(each, torch.Tensor)]
    has_codes = any(each.element_size() == 1 and each.dtype != torch.bool for each in tensors)
    if has_codes and any(each.shape != shape for each in tensors):
        raise ShardingError(
            f"{cls.__name__} quantises its state in blocks, and a rank holds a range of {param.name!r} that may start "
            "within one, so it would train differently. Drop parameters='local', or use AdamW."
        )
