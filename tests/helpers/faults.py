"""A model in which anything can go wrong at any place, and a training step that stumbles as users' loops do."""

import dataclasses
import time

import torch
from torch import nn

from anyshard.ranks.trail import STALL
from parity import WIDTH, generator_for
from ranks import device, die, rank, world

DEPTH, BATCH = 3, 6
#: Before, inside and after each unit, on the way forward and on the way back.
PLACES = [(way, number) for way in ("forward", "backward") for number in range(2 * DEPTH + 1)]
_armed = {}


class OutOfMemory(RuntimeError):
    pass


def run_out_of_memory():
    raise OutOfMemory("out of memory")


def _spring(place):
    _armed.pop(place, lambda: None)()


class _Trap(torch.autograd.Function):
    @staticmethod
    def forward(context, x, number):
        context.number = number
        _spring(("forward", number))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        _spring(("backward", context.number))
        return gradient, None


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.first, self.second = number, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.second(_Trap.apply(self.first(x).tanh(), self.number))


class Trapped(nn.Module):
    """Its units have one size, so the collectives of different units would pair up without a word."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.layers = nn.ModuleList(Layer(2 * index + 1) for index in range(DEPTH))

    def forward(self, x):
        x = _Trap.apply(x * self.scale, 0)
        for layer in self.layers:
            x = _Trap.apply(layer(x), layer.number + 1)
        return x


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    ranks: tuple
    place: tuple = PLACES[0]


AT_A_PLACE = {"out of memory": run_out_of_memory, "death": die, "delay": lambda: time.sleep(STALL + 1)}
KINDS = [*AT_A_PLACE, "skipped batch", "skipped step"]


def loss_of(model, step, part=0, parts=1):
    """The batch is the same on any number of ranks."""
    x = torch.randn(BATCH, WIDTH, generator=generator_for(step, 0), dtype=torch.float64).chunk(parts)[part].to(device())
    return (model(x) - x.roll(1, 1).sin()).square().mean()


def take_step(model, optimizer, step, fault=None):
    kind = fault.kind if fault and fault.step == step and rank() in fault.ranks else None
    if kind in AT_A_PLACE:
        _armed[fault.place] = AT_A_PLACE[kind]
    while True:
        optimizer.zero_grad(set_to_none=True)
        try:
            loss = loss_of(model, step, rank(), world())
            if kind == "skipped batch":
                return
            loss.backward()
            break
        except OutOfMemory:
            continue
    if kind != "skipped step":
        optimizer.step()


def take_plain_step(plain, optimizer, step):
    optimizer.zero_grad(set_to_none=True)
    loss_of(plain, step).backward()
    optimizer.step()
