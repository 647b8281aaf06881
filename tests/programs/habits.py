"""What a drawn program does with its model. The same code runs under DDP and on anyshard."""

import contextlib
import copy
import functools
import gc
import io
import shutil
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from anyshard.state import sharded_states_in
from meshes.layers import mesh_of
from programs.models import BATCH, WIDTH, Net
from ranks import device, rank, world
from under_ddp import plain

STEPS = 3
#: How long a rank waits for the others before it acts alone, and how late a late one is.
PATIENCE, LATENESS = 0.1, 0.25


class Normalised(torch.optim.Optimizer):
    """Not elementwise, and its state is no dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            update = parameter.grad + 0.5 * (self.state.get(parameter) or [0])[0]
            self.state[parameter] = [update]
            parameter.sub_(update / (0.1 + update.norm()), alpha=self.param_groups[0]["lr"])


ZERO = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=0.05, momentum=0.5)
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.05),
    "momentum": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5, weight_decay=0.1),
    "foreach": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5, nesterov=True, foreach=True),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.02, eps=0.1),  # with this eps the gradients' scale shows
    "hand-written": Normalised,
    "ZeRO": ZERO,
    "ZeRO with buckets": functools.partial(ZERO, parameters_as_bucket_view=True),
}
#: For each moment of a run, the habits that act then.
MOMENTS = {moment: {} for moment in ("built", "wrapped", "loss", "gradients", "stepped")}


def at(moment, name):
    return lambda function: MOMENTS[moment].setdefault(name, function)


class Run:
    """`wrap` gets the module and DDP's keywords. With `is_oracle`, what DDP cannot do is done in an equivalent way."""

    def __init__(self, program, wrap, is_oracle):
        self.program, self.wrap, self.is_oracle = program, wrap, is_oracle
        self.seen, self.step, self.changes = {}, 0, []
        #: Ranks that share layers act alike, and under tensor parallelism they also get one batch.
        self.role = rank() // 2 if program.mesh else rank()
        self.batch_index = self.role if program.mesh == "tensor" else rank()
        self.mesh = program.mesh and mesh_of(dp=world() // 2, shared=2)
        self.group = self.mesh["dp"].get_group() if program.mesh == "tensor" else dist.group.WORLD
        self.build()

    def has(self, habit):
        return habit in self.program.habits

    def note(self, name, value):
        self.seen[f"{name} in step {self.step}"] = plain(value)

    def act(self, moment):
        return [habit(self) for name, habit in MOMENTS[moment].items() if self.has(name)]

    def build(self, **options):
        torch.manual_seed(self.batch_index if self.has("seeds by rank") else 0)
        self.module, self.kept = Net(self.program).to(device()), {}
        for layer in self.module.layers if self.program.mesh and not self.is_oracle else ():
            if layer.kind == self.program.mesh:
                layer.inner.spread(self.mesh["shared"])
        self.tracker, self.parameters = self.module.tracker, list(self.module.parameters())
        self.trained = [each for each in self.parameters if each.requires_grad]
        make_optimizer = functools.partial(OPTIMIZERS[self.program.optimizer], self.trained)
        early = make_optimizer() if self.has("an early optimizer") else None
        self.act("built")
        self.skips = self.has("a skipped layer") or self.has("a layer that one rank skips")
        self.model = self.wrap(self.module, find_unused_parameters=self.skips, process_group=self.group, **options)
        self.optimizer = early or make_optimizer()
        self.act("wrapped")

    def batch(self, index=0):
        generator = torch.Generator().manual_seed(100 * self.step + 10 * index + self.batch_index)
        return (torch.randn(BATCH, WIDTH, generator=generator) * (1 + 0.3 * self.batch_index)).to(device())

    def train(self):
        for self.step in range(STEPS):
            torch.manual_seed(self.step)
            self.optimizer.zero_grad(set_to_none=not self.has("gradients of zero"))
            unsynced = self.has("no_sync") + self.has("uneven micro-batches") * ((self.role + self.step) % 2)
            for index in range(unsynced + 1 + self.has("accumulation")):
                with self.model.no_sync() if index < unsynced else contextlib.nullcontext():
                    self.backward(self.batch(index))
                self.note(f"kept gradients {index}", self.kept.get("gradients"))
            self.act("gradients")
            self.optimizer.step()
            self.act("stepped")
            self.note("kept", [dict(sorted(each.items())) for each in (self.kept, self.tracker.kept)])
        self.optimizer = None  # as when a train() function returns
        self.note("weights", dict(sorted(self.module.state_dict().items())))
        return self.seen

    def forward(self, x):
        self.tracker.losses.clear()
        skips = self.step == 1 and (
            self.has("a skipped layer") or (self.has("a layer that one rank skips") and self.role)
        )
        with torch.autograd.graph.save_on_cpu() if self.has("saving on the CPU") else contextlib.nullcontext():
            if self.has("a checkpointed model") and not self.is_oracle:
                return checkpoint(self.model, x, use_reentrant=False)
            if self.has("a reentrant checkpoint") and not self.is_oracle:
                return checkpoint(self.model, x.requires_grad_(), use_reentrant=True)
            return self.model(x, 0 if skips else None)

    def loss(self, x):
        self.x = x.requires_grad_(self.has("a gradient penalty"))
        self.result = self.forward(x)
        return self.result.square().mean() + sum(self.tracker.losses.values()) + sum(self.act("loss"))

    def backward(self, x):
        if self.has("cached replay"):
            return self.replay(x)
        loss = self.loss(x) + (self.loss(self.batch(5)) if self.has("two forwards") else 0)
        self.note("loss", loss)
        loss.backward()

    def replay(self, x):
        """As GradCache does."""

        def run_again(scale):
            with torch.enable_grad():
                (scale * self.loss(x)).backward()

        with torch.no_grad():
            returned = self.forward(x).square().mean()
        returned.requires_grad_().register_hook(run_again)
        returned.backward()


@at("built", "an early state dict")
def _(run):
    run.kept.update({f"early {name}": value for name, value in run.module.state_dict().items() if "centre" not in name})


@at("built", "early views")
def _(run):
    run.kept.update(early_data=run.module.head.bias.data, early_row=run.module.first.weight.detach()[1])


@at("built", "an early gradient bucket")
@at("wrapped", "a gradient bucket")
def _(run):
    sizes = [parameter.numel() for parameter in run.trained]
    run.kept["gradients"] = torch.zeros(sum(sizes), device=device())
    for parameter, piece in zip(run.trained, run.kept["gradients"].split(sizes)):
        parameter.grad = piece.view(parameter.shape)


@at("built", "an early view in the graph")
def _(run):
    run.turned = run.module.first.weight.t()


@at("loss", "an early view in the graph")
def _(run):
    return 0.1 * run.turned[0].square().sum()


@at("wrapped", "an activation logger")
def _(run):
    for name, module in run.module.named_modules():
        module.register_forward_hook(functools.partial(log_activation, run.kept, name))


@at("wrapped", "a logger on rank 0")
def _(run):
    for name, module in run.module.named_modules() if rank() == 0 else ():
        module.register_forward_hook(functools.partial(log_activation, run.kept, name))


def log_activation(kept, name, module, inputs, output):
    if (
        isinstance(output, torch.Tensor)
        and torch.is_grad_enabled()
        and "parametrizations" not in name
        and ".inner.up" not in name
    ):
        kept.setdefault(name, output.detach())


@at("wrapped", "a hook that reads weights")
def _(run):
    layer = run.module.layers[-1]
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0.1 * module.linear.bias)


