"""The models of drawn programs."""

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from meshes.layers import Experts, Mlp

WIDTH, BATCH = 6, 5


class Tracker:
    """Where values leave a forward to. No search of results, arguments or containers finds it."""

    def __init__(self):
        self.losses, self.kept = {}, {}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum(0)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(0.3 * torch.randn(BATCH + 2, WIDTH))

    def forward(self, x):
        return self.table[: len(x)]


class Layer(nn.Module):
    """`kind` says what it computes, and `leak` what else leaves its forward."""

    def __init__(self, kind, leak, tracker, index):
        super().__init__()
        self.kind, self.leak, self.tracker, self.index = kind, leak, tracker, index
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(1 + 0.1 * torch.randn(WIDTH))
        if kind == "norm":
            self.inner = nn.LayerNorm(WIDTH)
        elif kind == "positions":
            self.inner = Positions()
        elif kind in ("lstm", "lstm with weight dropout"):
            self.inner = nn.LSTM(WIDTH, WIDTH)
            if kind != "lstm":
                parametrize.register_parametrization(self.inner, "weight_hh_l0", nn.Dropout(0.3))
        elif kind in ("tensor", "experts"):
            self.inner = Mlp(WIDTH, 4) if kind == "tensor" else Experts(WIDTH)
        elif kind == "scalar":
            self.temperature = nn.Parameter(torch.tensor(0.8))
        elif kind == "buffer":
            self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        result = self.compute(x)
        if self.leak in ("loss", "only a loss"):
            self.tracker.losses[self.index] = ((result * self.scale) @ self.linear.weight.t()).square().mean()
        elif self.leak in KEEPING and not (self.leak.endswith("once") and self.index in self.tracker.kept):
            self.tracker.kept[self.index] = KEEPING[self.leak](self)
        if self.leak == "only a loss":
            return x
        return (result, self.scale) if self.leak == "returns a weight" else result

    def compute(self, x):
        if self.kind == "checkpoint":
            return x + checkpoint(lambda inner: self.linear(inner).tanh() * self.scale, x, use_reentrant=False)
        hidden = self.linear(x).tanh()
        if self.kind == "function":
            return x + Scaled.apply(hidden, self.scale)
        if self.kind in ("norm", "tensor"):
            hidden = self.inner(hidden)
        elif self.kind == "positions":
            hidden = hidden * self.inner(x)
        elif self.kind.startswith("lstm"):
            self.inner.flatten_parameters()
            hidden = self.inner(hidden)[0]
        elif self.kind == "experts":
            hidden = self.inner(hidden * hidden[:, :4].softmax(-1).T[..., None]).sum(0)
        elif self.kind == "scalar":
            hidden = hidden * self.temperature
        elif self.kind == "buffer":
            centre = self.centre.clone()
            if self.training:
                self.centre.lerp_(hidden.detach().mean(0), 0.5)
            hidden = hidden - centre
        elif self.kind == "torch.func":
            hidden = hidden + torch.func.grad(lambda inner: (inner * self.scale).sin().sum())(hidden)
        return x + hidden * self.scale


def _shown_to_numpy(view):
    view.cpu().numpy()
    return view


KEEPING = {
    "a slice": lambda layer: layer.linear.weight[1:3],
    "a slice, once": lambda layer: layer.linear.weight.detach()[1:3],
    "data": lambda layer: layer.scale.data,
    "detach, once": lambda layer: layer.scale.detach(),
    "a slice for NumPy": lambda layer: _shown_to_numpy(layer.linear.weight.detach()[1:3]),
    "the weight": lambda layer: layer.scale,
}


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.tracker, self.step, self.habits = Tracker(), 0, program.habits
        self.first = nn.Linear(WIDTH, WIDTH)
        layers = [Layer(kind, leak, self.tracker, index) for index, (kind, leak) in enumerate(program.layers)]
        if program.container == "attributes":
            for index, layer in enumerate(layers):
                self.add_module(f"layer{index}", layer)
        elif program.container == "stages":
            self.stages = nn.ModuleList([nn.ModuleList(layers[:1]), nn.ModuleDict({"rest": nn.ModuleList(layers[1:])})])
        else:
            self.body = nn.ModuleList(layers)
        self.head = nn.Linear(WIDTH, 3)
        if "tied weights" in self.habits and len(layers) > 1:
            layers[-1].scale = layers[0].scale
        if "a frozen layer" in self.habits:
            layers[0].requires_grad_(False)
        if "a frozen weight" in self.habits:
            layers[-1].linear.weight.requires_grad_(False)

    @property
    def layers(self):
        return [module for module in self.modules() if isinstance(module, Layer)]

    def forward(self, x, skipped=None):
        layers, x = self.layers, self.first(x)
        for layer in [*layers, *layers[:1] * ("a layer runs twice" in self.habits)]:
            if layer.index != skipped:
                x = self.run(layer, x)
        return self.head(x)

    def run(self, layer, x):
        x = checkpoint(layer, x, use_reentrant=False) if "checkpointed layers" in self.habits else layer(x)
        return x[0] * x[1] if isinstance(x, tuple) else x
