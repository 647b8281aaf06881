"""Draws programs that real DDP can run, and their simpler relatives."""

import dataclasses
import random

from parity import BACKENDS, TORCH
from programs.habits import HABITS, OPTIMIZERS
from programs.models import KEEPING

#: Programs whose seeds lie in one such run have as many ranks, so that they can share them.
RUN = 25
KINDS = ["plain", "norm", "positions", "lstm", "lstm with weight dropout", "scalar", "buffer", "function", "checkpoint"]
KINDS += ["torch.func"] * (TORCH >= (2, 0))
LEAKS = ["loss", "only a loss", "returns a weight", *KEEPING]
OPTIONS = {
    "units": [["Layer"], ["Linear"], ["Layer", "Linear"], []],
    "strategy": ["grad_op", "hybrid"],
    "prefetch": ["post", None],
    "reshard_root": [True],
    "memory_budget": ["1GiB"],
    "exclude": [["head"], ["*scale"]],
    "frozen": ["replicate"],
    "offload": [True],
    "activation_checkpointing": ["full"],
    "find_unused_parameters": [True],
}


@dataclasses.dataclass(frozen=True)
class Program:
    ranks: int = 2
    backend: str = "auto"
    way_in: str = "ShardedModel"
    options: dict = dataclasses.field(default_factory=dict)
    container: str = "list"
    layers: tuple = (("plain", None),)
    optimizer: str = "SGD"
    habits: tuple = ()
    #: "tensor" or "experts". Each pair of ranks then shares the layers of that kind.
    mesh: object = None


def draw(seed):
    rng = random.Random(seed)
    while True:
        layer_count = rng.randint(1, 4)
        program = Program(
            ranks=(2, 2, 3, 2, 4, 3)[seed // RUN % 6],
            backend=rng.choice([*BACKENDS, *(name for name in BACKENDS if name != "ddp")]),
            way_in=rng.choice(["ShardedModel", "ShardedModel", "inside DDP", "the DDP drop-in"]),
            options={name: rng.choice(OPTIONS[name]) for name in rng.sample(sorted(OPTIONS), rng.randint(0, 3))},
            container=rng.choice(["list", "list", "attributes", "stages"]),
            layers=tuple((rng.choice(KINDS), rng.choice([None, rng.choice(LEAKS)])) for _ in range(layer_count)),
            optimizer=rng.choice(sorted(OPTIMIZERS)),
            habits=tuple(sorted(rng.sample(HABITS, rng.randint(0, 5)))),
        )
        if TORCH >= (2, 4) and program.ranks % 2 == 0 and rng.random() < 0.3:
            mesh, at = rng.choice(["tensor", "experts"]), rng.randrange(layer_count)
            layers = (*program.layers[:at], (mesh, program.layers[at][1]), *program.layers[at + 1 :])
            program = dataclasses.replace(program, mesh=mesh, layers=layers)
        if has_one_meaning(program):
            return program


def has_one_meaning(program):
    """False where DDP itself fails or lets its ranks drift apart, or where an option is meant to differ from it."""
    habits, options = set(program.habits), program.options
    kinds, leaks = ({layer[side] for layer in program.layers} for side in (0, 1))
    recomputes = "activation_checkpointing" in options or bool(habits & {"checkpointed layers", "a checkpointed model"})
    has_side_losses = bool(leaks & {"loss", "only a loss"})
    has_outside_losses = has_side_losses or bool(habits & {"a penalty", "a penalty with this rank's scalar"})
    has_outside_losses |= "an early view in the graph" in habits
    resumes = bool(habits & {"resuming", "resuming on another backend"})
    ways_to_backward = {"cached replay", "a checkpointed model", "a reentrant checkpoint", "two forwards"}
    conflicts = [
        program.backend == "ddp" and ("offload" in options or options.get("strategy") == "hybrid"),
        len(habits & ways_to_backward) > 1,
        # DDP's search for unused parameters sees only the result of the last forward.
        bool(habits & {"a skipped layer", "a layer that one rank skips"})
        and (has_outside_losses or bool(habits & {*ways_to_backward, "a gradient penalty"})),
        {"a new parametrization", "removing the pruning"} <= habits,  # DDP's reducer fails an assertion
        # These run user code once more, with its side effects.
        (recomputes or "a reentrant checkpoint" in habits) and bool(kinds & {"buffer", "lstm with weight dropout"}),
        "a reentrant checkpoint" in habits and (has_outside_losses or "a gradient penalty" in habits),
        "cached replay" in habits and bool(habits & {"a gradient penalty"}),
        # torch refuses these.
        bool(program.mesh) and bool(habits & {"a gradient penalty", "an early gradient bucket"}),
        program.mesh == "tensor" and "evaluating a copy" in habits and any("logger" in habit for habit in habits),
        bool(program.mesh) and program.way_in == "the DDP drop-in",
        program.mesh == "tensor" and program.ranks == 2 and options.get("strategy") == "hybrid",
        {"pruning", "a hook that reads weights"} <= habits,  # the hook gets the last step's product, and its graph
        "torch.func" in kinds and (recomputes or "saving on the CPU" in habits),
        "a gradient penalty" in habits and any(kind.startswith("lstm") for kind in kinds),
        program.optimizer.startswith("ZeRO") and (resumes or bool(habits & {"an early optimizer", "swapping data"})),
        program.optimizer == "hand-written" and "resuming on another backend" in habits,  # a checkpoint names entries
        "an early view in the graph" in habits and ("swapping data" in habits or "buckets" in program.optimizer),
        program.optimizer == "ZeRO with buckets" and bool(habits & {"an early state dict", "removing the pruning"}),
        program.optimizer == "ZeRO with buckets" and "a new parametrization" in habits,  # the weight leaves its bucket
    ]
    return not any(conflicts)


def simpler(program):
    """Each lacks one thing."""
    change, default, layers = lambda **fields: dataclasses.replace(program, **fields), Program(), program.layers
    found = [change(habits=tuple(each for each in program.habits if each != habit)) for habit in program.habits]
    found += [change(layers=layers[:at] + layers[at + 1 :]) for at in range(len(layers)) if len(layers) > 1]
    found += [change(options={k: v for k, v in program.options.items() if k != name}) for name in program.options]
    for at, (kind, leak) in enumerate(layers):
        found += [change(layers=(*layers[:at], new, *layers[at + 1 :])) for new in [("plain", leak), (kind, None)]]
    found += [
        change(**{name: getattr(default, name)}) for name in ("way_in", "container", "optimizer", "ranks", "mesh")
    ]
    return [each for each in found if each != program and has_one_meaning(each)]