@at("wrapped", "a hook that edits weights")
def _(run):
    def clamp(module, inputs):
        module.bias.data.clamp_(-0.2, 0.2)

    run.module.head.register_forward_pre_hook(clamp)


@at("wrapped", "gradient hooks")
def _(run):
    for parameter in run.trained[::3]:
        parameter.register_hook(lambda gradient: None if gradient is None else 0.5 * gradient)


@at("loss", "a penalty")
def _(run):
    return 0.01 * sum(parameter.square().sum() for parameter in run.trained)


@at("loss", "a penalty with this rank's scalar")
def _(run):
    strength = 0.02 * run.x.detach().abs().mean()
    return sum((strength * parameter.pow(2)).sum() for parameter in run.trained[:4])


@at("loss", "a gradient penalty")
def _(run):
    return torch.autograd.grad(run.result.sum(), run.x, create_graph=True)[0].square().mean()


def gradients_of(run):
    return [parameter.grad for parameter in run.trained if parameter.grad is not None]


@at("gradients", "reading gradients")
def _(run):
    run.note("gradients", [parameter.grad for parameter in run.trained])


@at("gradients", "keeping gradients")
def _(run):
    run.kept["gradients"] = gradients_of(run)


@at("gradients", "clipping")
def _(run):
    run.note("norm", nn.utils.clip_grad_norm_(run.trained, 0.5))


@at("gradients", "clipping by value")
def _(run):
    nn.utils.clip_grad_value_(run.trained, 0.05)


@at("gradients", "clipping by hand")
def _(run):
    norm = torch.stack([gradient.norm() for gradient in gradients_of(run)]).norm()
    for gradient in gradients_of(run):
        gradient.mul_(1 / (1 + norm))


@at("gradients", "replacing gradients")
def _(run):
    weight = run.module.first.weight
    weight.grad = weight.grad - weight.grad.mean(1, keepdim=True)
    run.module.first.bias.grad = None


