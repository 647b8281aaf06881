"""Any optimizer gives what it gives under DDP."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from anyshard import ShardingError
from anyshard.training import on_owners
from anyshard.versions.transforms import can_compile
from parity import SHARDING_BACKENDS, TORCH
from ranks import from_all, on_ranks, rank, world
from under_ddp import Job, assert_as_under_ddp, assert_same, outcome, plain, sharding


class HandWritten(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(self.update(p, p.grad, self.state[p]), alpha=self.param_groups[0]["lr"])


class Lars(HandWritten):
    def update(self, p, gradient, state):
        decayed = gradient.add(p, alpha=0.01)
        trust = torch.where(p.norm() > 0, p.norm() / torch.norm(decayed), 1.0)
        return state.setdefault("momentum", torch.zeros_like(p)).mul_(0.9).add_(decayed * trust, alpha=0.1)


class Lamb(HandWritten):
    def update(self, p, gradient, state):
        state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * gradient
        state["square"] = 0.99 * state.get("square", 0) + 0.01 * gradient**2
        direction = state["mean"] / (state["square"].sqrt() + 1e-3)
        return direction * (p.norm().item() + 0.1) / direction.norm().item()


class Shampoo(HandWritten):
    def update(self, p, gradient, state):
        if p.dim() < 2:
            return gradient
        state["left"] = state.get("left", torch.eye(len(p), device=p.device)) + gradient @ gradient.T
        values, vectors = torch.linalg.eigh(state["left"])
        return vectors @ torch.diag(values**-0.25) @ vectors.T @ gradient


class EachRankItsOwn(HandWritten):
    """As distributed forms of Muon do: one rank updates each tensor, and sends it to the others."""

    @torch.no_grad()
    def step(self):
        for index, p in enumerate(self.param_groups[0]["params"]):
            if index % world() == rank():
                p.sub_(self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad / p.grad.norm()), alpha=0.05)
            dist.broadcast(p, index % world())


def matrices(parameters):
    return [p for p in parameters if p.dim() == 2]


OPTIMIZERS = {
    **{cls.__name__: cls for cls in (Lars, Lamb, Shampoo, EachRankItsOwn)},
    "AdamW": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, amsgrad=True),
    "AdamW, foreach": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, foreach=True),
    "Adagrad": lambda ps: torch.optim.Adagrad(ps, lr=0.05, initial_accumulator_value=0.1),
    "RMSprop": lambda ps: torch.optim.RMSprop(ps, lr=0.001, eps=1e-3, momentum=0.5, centered=True),
    "NAdam": lambda ps: torch.optim.NAdam(ps, eps=1e-3),
    "ZeRO": lambda ps: ZeroRedundancyOptimizer(ps, torch.optim.Adam, lr=0.01, eps=1e-3),
    **({"AdamW, fused": lambda ps: torch.optim.AdamW(ps, lr=0.01, eps=1e-3, fused=True)} if TORCH >= (2, 4) else {}),
    **({"Adafactor": lambda ps: torch.optim.Adafactor(ps)} if TORCH >= (2, 5) else {}),
    **({"Adafactor, foreach": lambda ps: torch.optim.Adafactor(ps, foreach=True)} if TORCH >= (2, 5) else {}),
    **({"Muon": lambda ps: torch.optim.Muon(matrices(ps))} if TORCH >= (2, 9) else {}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.core] * (n in ("Lars", "AdamW, foreach", "Muon"))) for n in OPTIMIZERS]
)
@on_ranks(3)
def test_an_optimizer(name):
    def train(job):
        job.optimizer = OPTIMIZERS[name](list(job.model.parameters()))
        schedule = torch.optim.lr_scheduler.StepLR(job.optimizer, 1, 0.9)
        job.train(3, after_step=schedule.step)
        return list(job.optimizer.state.values())

    assert_as_under_ddp(train, "fsdp1", tolerance=1e-3 if name == "Muon" else 2e-5)  # Muon computes in bf16


@on_ranks(3)
def test_sharpness_aware_minimisation(sharding_backend):
    def train(job):
        parameters = list(job.model.parameters())

        @torch.no_grad()
        def climb_and_return():
            scale = 0.05 / torch.norm(torch.stack([p.grad.norm(p=2) for p in parameters]))
            old = [p.data.clone() for p in parameters]
            for p in parameters:
                p.add_(p.grad * scale.to(p))
            job.optimizer.zero_grad()
            with torch.enable_grad():
                job.loss().backward()
            for p, data in zip(parameters, old):
                p.data = data

        job.train(3, before_step=climb_and_return)

    assert_as_under_ddp(train, sharding_backend)


@on_ranks(3)
def test_optimizers_that_take_a_closure():
    def train(job):
        def closure():
            job.model.zero_grad()
            loss = job.loss()
            loss.backward()
            dist.all_reduce(loss := loss.detach())
            return loss / world()

        return [
            each.step(closure)
            for each in (torch.optim.LBFGS(job.model.parameters(), lr=0.3, max_iter=3), job.optimizer)
        ]

    assert_as_under_ddp(train, "fairscale", tolerance=1e-4)


@pytest.mark.parametrize("name", ["Lars", "Shampoo", "Adagrad"])
@on_ranks(3)
def test_its_state_resumes_from_our_checkpoint(name, tmp_path):
    def start(job):
        job.optimizer = OPTIMIZERS[name](list(job.model.parameters()))

    def save(job):
        start(job)
        job.train()
        job.model.save(tmp_path, job.optimizer)

    def load(job):
        start(job)
        job.model.load(tmp_path, job.optimizer)
        job.steps = 2

    expected = outcome(save, sharding("fsdp1"))
    assert_same(outcome(load, sharding("fairscale"), units=[]), expected, 1e-5, name)


@pytest.mark.skipif(TORCH < (2, 0), reason="optimizers have hooks from torch 2.0")
@on_ranks(2)
def test_its_hooks_see_global_tensors_and_it_may_come_before_the_wrapping():
    seen = []

    def wrap(module):
        wrap.optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        wrap.optimizer.register_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["params"][0].shape))
        return sharding("fsdp1")(module)

    job = Job(wrap)
    job.optimizer, before = wrap.optimizer, job.module.embed.weight.detach().clone()
    job.train()
    assert seen == [before.shape] * 2 and not torch.equal(before, job.module.embed.weight)


class Counting(Shampoo):
    """It counts steps in its group, reads names, and edits the gradient."""

    def step(self):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        for p, name in zip(self.param_groups[0]["params"], self.param_groups[0].get("param_names", ())):
            p.data.mul_(1 - 1e-3 * len(name))
        super().step()

    def update(self, p, gradient, state):
        self.seen.append(p.shape)
        return super().update(p, gradient.div_(self.param_groups[0]["steps"]), state)


@pytest.mark.parametrize("options", [{}, {"strategy": "hybrid", "shard_size": 2, "exclude": ["head.bias"]}], ids=str)
@on_ranks(4)
def test_a_per_tensor_optimizer_updates_each_tensor_on_one_rank(options, monkeypatch, tmp_path):
    monkeypatch.setattr(on_owners, "_BYTES_AT_ONCE", 100)
    counts = []

    def script(job):
        is_ours = hasattr(job.model, "optimizer")
        job.optimizer = job.model.optimizer(Counting, per_tensor=True) if is_ours else Counting(job.model.parameters())
        job.optimizer.seen = []
        job.optimizer.param_groups[0]["param_names"] = [name for name, _ in job.module.named_parameters()]
        job.train(1)
        job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))
        gradients = job.train(1, after_step=lambda: [p.grad for p in job.model.parameters()])
        counts.append(sum(from_all(len(job.optimizer.seen))))
        return gradients, job.optimizer.state_dict()["state"], job.optimizer.param_groups[0]["steps"]

    assert_as_under_ddp(script, SHARDING_BACKENDS[-1], 1e-4, options)
    assert counts[1] == (counts[0] // 2 + 2 * 2 if options else counts[0] // 4)


@on_ranks(2)
def test_a_failure_on_an_owner_is_one_on_every_rank():
    class Failing(HandWritten):
        def update(self, p, gradient, state):
            return gradient / 1 if p.dim() < 2 or rank() == 0 else 1 / 0

    job = Job(sharding(SHARDING_BACKENDS[-1]))
    job.optimizer = job.model.optimizer(Failing, per_tensor=True)
    with pytest.raises(ZeroDivisionError if rank() else ShardingError, match="division by zero"):
        job.train(1)


class HandlingGradients(HandWritten):
    """Each parameter's gradient meets another fate, none of which its version counter shows."""

    def update(self, p, gradient, state):
        step = gradient.clone()
        if p.dim() == 1:
            p.grad = None
        elif p.shape[0] > p.shape[1]:
            gradient.data.zero_()
        else:
            p.grad = gradient / 2
        return step


