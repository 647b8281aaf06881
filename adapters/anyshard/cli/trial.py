"""One real training step on two ranks, beside the plain model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from anyshard.model import ShardedModel
from anyshard.verification.ranks import RankError, run_on_ranks

RANKS = 2
_TIMEOUT = 120


def try_backend(backend: str, device_type: str) -> str | None:
    """Why the step failed, or None. A backend that crashes or hangs takes only its own ranks with it."""
    failures: list[str] = []
    try:
        run_on_ranks(functools.partial(_step, backend), failures.append, RANKS, device_type, _TIMEOUT)
    except RankError as error:
        return str(error)
    return failures[0] if failures else None


def _step(backend: str, device: torch.device) -> Iterator[str]:
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device)
    batches = torch.randn(RANKS, 4, 5).to(device)
    model = ShardedModel(copy.deepcopy(plain), backend=backend, units=[nn.Linear])
    for each, batch in ((model, batches[dist.get_rank()]), (plain, batches)):
        each(batch).square().mean().backward()
        with torch.no_grad():  # SGD by hand: torch's optimizers spend seconds on importing the compiler
            for parameter in each.parameters():
                assert parameter.grad is not None
                parameter.sub_(parameter.grad)
    weights = model.state_dict()
    errors = [(weights[name] - expected).flatten() for name, expected in plain.state_dict().items()]
    difference = float(torch.cat(errors).abs().max())
    if not difference < 1e-5:
        yield f"after one step the weights are {difference:.1e} off the plain model's"