@at("gradients", "a late rank before the step")
@at("stepped", "a late rank")
def _(run):
    if run.step == 1 and rank() == len(run.program.layers) % world() and not run.is_oracle:
        time.sleep(LATENESS)


@at("stepped", "clamping weights")
def _(run):
    with torch.no_grad():
        run.parameters[0].clamp_(-0.3, 0.3)
    run.module.layers[0].scale.data.mul_(0.99)


@at("stepped", "a moving average")
def _(run):
    if "average" not in run.kept:
        run.kept["average"] = [parameter.detach().clone() for parameter in run.parameters]
    for average, parameter in zip(run.kept["average"], run.parameters):
        average.lerp_(parameter.detach(), 0.5)


@at("stepped", "a picture of a weight")
def _(run):
    weight = run.module.first.weight.detach()
    picture = weight.numpy(force=True)  # on the CPU it is the weight's memory, and on a GPU a copy
    picture *= 0.9


@at("stepped", "swapping data")
def _(run):
    backup = [parameter.data for parameter in run.parameters]
    for parameter in run.parameters:
        parameter.data = 0.5 * parameter.data
    evaluate(run, "with other data", run.model)
    for parameter, data in zip(run.parameters, backup):
        parameter.data = data


@at("stepped", "editing what was kept")
def _(run):
    for _, kept in sorted(run.tracker.kept.items()):
        kept.data.mul_(0.95)


@at("stepped", "evaluation")
def _(run):
    evaluate(run, "evaluation", run.model)


@at("stepped", "evaluation on rank 0")
def _(run):
    if run.role == 0:
        evaluate(run, "evaluation on rank 0", run.module)


def evaluate(run, name, model):
    with torch.no_grad():
        run.note(name, model.eval()(run.batch(7)))
    model.train()


@at("stepped", "evaluating a copy")
def _(run):
    if run.step == 0:
        run.note("copy", copy.deepcopy(run.module.head)(run.batch()))


@at("stepped", "saving on rank 0")
def _(run):
    if rank() == 0:
        run.note("saved", dict(sorted(reloaded(run.module.state_dict()).items())))
    if run.step == 1:
        dist.barrier()


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def change(run, step, function):
    """To the module's structure. A resumed run makes it again."""
    if run.step == step:
        function(run)
        run.changes.append(function)


@at("stepped", "pruning")
def _(run):
    change(run, 0, lambda run: prune.l1_unstructured(run.module.layers[-1].linear, "bias", 0.5))


@at("stepped", "removing the pruning")
def _(run):
    change(run, 0, lambda run: prune.ln_structured(run.module.head, "weight", 1, n=2, dim=1))
    change(run, 1, lambda run: prune.remove(run.module.head, "weight"))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def add_parametrization(run):
    parametrize.register_parametrization(run.module.layers[0].linear, "weight", Doubled())
    if run.is_oracle:  # DDP has lost its hook on that weight
        run.model = None
        gc.collect()
        run.model = run.wrap(run.module, find_unused_parameters=run.skips, process_group=run.group)


@at("stepped", "a new parametrization")
def _(run):
    change(run, 0, add_parametrization)


def rebuild(run, **options):
    run.build(**options)
    for function in run.changes:
        function(run)


@at("stepped", "resuming")
def resume(run):
    if run.step == 1:
        weights, state = reloaded([run.module.state_dict(), run.optimizer.state_dict()])
        rebuild(run)
        run.module.load_state_dict(weights)
        run.optimizer.load_state_dict(state)


@at("stepped", "resuming on another backend")
def _(run):
    if run.is_oracle:
        resume(run)
    elif run.step == 1:
        dist.broadcast_object_list(folders := [tempfile.mkdtemp() if rank() == 0 else None])
        sharded_states_in(run.module)[0].front.save(folders[0], optimizer=run.optimizer)
        rebuild(run, backend="fairscale" if run.program.backend == "fsdp1" else "fsdp1")
        sharded_states_in(run.module)[0].front.load(folders[0], optimizer=run.optimizer)
        dist.barrier()
        if rank() == 0:
            shutil.rmtree(folders[0])


HABITS = [
    *("tied weights", "a frozen layer", "a frozen weight", "a layer runs twice", "checkpointed layers"),
    *("seeds by rank", "an early optimizer", "a skipped layer", "a layer that one rank skips", "gradients of zero"),
    *("accumulation", "no_sync", "saving on the CPU", "a checkpointed model", "a reentrant checkpoint"),
    *("cached replay", "two forwards", "uneven micro-batches"),
    *dict.fromkeys(name for habits in MOMENTS.values() for name in habits),
]