@on_ranks(3)
def test_what_a_per_tensor_optimizer_does_to_gradients_stays():
    def script(job):
        build = getattr(job.model, "optimizer", lambda cls, per_tensor: cls(job.model.parameters()))
        optimizer, seen = build(HandlingGradients, per_tensor=True), []
        for _ in range(3):
            job.loss().backward()
            optimizer.step()
            seen.append(plain([p.grad for p in job.model.parameters()]))
        return seen

    assert_as_under_ddp(script, SHARDING_BACKENDS[-1], 1e-4)


@on_ranks(2)
def test_per_tensor_state_that_shares_memory_is_refused():
    class Aliasing(HandWritten):
        def update(self, p, gradient, state):
            return gradient + state.setdefault("weight", p.data)

    job = Job(sharding(SHARDING_BACKENDS[-1]))
    job.optimizer = job.model.optimizer(Aliasing, per_tensor=True)
    with pytest.raises(ShardingError, match="shares memory"):
        job.train(1)


@pytest.mark.skipif(not can_compile(), reason="this torch has no compiler for this Python")
@on_ranks(1)
def test_the_step_of_an_unsharded_model_still_compiles():
    Job(sharding(SHARDING_BACKENDS[-1]))
    layer = torch.nn.Linear(2, 2)
    optimizer, expected = torch.optim.SGD(layer.parameters(), lr=1), layer.bias.detach() - 1
    layer(torch.ones(2)).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert torch.allclose(layer.bias, expected)
